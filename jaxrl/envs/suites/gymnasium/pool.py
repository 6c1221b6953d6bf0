"""Worker processes that step Gymnasium's environments."""

import contextlib
import pickle
import subprocess
import sys
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import cloudpickle
import numpy as np

from jaxrl.envs.suites.gymnasium.numpy_function import NumpyFunction
from jaxrl.envs.suites.gymnasium.worker import Recipe, Worker
from jaxrl.errors import TrainingError, describe_error

# A new interpreter, because forking would copy JAX's threads in mid-work, and `multiprocessing`
# would run the user's script again.
_BOOT = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from jaxrl.envs.suites.gymnasium.worker import serve; serve()"
)
_SECONDS_TO_CLOSE = 2.0


class _InProcess:
    def __init__(self, recipe: Recipe) -> None:
        self._worker = Worker(recipe)

    def ask(self, *request: Any) -> None:
        self._request = request

    def answer(self) -> Any:
        method, *arguments = self._request
        try:
            return getattr(self._worker, method)(*arguments)
        except Exception as error:
            raise TrainingError(f"The environment raised {describe_error(error)}.") from error

    def hang_up(self) -> None:
        self._worker.close()

    def wait(self, deadline: float) -> None:
        """There is no process to wait for."""


class _Subprocess:
    def __init__(self, recipe: bytes) -> None:
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Out of reach of the terminal's Ctrl-C.
        )
        self._send(sys.path)
        self._send(recipe)

    def ask(self, *request: Any) -> None:
        self._send(request)

    def answer(self) -> Any:
        try:
            answer = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self.wait(time.monotonic() + _SECONDS_TO_CLOSE)
            code = self._process.returncode
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            raise TrainingError(
                f"An environment's worker process died: process {self._process.pid} {how}."
            ) from None
        if isinstance(answer, str):
            raise TrainingError(
                f"The environment raised {answer} in a worker process. "
                "To debug it in this one, set env.workers to 0."
            )
        return answer

    def hang_up(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            with contextlib.suppress(OSError):
                pipe.close()

    def wait(self, deadline: float) -> None:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _send(self, message: Any) -> None:
        try:
            self._process.stdin.write(pickle.dumps(message))
            self._process.stdin.flush()
        except OSError:
            pass  # It has died, which reading its answer will find.


class Pool:
    """Groups of `observers` environments. Each call returns a record for each observer."""

    def __init__(self, recipe: Recipe, observers: int, workers: int) -> None:
        self.observers = observers
        self._record = recipe.record
        count = min(max(workers, 1), observers)
        edges = [observers * index // count for index in range(count + 1)]
        self._shares = [slice(*ends) for ends in pairwise(edges)]
        self._workers: list[_InProcess | _Subprocess] = []
        if not workers:
            self._workers.append(_InProcess(recipe))
            return
        try:
            # By value where need be, for a class that a script or a notebook defines.
            pickled = cloudpickle.dumps(recipe)
            self._workers.extend(_Subprocess(pickled) for _ in range(count))
        except Exception as error:
            self.close()
            raise TrainingError(
                f"The environment cannot start in a worker process ({type(error).__name__}: "
                f"{error}). To keep it in this one, set env.workers to 0."
            ) from error

    def start(
        self, group: Hashable, seeds: np.ndarray, *, restarts: bool, playing: int | None = None
    ) -> np.ndarray:
        """Begin episodes for the first `playing` observers. Without `restarts`, only one each."""
        playing = self.observers if playing is None else playing
        for worker, share in zip(self._workers, self._shares, strict=True):
            here = max(playing - share.start, 0)
            worker.ask("start", group, seeds[share].tolist(), restarts, here)
        return self._answers()

    def step(self, group: Hashable, actions: Sequence[np.ndarray]) -> np.ndarray:
        """`actions` are the arrays of one action for each observer."""
        for worker, share in zip(self._workers, self._shares, strict=True):
            worker.ask("step", group, [part[share] for part in actions])
        return self._answers()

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
        for worker, share in zip(self._workers, self._shares, strict=True):
            worker.ask("play", group, policies[share.stop - share.start], fixed, noises[:, share])
        answers = [worker.answer() for worker in self._workers]
        longest = max((drawn for drawn, _ in answers), key=len)
        actions = np.zeros((len(longest), self.observers, *longest.shape[2:]), longest.dtype)
        records = np.zeros(actions.shape[:2], self._record)
        for (drawn, rows), share in zip(answers, self._shares, strict=True):
            if ticks := len(drawn):
                actions[:ticks, share] = drawn
                records[:ticks, share] = np.frombuffer(rows, self._record).reshape(ticks, -1)
        return zip(actions, records, strict=True)

    def close(self) -> None:
        for worker in self._workers:
            worker.hang_up()
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        for worker in self._workers:
            worker.wait(deadline)

    def _answers(self) -> np.ndarray:
        return np.frombuffer(b"".join([worker.answer() for worker in self._workers]), self._record)
