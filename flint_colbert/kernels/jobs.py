"""Share numbered jobs among threads that run at unequal speeds, as those of a virtual machine do.

Each thread works through a range of its own, and then helps with the others'. A kernel can have several stages of
jobs. A stage waits for the jobs of the one before and never for a thread, so it ends even if some never start.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba import njit

from flint_colbert.kernels.simd import give_way, increase, pointer

_MOST_STAGES = 16
# Each thread has three rows, on cache lines of their own: the jobs taken from its range in each stage, the threads
# at work in each stage (the first thread's row counts them), and the stage that it comes to next.
_TAKEN, _AT_WORK, _NEXT, _APART = range(0, 4 * _MOST_STAGES, _MOST_STAGES)


def new_claims(threads: int) -> np.ndarray:
    return np.zeros((threads, _APART), np.int64)


@njit(inline="always")
def claim_jobs(claims: np.ndarray, thread: int, jobs: int, at_once: int) -> Any:
    """This thread's jobs in the next stage. Each goes to exactly one of the threads that share `claims`.

    A claim stalls the core, so small jobs are taken several `at_once`. `claims` must be an argument of the kernel,
    which keeps it alive. Only a job may touch what another stage's jobs do, and with a stage after it none may raise.
    """
    address = np.int64(claims.ctypes.data)  # a generator never frees an array that it is given
    return _claimed(address, len(claims), thread, jobs, at_once)


@njit
def _claimed(claims_at: int, threads: int, thread: int, jobs: int, at_once: int) -> Iterator[int]:
    claims = pointer(claims_at, np.int64)
    stage = increase(claims, thread * _APART + _NEXT, 1)
    assert stage < _MOST_STAGES
    while stage and increase(claims, _AT_WORK + stage - 1, 0):
        give_way()
    increase(claims, _AT_WORK + stage, 1)
    for turn in range(thread, thread + threads):
        owner = turn % threads
        first, end, taken = jobs * owner // threads, jobs * (owner + 1) // threads, owner * _APART + _TAKEN + stage
        while first + claims[taken] < end:
            start = first + increase(claims, taken, at_once)
            for job in range(start, min(start + at_once, end)):  # noqa: UP028 (Numba has no `yield from`)
                yield job
    increase(claims, _AT_WORK + stage, -1)
