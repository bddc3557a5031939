"""TREC run files."""

from collections.abc import Iterable
from pathlib import Path

from flint_colbert.errors import FlintError

_TAG = "flint"


def run_lines(query: str, hits: Iterable[tuple[str, float]]) -> str:
    """`hits` are (id, score), best first."""
    rows = ((_field(query), _field(key), rank, score) for rank, (key, score) in enumerate(hits, start=1))
    return "".join(f"{query} Q0 {key} {rank} {score:.6f} {_TAG}\n" for query, key, rank, score in rows)


def require_run_path(path: Path) -> None:
    """A run may replace an earlier run of ours, and nothing else."""
    if not path.parent.is_dir():
        raise FlintError(f"the folder {path.parent} does not exist")
    if not path.exists():
        return
    if path.is_file():
        with path.open("rb") as file:
            if not (fields := file.readline(4096).split()) or fields[1::4] == [b"Q0", _TAG.encode()]:
                return
    raise FlintError(f"{path} exists and is not a run that flint wrote; choose another path")


def _field(identifier: str) -> str:
    if identifier.split() != [identifier]:
        raise FlintError(f"the id {identifier!r} has white space, which a TREC run cannot hold; use --json")
    return identifier
