"""BERT's own layers, arranged for inference. No step waits for a GPU, so a pass can be recorded as a CUDA graph."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from flint_colbert.kernels.simd import LANES
from flint_colbert.model.attention import attend


class LeanBert(nn.Module):
    """Takes over a transformers `BertModel`, and is called as one."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.embeddings, self.layers = source.embeddings, source.encoder.layer
        self._activation = source.config.hidden_act
        for layer in self.layers:
            layer.attention.self = _SelfAttention(layer.attention.self)

    def fuse(self) -> None:
        """Once the linear layers are in int8, do the steps between them on kernels of like precision."""
        for layer in self.layers:
            layer.attention.self.fused = layer.attention.self.size % LANES == 0
            if self._activation == "gelu":
                layer.intermediate.intermediate_act_fn, layer.output.dense.gelu_first = nn.Identity(), True

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor]:
        states = self.embeddings(input_ids=input_ids)
        masks = (1 - attention_mask[:, None, None].to(states.dtype)) * torch.finfo(states.dtype).min
        for layer in self.layers:
            states = layer.attention.output(layer.attention.self(states, masks), states)
            states = layer.output(layer.intermediate(states), states)
        return (states,)


class _SelfAttention(nn.Module):
    """Projects once for queries, keys and values. A CPU then attends a text at a time, which stays in its cache."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.size, self.fused = source.attention_head_size, False
        parts = source.query, source.key, source.value
        self.project = nn.Linear(source.query.in_features, 3 * source.query.out_features, device="meta")
        joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in ("weight", "bias")}
        self.project.load_state_dict(joined, assign=True)

    def forward(self, states: Tensor, masks: Tensor) -> Tensor:
        projected = self.project(states).unflatten(-1, (3, -1, self.size))
        if self.fused:
            return attend(projected, masks.flatten(1)).flatten(2)
        texts = projected.permute(0, 2, 3, 1, 4)
        if not states.is_cpu:
            queries, keys, values = texts.unbind(1)
            return scaled_dot_product_attention(queries, keys, values, masks).transpose(1, 2).flatten(2)
        mixed = [
            (torch.baddbmm(mask, queries, keys.mT, alpha=self.size**-0.5).softmax(dim=-1) @ values).transpose(0, 1)
            for (queries, keys, values), mask in zip(texts, masks, strict=True)
        ]
        return torch.stack(mixed).flatten(2)
