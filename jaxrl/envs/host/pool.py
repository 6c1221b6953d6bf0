"""Worker processes that step Gymnasium's environments."""

import contextlib
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from typing import Any

import numpy as np
from jaxtyping import Bool

from jaxrl.envs.host.copying import for_workers
from jaxrl.envs.host.making import export_registry
from jaxrl.envs.host.numpy_function import NumpyFunction
from jaxrl.envs.host.replay import Anchored, Replay
from jaxrl.envs.host.stepping import Recipe
from jaxrl.envs.host.worker import Worker, explain
from jaxrl.support.errors import TrainingError
from jaxrl.support.messages import warn
from jaxrl.support.signals import Abandoned, abandonable, signals_interrupt_reads

# A new interpreter, because forking would copy JAX's threads in mid-work, and `multiprocessing`
# would run the user's script again.
_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from jaxrl.envs.host.worker import serve; serve(int(sys.argv[1]))"
)
_SECONDS_TO_CLOSE = 2.0
_SECONDS_OF_SILENCE = 15.0


class _InProcess:
    name = "The environment"

    def __init__(self, recipe: Recipe) -> None:
        self._worker = Worker(recipe)

    def ask(self, *request: Any) -> None:
        self._request = request

    def answer(self) -> Any:
        method, *arguments = self._request
        try:
            return getattr(self._worker, method)(*arguments)
        except Exception as error:
            raise TrainingError(explain(error, in_worker=False)) from error

    def hang_up(self) -> None:
        self._worker.close()

    def wait(self, deadline: float) -> None:
        """There is no process to wait for."""


class _Subprocess:
    def __init__(self) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, str(os.getpid())],
            # An environment that uses JAX would take most of the GPU's memory in each worker.
            env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_PLATFORM_NAME": "cpu"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
        self.name = f"The environment in worker process {self._process.pid}"
        self._reader = None if signals_interrupt_reads() else ThreadPoolExecutor(1)
        self._send(sys.path)

    def ask(self, *request: Any) -> None:
        self._send(request)

    def answer(self) -> Any:
        try:
            answer = self._read()
        except (EOFError, pickle.UnpicklingError):
            self.wait(time.monotonic() + _SECONDS_TO_CLOSE)
            code = self._process.returncode
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise TrainingError(
                f"An environment's worker process died: process {self._process.pid} {how}."
            ) from None
        if isinstance(answer, str):
            raise TrainingError(answer)
        return answer

    def hang_up(self) -> None:
        _close(self._process.stdin)
        if self._reader is None:
            _close(self._process.stdout)
        else:  # On Windows, closing a pipe would wait for the thread that is reading it.
            self._reader.submit(_close, self._process.stdout)

    def wait(self, deadline: float) -> None:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._kill()
            self._process.wait()

    def _kill(self) -> None:
        """With any simulator that it has started, and the interpreter that a launcher has."""
        if hasattr(os, "killpg"):
            os.killpg(self._process.pid, signal.SIGKILL)
        else:
            import psutil

            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        child.kill()
        self._process.kill()

    def _read(self) -> Any:
        if self._reader is None:
            return pickle.load(self._process.stdout)
        reading = self._reader.submit(pickle.load, self._process.stdout)
        while wait([reading], timeout=0.1).not_done:
            pass  # Each turn lets a signal's handler run.
        return reading.result()

    def _send(self, message: Any) -> None:
        try:
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()
        except OSError:
            pass  # It has died, which reading its answer will find.


def _close(pipe: Any) -> None:
    with contextlib.suppress(OSError, ValueError):
        pipe.raw.close()  # Unflushed, since a hung worker would never read it.


class _Watchdog:
    """Warns once of each wait that lasts far longer than any before it."""

    def __init__(self) -> None:
        self.waiting: tuple[str, float] | None = None
        """The worker that is being waited for, and since when."""
        self.longest = 0.0
        self.closed = threading.Event()
        threading.Thread(target=self._watch, name="jaxrl-watchdog", daemon=True).start()

    def _watch(self) -> None:
        warned = None
        while not self.closed.wait(_SECONDS_OF_SILENCE / 15):
            if (waiting := self.waiting) is not None and waiting is not warned:
                name, seconds = waiting[0], time.monotonic() - waiting[1]
                if seconds > max(_SECONDS_OF_SILENCE, 3 * self.longest):
                    warned = waiting
                    warn(
                        f"{name} has not answered for {seconds:.0f} s, and may have hung. "
                        "Ctrl-C or SIGTERM saves a run at its last update."
                    )


class Pool:
    """Groups of `observers` environments. Each call returns a record for each observer."""

    def __init__(
        self, recipe: Recipe, observers: int, workers: int, is_exclusive: bool = False
    ) -> None:
        """With `is_exclusive`, each group has that many workers to itself."""
        self.observers = observers
        self._recipe, self._record = recipe, recipe.record
        self._in_process, self._is_exclusive = not workers, is_exclusive
        count = min(max(workers, 1), observers)
        edges = [observers * index // count for index in range(count + 1)]
        self._shares = [slice(*ends) for ends in pairwise(edges)]
        self._workers: list[_InProcess | _Subprocess] = []
        self._places: dict[Hashable, int] = {}
        """Where each group's workers begin in `_workers`."""
        self._watchdog = _Watchdog()
        self._anchored: dict[Hashable, list[Anchored]] = {}
        self._is_in_step = True
        self._add_workers()

    def start(
        self,
        group: Hashable,
        seeds: np.ndarray,
        *,
        restarts: bool,
        playing: Bool[np.ndarray, " observer"] | None = None,
        traced: bool = False,
    ) -> np.ndarray:
        """Begin episodes for the `playing` observers, or all. Without `restarts`, only one each.

        A `traced` group can be restored.
        """
        playing = np.ones(self.observers, bool) if playing is None else playing
        answers = self._answers(
            ("start", group, seeds[share].tolist(), restarts, playing[share].tolist(), traced)
            for share in self._shares
        )
        return self._records(answers)

    def restore(
        self, group: Hashable, replays: Sequence[Replay], seeds: np.ndarray, *, restarts: bool
    ) -> tuple[np.ndarray, Bool[np.ndarray, " observer"]]:
        """The records, and whose replay failed. Those start again from `seeds`."""
        self._anchored.pop(group, None)
        requests = (
            ("restore", group, replays[share], seeds[share].tolist(), restarts)
            for share in self._shares
        )
        answers = self._without_anchors(group, self._answers(requests, may_be_long=True))
        records, failed = zip(*answers, strict=True)
        return self._records(records), np.concatenate(failed)

    def step(self, group: Hashable, actions: Sequence[np.ndarray]) -> np.ndarray:
        """`actions` are the arrays of one action for each observer."""
        answers = self._answers(
            ("step", group, [part[share] for part in actions]) for share in self._shares
        )
        return self._records([records for (records,) in self._without_anchors(group, answers)])

    def set_stage(self, group: Hashable, stage: Sequence[int]) -> None:
        """Of the curriculum, for the group's episodes from now on."""
        self._answers(("set_stage", group, stage) for _ in self._shares)

    def discard(self, group: Hashable) -> None:
        """Its next start is with new copies."""
        self._answers(("discard", group) for _ in self._shares)

    def settings(self, group: Hashable) -> dict[Any, str]:
        """The settings of the group's first copy."""
        return self._answers(("settings", group) for _ in self._shares)[0]

    def observation(self, group: Hashable, observer: int) -> Any:
        """The latest, as the environment gave it. The pool must have just one share."""
        (answer,) = self._answers([("observation", group, observer)])
        return answer

    def new_anchors(self, group: Hashable) -> list[Anchored]:
        return self._anchored.pop(group, [])

    def anchors_now(self, group: Hashable) -> list[bytes] | None:
        """None once a worker has failed to answer."""
        if self._is_in_step:
            with contextlib.suppress(TrainingError, Abandoned):
                answers = self._answers(("anchors_now", group) for _ in self._shares)
                return [anchor for answer in answers for anchor in answer]
        return None

    @property
    def share_sizes(self) -> set[int]:
        return {share.stop - share.start for share in self._shares}

    def play(
        self,
        group: Hashable,
        policies: Mapping[int, NumpyFunction],
        fixed: Sequence[np.ndarray],
        noises: np.ndarray,
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Let each worker play a tick for each row of noise, with the policy for its share's size.

        Gives each tick's actions and records, with zeros once a worker's observers rest.
        """
        answers = self._answers(
            ("play", group, policies[share.stop - share.start], fixed, noises[:, share])
            for share in self._shares
        )
        answers = self._without_anchors(group, answers)
        longest = max((drawn for drawn, _ in answers), key=len)
        actions = np.zeros((len(longest), self.observers, *longest.shape[2:]), longest.dtype)
        records = np.zeros(actions.shape[:2], self._record)
        for (drawn, rows), share in zip(answers, self._shares, strict=True):
            if ticks := len(drawn):
                actions[:ticks, share] = drawn
                records[:ticks, share] = np.frombuffer(rows, self._record).reshape(ticks, -1)
        return zip(actions, records, strict=True)

    def kill(self) -> None:
        """End the workers, so that a thread that is waiting for one gets an error."""
        for worker in self._workers:
            worker.wait(deadline=0)

    def close(self) -> None:
        self._watchdog.closed.set()
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._workers:
            worker.wait(deadline)

    def _add_workers(self) -> None:
        if self._in_process:
            self._workers.append(_InProcess(self._recipe))
            return
        try:
            pickled, registry = for_workers(self._recipe), export_registry()
            self._workers.extend(_Subprocess() for _ in self._shares)
            # Only now, so that they start up side by side.
            for worker in self._workers[-len(self._shares) :]:
                worker.ask(registry, pickled)
        except Exception as error:
            self.close()
            raise TrainingError(
                f"The environment cannot start in a worker process ({type(error).__name__}: "
                f"{error}). To keep it in this one, set env.workers to 0."
            ) from error

    def _workers_of(self, group: Hashable) -> list[_InProcess | _Subprocess]:
        count = len(self._shares)
        first = self._places.setdefault(group, len(self._places) * count * self._is_exclusive)
        if first == len(self._workers):
            self._add_workers()
        return self._workers[first : first + count]

    def _records(self, answers: Iterable[bytes]) -> np.ndarray:
        return np.frombuffer(b"".join(answers), self._record)

    def _without_anchors(self, group: Hashable, answers: list[Any]) -> list[Any]:
        """Anchors come with the answers, since a worker that dies can no longer be asked."""
        for answer, share in zip(answers, self._shares, strict=True):
            for index, tick, anchor in answer[-1]:
                self._anchored.setdefault(group, []).append((share.start + index, tick, anchor))
        return [answer[:-1] for answer in answers]

    def _answers(self, requests: Iterable[tuple[Any, ...]], may_be_long: bool = False) -> list[Any]:
        """Send each worker its request, and wait for them all."""
        answers, watchdog, requests = [], self._watchdog, list(requests)
        workers = self._workers_of(requests[0][1])
        began = math.inf if may_be_long else time.monotonic()
        was_in_step, self._is_in_step = self._is_in_step, False
        try:
            with abandonable():
                for worker, request in zip(workers, requests, strict=True):
                    watchdog.waiting = worker.name, began
                    worker.ask(*request)
                for worker in workers:
                    watchdog.waiting = worker.name, began
                    answers.append(worker.answer())
        finally:
            watchdog.waiting = None
        watchdog.longest = max(watchdog.longest, time.monotonic() - began)
        self._is_in_step = was_in_step
        return answers
