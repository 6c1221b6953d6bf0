"""What a study says at its end: a table of its points, their findings, and its failures."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxrl.analysis.run import Run
from jaxrl.analysis.scores import (
    STAND_INS,
    RunScores,
    SeedScore,
    lowest_return,
    read_scores,
)
from jaxrl.analysis.statistics import median_steps_to_solve
from jaxrl.runs.reader import Log, StoredRun, finite_number
from jaxrl.studies.grid import spell
from jaxrl.studies.trainer import MOST_LIVE_RUNS, Results
from jaxrl.support.errors import InputError
from jaxrl.support.messages import say
from jaxrl.training.watching import Stopwatch, Watcher


def final_scores(summaries: Sequence[dict[str, Any]]) -> list[float]:
    """The final evaluations of those runs that finished with one."""
    finals = (s.get("evaluation", {}).get("final") for s in summaries if s["status"] == "finished")
    return [score for score in map(finite_number, finals) if score is not None]


def table(results: Results) -> list[str]:
    keys = list(results[0][0].settings)
    header = [*keys, "finished", "failed", "stand-ins", "final return", "sd", "solved"]
    header.append("median steps to solve")
    read = {run: StoredRun(run.path) for _, runs in results for run in runs}
    rows, counted = [], _counted_scores(results, read)
    for (point, runs), seeds in zip(results, counted, strict=True):
        statuses = [read[run].status for run in runs]
        scores = [seed.value for seed in seeds]
        steps = [read[run].solved_at_step for run in runs]
        solved, median = len(steps) - steps.count(None), median_steps_to_solve(steps)
        rows.append(
            [
                *(_cell(point.settings[key]) for key in keys),
                f"{statuses.count('finished')}/{len(runs)}",
                str(statuses.count("failed") or ""),
                str(sum(seed.stand_in is not None for seed in seeds) or ""),
                f"{statistics.mean(scores):.5g}" if scores else "",
                f"{statistics.stdev(scores):.3g}" if len(scores) > 1 else "",
                f"{solved}/{len(runs)}" if point.config.stop_at_return is not None else "",
                "" if median is None else f"{median:,.0f}",
            ]
        )
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = [[(c or "-").rjust(max(map(len, column))) for c in column] for column in columns]
    lines = ["  ".join(line) for line in zip(*padded, strict=True)]
    has_stand_ins = any(seed.stand_in for seeds in counted for seed in seeds)
    return lines + [STAND_INS] * has_stand_ins


def _counted_scores(results: Results, read: Mapping[Run, StoredRun]) -> list[list[SeedScore]]:
    """For each point that evaluates, the final score of every seed, as a report counts it."""
    evaluating = [runs if point.config.evaluation.episodes else [] for point, runs in results]
    finals = [final_scores([read[run].manifest for run in runs]) for runs in evaluating]
    if list(map(len, finals)) == list(map(len, evaluating)):  # So no log need be read.
        return [list(map(SeedScore, scores)) for scores in finals]
    scores = {run: _read_scores(stored) for run, stored in read.items()}
    by_env: dict[str, list[RunScores]] = defaultdict(list)
    for point, runs in results:
        by_env[point.config.env.id] += [scores[run] for run in runs]
    floors = {env: lowest_return(peers) for env, peers in by_env.items()}
    return [
        [
            seed
            for run in runs
            if (seed := scores[run].counted("final", floors[point.config.env.id]))
        ]
        for (point, _), runs in zip(results, evaluating, strict=True)
    ]


def _read_scores(stored: StoredRun) -> RunScores:
    try:
        metrics = stored.metrics
    except InputError:  # A full disk may have failed the run and damaged its log.
        metrics = Log([], stored.path)
    return read_scores(stored.manifest, metrics)


def findings(results: Results) -> list[str]:
    """Each kind once for each point. A large study would take long, and is left to `diagnose`."""
    if sum(len(runs) for _, runs in results) > MOST_LIVE_RUNS:
        return []
    from jaxrl.analysis.diagnosis import tally

    lines = []
    for point, runs in results:
        by_run = {
            run.path: Watcher(run.path, point.config, Stopwatch()).findings(run.summary)
            for run in runs
        }
        lines += [
            f"Finding in {count} of {len(runs)} seeds, as in {path}: {finding}"
            for count, path, finding in tally(by_run)
        ]
    return lines


def show(lines: Sequence[str]) -> None:
    with suppress(BrokenPipeError):  # The study is done, whether or not anyone is reading.
        print(*lines, sep="\n", flush=True)


def where(path: Path) -> list[str]:
    report = shlex.join(["jaxrl", "report", str(path), "-o", str(path / "report")])
    diagnose = shlex.join(["jaxrl", "diagnose", str(path)])
    return [f"Study: {path}", f"Diagnose its runs: {diagnose}", f"Compare its runs: {report}"]


def list_failures(results: Results) -> None:
    for _, runs in results:
        for run in runs:
            if (summary := run.summary)["status"] != "finished":
                cause = spell(summary.get("error") or summary["status"])
                say(f"Failed at step {summary['steps']:,}: {run.path}: {cause}")


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else spell(value)
