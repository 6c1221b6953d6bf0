"""MLflow, on a local store or a tracking server."""

import json
import math
import os
import re
import shlex
import sqlite3
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jaxrl.config.schema import MlflowConfig
from jaxrl.support.components import import_extra, missing_extra
from jaxrl.support.errors import InputError
from jaxrl.support.redaction import redact, scrub
from jaxrl.telemetry.sink import (
    Dashboard,
    Histogram,
    Image,
    Record,
    RunInfo,
    SystemSample,
    UniqueKeys,
    Values,
    flat_settings,
    start_time,
)

_BATCH_METRICS = 1_000
_LONGEST_KEY, _LONGEST_VALUE = 250, 6_000
_LONGEST_REASON = 300
_STATUSES = {"finished": "FINISHED", "interrupted": "KILLED"}
_SQLITE = "sqlite:///"
_LOOKUP_SECONDS = 10
# A study's sinks would race to create the store and the experiment, and SQLite has one writer.
_one_at_a_time = threading.Lock()


class MlflowSink(Dashboard):
    """Tags on the MLflow run hold its jaxrl id and its bookmark, so each store knows its own."""

    patience_seconds = 40.0

    def __init__(self, options: MlflowConfig) -> None:
        if find_spec("mlflow") is None:
            raise missing_extra("mlflow", "mlflow-skinny", "sqlalchemy", "alembic")
        self._uri = _tracking_uri(options)
        self._turn: AbstractContextManager[Any] = nullcontext()
        if self._uri.startswith(_SQLITE):
            if find_spec("sqlalchemy") is None or find_spec("alembic") is None:
                raise missing_extra("mlflow", "sqlalchemy", "alembic")
            self._turn = _one_at_a_time
        super().__init__(options.episodes_per_second)
        self._experiment = options.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "jaxrl"
        if (deleted := _deleted_id(self._uri, self._experiment)) is not None:
            raise self._deletion(deleted)
        self._metrics: list[Any] = []
        self._histograms: dict[str, list[dict[str, Any]]] = {}
        self._latest_timestamps: dict[tuple[str, int], int] = {}

    def open(self, info: RunInfo) -> None:
        self._started = start_time(info)
        with _one_at_a_time:
            mlflow = import_extra("mlflow", "mlflow")
            if self._uri.startswith(_SQLITE):
                _create_store(self._uri)
            self._entities, self._client = mlflow.entities, mlflow.MlflowClient(self._uri)
            run = self._find_or_create_run(info)
        self._id = run.info.run_id
        self._bookmark = json.loads(run.data.tags.get("jaxrl.bookmark", "{}"))
        self._keys.outranked.update(self._bookmark.pop("outranked", []))

        params, tags = [], _texts(flat_settings(info.metadata, "jaxrl."))
        if info.group is not None:
            tags["jaxrl.group"] = info.group
        for key, value in _texts(flat_settings(info.config)).items():
            if key not in run.data.params:
                params.append(self._entities.Param(key, value))
            elif run.data.params[key] != value:  # MLflow refuses to change a parameter.
                tags[_key(f"jaxrl.resumed_with.{key}")] = value
        with self._turn:
            self._client.update_run(self._id, status="RUNNING")
            self._send(params=params, tags=[self._entities.RunTag(*tag) for tag in tags.items()])

    def load_bookmark(self) -> dict[str, int]:
        return self._bookmark

    def legal_key(self, name: str, kind: type[Record]) -> str:
        return _key(name)

    def add_metrics(self, step: int, values: Values) -> None:
        self._add(values, step, self.seconds)

    def add_sample(self, sample: SystemSample, values: Values) -> None:
        self._add(values, self.milliseconds(sample), sample.time)

    def add_histogram(self, key: str, histogram: Histogram) -> None:
        bins = {"edges": histogram.edges.tolist(), "counts": histogram.counts.tolist()}
        batch = self._histograms.setdefault(key.removesuffix("/histogram"), [])
        batch.append({"step": histogram.step, **bins})

    def add_image(self, key: str, image: Image) -> None:
        with self._turn:
            self._client.log_artifact(self._id, str(image.path), "images")

    def flush(self) -> None:
        with self._turn:
            if self._metrics:
                self._send(metrics=self._metrics)
            # MLflow has no histograms, so each batch of them is one JSON artifact.
            for name, batch in self._histograms.items():
                file = f"histograms/{name}/{batch[0]['step']}-{batch[-1]['step']}.json"
                self._client.log_text(self._id, json.dumps(batch), file)
        self._metrics, self._histograms = [], {}
        now = self._timestamp(self.seconds)
        self._latest_timestamps = {at: t for at, t in self._latest_timestamps.items() if t >= now}

    def save_bookmark(self, bookmark: dict[str, int]) -> None:
        text = json.dumps({**bookmark, "outranked": sorted(self._keys.outranked)})
        with self._turn:
            self._send(tags=[self._entities.RunTag("jaxrl.bookmark", text)])

    def close(self, status: str) -> None:
        with self._turn:
            self._client.set_terminated(self._id, _STATUSES.get(status, "FAILED"))

    def _add(self, values: Values, step: int, seconds: float) -> None:
        now, latest = self._timestamp(seconds), self._latest_timestamps
        for key, value in values.items():
            # MLflow merges points that are equal in everything, as two episodes' lengths may be.
            timestamp = latest[key, step] = max(now, latest.get((key, step), 0) + 1)
            # A SQL store would turn infinity into the largest float.
            number = float(value) if math.isfinite(value) else math.nan
            self._metrics.append(self._entities.Metric(key, number, timestamp, step))
        if len(self._metrics) >= _BATCH_METRICS:
            self.flush()

    def _timestamp(self, seconds: float) -> int:
        return round((self._started + seconds) * 1000)

    def _send(self, **batch: list[Any]) -> None:
        self._client.log_batch(self._id, synchronous=True, **batch)

    def _find_or_create_run(self, info: RunInfo) -> Any:
        from mlflow.exceptions import MlflowException

        client = self._client
        if (experiment := client.get_experiment_by_name(self._experiment)) is None:
            try:
                client.create_experiment(self._experiment)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another job was quicker.
                    raise
            experiment = client.get_experiment_by_name(self._experiment)
        if experiment.lifecycle_stage == "deleted":
            raise self._deletion(experiment.experiment_id)
        tag = re.sub(r"[^\w-]", "_", info.id)  # It goes into a query.
        # A deleted run is not found, so a new one gets everything again.
        if found := client.search_runs([experiment.experiment_id], f"tags.`jaxrl.id` = '{tag}'"):
            return found[0]
        started = self._timestamp(0)
        return client.create_run(experiment.experiment_id, started, {"jaxrl.id": tag}, info.name)

    def _deletion(self, experiment_id: str) -> InputError:
        """Restoring it unasked would also bring back every run that was deleted with it."""
        restore = shlex.join(["mlflow", "experiments", "restore", "-x", experiment_id])
        return InputError(
            f"The MLflow experiment {self._experiment!r} was deleted, and MLflow keeps its name "
            "taken. Choose another with logging.mlflow.experiment=NAME, or restore it and its "
            f"runs: MLFLOW_TRACKING_URI={shlex.quote(redact(self._uri))} {restore}"
        )


def _tracking_uri(options: MlflowConfig) -> str:
    uri = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri and "mlflow" in sys.modules:
        mlflow = import_extra("mlflow", "mlflow")
        uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
    uri = uri or f"{_SQLITE}mlflow.db"
    if uri.startswith(_SQLITE):  # MLflow caches a store by its URI, whatever the current folder.
        return f"{_SQLITE}{Path(uri.removeprefix(_SQLITE)).absolute()}"
    return uri


def _create_store(uri: str) -> None:
    """Give a new SQLite file all of MLflow's tables, or none.

    MLflow makes them in many transactions, and cannot open a store whose making was interrupted.
    So it makes a scratch store, which is then copied in one transaction.
    """
    from mlflow import MlflowClient
    from sqlalchemy import make_url

    def is_empty(store: sqlite3.Connection) -> bool:
        return store.execute("SELECT count(*) FROM sqlite_master").fetchall() == [(0,)]

    file = Path(make_url(uri).database or "")
    file.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(file, timeout=30, isolation_level=None)) as store:
        if not is_empty(store):
            return
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            MlflowClient(f"{_SQLITE}{folder}/scratch.db").search_experiments()
            with closing(sqlite3.connect(f"{folder}/scratch.db")) as scratch:
                _begin, *statements = scratch.iterdump()  # The last is COMMIT.
        store.execute("BEGIN IMMEDIATE")
        if is_empty(store):  # Another job may have been quicker.
            for statement in statements:
                store.execute(statement)


def _deleted_id(uri: str, name: str) -> str | None:
    """The id of the experiment of this name, if it was deleted. None if the store cannot say."""
    if uri.startswith(_SQLITE):  # Read directly, so that training need not wait for MLflow to load.
        file = Path(uri.removeprefix(_SQLITE).partition("?")[0]).as_uri()
        query = "SELECT lifecycle_stage, experiment_id FROM experiments WHERE name = ? ORDER BY 1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{file}?mode=ro", uri=True)) as db:
            stage, number = db.execute(query, [name]).fetchone() or (None, None)
            return str(number) if stage == "deleted" else None
        return None
    if uri.startswith(("http://", "https://")) and not _server_answers(uri):
        return None
    mlflow, found = import_extra("mlflow", "mlflow"), []

    def look_up() -> None:
        with suppress(Exception):  # Opening the sink meets the same error, and reports it.
            experiment = mlflow.MlflowClient(uri).get_experiment_by_name(name)
            if experiment is not None and experiment.lifecycle_stage == "deleted":
                found.append(experiment.experiment_id)

    # MLflow retries a store that is down for minutes, which must not hold up training.
    thread = threading.Thread(target=look_up, daemon=True)
    thread.start()
    thread.join(_LOOKUP_SECONDS)
    return found[0] if found else None


@cache
def _server_answers(uri: str) -> bool:
    """Only a refusal stops the run. A server that is down may be back in time, or synced later."""
    import_extra("mlflow", "mlflow")
    from mlflow.exceptions import MlflowException
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    try:
        response = http_request(
            get_default_host_creds(uri),
            "/api/2.0/mlflow/experiments/search",
            "POST",
            json={"max_results": 1},
            max_retries=0,
            timeout=3,
        )
    except MlflowException:
        return False
    if response.status_code not in (401, 403):
        return response.ok
    words = re.sub(r"<[^>]*>|[\x00-\x1f\x7f-\x9f]", " ", response.text[:10_000]).split()
    reason = scrub(" ".join(words))[:_LONGEST_REASON] or response.reason
    advice = (
        "Start the server with this address in its --allowed-hosts."
        if "Host header" in reason
        else "To log in, set MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and"
        " MLFLOW_TRACKING_PASSWORD."
    )
    raise InputError(
        f"The MLflow server at {redact(uri)} refused the request ({response.status_code}:"
        f" {reason}). {advice}"
    )


def _key(name: str) -> str:
    """The nearest name that MLflow accepts."""
    parts = re.sub(r"[^\w ./-]", "_", name[:_LONGEST_KEY]).split("/")
    return "/".join(re.sub(r"^\.+", "_", part) for part in parts if part) or "_"


def _texts(settings: Mapping[str, Any]) -> dict[str, str]:
    keys = UniqueKeys().assign([(name, _key(name)) for name in settings])
    texts = [str(value)[:_LONGEST_VALUE] for value in settings.values()]
    return dict(zip(keys, texts, strict=True))
