"""A trainer with the client's real prefetcher, on a transport and a clock that a test drives."""

from collections import deque
from types import SimpleNamespace

from h5feed._dataset.dataset import Dataset
from h5feed._dataset.parts import Part
from h5feed._loader.prefetch import Prefetcher
from h5feed._loader.router import Router
from h5feed._loader.selection import Selection
from h5feed._net.queue import RequestQueue
from h5feed._order.numbers import Numbers
from h5feed._order.stepper import Batching, Cursor, LastStep, Stepper
from h5feed._ranks import Ranks

CHOICES = "indices weights balance num_samples bucket_by max_size partitions"


def selection_of(plan, shuffle, run=0, random=False, **options):
    """Of a dataset that no server has."""
    opened = SimpleNamespace(name="", fields=[], plan=plan, random=random, run=run, form="")
    served = SimpleNamespace(opened=opened, connector=SimpleNamespace(target=None))
    dataset = Dataset([Part(served, Numbers.all(plan.samples))])
    return Selection(dataset, shuffle=shuffle, **dict.fromkeys(CHOICES.split()) | options)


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
        selection = selection_of(plan, shuffle, run)
        epochs = selection.epochs([plan], seed)
        self.source = Stepper(epochs, Batching(batch_size), Ranks(*ranks), LastStep.PADDED)
        self.queue = RequestQueue(connect)
        self.prefetcher = Prefetcher(Router(selection, None, False), [self.queue], clock)
        self.queue.connect()
        self.cursor = Cursor(0)

    def poll(self):
        return self.prefetcher.poll(self.cursor, self.source)

    def step(self):
        """The next batch, or its error."""
        step, outcome = self.prefetcher.take(self.cursor, self.source)
        self.cursor = step.after or Cursor(self.cursor.epoch + 1)
        return outcome
