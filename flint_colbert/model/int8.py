"""Linear layers in 8-bit integers.

Each run of a token's channels has a scale of its own, so its result never depends on the batch. The few channels
that dwarf the rest in a BERT are first centred and shrunk, and the weights take up the difference (SmoothQuant, Xiao
et al.).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import njit, prange
from torch import Tensor, nn
from torch.nn.functional import pad

from flint_colbert.kernels.byte_dots import MIDDLE, ROW_LIMITS, WEIGHT, four_byte_rows, largest_scale, pack_columns
from flint_colbert.kernels.cores import cores, share_out
from flint_colbert.kernels.float_dots import aligned_rows
from flint_colbert.kernels.jobs import claim_jobs
from flint_colbert.kernels.simd import (
    LANES,
    WIDE,
    add,
    divide,
    exp2,
    fma,
    item,
    load,
    maximum,
    multiply,
    prefetch,
    splat,
    store,
    to_bytes,
    to_floats,
    weighed,
)
from flint_colbert.model.products import linear_layers

_SMOOTHING = 0.3  # the share of a channel's range that moves into the weights
_GELU = -2.30105678, -0.10683447, 0.0010238  # GELU(x) is within 0.0001 of x / (1 + 2 ** (ax + bx^3 + cx^5))
_RUN = 128  # channels that share a scale
_WORDS = _RUN // 4
_CACHED_BYTES = 200_000  # of tokens, which stay in the second-level cache while the weights stream by


def quantise_linear_layers(model: nn.Module, run_sample: Callable[[], object]) -> None:
    """Replace every linear layer. `run_sample` passes typical text through `model`."""
    layers = linear_layers(model)
    seen: dict[nn.Module, Tensor] = {}
    for _, _, layer in layers:
        layer.register_forward_pre_hook(lambda layer, inputs: seen.update({layer: inputs[0].flatten(0, -2)}))
    run_sample()
    for parent, name, layer in layers:
        setattr(parent, name, _Int8Linear(layer, seen.pop(layer)))


class Packed(NamedTuple):
    """A layer as the kernels read it."""

    shifts: np.ndarray  # [inputs]: an input is multiplied by its factor and then shifted, before it is rounded
    factors: np.ndarray
    panels: np.ndarray  # with `steps`, as from `pack_columns`
    steps: np.ndarray
    bias: np.ndarray


class Rounded(NamedTuple):
    """Tokens as bytes. One level of a run is its token's unit times its weight, a whole number."""

    levels: np.ndarray  # uint8 [tokens * inputs]
    weights: np.ndarray  # int32 [tokens * runs]
    units: np.ndarray  # float32 [tokens]


def room_for_outputs(tokens: int, layer: Packed) -> np.ndarray:
    return aligned_rows(tokens + -tokens % 4, len(layer.steps))  # tokens are multiplied four at a time


def room_to_round(tokens: int, *layers: Packed) -> Rounded:
    """Enough for any of `layers`."""
    tokens, runs = tokens + -tokens % 4, max(layer.panels.shape[1] for layer in layers)
    return Rounded(
        np.empty(tokens * runs * _RUN, np.uint8), np.empty(tokens * runs, np.int32), np.zeros(tokens, np.float32)
    )


class _Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear, sample: Tensor) -> None:
        """sample: [tokens, inputs]."""
        super().__init__()
        weight, centre = layer.weight.detach(), sample.mean(dim=0)
        ranges = (sample - centre).abs().amax(dim=0)
        # A channel that the sample hardly used may be loud in another text, so none is amplified.
        shrink = (ranges / ranges.median().clamp(min=1e-12)).clamp(min=1) ** _SMOOTHING
        bias = weight @ centre if layer.bias is None else torch.addmv(layer.bias.detach(), weight, centre)
        filling = 0, -weight.shape[1] % _RUN
        panels, steps = pack_columns(pad(weight * shrink, filling).numpy(), _RUN)
        before = pad(-centre / shrink, filling).numpy(), pad(1 / shrink, filling).numpy()
        self.packed = Packed(*before, panels, steps, pad(bias, (0, len(steps) - len(bias))).numpy())
        self._outputs = len(weight)

    def forward(self, inputs: Tensor) -> Tensor:
        *batch, width = inputs.shape
        tokens = np.ascontiguousarray(inputs.numpy().reshape(-1, width))
        if width % WIDE:
            tokens = np.pad(tokens, ((0, 0), (0, -width % WIDE)))
        rounded, outputs = room_to_round(len(tokens), self.packed), room_for_outputs(len(tokens), self.packed)
        with cores() as threads:
            share_out(apply_packed, _apply_in_parts, threads, self.packed, tokens, False, rounded, outputs)
        return torch.from_numpy(outputs[: len(tokens), : self._outputs].reshape(*batch, -1))


@njit(cache=True, nogil=True)
def apply_packed(
    layer: Packed, tokens: np.ndarray, gelu_first: bool, rounded: Rounded, outputs: np.ndarray, claims: np.ndarray,
    thread: int,
) -> None:  # fmt: skip
    """tokens: contiguous [tokens, inputs], filled to a multiple of `WIDE` inputs."""
    _round(layer, tokens, gelu_first, rounded, claims, thread)
    _multiply(layer, rounded, outputs, claims, thread)


@njit(cache=True, nogil=True, parallel=True)
def _apply_in_parts(
    layer: Packed, tokens: np.ndarray, gelu_first: bool, rounded: Rounded, outputs: np.ndarray, claims: np.ndarray
) -> None:
    for thread in prange(len(claims)):
        apply_packed(layer, tokens, gelu_first, rounded, outputs, claims, np.int64(thread))


@njit(inline="always")
def _gelu(values: Any) -> Any:
    squares = multiply(values, values)
    # The fit holds up to 7, where the curve is already straight.
    under = maximum(multiply(squares, splat(np.float32(-1), WIDE)), splat(np.float32(-49), WIDE))
    slope = fma(under, splat(np.float32(_GELU[2]), WIDE), splat(np.float32(-_GELU[1]), WIDE))
    slope = fma(under, slope, splat(np.float32(_GELU[0]), WIDE))
    return divide(values, add(exp2(multiply(values, slope)), splat(np.float32(1), WIDE)))


@njit(nogil=True, error_model="numpy")
def _round(layer: Packed, tokens: np.ndarray, gelu: bool, rounded: Rounded, claims: np.ndarray, thread: int) -> None:
    (levels, weights, units), shifts, factors = rounded, layer.shifts, layer.factors
    (count, width), row, runs = tokens.shape, np.zeros(len(shifts), np.float32), len(shifts) // _RUN
    middle, steps = splat(np.float32(MIDDLE + 0.5), WIDE), np.empty(runs, np.float32)
    heaviest = (2**15 - 1) // runs  # so that the weighed sum of all runs fits 32 bits
    for token in claim_jobs(claims, thread, count, 4):
        for at in range(0, width, WIDE):
            values = load(tokens, token * width + at, WIDE)
            values = _gelu(values) if gelu else values
            store(row, at, fma(values, load(factors, at, WIDE), load(shifts, at, WIDE)))
        for run in range(runs):
            steps[run] = np.float32(1) / largest_scale(row, run * _RUN, _RUN, ROW_LIMITS, WIDE)
        units[token] = unit = steps.max() / np.float32(heaviest - 1)
        for run in range(runs):
            weight = np.int32(steps[run] / unit) + 1
            weights[token * runs + run], steps[run] = weight * WEIGHT, np.float32(1) / (np.float32(weight) * unit)
        for run in range(runs):
            scale = splat(steps[run], WIDE)
            for at in range(run * _RUN, (run + 1) * _RUN, WIDE):
                store(levels, token * len(row) + at, to_bytes(fma(load(row, at, WIDE), scale, middle)))


@njit(nogil=True, error_model="numpy")
def _multiply(layer: Packed, rounded: Rounded, outputs: np.ndarray, claims: np.ndarray, thread: int) -> None:
    """A job is a block of tokens against one panel."""
    (levels, weights, units), panels, (tokens, width) = rounded, layer.panels, outputs.shape
    rows, runs, run_bytes = levels.view(np.int32), panels.shape[1], panels.strides[1]
    panels_at, blocks = np.int64(panels.ctypes.data), -(-tokens * runs * _RUN // _CACHED_BYTES)
    for job in claim_jobs(claims, thread, blocks * len(panels), 1):
        block, panel = divmod(job, len(panels))
        first, end = tokens // 4 * block // blocks * 4, tokens // 4 * (block + 1) // blocks * 4
        lines, ahead = -(-run_bytes // (16 * max(end - first, 4))), panels_at + (panel + 1) * runs * run_bytes
        for token in range(first, end, 4):
            w = x = y = z = splat(np.int32(0), LANES)
            for run in range(runs):
                for _ in range(lines):  # the next panel arrives while this one is used
                    prefetch(ahead)
                    ahead += 64
                at, start = token * runs + run, (panel * runs + run) * (_WORDS + 1) * LANES
                a, b, c, d = four_byte_rows(rows, at * _WORDS, runs * _WORDS, panels, start, _WORDS)
                w = add(w, weighed(a, splat(item(weights, at), LANES)))
                x = add(x, weighed(b, splat(item(weights, at + runs), LANES)))
                y = add(y, weighed(c, splat(item(weights, at + 2 * runs), LANES)))
                z = add(z, weighed(d, splat(item(weights, at + 3 * runs), LANES)))
            step, added = load(layer.steps, panel * LANES, LANES), load(layer.bias, panel * LANES, LANES)
            sums = w, x, y, z
            for n in range(4):
                scale = multiply(step, splat(item(units, token + n), LANES))
                store(outputs, (token + n) * width + panel * LANES, fma(to_floats(sums[n]), scale, added))
