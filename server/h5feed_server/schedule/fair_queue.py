"""Divides the workers' time evenly between clients, whatever the size of their tasks.

This is start-time fair queuing: the client that has been served least goes next, and one that was
idle gets no credit for that time.
"""

import enum
import heapq
import itertools
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

_SMOOTHING = 0.25


class Priority(enum.IntEnum):
    """Within one client, a batch that can be made goes before any work on blocks or catalogs."""

    BATCH = 0
    OTHER = 1


class ClientQueue(Generic[T]):
    """One client's waiting work. Only `FairQueue` changes it."""

    def __init__(self) -> None:
        self.waiting: tuple[deque[T], deque[T]] = deque(), deque()
        self.seconds = [0.005, 0.02]
        """By priority, what a task has lately taken."""
        self.served = 0.0


class FairQueue(Generic[T]):
    """The work of all clients that is ready for a worker."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, ClientQueue[T]]] = []
        self._ties = itertools.count()
        self._served = 0.0

    def __bool__(self) -> bool:
        return bool(self._heap)

    def push(
        self, client: ClientQueue[T], priority: Priority, work: T, first: bool = False
    ) -> None:
        if not any(client.waiting):
            client.served = max(client.served, self._served)
            heapq.heappush(self._heap, (client.served, next(self._ties), client))
        if first:
            client.waiting[priority].appendleft(work)
        else:
            client.waiting[priority].append(work)

    def pop(self) -> T:
        self._served, _, client = heapq.heappop(self._heap)
        priority = 0 if client.waiting[0] else 1
        work = client.waiting[priority].popleft()
        client.served += client.seconds[priority]
        if any(client.waiting):
            heapq.heappush(self._heap, (client.served, next(self._ties), client))
        return work

    def learn(self, client: ClientQueue[T], priority: Priority, seconds: float) -> None:
        """Notes how long a task has taken."""
        client.seconds[priority] += _SMOOTHING * (seconds - client.seconds[priority])
