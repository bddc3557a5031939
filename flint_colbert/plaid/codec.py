"""Stock PLAID's residual codec: a vector is its nearest centroid plus a few bits for each dimension."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.nn.functional import normalize

from flint_colbert.errors import FlintError, require_choice
from flint_colbert.plaid.kmeans import assigner, find_centroids
from flint_colbert.plaid.nearest import nearest

NBITS = (1, 2, 4, 8)
POINTS_PER_CENTROID = 48  # the most that k-means is given

_FEWEST_CENTROIDS = 4  # stock probes up to four for each query vector
_HELD_OUT = 16_384
_ROWS_AT_ONCE = 1 << 15
_LLOYD_ROUNDS = 40


def centroid_count(vectors: int) -> int:
    """Stock's rule, the power of two below 16 sqrt(vectors), but never more than there are vectors."""
    return 1 << int(math.log2(min(16 * math.sqrt(vectors), vectors)))


def require_packable(dim: int, nbits: int) -> None:
    require_choice("nbits", nbits, NBITS)
    if dim % (8 * nbits):
        raise FlintError(f"PLAID needs a dimension that is a multiple of {8 * nbits} at nbits={nbits}, not {dim}")


@dataclass(frozen=True)
class Codec:
    centroids: Tensor  # float16 [centroids, dim], of unit length
    cutoffs: Tensor  # [2**nbits - 1]: where one bucket of residual values ends
    weights: Tensor  # [2**nbits]: the value that each bucket decodes to

    @classmethod
    def train(cls, sample: Tensor, centroids: int, nbits: int, iterations: int = 4) -> "Codec":
        """sample: unit vectors [n, dim], in random order, on the device that is to do the work."""
        count = min(centroids, len(sample))
        centres = find_centroids(sample[: count * POINTS_PER_CENTROID], count, iterations).half()
        centres = centres.repeat(math.ceil(_FEWEST_CENTROIDS / count), 1)
        tail = sample[-_HELD_OUT:].float()
        residuals = tail.cpu() - centres[nearest(tail, centres)].float()
        return cls(centres, *_buckets(residuals.flatten(), 2**nbits))

    @property
    def dim(self) -> int:
        return self.centroids.shape[1]

    @property
    def nbits(self) -> int:
        return len(self.weights).bit_length() - 1

    @cached_property
    def byte_values(self) -> Tensor:
        """[256, 8 / nbits]: the residual values that each byte stands for."""
        buckets = self._stored_bits.argsort()[(torch.arange(256)[:, None] >> self._shifts) % len(self.weights)]
        return self.weights.float()[buckets]

    def compress(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """vectors: [n, dim]; returns int32 codes [n] and uint8 residuals [n, dim * nbits / 8]."""
        if not len(vectors):
            return torch.empty(0, dtype=torch.int32), torch.empty(0, self.dim * self.nbits // 8, dtype=torch.uint8)
        codes, packed = nearest(vectors, self.centroids) if vectors.is_cuda else self._assign(vectors), []
        for some, their_codes in zip(vectors.split(_ROWS_AT_ONCE), codes.split(_ROWS_AT_ONCE), strict=True):
            residuals = (some.cpu().float() - self.centroids.index_select(0, their_codes)).numpy()
            fields = self._stored_bits << self._shifts[:, None]
            packed.append(torch.from_numpy(_pack(residuals, self.cutoffs.numpy(), fields.numpy())))
        return codes.int(), torch.cat(packed)

    def decompress(self, codes: Tensor, residuals: Tensor) -> Tensor:
        """Returns unit vectors [n, dim]."""
        return normalize(self.centroids[codes].float() + self.byte_values[residuals.long()].flatten(1), dim=1)

    @cached_property
    def _assign(self) -> Callable[[Tensor], Tensor]:
        return assigner(self.centroids)

    @property
    def _shifts(self) -> Tensor:
        """Where each dimension sits in its byte: the first is highest."""
        return torch.arange(8 - self.nbits, -1, -self.nbits, dtype=torch.uint8)

    @cached_property
    def _stored_bits(self) -> Tensor:
        """Stock writes each bucket's number with its bits reversed."""
        reversed_bits = [int(f"{bucket:0{self.nbits}b}"[::-1], 2) for bucket in range(len(self.weights))]
        return torch.tensor(reversed_bits, dtype=torch.uint8)


@njit(cache=True, nogil=True)
def _pack(residuals: np.ndarray, cutoffs: np.ndarray, fields: np.ndarray) -> np.ndarray:
    """fields: [places in a byte, buckets], the bits that each bucket sets in each place."""
    places, dim = len(fields), residuals.shape[1]
    packed, buckets = np.empty((len(residuals), dim // places), np.uint8), np.empty(dim, np.uint32)
    for row, values in enumerate(residuals):
        buckets[:] = 0
        for cutoff in cutoffs:
            for at in range(dim):
                buckets[at] += values[at] > cutoff
        for byte in range(dim // places):
            bits = 0
            for place in range(places):
                bits |= fields[place, buckets[byte * places + place]]
            packed[row, byte] = bits
    return packed


def _buckets(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Cutoffs and weights by Lloyd's algorithm. It starts from stock's, which are quantiles and lose more."""
    ordered = values.double().sort().values
    sums = torch.cat([ordered.new_zeros(1), ordered.cumsum(dim=0)])
    weights = ordered[((torch.arange(count) + 0.5) / count * len(ordered)).long()]
    for _ in range(_LLOYD_ROUNDS):
        inner = torch.searchsorted(ordered, (weights[1:] + weights[:-1]) / 2, right=True)
        edges = torch.cat([torch.tensor([0]), inner, torch.tensor([len(ordered)])])
        weights = torch.where(edges.diff() > 0, sums[edges].diff() / edges.diff(), weights)
    return ((weights[1:] + weights[:-1]) / 2).float(), weights.float()
