"""BERT's self-attention, arranged for inference on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn


def replace_attention(bert: Any) -> None:
    """`bert` must be built for eager attention, whose masks are additive."""
    for layer in bert.encoder.layer:
        layer.attention.self = _SelfAttention(layer.attention.self)


class _SelfAttention(nn.Module):
    """Projects once for queries, keys and values, then attends a text at a time, which stays in the cache."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._heads, self._scale = source.num_attention_heads, source.attention_head_size**-0.5
        parts = source.query, source.key, source.value
        self.project = nn.Linear(source.query.in_features, 3 * source.query.out_features, device="meta")
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in ("weight", "bias")}
        self.project.load_state_dict(joined, assign=True)

    def forward(self, states: Tensor, attention_mask: Tensor | None = None, **unused: Any) -> tuple[Tensor, None]:
        texts = self.project(states).unflatten(-1, (3, self._heads, -1)).permute(0, 2, 3, 1, 4)
        masks = states.new_zeros(len(states), 1, 1, 1) if attention_mask is None else attention_mask[:, :, :1]
        mixed = [
            (torch.baddbmm(mask, queries, keys.mT, alpha=self._scale).softmax(dim=-1) @ values).transpose(0, 1)
            for (queries, keys, values), mask in zip(texts, masks, strict=True)
        ]
        return torch.stack(mixed).flatten(2), None
