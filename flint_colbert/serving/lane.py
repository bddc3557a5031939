"""A bounded queue with a thread of its own, which takes whatever is waiting as one batch."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

Work = Callable[[list[Any]], list[Any]]  # an exception among the results fails that job alone


class Overloaded(Exception):
    pass


class Lane:
    """A job has a size. Those waiting may add up to `capacity`, and those of one batch to `batch`."""

    def __init__(self, work: Work, capacity: int, batch: int = 1) -> None:
        self._work, self._capacity, self._batch = work, capacity, batch
        self._jobs: deque[tuple[Any, int, Future[Any]]] = deque()
        self._changed, self._closed = threading.Condition(), False
        self.load = 0
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    async def run(self, job: Any, size: int = 1) -> Any:
        future: Future[Any] = Future()
        with self._changed:
            if self._closed or (self._jobs and self.load + size > self._capacity):
                raise Overloaded
            self._jobs.append((job, size, future))
            self.load += size
            self._changed.notify()
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        """Finish what is waiting, then stop."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while taken := self._take():
            wanted = [(job, future) for job, future in taken if future.set_running_or_notify_cancel()]
            try:
                results = self._work([job for job, _ in wanted])
            except Exception as error:
                results = [error] * len(wanted)
            for (_, future), result in zip(wanted, results, strict=True):
                (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    def _take(self) -> list[tuple[Any, Future[Any]]]:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            taken: list[tuple[Any, Future[Any]]] = []
            room = self._batch
            while self._jobs and (not taken or self._jobs[0][1] <= room):
                job, size, future = self._jobs.popleft()
                taken.append((job, future))
                room, self.load = room - size, self.load - size
            return taken
