"""Sizing a job: train briefly at several numbers of observers, and compare them."""

import multiprocessing
import signal
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from jaxrl.config.loading import load_config
from jaxrl.config.schema import Config
from jaxrl.studies.bench_trial import Trial, serve
from jaxrl.support.errors import InputError

_ENDLESS = 10**15
_HEADINGS = ("Observers", "Compile s", "Steps/s", "GPU busy %", "GPU GiB", "Host GiB")


def sized(config: Config, observers: int) -> Config:
    """The config of a trial: it trains until it is stopped, and sends nothing anywhere."""
    changes = {
        "num_observers": observers,
        "total_steps": _ENDLESS,
        "stop_at_return": None,
        "logging.sinks": [name for name in config.logging.sinks if name == "tensorboard"],
        "logging.every_steps": config.logging.every_steps or -(-config.total_steps // 1000),
        "monitor.enabled": True,
        "monitor.interval": 0.2,
        "evaluation.episodes": 0,
        "evaluation.gif": False,
        "checkpoint.every_steps": None,
        "checkpoint.every_seconds": None,
    }
    return load_config(config, changes)


def run_trial(config: Config, seconds: float) -> Trial:
    """Use a fresh process, so that peak memory is the trial's own and its death is only a row."""
    context = multiprocessing.get_context("spawn")
    inbox, outbox = context.Pipe(duplex=False)
    with TemporaryDirectory(prefix="jaxrl-bench-") as folder, inbox:
        process = context.Process(
            target=serve, args=(config, seconds, Path(folder) / "run", outbox)
        )
        process.start()
        outbox.close()
        try:
            answer = inbox.recv()
            process.join(timeout=10)
        except EOFError:
            process.join()
            answer = _died(config.num_observers, process.exitcode)
        finally:
            process.kill()
            process.join()
    if isinstance(answer, InputError):
        raise answer
    return answer


def _died(observers: int, status: int | None) -> Trial:
    if status == -getattr(signal, "SIGKILL", 9):
        detail = "It was killed, as the system does when memory runs out."
        return Trial(observers, problem="out of memory", detail=detail)
    return Trial(observers, problem="failed", detail=f"It ended with status {status}.")


def fastest(trials: Sequence[Trial]) -> Trial | None:
    trained = [trial for trial in trials if trial.problem is None]
    return max(trained, key=lambda trial: trial.steps_per_second or 0, default=None)


def table(trials: Sequence[Trial]) -> list[str]:
    lines = [_aligned(_HEADINGS)]
    for trial in trials:
        if trial.problem:
            lines.append(f"{_aligned([f'{trial.observers:,}'])}  {trial.problem}: {trial.detail}")
            continue
        figures = (
            (trial.observers, ","),
            (trial.compile_seconds, ".1f"),
            (trial.steps_per_second, ",.0f"),
            (trial.gpu_percent, ".0f"),
            (trial.gpu_gib, ".2f"),
            (trial.host_gib, ".2f"),
        )
        lines.append(_aligned(["-" if x is None else format(x, form) for x, form in figures]))
    return lines


def _aligned(cells: Sequence[str]) -> str:
    return "  ".join(f"{cell:>11}" for cell in cells)
