"""Share numbered jobs among threads that run at unequal speeds, as those of a virtual machine do.

Each thread works through a range of its own, and then helps with the others'.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import increase, pointer

_APART = 16  # counters lie on cache lines of their own


@njit(cache=True, nogil=True)
def new_claims(threads: int) -> np.ndarray:
    """How many jobs have been taken from each thread's range."""
    return np.zeros((threads, _APART), np.int64)


@njit(inline="always")
def claim_jobs(claims: np.ndarray, thread: int, jobs: int, at_once: int) -> Any:
    """The jobs that this thread gets, one by one. Each goes to exactly one of the threads that share `claims`.

    A claim stalls the core, so small jobs are taken several `at_once`. `claims` must be an argument of the kernel,
    which keeps it alive.
    """
    address = np.int64(claims.ctypes.data)  # a generator never frees an array that it is given
    return _claimed(address, len(claims), thread, jobs, at_once)


@njit
def _claimed(claims_at: int, threads: int, thread: int, jobs: int, at_once: int) -> Iterator[int]:
    claims = pointer(claims_at, np.int64)
    for turn in range(thread, thread + threads):
        owner = turn % threads
        first, end = jobs * owner // threads, jobs * (owner + 1) // threads
        while first + claims[owner * _APART] < end:
            start = first + increase(claims, owner * _APART, at_once)
            for job in range(start, min(start + at_once, end)):  # noqa: UP028 (Numba has no `yield from`)
                yield job
