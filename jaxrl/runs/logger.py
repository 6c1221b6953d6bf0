"""`jaxrl.Logger`: a run folder, sinks and the monitor for someone's own training loop."""

from __future__ import annotations

import io
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxrl.config.loading import config_name, load_config, to_plain
from jaxrl.config.parsing import dump_yaml
from jaxrl.config.raw import flatten
from jaxrl.config.secrets import USERS_DATA, without_secrets
from jaxrl.runs.folder import RunFolder
from jaxrl.runs.writer import RunWriter, Writers
from jaxrl.support.errors import InputError, Terminated
from jaxrl.support.messages import say, warn
from jaxrl.support.redaction import scrub
from jaxrl.telemetry.sink import Sink
from jaxrl.telemetry.sinks.registry import prepare_sinks, with_sweeps_sink

if TYPE_CHECKING:
    from jaxtyping import UInt8
    from matplotlib.figure import Figure

Row = dict[str, Any]

_POLL_SECONDS = 0.2
_MOST_ROWS = 10_000
_WRAP = 2**32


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
        instances = [sink for sink in sinks or () if not isinstance(sink, str)]
        self._sinks = prepare_sinks(with_sweeps_sink(logging), instances)
        self._run_dir = None if run_dir is None else Path(run_dir)
        self._name = name
        self._config = without_secrets(storable(config or {}), USERS_DATA)
        self._total_steps = None if total_steps is None else int(total_steps)
        self._pending: PendingRows | None = None
        self._steps = StepCounter()
        self._step = self._updates = 0
        self._warned_of_late_rows = False
        self._status = "failed"

    def __enter__(self) -> Self:
        if hasattr(self, "path"):
            raise InputError("A Logger records one run. Make a new one for the next.")
        devices = jax.local_devices()
        self._started = time.monotonic()
        with ExitStack() as stack:
            self._writers = writers = stack.enter_context(Writers(self._seconds))
            folder = writers.create_folder(self._run_dir, config_name(f"{self._name}.yaml"))
            self.path = folder.path.absolute()  # The script may change its working folder.
            stack.callback(self._record_end, folder)
            self._describe_run(folder, devices)
            self._run = RunWriter(writers, folder, self._config, self._sinks, lambda: self._step)
            stack.callback(self._close_sinks)
            stack.callback(writers.stop)
            writers.start_monitor(self._options.monitor, devices)
            self._pending = PendingRows(self._write, self._steps)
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
        for line in self._writers.describe_devices({}):
            say(line)
        say(f"The run is in {self.path}")

    def log(self, metrics: Mapping[str, Any], step: ArrayLike) -> None:
        """Add a row of numbers, without waiting for those that a device is still computing.

        The keys of nested mappings are joined with `/`.
        """
        pending = self._open_rows()
        self._writers.check()
        pending.add(make_row(metrics, step) | {"time": self._seconds()})

    def log_in_jit(self, metrics: Mapping[str, Any], step: ArrayLike) -> None:
        """Add a row from inside `jit`, `scan` or `while_loop`, through a host callback.

        The device waits for each call, and the program stays out of the persistent compilation
        cache. Under `vmap` it logs a row for each element, even inside a `cond` that is false.
        A compiled function keeps logging to the logger that it was traced with.
        """
        self._open_rows()
        row = make_row(metrics, step)
        # The others stay on the host, as JAX would cut them to 32 bits.
        arrays = {key: value for key, value in row.items() if isinstance(value, jax.Array)}
        fixed = row | dict.fromkeys(arrays)
        jax.debug.callback(lambda computed: self._receive(fixed | computed), arrays)

    def log_histogram(self, name: str, values: ArrayLike, step: int) -> None:
        """Add a histogram of any array. This waits for the values."""
        array = np.asarray(values)
        self._open_rows().write_ready()  # Dashboards give out names in the order of writing.
        self._run.logbook.add_histogram(name, self._steps.read(step), array)

    def log_image(self, name: str, frames: ArrayLike | Figure, step: int) -> None:
        """Add a uint8 picture [height, width, 3] or animation [time, height, width, 3].

        A Matplotlib figure is drawn as `savefig` would draw it, and stays open.
        """
        pixels = _draw(frames) if hasattr(frames, "savefig") else np.asarray(frames)
        self._open_rows().write_ready()
        self._run.logbook.add_image(name, self._steps.read(step), pixels)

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
            step = row.pop("step")
            rows[index] = {"step": step, "update": self._updates, "time": row["time"], **row}
            self._step = max(self._step, step)
        self._run.logbook.add_metrics(rows)

    def _seconds(self) -> float:
        return round(time.monotonic() - self._started, 6)

    def _describe_run(self, folder: RunFolder, devices: Sequence[jax.Device]) -> None:
        folder.write_config(dump_yaml(self._config))
        folder.update(
            kind="logger",
            name=folder.path.name if self._name == "run" else self._name,
            devices=[device.device_kind for device in devices],
            total_steps=self._total_steps,
            logging=to_plain(self._options)["logging"],
        )

    def _close_sinks(self) -> None:
        self._run.finish(self._status)
        if self._status == "interrupted":
            self._writers.hurry()
        self._writers.close_sinks()

    def _record_end(self, folder: RunFolder) -> None:
        folder.update(status=self._status, steps=self._step, seconds=self._seconds())


def _draw(figure: Any) -> UInt8[np.ndarray, "height width 3"]:
    from PIL import Image

    file = io.BytesIO()
    figure.savefig(file, format="png")
    drawn = Image.open(file).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", drawn.size, "white"), drawn)
    return np.asarray(on_white.convert("RGB"))


def _status_after(error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt | Terminated):
        return "interrupted"
    is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
    return "finished" if is_clean else "failed"


def make_row(metrics: Mapping[str, Any], step: Any) -> Row:
    """Flatten and check metrics from their shapes alone, so that nothing waits for a device."""
    if not isinstance(metrics, Mapping):
        raise InputError(f"metrics must be a mapping of names to numbers, not {type(metrics)}.")
    row = _flatten(metrics)
    if reserved := row.keys() & {"step", "time"}:
        raise InputError(f"The name {min(reserved)!r} is taken by an axis. Rename that metric.")
    row = {key: _scalar(key, value) for key, value in {"step": step, **row}.items()}
    step = row["step"]
    is_whole = isinstance(step, int) or step.dtype.kind in "iu"
    if not is_whole and (isinstance(step, jax.Array) or not float(step).is_integer()):
        raise InputError("step must be an integer.")
    return row


def _flatten(metrics: Mapping[str, Any], prefix: str = "") -> Row:
    row: Row = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        part = _flatten(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
        if twice := row.keys() & part.keys():
            raise InputError(f"Two of these metrics are named {min(twice)!r}. Rename one.")
        row |= part
    return row


def _scalar(name: str, value: Any) -> Any:
    if isinstance(value, int):
        return value
    if hasattr(value, "savefig"):
        raise InputError(f"{name!r} is a figure. Give it to log_image.")
    array = value if isinstance(value, jax.Array) else np.array(value)
    if not any(jax.dtypes.issubdtype(array.dtype, k) for k in (np.floating, np.integer, np.bool_)):
        raise InputError(f"{name!r} must be a real number, not {value!r}.")
    if array.size != 1:
        raise InputError(
            f"{name!r} has shape {list(array.shape)}, but must be one number. Take its mean, or"
            " use log_histogram."
        )
    return array


class PendingRows:
    """Rows that a device may still be computing. A thread writes each once it is ready."""

    def __init__(self, write: Callable[[list[Row]], None], steps: StepCounter) -> None:
        self._write, self._steps = write, steps
        # Two queues, or a row that waits for a running program would block that program's rows.
        self._on_device: deque[Row] = deque()
        self._on_host: deque[Row] = deque()
        self._writing = threading.Lock()
        self._stopping = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="jaxrl-logger", daemon=True)
        self._thread.start()

    def add(self, row: Row) -> None:
        if self._error is not None:
            raise self._error
        # A copy is asynchronous too, and outlives an original that is donated to the next call.
        row = {key: v.copy() if isinstance(v, jax.Array) else v for key, v in row.items()}
        if any(isinstance(value, jax.core.Tracer) for value in row.values()):
            raise InputError("log cannot take traced values. Inside jit or scan, use log_in_jit.")
        self._on_device.append(row)
        if len(self._on_device) > _MOST_ROWS:
            jax.block_until_ready(row)
            self.write_ready()

    def add_from_callback(self, row: Row) -> None:
        if self._error is None:
            self._on_host.append({key: np.array(value) for key, value in row.items()})

    def close(self, wait: bool) -> None:
        """Write what is ready, and with `wait` everything."""
        self._stopping.set()
        self._thread.join()
        try:
            if wait:
                jax.effects_barrier()
                jax.block_until_ready(list(self._on_device))
        finally:
            self.write_ready()
        if self._error is not None:
            raise self._error

    def _run(self) -> None:
        try:
            while not self._stopping.wait(_POLL_SECONDS):
                self.write_ready()
        except Exception as error:
            self._error = error

    def write_ready(self) -> None:
        with self._writing:
            rows = []
            try:
                for queue in (self._on_device, self._on_host):
                    for _ in range(len(queue)):
                        if not _is_ready(queue[0]):
                            break
                        row = queue.popleft()
                        step = self._steps.read(row.pop("step"))
                        rows.append({key: _number(v) for key, v in row.items()} | {"step": step})
            finally:  # A computation that failed does not take the rows before it along.
                if rows:
                    self._write(sorted(rows, key=lambda row: row["time"]))


def _is_ready(row: Row) -> bool:
    return all(value.is_ready() for value in row.values() if hasattr(value, "is_ready"))


def _number(value: Any) -> float:
    number = np.asarray(value).item()
    return int(number) if isinstance(number, bool) else number


def storable(value: Any) -> Any:
    """Plain data."""
    if isinstance(value, Mapping):
        return {str(k): storable(v) for k, v in value.items()}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return storable(value.tolist()) if value.dtype.kind in "biuf" else str(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [storable(item) for item in value]
    if isinstance(value, int | float | None):
        return json.loads(json.dumps(value))  # Drops a subclass, which YAML would refuse.
    return scrub(str(value)) if hasattr(value, "__dict__") else str(value)


class StepCounter:
    """The step that a user's counter stands for. Without x64, JAX's integers wrap at 32 bits.

    A counter is followed up to 2^32. Beyond that, a wrap looks like a loop that starts again.
    """

    def __init__(self) -> None:
        self._highest = 0
        self._refusal = ""

    def read(self, step: Any) -> int:
        array = np.asarray(step)
        value = int(array.item())
        if array.dtype not in (np.int32, np.uint32):
            return value
        meant = value % _WRAP
        is_far = abs(meant - self._highest) >= _WRAP // 2
        if is_far and (value < 0 or meant < self._highest):
            self._refusal = self._refusal or (
                f"step is {value:,} after {self._highest:,}, so its 32 bits may have wrapped. "
                "Count updates or thousands of steps, or give a Python or 64-bit integer."
            )
        if self._refusal:  # Later steps would look right again.
            raise InputError(self._refusal)
        self._highest = max(self._highest, meant)
        return meant
