"""Score the presets that have several agents, on seeds that played no part in tuning them.

python scripts/score_agents.py [PRESET ...]
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import cache
from itertools import permutations, product
from pathlib import Path

import numpy as np

import jaxrl

_LINES = [
    (a, a + n, a + 2 * n) for n, starts in {1: (0, 3, 6), 3: (0, 1, 2)}.items() for a in starts
]
_LINES += [(0, 4, 8), (2, 4, 6)]
_BET, _PASS = 0, 1


def lost_lines(run: jaxrl.Run) -> float:
    """How many games of tic-tac-toe the policy loses, of all that an opponent can play."""
    policy = run.policy

    @cache
    def losses(mover: frozenset[int], other: frozenset[int], is_ours: bool) -> int:
        if any(other.issuperset(line) for line in _LINES):
            return int(is_ours)
        moves = [cell for cell in range(9) if cell not in mover | other]
        if is_ours and moves:
            planes = np.array([[cell in mover, cell in other] for cell in range(9)])
            moves = [int(policy(planes.reshape(3, 3, 2), mask=~planes.any(axis=1)))]
        return sum(losses(other, mover | {cell}, not is_ours) for cell in moves)

    return sum(losses(frozenset(), frozenset(), is_first) for is_first in (True, False))


def exploitability(run: jaxrl.Run) -> float:
    """What the best reply wins a hand from the policy in Kuhn poker, as a mean over the seats."""
    trained = run._trained("last", {})

    def chance_of_betting(card: int, history: tuple[int, ...]) -> float:
        own = trained.of_agent(f"player_{len(history) % 2}")
        actor = own.agent.actor(own.state, "greedy")
        seen = np.zeros((1, 7), bool)
        seen[0, [card, 3, 5 + (_BET in history)]] = True
        inputs = jaxrl.Batch(observation=seen, mask=np.ones((1, 2), bool), memory={}, dropout=None)
        return float(np.exp(actor(inputs, None).policy.log_prob(np.array([_BET])))[0])

    return kuhn_exploitability(cache(chance_of_betting))


def kuhn_exploitability(bets: Callable[[int, tuple[int, ...]], float]) -> float:
    """By trying each of a seat's 64 pure strategies."""

    def first_seats_value(players: list, cards: tuple[int, ...], history: tuple[int, ...]) -> float:
        seat, showdown = len(history) % 2, 1 if cards[0] > cards[1] else -1
        if history[-2:] == (_BET, _PASS):
            return -1 if seat else 1
        if history[-2:] in ((_BET, _BET), (_PASS, _PASS)):
            return showdown * (2 if history[-1] == _BET else 1)
        chance = players[seat](cards[seat], history)
        after = (first_seats_value(players, cards, (*history, move)) for move in (_BET, _PASS))
        return chance * next(after) + (1 - chance) * next(after)

    def best_reply(seat: int) -> float:
        histories = [((), (_PASS, _BET)), ((_BET,), (_PASS,))][seat]
        situations, values = list(product(range(3), histories)), []
        for choices in product((0, 1), repeat=len(situations)):
            players, table = [bets, bets], dict(zip(situations, choices, strict=True))
            players[seat] = lambda card, history, table=table: table[card, history]
            deals = [first_seats_value(players, cards, ()) for cards in permutations(range(3), 2)]
            values.append(statistics.mean(deals) * (-1 if seat else 1))
        return max(values)

    return (best_reply(0) + best_reply(1)) / 2


def worst_agent(run: jaxrl.Run) -> float:
    return min(float(each.mean()) for each in run.evaluate(1000).agent_returns.values())


MEASURES: dict[str, tuple[str, Callable[[jaxrl.Run], float]]] = {
    "simple-spread": ("the lowest agent's mean return", worst_agent),
    "overcooked": ("mean return", lambda run: run.summary["evaluation"]["final"]),
    "tic-tac-toe": ("lines of play that it loses", lost_lines),
    "kuhn-poker": ("exploitability", exploitability),
    "connect-four": ("share of wins", lambda run: run.summary["evaluation"]["win_rate"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", metavar="PRESET", help=", ".join(MEASURES))
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=5, help="how many (default: 5)")
    arguments = parser.parse_args()
    for name in arguments.presets or MEASURES:
        (meaning, measure), scores, seconds = MEASURES[name], [], []
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            with tempfile.TemporaryDirectory() as folder:
                keys = {"seed": seed, "logging.sinks": []}
                run = jaxrl.fit(name, keys, run_dir=Path(folder, "run"))
                scores.append(measure(run))
                seconds.append(run.summary["seconds"])
        each = ", ".join(f"{score:.4g}" for score in scores)
        print(f"{name}, {meaning}: median {statistics.median(scores):.4g} of {each}.", end=" ")
        print(f"A run took {statistics.median(seconds):.0f} s.", flush=True)


if __name__ == "__main__":
    main()
