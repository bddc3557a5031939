"""A LlamaIndex retriever and reranker. Needs the `llama-index` extra."""

from typing import Any

from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle, TextNode
from pydantic import Field

from flint_colbert.data.metadata import Where
from flint_colbert.errors import FlintError
from flint_colbert.index.index import Index
from flint_colbert.model.encoder import Encoder


class FlintRetriever(BaseRetriever):
    def __init__(self, index: Index, similarity_top_k: int = 4, where: Where | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.index, self.similarity_top_k, self.where = index, similarity_top_k, where

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        hits = self.index.search(query_bundle.query_str, self.similarity_top_k, where=self.where)
        return [NodeWithScore(node=TextNode(id_=h.id, text=h.text, metadata=h.metadata), score=h.score) for h in hits]


class FlintRerank(BaseNodePostprocessor):
    encoder: Encoder = Field(exclude=True)
    top_n: int = Field(4, ge=1)

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise FlintError("reranking needs the query")
        ranking = self.encoder.rerank(query_bundle.query_str, [n.node.get_content(MetadataMode.EMBED) for n in nodes])
        return [NodeWithScore(node=nodes[position].node, score=score) for position, score in ranking[: self.top_n]]
