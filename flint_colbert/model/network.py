"""Backbone, pooler and projection: the one model behind training, the plugin and our own classes."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
import xxhash
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.overrides import TorchFunctionMode

from flint_colbert.errors import FlintError
from flint_colbert.model.anchor import pool_anchors
from flint_colbert.model.baselines import MeanPooler, PositionMixer
from flint_colbert.model.bert import LeanBert
from flint_colbert.model.latent import LatentPooler
from flint_colbert.model.settings import WHOLE, Settings, Side
from flint_colbert.model.tokens import Tokenizer, Tokens
from flint_colbert.progress import Advance

# What one window gives to the pooling of its text: vectors with their rarities, or a pooler's partial result.
Reading = tuple[Tensor, Tensor]

_building = threading.Lock()  # transformers patches torch while it builds a model


class _WithoutWeights(TorchFunctionMode):
    """Layers get buffers but no weights. accelerate's `init_empty_weights` would do that to every thread's layers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (nn.init.kaiming_uniform_, nn.init.uniform_) and kwargs["tensor"].is_meta:
            return kwargs["tensor"]  # filling nothing would import sympy, which takes most of a second
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


@dataclass(frozen=True)
class Architecture:
    """A backbone without its weights."""

    config: Any
    tokenizer: Any
    # Saved again byte for byte: what transformers 5 writes, transformers 4 does not always read.
    files: dict[str, bytes]

    @property
    def window(self) -> int:
        return int(self.config.max_position_embeddings)

    def require_readable(self, name: str, tokens: int) -> None:
        if tokens > self.window:
            raise FlintError(f"{name} is {tokens}, but the backbone reads {self.window} tokens at most")

    def build(self, attention: str = "sdpa", training: bool = False) -> nn.Module:
        """A backbone whose weights are yet to be assigned."""
        if self.config.model_type == "bert" and not training:
            with _WithoutWeights():
                return LeanBert(self.config)
        options = {"add_pooling_layer": False} if self.config.model_type == "bert" else {}
        config = type(self.config).from_dict(self.config.to_dict())
        with _building, _WithoutWeights():
            model: nn.Module = transformers.AutoModel.from_config(
                config, attn_implementation=attention, dtype=torch.float32, trust_remote_code=False, **options
            )
        return model


def run_backbone(backbone: nn.Module, tokens: Tokens) -> Tensor:
    """Token states, [batch, tokens, width]."""
    states: Tensor = backbone(input_ids=tokens.ids, attention_mask=tokens.attended.long())[0]
    return states


class Network(nn.Module):
    def __init__(self, architecture: Architecture, settings: Settings, backbone: nn.Module) -> None:
        super().__init__()
        width = architecture.config.hidden_size
        self.architecture = architecture
        self.configure(settings)
        self.backbone = backbone
        self.pooler = _make_pooler(settings, width)
        self.linear = nn.Linear(width, settings.dim, bias=settings.projection_bias)
        self.doc_linear = nn.Linear(width, settings.dim, bias=False) if settings.doc_projection else None

    def configure(self, settings: Settings) -> None:
        """Take on settings that these weights fit."""
        self.settings = settings
        self.tokenizer = Tokenizer(self.architecture.tokenizer, settings, self.architecture.window)

    @property
    def device(self) -> torch.device:
        return self.linear.weight.device

    def longest(self, side: Side) -> int:
        """The most tokens of a text that can be read."""
        mixes = (self.settings.pooler, side) == ("constbert", "document")
        return self.settings.positions if mixes else WHOLE

    def forward(self, texts: Sequence[str], side: Side, budget: int, maxlen: int, frozen: bool = False) -> list[Tensor]:
        """Unit vectors [vectors, dim] for each text, with gradients. `frozen` keeps them from the backbone."""

        def encode(tokens: Tokens) -> list[Tensor]:
            with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
                states = run_backbone(self.backbone, tokens)
            return self.pool(states, tokens, side)

        pieces, maxlen = self.tokenizer.split(texts), min(maxlen, self.longest(side))
        return self.map_batches(encode, pieces, side, budget, maxlen=maxlen, mixed=True)

    def map_batches(
        self,
        work: Callable[[Tokens], list[Any]],
        texts: Sequence[np.ndarray],
        side: Side,
        budget: int,
        advance: Advance | None = None,
        **options: Any,
    ) -> list[Any]:
        """Run `work` on batches of similar length, and return its results in order. `texts` are word pieces.

        `advance` hears of `len(texts)` in all, shared out by tokens, since the longest texts go first.
        """
        results: dict[int, Any] = {}
        batches = list(self.tokenizer.batches(texts, side, budget, **options))
        total = sum(tokens.ids.numel() for _, tokens in batches)
        for positions, tokens in batches:
            results.update(zip(positions, work(tokens.to(self.device)), strict=True))
            if advance:
                advance(len(texts) * tokens.ids.numel() / total)
        return [results[position] for position in range(len(texts))]

    def pool(self, states: Tensor, tokens: Tokens, side: Side) -> list[Tensor]:
        """states: [batch, tokens, width]; returns unit vectors [vectors, dim] for each text."""
        if pooler := self._learned(side):
            return list(self.project(pooler(states, tokens.attended, side), side))
        counts = tokens.kept.sum(dim=1).tolist()
        return self.pool_tokens(side, *(list(joined.split(counts)) for joined in self.read(states, tokens, side)))

    def read(self, states: Tensor, tokens: Tokens, side: Side) -> Reading:
        if pooler := self._learned(side):
            return pooler.read(states, tokens.attended, side)
        rarities = self.tokenizer.rarities.to(states.device)[tokens.ids[tokens.kept]]
        return self.project(states, side)[tokens.kept], rarities

    def pool_readings(self, windows: list[Reading], side: Side) -> Tensor:
        """What `pool` would give if one text's `windows` were one."""
        values, weights = (torch.cat(parts) for parts in zip(*windows, strict=True))
        if pooler := self._learned(side):
            return self.project(pooler.finish((values * weights.softmax(dim=0)).sum(dim=0)[None], side), side)[0]
        return self.pool_tokens(side, [values], [weights])[0]

    def _learned(self, side: Side) -> Any:
        return None if (self.settings.pooler, side) == ("constbert", "query") else self.pooler

    def pool_tokens(self, side: Side, vectors: list[Tensor], rarities: list[Tensor] | None = None) -> list[Tensor]:
        """Each text's token vectors, as a pooler without weights leaves them."""
        if self.settings.pooler != "anchor":
            return vectors
        return pool_anchors(vectors, int(self.settings.vectors), rarities, side if self.settings.boost else None)

    def project(self, states: Tensor, side: Side) -> Tensor:
        linear = self.doc_linear if side == "document" and self.doc_linear is not None else self.linear
        return normalize(linear(states).float(), dim=-1)

    def with_new_pooler(self, **changes: Any) -> "Network":
        """A network on the same backbone whose pooler is untrained and whose projection starts as this one's."""
        network = Network(self.architecture, replace(self.settings, **changes), self.backbone)
        network.linear.load_state_dict(self.linear.state_dict())
        return network.to(self.device)

    def fingerprint(self) -> str:
        """A digest of the weights and vocabulary, the same in every layout that they are stored in."""
        digest = xxhash.xxh3_128()
        for name, weight in sorted(self.state_dict().items()):
            digest.update(f"{name}{list(weight.shape)}".encode())
            digest.update(weight.detach().cpu().contiguous().numpy().data)
        vocabulary = self.architecture.tokenizer.get_vocab()
        digest.update("\n".join(sorted(vocabulary, key=vocabulary.get)).encode())
        return digest.hexdigest()


def _make_pooler(settings: Settings, width: int) -> nn.Module | None:
    if settings.pooler == "latent":
        return LatentPooler(width, int(settings.vectors), settings.heads, settings.feed_forward)
    if settings.pooler == "constbert":
        return PositionMixer(settings.positions, int(settings.vectors), settings.mix_padding)
    return MeanPooler() if settings.pooler == "single" else None
