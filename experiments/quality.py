"""nDCG@10 of each pooler on ColBERTv2's backbone, by exact MaxSim and through a 2-bit index, with index sizes.

python experiments/quality.py [DATASET ...]
"""

import argparse

from common import colbertv2, dataset, row

from flint_colbert.evaluation.evaluate import evaluate

SYSTEMS = {"every token": {"vectors": "all"}, "anchor, V=32": {"vectors": 32}}
ON_SCIFACT = {
    "anchor, V=16": {"vectors": 16},
    "anchor, V=64": {"vectors": 64},
    "every token, documents cut at 300": {"vectors": "all", "doc_maxlen": 300},
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", nargs="*", default=["scifact", "tomt-books", "nfcorpus"])
    row("data set", "system", "exact", "index", "index MB")
    for name in parser.parse_args().datasets:
        judged = dataset(name)
        for system, settings in (SYSTEMS | ON_SCIFACT if name == "scifact" else SYSTEMS).items():
            encoder = colbertv2(**settings)
            cells = [evaluate(judged, encoder, exact=True)["nDCG@10"], "", ""]
            if encoder.settings.pooler == "anchor" or (name, system) == ("scifact", "every token"):
                indexed = evaluate(judged, encoder)
                cells[1:] = indexed["nDCG@10"], f"{indexed['index_bytes'] / 1e6:.1f}"
            row(name, system, *cells)
