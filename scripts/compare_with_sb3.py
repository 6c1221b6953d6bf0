"""Check our PPO against Stable-Baselines3's own code, on a batch that it collects.

    python scripts/compare_with_sb3.py PYTHON

PYTHON is an interpreter that has stable-baselines3, and so PyTorch. It plays a rollout with
terminations and time limits, and trains on it for several epochs. We start from the same weights
and raw transitions, and compare advantages, losses and the weights after training.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

ENVS = ("CartPole-v1", "Pendulum-v1")
OBSERVERS, TICKS, TIME_LIMIT, EPOCHS, WIDTH = 4, 64, 20, 8, 16
GAMMA, LAMBDA, CLIP, RATE, ENTROPY_WEIGHT, VALUE_WEIGHT = 0.97, 0.9, 0.1, 0.01, 0.02, 0.7
TOLERANCE = 1e-4

THEIR_LAYERS = {
    "policy_torso": "mlp_extractor.policy_net.0",
    "policy_head": "action_net",
    "value_torso": "mlp_extractor.value_net.0",
    "value_head": "value_net",
}


def run_theirs(env_id: str) -> Arrays:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    model = PPO(
        "MlpPolicy",
        make_vec_env(env_id, OBSERVERS, env_kwargs={"max_episode_steps": TIME_LIMIT}),
        learning_rate=RATE,
        n_steps=TICKS,
        batch_size=TICKS * OBSERVERS,  # One minibatch, so that shuffling plays no part.
        n_epochs=EPOCHS,
        gamma=GAMMA,
        gae_lambda=LAMBDA,
        clip_range=CLIP,
        ent_coef=ENTROPY_WEIGHT,
        vf_coef=VALUE_WEIGHT,
        policy_kwargs={"net_arch": [WIDTH]},
        seed=0,
        device="cpu",
    )

    def weights(prefix: str) -> Arrays:
        return {prefix + k: v.numpy().copy() for k, v in model.policy.state_dict().items()}

    ticks = []

    def record(names: dict[str, Any], _: Any) -> bool:
        """Called with the locals of each step, before a time limit's value joins the reward."""
        infos, following = names["infos"], names["new_obs"]
        truncated = np.array([info["TimeLimit.truncated"] for info in infos])
        finals = [info.get("terminal_observation", following[i]) for i, info in enumerate(infos)]
        tick = {
            "observation": names["obs_tensor"].numpy(),
            "action": names["actions"],
            "reward": names["rewards"],
            "terminated": names["dones"] & ~truncated,
            "truncated": truncated,
            "next_observation": finals,
        }
        ticks.append({name: np.array(value) for name, value in tick.items()})
        return True

    before = weights("before/")
    model.learn(TICKS * OBSERVERS, callback=record)
    buffer, logged = model.rollout_buffer, model.logger.name_to_value
    results = {
        name: getattr(buffer, name).reshape(OBSERVERS, TICKS).T  # Training lays them out anew.
        for name in ("advantages", "log_probs")
    }
    rollout = {name: np.stack([tick[name] for tick in ticks]) for name in ticks[0]}
    return before | weights("after/") | rollout | results | logged


def our_params(theirs: Arrays, prefix: str) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, layer in THEIR_LAYERS.items():
        kernel, bias = (theirs[f"{prefix}{layer}.{part}"] for part in ("weight", "bias"))
        dense = {"kernel": kernel.T, "bias": bias}
        params[name] = {"Dense_0": dense} if name.endswith("torso") else dense
    if f"{prefix}log_std" in theirs:
        params["log_std"] = theirs[f"{prefix}log_std"]
    return params


def run_ours(env_id: str, theirs: Arrays) -> tuple[Any, Any, Any, Any]:
    """Return the batch, its advantages, the metrics and the trained parameters."""
    import jax
    from jaxrl.engine.batching import to_batch

    from jaxrl import trees
    from jaxrl.algorithms.base import Context
    from jaxrl.config.loading import load_config
    from jaxrl.core.agent import make_agent
    from jaxrl.core.rollout import Tick
    from jaxrl.envs.spaces import Percept
    from jaxrl.reductions import WholeBatch

    algorithm = {
        "name": "ppo",
        "learning_rate": RATE,
        "rollout_steps": TICKS,
        "minibatches": 1,
        "epochs": EPOCHS,
        "gamma": GAMMA,
        "gae_lambda": LAMBDA,
        "clip": CLIP,
        "entropy_weight": ENTROPY_WEIGHT,
        "value_weight": VALUE_WEIGHT,
    }
    config = load_config({"algorithm": algorithm}, {"env.id": env_id, "network.hidden": [WIDTH]})
    agent = make_agent(config)
    ppo = agent.algorithm(trees.take(agent.settings([config]), 0))
    normalizers = agent.initial_normalizers()

    @jax.jit
    def train(params: Any, theirs: Any) -> tuple[Any, Any, Any, Any]:
        percept = Percept(theirs["observation"])
        inputs = agent.inputs(normalizers, percept, {})
        rollout = Tick(
            percept=percept,
            memory={},
            dropout=None,
            behaviour=jax.vmap(lambda tick: agent.network.step(params, tick).policy)(inputs),
            value=None,
            next_percept=Percept(theirs["next_observation"]),
            info={},
            **{name: theirs[name] for name in ("action", "reward", "terminated", "truncated")},
        )
        context = Context(jax.random.key(0), jax.numpy.float32(0), WholeBatch(), TICKS, block=100)
        valid = jax.numpy.ones((TICKS, OBSERVERS), bool)
        batch = to_batch(agent, params, normalizers, rollout, valid, context)
        learner, metrics = ppo.update(ppo.init(params), batch, context)
        # They log the KL of the last epoch alone, and we the mean of all.
        shorter = type(ppo)(ppo.config.model_copy(update={"epochs": EPOCHS - 1}), agent.network)
        earlier = shorter.update(ppo.init(params), batch, context)[1]["kl"]
        metrics["kl"] = EPOCHS * metrics["kl"] - (EPOCHS - 1) * earlier
        return batch, batch.advantages(GAMMA, LAMBDA), metrics, learner.params

    return train(our_params(theirs, "before/"), theirs)


def compare(env_id: str, theirs: Arrays) -> bool:
    from jax.flatten_util import ravel_pytree

    batch, advantages, metrics, params = run_ours(env_id, theirs)
    policy, value, entropy = (
        theirs[f"train/{name}_loss"] for name in ("policy_gradient", "value", "entropy")
    )
    pairs = {
        "log-probabilities": (batch.log_prob, theirs["log_probs"]),
        "advantages": (advantages, theirs["advantages"]),
        "loss": (metrics["loss"], policy + VALUE_WEIGHT * value + ENTROPY_WEIGHT * entropy),
        "policy loss": (metrics["policy_loss"], policy),
        "value loss": (metrics["value_loss"], value),
        "entropy": (metrics["entropy"], -entropy),
        "last epoch's KL": (metrics["kl"], theirs["train/approx_kl"]),
        "clip fraction": (metrics["clip_fraction"], theirs["train/clip_fraction"]),
        "explained variance": (metrics["explained_variance"], theirs["train/explained_variance"]),
        "trained weights": (ravel_pytree(params)[0], ravel_pytree(our_params(theirs, "after/"))[0]),
    }
    ends = f"{theirs['terminated'].sum()} terminations, {theirs['truncated'].sum()} time limits"
    print(f"{env_id}: {ends}\n  {'':20}{'largest':>10}{'difference':>12}")
    agreed = True
    for name, (our, their) in pairs.items():
        size, difference = np.abs(their).max(), np.abs(our - their).max()
        close = bool(difference <= TOLERANCE * size + 1e-6)
        print(f"  {name:20}{size:10.4g}{difference:12.1e}{'' if close else '  DIFFERS'}")
        agreed &= close
    return agreed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has stable-baselines3")
    parser.add_argument("--record-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record_into:
        for env_id in ENVS:
            np.savez(arguments.record_into / f"{env_id}.npz", **run_theirs(env_id))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        python = arguments.python
        subprocess.run([python, __file__, python, "--record-into", folder], check=True)
        agreed = [compare(env_id, dict(np.load(f"{folder}/{env_id}.npz"))) for env_id in ENVS]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
