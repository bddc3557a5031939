"""Facts about an index or a checkpoint."""

from pathlib import Path
from typing import Any

from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath, absolute
from flint_colbert.index import layout
from flint_colbert.index.snapshot import Snapshot, recover
from flint_colbert.model.checkpoint import load_network, open_checkpoint
from flint_colbert.model.settings import WHOLE, Settings
from flint_colbert.plaid.files import METADATA, STOCK_FILES


def describe(name: StrPath, verify: bool = False) -> dict[str, Any]:
    """With `verify`, every file of an index is first held to its digest."""
    folder = absolute(name)
    recover(folder)
    if layout.is_index(folder) or (folder / METADATA).exists():
        verified = {"verified_files": layout.verify(folder)} if verify else {}
        return _describe_index(folder) | verified
    if verify:
        raise FlintError(f"{name} is not an index, and only an index can be verified")
    return _describe_checkpoint(name)


def sizes(folder: Path) -> dict[str, int]:
    """Bytes of PLAID's files, and of each kind of side file."""
    paths = [path for part in layout.plaid_folders(folder) for path in part.iterdir()]
    return {
        name: sum(path.stat().st_size for path in paths if pattern.fullmatch(path.name))
        for name, pattern in {"index_bytes": STOCK_FILES, **layout.SIDE_FILES}.items()
    }


def _describe_index(folder: Path) -> dict[str, Any]:
    shards = [Snapshot.open(part) for part in layout.plaid_folders(folder)]
    record = shards[0].record
    return {
        "kind": "index",
        "format": record.format,
        "documents": sum(shard.record.documents for shard in shards),
        "shards": len(shards),
        "checkpoint": record.checkpoint,
        "fingerprint": record.fingerprint,
        **_shape(record.settings),
        "passages": record.passages,
        "hybrid": record.hybrid,
        "fields": sorted({name for shard in shards for name in shard.record.fields}),
        "nbits": shards[0].vectors.codec.nbits,
        "centroids": sum(len(shard.vectors.codec.centroids) for shard in shards),
        "stored_vectors": sum(int(shard.vectors.lengths.sum()) for shard in shards),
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
    shape = {name: getattr(settings, name) for name in ("pooler", "vectors", "dim", "query_maxlen", "doc_maxlen")}
    return {name: "whole" if value == WHOLE else value for name, value in shape.items()}
