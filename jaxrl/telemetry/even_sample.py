"""Evenly spaced items of a series of unknown length, in bounded memory."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class EvenSample:
    """Keeps every `stride`th item, and doubles the stride rather than hold more than `most`."""

    most: int
    values: list[Any] = field(default_factory=list)
    stride: int = 1
    seen: int = 0

    def add(self, items: np.ndarray) -> None:
        """The outcome does not depend on how the series is cut into calls."""
        while self.seen + len(items) > self.most * self.stride:
            self.values, self.stride = self.values[::2], self.stride * 2
        self.values += items[-self.seen % self.stride :: self.stride].tolist()
        self.seen += len(items)
