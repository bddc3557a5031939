"""The training-free pooler: pick the tokens that best cover a text, and merge each with its neighbours.

Nothing here depends on a collection, so a document's vectors never go stale.
"""

import numpy as np
import torch
from numba import njit
from torch import Tensor
from torch.nn.functional import normalize, one_hot
from torch.nn.utils.rnn import pad_sequence

from flint_colbert.model.boost import boost_documents, boost_queries
from flint_colbert.model.settings import Side

# Chosen on train and dev splits by experiments/ablation.py.
ECHO_DISCOUNT = 0.75  # a token's weight is divided by this power of the number of its near copies
CONTRAST = 0.7  # the share of the text's mean that is taken away before tokens are compared
BALANCING = 3  # rounds in which a group's weight shifts to the tokens that its vector serves worst
SEPARATION = 0.125  # how far the merged vectors are moved out of each other's way

_ECHO_SHARPNESS = 8.0
_TYPICAL_RARITY = 4.0
# Cosines and weights are rounded to whole numbers, so that a tie stays exact and the earlier token wins it.
_ONE, _HEAVIEST = 1 << 18, 1 << 10
_FEW = 8  # texts that the CPU picks for in less time than a GPU takes to launch its steps
# Picking costs the square of the tokens, so a longer text is first condensed, a stretch at a time.
_STRETCH, _CONDENSED = 1024, 128


def pool_anchors(
    texts: list[Tensor], vectors: int, rarities: list[Tensor] | None = None, boosted: Side | None = None
) -> list[Tensor]:
    """Pool each of `texts`, unit token vectors [tokens, dim], to [vectors, dim]. `rarities` weigh their tokens.

    With `boosted`, which says what the texts are, their vectors carry the boost. Both sides must, or neither.
    """
    rarities = rarities or [tokens.new_full([len(tokens)], _TYPICAL_RARITY) for tokens in texts]
    with torch.autocast(texts[0].device.type, enabled=False):
        long = [_condensed(*text) for text in zip(texts, rarities, strict=True) if len(text[0]) > vectors]
        pooled = torch.stack([tokens[torch.arange(vectors) % len(tokens)] for tokens in texts])
        lost, counts = pooled.new_zeros(len(texts), vectors), torch.tensor([len(tokens) for tokens in texts])
        if long:
            merged, _, lost[counts > vectors] = _merge(long, vectors)
            overlaps = torch.eye(vectors, device=merged.device) + SEPARATION * merged @ merged.mT
            pooled[counts > vectors] = normalize(torch.linalg.solve_ex(overlaps, merged).result, dim=-1)
        if boosted:
            pooled = boost_queries(pooled, counts) if boosted == "query" else boost_documents(pooled, lost)
    return list(pooled)


def _condensed(tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    while len(tokens) > _STRETCH:
        count = -(-len(tokens) // _STRETCH)
        stretches = zip(tokens.tensor_split(count), weights.tensor_split(count), strict=True)
        parts = [_merge([stretch], _CONDENSED)[:2] for stretch in stretches]
        tokens, weights = (torch.cat(part, dim=1)[0] for part in zip(*parts, strict=True))
    return tokens, weights


def _merge(texts: list[tuple[Tensor, Tensor]], vectors: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each text is its tokens with their weights.

    Returns unit vectors [texts, vectors, dim], each group's weight, and how much of it cancels out in the group's sum.
    """
    tokens, weights = (pad_sequence(list(part), batch_first=True) for part in zip(*texts, strict=True))
    lengths = torch.tensor([len(text) for text, _ in texts])
    plain, present = tokens.detach(), (weights > 0).to(tokens.dtype)[..., None]
    echoes = (plain @ plain.mT).sub_(1).mul_(_ECHO_SHARPNESS).exp_() @ present
    weights = weights / echoes[..., 0] ** ECHO_DISCOUNT
    apart = normalize(plain - CONTRAST * plain.sum(dim=1, keepdim=True) / present.sum(dim=1, keepdim=True), dim=-1)
    cosines = (apart @ apart.mT).mul_(_ONE).round_().int()
    cosines.diagonal(dim1=1, dim2=2).fill_(_ONE)
    whole = (weights / weights.amax(dim=1, keepdim=True) * _HEAVIEST).ceil().int()
    if tokens.is_cpu or len(texts) <= _FEW:
        picks = torch.from_numpy(pick_lazily(cosines.cpu().numpy(), whole.cpu().numpy(), lengths.numpy(), vectors))
        picks = picks.to(tokens.device)
    else:
        picks = pick(cosines, whole, lengths.to(tokens.device), vectors)
    groups = cosines.take_along_dim(picks[:, :, None], dim=1).argmax(dim=1)
    # A pick that duplicates an earlier one still heads a group of its own.
    groups.scatter_(1, picks, torch.arange(vectors, device=picks.device).expand_as(picks))
    members, weights = one_hot(groups, vectors).to(tokens.dtype), weights[..., None]
    weighed, shares = members * weights, weights
    totals = weighed.sum(dim=1)
    lost = totals - (weighed.mT @ plain).norm(dim=-1)
    for _ in range(BALANCING):
        served = (members @ normalize((members * shares).mT @ plain, dim=-1) * plain).sum(dim=-1, keepdim=True)
        shares = (shares * weights * (1.05 - served)).sqrt()
    return normalize((members * shares).mT @ tokens, dim=-1), totals, lost


def pick(cosines: Tensor, weights: Tensor, lengths: Tensor, vectors: int) -> Tensor:
    """Greedy facility location. cosines: [batch, tokens, tokens]; returns positions [batch, vectors]."""
    padding = torch.arange(cosines.shape[1], device=cosines.device) >= lengths[:, None]
    covered = torch.where(padding, 2 * _ONE, -_ONE).int()[:, None]
    taken, picks = padding.clone(), []
    for _ in range(vectors):
        gains = (cosines - covered).clamp_(min=0).mul_(weights[:, None]).sum(dim=2).masked_fill_(taken, -1)
        best = gains.argmax(dim=1, keepdim=True)
        covered = torch.maximum(covered, cosines.take_along_dim(best[:, :, None], dim=1))
        taken.scatter_(1, best, True)
        picks.append(best)
    return torch.cat(picks, dim=1)


@njit(cache=True, nogil=True)
def pick_lazily(cosines: np.ndarray, weights: np.ndarray, lengths: np.ndarray, vectors: int) -> np.ndarray:
    """What `pick` returns. Gains only shrink, so only the leader's needs computing again."""
    picks = np.empty((len(cosines), vectors), np.int64)
    for text in range(len(cosines)):
        length, weight = lengths[text], weights[text]
        covered = np.full(length, -_ONE, np.int32)
        bounds = np.full(length, 4 * _ONE * _HEAVIEST * length, np.int64)
        computed_at = np.full(length, -1)
        for step in range(vectors):
            while True:
                best = np.argmax(bounds)
                row = cosines[text, best]
                if computed_at[best] == step:
                    break
                gain = 0
                for token in range(length):
                    gain += max(row[token] - covered[token], 0) * weight[token]
                bounds[best], computed_at[best] = gain, step
            for token in range(length):
                covered[token] = max(covered[token], row[token])
            picks[text, step], bounds[best] = best, -1
    return picks
