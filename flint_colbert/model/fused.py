"""A BERT's int8 layers, each as one kernel. A product empties the cache, so a return to Python costs dearly."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor

from flint_colbert.kernels.cores import cores, share_out
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import LANES, WIDE, add, fma, load, multiply, splat, store, total
from flint_colbert.model.attention import attend
from flint_colbert.model.int8 import Packed, Rounded, apply_packed, room_for_outputs, room_to_round


class _Norm(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray
    epsilon: float


def _norm_of(layer: Any) -> _Norm:
    return _Norm(layer.weight.numpy(), layer.bias.numpy(), layer.eps)


class _Steps(NamedTuple):
    """What each step of a layer leaves for the next, [tokens, channels]. `states` are also the layer's input."""

    projected: np.ndarray
    merged: np.ndarray
    expanded: np.ndarray
    states: np.ndarray


def can_fuse(config: Any) -> bool:
    head = config.hidden_size // config.num_attention_heads
    ragged = head % LANES or config.hidden_size % WIDE or config.intermediate_size % WIDE
    return config.hidden_act == "gelu" and not ragged


class FusedLayers:
    """Runs `some` of `layers` in turn, on states [texts, tokens, width] and masks [texts, tokens]."""

    def __init__(self, layers: Any, heads: int) -> None:
        self._heads, self._layers = heads, []
        for layer in layers:
            outputs = layer.attention["output"], layer.output
            linear = layer.project, outputs[0].dense, layer.intermediate["dense"], outputs[1].dense
            self._layers.append(([one.packed for one in linear], [_norm_of(one.LayerNorm) for one in outputs]))

    def __call__(self, some: slice, given: Tensor, masks: Tensor) -> Tensor:
        added, count, linear = masks.contiguous().numpy(), masks.numel(), self._layers[0][0]
        steps = _Steps(*(room_for_outputs(count, one) for one in linear))
        states = torch.from_numpy(steps.states[:count]).view(given.shape).copy_(given)
        mixed = np.empty_like(states.unflatten(2, (self._heads, -1)).numpy())
        room = steps, room_to_round(count, *linear), mixed
        with cores() as threads:
            for linear, norms in self._layers[some]:
                share_out(_layer_part, _layer_parts, threads, *linear, *norms, added, *room)
        return states


@njit(cache=True, nogil=True)
def _layer_part(
    project: Packed, merge: Packed, expand: Packed, contract: Packed, first_norm: _Norm, last_norm: _Norm,
    masks: np.ndarray, steps: _Steps, rounded: Rounded, mixed: np.ndarray, claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    count = masks.size
    states, merged, plain = steps.states[:count], steps.merged[:count], np.bool_(False)
    apply_packed(project, states, plain, rounded, steps.projected, claims, thread)
    attend(steps.projected, masks, mixed, claims, thread)
    apply_packed(merge, mixed.reshape(count, -1), plain, rounded, steps.merged, claims, thread)
    _normalise(first_norm, merged, states, claims, thread)
    apply_packed(expand, merged, plain, rounded, steps.expanded, claims, thread)
    apply_packed(contract, steps.expanded[:count], not plain, rounded, steps.states, claims, thread)
    _normalise(last_norm, states, merged, claims, thread)


@njit(cache=True, nogil=True, parallel=True)
def _layer_parts(
    project: Packed, merge: Packed, expand: Packed, contract: Packed, first_norm: _Norm, last_norm: _Norm,
    masks: np.ndarray, steps: _Steps, rounded: Rounded, mixed: np.ndarray, claims: np.ndarray,
) -> None:  # fmt: skip
    for thread in prange(len(claims)):
        _layer_part(
            project, merge, expand, contract, first_norm, last_norm, masks, steps, rounded, mixed, claims,
            np.int64(thread),
        )  # fmt: skip


@njit(nogil=True, error_model="numpy")
def _normalise(norm: _Norm, outputs: np.ndarray, states: np.ndarray, claims: np.ndarray, thread: int) -> None:
    """Add `states` to `outputs`, and layer-normalise each row in place."""
    (tokens, width), (weight, bias, epsilon) = outputs.shape, norm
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
