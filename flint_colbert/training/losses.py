"""Ranking losses. Scores are [queries, passages]; `valid` marks the ones that count."""

import torch
from torch import Tensor

_ABSENT = -1e9


def cross_entropy(scores: Tensor, valid: Tensor, positives: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(scores.masked_fill(~valid, _ABSENT), positives)


def divergence(scores: Tensor, teacher: Tensor, valid: Tensor) -> Tensor:
    """KL from the teacher's distribution over each query's passages to the student's."""
    student, teacher = (values.masked_fill(~valid, _ABSENT).log_softmax(dim=1) for values in (scores, teacher))
    return torch.nn.functional.kl_div(student, teacher, reduction="batchmean", log_target=True)


def min_max(scores: Tensor, valid: Tensor) -> Tensor:
    low = scores.masked_fill(~valid, torch.inf).amin(dim=1, keepdim=True)
    high = scores.masked_fill(~valid, -torch.inf).amax(dim=1, keepdim=True)
    return (scores - low) / (high - low + 1e-8)
