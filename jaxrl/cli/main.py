"""Parse the command line, run one command and turn its outcome into an exit status."""

import argparse
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from jaxrl import __version__
from jaxrl.cli import cache, deferring, process, status
from jaxrl.runs import provenance
from jaxrl.support.messages import say

# Each command is the module of its name, with `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "train": "Train an agent.",
    "presets": "List the bundled configs, or print one.",
    "ls": "List runs, with their scores and the settings that differ.",
    "diagnose": "Say why a run is not learning, and what to change.",
    "evaluate": "Score a run's policy.",
    "export": "Write a run's policy as an ONNX file.",
    "check-env": "Look for the usual mistakes in an environment.",
    "sync": "Send a stored run to TensorBoard, W&B or another dashboard.",
    "sweep": "Train a grid of settings and seeds, or search for the best settings.",
    "report": "Compare runs in plots, tables and one HTML page.",
    "bench": "Measure speed and memory at several numbers of observers.",
}
_EXAMPLES = {
    "train": "--config cartpole algorithm.gamma=0.98",
    "presets": "cartpole > my.yaml",
    "ls": "runs",
    "diagnose": "runs/cartpole-001",
    "evaluate": "runs/cartpole-001 --episodes 200",
    "export": "runs/cartpole-001 -o policy.onnx",
    "check-env": "my_module:MyEnv env.time_limit=200",
    "sync": "runs/cartpole-001 --to tensorboard",
    "sweep": "--config acrobot --seeds 0-9 algorithm.learning_rate=1e-3,1e-2",
    "report": "runs -o report --metric train/entropy",
    "bench": "--config cartpole --observers 16,256",
}


def main(argv: Sequence[str] | None = None) -> int:
    chooser = _chooser()
    choice = chooser.parse_args(argv)
    if choice.command is None:
        say(chooser.format_help().rstrip())
        return 2
    try:
        arguments = _parse(command_parser(choice.command), choice.rest)
        return _module(choice.command).run(arguments) or 0
    except status.EXPECTED as error:
        return status.report(error)
    except BrokenPipeError:
        if not process.reader_has_left():
            raise
        return 1


def command_parser(name: str) -> argparse.ArgumentParser:
    # Were `--res` to pass for `--resume`, any new option could break someone's script.
    parser = argparse.ArgumentParser(
        prog=f"jaxrl {name}",
        description=f"{COMMANDS[name]} For example:\n\n  jaxrl {name} {_EXAMPLES[name]}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    _module(name).add_arguments(parser)
    return parser


def _parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """`--key=value`, as `wandb agent` writes a setting, is `key=value` unless it is an option."""
    takes_settings = "KEY=" in parser.format_usage()

    def undashed(word: str) -> str:
        name, equals, _ = word.partition("=")
        is_setting = takes_settings and equals and name not in parser._option_string_actions
        return word.removeprefix("--") if is_setting else word

    return parser.parse_intermixed_args([undashed(word) for word in words])


def _module(command: str) -> ModuleType:
    return import_module(f"jaxrl.cli.{command.replace('-', '_')}")


def _chooser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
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
    """Be the whole process."""
    process.collect_garbage_less_often()
    deferring.defer_unused_imports()
    cache.use_self_mending_cache()
    provenance.is_our_command = True
    try:
        code = main(argv)
    except Exception as error:  # Such as a callback's, whose traceback may quote a secret.
        code = status.report(error)
    cache.trim()
    process.leave(code)
