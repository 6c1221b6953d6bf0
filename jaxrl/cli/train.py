"""`jaxrl train`."""

from argparse import ArgumentParser, Namespace

from jaxrl.cli import cluster
from jaxrl.cli.run_options import add_run_arguments, config_source
from jaxrl.cli.study import resumes_study, train_study


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="KEY=VALUE",
        help="change a key of the config; if you set env.id, you need no --config",
    )
    add_run_arguments(parser)
    parser.add_argument(
        "--profile", action="store_true", help="write a JAX profiler trace into the run folder"
    )


def run(arguments: Namespace) -> int | None:
    return cluster.run(_train, arguments)


def _train(arguments: Namespace) -> int | None:
    from jaxrl.config.loading import config_name, load_config
    from jaxrl.config.parsing import parse_overrides
    from jaxrl.training.fit import train_one
    from jaxrl.training.plan import make_plan

    overrides = parse_overrides(arguments.overrides)
    if arguments.seeds is not None or resumes_study(arguments):
        return train_study(arguments, overrides, {}, None)
    source = config_source(arguments, overrides)
    config = load_config(source, overrides)
    name, resume, profile = config_name(source), arguments.resume, arguments.profile
    train_one(make_plan(config, name, arguments.run_dir, resume=resume, profile=profile))
    return None
