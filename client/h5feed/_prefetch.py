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
from h5feed._steps import Cursor, Route, Step, Stretch
from h5feed_protocol import limits

Result = dict[str, Any] | Exception
"""A step's batch, or its error."""

_ROOM_FOR_ANY_BATCH = limits.MAX_PENDING_SAMPLES - limits.MAX_BATCH
_BURST = 16
_LONGEST_SILENCE = 0.5
"""Seconds. A daemon takes a client that asks for nothing to be idle."""


class Prefetcher:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.waited = self._topped_up = self._arrived = 0.0
        self._pace, self._taken = Pace(), 0
        self._ready: deque[tuple[Step, Result]] = deque()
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

    def take(self, at: Cursor, route: Route) -> tuple[Step, Result] | None:
        """The step at a cursor, or None where there is none."""
        ready, now = self._ready, time.perf_counter()
        if ready and not (
            self._route is route
            and ready[0][0].at == at
            # A forked child is not, and must leave alone what its parent may write to.
            and self.channel.connected
            # A trainer that has turned slow starts again, with the requests that suit it now.
            and now - self._arrived < _LONGEST_SILENCE
        ):
            self._route = None
            ready.clear()
        if not ready:
            while not ready and self._fetch(at, route, now):
                pass
            self._arrived = time.perf_counter()
            self.waited += self._arrived - now
        self._taken += 1
        return ready.popleft() if ready else None

    def _fetch(self, at: Cursor, route: Route, now: float) -> bool:
        """False where no stretch begins at the cursor. A bundle that fails leaves nothing ready."""
        channel = self.channel
        if not (self._route is route and self._ahead and self._ahead[0].steps[0].at == at):
            self._route, self._submitted = None, False
            self._ahead.clear()
            self._stretches = route.stretches(at, self._pace)
        if not self._submitted:
            channel.cancel()
            for stretch in self._ahead:
                channel.submit(stretch.order)
            self._top_up(route, now)
            if not self._ahead:
                return False
        self._submitted = False
        answer = channel.take()
        steps = self._ahead.popleft().steps
        self._batches_ahead -= len(steps)
        if isinstance(answer, Exception) and len(steps) > 1:
            self._route = None
            self._pace.unbundle(len(steps))  # Only the batches that have the fault may fail.
            return True
        self._keep_up(route, now)
        self._submitted = True
        results: Sequence[Result] = [answer] if isinstance(answer, Exception) else answer
        self._ready.extend(zip(steps, results, strict=True))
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
            self._top_up(route, now)
        if due or not channel.has_next:  # The daemon may lack the slots that have come free.
            channel.catch_up()

    def _top_up(self, route: Route, now: float) -> None:
        self._route = None  # An exception would end the generator.
        channel, ahead = self.channel, self._ahead
        self._pace.observe(self._taken, now - self._topped_up, channel.bundle)
        self._taken, self._topped_up = 0, now
        samples = batches = 0
        for steps, order in ahead:
            samples, batches = samples + order.read.count, batches + len(steps)
        while samples <= _ROOM_FOR_ANY_BATCH and (
            len(ahead) < max(channel.reads, 1) or batches + len(ahead[-1].steps) <= channel.prefetch
        ):
            if not (stretch := next(self._stretches, None)):
                break
            ahead.append(stretch)
            channel.submit(stretch.order)
            samples += stretch.order.read.count
            batches += len(stretch.steps)
        self._batches_ahead = batches
        self._route, self._submitted = route, True
