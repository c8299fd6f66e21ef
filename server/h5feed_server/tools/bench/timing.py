"""Runs readers in processes of their own, and times their first epoch and the later ones.

Only the parent process watches the deadline, and it ends the readers, so a batch that takes
minutes cannot make a measurement overrun its limit.
"""

import contextlib
import math
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Self

import h5feed
from h5feed_protocol.errors import DataError, Error
from h5feed_protocol.text import printable
from h5feed_server.workers.process import ONE_THREAD

Reader = Callable[[], Iterator[int]]
"""Prepares a reading process, untimed, and gives an endless iterator of its batches' sizes.

It is pickled to reach that process.
"""

_EXTERNAL_STORAGE = {"HDF5_EXTFILE_PREFIX": "${ORIGIN}"}
"""Has h5py look for external storage beside its HDF5 file, as the workers do."""
_REPORT_EVERY = 0.05
_SHORTEST = 1.0
"""Later epochs are timed for at least so many seconds."""


class ReaderProgress(NamedTuple):
    """One process's samples in a phase, which is the first epoch or the rest, and their time."""

    samples: int = 0
    seconds: float = 0.0


class Rate(NamedTuple):
    """The samples that all of one side's processes read together, and how quickly."""

    samples: int
    per_second: float

    @classmethod
    def of(cls, phases: Sequence[ReaderProgress]) -> Self:
        rate = sum(phase.samples / phase.seconds for phase in phases if phase.samples)
        return cls(sum(phase.samples for phase in phases), rate)


class EpochRates(NamedTuple):
    """One side's rates, in the first epoch and in the later ones."""

    first: Rate
    later: Rate | None
    """None where the limit cut the first epoch short."""


def time_readers(readers: Sequence[Reader], epoch: int, limit: float) -> EpochRates:
    """`epoch` is each reader's samples in one. `limit` is the seconds for each of the two rates."""
    with contextlib.ExitStack() as stack:
        pipes = [stack.enter_context(_process()) for _ in readers]
        for pipe, reader in zip(pipes, readers, strict=True):
            pipe.send((reader, epoch))
        for pipe in pipes:
            _receive(pipe)
        for pipe in pipes:
            pipe.send("go")
        phases = {pipe: [ReaderProgress(), ReaderProgress()] for pipe in pipes}

        def follow(number: int, shortest: float) -> bool:
            """Whether every reader finishes this phase within the limit."""
            deadline = time.monotonic() + limit
            while any(
                two[number].samples < epoch or two[number].seconds < shortest
                for two in phases.values()
            ):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                ready = wait(pipes, min(left, 60))
                for pipe in pipes:
                    if pipe in ready:
                        phases[pipe] = [ReaderProgress(*phase) for phase in _receive(pipe)]
            return True

        if finished := follow(0, 0):
            follow(1, _SHORTEST)
        first, later = map(Rate.of, zip(*phases.values(), strict=True))
        return EpochRates(first, later if finished else None)


def loader_batches(dataset: h5feed.Dataset, size: int, seed: int) -> Iterator[int]:
    """h5feed's side of a comparison: a trainer that does nothing but take shuffled batches."""
    loader = h5feed.Loader(dataset, size, shuffle=True, seed=seed, rank=0, world_size=1)

    def sizes() -> Iterator[int]:
        # A batch does not show its size: its arrays may be nested, or those of a sparse matrix.
        while True:
            left = len(dataset)
            for _ in loader:
                yield min(size, left)
                left -= size

    return sizes()


@contextlib.contextmanager
def _process() -> Iterator["Connection[Any, Any]"]:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=ONE_THREAD | _EXTERNAL_STORAGE | dict(os.environ),
            start_new_session=True,  # Ctrl-C is for the command, which then ends its readers.
        )
    with ours, child:
        try:
            yield ours
        finally:
            child.kill()


def _receive(pipe: "Connection[Any, Any]") -> Any:
    try:
        message = pipe.recv()
    except (EOFError, ConnectionError):
        raise DataError(
            "a reading process died; if memory ran out, lower --batch-size or --workers"
        ) from None
    if isinstance(message, Error):
        raise message
    return message


def _run(pipe: "Connection[Any, Any]") -> None:
    try:
        reader, epoch = pipe.recv()
        sizes = reader()
        pipe.send("ready")
        pipe.recv()
        done: tuple[tuple[int, float], ...] = ()
        samples, began, reported = 0, time.perf_counter(), -math.inf
        for size in sizes:
            samples, now = samples + size, time.perf_counter()
            phases = (*done, (samples, now - began), (0, 0.0))[:2]
            if not done and samples >= epoch:
                done, samples, began, reported = phases[:1], 0, now, -math.inf
            if now - reported >= _REPORT_EVERY:
                pipe.send(phases)
                reported = now
    except Error as error:
        pipe.send(error)
    except Exception as error:
        pipe.send(DataError(f"reading failed: {type(error).__name__}: {printable(error)}"))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # The command has been killed.
        _run(Connection(int(sys.argv[1])))
