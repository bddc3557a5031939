"""The work behind the routes. Searches, reranking and writes each have a lane, so none waits for another."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flint_colbert.index.index import Index
from flint_colbert.index.snapshot import Hit, Request
from flint_colbert.serving.lane import Lane

_CHARACTERS_A_PLACE = 2000  # a longer query takes more than one place in the queue
_BATCH = 32
_SLOW_JOBS = 16
_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Service:
    def __init__(self, index: Index, queue: int) -> None:
        self.index, self.metrics = index, CollectorRegistry()
        self._searches = Lane(self._search_all, queue, _BATCH)
        self.reranks, self.writes = (Lane(_call_each, _SLOW_JOBS) for _ in range(2))
        kept: dict[str, Any] = {"namespace": "flint", "registry": self.metrics}
        self._requests = Counter("requests", "Requests answered.", ["route", "status"], **kept)
        self._seconds = Histogram("request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, **kept)
        self._batches = Histogram("batch_queries", "Queries encoded together.", buckets=(1, 2, 4, 8, 16, 32), **kept)
        Gauge("waiting_queries", "Places taken in the queue.", **kept).set_function(lambda: self._searches.load)
        Gauge("documents", "Documents in the index.", **kept).set_function(index.__len__)
        ProcessCollector(registry=self.metrics)

    async def search(self, query: str, **options: Any) -> list[Hit]:
        hits: list[Hit] = await self._searches.run((query, options), 1 + len(query) // _CHARACTERS_A_PLACE)
        return hits

    def observe(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def close(self) -> None:
        for lane in (self._searches, self.reranks, self.writes):
            lane.close()

    def _search_all(self, jobs: list[tuple[str, dict[str, Any]]]) -> list[Any]:
        self._batches.observe(len(jobs))
        results = _call_each([partial(self.index.request, [query], **options) for query, options in jobs])
        good = {n: request for n, request in enumerate(results) if isinstance(request, Request)}
        encoded = self.index.encoder.encode([request.texts[0] for request in good.values()], "query")
        for (n, request), vectors in zip(good.items(), encoded, strict=True):
            results[n] = _call_each([partial(self._answer, request._replace(vectors=[vectors]))])[0]
        return results

    def _answer(self, request: Request) -> list[Hit]:
        return self.index.answer(request)[0]


def _call_each(calls: list[Callable[[], Any]]) -> list[Any]:
    results = []
    for call in calls:
        try:
            results.append(call())
        except Exception as error:
            results.append(error)
    return results
