"""Turn arrays into the histograms and image files that `media/` holds."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Real, UInt8

_BINS = 30
_FRAME_MILLISECONDS = 40


def bin_values(values: Real[np.ndarray, "..."]) -> dict[str, list[float]] | None:
    """The `edges` and `counts` of the finite values, if there are any."""
    values = np.asarray(values, np.float64).ravel()
    values = values[np.isfinite(values)]
    if not values.size:
        return None
    low, high = values.min(), values.max()
    if high - low <= 1e-9 * abs(high):  # Too narrow to divide.
        margin = max(0.5, 1e-6 * abs(high))
        return {"edges": [low - margin, high + margin], "counts": [values.size]}
    counts, edges = np.histogram(values, _BINS, (low, high))
    return {"edges": edges.tolist(), "counts": counts.tolist()}


def encode_image(frames: UInt8[np.ndarray, "*time h w 3"]) -> tuple[bytes, str]:
    """The file's contents and its suffix."""
    from PIL import Image

    file = io.BytesIO()
    if frames.ndim == 3:
        Image.fromarray(frames).save(file, "PNG")
        return file.getvalue(), ".png"
    first, *rest = map(Image.fromarray, frames)
    first.save(file, "GIF", save_all=True, append_images=rest, duration=_FRAME_MILLISECONDS, loop=0)
    return file.getvalue(), ".gif"
