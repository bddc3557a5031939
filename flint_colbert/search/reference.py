"""What each kernel computes, in plain torch. Tests hold the kernels equal to these."""

import torch
from torch import Tensor

from flint_colbert.model.maxsim import maxsim, stack
from flint_colbert.plaid.packed import PackedVectors
from flint_colbert.search.candidates import STEPS_PER_UNIT, ZERO_LEVEL
from flint_colbert.search.probe import MOST_VOTES, UNRELATED_LEVEL


def centroid_levels(query: Tensor, centroids: Tensor) -> Tensor:
    """Each centroid's score against each query vector, as a byte: [centroids, query vectors]."""
    scores = centroids.float() @ query.T / query.norm(dim=1).max()
    return (scores * STEPS_PER_UNIT + ZERO_LEVEL).round().clamp(0, 255).to(torch.uint8)


def probed_rows(levels: Tensor, cells: int, most: int, vectors: PackedVectors) -> Tensor:
    """Each query vector's best `cells` inverted lists vote for their rows. The best `most` stay, with their ties."""
    best, lists = (part[:cells].flatten() for part in levels.long().sort(dim=0, descending=True, stable=True))
    weights = torch.bincount(lists, (best - UNRELATED_LEVEL).clamp(min=1), len(levels))
    votes = torch.bincount(vectors.ivf, weights.repeat_interleave(vectors.ivf_lengths)).clamp(max=MOST_VOTES)
    return (votes >= votes.topk(min(most, len(votes))).values[-1].clamp(min=1)).nonzero()[:, 0]


def estimates(levels: Tensor, rows: list[int], vectors: PackedVectors) -> Tensor:
    """MaxSim with each document vector replaced by its centroid."""
    codes = [codes for chunk in vectors.chunks for codes in chunk.codes.split(chunk.lengths.tolist())]
    return torch.stack([levels[codes[row]].amax(dim=0).sum() for row in rows])


def scores(query: Tensor, rows: list[int], vectors: PackedVectors) -> Tensor:
    """MaxSim against the decompressed vectors."""
    return maxsim(query[None], stack([vectors.vectors(row) for row in rows], "document"))[0]
