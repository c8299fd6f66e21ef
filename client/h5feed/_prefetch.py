"""Keeps requests under way ahead of the trainer. It may guess wrong, and then starts again.

An interrupt can strike between any two lines. So whatever is being changed is first marked as not
to be trusted, and the next call mends it.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from h5feed._channel import Channel
from h5feed._pace import Pace
from h5feed._steps import Cursor, Route, Stretch
from h5feed_protocol import limits

Result = dict[str, Any] | Exception
Step = tuple[Cursor | None, int, Result]
"""The cursor after it, or None for the last of an epoch; its samples; its batch or its error."""

_ROOM_FOR_ANY_BATCH = limits.MAX_PENDING_SAMPLES - limits.MAX_BATCH
_BURST = 16
_LONGEST_SILENCE = 0.5
"""Seconds. A daemon takes a client that asks for nothing to be idle."""


class Prefetcher:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.waited = self._topped_up = self._fetched = 0.0
        self._pace, self._last_bundle = Pace(), 1
        self._ready: deque[tuple[Cursor, Step]] = deque()
        """What is left of the stretch that was fetched last."""
        self._ahead: deque[Stretch] = deque()
        self._batches_ahead = 0
        self._stretches: Iterator[Stretch] = iter(())
        self._route: Route | None = None
        """Whose `_stretches` follow those ahead. None says that they are not to be trusted."""
        self._submitted = False
        """Whether the channel's orders are exactly those of the stretches ahead."""

    def move_to(self, channel: Channel) -> None:
        channel.reconnects += self.channel.reconnects
        self._route = None
        old, self.channel = self.channel, channel
        old.close()

    def close(self) -> None:
        self.channel.close()
        self._ready.clear()

    def take(self, at: Cursor, route: Route) -> Step | None:
        """The step at a cursor, or None where there is none."""
        ready = self._ready
        # A forked child is not connected, and must leave alone what its parent may write to.
        if not (self._route is route and ready and ready[0][0] == at and self.channel.connected):
            ready.clear()
        while not ready:
            if not self._fetch(at, route):
                return None
        return ready.popleft()[1]

    def _fetch(self, at: Cursor, route: Route) -> bool:
        """False where no stretch begins at the cursor. A bundle that fails leaves nothing ready."""
        began, channel = time.perf_counter(), self.channel
        self._pace.observe(self._last_bundle, began - self._fetched, channel.bundle)
        self._fetched = began
        if not (self._route is route and self._ahead and self._ahead[0].at == at):
            self._route, self._submitted = None, False
            self._ahead.clear()
            self._stretches = route.stretches(at, self._pace)
        if not self._submitted:
            channel.cancel()
            for stretch in self._ahead:
                channel.submit(stretch.order)
            self._top_up(route)
            if not self._ahead:
                return False
        self._submitted = False
        answer = channel.take()
        stretch = self._ahead.popleft()
        self._last_bundle = bundle = stretch.order.read.batches
        self._batches_ahead -= bundle
        if isinstance(answer, Exception) and bundle > 1:
            self._pace.unbundle(bundle)  # Only the batches that have the fault may fail.
            return True
        self._keep_up(route, began)
        self._submitted = True
        size = stretch.order.read.count // bundle
        results: Sequence[Result] = [answer] if isinstance(answer, Exception) else answer
        for (before, after), result in zip(stretch.cursors(), results, strict=True):
            self._ready.append((before, (after, size, result)))
        self.waited += time.perf_counter() - began
        return True

    def _keep_up(self, route: Route, now: float) -> None:
        # After a training step this code is out of the processor's caches, and each message wakes
        # three threads. So the work is done for several batches at a time.
        channel = self.channel
        due = (
            channel.prefetch - self._batches_ahead >= min(channel.prefetch // 2, _BURST)
            or len(self._ahead) < channel.bundles
            or now - self._topped_up > _LONGEST_SILENCE
        )
        if due:
            self._topped_up = now
            self._top_up(route)
        if due or not channel.has_next:  # The daemon may lack the slots that have come free.
            channel.catch_up()

    def _top_up(self, route: Route) -> None:
        self._route = None  # An exception would end the generator.
        channel, ahead = self.channel, self._ahead
        samples = sum(stretch.order.read.count for stretch in ahead)
        batches = sum(stretch.order.read.batches for stretch in ahead)
        while samples <= _ROOM_FOR_ANY_BATCH and (
            len(ahead) < max(channel.bundles, 1)
            or batches + ahead[-1].order.read.batches <= channel.prefetch
        ):
            if not (stretch := next(self._stretches, None)):
                break
            ahead.append(stretch)
            channel.submit(stretch.order)
            samples += stretch.order.read.count
            batches += stretch.order.read.batches
        self._batches_ahead = batches
        self._route, self._submitted = route, True
