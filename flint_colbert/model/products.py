"""Matrix products through oneDNN, where torch has it for this CPU."""

import torch
from torch import Tensor, nn

# torch sends float32 products to MKL, which on AMD's CPUs runs at a third of oneDNN's speed.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def dot_products(rows: Tensor, others: Tensor) -> Tensor:
    """rows: [..., dim]; others: [n, dim]; returns [..., n]."""
    if rows.is_cpu and _supports(rows.dtype) and not (rows.requires_grad or others.requires_grad):
        return _linear(rows, others.contiguous(), None)
    return rows @ others.T


def pack_linear_layers(model: nn.Module) -> None:
    """Make a model faster for inference, and unfit for anything else."""
    for parent, name, layer in linear_layers(model):
        if layer.weight.is_cpu and _supports(layer.weight.dtype):
            setattr(parent, name, _PackedLinear(layer))


def linear_layers(model: nn.Module) -> list[tuple[nn.Module, str, nn.Linear]]:
    """Each linear layer, after the module that holds it and its name there."""
    children = ((parent, name, child) for parent in model.modules() for name, child in parent.named_children())
    return [(parent, name, child) for parent, name, child in children if isinstance(child, nn.Linear)]


class _PackedLinear(nn.Module):
    """A linear layer whose weight is laid out for oneDNN's kernels once, instead of at every call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 256)
        self._bias = None if layer.bias is None else layer.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        return _linear(inputs, self._weight, self._bias)


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs


def _supports(dtype: torch.dtype) -> bool:
    if dtype == torch.bfloat16:
        return HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return HAS_ONEDNN and dtype == torch.float32
