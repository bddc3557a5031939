"""The columns that each kind of file holds, and the names that people give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache


@dataclass(frozen=True, eq=False)
class Columns:
    """Fields are in the order of a file with no header. Each field's names are in order of preference."""

    names: dict[str, str]
    required: tuple[str, ...]

    def find(self, header: Sequence[object]) -> dict[str, int]:
        """Each field that `header` names, with its position."""
        return _find(self, tuple(map(str, header)))

    def missing(self, found: dict[str, int], header: Sequence[object]) -> str | None:
        for field in self.required:
            if field not in found:
                shown = ", ".join(str(name)[:30] for name in header[:12])
                return f"no column is named {' or '.join(self.names[field].split()[:3])}; there are {shown}"
        return None


@lru_cache(maxsize=64)
def _find(columns: Columns, header: tuple[str, ...]) -> dict[str, int]:
    plain = [re.sub(r"[\W_]", "", name.casefold()) for name in header]
    found: dict[str, int] = {}
    for field, names in columns.names.items():
        for name in names.split():
            # "_id" is BEIR's, and wins over an "id" beside it.
            if field not in found and name in plain:
                found[field] = header.index("_id") if name == "id" and "_id" in header else plain.index(name)
    return found


_DOCUMENT_IDS = "docid pid documentid passageid corpusid docno"
_QUERY_IDS = "qid queryid questionid topicid"
_QUERY_TEXTS = "query question querycontent querytext"

DOCUMENTS = Columns(
    {
        "id": f"id {_DOCUMENT_IDS} key",
        "text": "text contents passage content body document doc documentcontent passagetext abstract",
        "title": "title",
    },
    required=("id", "text"),
)
QUERIES = Columns({"id": f"id {_QUERY_IDS}", "text": f"text {_QUERY_TEXTS} contents title"}, required=("id", "text"))
JUDGMENTS = Columns(
    {"query": f"{_QUERY_IDS} query topic", "document": _DOCUMENT_IDS, "grade": "score relevance label rel grade"},
    required=("query", "document", "grade"),
)
PAIRS = Columns(
    {
        "query": f"{_QUERY_TEXTS} anchor",
        "positive": "positive passage answer pos document context text",
        "negative": "negative negatives neg",
        "title": "title",
    },
    required=("query", "positive"),
)
