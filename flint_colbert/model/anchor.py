"""The training-free pooler: pick the tokens that best cover a text, and merge each with its neighbours.

Nothing here depends on a collection, so a document's vectors never go stale.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

from flint_colbert.model.boost import boost_documents, boost_queries
from flint_colbert.model.grouping import Texts, group_tokens
from flint_colbert.model.settings import Side

# Chosen on train and dev splits by experiments/ablation.py.
ECHO_DISCOUNT = 0.75  # a token's weight is divided by this power of the number of its near copies
CONTRAST = 0.7  # the share of the text's mean that is taken away before tokens are compared
BALANCING = 3  # rounds in which a group's weight shifts to the tokens that its vector serves worst
SEPARATION = 0.125  # how far the merged vectors are moved out of each other's way

_ECHO_SHARPNESS = 8.0
_TYPICAL_RARITY = 4.0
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
    products, present = tokens.detach() @ tokens.detach().mT, (weights > 0).to(tokens.dtype)[..., None]
    echoes = (products - 1).mul_(_ECHO_SHARPNESS).exp_() @ present
    weights, lengths = weights / echoes[..., 0] ** ECHO_DISCOUNT, np.array([len(text) for text, _ in texts])
    groups = group_tokens(Texts(products.cpu().numpy(), weights.cpu().numpy(), lengths, CONTRAST, BALANCING), vectors)
    shares, totals, lost = (torch.from_numpy(array).to(tokens) for array in groups)
    return normalize(shares @ tokens, dim=-1), totals, lost
