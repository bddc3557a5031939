"""Search a PLAID index: estimate candidates from their centroids, then score a shortlist exactly."""

import importlib.util
import math
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flint_colbert.errors import FlintError, require_count
from flint_colbert.plaid.packed import PackedVectors
from flint_colbert.progress import note
from flint_colbert.search.cpu import CpuIndex, CpuSteps

if TYPE_CHECKING:
    from flint_colbert.search.gpu import GpuIndex, GpuSteps

Found = tuple[np.ndarray, np.ndarray]  # rows, best first, and their scores

_CANDIDATES_PER_RESCORED = 4
_SMALL_INDEX = 30_000


class Effort(NamedTuple):
    cells: int  # inverted lists probed for each query vector
    shortlist: int  # rows scored exactly

    @classmethod
    def default(cls, k: int, rows: int) -> "Effort":
        """A larger index has finer lists and more near misses, so both grow slowly with it."""
        growth = max(1.0, rows / _SMALL_INDEX)
        cells = (5 if k <= 100 else 7) * growth**0.42
        return cls(round(cells), k + round(36 * math.sqrt(min(k, 100)) * growth**0.2))

    @property
    def candidates(self) -> int:
        """Rows that are estimated."""
        return max(round(300 * math.sqrt(self.shortlist)), _CANDIDATES_PER_RESCORED * self.shortlist)


class Scorer:
    """Threads can share one."""

    def __init__(
        self, vectors: PackedVectors, rows: np.ndarray | None = None, device: torch.device | None = None
    ) -> None:
        """`rows` are those that a search may return, in order; by default all that have a vector.

        The inverted lists must hold no others.
        """
        self.vectors, self.backend = vectors, _backend(vectors, device or torch.device("cpu"))
        self.rows = np.flatnonzero(vectors.lengths).astype(np.int32) if rows is None else rows
        self._mean_length = max(1.0, vectors.lengths.sum() / max(1, len(self.rows)))
        self._returnable = np.zeros(len(vectors), bool)
        self._returnable[self.rows] = True

    def search(self, query: Tensor, k: int, among: np.ndarray | None = None, effort: Effort | None = None) -> Found:
        """query: [vectors, dim]. Finds min(k, rows) rows, from `among` if given."""
        return self.search_many([query], k, among, effort)[0]

    def search_many(
        self, queries: Sequence[Tensor], k: int, among: np.ndarray | None = None, effort: Effort | None = None
    ) -> list[Found]:
        """What `search` finds for each. Many queries get a core each, which wastes less than sharing out each one."""
        require_count("k", k)
        rows = self.rows if among is None else self.checked(among)
        cells, shortlist = effort or Effort.default(k, len(self.rows))
        effort, workers = Effort(cells, max(shortlist, k)), self.backend.workers()
        if workers == 1 or len(queries) < 4 * workers:
            return [self._search(query, k, rows, effort, True) for query in queries]
        with ThreadPoolExecutor(workers) as pool:
            return list(pool.map(lambda query: self._search(query, k, rows, effort, False), queries))

    def score(self, query: Tensor, rows: np.ndarray) -> np.ndarray:
        """The exact score of each of `rows`, which must be among `self.rows`."""
        with self.backend.steps(self._lanes(query)) as steps:
            return steps.scores(rows.astype(np.int32))

    def _search(self, query: Tensor, k: int, rows: np.ndarray, effort: Effort, spread: bool) -> Found:
        with self.backend.steps(self._lanes(query), spread) as steps:
            if len(rows) > effort.shortlist:
                rows = steps.shortlist(self._candidates(steps, rows, effort), effort.shortlist)
            scores = steps.scores(rows) if len(rows) else np.empty(0, np.float32)
        order = np.argsort(-scores, kind="stable")[:k]
        return rows[order], scores[order]

    def _candidates(self, steps: "CpuSteps | GpuSteps", rows: np.ndarray, effort: Effort) -> np.ndarray:
        """Probe ever more lists until they hold enough of `rows`; a few rows are all candidates."""
        cells, wanted = effort.cells, effort.shortlist * _CANDIDATES_PER_RESCORED
        worthwhile = len(rows) > max(self.backend.scan_vectors / self._mean_length, 2 * wanted)
        while worthwhile and cells < len(self.vectors.codec.centroids):
            found = steps.probe(cells, effort.candidates * cells // effort.cells * len(self.rows) // len(rows))
            found = found if rows is self.rows else _common(found, rows)
            if len(found) >= wanted:
                return found
            cells *= 2
        return rows

    def _lanes(self, query: Tensor) -> np.ndarray:
        if query.dim() != 2 or query.shape[1] != self.vectors.codec.dim:
            raise FlintError(f"a query must be [vectors, {self.vectors.codec.dim}], not {list(query.shape)}")
        lanes = query.detach().cpu().float().numpy()
        lanes = lanes[lanes.any(axis=1)]  # unpooled queries are filled with zeros
        if not len(lanes) or not np.isfinite(lanes).all():
            raise FlintError("the query's vectors are all zero, or not finite")
        return np.ascontiguousarray(lanes)

    def checked(self, among: np.ndarray) -> np.ndarray:
        """Those of `among` that can be returned, once each and in order."""
        rows = among if (among[1:] > among[:-1]).all() else np.unique(among)
        if len(rows) and (rows.dtype.kind not in "iu" or rows[0] < 0 or rows[-1] >= len(self.vectors)):
            stray = rows[0] if rows.dtype.kind not in "iu" or rows[0] < 0 else rows[-1]
            raise FlintError(f"there is no passage {stray}: the index has 0 to {len(self.vectors) - 1}")
        rows = rows.astype(np.int32)
        return rows[self._returnable[rows]]


def _common(some: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return ordered
    return some[ordered[np.searchsorted(ordered, some).clip(max=len(ordered) - 1)] == some]


def _backend(vectors: PackedVectors, device: torch.device) -> "CpuIndex | GpuIndex":
    if device.type != "cuda":
        return CpuIndex(vectors)
    if not importlib.util.find_spec("triton"):
        obstacle = "Triton is not installed; the gpu extra brings it"
    elif not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        obstacle = "Triton needs a C compiler"
    elif vectors.size > torch.cuda.mem_get_info(device)[0] / 2:
        obstacle = "the index would take over half of the GPU's free memory"
    else:
        from flint_colbert.search.gpu import GpuIndex

        return GpuIndex(vectors, device)
    note(f"Searching on the CPU: {obstacle}")
    return CpuIndex(vectors)
