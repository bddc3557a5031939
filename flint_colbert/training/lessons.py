"""What a student learns from: batches of queries and documents on a few topics, with a teacher's scores.

The teacher blends the checkpoint's MaxSim with BM25 over word stems. Both count each idea in a query once,
which ranks long queries better than token-level MaxSim does.

A short query names a subject. For it the teacher also favours documents that are like its best ones (pseudo-relevance
feedback), so a student learns which words keep company in this collection. If it is made up, it is not scored against
the document that it fits best, most likely the one it was cut from: that match would drown the others.

A longer query describes one document, which must stand out from those like it. It keeps that match, and its feedback
fades.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from flint_colbert.model.maxsim import ragged_maxsim, stack
from flint_colbert.model.rarity import idf

_BM25_SHARE = 0.3
_FEEDBACK, _FEEDBACK_DOCUMENTS, _FEEDBACK_TEMPERATURE = 0.5, 10, 2.0
_LONGEST_SUBJECT = 10  # a query's length
_FADING = 3  # past that length, feedback falls with this power of it
_CANDIDATES = 32  # documents among which a query's best are sought
_TOPIC_WEIGHT = 0.7  # against shared words, in how alike two documents are
_K1, _B = 1.2, 0.75
_TOPICS, _DOCUMENTS_A_TOPIC, _QUERIES = 8, 12, 128
_GIVEN_ODDS, _MOST_EMPHASIS = 0.6, 8  # how often a user's queries are drawn, for each made-up one that is
_BACKGROUND = 48  # documents that show each query's usual scores
_QUERIES_AT_ONCE = 512


class Text(NamedTuple):
    features: Tensor  # [tokens, rank]: what a student sees
    vectors: Tensor  # [vectors, dim]: what the teacher sees
    terms: list[str]  # what BM25 sees
    length: int  # in distinct word pieces, markers included


class Lesson(NamedTuple):
    queries: list[Text]
    documents: list[Text]
    scores: Tensor  # [queries, documents], in deviations of each query's usual ones
    counted: Tensor  # which of those are learned from


class Lessons:
    def __init__(self, queries: list[Text], made_up: list[bool], documents: list[Text]) -> None:
        self.queries, self.documents, given = queries, documents, ~torch.tensor(made_up)
        weight = _GIVEN_ODDS * (~given).sum() / given.sum().clamp(min=1)
        self._emphasis = torch.where(given, weight.clamp(1, _MOST_EMPHASIS), 1)
        counts = _count_terms(queries + documents)
        self._asked, self._weights = counts[: len(queries)].sign(), _bm25(counts[len(queries) :])
        lengths = torch.tensor([query.length for query in queries])[:, None]
        self._skips_best = ~given[:, None] & (lengths <= _LONGEST_SUBJECT)
        strengths = _FEEDBACK * (_LONGEST_SUBJECT / lengths).clamp(max=1) ** _FADING
        topics = torch.stack([document.vectors.float().mean(dim=0) for document in documents])
        topics = normalize(topics - topics.mean(dim=0))
        self._likeness = _likeness(self._weights, topics)
        background, found, usual = torch.randperm(len(documents))[:_BACKGROUND], [], []
        for some in torch.arange(len(queries)).split(_QUERIES_AT_ONCE):
            lexical = self._lexical(some, torch.arange(len(documents)))
            topical = torch.stack([queries[n].vectors.float().mean(dim=0) for n in some.tolist()]) @ topics.T
            candidates = _top(lexical / _spread(lexical) + topical / _spread(topical), _CANDIDATES)[1]
            usual.append(torch.stack([_spread(self._semantic(some, background)), _spread(lexical)]))
            semantic = torch.cat(list(map(self._semantic, some[:, None], candidates)))
            scores = _blend(semantic, lexical.gather(1, candidates), usual[-1])
            found.append(self._feed_back(candidates, scores, strengths[some]))
        self._spreads = torch.cat(usual, dim=1)
        self._closest, self._best, self._shares = map(torch.cat, zip(*found, strict=True))

    def draw(self, chance: torch.Generator | None = None) -> Lesson:
        topics = torch.multinomial(self._emphasis, _TOPICS, replacement=True, generator=chance)
        documents = self._closest[topics].unique()
        answered = torch.isin(self._closest[:, 1:6], documents)
        odds = self._emphasis * (answered / torch.arange(1, 1 + answered.shape[1])).sum(dim=1) ** 3 + 1e-9
        queries = torch.multinomial(odds, min(_QUERIES, len(odds)), generator=chance)
        scores = _blend(
            self._semantic(queries, documents), self._lexical(queries, documents), self._spreads[:, queries]
        )
        scores += (self._likeness[self._best[queries, :, None], documents] * self._shares[queries, :, None]).sum(dim=1)
        copies = self._skips_best[queries] & (self._closest[queries, :1] == documents)
        texts = [self.queries[n] for n in queries.tolist()], [self.documents[n] for n in documents.tolist()]
        return Lesson(*texts, scores, ~copies)

    def _feed_back(self, candidates: Tensor, scores: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each query: its closest documents after feedback, those that give it, and how much each gives."""
        highest, places = _top(scores, _FEEDBACK_DOCUMENTS)
        best, shares = candidates.gather(1, places), (highest / _FEEDBACK_TEMPERATURE).softmax(dim=1)
        feedback = embedding_bag(best, self._likeness, per_sample_weights=shares, mode="sum")
        scale = strengths / _spread(feedback)
        places = _top(scores + scale * feedback.gather(1, candidates), _DOCUMENTS_A_TOPIC)[1]
        return candidates.gather(1, places), best, scale * shares

    def _lexical(self, queries: Tensor, documents: Tensor) -> Tensor:
        return torch.from_numpy((self._asked[queries.numpy()] @ self._weights[documents.numpy()].T).toarray())

    def _semantic(self, queries: Tensor, documents: Tensor) -> Tensor:
        stored = stack([self.documents[n].vectors for n in documents.tolist()], "document")
        stored = stored.float() if stored.dtype == torch.float16 else stored  # which few CPUs multiply quickly
        return ragged_maxsim([self.queries[n].vectors for n in queries.tolist()], stored)


def _blend(semantic: Tensor, lexical: Tensor, spreads: Tensor) -> Tensor:
    return torch.lerp(semantic / spreads[0], lexical / spreads[1], _BM25_SHARE)


def _likeness(weights: sparse.csr_array, topics: Tensor) -> Tensor:
    """[documents, documents]: how like each one the others are, in deviations. None is counted as like itself."""
    units = sparse.diags_array(1 / sparse.linalg.norm(weights, axis=1).clip(min=1e-9)) @ weights
    lexical, topical = torch.from_numpy((units @ units.T).toarray()).float(), topics @ topics.T
    for cosines in (lexical, topical):
        cosines.fill_diagonal_(0).sub_(cosines.mean(dim=1, keepdim=True)).div_(_spread(cosines))
    return lexical.add_(topical, alpha=_TOPIC_WEIGHT)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return scores.topk(min(count, scores.shape[1]))


def _spread(scores: Tensor) -> Tensor:
    return scores.std(dim=1, keepdim=True, correction=0).clamp(min=1e-3)


def _count_terms(texts: Sequence[Text]) -> sparse.csr_array:
    numbers: dict[str, int] = {}
    columns = np.array([numbers.setdefault(term, len(numbers)) for text in texts for term in text.terms], np.int64)
    rows = np.arange(len(texts)).repeat([len(text.terms) for text in texts])
    return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=(len(texts), len(numbers) + 1))


def _bm25(counts: sparse.csr_array) -> sparse.csr_array:
    lengths, weights = counts.sum(axis=1), counts.copy()
    saturation = _K1 * (1 - _B + _B * lengths.repeat(np.diff(counts.indptr)) / lengths.mean())
    weights.data = (counts.data * (_K1 + 1) / (counts.data + saturation)).astype(np.float32)
    weights.data *= idf((counts > 0).sum(axis=0), counts.shape[0])[counts.indices]
    return weights
