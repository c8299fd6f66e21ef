"""Divides the workers' time evenly between clients, whatever the size of their tasks.

This is start-time fair queuing: the client that has been served least goes next, and one that was
idle gets no credit for that time.
"""

import heapq
import itertools
from collections import deque
from typing import Generic, TypeVar

from h5feed_server.usage import Usage

T = TypeVar("T")

_SMOOTHING = 0.25


class ClientQueue(Generic[T]):
    """One client's waiting work. Only `FairQueue` changes it."""

    def __init__(self, server: str = "") -> None:
        self.server = server
        """The one that its files lie on, if they are behind URLs."""
        self.waiting: deque[T] = deque()
        self.seconds = 0.005
        """What a task has lately taken."""
        self.fetches = bool(server)
        """Whether its latest task has asked that server for anything."""
        self.served = 0.0


class FairQueue(Generic[T]):
    """The work of all clients that is ready for a worker."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, ClientQueue[T]]] = []
        self._ties = itertools.count()
        self._served = 0.0

    def __bool__(self) -> bool:
        return bool(self._heap)

    def push(self, client: ClientQueue[T], work: T, first: bool = False) -> None:
        if not client.waiting:
            client.served = max(client.served, self._served)
            heapq.heappush(self._heap, (client.served, next(self._ties), client))
        if first:
            client.waiting.appendleft(work)
        else:
            client.waiting.append(work)

    def pop(self) -> T:
        self._served, _, client = heapq.heappop(self._heap)
        work = client.waiting.popleft()
        client.served += client.seconds
        if client.waiting:
            heapq.heappush(self._heap, (client.served, next(self._ties), client))
        return work

    def learn(self, client: ClientQueue[T], usage: Usage) -> None:
        """Notes what a task has taken."""
        client.seconds += _SMOOTHING * (usage.busy - client.seconds)
        client.fetches = usage.requests > 0
