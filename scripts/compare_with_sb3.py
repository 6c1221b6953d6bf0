"""Check our algorithms against Stable-Baselines3's own code, on batches that it collects.

    python scripts/compare_with_sb3.py PYTHON

PYTHON is an interpreter that has stable-baselines3, and so PyTorch. We start from its weights and
raw transitions. For PPO we compare advantages, losses and the weights after several epochs. For
DQN, SAC and TD3 we compare each loss and its gradient on one batch, with the same noise.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

Arrays = dict[str, np.ndarray]

CASES = [("ppo", "CartPole-v1"), ("ppo", "Pendulum-v1")]
CASES += [("dqn", "CartPole-v1"), ("sac", "Pendulum-v1"), ("td3", "Pendulum-v1")]
OBSERVERS, TICKS, TIME_LIMIT, EPOCHS, WIDTH = 4, 64, 20, 8, 16
GAMMA, LAMBDA, CLIP, RATE, ENTROPY_WEIGHT, VALUE_WEIGHT = 0.97, 0.9, 0.1, 0.01, 0.02, 0.7
TOLERANCE = 1e-4

# For each of our layers, theirs. SAC's head is their two side by side.
CRITICS = {
    f"q{i + 1}_{part}": [f"critic.qf{i}.{at}"]
    for i in (0, 1)
    for part, at in (("torso", 0), ("head", 2))
}
THEIR_LAYERS = {
    "ppo": {
        "policy_torso": ["mlp_extractor.policy_net.0"],
        "policy_head": ["action_net"],
        "value_torso": ["mlp_extractor.value_net.0"],
        "value_head": ["value_net"],
    },
    "dqn": {"policy_torso": ["q_net.q_net.0"], "policy_head": ["q_net.q_net.2"]},
    "sac": {
        "policy_torso": ["actor.latent_pi.0"],
        "policy_head": ["actor.mu", "actor.log_std"],
        **CRITICS,
    },
    "td3": {"policy_torso": ["actor.mu.0"], "policy_head": ["actor.mu.2"], **CRITICS},
}


def their_ppo(env_id: str) -> Arrays:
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


def their_off_policy(name: str, env_id: str) -> Arrays:
    """One step of their own `train`, at a rate of 0, with its batch, noise and gradients."""
    import stable_baselines3
    import torch

    options = {
        "dqn": {"max_grad_norm": 1e9},
        "sac": {"ent_coef": "auto_0.3"},
        "td3": {"policy_delay": 1},
    }
    model = getattr(stable_baselines3, name.upper())(
        "MlpPolicy",
        env_id,
        learning_rate=0,
        gamma=GAMMA,
        learning_starts=10**6,
        policy_kwargs={"net_arch": [WIDTH]},
        seed=0,
        device="cpu",
        **options[name],
    ).learn(1000)
    batch, found = model.replay_buffer.sample(256), {}
    batch.dones[::9] = 1  # Pendulum never terminates by itself.
    named = dict(model.policy.named_parameters())
    named |= {"log_temperature": model.log_ent_coef} if name == "sac" else {}
    if name == "sac":  # They add 1e-6 within a logarithm to keep it finite, and we need not.
        model.actor.action_dist.epsilon = 0
    for key, weight in named.items():
        weight.data += 0.05 * torch.randn_like(weight)  # So that the targets' weights differ.
        kind = "target" if "_target" in key else "before"
        found[f"{kind}/{key.replace('_target', '')}"] = weight.detach().numpy().copy()

    def note_gradients(optimizer: Any, *_: Any) -> None:
        own = {id(weight) for weight in optimizer.param_groups[0]["params"]}
        found.update(
            {f"gradient/{k}": w.grad.numpy().copy() for k, w in named.items() if id(w) in own}
        )

    noises = torch.randn(2, 256, 1)
    with (
        mock.patch.object(model.replay_buffer, "sample", return_value=batch),
        mock.patch("torch.distributions.normal._standard_normal", side_effect=list(noises)),
        mock.patch.object(torch.Tensor, "normal_", lambda _, mean, std: std * noises[1]),
        mock.patch.object(torch.optim.Adam, "step", note_gradients),
    ):
        model.train(gradient_steps=1, batch_size=256)
    columns = {key: column.numpy() for key, column in batch._asdict().items() if column is not None}
    return found | columns | {"noises": noises.numpy()} | model.logger.name_to_value


def our_params(name: str, theirs: Arrays, prefix: str) -> dict[str, Any]:
    def find(key: str) -> np.ndarray:  # SAC has no target for its actor.
        return theirs.get(prefix + key, theirs[f"before/{key}"])

    params: dict[str, Any] = {}
    for ours, layers in THEIR_LAYERS[name].items():
        kernel, bias = (
            np.concatenate([find(f"{x}.{part}") for x in layers]) for part in ("weight", "bias")
        )
        dense = {"kernel": kernel.T, "bias": bias}
        params[ours] = {"Dense_0": dense} if ours.endswith("torso") else dense
    if "before/log_std" in theirs:
        params["log_std"] = find("log_std")
    if "before/log_temperature" in theirs:
        params["log_temperature"] = find("log_temperature")[0]
    return params


def our_algorithm(env_id: str, theirs: Arrays, activation: str, **keys: Any) -> tuple[Any, Any]:
    """The algorithm, and a learner with their weights."""
    import jax

    from jaxrl.config.loading import load_config
    from jaxrl.core.team import make_agent
    from jaxrl.numerics.packing import pack
    from jaxrl.support.components import UserObjects

    network = {"hidden": [WIDTH], "activation": activation}
    config = {"env.id": env_id, "network": network, "algorithm": keys | {"gamma": GAMMA}}
    algorithm = make_agent(load_config(config).leaving_out(()), UserObjects()).untraced_algorithm(
        block=100
    )
    params = pack(our_params(keys["name"], theirs, "before/"))
    return algorithm, algorithm._new_learner(params, jax.random.key(0))


def inputs(observation: np.ndarray) -> Any:
    from jaxrl import Batch

    return Batch(observation=observation, mask=None, memory={}, dropout=None)


def ppo_pairs(env_id: str, theirs: Arrays) -> dict[str, tuple[Any, Any]]:
    import jax

    keys = {"name": "ppo", "learning_rate": RATE, "rollout_steps": TICKS, "minibatches": 1}
    keys |= {"gae_lambda": LAMBDA, "clip": CLIP, "entropy_weight": ENTROPY_WEIGHT}
    keys |= {"value_weight": VALUE_WEIGHT}
    ppo, learner = our_algorithm(env_id, theirs, "tanh", **keys, epochs=EPOCHS)
    shorter, _ = our_algorithm(env_id, theirs, "tanh", **keys, epochs=EPOCHS - 1)
    seen = inputs(theirs["observation"])
    policy = jax.vmap(lambda tick: ppo.act(learner.params, tick).policy)(seen)
    rollout = seen.replace(
        **{name: theirs[name] for name in ("action", "reward", "terminated", "truncated")},
        next=inputs(theirs["next_observation"]),
        log_prob=policy.log_prob(theirs["action"]),
        valid=np.ones((TICKS, OBSERVERS), bool),
    )
    rollout = jax.tree.map(jax.numpy.asarray, rollout)
    scored = ppo.advantages(rollout, lambda x: ppo.network.apply(learner.params, x).value, LAMBDA)
    trained, metrics = ppo.update(learner, rollout, None)
    # They log the KL of the last epoch alone, and we the mean of all.
    kl = EPOCHS * metrics["kl"] - (EPOCHS - 1) * shorter.update(learner, rollout, None)[1]["kl"]
    surrogate, value, entropy = (
        theirs[f"train/{name}_loss"] for name in ("policy_gradient", "value", "entropy")
    )
    return {
        "log-probabilities": (rollout.log_prob, theirs["log_probs"]),
        "advantages": (scored.advantage, theirs["advantages"]),
        "loss": (metrics["loss"], surrogate + VALUE_WEIGHT * value + ENTROPY_WEIGHT * entropy),
        "policy loss": (metrics["policy_loss"], surrogate),
        "value loss": (metrics["value_loss"], value),
        "entropy": (metrics["entropy"], -entropy),
        "last epoch's KL": (kl, theirs["train/approx_kl"]),
        "clip fraction": (metrics["clip_fraction"], theirs["train/clip_fraction"]),
        "explained variance": (metrics["explained_variance"], theirs["train/explained_variance"]),
        "trained weights": (trained.params, our_params("ppo", theirs, "after/")),
    }


def off_policy_pairs(name: str, env_id: str, theirs: Arrays) -> dict[str, tuple[Any, Any]]:
    import jax

    keys = {"name": name, "buffer_size": 100} | ({"double_q": False} if name == "dqn" else {})
    algorithm, learner = our_algorithm(env_id, theirs, "relu", **keys)
    learner = learner.replace(target_params=our_params(name, theirs, "target/"))
    terminated = theirs["dones"][:, 0] > 0
    steps = inputs(theirs["observations"]).replace(
        # They store continuous actions from -1 to 1, and Pendulum's bounds are -2 and 2.
        action=theirs["actions"][:, 0] if name == "dqn" else 2 * theirs["actions"],
        reward=theirs["rewards"][:, 0],
        discount=np.where(terminated, 0, GAMMA),
        terminated=terminated,
        next=inputs(theirs["next_observations"]),
        noise=theirs["noises"][0],
        valid=np.ones(len(terminated), bool),
    )
    with mock.patch("jax.random.normal", return_value=theirs["noises"][1]):
        steps = steps.replace(target=algorithm.target(learner, steps, None))
    steps = jax.tree.map(jax.numpy.asarray, steps)
    gradient, metrics = algorithm.gradient(algorithm.step_loss, learner.params, steps)
    losses = {key[6:]: value for key, value in theirs.items() if key.endswith("loss")}
    pairs = {"loss": (metrics["loss"], sum(losses.values()))}
    if name != "dqn":
        pairs["critics' loss"] = metrics["value_loss"], losses["critic_loss"]
        pairs["policy loss"] = metrics["policy_loss"], losses["actor_loss"]
    expected = our_params(name, theirs, "gradient/")
    return pairs | {f"gradient, {key}": (part, expected[key]) for key, part in gradient.items()}


def compare(name: str, env_id: str, theirs: Arrays) -> bool:
    from jax.flatten_util import ravel_pytree

    pairs = ppo_pairs(env_id, theirs) if name == "ppo" else off_policy_pairs(name, env_id, theirs)
    print(f"{name} on {env_id}\n  {'':26}{'largest':>10}{'difference':>12}")
    agreed = True
    for label, pair in pairs.items():
        our, their = (ravel_pytree(each)[0] for each in pair)
        size, difference = np.abs(their).max(), np.abs(our - their).max()
        close = bool(difference <= TOLERANCE * size + 1e-6)
        print(f"  {label:26}{size:10.4g}{difference:12.1e}{'' if close else '  DIFFERS'}")
        agreed &= close
    return agreed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="an interpreter that has stable-baselines3")
    parser.add_argument("--record-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.record_into:
        for name, env_id in CASES:
            found = their_ppo(env_id) if name == "ppo" else their_off_policy(name, env_id)
            np.savez(arguments.record_into / f"{name}-{env_id}.npz", **found)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        python = arguments.python
        subprocess.run([python, __file__, python, "--record-into", folder], check=True)
        agreed = [compare(*case, dict(np.load(f"{folder}/{'-'.join(case)}.npz"))) for case in CASES]
    return 0 if all(agreed) else 1


if __name__ == "__main__":
    sys.exit(main())
