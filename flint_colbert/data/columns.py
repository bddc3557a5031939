"""The columns that each kind of file holds, and the names that people give them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from flint_colbert.errors import require_choice

OTHERS = "others"  # the key under which a row has the columns that no field took


@dataclass(frozen=True, eq=False)
class Columns:
    """Fields are in the order of a file with no header. Each field's names are in order of preference."""

    names: dict[str, str]
    required: tuple[str, ...]
    needs_header: bool = False

    def named(self, columns: Mapping[str, str]) -> "Columns":
        """With each of `columns`' fields under that name alone."""
        for field in columns:
            require_choice("a key of columns", field, self.names)
        given = {field: _plain(name) for field, name in columns.items()}
        rest = {f: " ".join(n for n in names.split() if n not in given.values()) for f, names in self.names.items()}
        return (
            replace(self, names=rest | given, required=(*self.required, *given), needs_header=True) if given else self
        )

    def find(self, header: Sequence[object]) -> dict[str, int]:
        """Each field that `header` names, with its position."""
        return _find(self, tuple(map(str, header)))

    def missing(self, found: dict[str, int], header: Sequence[object]) -> str | None:
        for field in self.required:
            if field not in found:
                shown = ", ".join(str(name)[:30] for name in header[:12])
                return f"no column is named {' or '.join(self.names[field].split()[:3])}; there are {shown}"
        return None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or "".join(name.split())


@lru_cache(maxsize=64)
def _find(columns: Columns, header: tuple[str, ...]) -> dict[str, int]:
    plain = [_plain(name) for name in header]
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
