"""Replay run folders into sinks."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jaxrl.config.loading import load_config
from jaxrl.config.raw import flatten
from jaxrl.config.schema import LoggingConfig
from jaxrl.runs.folder import (
    RunFolder,
    refuse_incomplete_logs,
    refuse_links,
    refuse_unless_writable,
    refuse_unreadable_logs,
    run_info,
)
from jaxrl.runs.reader import MANIFEST, STUDY, StoredRun, read_manifest
from jaxrl.runs.trust import refuse_unnamed_options
from jaxrl.support.errors import InputError
from jaxrl.telemetry.dispatcher import SinkWorker, describe_loss
from jaxrl.telemetry.logbook import EPISODES, measure_logs
from jaxrl.telemetry.sink import Sink
from jaxrl.telemetry.sinks.registry import prepare_sinks, sink_name


def runs_to_sync(path: Path) -> list[Path]:
    """The run at `path`, or every member of the study there."""
    if not (path / STUDY).exists():
        read_manifest(path)
        return [path]
    if members := sorted(manifest.parent for manifest in path.rglob(MANIFEST)):
        return members
    raise InputError(f"The study in {path} holds no runs yet.")


def sync_run(
    path: Path, sinks: Sequence[str], overrides: Mapping[str, Any] | None = None
) -> list[str]:
    """Send a run to the named sinks, however long they take, and say what any of them missed."""
    run = StoredRun(path)
    config = run.plain_config
    # A Logger keeps its options in run.json, as its config is the user's own data.
    stored = run.manifest.get("logging") or config.get("logging") or {}
    return send_run(run, prepare_sinks(_options(stored, sinks, overrides or {})))


def send_run(run: StoredRun, sinks: Sequence[Sink]) -> list[str]:
    """The same for sinks that are already made."""
    path, manifest, config, status = run.path, run.manifest, run.plain_config, run.status
    with ExitStack() as stack:
        if status == "running":  # Either it is, and the lock refuses us, or it was killed.
            stack.callback(RunFolder.reopen(path).close)
            status = "interrupted"
        refuse_links(path)
        refuse_unreadable_logs(path)
        if "tensorboard" in map(sink_name, sinks):
            refuse_unless_writable(path)
            if any(path.glob("tensorboard/*")):  # They are replaced, and may be all that is left.
                refuse_incomplete_logs(path)
        lengths = measure_logs(path)
        if not lengths[EPISODES]:
            raise InputError(f"{path} cannot be sent: its {EPISODES} is missing or empty.")
        info = run_info(path, manifest, config)
        stored = manifest.get("logging")
        workers = [
            SinkWorker(sink, info, lambda: lengths, lengths, stored_options=stored)
            for sink in sinks
        ]
        for worker in workers:
            stack.callback(worker.abandon)
            worker.finish(status)
            worker.thread.start()
        for worker in workers:
            worker.thread.join()
    return [loss for worker in workers if (loss := describe_loss(worker))]


def _options(
    stored: Mapping[str, Any], sinks: Sequence[str], overrides: Mapping[str, Any]
) -> LoggingConfig:
    """The run's own options for its sinks, but only the sinks that the user named."""
    named = flatten(overrides)
    if foreign := [key for key in named if not key.startswith("logging.")]:
        raise InputError(f"{foreign[0]}: only logging keys apply to sync.")
    blocks = {key: dict(stored[key]) for key in (*sinks, "options") if key in stored}
    # A run made offline is now to be sent.
    blocks.get("wandb", {}).pop("mode", None)
    if os.environ.get("MLFLOW_TRACKING_URI"):
        blocks.get("mlflow", {}).pop("tracking_uri", None)
    own = load_config({"logging": blocks}, imports=False)
    refuse_unnamed_options(own.logging, sinks, named)
    logging = load_config(own, overrides).logging
    return logging.model_copy(update={"sinks": tuple(sinks)})
