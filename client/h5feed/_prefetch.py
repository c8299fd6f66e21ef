"""Keeps requests under way ahead of the trainer. It may guess wrong, and then starts again.

An interrupt can strike between any two lines. So whatever is being changed is first marked as not
to be trusted, and the next call mends it.
"""

import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from h5feed._channel import Channel
from h5feed._steps import Cursor, Route, Step
from h5feed_protocol import limits

_ROOM_FOR_ANY_BATCH = limits.MAX_PENDING_SAMPLES - limits.MAX_BATCH
_BURST = 16
_LONGEST_SILENCE = 0.5
"""Seconds. A daemon takes a client that asks for nothing to be idle."""


class Prefetcher:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.waited = self._topped_up = 0.0
        self._ahead: deque[Step] = deque()
        self._steps: Iterator[Step] = iter(())
        self._route: Route | None = None
        """Whose `_steps` follow those ahead. None says that they are not to be trusted."""
        self._submitted = False
        """Whether the channel's orders are exactly those of the steps ahead."""

    def move_to(self, channel: Channel) -> None:
        channel.reconnects += self.channel.reconnects
        self._route = None
        old, self.channel = self.channel, channel
        old.close()

    def take(self, at: Cursor, route: Route) -> tuple[Step, dict[str, Any] | Exception] | None:
        """The step at a cursor with its batch or its error, or None where there is no step."""
        began = time.perf_counter()
        if not (self._route is route and self._ahead and self._ahead[0].at == at):
            self._route, self._submitted = None, False
            self._ahead.clear()
            self._steps = route.steps(at)
        if not self._submitted:
            self.channel.cancel()
            for step in self._ahead:
                self.channel.submit(step.order)
            self._top_up(route)
            if not self._ahead:
                return None
        self._submitted = False
        result = self.channel.take()
        step = self._ahead.popleft()
        # After a training step this code is out of the processor's caches, and each message wakes
        # three threads. So the work is done for several batches at a time.
        channel = self.channel
        room, burst = channel.prefetch - len(self._ahead), min(channel.prefetch // 2, _BURST)
        due = room >= burst or began - self._topped_up > _LONGEST_SILENCE
        if due:
            self._topped_up = began
            self._top_up(route)
        if due or not channel.has_next:  # The daemon may lack the slots that have come free.
            channel.catch_up()
        self._submitted = True
        self.waited += time.perf_counter() - began
        return step, result

    def _top_up(self, route: Route) -> None:
        self._route = None  # An exception would end the generator.
        samples = sum(step.order.read.count for step in self._ahead)
        while len(self._ahead) < self.channel.prefetch and samples <= _ROOM_FOR_ANY_BATCH:
            if not (step := next(self._steps, None)):
                break
            self._ahead.append(step)
            self.channel.submit(step.order)
            samples += step.order.read.count
        self._route, self._submitted = route, True
