"""Stable-Baselines3's PPO on the CPU, as its manual advises for networks this small."""

import time

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks import workloads
from benchmarks.workers.serving import Figures, Job, peak_mib, serve

_THREADS = torch.get_num_threads()
_RECENT_EPISODES = 20


def ppo(job: Job) -> Figures:
    """With no `steps`, train only for the window and take no score."""
    batch = job["observers"] * job["ticks"]
    minibatch = batch // job["minibatches"]
    torch.set_num_threads(1 if minibatch <= 256 else _THREADS)  # Threads slow small products.
    model = PPO(
        "MlpPolicy",
        DummyVecEnv([lambda: gymnasium.make(job["env"])] * job["observers"]),
        policy_kwargs={"net_arch": list(workloads.HIDDEN), "activation_fn": torch.nn.Tanh},
        n_steps=job["ticks"],
        batch_size=minibatch,
        n_epochs=job["epochs"],
        learning_rate=job["learning_rate"],
        gamma=workloads.GAMMA,
        gae_lambda=workloads.GAE_LAMBDA,
        clip_range=workloads.CLIP,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        ent_coef=workloads.ENTROPY_WEIGHT,
        vf_coef=workloads.VALUE_WEIGHT,
        seed=job["seed"],
        device="cpu",
    )
    model.set_logger(Logger(None, []))
    model.learn(batch)
    seconds, figures = 0.0, {}
    while seconds < job["seconds"] or (job["steps"] and "score" not in figures):
        began = time.perf_counter()
        model.learn(batch, reset_num_timesteps=False)
        seconds += time.perf_counter() - began
        if job["steps"] and model.num_timesteps >= job["steps"] and "score" not in figures:
            episodes = workloads.SCORE_EPISODES
            envs = make_vec_env(job["env"], episodes, job["seed"])
            figures["score"] = float(evaluate_policy(model, envs, episodes, deterministic=False)[0])
    speed = (model.num_timesteps - batch) / seconds
    return figures | {"speed": speed, "window_seconds": seconds, "peak_mib": peak_mib()}


def solve(job: Job) -> Figures:
    """RL Zoo's settings for CartPole-v1."""
    torch.set_num_threads(1)
    model = PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8, job["seed"]),
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        stats_window_size=_RECENT_EPISODES,
        seed=job["seed"],
        device="cpu",
    )

    def is_solved() -> bool:
        returns = [episode["r"] for episode in model.ep_info_buffer]
        return len(returns) == _RECENT_EPISODES and np.mean(returns) >= workloads.SOLVED

    model.set_logger(Logger(None, []))
    model.learn(min(job["steps"], 100_000), lambda *_: model.num_timesteps % 256 or not is_solved())
    return {"solved_at_step": model.num_timesteps if is_solved() else None}


if __name__ == "__main__":
    serve(ppo, solve, packages=("stable-baselines3", "torch", "gymnasium"))
