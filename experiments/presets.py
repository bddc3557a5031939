"""Take a few steps of each of the paper's recipes on its real backbone, then save, index and search.

Only the batch, the passages a query and the number of steps are cut, to fit a CPU.

    python experiments/presets.py
"""

import tempfile
from itertools import islice
from pathlib import Path

from common import dataset, row

import flint_colbert as flint
from flint_colbert.data.examples import Example, Examples
from flint_colbert.training.recipe import PRESETS
from flint_colbert.training.train import train

if __name__ == "__main__":
    texts = [document.text[:400] for document in islice(dataset("cranfield").documents(), 12)]
    lists = [Example(texts[n][:60], texts[n : n + 3], [3.0, 0.0, -1.0], f"text {n}") for n in range(8)]
    row("preset", "backbone", "last loss", "mean cosine", "own text found", "tokens in", "vectors out")
    for name, preset in PRESETS.items():
        recipe = preset.override(["steps=2", "batch=2", "accumulate=1", f"freeze_steps={min(preset.freeze_steps, 1)}"])
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "model")
            last = train(Examples(len(lists), lists.__getitem__, ""), model, recipe)["validation"][-1]
            index = flint.Index.build(Path(scratch, "index"), texts, model, nbits=4)
            found = sum(hits[0].text == text for text, hits in zip(texts, index.search_many(texts), strict=True))
            network, long = index.encoder.network, " ".join(texts * 10)
            maxlen = min(4000, network.architecture.window)
            tokens = next(network.tokenizer.batches(network.tokenizer.split([long]), "document", 1, maxlen))[1]
            shape = list(index.encoder.encode([long], "document", maxlen)[0].shape)
            figures = last["training_loss"], last["cosine"], f"{found} of {len(texts)}", int(tokens.attended.sum())
            row(name, recipe.backbone, *figures, shape)
