"""jaxrl as a user calls it, timed by the steps and the clock in the run's own metrics."""

import os
from typing import Any

import jax

import jaxrl
from benchmarks.workloads import SCORE_EPISODES, Job, jaxrl_config

_WARM_UP_SHARE = 0.2


def _nothing(_: Any) -> None:
    pass


_CALLBACKS: dict[str | None, dict[str, Any]] = {
    None: {},
    "episodes": {"on_episode": jaxrl.batched(_nothing)},
    "episode": {"on_episode": _nothing},
    "trajectory": {"on_episode": jaxrl.with_trajectory(_nothing)},
    "steps": {"on_step": jaxrl.batched(_nothing)},
    "step": {"on_step": _nothing},
}


def _of_study(runs: list[jaxrl.Run]) -> dict[str, float]:
    """Its runs share one clock, which each records as it ends."""
    times = [run.summary["time"] for run in runs]
    seconds = max(each["training"] + each.get("simulating", 0) for each in times)
    return {"speed": sum(run.summary["steps"] for run in runs) / seconds}


def train(job: Job) -> dict[str, float]:
    if "cores" in job:  # Before JAX starts its threads.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: job["cores"]])
    config, seeds = job.get("preset") or jaxrl_config(job), job.get("seeds", 1)
    is_scored = job["algorithm"] != "reinforce"
    keys = {"evaluation.episodes": SCORE_EPISODES * is_scored, "evaluation.greedy": False}
    keys |= {"env.id": job["env"], "total_steps": job["steps"]} | job.get("keys", {})
    if "devices" in job:
        jax.config.update("jax_num_cpu_devices", job["devices"])
        keys["devices"] = job["devices"]
    if seeds > 1:
        return _of_study(jaxrl.sweep(config, keys | {"evaluation.episodes": 0}, seeds=range(seeds)))
    run = jaxrl.fit(config, keys | {"seed": job["seed"]}, **_CALLBACKS[job.get("callback")])
    rows = run.metrics.drop_duplicates("step")
    first, last = rows.iloc[int(_WARM_UP_SHARE * len(rows))], rows.iloc[-1]
    speed = (last["step"] - first["step"]) / (last["time"] - first["time"])
    score = {"score": run.summary["evaluation"]["final"]} if is_scored else {}
    return {"speed": speed, "compile_seconds": rows["time"].iloc[0]} | score
