"""How many workers the dispatcher's one thread can keep busy.

That is a real worker's CPU for a batch over the dispatcher's. The second is measured on a daemon
of 64 hollow workers. Beside real ones on two cores the dispatcher mostly sleeps, and wakes to
caches that their copies have emptied, which `batch-cost` shows. For decoding, the workers are also
made to take their real time, so that their number is observed and not worked out.
"""

import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import data, usage
from benchmarks.daemon import Daemon, serve
from benchmarks.harness import Bench, Figure, case
from benchmarks.trainer import Stream, endless

CORES, TRAINERS = 64, 8
HOLLOW = [
    "env",
    f"PYTHONPATH={Path(__file__).parents[2]}",
    sys.executable,
    "-m",
    "benchmarks.hollow",
]
BLANK_ROWS = replace(data.GZIP_ROWS.with_rows(16 * data.GZIP_ROWS.rows), name="blank", blank=True)


def _cpu_a_batch(clock: Callable[[], float], streams: Sequence[Stream], seconds: float) -> float:
    """Over so many seconds, or until a stream ends. The trainers take turns."""
    before, deadline, batches = clock(), time.perf_counter() + seconds, 0
    for stream in itertools.cycle(streams):
        if next(stream, None) is None or time.perf_counter() > deadline:
            break
        batches += 1
    return (clock() - before) / batches


def _steady(
    bench: Bench,
    daemon: Daemon,
    size: int,
    clock: Callable[[], float],
    trainers: int,
    **options: Any,
) -> float:
    with contextlib.ExitStack() as stack:
        loaders = (daemon.shuffled(size, seed=seed, **options) for seed in range(trainers))
        streams = [endless(stack.enter_context(loader)) for loader in loaders]
        run = functools.partial(_cpu_a_batch, clock, streams)
        run(bench.seconds(12))  # Until bundles have grown, and each worker knows each slot.
        return bench.race({"cpu": lambda: run(bench.seconds(1))})["cpu"]


def _workers_clock(daemon: Daemon) -> Callable[[], float]:
    return functools.partial(usage.cpu_seconds, *usage.family(daemon.pid)[1:])


def _dispatcher_clock(daemon: Daemon) -> Callable[[], float]:
    return functools.partial(usage.main_thread_seconds, daemon.pid)


def _hollow(bench: Bench, stack: data.Stack) -> contextlib.AbstractContextManager[Daemon]:
    # The default of a host with 512 GiB. No page of it is ever touched.
    return serve(stack.config(bench), program=HOLLOW, workers=bench.scaled(CORES), memory="256GiB")


def _figures(name: str, unit: str, worker: float, dispatcher: float) -> Iterator[Figure]:
    yield Figure(
        f"{name}: CPU a {unit}",
        dispatcher * 1e6,
        "µs",
        note=f"a worker's is {worker * 1e6:,.0f} µs",
    )
    yield Figure(f"{name}: saturates at", worker / dispatcher, "workers", at_least=CORES)


@case
def dispatcher(bench: Bench) -> Iterator[Figure]:
    """The dispatcher's CPU under load, from 8 trainers and 64 workers that do no work"""
    for stack in (data.IMAGES, data.FEATURES, data.TABLE):
        stack = stack.warmed(bench)
        with serve(stack.config(bench)) as daemon:
            worker = _steady(bench, daemon, stack.batch_size, _workers_clock(daemon), 1)
        with _hollow(bench, stack) as daemon:
            run = functools.partial(
                _steady, bench, daemon, stack.batch_size, _dispatcher_clock(daemon), TRAINERS
            )
            yield from _figures(stack.name, "batch", worker, run())
            if stack.name == data.IMAGES.name:
                singly = run(prefetch=8)
    yield Figure("images, not bundled: CPU a batch", singly * 1e6, "µs")
    yield Figure("images, not bundled: saturates at", 1 / singly, "batches/s", at_least=5000)


def _first_epoch(daemon: Daemon, clock: Callable[[], float]) -> tuple[float, float]:
    """The CPU on this clock for a chunk, and the chunks a second, for the ranks of one job."""
    size = data.GZIP_ROWS.batch_size
    with contextlib.ExitStack() as stack:
        ranks = (daemon.shuffled(size, rank=rank, world_size=TRAINERS) for rank in range(TRAINERS))
        loaders = list(map(stack.enter_context, ranks))
        began = time.perf_counter()
        cpu = _cpu_a_batch(clock, list(map(iter, loaders)), math.inf) / size
        return cpu, len(loaders[0].dataset) / (time.perf_counter() - began)


@case
def dispatcher_decoding(bench: Bench) -> Iterator[Figure]:
    """A first epoch of gzip rows, on workers that sleep for as long as real ones decode"""
    real, blank = data.GZIP_ROWS.warmed(bench), BLANK_ROWS.warmed(bench)

    def with_real(clock: Callable[[Daemon], Callable[[], float]]) -> float:
        with serve(real.config(bench)) as daemon:
            return _first_epoch(daemon, clock(daemon))[0]

    clocks = {"worker": _workers_clock, "dispatcher": _dispatcher_clock}
    costs = bench.race({name: functools.partial(with_real, one) for name, one in clocks.items()})
    yield Figure("a real worker's CPU a chunk", costs["worker"] * 1e6, "µs")
    yield Figure("the dispatcher's, on their two cores", costs["dispatcher"] * 1e6, "µs")

    def with_sleepers(workers: int) -> dict[str, float]:
        program = [HOLLOW[0], f"HOLLOW_SECONDS={costs['worker']}", *HOLLOW[1:]]
        server = {"program": program, "workers": workers, "memory": "256GiB"}
        with serve(blank.config(bench), **server) as daemon:
            cpu, rate = _first_epoch(daemon, _dispatcher_clock(daemon))
        return {"cpu": cpu, "busy": rate * costs["worker"]}

    for workers in (bench.scaled(CORES) // 4 or 1, bench.scaled(CORES)):
        seen = bench.medians(functools.partial(with_sleepers, workers))
        yield Figure(f"{workers} workers: the dispatcher's CPU a chunk", seen["cpu"] * 1e6, "µs")
        yield Figure(f"{workers} workers: kept busy", seen["busy"], "workers")
