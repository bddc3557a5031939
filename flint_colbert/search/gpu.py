"""The steps of a search on Triton's kernels, over a copy of the index in the GPU's memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from flint_colbert.plaid.packed import PackedVectors, starts
from flint_colbert.search import gpu_kernels as kernels
from flint_colbert.search.candidates import BLOCK, STEPS_PER_UNIT


class GpuIndex:
    scan_vectors = 64_000_000

    def __init__(self, vectors: PackedVectors, device: torch.device) -> None:
        codec, self.device = vectors.codec, device
        self.codes = self._joined([chunk.codes for chunk in vectors.chunks])
        self.residuals = self._joined([chunk.residuals for chunk in vectors.chunks])
        self.offsets = self.place(starts(vectors.lengths))
        self.centroids, self.byte_values = self.place(codec.centroids), self.place(codec.byte_values)
        self.ivf, self.ivf_starts = self.place(vectors.ivf), self.place(starts(vectors.ivf_lengths.numpy()))
        self.shape = {"dim": codec.dim, "padded": max(16, next_power_of_2(codec.dim))}
        self._all_rows = np.empty(0), self.codes[:0]

    def place(self, values: Tensor | np.ndarray) -> Tensor:
        return torch.as_tensor(values, device=self.device).contiguous()

    def place_rows(self, rows: np.ndarray) -> Tensor:
        """The longest array stays on the GPU, since a scorer offers that same one at every search."""
        known, placed = self._all_rows
        if rows is not known:
            placed = self.place(rows)
            if len(rows) >= len(known):
                self._all_rows = rows, placed
        return placed

    def workers(self) -> int:
        return 1

    @contextmanager
    def steps(self, query: np.ndarray, spread: bool = True) -> Iterator["GpuSteps"]:
        # Triton launches on the current device. Its interpreter runs on the CPU, where -1 selects nothing.
        with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            yield GpuSteps(self, query)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        """Chunk by chunk, so that neither side holds a second copy."""
        whole = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:], device=self.device)
        for target, part in zip(whole.split([len(part) for part in parts]), parts, strict=True):
            target.copy_(part)
        return whole


class GpuSteps:
    def __init__(self, index: GpuIndex, query: np.ndarray) -> None:
        self._index, self._query, self._blocks = index, index.place(query), cdiv(len(query), BLOCK)
        self._scale = STEPS_PER_UNIT / float(np.linalg.norm(query, axis=1).max())

    @cached_property
    def levels(self) -> Tensor:
        index, query, count = self._index, self._query, len(self._index.centroids)
        table = index.residuals.new_empty(self._blocks, count, BLOCK)
        grid = cdiv(count, kernels.CENTROIDS_AT_ONCE), self._blocks
        kernels.centroid_levels[grid](query, len(query), self._scale, index.centroids, count, table, **index.shape)
        return table

    def probe(self, cells: int, most: int) -> np.ndarray:
        """Every row in the lists: votes are counted on the CPU only."""
        index, levels = self._index, self.levels.mT.flatten(0, 1)[: len(self._query)]
        opened = _best_positions(levels, cells).unique()
        first = index.ivf_starts[opened]
        lengths = index.ivf_starts[opened + 1] - first
        shifts = (first - lengths.cumsum(0) + lengths).repeat_interleave(lengths)
        rows: np.ndarray = index.ivf[shifts + torch.arange(len(shifts), device=index.device)].unique().cpu().numpy()
        return rows

    def shortlist(self, rows: np.ndarray, count: int) -> np.ndarray:
        index, out = self._index, self._index.codes.new_empty(self._blocks, len(rows))
        given = self.levels, len(index.centroids), index.place_rows(rows), len(rows), index.offsets, index.codes
        kernels.estimates[cdiv(len(rows), kernels.ROWS_AT_ONCE), self._blocks](*given, out)
        return rows[np.sort(_best_positions(out.sum(dim=0), count).cpu().numpy())]

    def scores(self, rows: np.ndarray) -> np.ndarray:
        index, query, out = self._index, self._query, self._query.new_empty(self._blocks, len(rows))
        stored = index.offsets, index.codes, index.residuals, index.centroids, index.byte_values
        kernels.scores[len(rows), self._blocks](
            query, len(query), index.place(rows), *stored, out, per_byte=index.byte_values.shape[1], **index.shape
        )
        return out.sum(dim=0).cpu().numpy()


def _best_positions(values: Tensor, count: int) -> Tensor:
    """Along the last axis. Earlier ones win ties, which `topk` alone does not promise."""
    size = values.shape[-1]
    keys = torch.arange(0, -size, -1, device=values.device).add(values, alpha=size)
    return keys.topk(min(count, size), sorted=False).indices
