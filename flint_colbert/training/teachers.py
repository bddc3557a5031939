"""Models that score a query against passages, for a student to learn from."""

from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath
from flint_colbert.model.checkpoint import load_network, open_checkpoint
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.maxsim import score_all
from flint_colbert.model.runtime import batch_tokens, choose_device
from flint_colbert.model.settings import WEIGHTLESS
from flint_colbert.model.source import locate, read_json

# Takes queries and a list of passages for each; returns a score for each passage.
Teacher = Callable[[list[str], list[list[str]]], list[list[float]]]

_REMEMBERED_PASSAGES = 20_000


def load_teacher(name: StrPath) -> Teacher:
    classes = read_json(locate(name) / "config.json").get("architectures") or []
    is_cross_encoder = any(kind.endswith("ForSequenceClassification") for kind in classes)
    return _CrossEncoder(name) if is_cross_encoder else _LateInteraction(name)


class _LateInteraction:
    """A ColBERT checkpoint with every token, or a FLINT one with its own pooler."""

    def __init__(self, name: StrPath) -> None:
        vectors = "all" if open_checkpoint(name)[1].settings.pooler in WEIGHTLESS else None
        self._encoder = Encoder(load_network(name, vectors=vectors), precision="auto")
        self._encoded: dict[str, Tensor] = {}

    def __call__(self, queries: list[str], lists: list[list[str]]) -> list[list[float]]:
        # The same passages are negatives for many queries.
        if len(self._encoded) > _REMEMBERED_PASSAGES:
            self._encoded.clear()
        new = list({text: None for texts in lists for text in texts if text not in self._encoded})
        self._encoded.update(zip(new, (v.half() for v in self._encoder.encode(new, "document")), strict=True))
        return [
            score_all([query], [self._encoded[text].float() for text in texts])[0].tolist()
            for query, texts in zip(self._encoder.encode(queries, "query"), lists, strict=True)
        ]


class _CrossEncoder:
    def __init__(self, name: StrPath) -> None:
        folder, self._device = locate(name), choose_device(None)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, trust_remote_code=False)
        if model.config.num_labels != 1:
            raise FlintError(f"{name} has {model.config.num_labels} outputs; a teacher gives one score")
        self._model = model.to(self._device).eval()
        self._maxlen = min(512, model.config.max_position_embeddings)

    def __call__(self, queries: list[str], lists: list[list[str]]) -> list[list[float]]:
        pairs = [(query, text) for query, texts in zip(queries, lists, strict=True) for text in texts]
        scores = torch.empty(len(pairs))
        by_length = torch.tensor([len(query) + len(text) for query, text in pairs]).argsort()
        for batch in by_length.split(batch_tokens(self._device) // 160):
            some = [pairs[n] for n in batch.tolist()]
            inputs = self._tokenizer(some, padding=True, truncation=True, max_length=self._maxlen, return_tensors="pt")
            with torch.no_grad():
                scores[batch] = self._model(**inputs.to(self._device)).logits[:, 0].float().cpu()
        return [part.tolist() for part in scores.split([len(texts) for texts in lists])]
