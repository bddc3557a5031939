"""What each released format stored must open whole. Add a folder to stored/ for a new format; never change one."""

import json
import shutil
from pathlib import Path

import pytest

import flint_colbert as flint
from flint_colbert.index.info import describe

STORED = Path(__file__).with_name("stored")


def checkpoint(folder):
    return (folder if (folder / "checkpoint").exists() else STORED / "format-1") / "checkpoint"


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_index_gives_the_hits_that_it_gave_and_can_be_changed(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    index = flint.Index.open(shutil.copytree(folder / "index", tmp_path / "index"), checkpoint(folder))
    hits = index.search(expected["query"], 100)
    assert [(hit.id, hit.score, hit.text) for hit in hits] == [
        (identifier, pytest.approx(score, abs=5e-3), text) for identifier, score, text in expected["hits"]
    ]
    index.add([{"id": "new", "text": "bap", "kind": "new"}])
    index.delete([hits[0].id])
    assert [hit.id for hit in index.search("bap", where={"kind": "new"})] == ["new"]
    assert describe(index.path, verify=True)["documents"] == len(hits)


def test_an_encoder_that_boosts_serves_an_index_that_does_not():
    folder = STORED / "format-2-anchor"
    expected = json.loads((folder / "expected.json").read_text())
    assert not flint.Encoder.from_pretrained(checkpoint(folder)).settings.boost
    encoder = flint.Encoder.from_pretrained(checkpoint(STORED / "format-3"))  # the same weights
    index = flint.Index.open(folder / "index", encoder)
    _, score, text = expected["hits"][0]
    assert index.search(text, 1)[0].score == pytest.approx(score, abs=5e-3)
    assert encoder.settings.boost and not index.encoder.settings.boost
