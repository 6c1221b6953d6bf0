"""A finding, and the wording that all findings share."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Finding:
    code: str
    """The kind of trouble, such as `steps_too_large`."""
    step: int
    """Where it first shows or, if it takes the whole run to tell, the run's last step."""
    evidence: str
    advice: str
    """Its first sentence is the change to try first."""

    def __str__(self) -> str:
        return f"{self.code} at step {self.step:,}: {self.evidence} {self.advice}"


def tally(by_run: Mapping[Path, Iterable[Finding]]) -> list[tuple[int, Path, Finding]]:
    """For each kind: how many runs have it, the first of those, and that run's finding."""
    by_code: dict[str, dict[Path, Finding]] = defaultdict(dict)
    for path, findings in by_run.items():
        for finding in findings:
            by_code[finding.code].setdefault(path, finding)
    return [(len(runs), *next(iter(runs.items()))) for runs in by_code.values()]


def change(key: str, old: float, new: float) -> str:
    """Such as `Lower algorithm.gamma from 1 to 0.99`. Counts stay whole."""
    spelt = (
        f"{old} to {round(new)}" if isinstance(old, int) else f"{old:g} to {float(f'{new:.3g}'):g}"
    )
    return f"{'Raise' if new > old else 'Lower'} {key} from {spelt}"


def together(changes: list[str]) -> str:
    first, *rest = changes
    return ", and ".join([first, *(each[0].lower() + each[1:] for each in rest)])
