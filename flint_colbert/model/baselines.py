"""The poolers that FLINT is measured against."""

import torch
from torch import Tensor, nn

from flint_colbert.model.settings import Side


class PositionMixer(nn.Module):
    """ConstBERT's document pooler: each vector is a learned mix of token positions."""

    def __init__(self, positions: int, vectors: int, mix_padding: bool) -> None:
        super().__init__()
        self.mix_padding = mix_padding
        self.weight = nn.Parameter(torch.randn(vectors, positions) * 0.02)

    def forward(self, states: Tensor, attended: Tensor, side: Side) -> Tensor:
        """states: [batch, tokens, width]; returns [batch, vectors, width]."""
        if not self.mix_padding:
            states = states.masked_fill(~attended[..., None], 0)
        return self.weight[:, : states.shape[1]] @ states


class MeanPooler(nn.Module):
    """One vector for a text."""

    def forward(self, states: Tensor, attended: Tensor, side: Side) -> Tensor:
        """states: [batch, tokens, width]; returns [batch, 1, width]."""
        return self.read(states, attended, side)[0]

    def read(self, states: Tensor, attended: Tensor, side: Side) -> tuple[Tensor, Tensor]:
        """The mean, and the log of how many tokens it has."""
        counts = attended.sum(dim=1)[:, None, None]
        return states.masked_fill(~attended[..., None], 0).sum(dim=1, keepdim=True) / counts, counts.log()

    def finish(self, means: Tensor, side: Side) -> Tensor:
        return means
