"""Linear layers in 8-bit integers.

Each run of a token's channels has a scale of its own, so its result never depends on the batch. The few channels
that dwarf the rest in a BERT are first centred and shrunk, and the weights take up the difference (SmoothQuant, Xiao
et al.).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import njit, prange
from numba.core.cpu_options import ParallelOptions
from torch import Tensor, nn
from torch.nn.functional import pad

from flint_colbert.kernels.byte_dots import MIDDLE, ROW_LIMITS, WEIGHT, four_byte_rows, largest_scale, pack_columns
from flint_colbert.kernels.cores import cores, share_out
from flint_colbert.kernels.float_dots import aligned_rows
from flint_colbert.kernels.jobs import claim_jobs, new_claims
from flint_colbert.kernels.simd import (
    LANES,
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
        self._outputs = len(weight)
        self._before = pad(-centre / shrink, filling).numpy(), pad(1 / shrink, filling).numpy()
        self._weights = panels, steps, pad(bias, (0, len(steps) - len(bias))).numpy()

    def forward(self, inputs: Tensor) -> Tensor:
        *batch, width = inputs.shape
        tokens = np.ascontiguousarray(inputs.numpy().reshape(-1, width))
        if width % LANES:
            tokens = np.pad(tokens, ((0, 0), (0, -width % LANES)))
        with cores() as threads:
            return torch.from_numpy(self.apply_to(tokens, threads).reshape(*batch, -1))

    def apply_to(self, tokens: np.ndarray, threads: int, gelu_first: bool = False) -> np.ndarray:
        """tokens: contiguous [tokens, inputs], filled to a multiple of `LANES` inputs."""
        outputs = aligned_rows(len(tokens) + -len(tokens) % 4, len(self._weights[1]))  # multiplied four at a time
        share_out(_apply, _apply_in_parts, threads, tokens, gelu_first, *self._before, *self._weights, outputs)
        return outputs[: len(tokens), : self._outputs]


@njit(cache=True, nogil=True)
def _rounded(tokens: int, runs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.empty((tokens, runs * _RUN), np.uint8), np.zeros((tokens, runs), np.int32), np.zeros(tokens, np.float32)


@njit(cache=True, nogil=True)
def _apply(
    tokens: np.ndarray, gelu: bool, shifts: np.ndarray, factors: np.ndarray, panels: np.ndarray,
    panel_steps: np.ndarray, bias: np.ndarray, outputs: np.ndarray, claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    levels, weights, units = _rounded(len(outputs), panels.shape[1])
    _round_part(tokens, gelu, shifts, factors, levels, weights, units, claims, thread)
    _multiply_part(levels, weights, units, panels, panel_steps, bias, outputs, new_claims(1), 0)


# Every token must be rounded before any is multiplied. Numba would empty a plain dict of options at its first use.
@njit(cache=True, nogil=True, parallel=ParallelOptions({"fusion": False}))
def _apply_in_parts(
    tokens: np.ndarray, gelu: bool, shifts: np.ndarray, factors: np.ndarray, panels: np.ndarray,
    panel_steps: np.ndarray, bias: np.ndarray, outputs: np.ndarray, claims: np.ndarray,
) -> None:  # fmt: skip
    levels, weights, units = _rounded(len(outputs), panels.shape[1])
    products = new_claims(len(claims))
    for thread in prange(len(claims)):
        _round_part(tokens, gelu, shifts, factors, levels, weights, units, claims, np.int64(thread))
    for thread in prange(len(claims)):
        _multiply_part(levels, weights, units, panels, panel_steps, bias, outputs, products, np.int64(thread))


@njit(inline="always")
def _gelu(values: Any) -> Any:
    squares = multiply(values, values)
    # The fit holds up to 7, where the curve is already straight.
    under = maximum(multiply(squares, splat(np.float32(-1), LANES)), splat(np.float32(-49), LANES))
    slope = fma(under, splat(np.float32(_GELU[2]), LANES), splat(np.float32(-_GELU[1]), LANES))
    slope = fma(under, slope, splat(np.float32(_GELU[0]), LANES))
    return divide(values, add(exp2(multiply(values, slope)), splat(np.float32(1), LANES)))


@njit(cache=True, nogil=True)
def _round_part(
    tokens: np.ndarray, gelu: bool, shifts: np.ndarray, factors: np.ndarray, levels: np.ndarray, weights: np.ndarray,
    units: np.ndarray, claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    """Fill `levels` with bytes. One level of a run is its token's unit times its weight, a whole number."""
    (count, width), row, runs = tokens.shape, np.zeros(levels.shape[1], np.float32), weights.shape[1]
    middle, steps = splat(np.float32(MIDDLE + 0.5), 32), np.empty(runs, np.float32)
    heaviest = (2**15 - 1) // runs  # so that the weighed sum of all runs fits 32 bits
    for token in claim_jobs(claims, thread, count, 4):
        for at in range(0, width, LANES):
            values = load(tokens, token * width + at, LANES)
            values = _gelu(values) if gelu else values
            store(row, at, fma(values, load(factors, at, LANES), load(shifts, at, LANES)))
        for run in range(runs):
            steps[run] = np.float32(1) / largest_scale(row, run * _RUN, _RUN, ROW_LIMITS)
        units[token] = unit = steps.max() / np.float32(heaviest - 1)
        for run in range(runs):
            weight = np.int32(steps[run] / unit) + 1
            weights[token, run], steps[run] = weight * WEIGHT, np.float32(1) / (np.float32(weight) * unit)
        for run in range(runs):
            scale = splat(steps[run], 32)
            for at in range(run * _RUN, (run + 1) * _RUN, 32):
                store(levels, token * len(row) + at, to_bytes(fma(load(row, at, 32), scale, middle)))


@njit(cache=True, nogil=True)
def _multiply_part(
    levels: np.ndarray, weights: np.ndarray, units: np.ndarray, panels: np.ndarray, panel_steps: np.ndarray,
    bias: np.ndarray, outputs: np.ndarray, claims: np.ndarray, thread: int,
) -> None:  # fmt: skip
    """A job is a block of tokens against one panel."""
    (tokens, runs), width, rows = weights.shape, outputs.shape[1], levels.view(np.int32)
    panels_at, run_bytes = np.int64(panels.ctypes.data), panels.strides[1]
    blocks = -(-levels.size // _CACHED_BYTES)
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
            step, added = load(panel_steps, panel * LANES, LANES), load(bias, panel * LANES, LANES)
            sums = w, x, y, z
            for n in range(4):
                scale = multiply(step, splat(item(units, token + n), LANES))
                store(outputs, (token + n) * width + panel * LANES, fma(to_floats(sums[n]), scale, added))
