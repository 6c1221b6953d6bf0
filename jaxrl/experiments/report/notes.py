"""What a reader must know before trusting the figures."""

from collections.abc import Sequence

from jaxrl.experiments.report.grouping import Group
from jaxrl.experiments.report.reading import RunResult

_FEW_SEEDS = 10


def problems(groups: Sequence[Group]) -> list[str]:
    """A sentence for each run that did not finish, cannot be read in full or repeats a seed."""
    found = []
    for group in groups:
        for run in group.runs:
            if run.status != "finished":
                found.append(_unfinished(run))
            found += [f"{damage} The run counts without that log." for damage in run.damage]
        counted = {run.seed: run.path for run in group.runs}
        found += [
            f"{run.path} ({run.status}) has the same seed and settings as {counted[run.seed]}, "
            "so it is listed but not counted."
            for run in group.repeats
        ]
    return found


def cautions(groups: Sequence[Group]) -> list[str]:
    sizes = [len(group.runs) for group in groups]
    found = []
    if 1 in sizes:
        found.append("A group with one seed has no interval.")
    if any(1 < size < _FEW_SEEDS for size in sizes):
        found.append(f"With fewer than {_FEW_SEEDS} seeds, bootstrap intervals run too narrow.")
    if not any("final" in group.scores for group in groups):
        found.append("No run was evaluated, so there are no final or best evaluation scores.")
    return found


def _unfinished(run: RunResult) -> str:
    verbs = {"failed": "failed", "running": "was still running, or was killed,"}
    cause = f": {run.error.rstrip('.')}" if run.error else ""
    if "final" in run.scores:
        use = "It counts with its last scores."
    elif run.scores:
        use = "It counts with its last training return, and has no evaluation."
    else:
        use = "It has no score."
    verb = verbs.get(run.status, f"was {run.status}")
    return f"{run.path} {verb} at step {run.steps:,}{cause}. {use}"
