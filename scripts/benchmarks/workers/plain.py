"""Plain JAX: REINFORCE as one would first write it, and the machine's fastest matrix product."""

import time
from typing import Any

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import optax

from benchmarks import workloads
from benchmarks.workers.serving import Figures, Job, peak_mib, serve

_SLOTS_FOR_EACH_CALL = 400_000


def make_training(observers: int) -> tuple[Any, Any]:
    env, env_params = gymnax.make("CartPole-v1")
    torso = nn.Dense(workloads.REINFORCE_HIDDEN, kernel_init=nn.initializers.orthogonal(2**0.5))
    head = nn.Dense(2, kernel_init=nn.initializers.orthogonal(0.01))
    network, adam = nn.Sequential([torso, nn.relu, head]), optax.adam(workloads.REINFORCE_RATE)
    limit = env_params.max_steps_in_episode

    def start(key: Any) -> Any:
        key, initial = jax.random.split(key)
        params = network.init(initial, jnp.zeros(4))
        return key, params, adam.init(params)

    def play(params: Any, key: Any) -> Any:
        def step(carry: Any, key: Any) -> Any:
            observations, states, alive = carry
            acting, stepping = jax.random.split(key)
            actions = jax.random.categorical(acting, network.apply(params, observations))
            following, states, rewards, terminated, truncated, _ = jax.vmap(
                env.step, (0, 0, 0, None)
            )(jax.random.split(stepping, observers), states, actions, env_params)
            carry = following, states, alive & ~(terminated | truncated)
            return carry, (observations, actions, rewards * alive, alive)

        resetting, playing = jax.random.split(key)
        first = jax.vmap(env.reset, (0, None))(jax.random.split(resetting, observers), env_params)
        carry = *first, jnp.ones(observers, bool)
        return jax.lax.scan(step, carry, jax.random.split(playing, limit))[1]

    def discount(later: Any, reward: Any) -> Any:
        return (reward + workloads.GAMMA * later,) * 2

    def update(state: Any, _: None) -> Any:
        key, params, moments = state
        key, playing = jax.random.split(key)
        observations, actions, rewards, alive = play(params, playing)
        _, returns = jax.lax.scan(discount, jnp.zeros(observers), rewards, reverse=True)
        advantages = returns - (returns.sum(1, keepdims=True) - returns) / (observers - 1)

        def loss(params: Any) -> Any:
            log_probs = jax.nn.log_softmax(network.apply(params, observations))
            chosen = jnp.take_along_axis(log_probs, actions[..., None], -1)[..., 0]
            return -(chosen * advantages * alive).sum() / observers

        change, moments = adam.update(jax.grad(loss)(params), moments)
        return (key, optax.apply_updates(params, change), moments), alive.sum()

    updates = max(_SLOTS_FOR_EACH_CALL // (observers * limit), 1)
    return start, lambda state: jax.lax.scan(update, state, length=updates)


def reinforce(job: Job) -> Figures:
    jax.devices()
    began, observers = time.perf_counter(), job["observers"]
    start, advance = make_training(observers)
    state = jax.jit(start)(jax.random.key(job["seed"]))
    advance = jax.jit(advance).lower(state).compile()
    compile_seconds = time.perf_counter() - began

    steps, scores, window, opened, seconds = 0, [], [], None, 0.0
    while steps < job["steps"] or seconds < job["seconds"]:
        state, taken = advance(state)
        counts = taken.tolist()
        for count in counts:
            if steps < job["steps"] and steps + count > 0.9 * job["steps"]:
                scores.append(count / observers)  # CartPole's return is the episode's length.
            steps += count
        if opened is not None:
            window += counts
            seconds = time.perf_counter() - opened
        elif max(counts) / observers >= job["long_episode"]:
            opened = time.perf_counter()
        elif steps > 4 * job["steps"]:
            raise RuntimeError("Its episodes never grew long.")
    return {
        "compile_seconds": compile_seconds,
        "speed": sum(window) / seconds,
        "window_seconds": seconds,
        "episode_length": sum(window) / len(window) / observers,
        "score": sum(scores) / len(scores),
        "peak_mib": peak_mib(),
    }


def matrix_product(job: Job) -> Figures:
    size = job["size"] * (1 if jax.default_backend() == "cpu" else 4)
    matrix, multiply = jax.random.normal(jax.random.key(0), (size, size)), jax.jit(jnp.matmul)
    times = []
    for _ in range(12):
        began = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        times.append(time.perf_counter() - began)
    return {"flops": 2 * size**3 / min(times)}


if __name__ == "__main__":
    serve(reinforce, matrix_product, packages=("jax", "gymnax"))
