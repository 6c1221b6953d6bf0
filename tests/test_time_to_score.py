"""The arithmetic of the README's headline, on results that are already in the file."""

import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "scripts" / "time_to_score.py"


def runs(*seconds):
    """A negative time is that of a run that failed."""
    return {str(seed): {"reached": x > 0, "seconds": abs(x)} for seed, x in enumerate(seconds)}


def test_a_failure_never_favours_jaxrl_and_only_what_is_asked_for_counts(tmp_path):
    results = {
        "LunarLander": {
            "jaxrl": runs(10, -1, 20, 1),  # Its quick failure counts as the slowest of the three.
            "sb3": runs(100, 120, 90),
            "sbx": runs(-40, -30, 200),  # These count as if they had got there.
        },
        "Breakout": {"jaxrl": runs(5, 4, 6), "rejax_race": runs(40, 30, 50)},
        "Asterix": {"jaxrl": runs(1)},
    }
    (tmp_path / "out.json").write_text(json.dumps(results))
    words = ["out.json", "--tasks", "LunarLander", "Breakout", "--seeds", "3"]
    out = subprocess.check_output([sys.executable, SCRIPT, *words], cwd=tmp_path, text=True)
    assert out.splitlines()[2:] == [
        "| LunarLander | 200 | 20 (10 to 20), 1 failed | 100 (90 to 120) | over 40, 2 failed |  "
        "| over 2.0 |",
        "| Breakout | 28 | 5 (4 to 6) |  |  | 40 (30 to 50) | 8.0 |",
        "",
        "Geometric mean: over 4.00",
    ]
