"""Training a study from the command line, for `jaxrl sweep` and `jaxrl train --seeds`."""

from argparse import Namespace
from contextlib import closing
from typing import Any

from jaxrl.cli.run_options import config_source, refuse_named_code
from jaxrl.errors import InputError


def train_study(
    arguments: Namespace,
    overrides: dict[str, Any],
    grid: dict[str, Any],
    search: tuple[int, int] | None,
) -> int:
    from jaxrl.experiments.study import Study, stored_points
    from jaxrl.experiments.sweep import run_study, study_seeds, train_grid
    from jaxrl.experiments.trainer import Extras
    from jaxrl.training.fit import checked_run_dir

    run_dir = checked_run_dir(arguments.run_dir, arguments.resume)
    extras, seeds = Extras(profile=getattr(arguments, "profile", False)), arguments.seeds
    if arguments.config is None and resumes_study(arguments):
        with closing(Study(run_dir, "", resume=True)) as study:
            if grid or search or study.manifest["search"] or not study.manifest["points"]:
                raise InputError("To go on with a search, or to change a grid, add --config.")
            points = stored_points(study.manifest, overrides)
            for point in points:
                refuse_named_code(
                    point.config, "repeat the study's command with --resume", overrides
                )
            runs = train_grid(study, points, study_seeds(study, seeds, overrides), extras)
    else:
        source = config_source(arguments, overrides)
        runs = run_study(source, overrides, grid, seeds, search, run_dir, arguments.resume, extras)
    return int(any(run.summary["status"] != "finished" for run in runs))


def resumes_study(arguments: Namespace) -> bool:
    from jaxrl.experiments.study import holds_study

    return bool(
        arguments.resume and arguments.run_dir and holds_study(arguments.run_dir.expanduser())
    )
