"""Score an encoder on a judged data set, through an index or by exact MaxSim."""

import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from flint_colbert.data.dataset import Dataset
from flint_colbert.evaluation.metrics import DEPTH, Run, score_run
from flint_colbert.index.index import Hit, Index
from flint_colbert.index.info import sizes
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.maxsim import score_all
from flint_colbert.progress import progress

_DOCUMENTS_AT_ONCE = 512
_QUERIES_AT_ONCE = 128


def evaluate(dataset: Dataset, encoder: Encoder, exact: bool = False, nbits: int = 2) -> dict[str, Any]:
    if exact:
        return {**score_run(exact_run(dataset, encoder), dataset.judgments), "queries": len(dataset.queries)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Index.build(Path(scratch, "index"), dataset.corpus, encoder, nbits=nbits) as index,
    ):
        scores = score_run(index_run(dataset.queries, index), dataset.judgments)
        return {**scores, "queries": len(dataset.queries), "index_bytes": sizes(index.path)["index_bytes"]}


def index_run(queries: dict[str, str], index: Index) -> Run:
    # One more than the depth leaves room for the hit that is the query itself.
    return {key: {hit.id: hit.score for hit in hits} for key, hits in search_all(queries, index, DEPTH + 1)}


def search_all(queries: dict[str, str], index: Index, k: int) -> Iterator[tuple[str, list[Hit]]]:
    """Each query's id with its hits, showing progress."""
    remaining = iter(queries.items())
    with progress("Searching", len(queries)) as advance:
        while some := dict(islice(remaining, _QUERIES_AT_ONCE)):
            yield from zip(some, index.search_many(some.values(), k), strict=True)
            advance(len(some))


def exact_run(dataset: Dataset, encoder: Encoder) -> Run:
    """Stream the documents past every query, keeping each query's best."""
    with progress("Encoding queries", len(dataset.queries)) as advance:
        queries = encoder.encode(dataset.queries.values(), "query", advance=advance)
    ids: list[str] = []
    scores, rows = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    documents = dataset.documents()
    with progress("Encoding and scoring documents", sum(1 for _ in dataset.documents())) as advance:
        while some := list(islice(documents, _DOCUMENTS_AT_ONCE)):
            found = score_all(queries, encoder.encode([text for _, text in some], "document", advance=advance))
            numbers = torch.arange(len(ids), len(ids) + len(some)).expand_as(found)
            ids += [identifier for identifier, _ in some]
            scores, kept = torch.cat([scores, found], dim=1).topk(min(DEPTH + 1, len(ids)))
            rows = torch.cat([rows, numbers], dim=1).gather(1, kept)
    ranked = zip(dataset.queries, rows.tolist(), scores.tolist(), strict=True)
    return {key: {ids[row]: score for row, score in zip(*hits, strict=True)} for key, *hits in ranked}
