"""The compressed vectors of an index, wherever they are held."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flint_colbert.errors import FlintError
from flint_colbert.plaid.codec import Codec


class Chunk(NamedTuple):
    codes: Tensor  # int32 [vectors]
    residuals: Tensor  # uint8 [vectors, dim * nbits / 8]
    lengths: np.ndarray  # [rows]: how many vectors each row has


@dataclass(frozen=True, eq=False)
class PackedVectors:
    """A row is what stock calls a passage id. Kernels read these tensors unchecked, so they are checked here."""

    codec: Codec
    chunks: list[Chunk]
    ivf: Tensor  # int32: for each centroid in turn, the rows that have a vector there
    ivf_lengths: Tensor  # [centroids]

    def __post_init__(self) -> None:
        centroids, width = len(self.codec.centroids), self.codec.dim * self.codec.nbits // 8
        for number, (codes, residuals, lengths) in enumerate(self.chunks):
            shapes = (codes.dtype, codes.shape, residuals.dtype, residuals.shape)
            expected = (torch.int32, (lengths.sum(),), torch.uint8, (lengths.sum(), width))
            if shapes != expected or not (codes.is_contiguous() and residuals.is_contiguous()) or (lengths < 0).any():
                raise FlintError(f"the files of chunk {number} do not agree with each other")
            if not _within(codes, centroids):
                raise FlintError(f"{number}.codes.pt names a centroid that does not exist")
        fits = self.ivf_lengths.shape == (centroids,) and self.ivf_lengths.sum() == len(self.ivf)
        if not (fits and _within(self.ivf, len(self)) and _within(self.ivf_lengths, len(self.ivf) + 1)):
            raise FlintError("ivf.pid.pt does not agree with the other files")

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def vectors(self, row: int) -> Tensor:
        """Decompress one row to unit vectors [vectors, dim]."""
        number = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        codes, residuals, _ = self.chunks[number]
        start, end = self.offsets[number][row - self._first_rows[number] :][:2]
        return self.codec.decompress(codes[start:end], residuals[start:end])

    @property
    def size(self) -> int:
        """In bytes."""
        return self.ivf.nbytes + sum(chunk.codes.nbytes + chunk.residuals.nbytes for chunk in self.chunks)

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.concatenate([chunk.lengths for chunk in self.chunks]).astype(np.int32)

    @cached_property
    def offsets(self) -> list[np.ndarray]:
        """For each chunk, where each row's vectors start, and where the last one's end."""
        return [starts(chunk.lengths) for chunk in self.chunks]

    @cached_property
    def _first_rows(self) -> np.ndarray:
        return starts(np.array([len(chunk.lengths) for chunk in self.chunks]))


def starts(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def _within(values: Tensor, end: int) -> bool:
    return not len(values) or (values.numpy().min() >= 0 and values.numpy().max() < end)
