"""Our encoder behind the interface of stock's `Checkpoint`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from colbert.infra.config import ColBERTConfig
from colbert.modeling.checkpoint import Checkpoint
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from flint_colbert.errors import FlintError, require_count
from flint_colbert.model.checkpoint import load_network
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.layouts import needs_plugin
from flint_colbert.model.network import Network
from flint_colbert.model.settings import Side
from flint_colbert.model.source import lasting_name
from flint_colbert.plugin.config import FlintConfig
from flint_colbert.progress import Advance


def choose_class(cls: type, name: Any = None, colbert_config: Any = None, *rest: Any, **options: Any) -> Any:
    """`Checkpoint.__new__`: a FLINT checkpoint or config gives a `FlintCheckpoint`."""
    return object.__new__(FlintCheckpoint if cls is Checkpoint and _is_flint(name, colbert_config) else cls)


def init_stock_model(
    stock: Callable[..., None], self: Any, name: Any = "bert-base-uncased", colbert_config: Any = None
) -> None:
    """`ColBERT.__init__`, which only token-level models reach."""
    if _is_flint(name, colbert_config):
        raise FlintError(f"{type(self).__name__} would drop the pooler of {name}; use Checkpoint, or flint train")
    stock(self, name, colbert_config or ColBERTConfig.load_from_checkpoint(name) or ColBERTConfig())
    self.colbert_config.checkpoint = self.colbert_config.checkpoint or name
    if not self.colbert_config.mask_punctuation:
        self.skiplist = {}


def _is_flint(name: Any, config: Any) -> bool:
    return isinstance(config, FlintConfig) or (name is not None and needs_plugin(name))


class FlintCheckpoint(Checkpoint):
    def __init__(self, name: Any, colbert_config: Any = None, verbose: int = 3) -> None:
        torch.nn.Module.__init__(self)
        config = FlintConfig.from_existing(colbert_config)
        self.name, self.colbert_config, self.verbose = str(name), config, verbose
        self.use_gpu = config.total_visible_gpus > 0
        device = "cuda" if self.use_gpu else "cpu"
        self.encoder = Encoder(_load(name, config), lasting_name(name), config.precision, device)
        config.adopt(self.encoder.settings)
        self.raw_tokenizer = self.encoder.network.architecture.tokenizer
        self.query_tokenizer, self.doc_tokenizer = (
            _Tokenizer(self.encoder, "query"),
            _Tokenizer(self.encoder, "document"),
        )
        self.advance: Advance | None = None  # told of each batch of documents
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.encoder.device

    def save(self, path: str) -> None:
        self.encoder.save_pretrained(path)

    def queryFromText(
        self,
        queries: Sequence[str],
        bsize: int | None = None,
        to_cpu: bool = False,
        context: Any = None,
        full_length_search: bool = False,
    ) -> Tensor:
        if context is not None:
            raise FlintError("FLINT takes no separate context; put it in the query's text")
        vectors = self.encoder.encode(queries, "query", self.query_tokenizer.maxlen(full_length_search))
        return self._placed(pad_sequence(vectors, batch_first=True), to_cpu)

    def docFromText(
        self,
        docs: Sequence[str],
        bsize: int | None = None,
        keep_dims: bool | str = True,
        to_cpu: bool = False,
        showprogress: bool = False,
        return_tokens: bool = False,
        pool_factor: int = 1,
        **pooling: Any,
    ) -> Any:
        if return_tokens or pool_factor != 1:
            raise FlintError("FLINT's vectors are already pooled, so return_tokens and pool_factor do not apply")
        vectors = self.encoder.encode(docs, "document", self.doc_tokenizer.maxlen(), self.advance)
        if keep_dims == "flatten":
            return self._stored(torch.cat(vectors)), [len(document) for document in vectors]
        shaped = self._documents(vectors, keep_dims, to_cpu)
        return (shaped,) if bsize else shaped  # as stock does

    def query(self, input_ids: Tensor, attention_mask: Tensor, to_cpu: bool = False) -> Tensor:
        return self._placed(pad_sequence(self._from_ids(input_ids, attention_mask, "query"), batch_first=True), to_cpu)

    def doc(self, input_ids: Tensor, attention_mask: Tensor, keep_dims: bool | str = True, to_cpu: bool = False) -> Any:
        return self._documents(self._from_ids(input_ids, attention_mask, "document"), keep_dims, to_cpu)

    def _from_ids(self, ids: Tensor, attended: Tensor, side: Side) -> list[Tensor]:
        tokens = self.encoder.network.tokenizer.from_ids(ids.cpu(), attended.cpu().bool(), side)
        return self.encoder.encode_tokens(tokens.to(self.device), side)

    def _documents(self, vectors: list[Tensor], keep_dims: bool | str, to_cpu: bool) -> Any:
        if keep_dims is False:
            return [self._stored(document) for document in vectors]
        padded = self._placed(self._stored(pad_sequence(vectors, batch_first=True)), to_cpu)
        return (padded, padded.any(dim=2, keepdim=True)) if keep_dims == "return_mask" else padded

    def _stored(self, vectors: Tensor) -> Tensor:
        return vectors.half() if self.use_gpu else vectors  # what stock's indexer asserts

    def _placed(self, vectors: Tensor, to_cpu: bool) -> Tensor:
        return vectors if to_cpu else vectors.to(self.device)


def _load(name: Any, config: FlintConfig) -> Network:
    if config.built is None:
        return load_network(name, **config.overrides())
    network, built = config.built.load_network(name), config.built.settings
    if config.vectors != built.vectors:
        raise FlintError(f"the index was built with vectors={built.vectors}, and the config says {config.vectors}")
    network.configure(built.override(**config.overrides()))
    return network


class _Tokenizer:
    """Stands for stock's two tokenizers. The `Searcher` sets `query_maxlen` on it before each query."""

    def __init__(self, encoder: Encoder, side: Side) -> None:
        self._network, self._side = encoder.network, side
        self.tok = encoder.network.architecture.tokenizer
        self.query_maxlen, self.doc_maxlen = encoder.settings.query_maxlen, encoder.settings.doc_maxlen

    def maxlen(self, whole: bool = False) -> int:
        name = "query_maxlen" if self._side == "query" else "doc_maxlen"
        tokens: int = self._network.longest(self._side) if whole else getattr(self, name)
        require_count(name, tokens, least=4)
        return tokens

    def tensorize(self, batch_text: Sequence[str], full_length_search: bool = False) -> tuple[Tensor, Tensor]:
        """One window of each text. `queryFromText` and `docFromText` read them all."""
        tokenizer, maxlen = self._network.tokenizer, self.maxlen(full_length_search)
        positions, tokens = next(tokenizer.batches(tokenizer.split(batch_text), self._side, sys.maxsize, maxlen, True))
        order = torch.tensor(positions).argsort()
        return tokens.ids[order], tokens.attended[order].long()
