"""Dot products of floats: four rows at a time against a panel of `LANES` columns."""

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import fma
from flint_colbert.kernels.tiles import four_rows

four_float_rows = four_rows(fma, np.float32(0))


@njit(cache=True, nogil=True)
def aligned(size: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    floats = np.zeros(size + 16, np.float32)
    skip = np.int64(-floats.ctypes.data % 64) // 4
    return floats[skip : skip + size]
