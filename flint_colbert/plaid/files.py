"""Read and write the files of a stock PLAID index."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import ujson
from numba import njit

from flint_colbert.errors import FlintError, Unavailable, first_line
from flint_colbert.folders import new_file
from flint_colbert.plaid.codec import Codec
from flint_colbert.plaid.packed import Chunk, PackedVectors, starts

METADATA = "metadata.json"
CODEC_FILES = ("buckets.pt", "avg_residual.pt", "centroids.pt")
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
    if not is_index(folder) and not (folder / METADATA).exists():
        raise FlintError(f"{folder} is not an index: it has no centroids.pt")
    metadata: dict[str, Any] = read_file(folder / METADATA)
    return metadata


def read_codec(folder: Path) -> Codec:
    cutoffs, weights = read_file(folder / "buckets.pt")
    return Codec(read_file(folder / "centroids.pt").half(), cutoffs.float(), weights.float())


def chunk_paths(folder: Path, number: int) -> list[Path]:
    return [folder / name for name in (f"{number}.codes.pt", f"{number}.residuals.pt", f"doclens.{number}.json")]


def read_chunk(folder: Path, number: int) -> Chunk:
    codes, residuals, lengths = map(read_file, chunk_paths(folder, number))
    return Chunk(codes, residuals, np.array(lengths, np.int64))


def map_index(folder: Path) -> PackedVectors:
    """Memory-map an index, so that processes share one copy."""
    chunks = [read_chunk(folder, number) for number in range(read_metadata(folder)["num_chunks"])]
    codec, (ivf, lengths) = read_codec(folder), read_file(folder / "ivf.pid.pt")
    try:
        return PackedVectors(codec, chunks, ivf[: lengths.sum()].int(), lengths.long())
    except FlintError as error:
        raise Unavailable(f"the index {folder} is damaged: {error}") from None


def write_codec(folder: Path, codec: Codec) -> None:
    write_file(folder / "buckets.pt", (codec.cutoffs, codec.weights))
    write_file(folder / "avg_residual.pt", codec.weights.abs().mean())  # stock loads it and never uses it
    write_file(folder / "centroids.pt", codec.centroids)


def has_codec(folder: Path) -> bool:
    return (folder / "centroids.pt").exists()


def write_chunk(folder: Path, number: int, chunk: Chunk) -> None:
    for path, value in zip(chunk_paths(folder, number), (*chunk[:2], chunk.lengths.tolist()), strict=True):
        write_file(path, value)


def has_chunk(folder: Path, number: int) -> bool:
    return chunk_paths(folder, number)[-1].exists()


def finish_index(folder: Path, chunk_count: int, config: dict[str, Any]) -> dict[str, Any]:
    """Write the inverted lists for the codec and chunks in `folder`. Returns what belongs in metadata.json."""
    codec, chunks = read_codec(folder), [read_chunk(folder, number) for number in range(chunk_count)]
    rows = vectors = 0
    for number, chunk in enumerate(chunks):
        counts = {"num_passages": len(chunk.lengths), "num_embeddings": len(chunk.codes)}
        write_file(folder / f"{number}.metadata.json", {"passage_offset": rows, "embedding_offset": vectors, **counts})
        rows, vectors = rows + len(chunk.lengths), vectors + len(chunk.codes)
    write_file(folder / "ivf.pid.pt", invert(chunks, len(codec.centroids)))
    sizes = {"num_chunks": chunk_count, "num_partitions": len(codec.centroids), "num_embeddings": vectors}
    config = {**config, "dim": codec.dim, "nbits": codec.nbits}
    return {"config": config, **sizes, "avg_doclen": round(vectors / rows, 3)}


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


def read_file(path: Path) -> Any:
    try:
        if path.suffix == ".json":
            return ujson.loads(path.read_bytes())
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except FileNotFoundError:
        raise Unavailable(f"the index {path.parent} is damaged: {path.name} is missing") from None
    except (ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise Unavailable(f"the index {path.parent} is damaged: {path.name} ({first_line(error)[:80]})") from None


def write_file(path: Path, value: Any) -> None:
    with new_file(path) as partial, partial.open("wb") as file:
        if path.suffix == ".json":
            file.write(ujson.dumps(value, indent=2 if isinstance(value, dict) else 0).encode())
        else:
            try:
                torch.save(value, file)
            except RuntimeError as error:  # torch hides a full disk behind its failure to close the archive
                raise error.__context__ or error from None
