"""Noting which of its keys an algorithm reads, and when."""

from typing import Any, Literal

from jaxrl.config.algorithms import AlgorithmConfig

Stage = Literal["init", "start", "update"]
"""While the parameters are drawn, while a learner is made, or at any point of training."""


class Reads:
    def __init__(self, section: type[AlgorithmConfig]) -> None:
        self.noted: set[tuple[Stage, str]] = set()
        """It is complete once an update has been traced."""
        self._section = section
        self._watching: dict[Stage, type] = {}

    def watched(self, config: AlgorithmConfig, stage: Stage) -> AlgorithmConfig:
        """`config` itself, which from now on notes each read."""
        if stage not in self._watching:
            self._watching[stage] = self._subclass(stage)
        object.__setattr__(config, "__class__", self._watching[stage])
        return config

    def stages_of(self, key: str) -> set[Stage]:
        return {stage for stage, name in self.noted if name == key}

    def _subclass(self, stage: Stage) -> type:
        keys, noted = frozenset(self._section.model_fields), self.noted

        def note(config: Any, name: str) -> Any:
            if name in keys:
                noted.add((stage, name))
            elif name == "__dict__":  # As by `dict(config)`, a copy or a dump.
                noted.update((stage, key) for key in keys)
            return object.__getattribute__(config, name)

        members = {"__getattribute__": note, "__module__": self._section.__module__}
        return type(self._section.__name__, (self._section,), members)
