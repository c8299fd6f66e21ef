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
        self.waited = self._topped_up = self._fetched = self._arrived = 0.0
        self._pace, self._taken = Pace(), 0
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
        ready, now = self._ready, time.perf_counter()
        if ready and not (
            self._route is route
            and ready[0][0] == at
            # A forked child is not, and must leave alone what its parent may write to.
            and self.channel.connected
            # A trainer that has turned slow starts again, with the requests that suit it now.
            and now - self._arrived < _LONGEST_SILENCE
        ):
            self._route = None
            ready.clear()
        if not ready:
            while not ready and self._fetch(at, route):
                pass
            self._arrived = time.perf_counter()
            self.waited += self._arrived - now
        self._taken += 1
        return ready.popleft()[1] if ready else None

    def _fetch(self, at: Cursor, route: Route) -> bool:
        """False where no stretch begins at the cursor. A bundle that fails leaves nothing ready."""
        began, channel = time.perf_counter(), self.channel
        self._pace.observe(self._taken, began - self._fetched, channel.bundle)
        self._taken, self._fetched = 0, began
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
        read = stretch.order.read
        self._batches_ahead -= read.batches
        if isinstance(answer, Exception) and read.batches > 1:
            self._route = None
            self._pace.unbundle(read.batches)  # Only the batches that have the fault may fail.
            return True
        self._keep_up(route, began)
        self._submitted = True
        results: Sequence[Result] = [answer] if isinstance(answer, Exception) else answer
        for (before, after), result in zip(stretch.cursors(), results, strict=True):
            self._ready.append((before, (after, read.count // read.batches, result)))
        return True

    def _keep_up(self, route: Route, now: float) -> None:
        # After a training step this code is out of the processor's caches, and each message wakes
        # three threads. So the work is done for several batches at a time.
        channel = self.channel
        due = (
            channel.prefetch - self._batches_ahead >= min(channel.prefetch // 2, _BURST)
            or len(self._ahead) < channel.reads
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
            len(ahead) < max(channel.reads, 1)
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
