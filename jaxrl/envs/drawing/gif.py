"""Saving frames as a looping GIF."""

import io
from collections.abc import Iterable
from os import PathLike
from pathlib import Path

from PIL import Image

from jaxrl.envs.drawing.canvas import Frame
from jaxrl.errors import InputError

_SHORTEST_MS = 20  # Browsers play anything shorter slowly.
_LAST_FRAME_MS = 800  # A pause shows where the episode ends.


def write_gif(path: str | PathLike[str], frames: Iterable[Frame], frames_per_second: float) -> None:
    """Give a generator for a long episode: each frame is then held only as a byte a pixel."""
    images = [Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames]
    if not images:
        raise ValueError("A GIF needs at least one frame.")
    duration = max(_SHORTEST_MS, 10 * round(100 / frames_per_second))  # GIFs count in 10 ms.
    durations = [duration] * (len(images) - 1) + [max(duration, _LAST_FRAME_MS)]
    encoded = io.BytesIO()
    images[0].save(
        encoded, "GIF", save_all=True, append_images=images[1:], duration=durations, loop=0
    )
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(encoded.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
