"""Dot products of floats: four rows at a time against a panel of `LANES` columns."""

from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import LANES, fma, item, load, splat


@njit(cache=True, nogil=True)
def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    floats = np.zeros(size + 16, np.float32)
    skip = np.int64(-floats.ctypes.data % 64) // 4
    return floats[skip : skip + size]


@njit(inline="always")
def four_float_rows(
    rows: np.ndarray, first: int, stride: int, panels: np.ndarray, start: int, depth: int
) -> tuple[Any, Any, Any, Any]:
    """The rows begin at `first`, `stride` apart. The panel, [depth, LANES], begins at `start`."""
    a = b = c = d = splat(np.float32(0), LANES)
    for at in range(depth):
        lanes = load(panels, start + at * LANES, LANES)
        a = fma(lanes, splat(item(rows, first + at), LANES), a)
        b = fma(lanes, splat(item(rows, first + at + stride), LANES), b)
        c = fma(lanes, splat(item(rows, first + at + 2 * stride), LANES), c)
        d = fma(lanes, splat(item(rows, first + at + 3 * stride), LANES), d)
    return a, b, c, d
