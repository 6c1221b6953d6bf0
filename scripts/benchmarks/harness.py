"""Running a suite's cases, each in a process of its own, and judging their ratios."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import numpy as np
from scipy import stats

from benchmarks.peers import PEERS, Environments, last_line
from benchmarks.suites import Case, Ratio, Suite

_SCRIPTS = Path(__file__).resolve().parents[1]
_FIGURES = {
    "speed": ("Steps/s", ",.0f"),
    "seconds": ("Process s", ".1f"),
    "compile_seconds": ("Compile s", ".1f"),
    "peak_mib": ("Peak MiB", ",.0f"),
    "score": ("Score", ".4g"),
}


class Harness:
    def __init__(self, suite: Suite, peers: Environments, scratch: Path, smoke: bool) -> None:
        self._suite, self._peers, self._scratch, self._smoke = suite, peers, scratch, smoke
        left_out = PEERS.keys() - peers.chosen
        self._cases = {n: case for n, case in suite.cases.items() if case.trainer not in left_out}
        self._found: dict[str, dict[int, dict[str, float]]] = {name: {} for name in self._cases}
        self._errors: dict[str, str] = {}

    def measure(self, repeats: int, seconds: float) -> Iterator[None]:
        """Yields after each case. Past `repeats`, only those of an unresolved ratio are run."""
        deadline, repeat, names = time.monotonic() + seconds, 0, list(self._cases)
        while names and (repeat < repeats or time.monotonic() < deadline):
            for name in names[:: -1 if repeat % 2 else 1]:  # So that drift favours none.
                print(f"[{repeat + 1}] {name}", file=sys.stderr, flush=True)
                try:
                    self._found[name][repeat] = self._run(self._cases[name], repeat)
                except RuntimeError as error:
                    self._errors[name] = str(error)
                yield
            repeat += 1
            if repeat >= repeats:
                unresolved = [r for r in self._suite.ratios if self._judge(r)[-1] == "unresolved"]
                wanted = {name for r in unresolved for pair in self._pairs(r) for name in pair}
                names = [name for name in names if name in wanted]
            names = [name for name in names if name not in self._errors]

    def results(self) -> dict[str, Any]:
        ratios = {ratio.name: self._judge(ratio) for ratio in self._suite.ratios}
        return {"cases": self._found, "ratios": ratios, "errors": self._errors}

    def has_own_failure(self) -> bool:
        return any(self._cases[name].trainer not in PEERS for name in self._errors)

    def page(self) -> str:
        def cell(name: str, figure: str) -> str:
            values, form = list(self._series(name, figure).values()), _FIGURES[figure][1]
            if figure == "compile_seconds":
                values = values[:1]  # Later repeats find the cache full.
            if len(values) < 2:
                return "".join(f"{value:{form}}" for value in values)
            return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

        cases = [[name, *(cell(name, figure) for figure in _FIGURES)] for name in self._cases]
        ratios = [[ratio.name, *self._judge(ratio)] for ratio in self._suite.ratios]
        parts = [
            self._suite.method + " **Tiny sizes: these figures mean nothing.**" * self._smoke,
            table(["Case", *(heading for heading, _ in _FIGURES.values())], cases),
            table(["Ratio", "Mean", "90% interval", "Repeats", "Target", "Verdict"], ratios),
            *(f"{name} failed: {error}" for name, error in self._errors.items()),
        ]
        return "\n\n".join(parts)

    def _series(self, name: str, figure: str) -> dict[int, float]:
        found = self._found.get(name, {})
        return {repeat: row[figure] for repeat, row in found.items() if figure in row}

    def _pairs(self, ratio: Ratio) -> list[tuple[str, str]]:
        """Each case, with the best of those that it is set against."""

        def typical(name: str) -> float:
            return median(self._series(name, ratio.figure).values() or [0])

        return [(above, max(rivals, key=typical)) for above, *rivals in ratio.cases]

    def _judge(self, ratio: Ratio) -> list[str]:
        pairs = [[self._series(name, ratio.figure) for name in pair] for pair in self._pairs(ratio)]
        repeats = set.intersection(*(set(series) for pair in pairs for series in pair))
        logs = np.log([geometric_mean(a[r] / b[r] for a, b in pairs) for r in repeats])
        target = f"at least {ratio.least:g}" if ratio.least else f"at most {ratio.most:g}"
        if not repeats:
            return ["", "", "0", "", "not measured"]
        low, high = 0, np.inf
        if len(logs) > 1:
            low, high = np.exp(stats.t.interval(0.9, len(logs) - 1, logs.mean(), stats.sem(logs)))
        if (ratio.least, ratio.most) == (0, np.inf):
            target = verdict = ""
        elif ratio.least <= low and high <= ratio.most:
            verdict = "met"
        else:
            verdict = "MISSED" if high < ratio.least or low > ratio.most else "unresolved"
        return [
            f"{np.exp(logs.mean()):.2f}",
            f"{low:.2f} to {high:.2f}",
            str(len(logs)),
            target,
            verdict,
        ]

    def _run(self, case: Case, repeat: int) -> dict[str, float]:
        if case.trainer != "python":
            if case.trainer in PEERS and (problem := self._peers.problem(case.trainer)):
                raise RuntimeError(problem)
            python = self._peers.python(case.trainer) if case.trainer in PEERS else sys.executable
            job = case.job | {"seed": repeat} | (case.tiny if self._smoke else {})
            settings = {
                "JAX_COMPILATION_CACHE_DIR": str(self._scratch / case.trainer),
                "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            }
            command = [python, "-m", "benchmarks.trainers", case.trainer, json.dumps(job)]
            whole, last = self._execute(command, settings)
            return whole | json.loads(last)
        cache = self._scratch / ("cold" if case.job.get("cold") else "warm")
        shutil.rmtree(self._scratch / "cold", ignore_errors=True)
        words = {"seed": repeat, "scratch": self._scratch, "many": 3 if self._smoke else 255}
        for key in ["before"] * (not repeat and "before" in case.job) + ["arguments"]:
            command = [sys.executable, *(word.format(**words) for word in case.job[key])]
            whole, _ = self._execute(command, {"XDG_CACHE_HOME": str(cache)})
        return whole

    def _execute(self, command: Sequence[Any], settings: dict[str, str]) -> tuple[Any, str]:
        """Its time and peak memory, and the last line that it printed."""
        with TemporaryDirectory() as folder, TemporaryFile("w+") as out, TemporaryFile("w+") as err:
            began = time.perf_counter()
            child = subprocess.Popen(
                command, cwd=folder, env=clean_environment() | settings, stdout=out, stderr=err
            )
            _, child.returncode, usage = os.wait4(child.pid, 0)
            seconds = time.perf_counter() - began
            out.seek(0)
            err.seek(0)
            if child.returncode:
                raise RuntimeError(last_line(err.read()))
            peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            return {"seconds": seconds, "peak_mib": peak}, last_line(out.read())


def clean_environment() -> dict[str, str]:
    """Variables with which a case finds these scripts, and none of the caller's caches or W&B."""
    dropped = ("JAX_COMPILATION_", "JAX_PERSISTENT_", "WANDB_", "PYTHONDONTWRITEBYTECODE")
    environ = {k: value for k, value in os.environ.items() if not k.startswith(dropped)}
    path = os.pathsep.join(filter(None, [str(_SCRIPTS), environ.get("PYTHONPATH")]))
    return environ | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "PYTHONPATH": path}


def table(headings: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
