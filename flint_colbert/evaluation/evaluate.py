"""Score an encoder on a judged data set, through an index or by exact MaxSim."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from flint_colbert.data.dataset import Dataset
from flint_colbert.errors import FlintError
from flint_colbert.evaluation.metrics import Run, depth, score_run
from flint_colbert.index.index import Index
from flint_colbert.index.info import sizes
from flint_colbert.index.snapshot import Hit
from flint_colbert.model.encoder import Encoder
from flint_colbert.model.maxsim import score_all
from flint_colbert.progress import progress

_DOCUMENTS_AT_ONCE = 512
_QUERIES_AT_ONCE = 128


def evaluate(
    dataset: Dataset,
    encoder: Encoder,
    exact: bool = False,
    nbits: int = 2,
    passages: bool | None = None,
    hybrid: bool = False,
) -> dict[str, Any]:
    if exact and (passages or hybrid):
        raise FlintError("passages and hybrid search belong to an index, and do not go with exact")
    if exact:
        return {**score_run(exact_run(dataset, encoder), dataset), "queries": len(dataset.queries)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        Index.build(
            Path(scratch, "index"), dataset.corpus, encoder, nbits=nbits, passages=passages, hybrid=hybrid
        ) as index,
    ):
        scores = score_run(index_run(dataset, index), dataset)
        return {**scores, "queries": len(dataset.queries), "index_bytes": sizes(index.path)["index_bytes"]}


def index_run(dataset: Dataset, index: Index) -> Run:
    found = search_all(dataset.queries, index, depth(dataset))
    return {key: {hit.id: hit.score for hit in hits} for key, hits in found}


def search_all(queries: dict[str, str], index: Index, k: int, **filters: Any) -> Iterator[tuple[str, list[Hit]]]:
    """Each query's id with its hits, showing progress."""
    remaining = iter(queries.items())
    with progress("Searching", len(queries)) as advance:
        while some := dict(islice(remaining, _QUERIES_AT_ONCE)):
            with redirect_stdout(sys.stderr):  # Ray reports a restarted actor on stdout, where the results go
                found = index.search_many(some.values(), k, **filters)
            yield from zip(some, found, strict=True)
            advance(len(some))


def exact_run(dataset: Dataset, encoder: Encoder) -> Run:
    """Stream the documents past every query, keeping each query's best."""
    with progress("Encoding queries", len(dataset.queries)) as advance:
        queries = encoder.encode(dataset.queries.values(), "query", advance=advance)
    ids: list[str] = []
    scores, rows = torch.empty(len(queries), 0), torch.empty(len(queries), 0, dtype=torch.long)
    documents = dataset.documents()
    with progress("Encoding and scoring documents", dataset.size) as advance:
        while some := list(islice(documents, _DOCUMENTS_AT_ONCE)):
            found = score_all(queries, encoder.encode([one.text for one in some], "document", advance=advance))
            numbers = torch.arange(len(ids), len(ids) + len(some)).expand_as(found)
            ids += [one.id for one in some]
            scores, kept = torch.cat([scores, found], dim=1).topk(min(depth(dataset), len(ids)))
            rows = torch.cat([rows, numbers], dim=1).gather(1, kept)
    ranked = zip(dataset.queries, rows.tolist(), scores.tolist(), strict=True)
    return {key: {ids[row]: score for row, score in zip(*hits, strict=True)} for key, *hits in ranked}
