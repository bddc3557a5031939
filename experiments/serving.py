"""`flint serve` under 64 clients with writes going on, beside Flask around the stock Searcher with ColBERTv2.

python experiments/serving.py [--seconds 300]
"""

import argparse
import asyncio
import json
import logging
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

import aiohttp
import numpy as np
from common import WORK, colbertv2, dataset, row, token_level_index

import flint_colbert as flint

CLIENTS, TOKEN = 64, "only-for-this-benchmark"
HEADERS = {"Authorization": f"Bearer {TOKEN}"}


def stock_server(path, port):
    """The index is token-level; stock's own encoder, in float32, reads 32 tokens of each query."""
    from colbert import Checkpoint, Searcher
    from colbert.infra import ColBERTConfig
    from flask import Flask, request

    from flint_colbert.model.source import locate

    sys.stdout = sys.stderr
    logging.getLogger("werkzeug").setLevel("ERROR")
    flint.register()
    searcher, app = Searcher(str(path), verbose=0), Flask("stock")
    encoder = Checkpoint(str(locate(searcher.config.checkpoint)), ColBERTConfig(), verbose=0)

    @app.get("/api/search")
    def search():
        pids = searcher.dense_search(encoder.queryFromText([request.args["query"]]), 10)[0]
        return {"topk": [{"pid": pid, "text": searcher.collection[pid]} for pid in pids]}

    app.run("127.0.0.1", port)


async def ask(session, query):
    async with session.get("/api/search", params={"query": query, "k": 10}, raise_for_status=True) as reply:
        return [str(hit["pid"]) for hit in (await reply.json())["topk"]]


async def load(session, queries, seconds):
    """Each answer with its query, and how many came each second."""
    answers, numbers, started = [], count(), time.perf_counter()

    async def client():
        while time.perf_counter() - started < seconds:
            query = queries[next(numbers) % len(queries)]
            answers.append((query, await ask(session, query)))

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return answers, len(answers) / (time.perf_counter() - started)


async def write(session, seconds, pid):
    """Add a document every two seconds and delete every other. Returns those left, and the server's memory."""
    kept, memory, started = [], [], time.perf_counter()
    for number in count():
        if time.perf_counter() - started > seconds:
            return kept, memory
        new = {"id": f"new-{number}", "text": f"The harbour ferry leaves pier {number} at dawn."}
        (await session.post("/documents", json={"documents": [new]}, headers=HEADERS)).raise_for_status()
        kept.append(new["id"])
        if number % 2:
            (await session.delete(f"/documents/{kept.pop(-2)}", headers=HEADERS)).raise_for_status()
        memory.append(int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000)
        await asyncio.sleep(2)


async def connected(port, query):
    session = aiohttp.ClientSession(f"http://127.0.0.1:{port}")
    for _ in range(600):
        try:
            await ask(session, query)
            return session
        except aiohttp.ClientConnectionError:
            await asyncio.sleep(1)
    raise SystemExit("the server did not start")


def overhead(index, port, queries):
    connection, times = HTTPConnection("127.0.0.1", port), []

    def post(query):
        connection.request("POST", "/search", json.dumps({"query": query}), {"Content-Type": "application/json"})
        assert json.load(connection.getresponse())["hits"]

    for query in queries:
        marks = [time.perf_counter()]
        for search in (index.search, index.search, post, post):  # the first of a pair lets the other's threads rest
            search(query)
            marks.append(time.perf_counter())
        times.append(np.diff(marks)[[1, 3]] * 1000)
    print(f"Median ms in process and over HTTP: {np.median(times, axis=0)}; gap: {np.median(np.diff(times)):.2f}")


async def ours(path, queries, seconds):
    port, index = free_port(), flint.Index.open(path)
    expected = {query: [hit.id for hit in index.search(query)] for query in queries} if seconds else {}
    command = [sys.executable, "-m", "flint_colbert", "serve", path, f"--port={port}"]
    server = subprocess.Popen(command, env={**os.environ, "FLINT_TOKEN": TOKEN})
    try:
        async with await connected(port, queries[0]) as session:
            await asyncio.to_thread(overhead, index, port, queries[:70])  # the session must see idle links close
            if not seconds:
                return None
            (answers, rate), (kept, memory) = await asyncio.gather(
                load(session, queries, seconds), write(session, seconds, server.pid)
            )
    finally:
        server.terminate()
    old = ((query, [key for key in ids if not key.startswith("new-")], ids) for query, ids in answers)
    wrong = sum(len(ids) != 10 or known != expected[query][: len(known)] for query, known, ids in old)
    lost = set(kept) ^ {f"new-{n}" for n in range(len(memory)) if f"new-{n}" in index}
    print(f"{len(answers)} answers, {wrong} wrong; {len(memory)} additions, {len(lost)} lost")
    print("Private memory in each fifth of the run, MB:", [round(max(some)) for some in np.array_split(memory, 5)])
    return rate


async def stock(path, queries, seconds):
    server = multiprocessing.get_context("spawn").Process(target=stock_server, args=(path, port := free_port()))
    server.start()
    try:
        async with await connected(port, queries[0]) as session:
            return (await load(session, queries, seconds))[1]
    finally:
        server.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=300, help="0 measures only what HTTP adds")
    seconds, judged = parser.parse_args().seconds, dataset("scifact")
    queries = list(judged.queries.values())
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        path = flint.Index.build(Path(scratch, "index"), judged.corpus, colbertv2()).path
        if rate := asyncio.run(ours(path, queries, seconds)):
            theirs = asyncio.run(stock(token_level_index("scifact"), queries, seconds / 10))
            row("queries a second", "Flask and stock", "flint serve, with writes", "ratio")
            row("SciFact", theirs, rate, rate / theirs)
