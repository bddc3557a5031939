"""The inner loop of every matrix product: four rows at a time against a panel of `LANES` columns."""

from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import LANES, item, load, splat


def four_rows(accumulate: Any, step: int = 1) -> Any:
    """The loop for one kind of number, and rows whose values are `step` apart.

    `accumulate` takes a row's value, the columns' and the sums so far.
    """

    @njit(inline="always")
    def products(
        rows: np.ndarray, first: int, stride: int, panels: np.ndarray, start: int, depth: int, initial: Any
    ) -> tuple[Any, Any, Any, Any]:
        """The rows begin at `first`, `stride` apart. The panel, [depth, LANES], begins at `start`."""
        a = b = c = d = initial
        for at in range(depth):
            lanes, place = load(panels, start + at * LANES, LANES), first + at * step
            a = accumulate(splat(item(rows, place), LANES), lanes, a)
            b = accumulate(splat(item(rows, place + stride), LANES), lanes, b)
            c = accumulate(splat(item(rows, place + 2 * stride), LANES), lanes, c)
            d = accumulate(splat(item(rows, place + 3 * stride), LANES), lanes, d)
        return a, b, c, d

    return products
