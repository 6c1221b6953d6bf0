"""The step that a user's counter stands for. Without x64, JAX's integers wrap at 32 bits."""

from typing import Any

import numpy as np

from jaxrl.support.errors import InputError

_TURN = 2**32


class StepCounter:
    """Follows a 32-bit counter up to 2^32. Beyond, a wrap looks like a loop that starts again."""

    def __init__(self) -> None:
        self._highest = 0
        self._refusal = ""

    def read(self, step: Any) -> int:
        array = np.asarray(step)
        given = int(array.item())
        if array.dtype not in (np.int32, np.uint32):
            return given
        meant = given % _TURN
        is_far = abs(meant - self._highest) >= _TURN // 2
        if is_far and (given < 0 or meant < self._highest):
            self._refusal = self._refusal or (
                f"step is {given:,} after {self._highest:,}, so its 32 bits may have wrapped. "
                "Count updates or thousands of steps, or give a Python or 64-bit integer."
            )
        if self._refusal:  # Later steps would look right again.
            raise InputError(self._refusal)
        self._highest = max(self._highest, meant)
        return meant
