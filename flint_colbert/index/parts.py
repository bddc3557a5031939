"""A chunk of an index with its side files, and how chunks are joined and purged into a new one."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from flint_colbert.folders import share
from flint_colbert.index.shelf import Entry, Shelf, write_shelf
from flint_colbert.index.store import shelf_path
from flint_colbert.index.words import words_path, write_words
from flint_colbert.plaid import files
from flint_colbert.plaid.codec import Codec
from flint_colbert.plaid.packed import Chunk

_VECTORS_AT_ONCE = 1 << 16


def originals_path(folder: Path, number: int) -> Path:
    """Added vectors at 4 bits a dimension. New centroids start from these, so rounding errors never pile up."""
    return folder / f"{number}.originals.pt"


def to_originals(vectors: Tensor) -> Tensor:
    values = vectors.float()
    levels = (values * (7.5 / values.abs().amax(dim=1, keepdim=True).clamp(min=1e-9)) + 7.5).round().byte()
    return levels[:, ::2] << 4 | levels[:, 1::2]


def from_originals(packed: Tensor) -> Tensor:
    return normalize(torch.stack([packed >> 4, packed & 15], dim=2).flatten(1) - 7.5)


@dataclass
class Part:
    folder: Path
    number: int
    chunk: Chunk
    shelf: Shelf
    dropped: np.ndarray  # bool [rows]: to be deleted now

    @property
    def lengths(self) -> np.ndarray:
        return np.where(self.dropped, 0, self.chunk.lengths)

    @property
    def has_originals(self) -> bool:
        return originals_path(self.folder, self.number).exists()

    def kept(self, values: Tensor) -> Tensor:
        """Of `values`, one for each vector, those of the rows that stay."""
        return torch.from_numpy(values.numpy()[np.repeat(~self.dropped, self.chunk.lengths)])

    def originals(self, codec: Codec, places: Tensor | slice = slice(None)) -> Tensor:
        """A chunk that was built at once has none, and its compressed vectors stand in."""
        if self.has_originals:
            return torch.as_tensor(files.read_file(originals_path(self.folder, self.number))[places])
        codes, residuals = (tensor[places].split(_VECTORS_AT_ONCE) for tensor in self.chunk[:2])
        return torch.cat([to_originals(codec.decompress(*some)) for some in zip(codes, residuals, strict=True)])


def write_parts(parts: list[Part], folder: Path, number: int, codec: Codec, new: Codec | None, hybrid: bool) -> None:
    """Write `parts` as one chunk, compressed again if there is a `new` codec. A file that stays is shared."""
    first = parts[0]
    untouched = len(parts) == 1 and not first.dropped.any()

    def paths(place: Path, chunk: int) -> list[Path]:
        side = [path(place, chunk) for path in (shelf_path, words_path, originals_path)]
        return side if new else [*side, *files.chunk_paths(place, chunk)]

    if untouched:
        for source, target in zip(paths(first.folder, first.number), paths(folder, number), strict=True):
            if source.exists():
                share(source, target)
    else:
        write_shelf(shelf_path(folder, number), _entries(parts))
    if hybrid and not words_path(folder, number).exists():
        write_words(folder, number, Shelf(shelf_path(folder, number)))
    if (new or any(part.has_originals for part in parts)) and not originals_path(folder, number).exists():
        files.write_file(
            originals_path(folder, number), torch.cat([part.kept(part.originals(codec)) for part in parts])
        )
    if new:
        originals = files.read_file(originals_path(folder, number)).split(_VECTORS_AT_ONCE)
        pieces = [new.compress(from_originals(some)) for some in originals]
    elif untouched:
        return
    else:
        pieces = [(part.kept(part.chunk.codes), part.kept(part.chunk.residuals)) for part in parts]
    codes, residuals = (torch.cat(some) for some in zip(*pieces, strict=True))
    files.write_chunk(folder, number, Chunk(codes, residuals, np.concatenate([part.lengths for part in parts])))


def _entries(parts: list[Part]) -> Iterator[Entry | int]:
    offset = 0
    for part in parts:
        yield from ((one, offset + row, spans) for one, row, spans in part.shelf.entries() if not part.dropped[row])
        offset += part.shelf.size
    yield offset
