"""A worker, which answers for its share of the observers. Nothing here imports JAX."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxrl.envs.host.guard import die_with
from jaxrl.envs.host.making import import_registry
from jaxrl.envs.host.numpy_function import NumpyFunction
from jaxrl.envs.host.objects import Path, settings_of
from jaxrl.envs.host.replay import Anchored, Replay, TracedCopies
from jaxrl.envs.host.stepping import Copies, Recipe, Recorder, refuse_one_instance
from jaxrl.support.errors import InputError, describe_error


class Worker:
    """Each member of a study has a group of observers, and so has evaluation."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._groups: dict[Hashable, Any] = {}
        self._stages: dict[Hashable, Sequence[int]] = {}

    def set_stage(self, group: Hashable, stage: Sequence[int]) -> None:
        """Of the curriculum. A group that is never given one plays the final stage."""
        self._stages[group] = stage
        if group in self._groups:
            self._groups[group].stage = stage

    def start(
        self,
        group: Hashable,
        seeds: Sequence[int],
        restarts: bool,
        playing: Sequence[bool],
        traced: bool,
    ) -> bytes:
        if group not in self._groups:
            recipe, kind = self._recipe, TracedCopies if traced else Copies
            self._add(group, recipe.vector(recipe) if recipe.vector else kind(recipe, len(seeds)))
        return self._groups[group].start(seeds, restarts, playing)

    def restore(
        self, group: Hashable, replays: Sequence[Replay], seeds: Sequence[int], restarts: bool
    ) -> tuple[bytes, list[bool], list[Anchored]]:
        self.discard(group)
        stage = self._stages.get(group)
        restored, failed = TracedCopies.restored(self._recipe, replays, seeds, restarts, stage)
        self._add(group, restored)
        return restored.records.tobytes(), failed, self._news(group)

    def discard(self, group: Hashable) -> None:
        if group in self._groups:
            self._groups.pop(group).close()

    def step(self, group: Hashable, actions: Sequence[np.ndarray]) -> tuple[bytes, list[Anchored]]:
        return self._groups[group].step(actions), self._news(group)

    def play(
        self,
        group: Hashable,
        policy: NumpyFunction,
        fixed: Sequence[np.ndarray],
        noises: np.ndarray,
    ) -> tuple[np.ndarray, bytes, list[Anchored]]:
        actions, records = self._groups[group].play(policy.bind(fixed), noises)
        return actions, records, self._news(group)

    def settings(self, group: Hashable) -> dict[Path, str]:
        return settings_of(self._groups[group].envs[0])

    def observation(self, group: Hashable, observer: int) -> Any:
        return self._groups[group].observation(observer)

    def anchors_now(self, group: Hashable) -> list[bytes]:
        return self._groups[group].anchors_now()

    def close(self) -> None:
        for group in self._groups.values():
            group.close()

    def _add(self, name: Hashable, group: Recorder) -> None:
        self._groups[name], group.stage = group, self._stages.get(name)
        refuse_one_instance([env for each in self._groups.values() for env in each.envs])

    def _news(self, name: Hashable) -> list[Anchored]:
        if not isinstance(group := self._groups[name], TracedCopies):
            return []
        news, group.anchored = group.anchored, []
        return news


def explain(error: Exception, in_worker: bool) -> str:
    if isinstance(error, InputError):
        return str(error)
    where = " in a worker process. To debug it in this one, set env.workers to 0" * in_worker
    return f"The environment raised {describe_error(error)}{where}."


def serve(trainer: int) -> None:
    """Answer requests until the trainer hangs up: with text only if something raised."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The trainer ends its update, then saves.
    die_with(trainer)
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What an environment prints must not land among the answers.
    worker = None
    with contextlib.suppress(EOFError, BrokenPipeError), answers:
        registry, recipe = pickle.load(requests)
        import_registry(registry)
        while True:
            method, *arguments = pickle.load(requests)
            try:
                worker = worker or Worker(pickle.loads(recipe))
                answer = getattr(worker, method)(*arguments)
            except Exception as error:
                answer = explain(error, in_worker=True)
            pickle.dump(answer, answers)
            answers.flush()
    if worker:
        worker.close()
