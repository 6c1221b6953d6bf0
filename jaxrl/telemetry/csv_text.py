"""Format columns of numbers as CSV with no Python loop over rows.

A row is built from four-byte words, each looked up in a table of digits. Unused bytes are NUL
and are deleted at the end, so a row's text does not depend on the rows beside it.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float, Float32, Int64, Shaped, UInt32

    Words = list[UInt32[np.ndarray, " rows"] | np.uint32]

_ROWS_AT_ONCE = 16_384  # Keeps the intermediate arrays in the processor's cache.
_POWERS = 10 ** np.arange(17, dtype=np.int64)
# Magnitudes in this range are written without an exponent.
_SMALLEST, _LARGEST = 1e-7, 1e16
_DECADES = np.array([float(f"1e{exponent}") for exponent in range(-7, 7)])


def format_rows(columns: Sequence[Shaped[np.ndarray, " rows"]]) -> bytes:
    """Floats read back as the same float32. Other columns hold flags or integers from 0 up."""
    starts = range(0, len(columns[0]), _ROWS_AT_ONCE)
    return b"".join(
        _format([c[start : start + _ROWS_AT_ONCE] for c in columns]) for start in starts
    )


def _format(columns: Sequence[Shaped[np.ndarray, " rows"]]) -> bytes:
    words: Words = []
    for column, end in zip(columns, "," * (len(columns) - 1) + "\n", strict=True):
        if column.dtype.kind == "f":
            words += _float_words(column.astype(np.float32, copy=False), end)
        else:
            words += _integer_words(column.astype(np.int64, copy=False), end)
    text = np.empty((len(words), len(columns[0])), np.uint32)
    for index, word in enumerate(words):
        text[index] = word
    return text.T.tobytes().translate(None, b"\0")


def _integer_words(values: Int64[np.ndarray, " rows"], end: str) -> Words:
    words: Words = []
    largest = int(values.max())
    while largest >= (base := 10 ** (4 - len(end))):
        higher = values // base
        words.append(_digits(end, "leading").take(values - (higher - (higher > 0)) * base))
        values, largest, end = higher, largest // base, ""
    words.append(_digits(end, "leading").take(values))
    return words[::-1]


def _float_words(values: Float32[np.ndarray, " rows"], end: str) -> Words:
    with np.errstate(invalid="ignore"):
        size = np.abs(values).astype(np.float64)
    plain = (size < _LARGEST) & ((size >= _SMALLEST) | (size == 0))
    if not plain.all():
        words = [word * plain for word in _float_words(np.where(plain, values, 0), "")]
        rare = np.zeros(len(values), "S20")
        rare[~plain] = values[~plain].astype("S20")
        return [*words, *rare.view(np.uint32).reshape(-1, 5).T, _word(end)]

    negative = np.signbit(values)
    sign = [negative * _word("-")] if negative.any() else []
    whole = size.astype(np.int64)
    if (whole == size).all():
        return [*sign, *_integer_words(whole, "."), _word("0" + end)]
    return [*sign, *_integer_words(whole, "."), *_fraction_words(size, whole), _word(end)]


def _fraction_words(size: Float[np.ndarray, " rows"], whole: Int64[np.ndarray, " rows"]) -> Words:
    # Nine significant digits always identify a float32; take seven or eight where they do too.
    fewest = 14 - np.searchsorted(_DECADES, size, side="right")
    places = fewest + 2
    for fewer in (fewest + 1, fewest):
        scale = _POWERS.take(fewer)
        places = np.where((np.rint(size * scale) / scale).astype(np.float32) == size, fewer, places)
    places *= size != whole
    width = -(-int(places.max()) // 4) * 4
    rest = np.rint((size - whole) * _POWERS.take(places)).astype(np.int64)
    rest *= _POWERS.take(width - places)

    words: Words = []
    for lower_places in range(width - 4, -1, -4):
        group = rest // 10**lower_places
        rest = rest - group * 10**lower_places
        words.append(_digits("", "trailing").take(group + 10_000 * (rest > 0)))
    words[0] = np.where(words[0] == 0, _word("0"), words[0])
    return words


@cache
def _word(text: str) -> np.uint32:
    return np.frombuffer(text.encode().ljust(4, b"\0"), np.uint32)[0]


@cache
def _digits(end: str, zeros: str) -> UInt32[np.ndarray, " numbers"]:
    """Each number that fits in a word before `end`: first without these `zeros`, then with."""
    numbers = np.arange(10 ** (4 - len(end)))[:, None]
    units = _POWERS[: 4 - len(end)][::-1]
    shown = numbers >= units if zeros == "leading" else numbers % (10 * units) > 0
    table = np.zeros((2, len(numbers), 4), np.uint8)
    if end:
        shown[:, -1] = True  # Zero itself is "0".
        table[..., -1] = ord(end)
    table[..., : len(units)] = numbers // units % 10 + ord("0")
    table[0, :, : len(units)] *= shown
    return table.view(np.uint32).ravel()
