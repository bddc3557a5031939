"""Relevance judgments."""

from collections.abc import Iterator
from pathlib import Path

from flint_colbert.data.columns import JUDGMENTS
from flint_colbert.data.files import at, lines, suffix
from flint_colbert.data.table import Row, read_table
from flint_colbert.data.text import check_id
from flint_colbert.errors import FlintError

Judgments = dict[str, dict[str, int]]


def read_judgments(path: Path) -> Judgments:
    """Read BEIR's three columns or TREC's four."""
    first = [] if suffix(path) == ".parquet" else next(filter(None, map(str.split, lines(path))), [])
    is_trec = len(first) == 4 and first[1] in ("0", "Q0")
    judgments: Judgments = {}
    for line, fields in _trec_rows(path) if is_trec else read_table(path, JUDGMENTS):
        where = at(path, line)
        query, document = (check_id(fields[name], where).strip() for name in ("query", "document"))
        grade = _grade(fields["grade"], where)
        if judgments.setdefault(query, {}).setdefault(document, grade) != grade:
            raise FlintError(f"{where}: document {document} already has another grade for query {query}")
    if not judgments:
        raise FlintError(f"{path} is empty: it has no judgments")
    return judgments


def _trec_rows(path: Path) -> Iterator[Row]:
    for number, cells in enumerate(map(str.split, lines(path)), start=1):
        if len(cells) == 4:
            yield number, {"query": cells[0], "document": cells[2], "grade": cells[3]}
        elif cells:
            raise FlintError(f"{at(path, number)}: expected a query id, 0, a document id and a grade")


def _grade(value: str | float, where: str) -> int:
    try:
        if (grade := float(value)).is_integer():
            return int(grade)
    except (TypeError, ValueError):
        pass
    raise FlintError(f"{where}: the grade {value!r:.40} is not a whole number")
