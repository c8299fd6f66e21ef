"""Keeps requests under way ahead of the trainer. It uses no socket, thread or clock of its own.

The prefetcher guesses that the trainer goes on from its cursor, and starts again where it does not.
An interrupt can strike between any two lines. So `_source` is None during each change that must
not be left half done, and the next call then starts again from the cursor too.
"""

import operator
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from h5feed._loader.pace import Pace
from h5feed._loader.router import Request, Router
from h5feed._net.queue import RequestQueue
from h5feed._order.stepper import Bundle, Cursor, Step
from h5feed_protocol import limits
from h5feed_protocol.messages import Started

Outcome = dict[str, Any] | Exception
"""A step's batch, or its error."""

_ROOM_FOR_ANY_BATCH = limits.MAX_PENDING_SAMPLES - limits.MAX_BATCH
"""With at most so many samples pending, one more request of any size stays within the limit."""
_BURST = 16
"""The batches that a trainer takes, at most, before the requests are topped up."""
_LONGEST_SILENCE = 0.5
"""Seconds between requests. A daemon takes a client that is silent for much longer to be idle."""
_is_connected, _advice_of, _prefetch_of = map(
    operator.attrgetter, ["connected", "started", "prefetch"]
)


class StepSource(Protocol):
    """A `Stepper`, or `SampledSteps`."""

    rank: int

    def bundles(self, cursor: Cursor, most: Callable[[], int], /) -> Iterator[Bundle]: ...


class Prefetcher:
    """Decides when to ask for which batches. A loader owns it, and it owns its request queues."""

    def __init__(
        self,
        router: Router,
        queues: list[RequestQueue],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.queues, self._router, self._clock = queues, router, clock
        self._pending: deque[Request] = deque()
        self.waited = 0.0
        """The seconds that `take` has spent on getting answers."""
        self._pace = Pace()
        self._ready: deque[tuple[Step, Outcome]] = deque()
        """The batches of the latest answer that the trainer has not taken yet."""
        self._source: StepSource | None = None
        """Where the pending requests and `_upcoming` come from, or None if they are in doubt."""
        self._upcoming: Iterator[Bundle] = iter(())
        """The steps that follow the pending ones."""
        self._batches_ahead = 0
        """The batches in all pending requests. Each top-up counts them anew."""
        self._taken_since_top_up = 0
        self._topped_up_at = self._answered_at = 0.0

    def take(self, at: Cursor, source: StepSource) -> tuple[Step, Outcome] | None:
        """Waits for the step at a cursor. None where the source has no step there."""
        self.poll(at, source, block=True)
        self._taken_since_top_up += 1
        return self._ready.popleft() if self._ready else None

    def poll(self, at: Cursor, source: StepSource, block: bool = False) -> bool:
        """Sends and receives as `take` does, but stops where that would wait for a batch.

        True says that `take` will not wait, if it is called before the clock has moved on.
        """
        ready, now = self._ready, self._clock()
        if not (ready and self._keep_ready(at, source, now)):
            while not ready and self._request_from(at, source, now):
                queues = [self.queues[number] for number, _ in self._pending[0].reads]
                # No server should be idle while another one's answer is waited for.
                if len(queues) > 1 or not block:
                    queues = [queue for queue in queues if not queue.wait(block=False)]
                if queues and not block:
                    return False
                for queue in queues:
                    queue.wait()
                self._take_answer(source, now)
            self._answered_at = self._clock() if block else now
            self.waited += self._answered_at - now
        return True

    @property
    def closed(self) -> bool:
        return any(queue.closed for queue in self.queues)

    def replace_queues(self, queues: list[RequestQueue]) -> None:
        """Goes on with other queues, as a loader must whose seed or plan has changed."""
        self._source, replaced, self.queues = None, self.queues, queues
        for old, new in zip(replaced, queues, strict=True):
            new.reconnects += old.reconnects
            old.close()

    def close(self) -> None:
        for queue in self.queues:
            queue.close()
        self._router.close()
        self._ready.clear()

    def _keep_ready(self, at: Cursor, source: StepSource, now: float) -> bool:
        """Whether the ready batches are the ones to hand out next. If not, it discards them."""
        if (
            self._source is source
            and self._ready[0][0].at == at
            # A closed loader hands out no more, and a forked child asks for batches of its own.
            and all(map(_is_connected, self.queues))
            # A trainer that has turned slow starts again, with the requests that suit it now.
            and now - self._answered_at < _LONGEST_SILENCE
        ):
            return True
        self._source = None
        self._ready.clear()
        return False

    def _request_from(self, at: Cursor, source: StepSource, now: float) -> bool:
        """Sees that the oldest pending request begins at the cursor. False if no step is there."""
        pending = self._pending
        if not (self._source is source and pending and pending[0].steps[0].at == at):
            self._source = None
            pending.clear()
            for queue in self.queues:
                queue.cancel()
            self._upcoming = source.bundles(at, self._pace.next_bundle)
            self._top_up(source, now)
        return bool(pending)

    def _take_answer(self, source: StepSource, now: float) -> None:
        """Makes the oldest request's batches ready. A bundle that has failed leaves none ready."""
        self._source = None
        request = self._pending.popleft()
        steps, reads = request.steps, request.reads
        self._batches_ahead -= len(steps)
        # All answers are taken before one is found to have failed, so that all go on in step.
        answers = [self.queues[number].take() for number, _ in reads]
        request, answers = self._router.mended(request, answers)
        errors = [answer for answer in answers if isinstance(answer, Exception)]
        if errors and len(steps) > 1:
            # The batches are asked for again one by one, so that only those at fault fail.
            self._pace.unbundle(len(steps))
            return
        self._source = source
        self._top_up_if_due(source, now)
        batches = [answer for answer in answers if not isinstance(answer, Exception)]
        outcomes: Sequence[Outcome] = errors[:1] or self._router.batches(request, batches)
        self._ready.extend(zip(steps, outcomes, strict=True))

    @property
    def _advice(self) -> Started:
        """That of the server which allows the least."""
        advice: Started = min(map(_advice_of, self.queues), key=_prefetch_of)
        return advice

    def _top_up_if_due(self, source: StepSource, now: float) -> None:
        # After a training step this code is out of the processor's caches, and each message wakes
        # three threads. So the work is done for several batches at a time.
        advice = self._advice
        due = (
            advice.prefetch - self._batches_ahead >= min(advice.prefetch // 2, _BURST)
            or len(self._pending) < advice.reads
            or now - self._topped_up_at > _LONGEST_SILENCE
        )
        if due:
            self._top_up(source, now)
        for queue in self.queues:
            # Where the next answer is missing, the daemon may be waiting for unused slots.
            if due or not queue.has_answer:
                queue.catch_up()

    def _top_up(self, source: StepSource, now: float) -> None:
        """Submits requests until as many are pending as the daemons have advised."""
        self._source = None  # An exception in this method would end the generator `_upcoming`.
        pending, advice = self._pending, self._advice
        # An idle queue has heard of no bundle yet. It counts where its server would refuse all.
        in_use = [queue for queue in self.queues if queue.pending or not queue.started.reads]
        allowed = min(queue.max_bundle for queue in in_use or self.queues)
        self._pace.observe(self._taken_since_top_up, now - self._topped_up_at, allowed)
        self._taken_since_top_up, self._topped_up_at = 0, now
        samples = sum(request.samples for request in pending)
        batches = sum(len(request.steps) for request in pending)
        while samples <= _ROOM_FOR_ANY_BATCH and (
            len(pending) < max(advice.reads, 1)
            or batches + len(pending[-1].steps) <= advice.prefetch
        ):
            if not (bundle := next(self._upcoming, None)):
                break
            pending.append(request := self._router.request(bundle, source.rank))
            for number, read in request.reads:
                self.queues[number].submit(read)
            samples, batches = samples + request.samples, batches + len(request.steps)
        self._batches_ahead, self._source = batches, source
