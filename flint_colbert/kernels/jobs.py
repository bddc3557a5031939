"""Share numbered jobs among threads that run at unequal speeds, as those of a virtual machine do.

Each thread works through a range of its own, and then helps with the others'.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import increment, pointer

_APART = 16  # counters lie on cache lines of their own


@njit(cache=True, nogil=True)
def new_claims(threads: int) -> np.ndarray:
    """How many jobs have been taken from each thread's range."""
    return np.zeros((threads, _APART), np.int64)


@njit(inline="always")
def claim_jobs(claims: np.ndarray, thread: int, jobs: int) -> Any:
    """The jobs that this thread gets, one by one. Each goes to exactly one of the threads that share `claims`.

    `claims` must be an argument of the kernel, which keeps it alive.
    """
    return _claimed(np.int64(claims.ctypes.data), len(claims), thread, jobs)  # a generator never frees an array


@njit
def _claimed(claims_at: int, threads: int, thread: int, jobs: int) -> Iterator[int]:
    claims = pointer(claims_at, np.int64)
    for turn in range(thread, thread + threads):
        owner = turn % threads
        first, end = jobs * owner // threads, jobs * (owner + 1) // threads
        while first + claims[owner * _APART] < end:
            job = first + increment(claims, owner * _APART)
            if job < end:
                yield job
