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


class Goal(NamedTuple):
    score: float
    """What the median seed should reach."""
    floor: float
    """What nearly every seed should reach."""
    seeds: int
    in_gymnasium: bool = False
    """Also play the first five policies in Gymnasium's environment of the same name."""
    first_seed: int = 1000
    """Moved on when a preset is retuned because of how its seeds scored."""


# The goals of DQN, SAC and TD3 in classic control are near RL Zoo's scores, within its budgets.
# half-cheetah: SAC's published 6,156 on HalfCheetah-v4 after 100,000 steps.
# seaquest: DQN after 5 million steps, read from the curves in MinAtar's README.
# jumanji-snake: Jumanji's own A2C with its settings, for five million steps and one seed.
# navix-doorkey: a win pays 1. Navix's own PPO reaches 0.52 in a million steps.
# playground-cartpole: A3C after 100 million steps, among the baselines published with Dreamer.
GOALS = {
    "cartpole": Goal(475, 475, seeds=50),
    "cartpole-tutorial": Goal(475, 475, seeds=50),
    "cartpole-ppo": Goal(500, 475, seeds=50, first_seed=2000),
    "cartpole-dqn": Goal(500, 475, seeds=20, in_gymnasium=True, first_seed=4000),
    "cartpole-gymnasium": Goal(500, 475, seeds=10),
    "acrobot": Goal(-100, -100, seeds=20, first_seed=3000),
    "acrobot-ppo": Goal(-78, -100, seeds=10),
    "acrobot-dqn": Goal(-75, -100, seeds=50, in_gymnasium=True, first_seed=2000),
    "mountaincar": Goal(-110, -130, seeds=10, first_seed=3000),
    "mountaincar-dqn": Goal(-103, -120, seeds=50, in_gymnasium=True, first_seed=2000),
    "mountaincar-continuous": Goal(92, 90, seeds=50),
    "mountaincar-continuous-sac": Goal(94, 90, seeds=50, in_gymnasium=True),
    "pendulum": Goal(-160, -180, seeds=50),
    "pendulum-reinforce": Goal(-200, -250, seeds=50),
    "pendulum-sac": Goal(-155, -180, seeds=50, in_gymnasium=True, first_seed=2000),
    "pendulum-td3": Goal(-158, -180, seeds=50, in_gymnasium=True),
    "memory-chain": Goal(0.9, 0.9, seeds=10),
    "breakout": Goal(72, 72, seeds=3),
    "space-invaders": Goal(170, 170, seeds=3),
    "asterix": Goal(25, 25, seeds=3),
    "freeway": Goal(59, 59, seeds=3),
    "seaquest": Goal(20, 20, seeds=3, first_seed=3000),
    "lunarlander": Goal(250, 200, seeds=50, first_seed=6000),
    "minigrid-empty": Goal(0.9, 0.9, seeds=10),
    "half-cheetah": Goal(6200, 6200, seeds=3, first_seed=4000),
    "inverted-pendulum": Goal(950, 950, seeds=10),
    "jumanji-snake": Goal(27.7, 27.7, seeds=1),
    "navix-doorkey": Goal(0.99, 0.99, seeds=50, first_seed=2000),
    "playground-cartpole": Goal(951.6, 951.6, seeds=3),
}


def train(name: str, seeds: range, folder: Path, alone: bool) -> list[jaxrl.Run]:
    quiet: dict[str, object] = {"logging.sinks": []}
    if not alone:
        return jaxrl.sweep(name, quiet, seeds=seeds, run_dir=folder / "study", resume=True)
    return [
        jaxrl.fit(name, quiet | {"seed": seed}, run_dir=folder / f"seed-{seed}", resume=True)
        for seed in seeds
    ]


def final_score(run: jaxrl.Run) -> float:
    if run.summary["status"] == "failed":
        return float("-inf")
    return float(run.summary["evaluation"]["final"])


def score_in_gymnasium(run: jaxrl.Run) -> float:
    there = {"env.id": f"gymnasium:{run.config.env.id}", "env.workers": 0}
    return run.evaluate(overrides=there).mean


def table_row(name: str, folder: Path, alone: bool) -> str:
    goal, config = GOALS[name], load_config(name)
    runs = train(name, range(goal.first_seed, goal.first_seed + goal.seeds), folder, alone)
    scores = [final_score(run) for run in runs]
    median = statistics.median(scores)
    reached = sum(score >= goal.floor for score in scores)
    print(f"{name}: the goal is {goal.score:g}, and {reached} seeds reach {goal.floor:g}.")
    if goal.in_gymnasium:
        print(f"In Gymnasium: {statistics.median(map(score_in_gymnasium, runs[:5])):.4g}")
    cells = [
        f"`{name}`",
        config.env.id,
        config.algorithm.name,
        f"{statistics.median(run.summary['steps'] for run in runs):,.0f}",
        f"{median:.4g}",
        f"{min(scores):.4g} to {max(scores):.4g}",
        str(goal.seeds),
    ]
    return f"| {' | '.join(cells)} |"


def replace_row(name: str, row: str) -> None:
    with PAGE.open("r+") as page:
        fcntl.flock(page, fcntl.LOCK_EX)  # Several copies of this script may share the work.
        head, rule, rest = re.split(r"(?m)^(\|---.*\n)", page.read(), maxsplit=1)
        tail = re.sub(r"\A(\|.*\n)*", "", rest)
        table = rest.removesuffix(tail)  # Later tables name presets too.
        rows = {match[1]: match[0] for match in re.finditer(r"(?m)^\| `(.+?)` .*\n", table)}
        rows[name] = row + "\n"
        page.seek(0)
        page.write(head + rule + "".join(rows[key] for key in GOALS if key in rows) + tail)
        page.truncate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", metavar="PRESET")
    parser.add_argument("--alone", action="store_true", help="train each seed outside a study")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="keep the runs here, and resume those that it has; remove a preset's if it changes",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.presets) - GOALS.keys():
        parser.error(f"no goal is set for {', '.join(sorted(unknown))}")
    for name in arguments.presets or GOALS:
        with tempfile.TemporaryDirectory() as scratch:
            row = table_row(name, Path(arguments.keep or scratch, name), arguments.alone)
        print(row, flush=True)
        replace_row(name, row)


if __name__ == "__main__":
    main()
