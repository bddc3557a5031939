"""Rows of a delimited or JSON Lines file, by field."""

import csv
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from flint_colbert.data.columns import OTHERS, Columns
from flint_colbert.data.files import JSON_SUFFIXES, at, lines, opened, parse_json, suffix
from flint_colbert.data.text import MAX_DOCUMENT_CHARACTERS
from flint_colbert.errors import FlintError, first_line

Row = tuple[int, dict[str, Any]]
_Cells = Iterator[tuple[int, list[str]]]

_SEPARATORS = "\t,;|"
_LINES_TO_SNIFF = 30

csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))


def read_table(path: Path, columns: Columns) -> Iterator[Row]:
    """Yield each row that is not blank, with its line number."""
    if suffix(path) == ".parquet":
        return _parquet_rows(path, columns)
    return _json_rows(path, columns) if suffix(path) in JSON_SUFFIXES else _delimited_rows(path, columns)


def pick_fields(record: dict[str, Any], columns: Columns, where: str, first: bool = False) -> dict[str, Any]:
    keys = list(record)
    found = columns.find(keys)
    # A record may hold a title alone. If the first has other columns too, its text is likely under another name.
    titled = "title" in found and not (first and any(isinstance(record[key], str) for key in _others(keys, found)))
    if fault := columns.missing({"text": 0, **found} if titled else found, keys):
        raise FlintError(f"{where}: {fault}")
    return _by_field(keys, list(record.values()), found)


def _others(names: list[str], found: dict[str, int]) -> list[str]:
    return [name for position, name in enumerate(names) if position not in found.values()]


def _by_field(names: list[str], values: list[Any], found: dict[str, int]) -> dict[str, Any]:
    fields = {field: values[position] for field, position in found.items() if position < len(values)}
    if len(names) > len(found):
        columns = enumerate(zip(names, values, strict=False))
        fields[OTHERS] = {name: value for position, (name, value) in columns if name and position not in found.values()}
    return fields


def _parquet_rows(path: Path, columns: Columns) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        with opened(path, "rb") as file:
            records = (record for batch in parquet.ParquetFile(file).iter_batches(1024) for record in batch.to_pylist())
            for number, record in enumerate(records, start=1):
                if any(value is not None for value in record.values()):
                    yield number, pick_fields(record, columns, at(path, number), number == 1)
    except ArrowException as error:
        raise FlintError(f"{path} is not a whole Parquet file: {first_line(error)}") from None


def _json_rows(path: Path, columns: Columns) -> Iterator[Row]:
    """One object a line, or one array of them, whose items then count as its lines."""
    records: Iterator[tuple[int, Any]]
    if next(filter(None, map(str.strip, lines(path))), "").startswith("["):
        records = enumerate(parse_json("".join(lines(path)), str(path)), start=1)
    else:
        filled = ((number, line) for number, line in enumerate(lines(path), start=1) if line.strip())
        records = ((number, parse_json(line, at(path, number))) for number, line in filled)
    for place, (number, record) in enumerate(records):
        if not isinstance(record, dict):
            raise FlintError(f"{at(path, number)}: expected one JSON object a line")
        yield number, pick_fields(record, columns, at(path, number), place == 0)


def _delimited_rows(path: Path, columns: Columns) -> Iterator[Row]:
    start = list(islice(((n, line) for n, line in enumerate(lines(path), 1) if line.strip()), _LINES_TO_SNIFF))
    if not start:
        return
    separator, header_line, header = _find_header(path, start, columns) or (_find_separator(path, start), 0, [])
    if columns.needs_header and not header:
        raise FlintError(f"{at(path, start[0][0])}: {columns.missing({}, _split(start[0][1], separator))}")
    if not header and "id" in columns.names and all(_text_comes_first(line, separator) for _, line in start):
        raise FlintError(f"{at(path, start[0][0])}: the text seems to come before the id; add a header that names them")
    found = columns.find(header) if header else {field: n for n, field in enumerate(columns.names)}
    most, least = len(header) or len(found), max(found[field] for field in columns.required) + 1
    quoted = separator != "\t" or _tabs_are_quoted(path, header_line)
    for number, cells in _cells(path, separator, header_line, quoted):
        if header and [cell.strip() for cell in cells] == header:  # files joined end to end
            continue
        if not header and number == start[0][0] and not cells[0].isdigit() and not "".join(cells[1:]).strip():
            raise FlintError(f"{at(path, number)}: one cell is filled; remove it if it is a title, or add a header")
        if len(cells) < least or any(map(str.strip, cells[most:])):
            expected = ", ".join(header or columns.required)
            name = "tabs" if separator == "\t" else repr(separator)
            raise FlintError(
                f"{at(path, number)}: expected {expected}, separated by {name}; found {len(cells)} cell(s)"
            )
        yield number, _by_field(header, cells, found)


def _text_comes_first(line: str, separator: str) -> bool:
    words = [len(cell.split()) for cell in _split(line, separator)]
    return len(words) == 2 and words[0] > 2 and words[1] == 1


def _split(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(path: Path, start: list[tuple[int, str]], columns: Columns) -> tuple[str, int, list[str]] | None:
    """The separator, line and names of a header, which may stand below a title."""
    for place, (number, line) in enumerate(start):
        for separator in _SEPARATORS:
            cells = _split(line, separator)
            found = columns.find(cells)
            names_only = len(cells) > 1 and all(len(cell) < 60 for cell in cells)
            # What stands above a header is narrower than it; otherwise this is data that looks like names.
            widest_above = max((sum(map(bool, _split(above, separator))) for _, above in start[:place]), default=0)
            if not names_only or (separator == "\t" and widest_above >= len(cells) and len(found) < 2):
                continue
            fault = columns.missing(found, cells)
            if fault is None:
                return separator, number, cells
            if place == 0 and 0 in found.values() and (separator == "\t" or "\t" not in line):
                raise FlintError(f"{at(path, number)}: {fault}")
    return None


def _find_separator(path: Path, start: list[tuple[int, str]]) -> str:
    """With no header: tabs if there are any, or else the one separator that follows every line's id."""
    if any("\t" in line for _, line in start):
        return "\t"
    widths = {separator: len(_split(start[0][1], separator)) for separator in _SEPARATORS}
    fitting = [s for s, width in widths.items() if width > 1 and " " not in _split(start[0][1], s)[0]]
    if not fitting:
        raise FlintError(f"{at(path, start[0][0])}: expected columns separated by tabs, or a header that names them")
    separator = min(fitting, key=start[0][1].index)
    # Commas in unquoted text would be taken for a title's column, and the text would come back cut up.
    for number, line in start:
        if len(cells := _split(line, separator)) > 2 and f"{separator} " in line and '"' not in line:
            raise FlintError(
                f"{at(path, number)}: cannot tell {len(cells)} columns from text with {separator!r} in it; "
                "add a header, or separate the columns with tabs"
            )
    return separator


def _tabs_are_quoted(path: Path, header_line: int) -> bool:
    """Whether a tab-separated file quotes cells as spreadsheets do. In ColBERT's files a quote is text."""
    rows = _cells(path, "\t", header_line, quoted=False)
    opening = ((n, cell) for _, cells in rows for n, cell in enumerate(cells) if cell[:1] == '"')
    # A cell that is one whole quotation could be either; only a header vouches for the spreadsheet.
    if not any(header_line or n == 0 or '""' in cell[1:] or cell.count('"') == 1 for n, cell in opening):
        return False
    try:
        rows = _cells(path, "\t", header_line, quoted=True)
        return not any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells)
    except FlintError:
        return False


def _cells(path: Path, separator: str, skip: int, quoted: bool) -> _Cells:
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    spaced = quoted and separator != "\t"
    reader = csv.reader(
        islice(lines(path), skip, None), delimiter=separator, quoting=quoting, strict=True, skipinitialspace=spaced
    )
    number = skip + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise FlintError(f"{at(path, number)}: a cell is too long or its quotes do not match ({error})") from None
