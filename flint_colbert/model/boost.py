"""Give a short query back what merging took from a document's vectors.

A vector that stands for many unlike tokens matches each of them less well than the token itself would. Making up for
that helps a short query and floods a long one with chance matches, so the query must decide. One direction is cleared
in every vector. There a document's vector holds what it lost, and a short query holds a constant, so their dot product
gains the two multiplied. Every vector keeps unit length, which PLAID needs.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

# Chosen on train and dev splits by experiments/ablation.py.
QUERY_SHARE = 0.3
_SHORT, _LONG = 32, 64  # tokens: between these a query's share fades to nothing
_SLOPE, _LEAST, _MOST = 0.2, -0.12, 0.4  # a typical vector's share is zero, which costs it no length


def boost_documents(vectors: Tensor, lost: Tensor) -> Tensor:
    """vectors: [texts, vectors, dim]; lost: [texts, vectors], the weight that each one's merging cancelled."""
    return _with_share(vectors, (_LEAST + _SLOPE * lost.log1p()).clamp(max=_MOST)[..., None])


def boost_queries(vectors: Tensor, tokens: Tensor) -> Tensor:
    """tokens: [texts], how many each had."""
    shortness = ((_LONG - tokens) / (_LONG - _SHORT)).clamp(0, 1).to(vectors)
    return _with_share(vectors, QUERY_SHARE * shortness[:, None, None])


def _with_share(vectors: Tensor, share: Tensor) -> Tensor:
    """The direction is the diagonal: on one axis, a residual's few bits would clip the share."""
    cleared = normalize(vectors - vectors.mean(dim=-1, keepdim=True), dim=-1)
    return torch.addcmul(share * vectors.shape[-1] ** -0.5, cleared, (1 - share**2).sqrt())
