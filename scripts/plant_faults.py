"""Plant faults in real training, and measure how well `jaxrl diagnose` names and mends them.

python scripts/plant_faults.py out                    # everything
python scripts/plant_faults.py out --tasks cartpole-ppo --presets cartpole
python scripts/plant_faults.py out --healthy DIR      # judge the preset runs in DIR instead

Runs that are already in the folder are kept, so a changed check can be judged with no training.
"""

import argparse
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from faults.catalog import TASKS, Fault, Settings, Task, faults

import jaxrl
from jaxrl.analysis.diagnosis import Finding, diagnose
from jaxrl.analysis.history import History
from jaxrl.cli.process import collect_garbage_less_often, use_compilation_cache
from jaxrl.config.parsing import parse_scalar
from jaxrl.config.presets import preset_names
from jaxrl.runs.reader import Log, StoredRun, holds_run, read_manifest

QUIET = {"logging.sinks": [], "evaluation.episodes": 20, "monitor.enabled": False}
SPOILED = 0.5
"""Of the way from an untrained policy's score to the unharmed task's."""
IMPROVED = 0.1
MENDS_FOR_EACH_KIND = 2
CHANGE = re.compile(r"(?i:raise|lower|set) ([\w.]+) (?:from \S+ )?to ([^\s,]+)")


@dataclass
class Case:
    task: Task
    fault: Fault
    run: jaxrl.Run
    scale: tuple[float, float]
    """The scores of an untrained policy and of the unharmed task."""

    def __post_init__(self) -> None:
        if self.fault.code in ("diverged", "steps_too_large"):  # One fault, which may end in NaN.
            failed = self.run.summary["status"] == "failed"
            self.fault = self.fault._replace(code="diverged" if failed else "steps_too_large")
        self.findings = diagnose(self.run.path)
        self.right = next((f for f in self.findings if f.code == self.fault.code), None)
        self.level = self.level_of(self.run)

    def level_of(self, run: jaxrl.Run) -> float:
        """0 is untrained and 1 unharmed. For a slow run, 1 is twice its speed and 0 its speed."""
        if self.fault.code.startswith("slow_"):
            before, now = (history(r).median("speed/steps_per_second") for r in (self.run, run))
            return now / before - 1
        if run.summary["status"] != "finished":
            return 0
        score = run.summary["evaluation"]["final"]
        if run.config.env.time_limit:
            score = score_without_limit(run)
        untrained, unharmed = self.scale
        # Where chance is all but the best policy, a share of the score is the yardstick.
        span = max(unharmed - untrained, abs(unharmed) / 4)
        return 1 + (score / self.fault.reward_unit - unharmed) / span


def score_without_limit(run: jaxrl.Run) -> float:
    if not (file := run.path / "score-without-limit.txt").exists():
        file.write_text(str(run.evaluate(20, overrides={"env.time_limit": None}).mean))
    return float(file.read_text())


def history(run: jaxrl.Run) -> History:
    return History(StoredRun(run.path))


def trained(config: Any, changes: Settings, folder: Path, seeds: int) -> list[jaxrl.Run]:
    paths = [folder / f"seed-{seed}" for seed in range(seeds)]
    if not all(
        holds_run(p) and read_manifest(p)["status"] in ("finished", "failed") for p in paths
    ):
        print("Training", folder, flush=True)
        jaxrl.sweep(config, changes, seeds=range(seeds), run_dir=folder, resume=True)
    return [jaxrl.load_run(path, allow_imports=True) for path in paths]


def plant(task: Task, folder: Path, seeds: int) -> tuple[list[jaxrl.Run], list[Case]]:
    unharmed = trained({}, QUIET | task.config, folder / "unharmed", seeds)
    untrained = statistics.mean(history(run).first_returns.mean for run in unharmed)
    scale = untrained, statistics.median(run.summary["evaluation"]["final"] for run in unharmed)
    return unharmed, [
        Case(task, fault, run, scale)
        for fault in faults(task)
        for run in trained({}, QUIET | task.config | fault.settings, folder / fault.name, seeds)
    ]


def first_change(finding: Finding) -> Settings:
    """What a reader would type, from the advice's first sentence."""
    sentence = finding.advice.split(". ")[0].rstrip(".")
    return {key: parse_scalar(value) for key, value in CHANGE.findall(sentence)}


def mend(cases: list[Case], seeds: int) -> Iterator[tuple[Case, float]]:
    """Follow the advice on a few tasks for each kind, held-out ones first, with the same seeds."""
    chosen: dict[str, list[str]] = defaultdict(list)
    for case in sorted(cases, key=lambda case: not case.task.held_out):
        tasks = chosen[case.fault.code]
        if case.right and case.task.name not in tasks and len(tasks) < MENDS_FOR_EACH_KIND:
            tasks.append(case.task.name)
        if case.right and case.task.name in tasks:
            changes = case.fault.mend or first_change(case.right)
            name = ",".join(f"{key}={value}" for key, value in changes.items())
            folder = case.run.path.parents[1] / f"{case.fault.name} then {name}"
            settings = QUIET | case.task.config | case.fault.settings | changes
            yield case, case.level_of(trained({}, settings, folder, seeds)[case.run.config.seed])


def alarms(run: jaxrl.Run) -> list[Finding]:
    """At the end, and at 20 moments of training, from the rows that had been logged by then."""
    found = run.diagnose()
    rows, running = (
        StoredRun(run.path).metrics.rows,
        run.summary | {"status": "running", "solved_at_step": None},
    )
    for count in {len(rows) * part // 20 for part in range(1, 21)}:
        so_far = StoredRun(run.path, running, run.config)
        so_far.metrics = Log(rows[:count], run.path)
        found += diagnose(so_far)
    return found


def report(cases: list[Case], mends: list[tuple[Case, float]]) -> None:
    def named(chosen: list[Case]) -> str:
        return f"{sum(bool(case.right) for case in chosen)} of {len(chosen)}" if chosen else ""

    spoiled = [case for case in cases if case.level < SPOILED]
    print("\n| Kind | Named, tuning tasks | Named, held-out tasks | Improved by the advice |")
    print("|---|---|---|---|")
    for code in [*dict.fromkeys(case.fault.code for case in cases), "all"]:
        own = [case for case in spoiled if code in (case.fault.code, "all")]
        gains = [after - c.level for c, after in mends if code in (c.fault.code, "all")]
        cells = [named([c for c in own if c.task.held_out == held]) for held in (False, True)]
        cells.append(f"{sum(gain > IMPROVED for gain in gains)} of {len(gains)}")
        print(f"| `{code}` | {' | '.join(cells)} |")
    print(f"\n{len(cases)} runs had a fault planted, and it spoiled {len(spoiled)}.")
    for case in spoiled:
        if not case.right:
            print(f"Missed: {case.run.path} at {case.level:.2f}:", [f.code for f in case.findings])
    for case, after in mends:
        if after - case.level <= IMPROVED:
            print(f"Not improved: {case.run.path}: {case.level:.2f} to {after:.2f}")


def report_alarms(title: str, runs: list[jaxrl.Run]) -> None:
    found = {run.path: Counter(finding.code for finding in alarms(run)) for run in runs}
    print(f"\n{title}: {sum(map(bool, found.values()))} of {len(runs)} drew a finding.")
    for run in runs:
        if found[run.path]:
            print(
                f"{run.path}, which scored {run.summary['evaluation']['final']:.4g}:",
                dict(found[run.path]),
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--tasks", nargs="*", choices=[task.name for task in TASKS])
    on_a_cpu = [name for name in preset_names() if name != "go1-joystick"]
    parser.add_argument("--presets", nargs="*", choices=preset_names(), default=on_a_cpu)
    parser.add_argument("--healthy", type=Path, help="finished preset runs, at any depth")
    parser.add_argument("--no-mends", action="store_true")
    options = parser.parse_args()
    use_compilation_cache()
    collect_garbage_less_often()

    unharmed, cases = [], []
    for task in TASKS:
        if options.tasks is None or task.name in options.tasks:
            runs, planted = plant(task, options.folder / task.name, options.seeds)
            unharmed, cases = unharmed + runs, cases + planted
    spoiled = [case for case in cases if case.level < SPOILED]
    report(cases, [] if options.no_mends else list(mend(spoiled, options.seeds)))
    report_alarms("Unharmed tasks", unharmed)

    presets = []
    if options.healthy:
        runs = (jaxrl.load_run(file.parent) for file in sorted(options.healthy.rglob("run.json")))
        presets = [run for run in runs if run.summary["status"] == "finished"]
    for name in () if options.healthy else options.presets:
        try:
            folder = options.folder / "presets" / name
            presets += trained(name, {"logging.sinks": []}, folder, options.seeds)
        except jaxrl.InputError as error:  # It needs a suite that is not installed.
            print(f"Left out {name}: {error}")
    report_alarms("Presets", presets)


if __name__ == "__main__":
    main()
