"""The commands that come before training: `jaxrl presets` and `jaxrl check-env`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import Any

from jaxrl.cli.options import add_overrides
from jaxrl.config.presets import preset_names, preset_path, preset_summary
from jaxrl.support.errors import InputError
from jaxrl.support.messages import table


def add_presets_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="print this preset, to start a file of your own")


def run_presets(arguments: Namespace) -> None:
    if arguments.name is not None:
        print(preset_path(arguments.name).read_text(encoding="utf-8"), end="")
        return
    from jaxrl.config.loading import load_config

    rows = []
    for name in preset_names():
        config = load_config(name)
        steps = f"{config.total_steps:,}"
        rows.append((name, config.env.id, config.algorithm.name, steps, preset_summary(name)))
    print(*table(["Preset", "Environment", "Algorithm", "Steps", ""], rows, "<<<><"), sep="\n")


def add_check_env_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="the environment, written as for env.id")
    add_overrides(parser, "change a key, as in env.time_limit=200")
    parser.add_argument(
        "--steps",
        type=int,
        default=10_000,
        metavar="N",
        help="how many steps to wait for an episode to end (default: 10000)",
    )
    parser.add_argument(
        "--fixed-start",
        action="store_true",
        help="accept that every episode starts in the same state",
    )


def run_check_env(arguments: Namespace) -> int:
    from jaxrl.config.loading import load_config
    from jaxrl.config.parsing import parse_overrides

    overrides = parse_overrides(arguments.overrides)
    for key in overrides:
        if not key.startswith("env.") or key == "env.id":
            raise InputError(f"{key} has no effect here; env.params.* and env.time_limit do.")
    if not 1 <= arguments.steps < 2**31:
        raise InputError(f"--steps must be from 1 to {2**31 - 1}, not {arguments.steps}.")
    config = load_config({"env": {"id": arguments.id}}, overrides).env

    remarks = _check(config, arguments)
    faults = 0
    for remark in remarks:
        print("fault:" if remark.is_fault else "note:", remark.text)
        faults += remark.is_fault
    verdict = f"has {faults} fault{'s' * (faults > 1)}" if faults else "looks sound"
    print(f"{config.id} {verdict}.")
    return 1 if faults else 0


def _check(config: Any, arguments: Namespace) -> Iterable[Any]:
    from jaxrl.envs.checking.compiled import check_compiled
    from jaxrl.envs.checking.hosted import check_hosted
    from jaxrl.envs.checking.remarks import Expected, raised
    from jaxrl.envs.host.making import Maker
    from jaxrl.envs.registry import find_env

    try:
        found = find_env(config)
    except InputError:
        raise
    except Exception as error:
        return [raised("making of the environment and its default_params", error)]
    expected = Expected(arguments.steps, arguments.fixed_start)
    if isinstance(found, Maker):
        return check_hosted(found, config, expected)
    return check_compiled(found, config, expected)
