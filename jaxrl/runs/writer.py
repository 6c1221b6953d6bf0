"""The one writer of runs, for jaxrl's training and for `jaxrl.Logger`.

A `RunWriter` has one run's logs, checkpoints and sinks. `Writers` has what the runs of a process
share: the locks on their folders, the monitor, and the thread that writes checkpoints.
"""

import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from jaxrl.config.schema import MonitorConfig
from jaxrl.runs import checkpoints
from jaxrl.runs.checkpoints import Checkpoint, Notes
from jaxrl.runs.folder import RunFolder, run_info
from jaxrl.support.errors import TrainingError
from jaxrl.support.files import discard_drafts
from jaxrl.support.messages import warn
from jaxrl.telemetry.dispatcher import Dispatcher
from jaxrl.telemetry.logbook import Logbook
from jaxrl.telemetry.monitor import Monitor, Row, describe_devices
from jaxrl.telemetry.sink import Sink


class Writers:
    """Writes runs side by side. Their folders stay locked until the `with` block ends.

    Claim a folder and make a `RunWriter` for each run, then call `start_monitor`. At the end, call
    `stop`, then each run's `finish`, then `close_sinks`.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        """`clock` gives the seconds since these runs were started."""
        self.clock = clock
        self.runs: list[RunWriter] = []
        self.saver = Saver()
        self._locks = ExitStack()
        self._monitor = Monitor(MonitorConfig(enabled=False), (), self._stamp, self._add_samples)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()

    def create_folder(self, run_dir: Path | None, name: str, **fields: Any) -> RunFolder:
        folder = RunFolder.create(run_dir, name, **fields)
        self._locks.callback(folder.close)
        return folder

    def reopen_folder(self, run_dir: Path) -> RunFolder:
        folder = RunFolder.reopen(run_dir)
        self._locks.callback(folder.close)
        return folder

    def start_monitor(
        self, config: MonitorConfig, devices: Sequence[Any], prefix: str = ""
    ) -> None:
        self._monitor = Monitor(config, devices, self._stamp, self._add_samples, prefix)
        self._monitor.start()

    def add_remote_samples(self, rows: list[Row]) -> None:
        """The samples of another process, whose times count back from this moment."""
        stamp = self._stamp()
        self._add_samples([x | stamp | {"time": max(stamp["time"] + x["time"], 0)} for x in rows])

    def flush_samples(self, is_last: bool = False) -> None:
        """Call it before a checkpoint, as resuming cuts off the samples that are written later."""
        if is_last:
            self._monitor.stop()
        else:
            self._monitor.flush()

    def check(self) -> None:
        """Raise the error of any write that has failed in the background."""
        self._monitor.check()
        self.saver.check()

    def stop(self) -> None:
        """Wait for the last sample and checkpoint, and raise the error if either failed."""
        try:
            self._monitor.stop()
        finally:
            self.saver.close()

    def hurry(self) -> None:
        """Give the sinks only half a second more. A signal handler may call this."""
        for run in self.runs:
            run.dispatcher.hurry()

    def close_sinks(self) -> None:
        """Wait for the sinks, and warn of what any of them missed."""
        for run in self.runs:
            run.close_sinks()

    def describe_devices(self, seconds: Mapping[str, float]) -> list[str]:
        return describe_devices(self._monitor.summary(), seconds)

    def _stamp(self) -> Row:
        steps = [run.step() for run in self.runs]
        return {"time": self.clock(), "step": sum(steps), "steps": steps}

    def _add_samples(self, rows: list[Row]) -> None:
        """Each run gets every sample, on its own axes of time and steps."""
        for index, run in enumerate(self.runs):
            if not run.concluded:
                run.logbook.add_system(
                    [
                        {key: value for key, value in row.items() if key != "steps"}
                        | {"time": round(run.time(row["time"]), 6), "step": row["steps"][index]}
                        for row in rows
                    ]
                )


class RunWriter:
    """Writes one run. Making it opens the logs and starts the sinks.

    Args:
        config: As plain data, for the sinks.
        step: Tells how far the run is. The monitor's thread calls it too.
        notes: Those of the checkpoint to go on from, which the logs are cut back to, or empty ones
            to start a run that saves checkpoints. None is for a run that saves none.
        info_columns: The entries of `info` that `episodes.csv` has.
    """

    def __init__(
        self,
        writers: Writers,
        folder: RunFolder,
        config: dict[str, Any],
        sinks: Sequence[Sink],
        step: Callable[[], int],
        notes: Notes | None = None,
        info_columns: Sequence[str] = (),
        resumed: bool = False,
    ) -> None:
        self.folder, self.step = folder, step
        self.concluded = False
        """The run has ended and is saved, so it gets no more samples while others go on."""
        self._clock, self._saver = writers.clock, writers.saver
        self._has_checkpoints, self._info_columns = notes is not None, info_columns
        self._status = "failed"
        notes = notes or Notes()
        self._earlier_seconds = notes.seconds
        if resumed:
            discard_drafts(folder.path)
            discard_drafts(folder.path / checkpoints.FOLDER)
            checkpoints.set_aside_newer(folder.path, notes.steps)
        self.logbook = self._open_logs(notes)
        # Absolute, as a script may change its working folder while the sinks open.
        info = run_info(folder.path.absolute(), folder.manifest, config)
        info = replace(info, start_step=notes.steps, resumed=resumed)
        self.dispatcher = Dispatcher(sinks, info, self.logbook, folder.manifest.get("logging"))
        writers.runs.append(self)
        self.dispatcher.start()

    def time(self, moment: float | None = None) -> float:
        """Seconds of running, with those before a resume, at a reading of the clock or now."""
        return self._earlier_seconds + (self._clock() if moment is None else moment)

    def noted(self, notes: Notes) -> Notes:
        """With what ties a checkpoint to this run, and to this moment in its logs."""
        logs, crcs, unwritten = self.logbook.mark()
        run_id, seconds = self.folder.manifest["id"], self.time()
        return replace(
            notes, run_id=run_id, seconds=seconds, logs=logs, crcs=crcs, unwritten=unwritten
        )

    def save_best(self, checkpoint: Checkpoint) -> None:
        """Queue `best.npz`, which is for acting and so has no storage."""
        small = checkpoints.without_storage(checkpoint)
        self._saver.submit(
            (self, "best"), 1, lambda: checkpoints.save_best(self.folder.path, small)
        )

    def save(self, checkpoint: Checkpoint, keep: int, summary: Mapping[str, Any]) -> None:
        """Queue a checkpoint. Once it is on the disk, `summary` goes into `run.json`."""
        folder, steps = self.folder, checkpoint.notes.steps
        small, staged = checkpoints.without_storage(checkpoint), None
        if len(small.arrays) < len(checkpoint.arrays):
            # Training waits for this write, because a copy of the storage would double the memory.
            self._saver.wait()
            staged = checkpoints.stage(folder.path, checkpoint)

        def write() -> None:
            self.logbook.fsync()  # A checkpoint must never outlast the lines that it counts.
            draft = staged or checkpoints.stage(folder.path, small)
            checkpoints.commit(folder.path, draft, steps, keep)
            folder.update(**summary, checkpoint_step=steps)

        self._saver.submit(self, keep, write)

    def leave_lost_folder(self) -> TrainingError:
        """Go on in a new folder beside the one that has gone. Returns the error to end with."""
        gone = self.folder.location.origin
        self.folder.make_again()
        self.logbook = self._open_logs(Notes())
        return TrainingError(
            f"{gone} was deleted, or moved to another disk, while the run trained. Its last "
            f"checkpoint is in {self.folder.path}, without the logs."
        )

    def finish(self, status: str) -> None:
        """Tell the sinks how the run ended, without waiting for them."""
        self._status = status
        self.dispatcher.finish(status)

    def close_sinks(self) -> None:
        # Only training can tell from its step that nothing new was logged.
        reached = self.step() if self._has_checkpoints else None
        for loss in self.dispatcher.close(self._status, reached=reached):
            warn(loss)

    def _open_logs(self, notes: Notes) -> Logbook:
        logbook = Logbook(self.folder.location, notes.logs, self._info_columns, notes.crcs)
        logbook.add_unwritten(notes.unwritten)
        # Lines that the disk refuses go into the checkpoint, so that training can stop in order.
        logbook.holds_back = self._has_checkpoints
        return logbook


class Saver:
    """Writes checkpoints off the training thread."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="jaxrl-saver")
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()
        self._writes: deque[Future[None]] = deque()

    def submit(self, queue: Hashable, depth: int, write: Callable[[], None]) -> None:
        """Never waits. A slow disk skips all but the latest `depth` writes of each queue."""
        with self._lock:
            waiting = self._queues.setdefault(queue, deque(maxlen=depth))
            was_full = len(waiting) == depth
            waiting.append(write)
        if not was_full:
            self._writes.append(self._pool.submit(self._write_next, waiting))

    def check(self) -> None:
        """Raise the error of any write that has failed."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()

    def wait(self) -> None:
        while self._writes:
            self._writes.popleft().result()

    def close(self) -> None:
        self._pool.shutdown()
        self.check()

    def _write_next(self, waiting: deque[Callable[[], None]]) -> None:
        with self._lock:
            write = waiting.popleft()
        write()
