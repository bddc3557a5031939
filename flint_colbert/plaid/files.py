"""Read and write the files of a stock PLAID index."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ujson
from numba import njit

from flint_colbert.errors import FlintError, first_line
from flint_colbert.folders import new_file
from flint_colbert.plaid.codec import Codec
from flint_colbert.plaid.packed import Chunk, PackedVectors, starts

METADATA = "metadata.json"
STOCK_FILES = re.compile(
    r"(centroids|avg_residual|buckets|ivf|ivf\.pid|sample\.\d+|\d+\.codes|\d+\.residuals)\.pt"
    r"|(metadata|plan|doclens\.\d+|\d+\.metadata)\.json"
)


def is_index(folder: Path) -> bool:
    """Whether `folder` holds a PLAID index, or the start that stock made on one."""
    return any((folder / name).is_file() for name in ("centroids.pt", "ivf.pid.pt", "sample.0.pt"))


def read_metadata(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise FlintError(f"{folder} is not an index" if folder.exists() else f"there is no index at {folder}")
    if not is_index(folder):
        raise FlintError(f"{folder} is not an index: it has no centroids.pt")
    metadata: dict[str, Any] = _read(folder / METADATA)
    return metadata


def read_codec(folder: Path) -> Codec:
    cutoffs, weights = _read(folder / "buckets.pt")
    return Codec(_read(folder / "centroids.pt").half(), cutoffs.float(), weights.float())


def read_chunk(folder: Path, number: int) -> Chunk:
    lengths = np.array(_read(folder / f"doclens.{number}.json"), np.int64)
    return Chunk(_read(folder / f"{number}.codes.pt"), _read(folder / f"{number}.residuals.pt"), lengths)


def map_index(folder: Path) -> PackedVectors:
    """Memory-map an index, so that processes share one copy."""
    chunks = [read_chunk(folder, number) for number in range(read_metadata(folder)["num_chunks"])]
    codec, (ivf, lengths) = read_codec(folder), _read(folder / "ivf.pid.pt")
    try:
        return PackedVectors(codec, chunks, ivf[: lengths.sum()].int(), lengths.long())
    except FlintError as error:
        raise FlintError(f"the index {folder} is damaged: {error}") from None


def write_codec(folder: Path, codec: Codec) -> None:
    _write(folder / "buckets.pt", (codec.cutoffs, codec.weights))
    _write(folder / "avg_residual.pt", codec.weights.abs().mean())  # stock loads it and never uses it
    _write(folder / "centroids.pt", codec.centroids)


def has_codec(folder: Path) -> bool:
    return (folder / "centroids.pt").exists()


def write_chunk(folder: Path, number: int, chunk: Chunk) -> None:
    _write(folder / f"{number}.codes.pt", chunk.codes)
    _write(folder / f"{number}.residuals.pt", chunk.residuals)
    _write(folder / f"doclens.{number}.json", chunk.lengths.tolist())


def has_chunk(folder: Path, number: int) -> bool:
    return (folder / f"doclens.{number}.json").exists()


def finish_index(folder: Path, chunk_count: int, config: dict[str, Any], **extra: Any) -> None:
    """Write the inverted lists and the metadata for the codec and chunks in `folder`."""
    codec, chunks = read_codec(folder), [read_chunk(folder, number) for number in range(chunk_count)]
    rows = vectors = 0
    for number, chunk in enumerate(chunks):
        counts = {"num_passages": len(chunk.lengths), "num_embeddings": len(chunk.codes)}
        _write(folder / f"{number}.metadata.json", {"passage_offset": rows, "embedding_offset": vectors, **counts})
        rows, vectors = rows + len(chunk.lengths), vectors + len(chunk.codes)
    _write(folder / "ivf.pid.pt", invert(chunks, len(codec.centroids)))
    sizes = {"num_chunks": chunk_count, "num_partitions": len(codec.centroids), "num_embeddings": vectors}
    config = {**config, "dim": codec.dim, "nbits": codec.nbits}
    _write(folder / METADATA, {"config": config, **sizes, "avg_doclen": vectors / rows, **extra})


def invert(chunks: list[Chunk], centroids: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverted lists, joined, and the length of each: a counting sort, in two passes."""

    def deal(places: np.ndarray, ivf: np.ndarray) -> np.ndarray:
        latest, row = np.full(centroids, -1, np.int32), 0
        for chunk in chunks:
            _deal_rows(chunk.codes.numpy(), chunk.lengths, row, latest, places, ivf)
            row += len(chunk.lengths)
        return places

    lengths = deal(np.zeros(centroids, np.int64), np.empty(0, np.int32))
    ivf = np.empty(lengths.sum(), np.int32)
    deal(starts(lengths), ivf)
    return torch.from_numpy(ivf), torch.from_numpy(lengths)


@njit(cache=True, boundscheck=True)
def _deal_rows(
    codes: np.ndarray, lengths: np.ndarray, row: int, latest: np.ndarray, places: np.ndarray, ivf: np.ndarray
) -> None:
    """Put each row, once, at the next place of each centroid that it touches. With an empty `ivf`, only count."""
    start = 0
    for length in lengths:
        for code in codes[start : start + length]:
            if latest[code] != row:
                latest[code] = row
                if len(ivf):
                    ivf[places[code]] = row
                places[code] += 1
        start += length
        row += 1


def _read(path: Path) -> Any:
    try:
        if path.suffix == ".json":
            return ujson.loads(path.read_bytes())
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise FlintError(f"the index {path.parent} is damaged: {path.name} is missing") from None
    except (ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise FlintError(f"the index {path.parent} is damaged: {path.name} ({first_line(error)[:80]})") from None


def _write(path: Path, value: Any) -> None:
    with new_file(path) as partial, partial.open("wb") as file:
        if path.suffix == ".json":
            file.write(ujson.dumps(value, indent=2 if isinstance(value, dict) else 0).encode())
        else:
            torch.save(value, file)
