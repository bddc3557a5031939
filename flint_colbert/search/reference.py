"""What each kernel computes, in plain torch. Tests hold the kernels equal to these."""

import torch
from torch import Tensor

from flint_colbert.model.maxsim import maxsim, stack
from flint_colbert.plaid.packed import PackedVectors
from flint_colbert.search.candidates import STEPS_PER_UNIT, ZERO_LEVEL


def centroid_levels(query: Tensor, centroids: Tensor) -> Tensor:
    """Each centroid's score against each query vector, as a byte: [centroids, query vectors]."""
    scores = centroids.float() @ query.T / query.norm(dim=1).max()
    return (scores * STEPS_PER_UNIT + ZERO_LEVEL).round().clamp(0, 255).to(torch.uint8)


def probed_rows(levels: Tensor, cells: int, vectors: PackedVectors) -> Tensor:
    """The rows in each query vector's best `cells` inverted lists."""
    best = levels.argsort(dim=0, descending=True, stable=True)[:cells]
    centroid_of_entry = torch.repeat_interleave(vectors.ivf_lengths)
    return vectors.ivf[torch.isin(centroid_of_entry, best)].unique()


def estimates(levels: Tensor, rows: list[int], vectors: PackedVectors) -> Tensor:
    """MaxSim with each document vector replaced by its centroid."""
    codes = [codes for chunk in vectors.chunks for codes in chunk.codes.split(chunk.lengths.tolist())]
    return torch.stack([levels[codes[row]].amax(dim=0).sum() for row in rows])


def scores(query: Tensor, rows: list[int], vectors: PackedVectors) -> Tensor:
    """MaxSim against the decompressed vectors."""
    return maxsim(query[None], stack([vectors.vectors(row) for row in rows], "document"))[0]
