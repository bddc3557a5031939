"""Pass texts through a teacher's backbone once, and keep what distillation needs of each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flint_colbert.index.words import terms
from flint_colbert.model.anchor import pool_anchors
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.maxsim import ragged_maxsim
from flint_colbert.model.network import Reading
from flint_colbert.model.rarity import idf
from flint_colbert.model.runtime import batch_tokens
from flint_colbert.model.settings import SIDES, Side
from flint_colbert.model.tokens import Tokens
from flint_colbert.progress import Advance, progress
from flint_colbert.training.lessons import Text
from flint_colbert.training.students import Sample, Student

_MOST_TOKENS = 512  # of a text that is learned from
_SAMPLED: dict[Side, int] = {"query": 1500, "document": 200}  # texts that a student's start is worked out from
_TEACHER_VECTORS: dict[Side, int] = {"query": 32, "document": 64}


class Reader:
    def __init__(self, teacher: Encoder, unpooled_queries: bool, dtype: torch.dtype = torch.float32) -> None:
        """`dtype` is what a student computes in. Texts are kept in half precision, and in that one if it is such."""
        self._teacher, self._network, self._unpooled = teacher, teacher.network, unpooled_queries
        self._storage = dtype if dtype.itemsize == 2 else torch.float16

    def sample(self, texts: dict[Side, list[str]]) -> Sample:
        held = torch.cat(self._map(_distinct_pieces, texts["document"], "document"))
        holders = held.bincount(minlength=self._network.architecture.config.vocab_size)
        rarities, sample = torch.from_numpy(idf(holders.numpy(), len(texts["document"]))).float(), {}
        for side in SIDES:
            some = texts[side][:: max(1, len(texts[side]) // _SAMPLED[side])]
            read = self._read(some, side, "Sampling", lambda states, _, pieces: (states, rarities[pieces]))
            sample[side] = torch.cat([states for states, _ in read]), torch.cat([rare for _, rare in read])
        return sample

    def queries(self, texts: list[str], student: Student) -> list[Text]:
        return self._read(texts, "query", "Encoding queries", lambda *read: self._text(student, "query", *read))

    def documents(self, texts: list[str], student: Student, held_out: list[Tensor]) -> tuple[list[Text], Tensor]:
        """Also the token-level scores of the `held_out` queries, [queries, documents]."""

        def keep(states: Tensor, reading: Reading, pieces: Tensor) -> tuple[Text, Tensor]:
            scores = ragged_maxsim(held_out, reading[0][None])[:, 0]
            return self._text(student, "document", states, reading, pieces), scores

        read = self._read(texts, "document", "Encoding documents", keep)
        return [text for text, _ in read], torch.stack([scores for _, scores in read], dim=1)

    def _text(self, student: Student, side: Side, states: Tensor, reading: Reading, pieces: Tensor) -> Text:
        (vectors,) = pool_anchors([reading[0]], _TEACHER_VECTORS[side], [reading[1]], side)
        tokenizer = self._network.tokenizer
        (stems,) = terms([tokenizer.join(pieces[len(tokenizer.head(side)) :].tolist())])
        features = student.features(states).to(self._storage)
        return Text(features, vectors.to(self._storage), stems, len(pieces.unique()))

    @torch.no_grad()
    def _read(self, texts: list[str], side: Side, label: str, keep: Callable[..., Any]) -> list[Any]:
        """`keep` takes one text's token states, the teacher's vectors and rarities, and its word pieces."""

        def work(tokens: Tokens) -> list[Any]:
            states = self._teacher.states(tokens).float()
            seen = tokens.kept if side == "query" and self._unpooled else tokens.attended
            counts = tokens.kept.sum(dim=1).tolist()
            readings = zip(
                *(part.cpu().split(counts) for part in self._network.read(states, tokens, side)), strict=True
            )
            rows = zip(states, seen, readings, tokens.ids, strict=True)
            return [keep(one[mask].cpu(), reading, ids[mask].cpu()) for one, mask, reading, ids in rows]

        with progress(label, len(texts)) as advance:
            return self._map(work, texts, side, advance)

    def _map(self, work: Callable[..., Any], texts: list[str], side: Side, advance: Advance | None = None) -> list[Any]:
        pieces, maxlen = self._network.tokenizer.split(texts), min(_MOST_TOKENS, self._network.settings.maxlen(side))
        return self._network.map_batches(work, pieces, side, batch_tokens(self._teacher.device), advance, maxlen=maxlen)


def _distinct_pieces(tokens: Tokens) -> list[Tensor]:
    return [ids[mask].cpu().unique() for ids, mask in zip(tokens.ids, tokens.attended, strict=True)]
