"""Search a PLAID index: estimate candidates from their centroids, then score a shortlist exactly."""

import math
import threading
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from flint_colbert.errors import FlintError, require_count
from flint_colbert.plaid.packed import PackedVectors, starts
from flint_colbert.search.candidates import BLOCK, best_positions, estimate, probe, quantise_centroids, score_centroids
from flint_colbert.search.rescore import Stored, rescore

# Up to this many vectors, estimating every row costs little more than choosing among them.
_SCAN_VECTORS = 400_000
_CANDIDATES_PER_RESCORED = 4

# A search takes every core anyway, and Numba's fallback thread pool aborts when two threads enter it.
_one_at_a_time = threading.Lock()


class Effort(NamedTuple):
    cells: int  # inverted lists probed for each query vector
    shortlist: int  # rows scored exactly

    @classmethod
    def for_k(cls, k: int) -> "Effort":
        return cls(cells=4 if k <= 100 else 6, shortlist=k + round(80 * math.sqrt(min(k, 100))))


class Scorer:
    def __init__(self, vectors: PackedVectors, rows: np.ndarray | None = None) -> None:
        """`rows` are those that a search may return, in order; by default all that have a vector."""
        self.vectors = vectors  # keeps alive the memory that the addresses below point into
        codec, chunks = vectors.codec, list(zip(vectors.chunks, vectors.offsets, strict=True))
        per_byte = 8 // codec.nbits
        self.stored = Stored(
            np.concatenate([chunk.codes.data_ptr() + 4 * at[:-1] for chunk, at in chunks]),
            np.concatenate([chunk.residuals.data_ptr() + codec.dim // per_byte * at[:-1] for chunk, at in chunks]),
            np.concatenate([chunk.lengths for chunk in vectors.chunks]).astype(np.int32),
            codec.centroids.contiguous().numpy().view(np.uint16),
            np.pad(codec.byte_values.numpy(), ((0, 0), (0, 8 - per_byte))),
            per_byte,
        )
        self._centroids, self._step = quantise_centroids(codec.centroids.float().numpy())
        self._ivf, self._ivf_starts = vectors.ivf.numpy(), starts(vectors.ivf_lengths.numpy())
        self.rows = np.flatnonzero(self.stored.lengths).astype(np.int32) if rows is None else rows
        self._mean_length = max(1.0, float(self.stored.lengths.mean()))
        # Starting Numba's pool resets the OpenMP thread count, which torch shares.
        threads = torch.get_num_threads()
        numba.get_num_threads()
        torch.set_num_threads(threads)

    def search(
        self, query: Tensor, k: int, among: np.ndarray | None = None, effort: Effort | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """query: [vectors, dim]. Returns min(k, rows) rows, best first, and their scores.

        `among` limits the search to those rows.
        """
        require_count("k", k)
        lanes = self._lanes(query)
        rows = self.rows if among is None else self.checked(among)
        cells, shortlist = effort or Effort.for_k(k)
        shortlist = max(shortlist, k)
        with _one_at_a_time:
            threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
            if numba.get_num_threads() != threads:
                numba.set_num_threads(threads)
            if len(rows) > shortlist:
                table, peaks = score_centroids(lanes, self._centroids, self._step)
                rows = self._candidates(table, peaks, len(lanes), rows, Effort(cells, shortlist))
                estimates = estimate(table, rows, self.stored.codes_at, self.stored.lengths, threads)
                rows = rows[best_positions(estimates, shortlist, 255 * BLOCK * len(table))]
            scores = rescore(lanes, rows, self.stored, threads)
        order = np.argsort(-scores, kind="stable")[:k]
        return rows[order], scores[order]

    def _candidates(self, table: np.ndarray, peaks: np.ndarray, lanes: int, rows: np.ndarray, effort: Effort) -> np.ndarray:
        """Probe ever more lists until they hold enough of `rows`; a few rows are all candidates."""
        cells, wanted = effort.cells, effort.shortlist * _CANDIDATES_PER_RESCORED
        worthwhile = len(rows) > max(_SCAN_VECTORS / self._mean_length, 2 * wanted)
        while worthwhile and cells < table.shape[1]:
            found: np.ndarray = probe(table, peaks, lanes, cells, self._ivf, self._ivf_starts, len(self.vectors))
            found = found if len(rows) == len(self.vectors) else _common(found, rows)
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
        rows = np.unique(among)
        if len(rows) and (rows.dtype.kind not in "iu" or rows[0] < 0 or rows[-1] >= len(self.vectors)):
            stray = rows[0] if rows.dtype.kind not in "iu" or rows[0] < 0 else rows[-1]
            raise FlintError(f"there is no passage {stray}: the index has 0 to {len(self.vectors) - 1}")
        return _common(rows.astype(np.int32), self.rows)


def _common(some: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    if not len(ordered):
        return ordered
    return some[ordered[np.searchsorted(ordered, some).clip(max=len(ordered) - 1)] == some]
