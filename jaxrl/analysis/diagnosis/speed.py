"""Checks of where a run's time is lost."""

import math
import re

import numpy as np

from jaxrl.analysis.diagnosis.finding import Finding, change
from jaxrl.analysis.diagnosis.history import History
from jaxrl.support.components import split_id

_SECONDS_WORTH_SAVING = 10
_IDLE_PERCENT = 10


def speed_findings(run: History) -> list[Finding]:
    """At most one, as a slow callback also leaves the rest idle."""
    found = slow_callback(run) or slow_environment(run) or idle_gpu(run)
    return [found] if found else []


def slow_callback(run: History) -> Finding | None:
    match run.summary.get("callbacks"):
        case {"seconds": float(seconds), "share": float(share)}:
            if share < 0.7 or seconds < _SECONDS_WORTH_SAVING:
                return None
        case _:
            return None
    return Finding(
        "slow_callback",
        run.steps,
        f"Callbacks took {seconds:.0f} s, which is {share:.0%} of the time.",
        "Wrap each function in callbacks.on_step and callbacks.on_episode in jaxrl.batched, which "
        "calls it once for each update, with arrays. If it is batched already, make it do less.",
    )


def slow_environment(run: History) -> Finding | None:
    # The runs of a study share one process, so their steps add up. Older ones do not say how many.
    together = run.summary.get("trained_together", math.nan if run.summary.get("group") else 1)
    speed, observers = together * run.median("speed/steps_per_second"), run.config.num_observers
    if not speed < 1000 or not (busy := _while_training(run, "host/process_cpu_percent")) < 15:
        return None
    is_on_cpu = run.summary.get("devices") == ["cpu"]
    if not is_on_cpu and not _gpu_percent(run) < _IDLE_PERCENT:
        return None  # It may have been waiting for the device.
    if (workers := run.config.env.workers) is None:
        advice = f"Set env.workers to {observers}" if observers > 1 else ""
    else:
        advice = change("env.workers", workers, observers) if max(workers, 1) < observers else ""
    more = 4 * observers
    advice = advice or f"{change('num_observers', observers, more)}, and set env.workers to {more}"
    return Finding(
        "slow_environment",
        run.steps,
        f"Training made {speed:.0f} steps a second, and used {busy:.0f}% of one core. It spent the "
        "rest of the time waiting for the environment.",
        f"{advice}. If the environment keeps every core busy, only a faster one will help.",
    )


def idle_gpu(run: History) -> Finding | None:
    is_short = not run.metrics["time"].max(initial=0) > 6 * _SECONDS_WORTH_SAVING
    if is_short or split_id(run.config.env.id)[0] == "gymnasium":  # There it is the usual case.
        return None
    if not (busy := _gpu_percent(run)) < _IDLE_PERCENT:
        return None
    observers = run.config.num_observers
    return Finding(
        "idle_gpu",
        run.steps,
        f"The GPU was busy for {busy:.0f}% of the time.",
        f"{change('num_observers', observers, 8 * observers)}. Or train several seeds at once.",
    )


def _gpu_percent(run: History) -> float:
    """Of the busiest GPU that trained. Only those have JAX's memory logged."""
    names = dict.fromkeys(name for row in run.system.rows[-10:] for name in row)
    gpus = [match[1] for name in names if (match := re.fullmatch("(.*gpu/.+)/jax_live_gib", name))]
    busy = [_while_training(run, f"{gpu}/utilization_percent") for gpu in gpus]
    return float(np.max(busy)) if busy else math.nan


def _while_training(run: History, name: str) -> float:
    """The median of a reading after compiling. NaN if that was too short a time to judge."""
    log = run.system
    rows = (log["step"] > 0) & (log["step"] < run.steps) & np.isfinite(log[name])
    if rows.sum() < 3 or np.ptp(log["time"][rows]) < _SECONDS_WORTH_SAVING:
        return math.nan
    return float(np.sort(log[name][rows])[rows.sum() // 2])
