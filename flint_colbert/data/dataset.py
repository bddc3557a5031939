"""A data set: a corpus, queries, and if there are any, judgments and the rules that they are scored by."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import xxhash

from flint_colbert.data.collection import (
    COLLECTION_NAMES,
    Document,
    Documents,
    find_file,
    read_documents,
    read_queries,
)
from flint_colbert.data.files import look_for
from flint_colbert.data.judgments import Judgments, read_judgments
from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath


@dataclass(frozen=True)
class Dataset:
    corpus: Documents  # can be read any number of times
    queries: dict[str, str]  # the judged ones, if any are
    judgments: Judgments
    drops_self: bool = True  # BEIR's rule: a hit whose id is the query's does not count
    parents: dict[str, str] = field(default_factory=dict)  # for MaxP: the judged document that a passage is from
    size: int = 0
    digest: str = ""  # of the corpus

    @classmethod
    def open(
        cls,
        path: StrPath,
        split: str = "test",
        queries: Path | None = None,
        qrels: Path | None = None,
        need_judgments: bool = True,
    ) -> "Dataset":
        """Read a folder with a corpus or collection, queries, and qrels/SPLIT.tsv or qrels.tsv.

        With `queries`, `path` may be any collection.
        """
        folder = Path(path).expanduser()
        if not folder.exists():
            raise FlintError(f"{folder} does not exist")
        if not (queries or folder.is_dir()):
            raise FlintError(f"{folder} is not a data set's folder; with a collection, name the queries' file too")
        corpus = folder if queries else find_file(folder, *COLLECTION_NAMES)
        if not qrels and (folder / "qrels").is_dir():
            qrels = find_file(folder / "qrels", split)
        elif not qrels and folder.is_dir():
            trec = (folder / name for name in ("qrels.txt", "qrels.trec", "qrels"))
            qrels = look_for(folder, "qrels") or next(filter(Path.is_file, trec), None)
        judgments = read_judgments(qrels) if qrels else {}
        return cls(corpus, read_queries(queries or folder), judgments).checked(str(path), need_judgments)

    def checked(self, name: str, need_judgments: bool) -> "Dataset":
        """Refuse judgments that match nothing, and keep the judged queries."""
        if need_judgments and not self.judgments:
            raise FlintError(f"{name} has no judgments: no qrels folder or qrels.tsv; name a file with --qrels")
        if unknown := [key for key in self.judgments if key not in self.queries]:
            raise FlintError(
                f"{len(unknown)} of the {len(self.judgments)} judged queries are not among those of {name}: "
                f"the judgments have ids like {unknown[0]}, the queries like {next(iter(self.queries))}"
            )
        ids, digest = [], xxhash.xxh3_128()
        for identifier, text, _ in self.documents():
            ids.append(identifier)
            digest.update(f"{identifier}\0{text}\0".encode())
        self.require_judged(ids, name)
        queries = {key: self.queries[key] for key in self.judgments or self.queries}
        return replace(self, queries=queries, size=len(ids), digest=digest.hexdigest())

    def require_judged(self, ids: list[str], name: str) -> None:
        judged = {key for grades in self.judgments.values() for key in grades}
        if judged and judged.isdisjoint(self.parents.get(key, key) for key in ids):
            raise FlintError(
                f"no judged document is in {name}: "
                f"the judgments have ids like {min(judged)}, the documents like {min(ids, default='none')}"
            )

    def documents(self) -> Iterator[Document]:
        return read_documents(self.corpus)
