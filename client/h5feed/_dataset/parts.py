"""What a dataset consists of: samples of one served dataset, or in a zip those of several."""

import contextlib
import os
import secrets
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed._dataset.fields import empty_column
from h5feed._net.connector import Connector
from h5feed._net.queue import PendingRequest, RequestQueue
from h5feed._net.transport import R
from h5feed._order.numbers import Numbers
from h5feed._warnings import warn
from h5feed_protocol.messages import FieldInfo, Opened, Read, Request, Start
from h5feed_protocol.permutation import Indices, Purpose, hashed, key_of


class Served:
    """One dataset's own connection to its server, which any thread may use."""

    def __init__(
        self, connector: Connector, parent: "Served | None" = None, quiet: bool = False
    ) -> None:
        self.connector, self.queue = connector, connector.new_queue()
        # A copy knows its description already, and connects when it is first used.
        if connector.opened is None:
            self.queue.connect()
            assert connector.opened
            for warning in () if quiet else connector.opened.warnings:
                warn(warning)
        self.opened: Opened = connector.opened
        self.loader_queues: weakref.WeakSet[RequestQueue] = weakref.WeakSet()
        """They are closed with it."""
        self._parent = parent
        """Until a copy has connected, this keeps the data served."""
        self._of_samples: Served | None = None
        """Under a `batch_transform`, the connection that reads without it."""
        self._locks: dict[int, threading.RLock] = {}
        """One for each process id, since a fork may copy a lock that is held."""

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_open()
        return Served, (self.connector.copy(),)

    def copy(self) -> "Served":
        self.check_open()
        return Served(self.connector.copy(), self._parent or self)

    def close(self) -> None:
        with self._lock():
            for queue in (self.queue, *self.loader_queues):
                queue.close()

    def check_open(self) -> None:
        if self.queue.closed:
            raise ValueError("the dataset is closed")

    def ask(self, request: Request, kind: type[R]) -> R:
        with self._lock():
            self._withdraw()
            return self.queue.ask(request, kind)

    def read(self, indices: Indices, as_samples: bool) -> dict[str, Any]:
        as_samples &= self.opened.whole_batches
        if as_samples and self.connector.start != (start := self.start(as_samples)):
            if not self._of_samples:
                self._of_samples = self.copy()
                self._of_samples.connector.start = start
                self.loader_queues.add(self._of_samples.queue)
            return self._of_samples.read(indices, as_samples)
        if not (count := len(indices)):
            if self.opened.whole_batches and not as_samples:
                raise IndexError("a batch_transform needs at least one sample; choose some")
            return {info.name: empty_column(info) for info in self.opened.fields}
        read = Read(0, count, indices=indices)
        if self.opened.random:
            # A random epoch gives each call fresh crops and a fresh `rng`.
            read = Read(0, count, secrets.randbits(62), indices=indices, draws=np.arange(count))
        with self._lock():
            self._withdraw()
            if self.connector.start is None:
                self.connector.begin(self.queue, self.start(as_samples))
            self.queue.submit(PendingRequest(read, [count]))
            answer = self.queue.take()
        if isinstance(answer, Exception):
            raise answer
        return answer[0]

    def start(self, as_samples: bool) -> Start:
        return Start(self.opened.plan, as_samples=as_samples)

    def _withdraw(self) -> None:
        if self.queue.pending:  # An interrupt or a fork has left a request unanswered.
            self.queue.cancel()

    def _lock(self) -> "threading.RLock":
        return self._locks.setdefault(os.getpid(), threading.RLock())


class Part(NamedTuple):
    """What one served dataset gives to each sample of a `Dataset`."""

    served: Served
    samples: Numbers
    """The server's number for each."""
    keys: tuple[str, ...] = ()
    """Those of a zip's dicts, under which its fields are nested."""

    @property
    def prefix(self) -> str:
        return "".join(f"{key}/" for key in self.keys)

    @property
    def infos(self) -> list[FieldInfo]:
        """Under the names that they have in the dataset."""
        if not self.keys:
            return list(self.served.opened.fields)
        return [
            msgspec.structs.replace(
                info, name=self.prefix + info.name, path=(*self.keys, *(info.path or [info.name]))
            )
            for info in self.served.opened.fields
        ]

    def subset(self, places: Numbers) -> "Part":
        return Part(self.served.copy(), self.samples.subset(places), self.keys)

    def renamed(self, batch: dict[str, Any]) -> dict[str, Any]:
        """The keys that `meta=True` adds stay as they are."""
        if not self.keys:
            return batch
        prefix = self.prefix
        names = {info.name: prefix + info.name for info in self.served.opened.fields}
        return {names.get(name, name): value for name, value in batch.items()}


@contextlib.contextmanager
def whole_part(connector: Connector) -> Iterator[Part]:
    """Connects, and gives all samples. An error in the block closes the connection."""
    served = Served(connector)
    try:
        yield Part(served, Numbers.all(served.opened.plan.samples))
    except BaseException:
        served.close()
        raise


def merged_batch(batches: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """All parts' fields. Of the one that a zip has paired them on, the first is kept."""
    merged: dict[str, Any] = {}
    for batch in batches:
        merged |= {name: value for name, value in batch.items() if name not in merged}
    return merged


def seed_at(place: int, seed: int) -> int:
    """That of the part at this place in a zip."""
    return key_of(Purpose.ZIP_SEED, seed, place) if place else seed


def partner_draws(first: Indices, draws: Indices | None = None) -> Indices:
    """A sample that is the partner of several gets another crop and `rng` beside each."""
    keys = hashed(0 * first if draws is None else draws, hashed(first, 0))
    return (keys >> np.uint64(2)).view(np.int64)
