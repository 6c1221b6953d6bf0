"""Score the presets on seeds that played no part in tuning them, and rewrite the docs' table.

python scripts/score_presets.py              # all of them
python scripts/score_presets.py pendulum     # only these rows
"""

import argparse
import fcntl
import re
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import jaxrl
from jaxrl.config.loading import load_config

PAGE = Path(__file__).parents[1] / "docs" / "presets.md"
FIRST_SEED = 1000


class Goal(NamedTuple):
    score: float
    seeds: int = 5
    overrides: tuple[tuple[str, str], ...] = ()


GOALS = {
    "cartpole": Goal(475, seeds=20),
    "acrobot": Goal(-100, seeds=10),
    "cartpole-tutorial": Goal(475),
    "cartpole-ppo": Goal(500),
    "acrobot-ppo": Goal(-78),
    "mountaincar": Goal(-110),
    "mountaincar-continuous": Goal(92),
    "pendulum": Goal(-160),
    "pendulum-reinforce": Goal(-200),
    "breakout": Goal(72, seeds=3),
    "space-invaders": Goal(170, seeds=3),
    "asterix": Goal(25, seeds=3),
    "freeway": Goal(59, seeds=3),
    "memory-chain": Goal(0.9),
    "memory-chain network.kind=mlp": Goal(0, overrides=(("network.kind", "mlp"),)),
    "inverted-pendulum": Goal(950, seeds=3),
}


def table_row(name: str) -> str:
    goal = GOALS[name]
    config = load_config(name.split()[0], dict(goal.overrides) | {"logging.sinks": []})
    runs = []
    for seed in range(FIRST_SEED, FIRST_SEED + goal.seeds):
        with tempfile.TemporaryDirectory() as folder:
            runs.append(jaxrl.fit(config, {"seed": seed}, run_dir=folder).summary)
        print(name, seed, runs[-1]["evaluation"]["final"], runs[-1]["steps"], flush=True)
    scores = [run["evaluation"]["final"] for run in runs]
    median = statistics.median(scores)
    if config.stop_at_return is not None:
        solved = sum(run["solved_at_step"] is not None for run in runs)
        verdict = f"{goal.score:g}: solved by {solved} of {goal.seeds}"
    elif goal.overrides:
        verdict = "a control"
    else:
        verdict = f"{goal.score:g}: {'met' if median >= goal.score else '**missed**'}"
    cells = [
        f"`{name}`",
        config.env.id,
        config.algorithm.name,
        f"{statistics.median(run['steps'] for run in runs):,.0f}",
        f"{median:.4g}",
        f"{min(scores):.4g} to {max(scores):.4g}",
        str(goal.seeds),
        verdict,
    ]
    return f"| {' | '.join(cells)} |"


def replace_row(name: str, row: str) -> None:
    with PAGE.open("r+") as page:
        fcntl.flock(page, fcntl.LOCK_EX)  # Several copies of this script may share the work.
        head, rule, rest = re.split(r"(?m)^(\|---.*\n)", page.read(), maxsplit=1)
        rows = {match[1]: match[0] for match in re.finditer(r"(?m)^\| `(.+?)` .*\n", rest)}
        tail = re.sub(r"\A(\|.*\n)*", "", rest)
        rows[name] = row + "\n"
        page.seek(0)
        page.write(head + rule + "".join(rows[key] for key in GOALS if key in rows) + tail)
        page.truncate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", metavar="PRESET")
    chosen = parser.parse_args().presets
    if unknown := set(chosen) - GOALS.keys():
        parser.error(f"no goal is set for {', '.join(sorted(unknown))}")
    for name in GOALS:
        if not chosen or name.split()[0] in chosen:
            replace_row(name, table_row(name))


if __name__ == "__main__":
    main()
