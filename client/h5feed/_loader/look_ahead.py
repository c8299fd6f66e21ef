"""Keeps one batch on its way to a device. It never moves the cursor, so it may lose that batch."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from h5feed._loader.prefetch import Outcome, Prefetcher, StepSource
from h5feed._order.stepper import Cursor, Step

Transfer = Callable[[dict[str, Any]], Callable[[], dict[str, Any]]]
"""Begins to copy a batch to a device. It gives a function that waits for the copy, and gives it."""


class _Begun(NamedTuple):
    """A step whose batch is on its way to the device. The `LookAhead` owns it."""

    step: Step
    source: StepSource
    process: int
    finish: Callable[[], dict[str, Any]] | Exception


class LookAhead:
    """Begins the next batch's copy to a device before it hands out this one. A loader owns it."""

    def __init__(self, prefetcher: Prefetcher, transfer: Transfer) -> None:
        self._prefetcher, self._transfer = prefetcher, transfer
        self._next: _Begun | None = None

    def take(self, at: Cursor, source: StepSource) -> tuple[Step, Outcome] | None:
        taken = self._finish(at, source)
        # A batch that has not arrived is not waited for, since the step can run in that time.
        after = taken and taken[0].after
        if after and self._prefetcher.poll(after, source):
            self._next = self._begin(after, source)
        return taken

    def drop(self) -> None:
        self._next = None

    def _finish(self, at: Cursor, source: StepSource) -> tuple[Step, Outcome] | None:
        """When this returns, the batch's slot is free for the next one."""
        if not self._has(at, source):
            self._next = None
        begun, self._next = self._next or self._begin(at, source), None
        if begun is None:
            return None
        return begun.step, begun.finish if isinstance(begun.finish, Exception) else begun.finish()

    def _begin(self, at: Cursor, source: StepSource) -> _Begun | None:
        if not (taken := self._prefetcher.take(at, source)):
            return None
        step, batch = taken
        finish = batch if isinstance(batch, Exception) else self._transfer(batch)
        return _Begun(step, source, os.getpid(), finish)

    def _has(self, at: Cursor, source: StepSource) -> bool:
        return (
            (begun := self._next) is not None
            and begun.step.at == at
            and begun.source is source
            # A closed loader hands out no more, and a forked child asks for batches of its own.
            and begun.process == os.getpid()
            and not self._prefetcher.closed
        )
