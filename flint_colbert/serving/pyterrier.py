"""A PyTerrier transformer. Needs the `pyterrier` extra."""

import pandas as pd
import pyterrier as pt

from flint_colbert.index.index import Index


class FlintRetriever(pt.Transformer):
    """Retrieves for a frame of queries. Given a frame of results, it scores those documents again."""

    def __init__(self, index: Index, num_results: int = 1000) -> None:
        self.index, self.num_results = index, num_results

    def transform(self, inp: pd.DataFrame) -> pd.DataFrame:
        pt.validate.columns(inp, includes=["qid", "query"])
        queries, reranks = inp.drop_duplicates("qid"), "docno" in inp.columns
        if reranks:
            given = [list(some) for _, some in inp.groupby("qid", sort=False)["docno"]]
            found = [self.index.search(text, len(ids), ids) for text, ids in zip(queries["query"], given, strict=True)]
        else:
            found = self.index.search_many(queries["query"], self.num_results)
        rows = [
            (key, hit.id, hit.text, hit.score, rank)
            for key, hits in zip(queries["qid"], found, strict=True)
            for rank, hit in enumerate(hits)
        ]
        results = pd.DataFrame(rows, columns=["qid", "docno", "text", "score", "rank"])
        others = inp.drop(columns=["text", "score", "rank"], errors="ignore")
        return results.merge(others, on=["qid", "docno"] if reranks else "qid")

    def __repr__(self) -> str:
        return f"FLINT({self.index.path.name})"
