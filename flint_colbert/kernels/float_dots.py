"""Dot products of floats: four rows at a time against a panel of `LANES` columns."""

from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import LANES, fma, splat
from flint_colbert.kernels.tiles import four_rows


def float_tile(step: int = 1) -> Any:
    """`four_rows` for floats, whose sums start at zero."""
    tile = four_rows(fma, step)

    @njit(inline="always")
    def products(rows: np.ndarray, first: int, stride: int, panels: np.ndarray, start: int, depth: int) -> Any:
        return tile(rows, first, stride, panels, start, depth, splat(np.float32(0), LANES))

    return products


four_float_rows = float_tile()


@njit(cache=True, nogil=True)
def aligned_rows(count: int, width: int) -> np.ndarray:
    """An unfilled float32 [count, width] that starts on a cache line."""
    floats = np.empty(count * width + 16, np.float32)
    skip = np.int64(-floats.ctypes.data % 64) // 4
    return floats[skip : skip + count * width].reshape(count, width)


@njit(cache=True, nogil=True)
def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    floats: np.ndarray = aligned_rows(1, size)[0]
    floats[:] = 0
    return floats
