"""Build and change a sharded index in Ray tasks. All the shards are published in one step."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import ujson
import xxhash

from flint_colbert.data.collection import Document
from flint_colbert.errors import FlintError
from flint_colbert.folders import Workspace, share
from flint_colbert.index import layout
from flint_colbert.index.build import Builder
from flint_colbert.index.change import change, require_ids
from flint_colbert.index.cluster import RETRIES, connect, gather
from flint_colbert.index.record import Record
from flint_colbert.index.store import Store, Written
from flint_colbert.model.encoder import Encoder
from flint_colbert.plaid.files import read_file, read_metadata
from flint_colbert.progress import note


def build_shards(
    builder: Builder, folder: Path, documents: Iterable[Document], count: int, overwrite: bool, address: str | None
) -> None:
    with layout.writing(folder) as work:
        layout.require_replaceable(folder, overwrite)
        sources, ids, digest = _deal(work, documents, list(range(count)))
        if len(ids) < count:
            raise FlintError(f"{count} shards need at least as many documents, and there are {len(ids)}")
        record, precision = builder.record(Written(digest=digest)), builder.encoder.asked_precision
        work.resume([asdict(record), count, builder.nbits, precision])
        note(f"Building {count} shards on Ray")
        shards = layout.shard_folders(work.next, count)
        _run(_build, [(*job, record, precision, builder.nbits) for job in zip(shards, sources, strict=True)], address)
        _publish(work, shards, record)


def change_shards(
    folder: Path, encoder: Encoder | None, documents: Iterable[Document], delete: list[str] | None, address: str | None
) -> int:
    with layout.writing(folder) as work:
        record, old = Record.parse(read_file(folder / layout.SHARDS), folder), layout.plaid_folders(folder)
        stored = [read_metadata(shard) for shard in old]
        smallest_first = sorted(range(len(old)), key=lambda number: stored[number]["flint"]["documents"])
        sources, ids, _ = _deal(work, documents, smallest_first)
        wanted = [*(delete or []), *ids]
        held = [Store(shard, one["num_chunks"]).rows_of(wanted)[1] for shard, one in zip(old, stored, strict=True)]
        require_ids(delete or [], set().union(*held))
        if encoder:
            encoder = record.fitted(encoder)
        loading = encoder and (replace(record, checkpoint=str(encoder.name)), encoder.asked_precision)
        shards = layout.shard_folders(work.next, len(old))
        shutil.rmtree(work.resumable, ignore_errors=True)
        shutil.rmtree(work.next, ignore_errors=True)
        try:
            for shard, copy in zip(old, shards, strict=True):
                share(shard, copy)
            jobs = zip(shards, sources, map(list, held), strict=True)
            _run(_change, [(*job, loading) for job in jobs if job[1].stat().st_size or job[2]], address)
            _publish(work, shards, replace(record, collection=""))
        finally:
            work.recover()
            work.clear()
        return len(ids)


def _deal(work: Workspace, documents: Iterable[Document], order: list[int]) -> tuple[list[Path], list[str], str]:
    """Write a file for each shard. Returns them, with the ids and a digest of the documents."""
    paths, ids, digest = [work.incoming / f"{n}.jsonl" for n in range(len(order))], [], xxhash.xxh3_128()
    with ExitStack() as stack:
        outputs = [stack.enter_context(paths[number].open("wb")) for number in order]
        for number, document in enumerate(documents):
            line = ujson.dumps(document).encode() + b"\n"
            outputs[number % len(outputs)].write(line)
            digest.update(line)
            ids.append(document.id)
    return paths, ids, digest.hexdigest()


def _dealt(path: Path) -> Iterator[Document]:
    with path.open("rb") as file:
        yield from (Document(*ujson.loads(line)) for line in file)


def _build(shard: Path, source: Path, record: Record, precision: str, nbits: int) -> None:
    builder = Builder(record.load_encoder(precision), nbits, record.passages, record.hybrid)
    builder.build(shard, _dealt(source), reuse=True)


def _change(shard: Path, source: Path, delete: list[str], loading: tuple[Record, str] | None) -> None:
    """A retry changes nothing more: it finds less to delete, and replaces what it had added."""
    encoder = loading[0].load_encoder(loading[1]) if loading and source.stat().st_size else None
    change(shard, encoder, _dealt(source), delete, strict=False)


def _run(task: Callable[..., None], jobs: list[tuple[Any, ...]], address: str | None) -> None:
    ray = connect(address)
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    cores = [int(node["CPU"]) for node in nodes] or [1]
    gpus = sum(node.get("GPU", 0) for node in nodes)
    share_of_cores = 1 if gpus else max(1, min(min(cores), sum(cores) // max(1, len(jobs))))
    remote = ray.remote(num_cpus=share_of_cores, num_gpus=int(gpus > 0), max_retries=RETRIES)(task)
    gather([remote.remote(*job) for job in jobs], "writing a shard")


def _publish(work: Workspace, shards: list[Path], record: Record) -> None:
    stored = [read_metadata(shard) for shard in shards]
    documents = sum(one["flint"]["documents"] for one in stored)
    record = replace(record, documents=documents, fields=sorted({f for one in stored for f in one["flint"]["fields"]}))
    layout.write_sealed(work.next / layout.SHARDS, {"flint": asdict(record), "shards": [one["seal"] for one in stored]})
    for leftover in work.next.glob(".*.flint"):
        shutil.rmtree(leftover)
    layout.publish(work)
