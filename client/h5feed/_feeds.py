"""What a loader takes its batches from: one prefetcher, those of a mix, or either one step ahead.

A feed is asked for the step at a cursor, and never moves that. Whatever an interrupt makes it lose
is asked for again, since a prefetcher starts afresh at a cursor that it did not expect.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from h5feed._interleaving import Interleaving
from h5feed._joining import BatchPiece, Joiner
from h5feed._mix_steps import MemberRequests, MixSteps
from h5feed._prefetch import Outcome, Prefetcher
from h5feed._queue import Cursor, Step

Transfer = Callable[[dict[str, Any]], Callable[[], dict[str, Any]]]
"""Begins to copy a batch to a device. It gives a function that waits for the copy, and gives it."""


class Feed(Protocol):
    """The part of a `Prefetcher` that a pass uses. Each kind has its own kind of source."""

    def take(self, at: Cursor, source: Any) -> tuple[Step, Outcome] | None: ...
    def poll(self, at: Cursor, source: Any) -> bool: ...


class MixSource(NamedTuple):
    """The source of a `MixFeed`. A loader keeps it for as long as its ranks stay."""

    steps: MixSteps
    interleaving: Interleaving
    members: Sequence[MemberRequests]


class MixFeed:
    """Joins the parts that each dataset's prefetcher gives for a step. A loader owns it."""

    def __init__(self, prefetchers: Sequence[Prefetcher], joiner: Joiner, meta: bool) -> None:
        self._prefetchers, self._joiner, self._meta = prefetchers, joiner, meta

    def take(self, at: Cursor, source: MixSource) -> tuple[Step, Outcome] | None:
        if not (mixed := source.steps.at(at, source.interleaving)):
            return None
        pieces = []
        for number, prefetcher in enumerate(self._prefetchers):
            if len(places := (mixed.owners == number).nonzero()[0]):
                taken = prefetcher.take(at, source.members[number])
                assert taken
                pieces.append(BatchPiece(taken[1], taken[0].samples, places))
        # All parts are taken before one is found to have failed, so that all go on in step.
        for piece in pieces:
            if isinstance(piece.values, Exception):
                return mixed.step, piece.values
        batch = self._joiner.join(pieces, mixed.step.samples)
        if self._meta:
            batch.setdefault("_dataset", mixed.owners.copy())  # A field of that name wins.
        return mixed.step, batch

    def poll(self, at: Cursor, source: MixSource) -> bool:
        mixed = source.steps.at(at, source.interleaving)
        numbers = set(mixed.owners.tolist()) if mixed else ()
        return all(self._prefetchers[one].poll(at, source.members[one]) for one in numbers)


class _Begun(NamedTuple):
    """A step whose batch is on its way to the device. The `LookAhead` owns it."""

    step: Step
    source: object
    process: int
    finish: Callable[[], dict[str, Any]] | Exception


class LookAhead:
    """Begins the next batch's copy to a device before it hands out this one. A loader owns it."""

    def __init__(self, feed: Feed, prefetchers: Sequence[Prefetcher], transfer: Transfer) -> None:
        self._feed, self._prefetchers, self._transfer = feed, prefetchers, transfer
        self._next: _Begun | None = None

    def take(self, at: Cursor, source: object) -> tuple[Step, Outcome] | None:
        taken = self._finish(at, source)
        # A batch that has not arrived is not waited for, since the step can run in that time.
        after = taken and taken[0].after
        if after and self._feed.poll(after, source):
            self._next = self._begin(after, source)
        return taken

    def poll(self, at: Cursor, source: object) -> bool:
        return self._has(at, source) or self._feed.poll(at, source)

    def drop(self) -> None:
        self._next = None

    def _finish(self, at: Cursor, source: object) -> tuple[Step, Outcome] | None:
        """When this returns, the batch's slot is free for the next one."""
        if not self._has(at, source):
            self._next = None
        begun, self._next = self._next or self._begin(at, source), None
        if begun is None:
            return None
        return begun.step, begun.finish if isinstance(begun.finish, Exception) else begun.finish()

    def _begin(self, at: Cursor, source: object) -> _Begun | None:
        if not (taken := self._feed.take(at, source)):
            return None
        step, batch = taken
        finish = batch if isinstance(batch, Exception) else self._transfer(batch)
        return _Begun(step, source, os.getpid(), finish)

    def _has(self, at: Cursor, source: object) -> bool:
        begun = self._next
        return (
            begun is not None
            and begun.step.at == at
            and begun.source is source
            # A closed loader hands out no more, and a forked child asks for batches of its own.
            and begun.process == os.getpid()
            and not any(prefetcher.queue.closed for prefetcher in self._prefetchers)
        )
