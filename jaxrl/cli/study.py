"""Training a study from the command line, for `jaxrl sweep` and `jaxrl train --seeds`."""

from argparse import Namespace
from contextlib import closing
from typing import Any

from jaxrl.cli.run_options import config_source
from jaxrl.support.errors import InputError


def train_study(
    arguments: Namespace,
    overrides: dict[str, Any],
    grid: dict[str, Any],
    search: tuple[int, int] | None,
) -> int:
    from jaxrl.runs.trust import refuse_unnamed
    from jaxrl.studies.study import Study, stored_points
    from jaxrl.studies.sweep import run_study, study_seeds, train_grid
    from jaxrl.studies.trainer import Extras
    from jaxrl.training.plan import checked_run_dir

    run_dir = checked_run_dir(arguments.run_dir, arguments.resume)
    extras, seeds = Extras(profile=getattr(arguments, "profile", False)), arguments.seeds
    is_repeated = bool(grid or search) and "env.id" in overrides
    if arguments.config is None and not is_repeated and resumes_study(arguments):
        with closing(Study(run_dir, "", resume=True)) as study:
            if grid or search or study.manifest["search"] or not study.manifest["points"]:
                raise InputError(
                    "To go on with a search, or to change a grid, repeat the study's whole "
                    "command with --resume."
                )
            for point in stored_points(study.manifest, {}):
                refuse_unnamed(point.config, overrides, "repeat the study's command with --resume")
            points = stored_points(study.manifest, overrides)
            runs = train_grid(study, points, study_seeds(study, seeds, overrides), extras)
    else:
        source = config_source(arguments, overrides)
        runs = run_study(source, overrides, grid, seeds, search, run_dir, arguments.resume, extras)
    return int(any(run.summary["status"] != "finished" for run in runs))


def resumes_study(arguments: Namespace) -> bool:
    from jaxrl.runs.reader import holds_study

    return bool(
        arguments.resume and arguments.run_dir and holds_study(arguments.run_dir.expanduser())
    )
