"""A LangChain retriever. Needs the `langchain` extra."""

from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

from flint_colbert.index.index import Index


class FlintRetriever(BaseRetriever):
    """`invoke` also takes `k`, `ids` and `where`, for one call."""

    index: Index
    k: int = 4
    where: dict[str, Any] | None = None

    def _get_relevant_documents(self, query: str, *, run_manager: Any = None, **options: Any) -> list[Document]:
        options.pop("verbose", None)  # LangChain's own
        hits = self.index.search(query, **{"k": self.k, "where": self.where, **options})
        return [Document(hit.text, id=hit.id, metadata={**hit.metadata, "score": hit.score}) for hit in hits]
