"""Keeps many reads in flight where storage is slow, and costs nothing where it is not."""

import functools
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

J = TypeVar("J")
R = TypeVar("R")

IN_FLIGHT = 32
"""The reads that one process has under way on slow storage."""

_SLOW = 0.0003
"""A call that sleeps and takes more seconds than this has waited for storage."""

slow_calls = 0
"""How often this process has found storage slow. `warmth` watches the count."""


def overlapped(function: Callable[[J], R], jobs: Sequence[J]) -> list[R]:
    """The function's result for each job. Once a call has had to wait, the rest run in threads."""
    global slow_calls
    results: list[R] = []
    slept, began = _sleeps(), time.perf_counter()
    for job in jobs:
        results.append(function(job))
        ended = time.perf_counter()
        if ended - began > _SLOW and _sleeps() > slept:
            slow_calls += 1
            return results + _in_threads(function, jobs[len(results) :])
        began = ended
    return results


def _in_threads(function: Callable[[J], R], jobs: Sequence[J]) -> list[R]:
    """No thread is still at work when this returns or raises, since jobs write to buffers."""
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    numbers = iter(range(len(jobs)))

    def work() -> None:
        for number in numbers:
            try:
                results[number] = function(jobs[number])
            except BaseException as error:
                errors[number] = error
            if errors:
                return

    others = []
    try:
        for _ in range(min(len(jobs), IN_FLIGHT) - 1):
            others.append(_threads().submit(work))
    except RuntimeError:  # A limit on threads or on address space only makes this slower.
        pass
    work()
    wait([other for other in others if not other.cancel()])
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(jobs))]


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(IN_FLIGHT, "h5feed-read")


def _sleeps() -> int:
    """Waiting for storage is a voluntary switch of context. Losing the core to another is not."""
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
