"""Dot products of floats: four rows at a time against a panel of `LANES` columns."""

from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import LANES, fma, load, pointer, splat


@njit(cache=True, nogil=True)
def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    floats = np.zeros(size + 16, np.float32)
    skip = np.int64(-floats.ctypes.data % 64) // 4
    return floats[skip : skip + size]


@njit(inline="always")
def four_float_rows(first_row: int, stride: int, panel: int, depth: int) -> tuple[Any, Any, Any, Any]:
    """`first_row` is an address, and `panel` that of [depth, LANES]. `stride` is in floats."""
    rows, columns = pointer(first_row, np.float32), pointer(panel, np.float32)
    a = b = c = d = splat(np.float32(0), LANES)
    for at in range(depth):
        lanes = load(columns, at * LANES, LANES)
        a = fma(lanes, splat(rows[at], LANES), a)
        b = fma(lanes, splat(rows[at + stride], LANES), b)
        c = fma(lanes, splat(rows[at + 2 * stride], LANES), c)
        d = fma(lanes, splat(rows[at + 3 * stride], LANES), d)
    return a, b, c, d
