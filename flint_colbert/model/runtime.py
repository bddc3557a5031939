"""A backbone made ready for inference on one device, at one precision."""

import torch
from torch import Tensor, nn

from flint_colbert.errors import FlintError, first_line, require_choice
from flint_colbert.model.network import Architecture, Network, run_backbone
from flint_colbert.model.tokens import Tokens

PRECISIONS = ("auto", "float32", "bfloat16", "float16")

_NARROWEST_WORTH_HALVING = 256
# A CPU is fastest while a batch's activations stay in its cache.
_BATCH_TOKENS = {"cpu": 1280, "other": 32768}


def choose_device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise FlintError(f"the device {device} cannot be used: {first_line(error)}") from None


def batch_tokens(device: torch.device) -> int:
    return _BATCH_TOKENS.get(device.type, _BATCH_TOKENS["other"])


def choose_precision(precision: str, architecture: Architecture, device: torch.device) -> str:
    """Resolve "auto" to half precision where the hardware computes in it, and to float32 elsewhere."""
    require_choice("precision", precision, PRECISIONS)
    config = architecture.config
    if precision != "auto":
        return precision
    if config.hidden_size < _NARROWEST_WORTH_HALVING:
        return "float32"
    if device.type == "cuda":
        if config.model_type == "bert":
            return "float16"
        # ModernBERT's activations can pass float16's range.
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"


def choose_attention(precision: str, architecture: Architecture, device: torch.device) -> str:
    # torch's fused CPU attention is slow in half precision, and BERT's window keeps the plain one small.
    plain = device.type == "cpu" and precision != "float32" and architecture.config.model_type == "bert"
    return "eager" if plain else "sdpa"


class Runtime:
    """Called with a batch, returns its token states [batch, tokens, width] at this precision."""

    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        dtype = getattr(torch, precision)
        self._backbone = network.architecture.build(choose_attention(precision, network.architecture, device))
        weights = {name: weight.to(device, dtype) for name, weight in network.backbone.state_dict().items()}
        self._backbone.load_state_dict(weights, assign=True)
        self._backbone.to(device).eval().requires_grad_(False)
        if device.type == "cpu" and _can_pack(dtype):
            _pack_linear_layers(self._backbone)

    def __call__(self, tokens: Tokens) -> Tensor:
        return run_backbone(self._backbone, tokens)


class _PackedLinear(nn.Module):
    """A linear layer whose weight is laid out once for oneDNN's kernels, instead of at every call."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 256)
        self._bias = None if layer.bias is None else layer.bias.detach()

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return outputs


def _can_pack(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _pack_linear_layers(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.Linear):
                setattr(parent, name, _PackedLinear(child))
