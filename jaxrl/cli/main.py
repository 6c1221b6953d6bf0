"""Parse the command line, run one command and turn its outcome into an exit status."""

import argparse
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxrl import __version__
from jaxrl.cli import policies, preparing, process, runs, status, training
from jaxrl.support import cache, redaction
from jaxrl.support.imports import deferring_unused_imports
from jaxrl.support.messages import say


class Command(NamedTuple):
    summary: str
    example: str
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], int | None]
    """Returns the exit status, or None for 0."""


COMMANDS = {
    "train": Command(
        "Train an agent.",
        "--config cartpole algorithm.gamma=0.98",
        training.add_train_arguments,
        training.run_train,
    ),
    "presets": Command(
        "List the bundled configs, or print one.",
        "cartpole > my.yaml",
        preparing.add_presets_arguments,
        preparing.run_presets,
    ),
    "ls": Command(
        "List runs, with their scores and the settings that differ.",
        "runs",
        runs.add_ls_arguments,
        runs.run_ls,
    ),
    "diagnose": Command(
        "Say why a run is not learning, and what to change.",
        "runs/cartpole-001",
        runs.add_diagnose_arguments,
        runs.run_diagnose,
    ),
    "evaluate": Command(
        "Score a run's policy.",
        "runs/cartpole-001 --episodes 200",
        policies.add_evaluate_arguments,
        policies.run_evaluate,
    ),
    "export": Command(
        "Write a run's policy as an ONNX file.",
        "runs/cartpole-001 -o policy.onnx",
        policies.add_export_arguments,
        policies.run_export,
    ),
    "check-env": Command(
        "Look for the usual mistakes in an environment.",
        "my_module:MyEnv env.time_limit=200",
        preparing.add_check_env_arguments,
        preparing.run_check_env,
    ),
    "sync": Command(
        "Send a stored run to TensorBoard, W&B or another dashboard.",
        "runs/cartpole-001 --to tensorboard",
        runs.add_sync_arguments,
        runs.run_sync,
    ),
    "sweep": Command(
        "Train a grid of settings and seeds, or search for the best settings.",
        "--config acrobot --seeds 0-9 algorithm.learning_rate=1e-3,1e-2",
        training.add_sweep_arguments,
        training.run_sweep,
    ),
    "tune": Command(
        "Find good settings for a task, in a number of minutes.",
        "env.id=MemoryChain-bsuite --minutes 5",
        training.add_tune_arguments,
        training.run_tune,
    ),
    "report": Command(
        "Compare runs in plots, tables and one HTML page.",
        "runs -o report --metric train/entropy",
        runs.add_report_arguments,
        runs.run_report,
    ),
    "bench": Command(
        "Measure speed and memory at several numbers of observers.",
        "--config cartpole --observers 16,256",
        training.add_bench_arguments,
        training.run_bench,
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    chooser = _chooser()
    choice = chooser.parse_args(argv)
    if choice.command is None:
        say(chooser.format_help().rstrip())
        return 2
    try:
        arguments = _parse(command_parser(choice.command), choice.rest)
        return COMMANDS[choice.command].run(arguments) or 0
    except status.EXPECTED as error:
        return status.report_error(error)
    except BrokenPipeError:
        if not status.reader_has_left():
            raise
        return 1


def command_parser(name: str) -> argparse.ArgumentParser:
    command = COMMANDS[name]
    parser = argparse.ArgumentParser(
        prog=f"jaxrl {name}",
        description=f"{command.summary} For example:\n\n  jaxrl {name} {command.example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,  # If `--res` meant `--resume`, any new option could break a script.
    )
    command.add_arguments(parser)
    return parser


def _parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """`--key=value`, as `wandb agent` writes a setting, is `key=value` unless it is an option."""
    arguments, unknown = parser.parse_known_intermixed_args(words)
    if "overrides" in arguments:
        # To argparse, an unknown option with a space in it is a positional argument.
        settings = {word for word in (*unknown, *arguments.overrides) if "=" in word}
        words = [word.removeprefix("--") if word in settings else word for word in words]
    return parser.parse_intermixed_args(words)


def _chooser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<11}{each.summary}" for name, each in COMMANDS.items())
    chooser = argparse.ArgumentParser(
        prog="jaxrl",
        epilog=f"commands:\n{listing}\n\nTo begin: jaxrl train --config cartpole",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    chooser.add_argument("--version", action="version", version=f"jaxrl {__version__}")
    chooser.add_argument(
        "command", nargs="?", choices=COMMANDS, metavar="COMMAND", help="one of the commands below"
    )
    chooser.add_argument(
        "rest", nargs=argparse.REMAINDER, metavar="...", help="see `jaxrl COMMAND --help`"
    )
    return chooser


def run(argv: Sequence[str] | None = None) -> None:
    """The entry point: set up the process, run one command and exit."""
    process.collect_garbage_less_often()
    is_our_cache = process.use_compilation_cache()
    redaction.is_our_command = True
    try:
        with deferring_unused_imports():
            code = main(argv)
    except Exception as error:  # Such as a callback's, whose traceback may quote a secret.
        code = status.report_error(error)
    if is_our_cache:
        cache.trim(cache.PROGRAMS, cache.OF_JAX)
    status.leave(code)
