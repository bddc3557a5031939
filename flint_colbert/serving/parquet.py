"""Export the fixed [V, dim] vectors, for a vector database to search."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from itertools import batched

import pyarrow as pa
import ujson
from pyarrow import parquet

from flint_colbert.data.collection import Documents, read_documents
from flint_colbert.errors import FlintError
from flint_colbert.folders import StrPath, absolute, new_file
from flint_colbert.model.encoder import Encoder
from flint_colbert.progress import progress

_DOCUMENTS_A_GROUP = 2048


def export(documents: Documents, out: StrPath, encoder: Encoder, columns: Mapping[str, str] | None = None) -> int:
    """Write each document's id, text, metadata as JSON, and uncompressed float32 vectors. Returns how many."""
    settings, path = encoder.settings, absolute(out)
    if settings.vectors == "all":
        raise FlintError("a token-level checkpoint has no fixed shape to export; use 16, 32 or 64 vectors")
    if path.exists() or not path.parent.is_dir():
        raise FlintError(
            f"{out} already exists; choose another path" if path.exists() else f"{path.parent} does not exist"
        )
    # A file is read through first, so that a bad line shows before any encoding.
    source = documents if isinstance(documents, str | os.PathLike) else list(read_documents(documents, columns))
    count = sum(1 for _ in read_documents(source, columns))
    shape = pa.list_(pa.list_(pa.float32(), settings.dim), settings.vectors)
    origin = {"checkpoint": encoder.name, "fingerprint": encoder.fingerprint, "settings": asdict(settings)}
    fields = [("id", pa.string()), ("text", pa.large_string()), ("metadata", pa.large_string()), ("vectors", shape)]
    table = pa.schema(fields, {"flint": ujson.dumps({"format": 1, **origin})})
    with (
        new_file(path) as partial,
        parquet.ParquetWriter(partial, table) as writer,
        progress("Encoding", count) as advance,
    ):
        for some in batched(read_documents(source, columns), _DOCUMENTS_A_GROUP):
            ids, texts, metadata = zip(*some, strict=True)
            values = pa.concat_arrays(
                [pa.array(v.numpy().ravel()) for v in encoder.encode(texts, "document", advance=advance)]
            )
            vectors = pa.FixedSizeListArray.from_arrays(
                pa.FixedSizeListArray.from_arrays(values, settings.dim), type=shape
            )
            writer.write_batch(
                pa.record_batch([ids, texts, [ujson.dumps(one or {}) for one in metadata], vectors], table)
            )
    return count
