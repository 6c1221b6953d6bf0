"""`jaxrl sync RUN --to SINK`."""

import argparse
from pathlib import Path

from jaxrl.support.errors import InputError
from jaxrl.support.messages import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or a study's folder")
    parser.add_argument(
        "--to",
        action="append",
        required=True,
        metavar="SINK",
        help="where to send it: tensorboard, wandb, mlflow, trackio, a registered name or "
        "my_module:MySink; repeat the option for more",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="options for the sinks, such as logging.wandb.project=demo",
    )


def run(arguments: argparse.Namespace) -> int:
    from jaxrl.config.parsing import parse_overrides
    from jaxrl.runs.sync import runs_to_sync, sync_run

    overrides = parse_overrides(arguments.overrides)
    sinks = [name.strip() for names in arguments.to for name in names.split(",")]
    refusals: dict[str, None] = {}
    paths, sent = runs_to_sync(arguments.run.expanduser()), 0
    attempted = False
    for path in paths:
        try:
            losses = sync_run(path, sinks, overrides)
        except InputError as error:  # One bad member does not hold back the rest of a study.
            refusals[str(error)] = None
            continue
        attempted = True
        for loss in losses:
            say(loss)
        if not losses:
            sent += 1
            print(f"Sent {path} to {', '.join(sinks)}.")
    if not attempted:
        raise InputError("\n".join(refusals))
    for refusal in refusals:
        say(f"error: {refusal}")
    return 0 if sent == len(paths) else 1
