"""Dot products of bytes: four rows at a time against a panel of `LANES` columns.

Rows are unsigned, around `MIDDLE`, and columns are signed. Both are held four to an int32. Their scales keep every
sum within what `simd.weighed` can tell, whatever the values, so all CPUs get the same whole numbers.
"""

from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.float_dots import aligned
from flint_colbert.kernels.simd import (
    LANES,
    WIDE,
    add,
    dot4,
    highest,
    load,
    maximum,
    multiply,
    opposite,
    splat,
    store,
    total,
)
from flint_colbert.kernels.tiles import four_rows

MIDDLE = 128
WEIGHT = 0x10001  # one, as `simd.weighed` takes it

# The most that a level can be, and the most that the norm of half of them can be. The norms' product fits 16 bits.
ROW_LIMITS, _COLUMN_LIMITS = (127, 208), (63, 157)
_SECOND_PAIRS = np.array([0, 0, 1, 1] * (WIDE // 4), np.float32)
_four_tallies = four_rows(dot4)


@njit(inline="always")
def largest_scale(values: np.ndarray, start: int, count: int, limits: tuple[int, int], lanes: int) -> np.float32:
    """The most that a run of float32 values can be multiplied by. `lanes`, a constant, divides `count`."""
    largest = sums = splat(np.float32(0), lanes)
    for at in range(start, start + count, lanes):
        some = load(values, at, lanes)
        squares = multiply(some, some)
        largest, sums = maximum(largest, squares), add(sums, squares)
    second = total(multiply(sums, load(_SECOND_PAIRS, 0, lanes)))
    square = max(second, total(sums) - second)
    most, longest = limits[0], limits[1] - 0.5 * np.sqrt(count / 2)  # rounding can lengthen them
    return np.float32(1 / np.sqrt(max(highest(largest) / most**2, square / longest**2, 1e-30)))


@njit(cache=True, nogil=True)
def shared_scale(runs: np.ndarray, limits: tuple[int, int], most: float) -> np.float32:
    """The `largest_scale` that suits every row of `runs`, up to `most`."""
    scale, count = np.float32(most), runs.shape[1]
    for start in range(0, runs.size, count):
        scale = min(scale, largest_scale(runs, start, count, limits, 8))
    return scale


@njit(cache=True, nogil=True)
def pack_columns(columns: np.ndarray, run: int) -> tuple[np.ndarray, np.ndarray]:
    """Round float32 [columns, values], whose values are multiplied `run` at a time.

    Returns int32 [panels, runs, run / 4 + 1, LANES], and the size of one level in each column. The last word of a
    run cancels its tally against a row of zeros. Columns of zeros fill the last panel.
    """
    runs, words = columns.shape[1] // run, run // 4
    count = -(-len(columns) // LANES)
    panels = aligned(count * runs * (words + 1) * LANES).view(np.int32).reshape(count, runs, words + 1, LANES)
    steps, levels = np.zeros(count * LANES, np.float32), np.empty(columns.shape[1], np.int8)
    packed = levels.view(np.int32)
    for number, column in enumerate(columns):
        scale = shared_scale(columns.reshape(-1, runs, run)[number], _COLUMN_LIMITS, 1e20)
        for n in range(len(column)):
            levels[n] = np.int32(np.rint(column[n] * scale))
        for part in range(runs):
            for word in range(words):
                panels[number // LANES, part, word, number % LANES] = packed[part * words + word]
        steps[number] = 1 / scale
    zeros = splat(np.full(4, MIDDLE, np.uint8).view(np.int32)[0], LANES)
    for start in range(0, panels.size, (words + 1) * LANES):
        tally = splat(np.int32(0), LANES)
        for word in range(words):
            tally = dot4(zeros, load(panels, start + word * LANES, LANES), tally)
        store(panels, start + words * LANES, opposite(tally))
    return panels, steps


@njit(inline="always")
def four_byte_rows(
    rows: np.ndarray, first: int, stride: int, panels: np.ndarray, start: int, words: int
) -> tuple[Any, Any, Any, Any]:
    """Their tallies with the run of a panel that begins at `start`. Every place counts int32 words."""
    initial = load(panels, start + words * LANES, LANES)
    tallies: tuple[Any, Any, Any, Any] = _four_tallies(rows, first, stride, panels, start, words, initial)
    return tallies
