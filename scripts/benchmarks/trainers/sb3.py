"""Stable-Baselines3 and SBX on Gymnasium's environments, at equal work or racing to a score."""

import time
from importlib import import_module
from typing import Any

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks import workloads
from benchmarks.workloads import Job


def _model(job: Job, name: str) -> Any:
    env = DummyVecEnv([lambda: gymnasium.make(name)] * job["observers"])
    common = {"learning_rate": job["learning_rate"], "gamma": workloads.GAMMA, "seed": job["seed"]}
    common |= {"policy_kwargs": {"net_arch": list(job["hidden"])}}
    if job["trainer"] == "sbx":
        import sbx

        common |= {"buffer_size": job["buffer"], "batch_size": job["batch"], "train_freq": 1}
        common |= {"learning_starts": workloads.LEARNING_STARTS}
        if job["algorithm"] == "sac":
            return sbx.SAC("MlpPolicy", env, **common)
        return sbx.DQN("MlpPolicy", env, target_update_interval=workloads.TARGET_PERIOD, **common)
    torch.set_num_threads(1)  # Threads slow products this small, as a GPU would.
    return PPO(
        "MlpPolicy",
        env,
        n_steps=job["ticks"],
        batch_size=job["observers"] * job["ticks"] // job["minibatches"],
        n_epochs=job["epochs"],
        gae_lambda=workloads.GAE_LAMBDA,
        clip_range=workloads.CLIP,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        ent_coef=workloads.ENTROPY_WEIGHT,
        vf_coef=workloads.VALUE_WEIGHT,
        device="cpu",
        **common,
    )


def train(job: Job) -> dict[str, float]:
    name, marks = job["env"].removeprefix("gymnasium:"), []
    model = _model(job, name)
    model.set_logger(Logger(None, []))

    def note(*_: Any) -> bool:
        marks.append((model.num_timesteps, time.perf_counter()))
        return True

    model.learn(job["steps"], note)
    (steps, began), (all_steps, ended) = marks[len(marks) // 2], marks[-1]
    envs = make_vec_env(name, workloads.SCORE_EPISODES, job["seed"])
    score = evaluate_policy(model, envs, workloads.SCORE_EPISODES, deterministic=False)[0]
    return {"speed": (all_steps - steps) / (ended - began), "score": float(score)}


def race(job: Job) -> dict[str, Any]:
    """Until the mean return of the last 100 episodes, which it logs, reaches the target."""
    torch.set_num_threads(1)
    # make_vec_env turns rendering on by default, and LunarLander's exhaust then slows every step.
    env = make_vec_env(job["env"], job["observers"], job["seed"], env_kwargs={"render_mode": None})
    env = VecNormalize(env, gamma=job["ppo"]["gamma"]) if job["normalize"] else env
    library = import_module({"sb3": "stable_baselines3", "sbx": "sbx"}[job["trainer"]])
    model = library.PPO("MlpPolicy", env, seed=job["seed"], device="cpu", **job["ppo"])
    model.set_logger(Logger(None, []))

    def is_reached() -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer]
        return len(returns) == 100 and sum(returns) / 100 >= job["target"]

    model.learn(job["steps"], lambda step, _: not (step["dones"].any() and is_reached()))
    return {"reached": is_reached(), "steps": model.num_timesteps}
