"""Texts in, a fixed number of unit vectors out."""

import threading
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flint_colbert.data.text import check_texts
from flint_colbert.folders import StrPath, absolute, new_folder, require_free
from flint_colbert.model.checkpoint import load_network, write_checkpoint
from flint_colbert.model.maxsim import score_all, stack
from flint_colbert.model.network import Network, Reading
from flint_colbert.model.runtime import Runtime, batch_tokens, choose_device, require_precision
from flint_colbert.model.settings import Budget, Settings, Side
from flint_colbert.model.source import lasting_name
from flint_colbert.model.thinning import FEWEST_LEFT
from flint_colbert.model.tokens import Tokens
from flint_colbert.model.windows import encode_in_windows
from flint_colbert.progress import Advance


class Encoder:
    """A network frozen for inference. Threads can share one."""

    def __init__(
        self,
        network: Network,
        name: str | None = None,
        precision: str = "float32",
        device: str | torch.device | None = None,
    ) -> None:
        self.name = name
        self.device = choose_device(device)
        require_precision(precision, self.device)
        self.asked_precision, self._loading = precision, threading.Lock()
        self._loaded: Runtime | None = None
        self.network = network.eval()
        for part in network.children():
            if part is not network.backbone:  # the runtime holds the backbone's copy on the device
                part.to(self.device)

    @classmethod
    def from_pretrained(
        cls,
        name: StrPath,
        *,
        vectors: Budget | None = None,
        query_maxlen: int | None = None,
        doc_maxlen: int | None = None,
        precision: str = "float32",
        device: str | torch.device | None = None,
    ) -> "Encoder":
        """Load a folder or a hub name. A plain ColBERT checkpoint is pooled with 32 anchors."""
        network = load_network(name, vectors=vectors, query_maxlen=query_maxlen, doc_maxlen=doc_maxlen)
        return cls(network, lasting_name(name), precision, device)

    def save_pretrained(self, path: StrPath) -> None:
        """Write a checkpoint to a new or empty folder."""
        with new_folder(path) as folder:
            write_checkpoint(self.network, folder)
        self.name = self.name or lasting_name(path)

    def boosting(self, boost: bool) -> "Encoder":
        """This encoder, or if it has the other `Settings.boost`, a twin on the same weights."""
        if boost == self.settings.boost:
            return self
        twin = copy(self)
        twin.network = copy(self.network)
        twin.network.configure(replace(self.settings, boost=boost))
        return twin

    @property
    def settings(self) -> Settings:
        return self.network.settings

    @cached_property
    def fingerprint(self) -> str:
        return self.network.fingerprint()

    @property
    def precision(self) -> str:
        """What the backbone computes in, with "auto" resolved."""
        return self._runtime.precision

    @cached_property
    def states(self) -> Callable[[Tokens], Tensor]:
        """The backbone: a batch to its token states, [batch, tokens, width]."""
        return self._runtime

    @property
    def _runtime(self) -> Runtime:
        with self._loading:  # `cached_property` would load a copy for each waiting thread
            self._loaded = self._loaded or Runtime(self.network, self.asked_precision, self.device)
            return self._loaded

    def encode_queries(self, texts: Iterable[str]) -> Tensor:
        """Returns float32 [texts, vectors, dim] on the CPU. Unpooled queries are filled with zeros."""
        return self._stacked(texts, "query")

    def encode_documents(self, texts: Iterable[str]) -> Tensor:
        """Returns float32 [texts, vectors, dim] on the CPU. Unpooled documents repeat their first vector."""
        return self._stacked(texts, "document")

    def rerank(self, query: str, texts: Iterable[str]) -> list[tuple[int, float]]:
        """Returns (position in `texts`, score) for every text, best first."""
        scores = score_all(self.encode([query], "query"), self.encode(texts, "document"))[0].tolist()
        return sorted(enumerate(scores), key=lambda pair: -pair[1])

    def encode(
        self, texts: Iterable[str], side: Side, maxlen: int | None = None, advance: Advance | None = None
    ) -> list[Tensor]:
        """Returns float32 [vectors, dim] for each text, on the CPU."""
        network, budget, maxlen = self.network, batch_tokens(self.device), maxlen or self.settings.maxlen(side)
        most, room = network.tokenizer.room(side, maxlen), network.tokenizer.room(side)
        pieces = [text[:most] for text in network.tokenizer.split(check_texts(texts, side))]
        short, long = [text for text in pieces if len(text) <= room], [text for text in pieces if len(text) > room]
        windowed = []
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for vectors in encode_in_windows(network, partial(self._states, side=side), long, side, budget):
                windowed.append(vectors.cpu())
                if advance:
                    advance(1)
        whole = network.map_batches(partial(self.encode_tokens, side=side), short, side, budget, advance, maxlen=maxlen)
        results = iter(whole), iter(windowed)
        return [next(results[len(text) > room]) for text in pieces]

    def encode_tokens(self, tokens: Tokens, side: Side) -> list[Tensor]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            on_cpu, (states, tokens) = self.device.type == "cpu", self._states(tokens, side)
            if on_cpu or side == "query":
                # BLAS rounds by the shape of the batch, and an anchor pick can turn on the last bit.
                vectors = [self.network.pool(one[None].float(), tokens.row(n), side)[0] for n, one in enumerate(states)]
            else:
                vectors = self.network.pool(states.float(), tokens, side)
            return vectors if on_cpu else list(torch.cat(vectors).cpu().split([len(text) for text in vectors]))

    def read(self, texts: Iterable[str], side: Side, advance: Advance | None = None) -> list[Reading]:
        """What the pooler is given of each text's first window. For anchors: token vectors, and their rarities."""
        network = self.network

        def work(tokens: Tokens) -> list[Reading]:
            states, tokens = self._states(tokens, side)
            read = (network.read(one[None].float(), tokens.row(n), side) for n, one in enumerate(states))
            return [(values.cpu(), weights.cpu()) for values, weights in read]

        with torch.no_grad():
            pieces = network.tokenizer.split(check_texts(texts, side))
            return network.map_batches(work, pieces, side, batch_tokens(self.device), advance)

    def _states(self, tokens: Tokens, side: Side) -> tuple[Tensor, Tokens]:
        """A batch's token states, and its tokens as they are to be pooled."""
        if side == "document":
            return self.states(tokens), tokens
        if self.device.type != "cpu":
            return self._runtime.steadily(tokens), tokens
        if self.settings.pooler == "anchor" and tokens.ids.shape[1] > FEWEST_LEFT and self._runtime.thinner:
            return self._runtime.thinner(tokens)
        return self.states(tokens), tokens

    def _stacked(self, texts: Iterable[str], side: Side) -> Tensor:
        if vectors := self.encode(texts, side):
            return stack(vectors, side)
        count = self.settings.vectors
        return torch.empty(0, 0 if count == "all" else count, self.settings.dim)


def convert(source: StrPath, out: StrPath, vectors: Budget | None = None, **lengths: Any) -> Path:
    """Save `source` as a FLINT checkpoint at `out`. `lengths` are `query_maxlen` and `doc_maxlen`."""
    require_free(out)
    Encoder.from_pretrained(source, vectors=vectors, device="cpu", **lengths).save_pretrained(out)
    return absolute(out)
