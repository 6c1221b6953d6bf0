"""REINFORCE, PPO and IPPO as one would first write them in JAX, with no logging."""

from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

from benchmarks import workloads
from benchmarks.trainers.compiled import Trainer, time_training
from benchmarks.workloads import GAMMA, Job


class Team:
    """A JaxMARL environment of like agents, with gymnax's interface and an axis for the agents."""

    def __init__(self, name: str) -> None:
        import jaxmarl

        self._env = jaxmarl.make(name)
        self.num_actions = self._env.action_space(self._env.agents[0]).n

    def reset(self, key: Any, _: Any) -> Any:
        observations, state = self._env.reset(key)
        return self._stacked(observations), state

    def step(self, key: Any, state: Any, actions: Any, _: Any) -> Any:
        by_agent = dict(zip(self._env.agents, actions, strict=True))
        observations, state, rewards, dones, info = self._env.step(key, state, by_agent)
        done = self._stacked(dones)
        return self._stacked(observations), state, self._stacked(rewards), done, done, info

    def _stacked(self, by_agent: Any) -> Any:
        return jnp.stack([by_agent[agent] for agent in self._env.agents])


def make(job: Job) -> Trainer:
    if job["env"].startswith("jaxmarl:"):
        env, env_params = Team(job["env"].removeprefix("jaxmarl:")), None
    else:
        env, env_params = gymnax.make(job["env"])
        env_params = env_params.replace(**job.get("params", {}))
    observers, is_ppo = job["observers"], job["algorithm"] == "ppo"
    ticks = job["ticks"] if is_ppo else env_params.max_steps_in_episode

    def network(outputs: int, scale: float) -> nn.Module:
        hidden = [
            nn.Dense(n, kernel_init=nn.initializers.orthogonal(2**0.5)) for n in job["hidden"]
        ]
        torso = [part for layer in hidden for part in (layer, nn.tanh if is_ppo else nn.relu)]
        return nn.Sequential(
            [*torso, nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(scale))]
        )

    actor, critic = network(env.num_actions, 0.01), network(1, 1.0)
    clipping = [optax.clip_by_global_norm(workloads.MAX_GRAD_NORM)] * is_ppo
    optimizer = optax.chain(*clipping, optax.adam(job["learning_rate"]))

    def reset(key: Any) -> Any:
        return jax.vmap(env.reset, (0, None))(jax.random.split(key, observers), env_params)

    def start(key: Any) -> Any:
        key, first, second, resetting = jax.random.split(key, 4)
        now = reset(resetting)
        params = actor.init(first, now[0]), critic.init(second, now[0]) if is_ppo else None
        return key, (params, optimizer.init(params)), now, jnp.uint32(0)

    def act(params: Any, observation: Any, key: Any) -> Any:
        return jax.random.categorical(key, actor.apply(params[0], observation))

    def play(params: Any, now: Any, key: Any) -> Any:
        def step(now: Any, key: Any) -> Any:
            acting, stepping = jax.random.split(key)
            actions = act(params, now[0], acting)
            *then, rewards, terminated, truncated, _ = jax.vmap(env.step, (0, 0, 0, None))(
                jax.random.split(stepping, observers), now[1], actions, env_params
            )
            return tuple(then), (now[0], actions, rewards, terminated | truncated)

        return jax.lax.scan(step, now, jax.random.split(key, ticks))

    def log_probs(params: Any, observations: Any, actions: Any) -> Any:
        every = jax.nn.log_softmax(actor.apply(params[0], observations))
        return jnp.take_along_axis(every, actions[..., None], -1)[..., 0], every

    def descend(learner: Any, loss: Any) -> Any:
        change, moments = optimizer.update(jax.grad(loss)(learner[0]), learner[1])
        return optax.apply_updates(learner[0], change), moments

    def discounted(terms: Any, factors: Any) -> Any:
        def add(later: Any, row: Any) -> Any:
            return (row[0] + row[1] * later,) * 2

        return jax.lax.scan(add, jnp.zeros_like(terms[0]), (terms, factors), reverse=True)[1]

    def reinforce(learner: Any, _: Any, key: Any) -> Any:
        resetting, playing = jax.random.split(key)
        now, (observations, actions, rewards, done) = play(learner[0], reset(resetting), playing)
        returns = discounted(rewards, GAMMA * ~done)  # The jobs' episodes all last to the limit.
        advantages = returns - (returns.sum(1, keepdims=True) - returns) / (observers - 1)

        def loss(params: Any) -> Any:
            return -(log_probs(params, observations, actions)[0] * advantages).sum() / observers

        return descend(learner, loss), now

    def ppo(learner: Any, now: Any, key: Any) -> Any:
        playing, shuffling = jax.random.split(key)
        now, (observations, actions, rewards, done) = play(learner[0], now, playing)
        values = critic.apply(learner[0][1], jnp.concatenate([observations, now[0][None]]))[..., 0]
        errors = rewards + GAMMA * ~done * values[1:] - values[:-1]
        advantages = discounted(errors, GAMMA * workloads.GAE_LAMBDA * ~done)
        before = log_probs(learner[0], observations, actions)[0]
        columns = observations, actions, before, advantages, advantages + values[:-1]
        columns = [column.reshape(-1, *column.shape[rewards.ndim :]) for column in columns]

        def minibatch(learner: Any, rows: Any) -> Any:
            observations, actions, before, advantages, targets = (each[rows] for each in columns)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

            def loss(params: Any) -> Any:
                chosen, every = log_probs(params, observations, actions)
                ratio = jnp.exp(chosen - before)
                clipped = ratio.clip(1 - workloads.CLIP, 1 + workloads.CLIP)
                gain = jnp.minimum(ratio * advantages, clipped * advantages)
                gain -= workloads.ENTROPY_WEIGHT * (jnp.exp(every) * every).sum(-1)
                error = critic.apply(params[1], observations)[:, 0] - targets
                return (workloads.VALUE_WEIGHT * error**2 - gain).mean()

            return descend(learner, loss), None

        def epoch(learner: Any, key: Any) -> Any:
            order = jax.random.permutation(key, rewards.size)
            return jax.lax.scan(minibatch, learner, order.reshape(job["minibatches"], -1))

        return jax.lax.scan(epoch, learner, jax.random.split(shuffling, job["epochs"]))[0], now

    def update(_: Any, state: Any) -> Any:
        key, own = jax.random.split(state[0])
        learner, now = (ppo if is_ppo else reinforce)(state[1], state[2], own)
        return key, learner, now, state[3] + observers * ticks

    def advance(state: Any) -> Any:
        return jax.lax.fori_loop(0, max(job["block"] // (observers * ticks), 1), update, state)

    return Trainer(start, advance, lambda x: x[3], lambda x: x[1][0], act, env, env_params)


def train(job: Job) -> dict[str, float]:
    return time_training(make, job)
