"""Weights & Biases, online or offline."""

import netrc
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from jaxrl.config.schema import WandbConfig
from jaxrl.support.components import import_extra, missing_extra
from jaxrl.support.errors import InputError
from jaxrl.support.files import write_file
from jaxrl.support.messages import warn
from jaxrl.support.redaction import scrubbed_error
from jaxrl.telemetry.dispatcher import BOOKMARK_KEYS
from jaxrl.telemetry.logbook import METRICS
from jaxrl.telemetry.pacing import Pacer
from jaxrl.telemetry.sink import (
    Dashboard,
    Histogram,
    Image,
    Metrics,
    Record,
    RunInfo,
    SystemSample,
    Values,
)

# The bookmark travels in the run's summary, behind the rows that it covers. Its numbers are the
# rows of W&B's history, then the values of `BOOKMARK_KEYS`, then `UniqueKeys.outranked`.
_BOOKMARK_KEY = "jaxrl_bookmark"
_BOOKMARK = re.compile(rb"jaxrl-bookmark:(\d+(?:,\d+)+);")
_TAIL_BYTES = 1 << 24
# In the run folder, when W&B knows the run by an id other than its own.
_ID_FILE = "wandb/id.txt"
_ADVISED_POINTS = 100_000  # W&B advises fewer for each metric.
_EXIT_CODES = {"finished": 0, "interrupted": 255, "failed": 1}
_OFFLINE_MODES = ("offline", "dryrun", "disabled")
_starting = threading.Lock()  # wandb.init changes state that all of a process's runs share.


class WandbSink(Dashboard):
    """W&B's own step only counts rows. Charts use `step` or `time`, so neither drops the other."""

    patience_seconds = 40.0
    reserved_keys = ("_step", "_runtime", "_timestamp", "_wandb", _BOOKMARK_KEY)
    tapers = True

    def __init__(self, options: WandbConfig) -> None:
        if find_spec("wandb") is None:
            raise missing_extra("wandb", "wandb")
        _refuse_runs_settings()
        _require_login(options.mode)
        _check_options(options)
        super().__init__(options.episodes_per_second)
        self._options = options
        self._timed_keys: set[str] = set()
        self._latest_values: Values = {}
        self._trial: _SweepTrial | None = None
        self._pacer = Pacer()
        self._warned_of_size = False

    def open(self, info: RunInfo) -> None:
        self._folder = Path(os.environ.get("WANDB_DIR") or info.path).absolute()
        id_file = info.path / _ID_FILE
        has_other_id = id_file.is_file() and not id_file.is_symlink()
        known_id = id_file.read_text().strip() if has_other_id else info.id
        with _starting:
            self._wandb = import_extra("wandb", "wandb")
            self._run = run = self._start(info, known_id)
        if run.id != known_id and not run.disabled:
            id_file.parent.mkdir(exist_ok=True)
            write_file(id_file, f"{run.id}\n".encode())
        run.define_metric("step", hidden=True)
        run.define_metric("time", hidden=True)
        run.define_metric("*", step_metric="step", step_sync=False)
        if run.offline:
            bookmark = _offline_bookmark(self._folder, run.id) if info.resumed else []
        else:
            stored = str(run.summary.get(_BOOKMARK_KEY)) if run.resumed else ""
            bookmark = _last_bookmark(stored.encode())
        self._rows, *self._received = bookmark or [0]
        self._keys.outranked.update(self._received[len(BOOKMARK_KEYS) :])

    def load_bookmark(self) -> dict[str, int]:
        return dict(zip(BOOKMARK_KEYS, self._received, strict=False))

    def legal_key(self, name: str, kind: type[Record]) -> str:
        # W&B names an image's file after its key.
        return re.sub(r"[^\w/-]+", "_", name).strip("/") if kind is Image else name

    def write(self, record: Record) -> None:
        self.note(record)  # Keys are given out in the order in which they were logged.
        for due in self._pacer.add(record) if isinstance(record, Metrics) else [record]:
            super().write(due)

    def flush(self) -> None:
        """The bookmark that follows must cover no row that is still waiting."""
        for due in self._pacer.take():
            super().write(due)

    def add_metrics(self, step: int, values: Values) -> None:
        self._latest_values |= values
        self._log({"step": step, "time": self.seconds, **values})

    def add_episode(self, step: int, values: Values) -> None:
        self._log({"step": step, **values})

    def add_sample(self, sample: SystemSample, values: Values) -> None:
        for key in values.keys() - self._timed_keys:
            self._run.define_metric(key, step_metric="time", step_sync=False)
            self._timed_keys.add(key)
        self._log({"time": sample.time, **values})

    def add_histogram(self, key: str, histogram: Histogram) -> None:
        bins = self._wandb.Histogram(np_histogram=(histogram.counts, histogram.edges))
        self._log({"step": histogram.step, key: bins})

    def add_image(self, key: str, image: Image) -> None:
        self._log({"step": image.step, key: self._wandb.Image(str(image.path))})

    def save_bookmark(self, bookmark: dict[str, int]) -> None:
        numbers = [self._rows, *(bookmark[key] for key in BOOKMARK_KEYS), *self._keys.outranked]
        self._run.summary[_BOOKMARK_KEY] = f"jaxrl-bookmark:{','.join(map(str, numbers))};"
        if min(bookmark[METRICS], self._rows) > _ADVISED_POINTS and not self._warned_of_size:
            self._warned_of_size = True
            warn(
                f"W&B's charts may be slow, as this run has over {_ADVISED_POINTS:,} rows of"
                " metrics. Log less often, as with a larger logging.every_steps."
            )

    def close(self, status: str) -> None:
        try:
            if self._trial is not None:
                self._trial.add_result(self._latest_values, status)
        finally:
            self._run.finish(exit_code=_EXIT_CODES.get(status, 1))

    def _start(self, info: RunInfo, run_id: str) -> Any:
        """Start the W&B run. Under `wandb agent`, a lone run is the sweep's trial itself."""
        shared = self._wandb.setup().settings
        sweep = {"sweep_id": shared.sweep_id, "launch": shared.launch}
        sweep = {name: value for name, value in sweep.items() if value}
        if not sweep or not shared.run_id:
            return self._start_as(run_id, info, sweep)
        if shared.run_id == getattr(self._wandb.run, "id", None):  # The script runs the trial.
            return self._start_as(run_id, info, {})
        lone_run = info.id if info.group is None else None
        trial = _trials.setdefault(shared.run_id, _SweepTrial(lone_run))
        if trial.lone_run == info.id:
            return self._start_as(shared.run_id, info, sweep)
        run = self._start_as(run_id, info, {})
        if trial.lone_run is None and info.group is not None:
            trial.add_seed(lambda: self._init(shared.run_id, sweep, name=info.group))
            self._trial = trial
        return run

    def _start_as(self, run_id: str, info: RunInfo, sweep: Mapping[str, Any]) -> Any:
        config = {"metadata": info.metadata} | info.config
        fields = {"name": info.name, "group": info.group, "config": config}
        try:
            return self._init(run_id, sweep, **fields)
        except self._wandb.errors.CommError as error:
            if "previously created and deleted" not in str(error):
                raise
        warn(f"W&B run {run_id} was deleted, so {info.path} is sent under a new id.")
        return self._init(os.urandom(8).hex(), sweep, **fields)

    def _init(self, run_id: str, sweep: Mapping[str, Any], **fields: Any) -> Any:
        options, shared = self._options, self._wandb.setup().settings
        project = options.project or os.environ.get("WANDB_PROJECT") or "jaxrl"
        entity = options.entity
        if shared.sweep_id or shared.launch:
            project, entity = shared.project or project, shared.entity or entity
        with _without_sweep(shared):
            return self._wandb.init(
                id=run_id,
                project=project,
                entity=entity,
                tags=options.tags or None,
                mode=options.mode,
                dir=self._folder,
                allow_val_change=True,
                resume=None if (options.mode or shared.mode) in _OFFLINE_MODES else "allow",
                reinit="create_new",
                settings=self._settings(sweep),
                **fields,
            )

    def _log(self, row: Mapping[str, Any]) -> None:
        # Offline, W&B would number each attempt's rows from 0. Online, the server continues.
        self._run.log(row, step=self._rows if self._run.offline else None, commit=True)
        self._rows += 1

    def _settings(self, sweep: Mapping[str, Any]) -> Any:
        settings: dict[str, Any] = {
            **sweep,
            "console": "off",
            "quiet": True,
            "x_disable_stats": True,  # The monitor does this.
            # These would copy the raw command line and git remote, which may hold a secret.
            "x_disable_meta": True,
            "disable_git": True,
            "x_save_requirements": False,
        }
        # Without a limit, W&B's exit hook waits for an unreachable server for ever.
        if "finish_timeout" in self._wandb.Settings.model_fields:
            settings |= {"finish_timeout": self.patience_seconds - 5, "finish_timeout_raises": True}
        return self._wandb.Settings(**settings)


class _SweepTrial:
    """The one run that a W&B sweep expects of this process.

    A lone run takes its place. Several seeds each have a run outside the sweep, and this one
    gets the mean of their last values, once those that train together have all ended.
    """

    def __init__(self, lone_run: str | None) -> None:
        self.lone_run = lone_run
        self._run: Any = None
        self._seeds = 0
        self._results: list[Values] = []
        self._exit_code = 0

    def add_seed(self, start_run: Callable[[], Any]) -> None:
        if self._seeds == len(self._results):
            self._run = start_run()
        self._seeds += 1

    def add_result(self, values: Values, status: str) -> None:
        with _starting:
            self._results.append(values)
            self._exit_code = self._exit_code or _EXIT_CODES.get(status, 1)
            if self._seeds == len(self._results):
                keys = set(values).intersection(*self._results)
                means = {key: fmean(result[key] for result in self._results) for key in keys}
                self._run.log(means | {"seeds": self._seeds}, step=self._seeds, commit=True)
                self._run.finish(exit_code=self._exit_code)


_trials: dict[str, _SweepTrial] = {}


@contextmanager
def _without_sweep(shared: Any) -> Iterator[None]:
    """While the process's settings name a sweep, `wandb.init` ignores the id that it is given."""
    before = shared.sweep_id, shared.launch
    shared.sweep_id, shared.launch = None, False
    try:
        yield
    finally:
        shared.sweep_id, shared.launch = before


def _refuse_runs_settings() -> None:
    """W&B takes its server from the current folder, and the run may be someone else's."""
    here = Path(os.environ.get("WANDB_DIR") or ".")
    if any((here / name).exists() for name in ("run.json", "study.json")):
        for file in here.glob("*wandb/settings"):
            raise InputError(
                f"W&B would obey {file}, which is inside a run. Work from another folder."
            )


def _check_options(options: WandbConfig) -> None:
    if options.project or options.tags:
        wandb = import_extra("wandb", "wandb")
        try:
            wandb.Settings(project=options.project, run_tags=options.tags)
        except (ValueError, wandb.Error) as error:
            raise InputError(f"logging.wandb: W&B refuses these options ({error}).") from error


def _require_login(mode: str | None) -> None:
    """Refuse now what W&B would refuse, or prompt for, on the sink's thread. No server is asked."""
    if (mode or os.environ.get("WANDB_MODE")) in _OFFLINE_MODES or os.environ.get("WANDB_API_KEY"):
        return
    wandb = import_extra("wandb", "wandb")
    try:
        settings = wandb.setup().settings
    except Exception as error:
        raise InputError(f"W&B cannot start ({scrubbed_error(error)}).") from error
    if (
        (mode or settings.mode) in _OFFLINE_MODES
        or settings.api_key
        or settings.identity_token_file
    ):
        return
    if not _is_in_netrc(settings.base_url):
        raise InputError(
            "The wandb sink needs a login. Run `wandb login`, or set WANDB_API_KEY, or work"
            " offline with logging.wandb.mode=offline."
        )


def _is_in_netrc(url: str) -> bool:
    address = urlsplit(url)
    for file in filter(None, [os.environ.get("NETRC"), "~/.netrc", "~/_netrc"]):
        try:
            entries = netrc.netrc(str(Path(file).expanduser()))
        except (OSError, netrc.NetrcParseError):
            continue
        return any(map(entries.authenticators, [address.netloc, address.hostname or ""]))
    return False


def _offline_bookmark(folder: Path, run_id: str) -> list[int]:
    """The furthest bookmark that reached the disk, in the append-only files of earlier attempts."""
    bookmarks = []
    for path in folder.glob(f"*wandb/offline-run-*/run-{run_id}.wandb"):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            bookmarks.append(_last_bookmark(file.read()))
    return max(bookmarks, default=[])


def _last_bookmark(data: bytes) -> list[int]:
    found = _BOOKMARK.findall(data)
    return [int(number) for number in found[-1].split(b",")] if found else []
