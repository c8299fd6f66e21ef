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
from benchmarks.harness import Bench, Figure, case, ratio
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


def _cold_epochs(daemon: Daemon, size: int, count: int) -> Iterator[dict[str, float]]:
    """For the ranks of one job: each process's CPU for a batch, and the chunks a second."""
    workers = _workers_clock(daemon)
    with contextlib.ExitStack() as stack:
        ranks = (daemon.shuffled(size, rank=rank, world_size=TRAINERS) for rank in range(TRAINERS))
        loaders = list(map(stack.enter_context, ranks))
        chunks = len(loaders[0].dataset)
        for _ in range(count):
            began, before = time.perf_counter(), workers()
            cpu = _cpu_a_batch(_dispatcher_clock(daemon), list(map(iter, loaders)), math.inf)
            rate = chunks / (time.perf_counter() - began)
            yield {"dispatcher": cpu, "workers": (workers() - before) * size / chunks, "rate": rate}


@case
def dispatcher_decoding(bench: Bench) -> Iterator[Figure]:
    """Cold batches of gzip rows, on real workers and on 64 that sleep for as long as those take"""
    real, blank = data.GZIP_ROWS.warmed(bench), BLANK_ROWS.warmed(bench)
    size = real.batch_size

    def with_real() -> dict[str, float]:
        with serve(real.config(bench)) as daemon:
            [epoch] = _cold_epochs(daemon, size, 1)
            return epoch

    costs = bench.medians(with_real)
    yield Figure("real workers: their CPU a batch", costs["workers"] * 1e6, "µs")
    yield ratio("that over the dispatcher's", costs["workers"], costs["dispatcher"], at_least=64)
    seconds = costs["workers"] / size

    def with_sleepers(size: int) -> list[dict[str, float]]:
        """Hollow workers keep nothing, so each epoch is cold. Only the first has the start-up."""
        program = [HOLLOW[0], f"HOLLOW_SECONDS={seconds}", *HOLLOW[1:]]
        server = {"program": program, "workers": bench.scaled(CORES), "memory": "256GiB"}
        with serve(blank.config(bench), **server) as daemon:
            epochs = iter(list(_cold_epochs(daemon, size, 1 + bench.runs)))
        return [next(epochs), bench.medians(epochs.__next__)]

    starting, steady = with_sleepers(size)
    cpu = steady["dispatcher"]
    yield Figure(f"sleepers: the dispatcher's CPU for {size} chunks", cpu * 1e6, "µs", at_most=100)
    yield Figure("sleepers: kept busy", steady["rate"] * seconds, "workers", at_least=48)
    note = "while slots are made, and each worker learns of each"
    yield Figure("at the start: that CPU", starting["dispatcher"] * 1e6, "µs", note=note)
    yield Figure("at the start: kept busy", starting["rate"] * seconds, "workers")
    larger = with_sleepers(8 * size)[1]["dispatcher"]
    yield ratio(f"its CPU for {8 * size} chunks, over {size}", larger, cpu, at_most=2)
