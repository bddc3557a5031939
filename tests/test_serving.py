"""The HTTP server: in this process, and as `flint serve` on a loopback port."""

import http.client
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import tiny
from fastapi.testclient import TestClient

from flint_colbert import Index, folders
from flint_colbert.serving.app import create_app

TOKEN = {"Authorization": "Bearer secret"}


@pytest.fixture
def index(tmp_path, encoder, passages):
    documents = [{"id": n, "text": text, "odd": n % 2} for n, text in enumerate(passages)]
    return Index.build(tmp_path / "index", documents, encoder)


def client_of(index, **options):
    return TestClient(create_app(index, **options), "http://localhost")


@contextmanager
def served(index):
    command = [sys.executable, "-m", "flint_colbert", "serve", index.path, "--port", "0"]
    environment = {**os.environ, "FLINT_TOKEN": "secret"}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as server:
        try:
            yield (
                server,
                next(found[0] for line in server.stdout if (found := re.search(r"http://127.0.0.1:\d+", line))),
            )
        finally:
            server.kill()


def test_searches_reranks_and_writes(index, passages):
    with client_of(index, token="secret") as client:
        hits = client.post("/search", json={"query": passages[4], "k": 3, "where": {"odd": 1}}).json()["hits"]
        assert hits == [hit.to_json() for hit in index.search(passages[4], 3, where={"odd": 1})]
        ranked = client.post("/rerank", json={"query": passages[2], "documents": passages[:5], "k": 2}).json()["hits"]
        assert [(one["index"], one["score"]) for one in ranked] == index.encoder.rerank(passages[2], passages[:5])[:2]
        new = {"id": "a/b", "text": "bap", "metadata": {"text": "kept"}}
        assert client.post("/documents", json={"documents": [new]}, headers=TOKEN).json() == {"documents": 121}
        assert client.get("/documents/a/b").json() == new
        assert client.delete("/documents/a/b", headers=TOKEN).json() == {"documents": 120}
        assert client.post("/documents/delete", json={"ids": [0, "1"]}, headers=TOKEN).json() == {"documents": 118}
        with folders.workspace(index.path):
            assert client.delete("/documents/2", headers=TOKEN).status_code == 503
        assert client.get("/health").json() == {"status": "ok", "documents": 118}
        assert 'flint_requests_total{route="/search",status="200"} 1.0' in client.get("/metrics").text


def test_a_bad_request_names_its_field(index):
    with client_of(index, token="secret") as client:
        for path, body, status, cause in [
            ("/search", {}, 422, "query"),
            ("/search", {"query": " "}, 422, "query"),
            ("/search", {"query": "bap", "k": 0}, 422, "k:"),
            ("/search", {"query": "bap", "top_k": 5}, 422, "top_k"),
            ("/search", {"query": "bap", "where": {"even": 1}}, 422, "field even"),
            ("/search", {"query": "bap", "ids": ["typo"]}, 404, "id typo"),
            ("/rerank", {"query": "bap", "documents": [None]}, 422, "documents.0"),
            ("/documents", {"documents": [{"id": "a"}]}, 422, "documents.0.text"),
            ("/documents", {"documents": [{"id": "a", "text": ""}] * 2}, 422, "repeats the id a"),
        ]:
            response = client.post(path, json=body, headers=TOKEN)
            assert response.status_code == status and cause in response.json()["detail"]
        assert client.post("/search", content=iter([b" " * (1 << 20)] * 5)).status_code == 413


def test_who_may_read_and_write(index, cli):
    def statuses(client, headers):
        read, write = (
            client.get("/api/search?query=bap", headers=headers),
            client.delete("/documents/x", headers=headers),
        )
        return read.status_code, write.status_code

    with client_of(index, hosts=["proxy.test"]) as client:
        assert statuses(client, TOKEN) == statuses(client, {"Host": "proxy.test:80"}) == (200, 403)
        assert statuses(client, {"Host": "page.test"}) == (403, 403)
    with client_of(index, token="secret") as client:
        assert statuses(client, {"Authorization": "Bearer wrong"}) == (200, 401)
    with client_of(index, token="secret", exposed=True) as client:
        assert (statuses(client, {}), statuses(client, TOKEN)) == ((401, 401), (200, 404))
    assert "needs a token" in cli("serve", "no-index", "--host", "0.0.0.0", fails=True)


def test_waiting_queries_share_a_batch_and_the_rest_are_turned_away(index, passages, monkeypatch):
    encode, entered, go, batches = index.encoder.encode, threading.Event(), threading.Event(), []

    def held(texts, side):
        batches.append(len(texts))
        entered.set()
        go.wait(60)
        return encode(texts, side)

    with client_of(index, queue=4) as client, ThreadPoolExecutor(8) as pool:
        monkeypatch.setattr(index.encoder, "encode", held)
        replies = [pool.submit(client.post, "/search", json={"query": passages[0]})]
        entered.wait(60)
        replies += [pool.submit(client.post, "/search", json={"query": text}) for text in passages[1:5]]
        while "flint_waiting_queries 4.0" not in client.get("/metrics").text:
            time.sleep(0.01)
        assert client.post("/search", json={"query": "bap"}).status_code == 503
        go.set()
        assert [reply.result().json()["hits"][0]["id"] for reply in replies] == list("01234") and batches == [1, 4]


def test_the_command_serves_dspy_and_survives_schemathesis_and_finishes_what_is_in_flight(index, passages, tmp_path):
    with served(index) as (server, url):
        program = f"""
import dspy
for post in (False, True):
    best, *rest = dspy.ColBERTv2(url="{url}/api/search", post_requests=post)({passages[5]!r}, k=3)
    print(best.pid, best.rank, best.long_text == {passages[5]!r}, len(rest))
"""
        offline = {"DSPY_CACHEDIR": str(tmp_path / "dspy"), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        result = tiny.python("-c", program, env=os.environ | offline)
        assert result.stdout.splitlines() == ["5 1 True 2"] * 2, result.stderr

        options = ["--checks=not_a_server_error", "--max-examples=15", "--seed=0", "-H", "Authorization: Bearer secret"]
        result = tiny.python("-m", "schemathesis.cli", "run", f"{url}/openapi.json", *options, cwd=tmp_path)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr

        oversized = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
        oversized.request("POST", "/search", headers={"Content-Length": str(10**9)})  # no body is ever sent
        assert oversized.getresponse().status == 413

        def slow_body():
            yield b'{"query": "bap",'
            time.sleep(0.5)
            server.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            yield b'"k": 2}'

        reply = httpx.post(
            f"{url}/search", content=slow_body(), headers={"Content-Type": "application/json"}, timeout=60
        )
        assert len(reply.json()["hits"]) == 2
        assert passages[5].split()[0] + "+" not in (log := server.stdout.read()) and "Traceback" not in log
