"""Saving frames as a looping GIF."""

import io
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import Image

from jaxrl.envs.drawing.canvas import Frame
from jaxrl.support.errors import InputError

_SHORTEST_MS = 20  # Browsers play anything shorter slowly.
_LAST_FRAME_MS = 800  # A pause shows where the episode ends.
_LONGEST_SIDE = 400


def as_frame(rendered: Any, first: Frame | None = None) -> Frame:
    """What a Gymnasium environment's `render` gave, at a size that a thousand of can be kept."""
    pixels = np.asarray(rendered)
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if (
        pixels.ndim < 2
        or pixels.shape[2:] not in ((), (3,), (4,))
        or pixels.dtype.kind not in "biuf"
    ):
        found = f"shape {pixels.shape}" if pixels.ndim else f"a {type(rendered).__name__}"
        raise InputError(
            "With render_mode 'rgb_array', its render must return an array of shape "
            f"(height, width, 3), and it returned {found}."
        )
    if pixels.dtype.kind in "bf" and pixels.max() <= 1:
        pixels = pixels * 255
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")
    if first is None:
        image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return np.asarray(image if first is None else image.resize(first.shape[1::-1]))


def encode_gif(frames: Iterable[Frame], frames_per_second: float) -> bytes:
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
    return encoded.getvalue()
