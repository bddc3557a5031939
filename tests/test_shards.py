"""Shards on a private Ray that stays on loopback."""

import os
import signal
import sys
from pathlib import Path

import pytest
import tiny
from colbert import Searcher
from tiny import contents

import flint_colbert as flint
from flint_colbert import FlintError, Index
from flint_colbert.index.cluster import connect
from flint_colbert.index.info import describe

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 15) or tiny.ON_GPU, reason="Ray has no build for Python 3.15")


@pytest.fixture(scope="module")
def ray():
    before = dict(os.environ)
    yield (ray := connect())
    ray.shutdown()
    os.environ.clear()
    os.environ.update(before)


def test_a_single_machine_index_never_imports_ray(colbert, tmp_path):
    program = f"import sys, flint_colbert; flint_colbert.Index.build('i', ['bap'], {colbert!r}).search('bap')\n"
    program += "print('ray' in sys.modules)"
    assert tiny.python("-c", program, cwd=tmp_path).stdout == "False\n"


def test_shards_act_as_one_index(ray, encoder, passages, tmp_path):
    documents = [{"id": f"d{n}", "text": text, "tens": n // 10} for n, text in enumerate(passages)]
    index = Index.build(tmp_path / "index", documents, encoder, shards=2)
    assert {node["NodeManagerAddress"] for node in ray.nodes()} == {"127.0.0.1"}
    assert [hits[0].id for hits in index.search_many(passages[:4])] == ["d0", "d1", "d2", "d3"]
    hits = index.search(passages[0], k=500)
    assert len(hits) == len(index) == 120 and hits == sorted(hits, key=lambda hit: -hit.score)
    assert {hit.id for hit in index.search("bap", ids=["d7", "d8", "d30"], where={"tens": 0})} == {"d7", "d8"}
    flint.register()
    assert Searcher(str(index.path / "1.shard")).search(passages[3], k=1)[0] == [1]

    new = tiny.texts(2, 29, seed=8)
    index.add({"d1": new[0], "new": new[1]})
    index.delete(["d2", "d3"])
    assert [index.search(text)[0].id for text in new] == ["d1", "new"] and index.get("d1").text == new[0]
    assert len(index.search("bap", k=500)) == describe(index.path, verify=True)["documents"] == len(index) == 119
    before = contents(tmp_path)
    with pytest.raises(FlintError, match="id typo"):
        index.delete(["d4", "typo"])
    assert contents(tmp_path) == before

    (actor, _), answer = index._actors._running.values(), index.search(passages[9])
    os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
    assert index.search(passages[9]) == answer

    Path(index.path, "1.shard").rename(tmp_path / "lost")
    for call in (lambda: Index.open(index.path, encoder), lambda: index.search("bap")):
        with pytest.raises(FlintError, match=r"1\.shard is missing"):
            call()
    assert len(Index.build(index.path, ["bap"], encoder, overwrite=True)) == 1 and not list(index.path.glob("*shard*"))
