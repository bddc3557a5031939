"""The README's example, and the encoder beside stock's, on the real checkpoint."""

import json
import re
from pathlib import Path

import tiny
import torch
from colbert import Checkpoint
from colbert.infra import ColBERTConfig

import flint_colbert as flint
from flint_colbert.model.runtime import has_int8
from flint_colbert.model.settings import DEFAULT_CHECKPOINT
from flint_colbert.model.source import locate


def test_the_stock_example_runs_as_written(tmp_path):
    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)[1]
    (tmp_path / "example.py").write_text(example)
    result = tiny.python("example.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[-1].startswith("Yeast makes bread rise")
    assert [json.loads(path.read_text()) for path in tmp_path.rglob("doclens.*.json")] == [[32, 32, 32]]


def test_token_vectors_are_stocks_and_int8_stays_close():
    flint.register()
    stock = Checkpoint(str(locate(DEFAULT_CHECKPOINT)), ColBERTConfig(), verbose=0)
    ours = flint.Encoder.from_pretrained(DEFAULT_CHECKPOINT, vectors="all", device="cpu")
    texts = ["Doesn't yeast (a fungus) make naïve bakers' bread rise?"]
    queries, documents = stock.queryFromText(texts), stock.docFromText(texts, keep_dims=False)[0]
    torch.testing.assert_close(ours.encode_queries(texts), queries, **tiny.AS_STOCK)
    torch.testing.assert_close(ours.encode_documents(texts)[0], documents, **tiny.AS_STOCK)
    if has_int8(ours.device):
        rounded = flint.Encoder(ours.network, precision="int8", device="cpu").encode_queries(texts)
        assert (rounded * queries.cpu()).sum(dim=2).mean() > 0.997
