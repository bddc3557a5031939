"""The paper's pooler: learned latents attend to the token states once, then pass a feed-forward layer."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from flint_colbert.errors import FlintError
from flint_colbert.model.settings import Side

_DROPOUT = 0.1
_LATENT_DEVIATION = 0.02
_SHARPNESS = 4.0


class LatentPooler(nn.Module):
    def __init__(self, width: int, vectors: int, heads: int, feed_forward: int) -> None:
        super().__init__()
        if width % heads:
            raise FlintError(f"the backbone's width, {width}, does not divide into {heads} heads")
        self.heads = heads
        self.query_latents = nn.Parameter(torch.randn(vectors, width) * _LATENT_DEVIATION)
        self.doc_latents = nn.Parameter(torch.randn(vectors, width) * _LATENT_DEVIATION)
        self.latent_norm, self.state_norm, self.mixed_norm = (nn.LayerNorm(width) for _ in range(3))
        self.ask, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.expand = nn.Linear(width, feed_forward * width)
        self.contract = nn.Linear(feed_forward * width, width)
        self.dropout = nn.Dropout(_DROPOUT)
        for layer in (self.ask, self.key, self.value, self.output, self.expand, self.contract):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)

    @torch.no_grad()
    def sharpen(self) -> None:
        """Make each head pass on a few tokens' states unchanged.

        At random, every latent returns nearly the mean of the text, and a short run never leaves that.
        """
        self.ask.weight *= _SHARPNESS
        nn.init.eye_(self.value.weight)
        nn.init.eye_(self.output.weight)
        nn.init.zeros_(self.contract.weight)

    def forward(self, states: Tensor, attended: Tensor, side: Side) -> Tensor:
        """states: [batch, tokens, width]; attended: [batch, tokens]; returns [batch, vectors, width]."""
        return self.finish(self.read(states, attended, side)[0], side)

    def finish(self, values: Tensor, side: Side) -> Tensor:
        """values: [batch, vectors, heads, width / heads]."""
        mixed = self._latents(side) + self.dropout(self.output(values.flatten(2)))
        return mixed + self.dropout(self.contract(gelu(self.expand(self.mixed_norm(mixed)))))

    def _latents(self, side: Side) -> Tensor:
        return self.query_latents if side == "query" else self.doc_latents

    def read(self, states: Tensor, attended: Tensor, side: Side) -> tuple[Tensor, Tensor]:
        """Multi-head attention: each head's values, and the log of its softmax's denominator.

        No key or value is made for any token. The key projection is folded into the latents and the value
        projection follows the weighted sum, which is a third of the work at 32 latents.
        """
        latents, states = self._latents(side), self.state_norm(states)
        (vectors, width), heads = latents.shape, self.heads
        size = width // heads
        asks = self.ask(self.latent_norm(latents)).view(vectors, heads, size).transpose(0, 1) * size**-0.5
        probes = (asks @ self.key.weight.view(heads, size, width)).flatten(0, 1)
        offsets = (asks @ self.key.bias.view(heads, size, 1)).flatten()
        logits = nn.functional.linear(states, probes, offsets).mT.masked_fill(~attended[:, None], -torch.inf)
        weights = self.dropout(logits.softmax(dim=-1))  # [batch, heads * vectors, tokens]
        sums = (weights @ states).unflatten(1, (heads, vectors))
        values = torch.einsum("bhvw,hsw->bvhs", sums, self.value.weight.view(heads, size, width))
        # Dropout leaves weights that do not sum to one, and the bias counts by their sum.
        mass = weights.sum(dim=-1).unflatten(1, (heads, vectors)).mT[..., None]
        totals = logits.detach().logsumexp(dim=-1).unflatten(1, (heads, vectors)).mT[..., None]
        return values + mass * self.value.bias.view(heads, size), totals
