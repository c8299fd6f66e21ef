"""Keeps requests under way ahead of the trainer. It uses no socket, thread or clock of its own.

The prefetcher guesses that the trainer goes on from its cursor, and starts again where it does not.
An interrupt can strike between any two lines. So `_source` is None during each change that must
not be left half done, and the next call then starts again from the cursor too.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from h5feed._pace import Pace
from h5feed._queue import Cursor, PendingRequest, RequestQueue, Step
from h5feed._steps import RequestSource
from h5feed_protocol import limits

Outcome = dict[str, Any] | Exception
"""A step's batch, or its error."""

_ROOM_FOR_ANY_BATCH = limits.MAX_PENDING_SAMPLES - limits.MAX_BATCH
"""With at most so many samples pending, one more request of any size stays within the limit."""
_BURST = 16
"""The batches that a trainer takes, at most, before the requests are topped up."""
_LONGEST_SILENCE = 0.5
"""Seconds between requests. A daemon takes a client that is silent for much longer to be idle."""


class Prefetcher:
    """Decides when to ask for which batches. A loader owns it, and it owns its request queue."""

    def __init__(self, queue: RequestQueue, clock: Callable[[], float] = time.perf_counter) -> None:
        self.queue, self._clock = queue, clock
        self.waited = 0.0
        """The seconds that `take` has spent on getting answers."""
        self._pace = Pace()
        self._ready: deque[tuple[Step, Outcome]] = deque()
        """The batches of the latest answer that the trainer has not taken yet."""
        self._source: RequestSource | None = None
        """Where the pending requests and `_upcoming` come from, or None if they are in doubt."""
        self._upcoming: Iterator[PendingRequest] = iter(())
        """The requests that follow the pending ones."""
        self._batches_ahead = 0
        """The batches in all pending requests. Each top-up counts them anew."""
        self._taken_since_top_up = 0
        self._topped_up_at = self._answered_at = 0.0

    def take(self, at: Cursor, source: RequestSource) -> tuple[Step, Outcome] | None:
        """Waits for the step at a cursor. None where the source has no step there."""
        ready, now = self._ready, self._clock()
        if not (ready and self._keep_ready(at, source, now)):
            while not ready and self._request_from(at, source, now):
                self._take_answer(source, now)
            self._answered_at = self._clock()
            self.waited += self._answered_at - now
        self._taken_since_top_up += 1
        return ready.popleft() if ready else None

    def poll(self, at: Cursor, source: RequestSource) -> bool:
        """Sends and receives as `take` does, but stops where that would wait for a batch.

        True says that `take` will not wait, if it is called before the clock has moved on.
        """
        ready, now = self._ready, self._clock()
        if not (ready and self._keep_ready(at, source, now)):
            while not ready and self._request_from(at, source, now):
                if not self.queue.poll():
                    return False
                self._take_answer(source, now)
            self._answered_at = now
        return True

    def replace_queue(self, queue: RequestQueue) -> None:
        """Goes on with another queue, as a loader must whose seed or plan has changed."""
        queue.reconnects += self.queue.reconnects
        self._source = None
        old, self.queue = self.queue, queue
        old.close()

    def close(self) -> None:
        self.queue.close()
        self._ready.clear()

    def _keep_ready(self, at: Cursor, source: RequestSource, now: float) -> bool:
        """Whether the ready batches are the ones to hand out next. If not, it discards them."""
        if (
            self._source is source
            and self._ready[0][0].at == at
            # A closed loader hands out no more, and a forked child asks for batches of its own.
            and self.queue.connected
            # A trainer that has turned slow starts again, with the requests that suit it now.
            and now - self._answered_at < _LONGEST_SILENCE
        ):
            return True
        self._source = None
        self._ready.clear()
        return False

    def _request_from(self, at: Cursor, source: RequestSource, now: float) -> bool:
        """Sees that the oldest pending request begins at the cursor. False if no step is there."""
        pending = self.queue.pending
        if not (self._source is source and pending and pending[0].steps[0].at == at):
            self._source = None
            self.queue.cancel()
            self._upcoming = source.requests(at, self._pace)
            self._top_up(source, now)
        return bool(pending)

    def _take_answer(self, source: RequestSource, now: float) -> None:
        """Makes the oldest request's batches ready. A bundle that has failed leaves none ready."""
        steps, answer = self.queue.take()
        self._batches_ahead -= len(steps)
        if isinstance(answer, Exception) and len(steps) > 1:
            # The batches are asked for again one by one, so that only those at fault fail.
            self._source = None
            self._pace.unbundle(len(steps))
            return
        self._top_up_if_due(source, now)
        outcomes: Sequence[Outcome] = [answer] if isinstance(answer, Exception) else answer
        self._ready.extend(zip(steps, outcomes, strict=True))

    def _top_up_if_due(self, source: RequestSource, now: float) -> None:
        # After a training step this code is out of the processor's caches, and each message wakes
        # three threads. So the work is done for several batches at a time.
        queue, advice = self.queue, self.queue.started
        due = (
            advice.prefetch - self._batches_ahead >= min(advice.prefetch // 2, _BURST)
            or len(queue.pending) < advice.reads
            or now - self._topped_up_at > _LONGEST_SILENCE
        )
        if due:
            self._top_up(source, now)
        # Where the next answer is missing, the daemon may be waiting for the slots that are unused.
        if due or not queue.has_answer:
            queue.catch_up()

    def _top_up(self, source: RequestSource, now: float) -> None:
        """Submits requests until as many are pending as the daemon has advised."""
        self._source = None  # An exception in this method would end the generator `_upcoming`.
        queue, pending, advice = self.queue, self.queue.pending, self.queue.started
        self._pace.observe(self._taken_since_top_up, now - self._topped_up_at, queue.max_bundle)
        self._taken_since_top_up, self._topped_up_at = 0, now
        samples = batches = 0
        for one in pending:
            samples, batches = samples + one.read.count, batches + one.read.batches
        while samples <= _ROOM_FOR_ANY_BATCH and (
            len(pending) < max(advice.reads, 1)
            or batches + pending[-1].read.batches <= advice.prefetch
        ):
            if not (request := next(self._upcoming, None)):
                break
            queue.submit(request)
            samples, batches = samples + request.read.count, batches + request.read.batches
        self._batches_ahead, self._source = batches, source
