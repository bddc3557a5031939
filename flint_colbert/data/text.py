"""What counts as a text or an id, wherever it comes from."""

from collections.abc import Iterable
from numbers import Integral

from flint_colbert.errors import FlintError, require_count

MAX_DOCUMENT_CHARACTERS = 20_000_000
MAX_QUERY_CHARACTERS = 1_000_000
MAX_ID_CHARACTERS = 4096
MAX_K = 100_000


def require_k(k: int) -> None:
    require_count("k", k)
    if k > MAX_K:
        raise FlintError(f"k is {k:,}; the limit is {MAX_K:,}")


def check_text(text: object, name: str, limit: int = MAX_DOCUMENT_CHARACTERS) -> str:
    if not isinstance(text, str):
        raise FlintError(f"{name} is {text!r:.60}, not text")
    if len(text) > limit:
        raise FlintError(f"{name} has {len(text):,} characters; the limit is {limit:,}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise FlintError(f"{name} is not valid Unicode at character {error.start}") from None
    return text


def check_query(text: object, name: str = "the query") -> str:
    query = check_text(text, name, MAX_QUERY_CHARACTERS)
    if not query.strip():
        raise FlintError(f"{name} is empty")
    return query


def check_texts(texts: Iterable[object], kind: str) -> list[str]:
    """Check a batch of texts of one `kind`, "query" or "document"."""
    if isinstance(texts, str):
        raise FlintError(f"expected a list of texts, not one string; write [{kind}]")
    batch = list(texts)
    check = check_query if kind == "query" else check_text
    return [check(text, f"{kind} {n}" if len(batch) > 1 else f"the {kind}") for n, text in enumerate(batch)]


def check_id(value: object, where: str) -> str:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str) or not value.strip():
        raise FlintError(f"{where}: an id must be text or a whole number, not {value!r:.60}")
    if "\0" in value:
        raise FlintError(f"{where}: the id {value!r:.60} has a null character")
    return check_text(value, f"{where}: the id", MAX_ID_CHARACTERS)


def check_ids(ids: Iterable[object]) -> list[str]:
    if isinstance(ids, str):
        raise FlintError("ids must be a list of ids, not one string")
    return list(dict.fromkeys(check_id(identifier, "ids") for identifier in ids))


def with_title(title: object, text: object, where: str) -> str:
    """Join a title and a text as stock ColBERT does. Either may be missing."""
    parts = {"title": title, "text": text}
    texts = (check_text(part, f"{where}: the {name}") for name, part in parts.items() if part is not None)
    return " | ".join(filter(None, map(str.strip, texts)))
