"""What the server takes and gives."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from flint_colbert.data.text import MAX_DOCUMENT_CHARACTERS, check_query

MAX_QUERY_CHARACTERS = 100_000
MAX_HITS = 10_000
MAX_RERANKED = 1000

QueryText = Annotated[str, Field(min_length=1, max_length=MAX_QUERY_CHARACTERS), AfterValidator(check_query)]
Depth = Annotated[int, Field(ge=1, le=MAX_HITS)]
Text = Annotated[str, Field(max_length=MAX_DOCUMENT_CHARACTERS)]
Id = str | int


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Search(_Body):
    query: QueryText
    k: Depth = 10
    ids: list[Id] | None = Field(None, description="Search among these documents only.")
    where: dict[str, Any] | None = Field(None, examples=[{"lang": "en", "year": {"gte": 2020}}])


class ColbertSearch(BaseModel):
    query: QueryText
    k: int = Field(10, ge=1, description="As in ColBERT's server, at most 100 hits come back.")


class Rerank(_Body):
    query: QueryText
    documents: list[Text] = Field(max_length=MAX_RERANKED)
    k: Depth | None = None


class NewDocument(_Body):
    id: Id
    text: Text
    title: Text | None = None
    metadata: dict[str, Any] = {}


class Addition(_Body):
    documents: list[NewDocument] = Field(min_length=1)


class Deletion(_Body):
    ids: list[Id]


class Hit(BaseModel):
    id: str
    score: float
    text: str
    metadata: dict[str, Any] = {}
    span: tuple[int, int] | None = Field(None, description="Where a passage stands in its document.")


class Hits(BaseModel):
    hits: list[Hit]


class Ranked(BaseModel):
    index: int = Field(description="A position among the request's documents.")
    score: float


class Reranked(BaseModel):
    hits: list[Ranked]


class Count(BaseModel):
    documents: int = Field(description="How many the index now has.")


class Problem(BaseModel):
    detail: str
