"""Shares the workers' time evenly between clients, whatever the size of their tasks.

This is start-time fair queuing: the lane that has been served least goes next, and one that was
idle gets no credit for it.
"""

import heapq
import itertools
from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

_SMOOTHING = 0.25


class Lane(Generic[T]):
    def __init__(self) -> None:
        self.queues: tuple[deque[T], deque[T]] = deque(), deque()
        """The second waits for the first."""
        self.seconds = [0.005, 0.02]
        """What a task of each queue has lately taken."""
        self.served = 0.0

    def learn(self, queue: int, seconds: float) -> None:
        self.seconds[queue] += _SMOOTHING * (seconds - self.seconds[queue])


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Lane[T]]] = []
        self._ties = itertools.count()
        self._served = 0.0

    def __bool__(self) -> bool:
        return bool(self._heap)

    def push(self, lane: Lane[T], queue: int, work: T, first: bool = False) -> None:
        if not any(lane.queues):
            lane.served = max(lane.served, self._served)
            heapq.heappush(self._heap, (lane.served, next(self._ties), lane))
        if first:
            lane.queues[queue].appendleft(work)
        else:
            lane.queues[queue].append(work)

    def pop(self) -> T:
        self._served, _, lane = heapq.heappop(self._heap)
        queue = 0 if lane.queues[0] else 1
        work = lane.queues[queue].popleft()
        lane.served += lane.seconds[queue]
        if any(lane.queues):
            heapq.heappush(self._heap, (lane.served, next(self._ties), lane))
        return work
