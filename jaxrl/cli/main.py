"""Parse the command line, run one command and turn its outcome into an exit status."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from jaxrl import __version__
from jaxrl.cli import process
from jaxrl.errors import InputError, Terminated, TrainingError
from jaxrl.messages import say

# Each command is the module of its name, with `add_arguments(parser)` and `run(arguments)`.
COMMANDS = {
    "train": "Train an agent.",
    "presets": "List the bundled configs.",
    "evaluate": "Score a run's policy.",
    "export": "Write a run's policy as an ONNX file.",
    "check-env": "Look for the usual mistakes in an environment.",
    "sync": "Replay a run folder into a sink.",
    "sweep": "Train a grid of settings and seeds, or search for the best settings.",
    "report": "Compare runs in plots, tables and one HTML page.",
    "bench": "Measure speed and memory at several numbers of observers.",
}


def main(argv: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    chooser = argparse.ArgumentParser(
        prog="jaxrl",
        epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    chooser.add_argument("--version", action="version", version=f"jaxrl {__version__}")
    chooser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="see below")
    chooser.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="its arguments")
    choice = chooser.parse_args(argv)
    try:
        command = import_module(f"jaxrl.cli.{choice.command.replace('-', '_')}")
        parser = argparse.ArgumentParser(
            prog=f"jaxrl {choice.command}", description=COMMANDS[choice.command]
        )
        command.add_arguments(parser)
        return command.run(parser.parse_intermixed_args(choice.rest)) or 0
    except InputError as error:
        say(f"error: {error}")
        return 2
    except TrainingError as error:
        say(f"error: {error}")
        return 1
    except BrokenPipeError:
        if not process.reader_has_left():
            raise
        return 1
    except KeyboardInterrupt:
        return 130
    except Terminated:
        return 143


def run(argv: Sequence[str] | None = None) -> None:
    """Be the whole process."""
    process.collect_garbage_less_often()
    process.use_compilation_cache()
    process.leave(main(argv))
