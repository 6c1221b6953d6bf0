"""rejax's PPO: the loop inside its `train`, without the evaluations."""

from typing import Any

import jax
from rejax import PPO

from benchmarks import workloads
from benchmarks.workers.compiled import Trainer, time_training, train_until_solved
from benchmarks.workers.serving import Figures, Job, serve


def make(job: Job) -> Trainer:
    agent = PPO.create(
        env=job["env"],
        agent_kwargs={"hidden_layer_sizes": workloads.HIDDEN, "activation": "tanh"},
        num_envs=job["observers"],
        num_steps=job["ticks"],
        num_epochs=job["epochs"],
        num_minibatches=job["minibatches"],
        learning_rate=job["learning_rate"],
        gamma=workloads.GAMMA,
        gae_lambda=workloads.GAE_LAMBDA,
        clip_eps=workloads.CLIP,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        ent_coef=workloads.ENTROPY_WEIGHT,
        vf_coef=workloads.VALUE_WEIGHT,
    )
    updates, rest = divmod(job["block"], job["observers"] * job["ticks"])
    assert not rest, "A block must be whole updates."

    def advance(state: Any) -> Any:
        return jax.lax.fori_loop(0, updates, lambda _, state: agent.train_iteration(state), state)

    def act(params: Any, observation: Any, key: Any) -> Any:
        return agent.actor.apply(params, observation[None], key, method="act")[0]

    return Trainer(
        agent.init_state,
        advance,
        lambda state: state.global_step,
        lambda state: state.actor_ts.params,
        act,
        agent.env,
        agent.env_params,
    )


def ppo(job: Job) -> Figures:
    return time_training(make, job)


def solve(job: Job) -> Figures:
    return train_until_solved(make, job)


if __name__ == "__main__":
    serve(ppo, solve, packages=("rejax", "jax", "gymnax"))
