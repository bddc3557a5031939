"""A BERT's int8 layers, from kernel to kernel. Each product empties the cache, so a call into torch costs dearly."""

from typing import Any

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor, nn

from flint_colbert.kernels.cores import cores, share_out
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import LANES, add, fma, load, multiply, splat, store, total
from flint_colbert.model.attention import attend


def can_fuse(config: Any) -> bool:
    sizes = config.hidden_size // config.num_attention_heads, config.intermediate_size
    return config.hidden_act == "gelu" and not any(size % LANES for size in sizes)


class FusedLayers:
    """Called with states [texts, tokens, width] and masks [texts, tokens], as each of `layers` would be in turn."""

    def __init__(self, layers: Any, heads: int) -> None:
        self._heads = heads
        self._layers = [
            (
                layer.project.apply_to,
                _Output(layer.attention["output"]),
                layer.intermediate["dense"].apply_to,
                _Output(layer.output),
            )
            for layer in layers
        ]

    def __call__(self, given: Tensor, masks: Tensor) -> Tensor:
        states, added = given.flatten(0, 1).contiguous().numpy(), masks.numpy()
        with cores() as threads:
            for project, after_attention, expand, contract in self._layers:
                mixed = attend(project(states, threads).reshape(*added.shape, 3, self._heads, -1), added, threads)
                states = after_attention(mixed.reshape(states.shape), states, threads)
                states = contract(expand(states, threads), states, threads, gelu_first=True)
        return torch.from_numpy(states).view(given.shape)


class _Output:
    def __init__(self, output: Any) -> None:
        norm: nn.LayerNorm = output.LayerNorm
        self._dense, self._norm = output.dense.apply_to, (norm.weight.numpy(), norm.bias.numpy(), norm.eps)

    def __call__(self, inputs: np.ndarray, states: np.ndarray, threads: int, gelu_first: bool = False) -> np.ndarray:
        outputs: np.ndarray = self._dense(inputs, threads, gelu_first)
        share_out(_normalise_part, _normalise_parts, threads, outputs, states, *self._norm)
        return outputs


@njit(cache=True, nogil=True)
def _normalise_part(
    outputs: np.ndarray, states: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float, claims: np.ndarray,
    thread: int,
) -> None:  # fmt: skip
    """Add `states` to `outputs`, and layer-normalise each row in place."""
    tokens, width = outputs.shape
    for token in claim_jobs(claims, thread, tokens, 8):
        start = token * width
        sums = squares = splat(np.float32(0), LANES)
        for at in range(start, start + width, LANES):
            values = add(load(outputs, at, LANES), load(states, at, LANES))
            store(outputs, at, values)
            sums = add(sums, values)
        shift = splat(np.float32(-total(sums) / width), LANES)
        for at in range(start, start + width, LANES):
            values = add(load(outputs, at, LANES), shift)
            squares = fma(values, values, squares)
        scale = splat(np.float32(1 / np.sqrt(total(squares) / width + epsilon)), LANES)
        for at in range(0, width, LANES):
            values = multiply(add(load(outputs, start + at, LANES), shift), scale)
            store(outputs, start + at, fma(values, load(weight, at, LANES), load(bias, at, LANES)))


@njit(cache=True, nogil=True, parallel=True)
def _normalise_parts(
    outputs: np.ndarray, states: np.ndarray, weight: np.ndarray, bias: np.ndarray, epsilon: float, claims: np.ndarray
) -> None:
    for thread in prange(len(claims)):
        _normalise_part(outputs, states, weight, bias, epsilon, claims, np.int64(thread))
