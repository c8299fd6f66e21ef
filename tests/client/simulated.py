"""A trainer with the client's real prefetcher, on a transport and a clock that a test drives."""

import functools
from collections import deque
from types import SimpleNamespace

from h5feed._choice import choice_of
from h5feed._epochs import Epoch
from h5feed._prefetch import Prefetcher
from h5feed._queue import Cursor, RequestQueue
from h5feed._ranks import Ranks
from h5feed._steps import EpochRequests, Split


class SimulatedTransport:
    """Passes each request to `handle`, and gives the client what is appended to `replies`."""

    usable = True

    def __init__(self, started, handle):
        self.started, self.send = started, handle
        self.replies = deque()
        """Pairs of a reply and its buffer, or exceptions to raise."""

    def ready(self):
        return bool(self.replies)

    def receive(self):
        assert self.replies, "the client would wait here"
        if isinstance(reply := self.replies.popleft(), Exception):
            raise reply
        return reply

    def report_wait(self):
        return 0

    def close(self, bye=False):
        self.usable = False


class SimulatedTrainer:
    """Moves a cursor as a loader does, from one epoch into the next."""

    def __init__(
        self, connect, clock, plan, batch_size, *, shuffle=False, seed=0, ranks=(0, 1), run=0
    ):
        choice, opened = choice_of(None, None, plan.samples), SimpleNamespace(random=False, run=run)
        epoch_of = functools.partial(Epoch, opened, plan, choice, shuffle, seed)
        split = Split(plan.samples, batch_size, drop_last=False)
        self.source = EpochRequests(split, Ranks(*ranks), False, epoch_of)
        self.prefetcher = Prefetcher(RequestQueue(connect), clock)
        self.prefetcher.queue.connect()
        self.cursor = Cursor(0)

    def poll(self):
        return self.prefetcher.poll(self.cursor, self.source)

    def step(self):
        """The next batch, or its error."""
        step, outcome = self.prefetcher.take(self.cursor, self.source)
        self.cursor = step.after or Cursor(self.cursor.epoch + 1)
        return outcome
