"""Counting a run's blow-ups, and failing it once they are common."""

from dataclasses import dataclass

import numpy as np

from jaxrl.support.errors import TrainingError
from jaxrl.support.messages import warn
from jaxrl.training.journal import ChunkLog

_FEWEST = 20
_COMMON = 0.25
_RECENT_EPISODES = 200


@dataclass
class BlowUps:
    total: int = 0
    recent: int = 0
    episodes: int = 0
    """Those that have ended since the first of the `recent` ones."""

    def add(self, log: ChunkLog) -> TrainingError | None:
        """The error that ends the run, if any."""
        if not (self.recent or log.blow_ups.any()):
            return None
        if not self.total:
            warn(
                f"The simulator ended an episode with a NaN by step {log.after.steps:,}. Such a "
                "step is not learned from, and episode/blow_ups counts them."
            )
        self.total += int(log.blow_ups.sum())
        observers = len(log.after.episodes)
        for count, ended in zip(log.blow_ups, np.diff(log.episode_edges), strict=True):
            self.recent += int(count)
            self.episodes += int(ended) if self.recent else 0
            # Those that blow up end first, so the episodes that are still going count too.
            among = max(self.episodes, observers)
            if self.recent >= _FEWEST and self.recent > _COMMON * among:
                count, self.recent, self.episodes = self.recent, 0, 0
                return TrainingError(
                    f"The simulator blew up in {count:,} of the last {among:,} episodes, ending "
                    "them with a NaN or an infinity in the reward or the observation. Give it a "
                    "shorter time step, weaker actions or narrower ranges."
                )
            if self.episodes >= max(_RECENT_EPISODES, 2 * observers):
                self.recent = self.episodes = 0
        return None
