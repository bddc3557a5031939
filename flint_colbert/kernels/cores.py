"""How many threads a kernel may use."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import torch

from flint_colbert.kernels.jobs import new_claims

# One caller at a time spreads over the cores: Numba's fallback pool aborts when two threads enter it.
_pool = threading.Lock()


def core_count() -> int:
    """As many as torch is set to use."""
    return min(torch.get_num_threads(), int(numba.config.NUMBA_NUM_THREADS))


@contextmanager
def cores(spread: bool = True) -> Iterator[int]:
    """With `spread`, takes every core unless another caller has them. Yields how many it has."""
    threads = core_count() if spread else 1
    if threads == 1 or not _pool.acquire(blocking=False):
        yield 1
        return
    try:
        _start_pool()
        if numba.get_num_threads() != threads:
            numba.set_num_threads(threads)
        yield threads
    finally:
        _pool.release()


@cache
def _start_pool() -> None:
    """Starting Numba's pool resets the OpenMP thread count, which torch shares."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)


def share_out(alone: Callable[..., None], in_parts: Callable[..., None], threads: int, *arguments: Any) -> None:
    """Run a kernel. One thread stays out of Numba's pool, so that any number of callers can run at once.

    Both also take the claims for `claim_jobs`, and `alone` takes its thread's number. A default for that would send
    each call down Numba's slow path.
    """
    if threads == 1:
        alone(*arguments, new_claims(1), 0)
    else:
        in_parts(*arguments, new_claims(threads))
