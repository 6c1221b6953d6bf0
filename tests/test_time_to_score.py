"""The arithmetic of the README's headline, on results that are already in the file."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts" / "time_to_score.py"


def runs(*seconds):
    """A negative time is that of a run that failed."""
    return {str(seed): {"reached": x > 0, "seconds": abs(x)} for seed, x in enumerate(seconds)}


def report(folder, results, *tasks):
    (folder / "out.json").write_text(json.dumps(results))
    words = ["out.json", "--tasks", *tasks, "--seeds", "3"]
    out = subprocess.check_output([sys.executable, SCRIPT, *words], cwd=folder, text=True)
    return out.splitlines()[2:]


def test_a_failure_never_favours_jaxrl_and_only_what_is_asked_for_counts(tmp_path):
    results = {
        "LunarLander": {
            "jaxrl": runs(10, -1, 20, 1),  # Its quick failure counts as the slowest of the three.
            "sb3": runs(100, 120, 90),
            "sbx": runs(40, -30, 200),  # Its failure counts as if it had got there.
        },
        "Breakout": {"jaxrl": runs(5, 4, 6), "rejax_race": runs(40, 30, -50)},
        "Asterix": {"jaxrl": runs(1)},
    }
    assert report(tmp_path, results, "LunarLander", "Breakout") == [
        "| LunarLander | 200 | 20 (10 to 20), 1 failed | 100 (90 to 120) | over 40, 1 failed |  "
        "| over 2.0 |",
        "| Breakout | 28 | 5 (4 to 6) |  |  | 40 (30 to 40), 1 failed | 8.0 |",
        "",
        "Geometric mean: over 4.00",
    ]


def test_there_is_no_ratio_where_jaxrl_mostly_failed(tmp_path):
    results = {"Breakout": {"jaxrl": runs(5, -4, -6), "rejax_race": runs(40, 30, 50)}}
    assert report(tmp_path, results, "Breakout") == [
        "| Breakout | 28 | over 5, 2 failed |  |  | 40 (30 to 50) | none |",
        "",
        "Geometric mean: none, as jaxrl mostly failed on Breakout",
    ]
