"""Facts about an index or a checkpoint."""

from pathlib import Path
from typing import Any

from flint_colbert.folders import StrPath, absolute
from flint_colbert.index.index import open_files
from flint_colbert.index.store import STORE_FILES
from flint_colbert.model.checkpoint import load_network, open_checkpoint
from flint_colbert.model.settings import Settings
from flint_colbert.plaid.files import STOCK_FILES, is_index


def describe(name: StrPath) -> dict[str, Any]:
    return _describe_index(absolute(name)) if is_index(absolute(name)) else _describe_checkpoint(name)


def sizes(folder: Path) -> dict[str, int]:
    """Bytes of PLAID's files, and of the ids and texts."""
    return {
        name: sum(path.stat().st_size for path in folder.iterdir() if pattern.fullmatch(path.name))
        for name, pattern in {"index_bytes": STOCK_FILES, "text_bytes": STORE_FILES}.items()
    }


def _describe_index(folder: Path) -> dict[str, Any]:
    record, vectors, store = open_files(folder)
    store.close()
    return {
        "kind": "index",
        "format": record.format,
        "documents": record.documents,
        "checkpoint": record.checkpoint,
        "fingerprint": record.fingerprint,
        **_shape(record.settings),
        "nbits": vectors.codec.nbits,
        "centroids": len(vectors.codec.centroids),
        "stored_vectors": sum(len(chunk.codes) for chunk in vectors.chunks),
        **sizes(folder),
    }


def _describe_checkpoint(name: StrPath) -> dict[str, Any]:
    network = load_network(name)
    return {
        "kind": "checkpoint",
        "layout": open_checkpoint(name)[1].name,
        "backbone": network.architecture.config.model_type,
        "parameters": sum(weight.numel() for weight in network.parameters()),
        "fingerprint": network.fingerprint(),
        **_shape(network.settings),
    }


def _shape(settings: Settings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in ("pooler", "vectors", "dim", "query_maxlen", "doc_maxlen")}
