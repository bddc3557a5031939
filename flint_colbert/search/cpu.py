"""The steps of a search on the CPU's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from flint_colbert.kernels.cores import core_count, cores
from flint_colbert.plaid.packed import PackedVectors, starts
from flint_colbert.search.candidates import BLOCK, estimate, quantise_centroids, score_centroids
from flint_colbert.search.probe import best_positions, most_voted, weigh_lists
from flint_colbert.search.rescore import Stored, rescore


class CpuIndex:
    # Up to this many vectors, estimating every row costs little more than choosing among them.
    scan_vectors = 400_000

    def __init__(self, vectors: PackedVectors) -> None:
        self.vectors = vectors  # keeps alive the memory that the addresses below point into
        codec, chunks = vectors.codec, list(zip(vectors.chunks, vectors.offsets, strict=True))
        per_byte = 8 // codec.nbits
        self.stored = Stored(
            np.concatenate([chunk.codes.data_ptr() + 4 * at[:-1] for chunk, at in chunks]),
            np.concatenate([chunk.residuals.data_ptr() + codec.dim // per_byte * at[:-1] for chunk, at in chunks]),
            vectors.lengths,
            codec.centroids.contiguous().numpy().view(np.uint16),
            np.pad(codec.byte_values.numpy(), ((0, 0), (0, 8 - per_byte))),
            per_byte,
        )
        self.centroids = quantise_centroids(codec.centroids.numpy())
        self.lists = vectors.ivf.numpy(), starts(vectors.ivf_lengths.numpy())

    def workers(self) -> int:
        """How many searches are best run at once."""
        return core_count()

    @contextmanager
    def steps(self, query: np.ndarray, spread: bool = True) -> Iterator["CpuSteps"]:
        with cores(spread) as threads:
            yield CpuSteps(self, query, threads)


class CpuSteps:
    def __init__(self, index: CpuIndex, query: np.ndarray, threads: int) -> None:
        self._index, self._query, self._threads = index, query, threads

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        return score_centroids(self._query, *self._index.centroids, self._threads)

    @property
    def levels(self) -> np.ndarray:
        return self._tables[0]

    def probe(self, cells: int, most: int) -> np.ndarray:
        vectors = self._index.vectors
        lists = weigh_lists(*self._tables, len(self._query), cells, len(vectors.codec.centroids), self._threads)
        return most_voted(*lists, *self._index.lists, len(vectors), most, self._threads)

    def shortlist(self, rows: np.ndarray, count: int) -> np.ndarray:
        table, stored = self.levels, self._index.stored
        estimates = estimate(table, rows, stored.codes_at, stored.lengths, self._threads)
        return rows[best_positions(estimates, count, 255 * BLOCK * len(table))]

    def scores(self, rows: np.ndarray) -> np.ndarray:
        return rescore(self._query, rows, self._index.stored, self._threads)
