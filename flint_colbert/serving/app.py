"""The HTTP routes."""

import math
import re
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager
from typing import Annotated, Any

import ujson
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from flint_colbert import __version__
from flint_colbert.data.collection import Document
from flint_colbert.data.text import with_title
from flint_colbert.errors import FlintError, Unavailable
from flint_colbert.index.change import UnknownId
from flint_colbert.index.index import Index
from flint_colbert.serving import schema
from flint_colbert.serving.gate import Gate
from flint_colbert.serving.lane import Overloaded
from flint_colbert.serving.service import Service

_COLBERT_MOST_HITS = 100
_PROBLEMS: dict[int | str, Any] = {status: {"model": schema.Problem} for status in (400, 401, 403, 404, 413, 422, 503)}

_routes = APIRouter(responses=_PROBLEMS)
_writes = APIRouter(responses=_PROBLEMS, dependencies=[Depends(HTTPBearer(auto_error=False))])  # `Gate` enforces it


def create_app(
    index: Index, token: str | None = None, exposed: bool = False, hosts: Collection[str] = (), queue: int = 128
) -> FastAPI:
    """`exposed` says that the server listens beyond loopback, where every request needs the token."""
    service = Service(index, queue)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await service.search("a first query, which loads the model and the kernels")
        yield
        service.close()

    app = FastAPI(title="FLINT", version=__version__, lifespan=lifespan, redoc_url=None, redirect_slashes=False)
    app.state.service = service
    app.include_router(_routes)
    app.include_router(_writes)
    app.add_middleware(Gate, token=token, exposed=exposed, hosts=hosts, observe=service.observe)
    for kind in (FlintError, OSError, Overloaded, RequestValidationError):
        app.add_exception_handler(kind, _problem)
    return app


def _json(value: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(ujson.dumps(value), status, headers, "application/json")


async def _problem(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # without the input, which FastAPI would send back
        faults = (f"{'.'.join(map(str, one['loc'][1:] or one['loc']))}: {one['msg']}" for one in error.errors()[:5])
        return _json({"detail": "; ".join(faults)}, 422)
    if isinstance(error, Overloaded | Unavailable | OSError):
        return _json({"detail": str(error) or "too many requests are waiting"}, 503, {"Retry-After": "1"})
    return _json({"detail": str(error)}, 404 if isinstance(error, UnknownId) else 422)


@_routes.post("/search", response_model=schema.Hits)
async def search(body: schema.Search, request: Request) -> Response:
    """The best min(k, matches) documents."""
    hits = await request.app.state.service.search(body.query, k=body.k, ids=body.ids, where=body.where)
    return _json({"hits": [hit.to_json() for hit in hits]})


@_routes.get("/api/search")
async def colbert_search(asked: Annotated[schema.ColbertSearch, Query()], request: Request) -> Response:
    """Answers as ColBERT's own server does. A `pid` is the document's id, as a number if it is one."""
    hits = await request.app.state.service.search(asked.query, k=min(asked.k, _COLBERT_MOST_HITS))
    odds = [math.exp(hit.score - hits[0].score) for hit in hits]
    chances = [one / sum(odds) for one in odds]
    topk = [
        {"text": hit.text, "long_text": hit.text, "pid": _pid(hit.id), "rank": n, "score": hit.score, "prob": chance}
        for n, (hit, chance) in enumerate(zip(hits, chances, strict=True), start=1)
    ]
    return _json({"query": asked.query, "topk": topk})


@_routes.post("/api/search")
async def colbert_search_by_post(body: schema.ColbertSearch, request: Request) -> Response:
    """The same, for DSPy's client with `post_requests=True`."""
    return await colbert_search(body, request)


def _pid(identifier: str) -> int | str:
    return int(identifier) if re.fullmatch(r"0|[1-9][0-9]{0,14}", identifier) else identifier


@_routes.post("/rerank", response_model=schema.Reranked)
async def rerank(body: schema.Rerank, request: Request) -> Response:
    """Order the given texts by exact MaxSim. The index is not consulted."""
    service = request.app.state.service
    ranking = await service.reranks.run(lambda: service.index.encoder.rerank(body.query, body.documents))
    return _json({"hits": [{"index": position, "score": score} for position, score in ranking[: body.k]]})


@_routes.get("/documents/{id:path}", response_model=schema.NewDocument)
def get_document(id: str, request: Request) -> Response:
    return _json(request.app.state.service.index.get(id)._asdict())


@_writes.post("/documents", response_model=schema.Count)
async def add_documents(body: schema.Addition, request: Request) -> Response:
    """Add documents, in place of any that have their ids. Searches see them once this returns."""
    documents = (
        Document(
            str(one.id), one.text if one.title is None else with_title(one.title, one.text, "documents"), one.metadata
        )
        for one in body.documents
    )
    return await _write(request, Index.add, documents)


@_writes.post("/documents/delete", response_model=schema.Count)
async def delete_documents(body: schema.Deletion, request: Request) -> Response:
    """Delete several documents, all or none."""
    return await _write(request, Index.delete, body.ids)


@_writes.delete("/documents/{id:path}", response_model=schema.Count)
async def delete_document(id: str, request: Request) -> Response:
    return await _write(request, Index.delete, [id])


async def _write(request: Request, change: Any, argument: object) -> Response:
    service = request.app.state.service

    def write() -> int:
        change(service.index, argument)
        return len(service.index)

    return _json({"documents": await service.writes.run(write)})


@_routes.get("/health")
def health(request: Request) -> Response:
    return _json({"status": "ok", "documents": len(request.app.state.service.index)})


@_routes.get("/metrics", response_class=Response)
def metrics(request: Request) -> Response:
    """In Prometheus's format."""
    return Response(generate_latest(request.app.state.service.metrics), media_type=CONTENT_TYPE_LATEST)
