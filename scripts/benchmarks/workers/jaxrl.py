"""jaxrl through `fit`, timed by the steps and the clock in the run's own `metrics.jsonl`."""

import json
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import jax
import psutil

import jaxrl
from benchmarks.workers.serving import Figures, Job, peak_mib, serve
from benchmarks.workloads import SCORE_EPISODES

Row = dict[str, Any]

_WARM_UP_SHARE = 0.2
_ROWS_IN_A_RUN = 1000
_LENGTH = "episode/length_mean"


class Sleeper(jaxrl.Sink):
    patience_seconds = 1.2  # Slow but not hung, and its backlog is not waited for.

    def write(self, record: Any) -> None:
        time.sleep(1)

    def flush(self) -> None:
        time.sleep(1)


def _nothing(_: Any) -> None:
    pass


ATTACHMENTS: dict[str, dict[str, Any]] = {
    "sleeper": {"sinks": [Sleeper()]},
    "on_episode": {"on_episode": _nothing},
    "on_episode, batched": {"on_episode": jaxrl.batched(_nothing)},
    "on_episode, with_trajectory": {"on_episode": jaxrl.with_trajectory(_nothing)},
    "on_step": {"on_step": _nothing},
    "on_step, batched": {"on_step": jaxrl.batched(_nothing)},
}
_speeds: dict[str, float] = {}
"""What earlier jobs of this process found, for those that must take the same steps."""


def ppo(job: Job) -> Figures:
    with _trained(job, job["steps"]) as (run, rows):
        figures = {"compile_seconds": rows[0]["time"]}
        figures |= _steady(job, _figures(rows)["speed"]) | {"peak_mib": peak_mib()}
        scores = run.evaluate(SCORE_EPISODES, overrides={"evaluation.greedy": False})
        return figures | {"score": float(scores.mean)}


def reinforce(job: Job) -> Figures:
    """The window opens once episodes are long."""
    steps, compile_seconds = 2 * job["steps"], None
    while True:
        with _trained(job, steps) as (_, rows):
            compile_seconds = compile_seconds or rows[0]["time"]
        long = [i for i, row in enumerate(rows) if row[_LENGTH] >= job["long_episode"]]
        if not long or long[0] == len(rows) - 1:
            raise RuntimeError("Its episodes never grew long.")
        figures = _figures(rows, long[0])
        if figures["window_seconds"] >= 0.6 * job["seconds"]:
            break
        steps = rows[long[0]]["step"] + int(figures["speed"] * job["seconds"])
    before = [0] + [row["step"] for row in rows]
    scored = [
        row
        for start, row in zip(before, rows, strict=False)
        if start < job["steps"] and row["step"] > 0.9 * job["steps"]
    ]
    score = _episode_mean(scored, "episode/return_mean")
    return figures | {"compile_seconds": compile_seconds, "score": score, "peak_mib": peak_mib()}


def steady(job: Job) -> Figures:
    """A first run of `steps` compiles the program and shows how many steps fill the window."""
    with _trained(job, job["steps"]) as (_, rows):
        figures = {"compile_seconds": rows[0]["time"]}
    figures |= _steady(job, _figures(rows)["speed"])
    _speeds[job.get("remember", "")] = figures["speed"]
    gpu_peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return figures | {"gpu_gib": gpu_peak and gpu_peak / 2**30}


def once(job: Job) -> Figures:
    """One run: of `steps`, or of a window's length at the speed that the job `like` found."""
    if "like" in job:
        speed = _speeds[job["like"]]
        job = job | {"steps": _steps_to_fill(job, speed)}
        if "as_if_seconds" in job:
            every = max(int(speed * job["as_if_seconds"] / _ROWS_IN_A_RUN), 1)
            every = min(every, job["steps"] // 10)
            job["overrides"] = job["overrides"] | {"logging.every_steps": every}
    began = time.perf_counter()
    with _trained(job, job["steps"]) as (_, rows):
        outside = time.perf_counter() - began - (rows[-1]["time"] - rows[0]["time"])
    return _figures(rows) | {"outside_seconds": outside, "peak_mib": peak_mib()}


def upkeep(job: Job) -> Figures:
    """Read, twice within a long run, the CPU time of all but the threads that train."""
    process, seconds, readings = psutil.Process(), 15 * job["seconds"], []

    def read() -> None:
        helpers = {each.native_id for each in threading.enumerate() if each.name != "MainThread"}
        used = sum(t.user_time + t.system_time for t in process.threads() if t.id in helpers)
        used += sum(sum(child.cpu_times()[:2]) for child in process.children(recursive=True))
        readings.append((time.perf_counter(), used))

    timers = [threading.Timer(share * seconds, read) for share in (0.2, 0.7)]
    for timer in timers:
        timer.start()
    with _trained(job, int(_speeds[job["like"]] * seconds)):
        (began, before), (ended, after) = readings
    return {"machine_percent": 100 * (after - before) / (ended - began) / psutil.cpu_count()}


def bare(job: Job) -> Figures:
    """The compiled chunks alone, one ahead as in training, with only their steps read."""
    import numpy as np

    from jaxrl.config.loading import load_config
    from jaxrl.core.state import to_words
    from jaxrl.core.step import Recording
    from jaxrl.drivers.chunk import Limits
    from jaxrl.drivers.layout import Layout, choose_devices
    from jaxrl.drivers.programs import agent_for, program_for
    from jaxrl.imports import Given
    from jaxrl.training.loop import CHUNK_SECONDS

    config = load_config(job["config"], _overrides(job, 2**62))
    layout = Layout(choose_devices(config.devices), 1, config.num_observers)
    program = program_for(agent_for(config, Given()), layout, Recording())
    program.executables.compile()
    driver = program.driver([config])
    driver.start()
    steps = np.full(1, _speeds[job["like"]] * CHUNK_SECONDS, np.int32)
    limits = Limits(steps, to_words([config.total_steps]))
    (report,), counts, marks = driver.chunk(limits), [], []
    while len(marks) < 2 or marks[-1] - marks[0] < job["seconds"]:
        (ahead,) = driver.chunk(limits)
        counts.append(int(np.asarray(report.steps).sum()))
        marks.append(time.perf_counter())
        report = ahead
    jax.block_until_ready(report)
    return {"speed": sum(counts[1:]) / (marks[-1] - marks[0])}


def _overrides(job: Job, steps: int) -> dict[str, Any]:
    usual = {"seed": job["seed"], "total_steps": steps, "evaluation.episodes": 0}
    return usual | job.get("overrides", {})


@contextmanager
def _trained(job: Job, steps: int) -> Iterator[tuple[jaxrl.Run, list[Row]]]:
    run = jaxrl.fit(job["config"], _overrides(job, steps), **ATTACHMENTS.get(job.get("attach"), {}))
    lines = (run.path / "metrics.jsonl").read_text().splitlines()
    yield run, [json.loads(line) for line in lines]
    shutil.rmtree(run.path, ignore_errors=True)  # An abandoned sink may still be reading it.


def _steps_to_fill(job: Job, speed: float) -> int:
    return int(speed * job["seconds"] / (1 - _WARM_UP_SHARE))


def _steady(job: Job, speed: float) -> Figures:
    steps = 0
    while True:
        steps = max(_steps_to_fill(job, speed), 2 * steps, job["steps"] // 2)
        with _trained(job, steps) as (_, rows):
            figures = _figures(rows)
        if figures["window_seconds"] >= 0.6 * job["seconds"]:
            return figures
        speed = figures["speed"]


def _figures(rows: list[Row], opening: int | None = None) -> Figures:
    """The window runs from the row `opening`, or the end of the warm-up, to the last row."""
    if opening is None:
        opening = int(_WARM_UP_SHARE * len(rows))
    seconds = rows[-1]["time"] - rows[opening]["time"]
    return {
        "speed": (rows[-1]["step"] - rows[opening]["step"]) / seconds,
        "window_seconds": seconds,
        "episode_length": _episode_mean(rows[opening + 1 :], _LENGTH),
        "steps_taken": rows[-1]["step"],
    }


def _episode_mean(rows: list[Row], key: str) -> float | None:
    count = sum(row["episode/count"] for row in rows)
    return sum(row["episode/count"] * row.get(key, 0) for row in rows) / count if count else None


if __name__ == "__main__":
    # As for the peers, importing and starting the device are not counted as compiling.
    for module in ("gymnax", "tensorboardX", "jaxrl.training.fit", "jaxrl.training.session"):
        import_module(module)
    jax.devices()
    serve(ppo, reinforce, steady, once, upkeep, bare, packages=("jaxrl", "jax", "gymnax"))
