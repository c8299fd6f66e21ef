"""The trainer that every loader feeds. It looks at one element of each sample, and keeps time.

Contenders take turns, and an idle one fills its queue meanwhile. A lead-in before the clock starts
drains that queue, so that no rate includes work done earlier.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

Batch = Mapping[str, Any]
Stream = Iterator[Batch]
SetUp = Callable[[], contextlib.AbstractContextManager[Stream]]

WARM_UP = 2.0


def look(batch: Batch) -> int:
    """Touch each sample of the field `x`, and count them."""
    samples = np.asarray(batch["x"])
    samples.reshape(len(samples), -1)[:, 0].sum()
    return len(samples)


def endless(loader: Iterable[Batch]) -> Stream:
    """Epoch after epoch, with whatever each boundary costs."""
    while True:
        yield from loader


def _consume(stream: Stream, seconds: float, step: float) -> float:
    start = time.perf_counter()
    samples = 0
    while not samples or time.perf_counter() - start < seconds:
        samples += look(next(stream))
        if step:
            time.sleep(step)
    return samples / (time.perf_counter() - start)


def rate(stream: Stream, seconds: float, step: float = 0) -> float:
    """Samples a second over about `seconds`, with a training step of `step` seconds a batch."""
    look(next(stream))  # The first batch may start processes.
    _consume(stream, seconds / 3, step)
    return _consume(stream, seconds, step)


def warmed_up(loader: Iterable[Batch], seconds: float) -> Stream:
    """An endless stream, after one whole pass and `seconds` more.

    A pass over warm data can take a fifth of a second. That is over before the loader has settled
    on its bundles, and before each worker has mapped all of the data.
    """
    for _ in loader:
        pass
    stream, start = endless(loader), time.perf_counter()
    while time.perf_counter() - start < seconds:
        next(stream)
    return stream


def epoch_rate(loader: Iterable[Batch]) -> float:
    """Samples a second over one whole pass, from asking for the first batch."""
    start = time.perf_counter()
    samples = sum(look(batch) for batch in loader)
    return samples / (time.perf_counter() - start)


def early_rate(loader: Iterable[Batch], seconds: float, workers: int = 1) -> float:
    """Samples a second over the first `seconds` of a pass, or over all of a shorter one.

    A peer's `workers` deliver in rounds, so the clock stops only at the end of a round.
    """
    start, samples = time.perf_counter(), 0
    for count, batch in enumerate(loader, start=1):
        samples += look(batch)
        end = time.perf_counter()
        if end - start > seconds and count % max(workers, 1) == 0:
            break
    return samples / (end - start)


def epoch_labels(loader: Iterable[Batch], rows: int) -> list[np.ndarray]:
    """Each batch's labels over one pass, which must give every row exactly once."""
    labels = []
    for batch in loader:
        look(batch)
        labels.append(np.array(batch["y"]))
    if not np.array_equal(np.sort(np.concatenate(labels)), np.arange(rows)):
        raise AssertionError("the epoch did not give every sample exactly once")
    return labels


@contextlib.contextmanager
def best(
    set_ups: Mapping[str, SetUp], seconds: float, step: float = 0
) -> Iterator[tuple[str, Stream]]:
    """Try each set-up for `seconds`, and give the name and the running stream of the fastest."""
    with contextlib.ExitStack() as leader:
        best_rate = 0.0
        for name, set_up in set_ups.items():
            with contextlib.ExitStack() as challenger:
                stream = challenger.enter_context(set_up())
                if (seen := rate(stream, seconds, step)) > best_rate:
                    best_rate, winner = seen, (name, stream)
                    leader.close()
                    leader.push(challenger.pop_all())
        yield winner
