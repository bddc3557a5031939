"""What each released format stored must open whole. Add a folder to stored/ for a new format; never change one."""

import json
from pathlib import Path

import pytest

import flint_colbert as flint


@pytest.mark.parametrize("folder", sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_checkpoint_and_index_give_the_hits_that_they_gave(folder):
    expected = json.loads((folder / "expected.json").read_text())
    hits = flint.Index.open(folder / "index", folder / "checkpoint").search(expected["query"], 100)
    assert [(hit.id, hit.score, hit.text) for hit in hits] == [
        (identifier, pytest.approx(score, abs=5e-3), text) for identifier, score, text in expected["hits"]
    ]
