"""Linear layers in 8-bit integers, on oneDNN's kernels.

Each token is scaled by its own range, so its result never depends on the batch. The few channels that dwarf
the rest in a BERT are first centred and shrunk, and the weights take up the difference (SmoothQuant, Xiao et al.).
"""

from collections.abc import Callable

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

from flint_colbert.model.products import linear_layers

# AVX2 adds pairs of products in 16 bits, which 8-bit weights would overflow. Every CPU gets the same levels.
_WEIGHT_LEVELS = 63
_SMOOTHING = 0.35  # the share of a channel's range that moves into the weights
_NO_OFFSET = torch.zeros(1, dtype=torch.long)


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
        levels, steps, sums = _round_weights(weight.numpy(), shrink.numpy())
        self._weight = torch.ops.onednn.qlinear_prepack(torch.from_numpy(levels), [256, layer.in_features])
        self._steps = torch.from_numpy(steps)
        self._before, self._after = (centre.numpy(), (1 / shrink).numpy()), (sums, bias.numpy())

    def forward(self, inputs: Tensor) -> Tensor:
        levels, lows, steps = _round_tokens(inputs.flatten(0, -2).contiguous().numpy(), *self._before)
        outputs: Tensor = torch.ops.onednn.qlinear_pointwise.default(
            torch.from_numpy(levels), 1.0, 0, self._weight, self._steps, _NO_OFFSET, None,
            1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        _restore(outputs.numpy(), lows, steps, *self._after)
        return outputs.view(*inputs.shape[:-1], -1)


@njit(cache=True, nogil=True, fastmath=True)
def _span(values: np.ndarray) -> tuple[np.float32, np.float32]:
    """The least and the greatest, compared as integers of the same order, which LLVM vectorises."""
    bits = values.view(np.int32)
    low, high = np.int32(2**31 - 1), np.int32(-(2**31))
    for n in range(len(bits)):
        ordered = np.int32(bits[n] ^ ((bits[n] >> 31) & 0x7FFFFFFF))
        low, high = min(low, ordered), max(high, ordered)
    low, high = np.int32(low ^ ((low >> 31) & 0x7FFFFFFF)), np.int32(high ^ ((high >> 31) & 0x7FFFFFFF))
    return np.int32(low).view(np.float32), np.int32(high).view(np.float32)


@njit(cache=True, nogil=True, fastmath=True)
def _round_weights(weight: np.ndarray, shrink: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Levels [outputs, inputs], with each output's step and the sum of its rounded weights."""
    levels, row = np.empty(weight.shape, np.int8), np.empty_like(shrink)
    steps, sums = np.empty(len(weight), np.float32), np.empty(len(weight), np.float32)
    for output in range(len(weight)):
        for n in range(len(row)):
            row[n] = weight[output, n] * shrink[n]
        low, high = _span(row)
        step, total = np.float32(max(-low, high, 1e-20) / _WEIGHT_LEVELS), 0
        for n in range(len(row)):
            level = np.int32(np.rint(row[n] / step))
            levels[output, n] = level
            total += int(level)
        steps[output], sums[output] = step, total * step
    return levels, steps, sums


@njit(cache=True, nogil=True, fastmath=True)
def _round_tokens(
    inputs: np.ndarray, centre: np.ndarray, factors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bytes [tokens, inputs], with the value of each token's 0 and the size of its step."""
    levels, row = np.empty(inputs.shape, np.uint8), np.empty_like(centre)
    lows, steps = np.empty(len(inputs), np.float32), np.empty(len(inputs), np.float32)
    for token in range(len(inputs)):
        for n in range(len(row)):
            row[n] = (inputs[token, n] - centre[n]) * factors[n]
        low, high = _span(row)
        step = np.float32(max(high - low, 1e-20) / 255)
        for n in range(len(row)):
            levels[token, n] = np.int32((row[n] - low) / step + np.float32(0.5))
        lows[token], steps[token] = low, step
    return levels, lows, steps


@njit(cache=True, nogil=True, fastmath=True)
def _restore(outputs: np.ndarray, lows: np.ndarray, steps: np.ndarray, sums: np.ndarray, bias: np.ndarray) -> None:
    for token in range(len(outputs)):
        row, low, step = outputs[token], lows[token], steps[token]
        for n in range(len(row)):
            row[n] = row[n] * step + low * sums[n] + bias[n]
