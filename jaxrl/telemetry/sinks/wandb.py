"""Weights & Biases, online or offline."""

import netrc
import os
import re
import threading
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from jaxrl.config.telemetry import WandbConfig
from jaxrl.errors import InputError
from jaxrl.imports import import_extra, missing_extra
from jaxrl.telemetry.cursor import BOOKMARK_KEYS
from jaxrl.telemetry.redaction import describe_error
from jaxrl.telemetry.sink import Histogram, Image, Record, RunInfo, SystemSample
from jaxrl.telemetry.sinks.dashboard import Dashboard, Values

# The bookmark travels in the run's summary, behind the rows that it covers. Its numbers are the
# rows of W&B's history, then the values of `BOOKMARK_KEYS`.
_BOOKMARK_KEY = "jaxrl_bookmark"
_BOOKMARK = re.compile(rb"jaxrl-bookmark:(\d+(?:,\d+)+);")
_TAIL_BYTES = 1 << 24
_OFFLINE_MODES = ("offline", "dryrun", "disabled")
_starting = threading.Lock()  # wandb.init changes state that all of a process's runs share.


class WandbSink(Dashboard):
    """W&B's own step only counts rows. Charts use `step` or `time`, so neither drops the other."""

    patience_seconds = 40.0
    reserved_keys = ("_step", "_runtime", "_timestamp", "_wandb", _BOOKMARK_KEY)
    tapers = True  # W&B advises fewer than 100,000 points for a metric.

    def __init__(self, options: WandbConfig) -> None:
        if find_spec("wandb") is None:
            raise missing_extra("wandb", "wandb")
        _require_login(options.mode)
        super().__init__(options.episodes_per_second)
        self._options = options
        self._timed_keys: set[str] = set()

    def open(self, info: RunInfo) -> None:
        options, folder = self._options, Path(os.environ.get("WANDB_DIR") or info.path).absolute()
        offline_bookmark = _offline_bookmark(folder, info.id) if info.resumed else []
        with _starting:
            self._wandb = wandb = import_extra("wandb", "wandb")
            is_offline = (options.mode or wandb.setup().settings.mode) in _OFFLINE_MODES
            self._run = run = wandb.init(
                id=info.id,
                name=info.name,
                group=info.group,
                project=options.project or os.environ.get("WANDB_PROJECT") or "jaxrl",
                entity=options.entity,
                tags=options.tags or None,
                mode=options.mode,
                dir=folder,
                config={"metadata": info.metadata} | info.config,
                allow_val_change=True,
                resume=None if is_offline else "allow",
                reinit="create_new",
                settings=self._settings(),
            )
        run.define_metric("step", hidden=True)
        run.define_metric("time", hidden=True)
        run.define_metric("*", step_metric="step", step_sync=False)
        stored = str(run.summary.get(_BOOKMARK_KEY)) if run.resumed else ""
        bookmark = offline_bookmark if is_offline else _last_bookmark(stored.encode())
        self._rows, *self._received = bookmark or [0]

    def load_bookmark(self) -> dict[str, int]:
        return dict(zip(BOOKMARK_KEYS, self._received, strict=False))

    def legal_key(self, name: str, kind: type[Record]) -> str:
        # W&B names an image's file after its key.
        return re.sub(r"[^\w/-]+", "_", name).strip("/") if kind is Image else name

    def add_metrics(self, step: int, values: Values) -> None:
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
        numbers = [self._rows, *(bookmark[key] for key in BOOKMARK_KEYS)]
        self._run.summary[_BOOKMARK_KEY] = f"jaxrl-bookmark:{','.join(map(str, numbers))};"

    def close(self, status: str) -> None:
        self._run.finish(exit_code={"finished": 0, "interrupted": 255}.get(status, 1))

    def _log(self, row: Mapping[str, Any]) -> None:
        # Offline, W&B would number each attempt's rows from 0. Online, the server continues.
        self._run.log(row, step=self._rows if self._run.offline else None, commit=True)
        self._rows += 1

    def _settings(self) -> Any:
        settings: dict[str, Any] = {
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


def _require_login(mode: str | None) -> None:
    """Refuse now what W&B would refuse, or prompt for, on the sink's thread. No server is asked."""
    if (mode or os.environ.get("WANDB_MODE")) in _OFFLINE_MODES or os.environ.get("WANDB_API_KEY"):
        return
    wandb = import_extra("wandb", "wandb")
    try:
        settings = wandb.setup().settings
    except Exception as error:
        raise InputError(f"W&B cannot start ({describe_error(error)}).") from error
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
