"""The paper's suites by name, each with its own scoring rules."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flint_colbert.data.collection import Document, read_queries
from flint_colbert.data.dataset import Dataset
from flint_colbert.data.judgments import Judgments, read_judgments
from flint_colbert.data.text import with_title
from flint_colbert.errors import FlintError, first_line, require_choice, require_extra

CRUMB_TASKS = (
    "clinical_trial",
    "code_retrieval",
    "legal_qa",
    "paper_retrieval",
    "set_operation_entity_retrieval",
    "stack_exchange",
    "theorem_retrieval",
    "tip_of_the_tongue",
)
NAMES = "beir/NAME, crumb/TASK, trec-tot/2025/SPLIT or browsecomp-plus"


@dataclass(frozen=True)
class _Corpus:
    read: Callable[[], Iterator[Document]]

    def __iter__(self) -> Iterator[Document]:
        return self.read()


def open_dataset(
    name: str, split: str = "test", queries: Path | None = None, qrels: Path | None = None, need_judgments: bool = True
) -> Dataset:
    """A folder, a collection or a suite. `queries` and `qrels` stand in for its own."""
    loaders = {"beir": _ir_datasets, "trec-tot": _ir_datasets, "crumb": _crumb, "browsecomp-plus": _browsecomp}
    if Path(name).expanduser().exists():
        return Dataset.open(name, split, queries, qrels, need_judgments)
    if (load := loaders.get(name.partition("/")[0])) is None:
        raise FlintError(f"{name} does not exist, and is not a suite: {NAMES}")
    if load is _browsecomp and not queries:
        raise FlintError("BrowseComp-Plus hides its queries; decode them with its own script and pass --queries")
    given: dict[str, Any] = {"queries": queries and read_queries(queries), "judgments": qrels and read_judgments(qrels)}
    try:
        dataset = replace(load(name, split), **{key: value for key, value in given.items() if value})
        return dataset.checked(name, need_judgments)
    except OSError as error:
        raise FlintError(f"cannot get {name}: {first_line(error)}") from None


def _ir_datasets(name: str, split: str) -> Dataset:
    library = require_extra("ir_datasets", "suites")
    known = [key for key in (f"{name}/{split}", name) if key in library.registry]
    if not known or not (source := library.load(known[0])).has_queries():
        raise FlintError(f"ir_datasets has no {name} with queries; names are like beir/scifact and trec-tot/2025/dev1")
    judgments: Judgments = {}
    for judgment in source.qrels_iter() if source.has_qrels() else ():
        judgments.setdefault(judgment.query_id, {})[judgment.doc_id] = judgment.relevance

    def read() -> Iterator[Document]:
        return (Document(d.doc_id, with_title(getattr(d, "title", None), d.text, name)) for d in source.docs_iter())

    queries = {query.query_id: query.text for query in source.queries_iter()}
    return Dataset(_Corpus(read), queries, judgments, drops_self=name.startswith("beir/"))


def _crumb(name: str, split: str) -> Dataset:
    from datasets import load_dataset

    require_choice("the CRUMB task", task := name.partition("/")[2], CRUMB_TASKS)
    require_choice("CRUMB's split", split, ("test", "dev"))
    asked = load_dataset("jfkback/crumb", "evaluation_queries" if split == "test" else "validation_queries", split=task)
    passages, by_document = load_dataset("jfkback/crumb", "passage_corpus", split=task), any(asked["use_max_p"])
    labels = asked["full_document_qrels" if by_document else "passage_qrels"]
    ids = [str(key) for key in asked["query_id"]]
    judgments = {
        key: {str(one["id"]): round(one["label"]) for one in some}
        for key, some in zip(ids, labels, strict=True)
        if some
    }
    owners = zip(passages["document_id"], passages["parent_id"], strict=True) if by_document else ()
    corpus = _Corpus(lambda: (Document(str(row["document_id"]), row["document_content"]) for row in passages))
    queries = dict(zip(ids, asked["query_content"], strict=True))
    return Dataset(corpus, queries, judgments, False, {str(key): str(parent) for key, parent in owners if parent})


def _browsecomp(name: str, split: str) -> Dataset:
    from datasets import load_dataset

    rows = load_dataset("Tevatron/browsecomp-plus-corpus", split="train")
    return Dataset(_Corpus(lambda: (Document(str(row["docid"]), row["text"]) for row in rows)), {}, {}, False)
