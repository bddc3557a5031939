"""A backbone made ready for inference on one device, at one precision."""

from functools import cached_property, partial

import torch
from torch import Tensor

from flint_colbert.errors import FlintError, first_line, require_choice
from flint_colbert.kernels.simd import cpu_features
from flint_colbert.model.bert import LeanBert
from flint_colbert.model.graphs import Graphs
from flint_colbert.model.int8 import quantise_linear_layers
from flint_colbert.model.network import Architecture, Network, run_backbone
from flint_colbert.model.products import pack_linear_layers
from flint_colbert.model.thinning import Thinner
from flint_colbert.model.tokens import Tokens

PRECISIONS = ("auto", "float32", "bfloat16", "float16", "int8")

_NARROWEST_WORTH_ROUNDING = 256
_LEAST_INT8_COSINE = 0.995
_CALIBRATION = (
    "In 1911 the harbour froze, and for six weeks no ship left. Why do some cells divide faster than others? "
    "Dr. Osei's trial (n = 240) found a 12% drop in blood pressure; the index was rebuilt overnight."
)
_TRIAL = "which novel has a lighthouse keeper who writes to his sister about migrating birds"
# A CPU is fastest while a batch's activations stay in its cache.
_BATCH_TOKENS = {"cpu": 1280, "other": 32768}
_STEADY_TOKENS = 256  # a GPU encodes this many in about the time of one short query


def choose_device(device: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise FlintError(f"the device {device} cannot be used: {first_line(error)}") from None


def batch_tokens(device: torch.device) -> int:
    return _BATCH_TOKENS.get(device.type, _BATCH_TOKENS["other"])


def has_int8(device: torch.device) -> bool:
    return device.type == "cpu" and "avx2" in cpu_features()


def _int8_is_fastest(device: torch.device) -> bool:
    """AMX's tiles multiply bfloat16 at many times the rate of the vector registers that our kernels use."""
    return has_int8(device) and not torch.cpu.get_capabilities().get("amx_bf16")


def require_precision(precision: str, device: torch.device) -> None:
    require_choice("precision", precision, PRECISIONS)
    if precision == "int8" and not has_int8(device):
        raise FlintError(f"int8 needs an x86 CPU with AVX2, and the device is {device}; choose another precision")


def _is_wide(architecture: Architecture) -> bool:
    return bool(architecture.config.hidden_size >= _NARROWEST_WORTH_ROUNDING)


def choose_precision(precision: str, architecture: Architecture, device: torch.device) -> str:
    """Resolve "auto" to half precision where the hardware computes in it, and to float32 elsewhere."""
    if precision != "auto":
        return precision
    if not _is_wide(architecture):
        return "float32"
    if device.type == "cuda":
        if architecture.config.model_type == "bert":
            return "float16"
        # ModernBERT's activations can pass float16's range.
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    in_use = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return "bfloat16" if in_use and torch.cpu._is_avx512_bf16_supported() else "float32"


def choose_attention(precision: str, tokens: int, device: torch.device) -> str:
    """torch's fused CPU attention is slow in half precision; the plain one's memory grows with `tokens` squared."""
    return "eager" if device.type == "cpu" and precision.endswith("16") and tokens <= 512 else "sdpa"


class Runtime:
    """Called with a batch, returns its token states [batch, tokens, width].

    On x86, "auto" tries int8, and keeps it if these weights bear it.
    """

    def __init__(self, network: Network, precision: str, device: torch.device) -> None:
        self._network, self._device = network, device
        architecture = network.architecture
        chosen = choose_precision(precision, architecture, device)
        on_trial = precision == "auto" and _is_wide(architecture) and _int8_is_fastest(device)
        self._load("float32" if on_trial or chosen == "int8" else chosen)
        if chosen == "int8":
            self._quantise()
        elif on_trial:
            exact = self._vectors(_TRIAL)
            self._quantise()
            if not (self._vectors(_TRIAL) * exact).sum(dim=-1).mean() >= _LEAST_INT8_COSINE:
                self._load(chosen)
        pack_linear_layers(self._backbone)
        run = partial(run_backbone, self._backbone)
        self._small = Graphs(run, device) if device.type == "cuda" and isinstance(self._backbone, LeanBert) else run

    def __call__(self, tokens: Tokens) -> Tensor:
        return run_backbone(self._backbone, tokens)

    @cached_property
    def thinner(self) -> Thinner | None:
        """For a BERT, unless it computes in float32 or its weights do not bear thinning."""
        if self.precision == "float32" or not isinstance(self._backbone, LeanBert):
            return None
        thinner = Thinner(self._network, self._backbone)
        return thinner if thinner.is_faithful(self._query(_CALIBRATION)) else None

    def steadily(self, tokens: Tokens) -> Tensor:
        """The same on a GPU, whose kernels round by the shape of a batch: each width is run in one small shape."""
        count, width = tokens.ids.shape
        rows = max(1, _STEADY_TOKENS // width)
        filled = torch.arange(count + -count % rows, device=self._device).clamp_(max=count - 1)
        return torch.cat([self._small(tokens.rows(some)) for some in filled.split(rows)])[:count]

    def _load(self, precision: str) -> None:
        architecture, dtype = self._network.architecture, getattr(torch, precision)
        self._backbone = architecture.build(choose_attention(precision, architecture.window, self._device))
        weights = {name: weight.to(self._device, dtype) for name, weight in self._network.backbone.state_dict().items()}
        self._backbone.load_state_dict(weights, assign=True)
        if isinstance(self._backbone, LeanBert):
            self._backbone.join()
        self._backbone.to(self._device).eval().requires_grad_(False)
        self.precision = precision

    def _quantise(self) -> None:
        quantise_linear_layers(self._backbone, lambda: self._vectors(_CALIBRATION))
        if isinstance(self._backbone, LeanBert):
            self._backbone.fuse()
        self.precision = "int8"

    def _query(self, text: str) -> Tokens:
        tokenizer = self._network.tokenizer
        return next(tokenizer.batches(tokenizer.split([text]), "query", 1))[1]

    @torch.no_grad()
    def _vectors(self, text: str) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return self._network.project(self(self._query(text)), "query")
