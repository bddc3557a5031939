"""BERT for inference, with its weights under Hugging Face's names.

It spares a search the seconds that transformers' models take to import. No step waits for a GPU, so a pass can be
recorded as a CUDA graph.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from flint_colbert.model.fused import FusedLayers, can_fuse


class LeanBert(nn.Module):
    """Called as a transformers `BertModel` is, once `join` has readied it."""

    base_model_prefix = "bert"

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config = config
        self._fused: FusedLayers | None = None
        sizes = {
            "word_embeddings": config.vocab_size,
            "position_embeddings": config.max_position_embeddings,
            "token_type_embeddings": config.type_vocab_size,
        }
        tables = {name: nn.Embedding.from_pretrained(torch.empty(n, config.hidden_size)) for name, n in sizes.items()}
        self.embeddings: Any = nn.ModuleDict({**tables, "LayerNorm": _norm(config)})
        self.encoder: Any = nn.ModuleDict(
            {"layer": nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))}
        )

    def join(self) -> None:
        """Make one layer of the projections to queries, keys and values. The weights' names no longer hold."""
        for layer in self.encoder.layer:
            parts = list(layer.attention.pop("self").values())
            layer.project = parts[0]
            for name in ("weight", "bias"):
                setattr(layer.project, name, nn.Parameter(torch.cat([getattr(part, name) for part in parts])))

    def fuse(self) -> None:
        """Once the linear layers are in int8, do the steps between them on kernels of like precision."""
        if can_fuse(self._config):
            self._fused = FusedLayers(self.encoder.layer, self._config.num_attention_heads)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, lasting: Tensor | None = None) -> tuple[Tensor]:
        """With `lasting`, a mask [tokens], only those go through the upper half of the layers and are returned."""
        tables = self.embeddings
        states = tables.word_embeddings(input_ids) + tables.token_type_embeddings.weight[0]
        states = tables.LayerNorm(states + tables.position_embeddings.weight[: input_ids.shape[1]])
        masks = (1 - attention_mask.to(states.dtype)) * torch.finfo(states.dtype).min
        if lasting is None:
            return (self._run(slice(None), states, masks),)
        half = len(self.encoder.layer) // 2
        return (self._run(slice(half, None), self._run(slice(half), states, masks)[:, lasting], masks[:, lasting]),)

    def _run(self, layers: slice, states: Tensor, masks: Tensor) -> Tensor:
        if self._fused:
            return self._fused(layers, states, masks)
        for layer in self.encoder.layer[layers]:
            states = layer(states, masks)
        return states


def _norm(config: Any) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


class _Output(nn.Module):
    def __init__(self, inputs: int, config: Any) -> None:
        super().__init__()
        self.dense, self.LayerNorm = nn.Linear(inputs, config.hidden_size), _norm(config)

    def forward(self, inputs: Tensor, states: Tensor) -> Tensor:
        outputs: Tensor = self.LayerNorm(self.dense(inputs).add_(states))
        return outputs


class _Layer(nn.Module):
    project: nn.Module

    def __init__(self, config: Any) -> None:
        super().__init__()
        width, named = config.hidden_size, config.hidden_act
        self.size = width // config.num_attention_heads
        parts = nn.ModuleDict({name: nn.Linear(width, width) for name in ("query", "key", "value")})
        self.attention = nn.ModuleDict({"self": parts, "output": _Output(width, config)})
        self.intermediate = nn.ModuleDict({"dense": nn.Linear(width, config.intermediate_size)})
        self.activation = nn.GELU() if named == "gelu" else transformers.activations.get_activation(named)
        self.output = _Output(config.intermediate_size, config)

    def forward(self, states: Tensor, masks: Tensor) -> Tensor:
        mixed = _attend(self.project(states).unflatten(-1, (3, -1, self.size)), masks)
        states = self.attention["output"](mixed.flatten(2), states)
        outputs: Tensor = self.output(self.activation(self.intermediate["dense"](states)), states)
        return outputs


def _attend(projected: Tensor, masks: Tensor) -> Tensor:
    """What `attention.attend` returns. A CPU takes a text at a time, which stays in its cache."""
    texts, scale = projected.permute(0, 2, 3, 1, 4), projected.shape[-1] ** -0.5
    if not projected.is_cpu:
        queries, keys, values = texts.unbind(1)
        return scaled_dot_product_attention(queries, keys, values, masks[:, None, None]).transpose(1, 2)
    mixed = [
        (torch.baddbmm(mask, queries, keys.mT, alpha=scale).softmax(dim=-1) @ values).transpose(0, 1)
        for (queries, keys, values), mask in zip(texts, masks, strict=True)
    ]
    return torch.stack(mixed)
