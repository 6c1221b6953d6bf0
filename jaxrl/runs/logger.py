"""A run folder, sinks and the monitor for someone's own training loop."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrl.config.loading import config_name, load_config
from jaxrl.config.settings import flatten
from jaxrl.config.writing import to_plain
from jaxrl.errors import InputError, Terminated
from jaxrl.messages import say, warn
from jaxrl.runs.folder import RunFolder, run_info
from jaxrl.runs.hyperparameters import storable, yaml_text
from jaxrl.runs.pending import PendingRows, Row, make_row
from jaxrl.telemetry.dispatcher import Dispatcher
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.monitor import Monitor
from jaxrl.telemetry.sink import Sink
from jaxrl.telemetry.sinks.registry import prepare_sinks
from jaxrl.telemetry.summary import describe_devices


class Logger:
    """Log any JAX script as jaxrl logs its own runs. Use it in a `with` block, once.

    Args:
        run_dir: The run folder. By default, the next free `runs/<name>-001`.
        config: Hyperparameters, for `config.yaml` and the sinks.
        sinks: Names and `Sink` instances. By default, the console and TensorBoard.
        options: `logging` and `monitor` keys of a jaxrl config, such as `{"monitor.interval": 2}`.
        total_steps: Gives the console a bar and the time left.
    """

    path: Path
    """The run folder, once the block has been entered."""

    def __init__(
        self,
        run_dir: str | PathLike[str] | None = None,
        *,
        name: str = "run",
        config: Mapping[str, Any] | None = None,
        sinks: Sequence[str | Sink] | None = None,
        options: Mapping[str, Any] | None = None,
        total_steps: int | None = None,
    ) -> None:
        self._options = load_config({}, options)
        for key in flatten(options or {}):
            if key.partition(".")[0] not in ("logging", "monitor"):
                raise InputError(f"options: {key!r} is not a logging or monitor key.")
        if not isinstance(config, Mapping | None):
            raise InputError(f"config must be a mapping of hyperparameters, not {type(config)}.")
        if isinstance(sinks, str | Sink):
            raise InputError('sinks must be a list, as in sinks=["console", MySink()].')
        logging = self._options.logging
        if sinks is not None:
            names = tuple(sink for sink in sinks if isinstance(sink, str))
            logging = logging.model_copy(update={"sinks": names})
        self._sinks = prepare_sinks(logging, [s for s in sinks or () if not isinstance(s, str)])
        self._run_dir = None if run_dir is None else Path(run_dir)
        self._name = name
        self._config = storable(config or {})
        self._total_steps = None if total_steps is None else int(total_steps)
        self._pending: PendingRows | None = None
        self._step = self._updates = 0
        self._warned_of_late_rows = False
        self._status = "failed"

    def __enter__(self) -> Self:
        if hasattr(self, "path"):
            raise InputError("A Logger records one run. Make a new one for the next.")
        devices = jax.local_devices()
        with ExitStack() as stack:
            folder = RunFolder.create(self._run_dir, config_name(f"{self._name}.yaml"))
            stack.callback(folder.close)
            # The script may change its working folder.
            self.path = folder.path = folder.path.absolute()
            self._started = time.monotonic()
            stack.callback(self._record_end, folder)
            self._describe_run(folder, devices)
            self._logbook = logbook = Logbook(self.path)

            info = run_info(self.path, folder.manifest, self._config)
            dispatcher = Dispatcher(self._sinks, info, logbook)
            dispatcher.start()
            stack.callback(self._close_sinks, dispatcher)

            self._monitor = Monitor(self._options.monitor, devices, self._stamp, logbook.add_system)
            stack.callback(self._monitor.stop)
            self._monitor.start()
            self._pending = PendingRows(self._write)
            self._closing = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        pending = self._open_rows()
        with self._closing:
            try:
                pending.close(wait=_status_after(error) != "interrupted")
            except BaseException as later:
                self._status = _status_after(error or later)
                if error is None:
                    raise
            else:
                self._status = _status_after(error)
            finally:
                self._pending = None
        for line in describe_devices(self._monitor.summary(), {}):
            say(line)
        say(f"The run is in {self.path}")

    def log(self, metrics: Mapping[str, Any], step: ArrayLike) -> None:
        """Add a row of numbers, without waiting for those that a device is still computing.

        The keys of nested mappings are joined with `/`.
        """
        pending = self._open_rows()
        self._monitor.check()
        pending.add(make_row(metrics, step) | {"time": self._seconds()})

    def log_in_jit(self, metrics: Mapping[str, Any], step: ArrayLike) -> None:
        """Add a row from inside `jit`, `scan` or `while_loop`, through a host callback.

        The device waits for each call, and the program stays out of the persistent compilation
        cache. Under `vmap` it logs a row for each element, even inside a `cond` that is false.
        A compiled function keeps logging to the logger that it was traced with.
        """
        self._open_rows()
        jax.debug.callback(self._receive, make_row(metrics, step))

    def log_histogram(self, name: str, values: ArrayLike, step: int) -> None:
        """Add a histogram of any array. This waits for the values."""
        self._open_rows()
        self._logbook.add_histogram(name, int(step), np.asarray(values))

    def log_image(self, name: str, frames: ArrayLike, step: int) -> None:
        """Add a uint8 picture [height, width, 3] or animation [time, height, width, 3]."""
        self._open_rows()
        self._logbook.add_image(name, int(step), np.asarray(frames))

    def _open_rows(self) -> PendingRows:
        if self._pending is None:
            raise InputError("Log inside the block of `with jaxrl.Logger(...) as logger:`.")
        return self._pending

    def _receive(self, row: Row) -> None:
        if (pending := self._pending) is not None:
            pending.add_from_callback(row | {"time": self._seconds()})
        elif not self._warned_of_late_rows:
            self._warned_of_late_rows = True
            warn(f"A compiled function still logs to the closed Logger of {self.path}.")

    def _write(self, rows: list[Row]) -> None:
        for index, row in enumerate(rows):
            self._updates += 1
            step = int(row.pop("step"))
            rows[index] = {"step": step, "update": self._updates, "time": row["time"], **row}
            self._step = max(self._step, step)
        self._logbook.add_metrics(rows)

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 6)

    def _stamp(self) -> Row:
        return {"time": self._seconds(), "step": self._step}

    def _describe_run(self, folder: RunFolder, devices: Sequence[jax.Device]) -> None:
        folder.write_config(yaml_text(self._config))
        folder.update(
            kind="logger",
            name=folder.path.name if self._name == "run" else self._name,
            devices=[device.device_kind for device in devices],
            total_steps=self._total_steps,
            logging=to_plain(self._options)["logging"],
        )

    def _close_sinks(self, dispatcher: Dispatcher) -> None:
        for loss in dispatcher.close(self._status, hurry=self._status == "interrupted"):
            say(loss)

    def _record_end(self, folder: RunFolder) -> None:
        folder.update(status=self._status, steps=self._step, seconds=self._seconds())


def _status_after(error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt | Terminated):
        return "interrupted"
    is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
    return "finished" if is_clean else "failed"
