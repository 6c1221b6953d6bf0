"""The commands that use a run's policy: `jaxrl evaluate` and `jaxrl export`."""

import json
import math
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl.cli.options import add_overrides

if TYPE_CHECKING:
    from jaxrl.analysis.run import Run
    from jaxrl.policy.evaluation import Evaluation
    from jaxrl.policy.policy import Trained


def _add_policy_arguments(parser: ArgumentParser, examples: str) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    add_overrides(parser, f"change a key, as in {examples}")
    parser.add_argument(
        "--checkpoint",
        type=lambda text: int(text) if text.isdecimal() else text,
        default="last",
        metavar="last|best|STEP",
        help="use the last checkpoint (the default), the one that scored best, or that of a step",
    )
    parser.add_argument(
        "--allow-imports",
        action="store_true",
        help="import the modules that the run's config names, which runs their code",
    )


def _open_run(arguments: Namespace) -> tuple["Run", dict[str, Any]]:
    """The run, and the overrides."""
    from jaxrl.analysis.run import load_run
    from jaxrl.config.parsing import parse_overrides

    stored = load_run(arguments.run, allow_imports=arguments.allow_imports)
    return stored, parse_overrides(arguments.overrides)


def add_evaluate_arguments(parser: ArgumentParser) -> None:
    _add_policy_arguments(parser, "env.params.gravity=12, evaluation.greedy=false or seed=1")
    parser.add_argument(
        "--episodes",
        type=int,
        default=100,
        metavar="N",
        help="how many episodes to play (default: 100)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, not text")
    parser.add_argument(
        "--gif", type=Path, metavar="FILE", help="also film the first episode into this file"
    )


def run_evaluate(arguments: Namespace) -> None:
    from jaxrl.analysis.run import checked_episodes
    from jaxrl.runs.outputs import check_output

    episodes = checked_episodes(arguments.episodes)
    if arguments.gif:
        check_output(arguments.gif)
    stored, overrides = _open_run(arguments)
    trained = stored._trained(arguments.checkpoint, overrides, plays=True)

    from jaxrl.core.evaluate import cut_notice
    from jaxrl.policy.evaluation import evaluate

    if arguments.gif:
        _draw(trained, arguments.gif)
    selection = trained.selection
    policy, random = evaluate(trained, episodes, selection), evaluate(trained, episodes, "random")
    if arguments.json:
        setting = {"checkpoint": arguments.checkpoint, "step": trained.steps, "episodes": episodes}
        figures = _figures(policy) | {"greedy": selection == "greedy", "random": _figures(random)}
        print(json.dumps(setting | figures))
        return
    print(f"Mean return over {episodes:,} episodes, with its 95% confidence interval:")
    print(f"  {_sentence(policy)}  {selection} policy at step {trained.steps:,}")
    print(f"  {_sentence(random)}  random policy")
    for name in () if policy.results is not None else policy.agent_returns:
        ours, theirs = (_mean(each.agent_returns[name]) for each in (policy, random))
        print(f"Mean return/{name}: {ours:.5g} ({selection} policy), {theirs:.5g} (random policy)")
    for who, each in ((selection, policy), ("random", random)):
        if each.results is not None:
            print(
                f"Against {trained.agent.opponent_name}, the {who} policy won {each.wins:,}, drew "
                f"{each.draws:,} and lost {each.losses:,}."
            )
        if each.cut:
            print(f"With the {who} policy, {cut_notice(each.cut)}")
        if each.blow_ups:
            print(f"With the {who} policy, the simulator blew up in {each.blow_ups:,} episodes.")
    for kind, name in [(each, x) for each in ("info", "info_sum") for x in getattr(policy, each)]:
        ours, theirs = (_mean(getattr(each, kind)[name]) for each in (policy, random))
        print(f"Mean {kind}/{name}: {ours:.5g} ({selection} policy), {theirs:.5g} (random policy)")


def _draw(trained: "Trained", path: Path) -> None:
    from jaxrl.envs.drawing import encode_gif
    from jaxrl.policy.evaluation import check_filmable, film
    from jaxrl.runs.outputs import write_output
    from jaxrl.support.messages import say

    check_filmable(trained.agent)
    write_output(path, encode_gif(film(trained), trained.agent.env.frame_rate))
    say(f"Wrote {path}.")


def _figures(evaluation: "Evaluation") -> dict[str, Any]:
    more: dict[str, Any] = {}
    if evaluation.results is not None:
        more = {name: getattr(evaluation, name) for name in ("wins", "draws", "losses")}
    elif evaluation.agent_returns:
        more = {
            "agent_means": {x: _finite(_mean(own)) for x, own in evaluation.agent_returns.items()}
        }
    return more | {
        "mean": _finite(evaluation.mean),
        "interval": [_finite(end) for end in evaluation.interval],
        "length_mean": _mean(evaluation.lengths),
        "cut": evaluation.cut,
        "info_mean": {name: _finite(_mean(column)) for name, column in evaluation.info.items()},
        "info_sum_mean": {name: _finite(_mean(x)) for name, x in evaluation.info_sum.items()},
        "blow_ups": evaluation.blow_ups,
    }


def _mean(column: Any) -> float:
    return float(column.mean(dtype=float))


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _sentence(evaluation: "Evaluation") -> str:
    low, high = evaluation.interval
    interval = f"({low:.5g} to {high:.5g})"
    if math.isnan(low):
        is_tied = len(evaluation.returns) > 1 and math.isfinite(evaluation.mean)
        interval = "(in every episode)" if is_tied else ""
    return f"{evaluation.mean:>9.5g} {interval:<22}"


def add_export_arguments(parser: ArgumentParser) -> None:
    _add_policy_arguments(parser, "env.id=my_module:MyEnv")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write"
    )
    parser.add_argument("--agent", metavar="NAME", help="with several policies, whose to write")


def run_export(arguments: Namespace) -> None:
    stored, overrides = _open_run(arguments)
    inputs, outputs, samples = stored._export(
        arguments.output, arguments.checkpoint, overrides, arguments.agent
    )
    print(f"Wrote {arguments.output}: takes {', '.join(inputs)}; gives {', '.join(outputs)}.")
    if samples:
        print("It samples its actions. For the likeliest ones, add evaluation.greedy=true.")
