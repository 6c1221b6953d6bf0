"""Recording how observers got where they are, and replaying it. Nothing here imports JAX."""

import contextlib
import json
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from jaxrl.envs.host.anchors import LEAST_SPACING, Anchors, as_bytes
from jaxrl.envs.host.group import Group, Recipe

_LONGEST_REPLAY = 100_000
_MOST_ACTION_BYTES = 2**22
"""Beyond either, an observer's episode is anchored where it stands, so that no trail grows on."""


class Replay(NamedTuple):
    """How to bring a new copy to where an observer was."""

    seed: int
    """Of its first reset."""
    anchor: bytes = b""
    """Empty if the actions follow that reset."""
    actions: bytes = b""
    check: int = 0


Anchored = tuple[int, int, bytes]
"""An observer, the tick after which it was anchored, and the anchor."""


class TracedGroup(Group):
    """A group that trains. It records what it takes to bring new copies to where these are."""

    def __init__(self, recipe: Recipe, size: int, envs: Sequence[gymnasium.Env] = ()) -> None:
        super().__init__(recipe, size, envs)
        self.anchored: list[Anchored] = []
        """Those that the trainer has yet to be sent."""
        self._anchors: list[Anchors] = []
        self._taken: dict[int, dict[str, Any]] = {}
        self._checks, self._latest, self._spacings = [0] * size, [0] * size, [LEAST_SPACING] * size
        self._tick = self._next_look = 0
        fitting = max(_MOST_ACTION_BYTES // recipe.action.itemsize, LEAST_SPACING)
        self._longest = min(_LONGEST_REPLAY, fitting)
        checked = recipe.record.fields["check"][1]  # type: ignore[index]
        self._checked = [row[:checked].data for row in self.records.view("u1").reshape(size, -1)]
        self._actions = [self._columns["action"][name] for name in recipe.action.names or ()]

    @classmethod
    def restored(
        cls, recipe: Recipe, replays: Sequence[Replay], seeds: Sequence[int], restarts: bool
    ) -> tuple["TracedGroup", list[bool]]:
        """The group, and whose replay failed. Those start again from `seeds`."""
        singles = [cls._replayed(recipe, replay, restarts) for replay in replays]
        failed = [single is None for single in singles]
        ones = [one or cls._single(recipe, seed) for one, seed in zip(singles, seeds, strict=True)]
        group = cls(recipe, len(ones), [one.envs[0] for one in ones])
        group._restarts, group._playing = restarts, list(range(len(ones)))
        for index, one in enumerate(ones):
            group.records[index], group._lengths[index] = one.records[0], one._lengths[0]
            group._checks[index], group._spacings[index] = one._checks[0], one._spacings[0]
            group._latest[index] = one._latest[0] - one._tick
            group._anchors += one._anchors
            group.anchored += [(index, tick - one._tick, each) for _, tick, each in one.anchored]
        return group, failed

    def start(self, seeds: Sequence[int], restarts: bool, playing: Sequence[bool] = ()) -> bytes:
        records = super().start(seeds, restarts, playing)
        self._anchors = self._anchors or [Anchors(env) for env in self.envs]
        return records

    def anchors_now(self) -> list[bytes]:
        """Between whole episodes, where nothing needs replaying."""
        return [as_bytes(each.take() | {"length": 0, "check": 0}) for each in self._anchors]

    @classmethod
    def _single(cls, recipe: Recipe, seed: int) -> "TracedGroup":
        one = cls(recipe, 1)
        one.start([seed], restarts=True)
        return one

    @classmethod
    def _replayed(cls, recipe: Recipe, replay: Replay, restarts: bool) -> "TracedGroup | None":
        one = cls._single(recipe, replay.seed)
        with contextlib.suppress(Exception):  # A copy that has gone astray may raise anything.
            one._go_to(replay.anchor)
            for action in np.frombuffer(replay.actions, recipe.action)[:, None]:
                one.step([action[name] for name in recipe.action.names or ()])
            if not restarts:  # No steps test this anchor, so a copy is spent on a reset.
                one._reset(0, replay.seed)
                one.close()
                (one := cls._single(recipe, replay.seed))._go_to(replay.anchor)
            if one._checks == [replay.check]:
                return one
        one.close()
        return None

    def _go_to(self, stored: bytes) -> None:
        if stored:
            self._anchors[0].put(anchor := json.loads(stored))
            self._checks[0], self._spacings[0] = anchor["check"], anchor["spacing"]
            if anchor["length"] is None:
                self._reset(0, None)
            else:
                self._lengths[0] = anchor["length"]

    def _restart(self, index: int) -> None:
        if self._tick + 1 - self._latest[index] >= min(self._spacings[index], self._longest):
            self._taken[index] = self._anchors[index].take() | {"length": None}
        self._reset(index, None)

    def _end_tick(self, actions: Sequence[np.ndarray]) -> None:
        if not self._restarts:
            return
        self._tick += 1
        self._columns["check"][:] = self._checks = list(
            map(zlib.crc32, self._checked, self._checks)
        )
        for column, part in zip(self._actions, actions, strict=True):
            column[:] = part
        if self._tick >= self._next_look:
            for index, latest in enumerate(self._latest):
                if self._tick - latest >= self._longest and index not in self._taken:
                    self._taken[index] = self._anchors[index].take()
                    self._taken[index]["length"] = self._lengths[index]
            self._next_look = min(self._latest) + self._longest
        while self._taken:
            index, anchor = self._taken.popitem()
            self._latest[index], self._spacings[index] = self._tick, anchor["spacing"]
            anchor["check"] = self._checks[index]
            self.anchored.append((index, self._tick, as_bytes(anchor)))
