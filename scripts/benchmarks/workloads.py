"""The work that is measured, stated once for jaxrl and for whatever it is compared with.

A job takes `steps` and is then scored. A peer's compiled call takes `block` steps.
"""

from typing import Any

Job = dict[str, Any]

GAMMA, GAE_LAMBDA, CLIP, MAX_GRAD_NORM = 0.99, 0.95, 0.2, 0.5
ENTROPY_WEIGHT, VALUE_WEIGHT = 0.01, 0.5
LEARNING_STARTS, TARGET_PERIOD = 100, 250
SCORE_EPISODES = 100
UNFALLING = {"theta_threshold_radians": 1e9, "x_threshold": 1e9}
"""Every CartPole episode then lasts 500 steps, whatever the policy."""

_PPO = {"algorithm": "ppo", "hidden": (64, 64), "epochs": 4, "learning_rate": 5e-4, "block": 2**15}
_CARTPOLE, _BREAKOUT = _PPO | {"env": "CartPole-v1"}, _PPO | {"env": "Breakout-MinAtar"}
SHAPES: dict[str, Job] = {
    "small": _CARTPOLE | {"observers": 4, "ticks": 128, "minibatches": 4, "steps": 2**19},
    "wide": _CARTPOLE | {"observers": 256, "ticks": 64, "minibatches": 4, "steps": 2**20},
    "pixels": _BREAKOUT | {"observers": 64, "ticks": 128, "minibatches": 8, "steps": 2**18},
}

# Playground's networks and rates for DM Control. A wide shape has its observers and its minibatch
# too, and a narrow one takes enough updates to learn something on a CPU.
_ROBOT = _PPO | {"hidden": (32,) * 4, "critic_hidden": (256,) * 5, "learning_rate": 1e-3}
_ROBOT |= {"gamma": 0.995, "clip": 0.3}
_ROBOT_SHAPES = {
    "wide": {"observers": 2048, "ticks": 30, "minibatches": 2, "steps": 4 * 2048 * 30},
    "narrow": {"observers": 64, "ticks": 32, "minibatches": 4, "steps": 2**19},
}
ROBOTS: dict[str, Job] = {
    f"{name}, {shape}": _ROBOT | sizes | {"env": f"playground:{name}"}
    for name in ("CartpoleSwingup", "CheetahRun")
    for shape, sizes in _ROBOT_SHAPES.items()
}

# The settings of JaxMARL's own IPPO.
TEAM = _PPO | {"env": "jaxmarl:MPE_simple_spread_v3", "learning_rate": 2.5e-4, "steps": 2**20}
TEAM |= {"observers": 16, "ticks": 128, "minibatches": 4}

_REPLAY = {"observers": 1, "hidden": (64, 64), "learning_rate": 1e-3, "buffer": 100_000}
_SAC = _REPLAY | {"algorithm": "sac", "env": "Pendulum-v1", "batch": 256, "block": 250}
_DQN = _REPLAY | {"algorithm": "dqn", "env": "CartPole-v1", "batch": 64, "block": 1000}
OFF_POLICY: dict[str, Job] = {
    "sac-64": _SAC | {"steps": 5000},
    "sac-256": _SAC | {"hidden": (256, 256), "steps": 1000},
    "dqn": _DQN | {"steps": 15_000},
}


def reinforce(observers: int, steps: float, short: bool = False) -> Job:
    """With a rate of 0 the policy stays random, and its episodes short."""
    job = {"algorithm": "reinforce", "env": "CartPole-v1", "hidden": (32,), "block": 400_000}
    job |= {"learning_rate": 0} if short else {"learning_rate": 0.02, "params": UNFALLING}
    return job | {"observers": observers, "steps": steps}


def jaxrl_config(job: Job) -> dict[str, Any]:
    from textbook import textbook  # The peers read this file too, and have no jaxrl.

    name = job["algorithm"]
    algorithm = {"name": name, "learning_rate": job["learning_rate"], "gamma": GAMMA}
    if name == "ppo":
        algorithm |= {
            "rollout_steps": job["ticks"],
            "epochs": job["epochs"],
            "minibatches": job["minibatches"],
            "gae_lambda": GAE_LAMBDA,
            "clip": CLIP,
            "max_grad_norm": MAX_GRAD_NORM,
            "entropy_weight": ENTROPY_WEIGHT,
            "value_weight": VALUE_WEIGHT,
        }
    elif name != "reinforce":
        algorithm |= {"batch_size": job["batch"], "buffer_size": job["buffer"]}
        algorithm |= {"learning_starts": LEARNING_STARTS, "rollout_steps": 1}
        algorithm |= {"target_period": TARGET_PERIOD} if name == "dqn" else {}
    config = {
        "total_steps": job["steps"],
        "num_observers": job["observers"],
        "env": {"id": job["env"], "params": job.get("params", {})},
        "network": {"hidden": job["hidden"], "activation": "tanh" if name == "ppo" else "relu"},
        "algorithm": algorithm,
    }
    if job["env"].startswith("jaxmarl:"):
        config["network"]["critic_inputs"] = ["observation"]
    if "critic_hidden" in job:
        # Brax's own settings, as docs/robots.md translates them.
        algorithm |= {"gamma": job["gamma"], "clip": job["clip"], "value_weight": 0.25}
        algorithm |= {"max_grad_norm": None, "adam_epsilon": 1e-8}
        config["network"]["initial_std"] = 0.5
        config["network"] |= {"critic_hidden": job["critic_hidden"], "activation": "silu"}
        config["normalize"] = {"observations": True, "rewards": True}
    return textbook(config)
