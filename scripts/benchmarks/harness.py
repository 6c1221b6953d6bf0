"""Running measurements, each in a process of its own, and keeping what they find."""

import json
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from benchmarks.peers import PEERS, Environments, last_line
from benchmarks.tables import Series

T = TypeVar("T")
Job = dict[str, Any]

_SCRIPTS = Path(__file__).resolve().parents[1]
_PATIENCE = 300


@dataclass
class Harness:
    """One suite's measurements. A row has `who`, `case`, `repeat`, and figures or an `error`."""

    options: Namespace
    peers: Environments
    scratch: Path
    file: Path
    facts: dict[str, Any]
    repeat: int = 0
    rows: list[dict[str, Any]] = field(default_factory=list)

    def size(self, usual: T, tiny: T) -> T:
        return tiny if self.options.smoke else usual

    def in_turn(self, items: Sequence[T]) -> list[T]:
        """Each repeat starts with another item, so that drift favours none."""
        first = self.repeat % len(items)
        return [*items[first:], *items[:first]]

    def run(self, who: str, jobs: Mapping[str, Job], cache: str | None = None) -> None:
        """Do jobs, by case, in one process. Each `who` or `cache` has its own compilation cache."""
        if who in PEERS and (problem := self.peers.problem(who)):
            self._keep(who, {case: {"error": problem} for case in jobs})
            return
        common = {"seed": self.repeat, "seconds": self.options.seconds}
        python = self.peers.python(who) if who in PEERS else sys.executable
        settings = {
            "PYTHONPATH": str(_SCRIPTS),
            "JAX_COMPILATION_CACHE_DIR": str(self.scratch / (cache or who)),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        with TemporaryDirectory(dir=self.scratch) as folder:
            answers = Path(folder) / "answers.jsonl"
            answers.touch()
            asked = json.dumps({case: common | job for case, job in jobs.items()})
            command = [python, "-m", f"benchmarks.workers.{who}", asked, answers]
            whole = self._execute(f"{who}: {', '.join(jobs)}", command, settings, folder)
            found = dict(map(json.loads, answers.read_text().splitlines()))
        timing = {} if "error" in whole else whole  # A crash spoils only the unanswered jobs.
        unanswered = {"error": "no answer"} | whole
        self._keep(who, {case: jobs[case] | found.get(case, unanswered) | timing for case in jobs})

    def time_command(self, who: str, case: str, arguments: Sequence[str], cache: str) -> None:
        """Time Python with these arguments, with `cache` as the user's cache folder."""
        with TemporaryDirectory(dir=self.scratch) as folder:
            settings = {"XDG_CACHE_HOME": str(self.scratch / cache)}
            row = self._execute(f"{who}: {case}", [sys.executable, *arguments], settings, folder)
            for manifest in Path(folder).glob("runs/*/run.json"):
                row["solved_at_step"] = json.loads(manifest.read_text())["solved_at_step"]
        self._keep(who, {case: row})

    def series(self, who: str, case: str, key: str) -> Series:
        return {
            row["repeat"]: row[key]
            for row in self.rows
            if (row["who"], row["case"]) == (who, case)
            and row.get(key) is not None
            and "error" not in row
        }

    def problem(self, who: str, case: str) -> str | None:
        """Why there is no figure at all, if there is none."""
        errors = [r.get("error") for r in self.rows if (r["who"], r["case"]) == (who, case)]
        return errors[0] if errors and all(errors) else None

    def has_own_failure(self) -> bool:
        return any("error" in row and row["who"] not in PEERS for row in self.rows)

    def footnotes(self) -> list[str]:
        notes = ["**Tiny sizes: these figures mean nothing.**"] if self.options.smoke else []
        for row in self.rows:
            if "error" in row:
                notes.append(f"{row['who']}, {row['case']}: {row['error']}")
            elif "device" in row:
                notes.append(f"{row['who']} ran on {row['device']} with {row['versions']}.")
        window = f"Repeats: {self.options.repeats}. Steady windows: {self.options.seconds:g} s."
        return [*dict.fromkeys(notes), window]

    def _execute(
        self, label: str, command: Sequence[Any], settings: Mapping[str, str], folder: str
    ) -> dict[str, Any]:
        print(f"[{self.file.stem} {self.repeat + 1}] {label}", file=sys.stderr, flush=True)
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("JAX_COMPILATION_", "JAX_PERSISTENT_", "WANDB_"))
        }
        environment |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **settings}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        began = time.perf_counter()
        try:
            done = subprocess.run(
                command,
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
                timeout=_PATIENCE + 100 * self.options.seconds,
            )
        except subprocess.TimeoutExpired as error:
            return {"error": f"not finished after {error.timeout:.0f} s"}
        if done.returncode:
            error_text = f"status {done.returncode}: {last_line(done.stderr)}"
            return {"error": error_text, "stderr": done.stderr[-4000:]}
        return {"process_seconds": time.perf_counter() - began}

    def _keep(self, who: str, by_case: Mapping[str, Mapping[str, Any]]) -> None:
        for case, row in by_case.items():
            self.rows.append({"who": who, "case": case, "repeat": self.repeat, **row})
            if "error" in row:
                print(f"  {case}: {row['error']}", file=sys.stderr, flush=True)
        everything = {"machine": self.facts, "options": vars(self.options), "rows": self.rows}
        draft = self.file.with_suffix(".tmp")
        draft.write_text(json.dumps(everything, indent=1, default=str))
        draft.replace(self.file)
