"""What a batch costs outside the workers: the trainer's CPU, the dispatcher's, and a first start.

These processes share two cores with the workers, whose copies empty the processor's caches between
any two requests. The case `dispatcher` measures a dispatcher that is kept busy.
"""

import itertools
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace

from benchmarks import data, usage
from benchmarks.daemon import Daemon, serve
from benchmarks.harness import Bench, Figure, case
from benchmarks.trainer import Stream, endless, rate

SMALL = replace(data.TABLE, batch_size=16)

FIRST_BATCH = """
import sys, time
start = time.perf_counter()
import h5feed
imported = time.perf_counter()
with h5feed.open(sys.argv[1], workers=2) as dataset:
    next(iter(h5feed.Loader(dataset, 64, shuffle=True)))
    print(imported - start, time.perf_counter() - imported)
"""


def _costs(daemon: Daemon, stream: Stream, batches: int) -> dict[str, float]:
    """CPU seconds a batch. The trainer does not read the batches: that would be its own work."""

    dispatcher, trainer = usage.cpu_seconds(daemon.pid), time.process_time()
    for _ in itertools.islice(stream, batches):
        pass
    return {
        "trainer": (time.process_time() - trainer) / batches,
        "dispatcher": (usage.cpu_seconds(daemon.pid) - dispatcher) / batches,
    }


def _steady(bench: Bench, name: str, stack: data.Stack) -> Iterator[Figure]:
    stack = stack.warmed(bench)
    with serve(stack.config(bench)) as daemon, daemon.shuffled(stack.batch_size) as loader:
        stream = endless(loader)
        batches = max(100, round(rate(stream, bench.seconds(0.5)) / stack.batch_size / 2))
        costs = bench.medians(lambda: _costs(daemon, stream, batches))
    size = f"batches of {stack.batch_size * stack.sample_bytes / 1e3:,.0f} KB"
    yield Figure(
        f"{name}: trainer CPU a batch", costs["trainer"] * 1e3, "ms", at_most=0.3, note=size
    )
    yield Figure(f"{name}: dispatcher CPU a batch", costs["dispatcher"] * 1e3, "ms")


@case
def batch_cost(bench: Bench) -> Iterator[Figure]:
    """The trainer's and the dispatcher's CPU on shared cores, for a batch and a decoded chunk"""
    for stack in (data.IMAGES, data.FEATURES, data.TABLE):
        yield from _steady(bench, stack.name, stack)
    yield from _steady(bench, "small batches", SMALL)

    gzip = data.GZIP_ROWS.warmed(bench)

    def first_epoch() -> dict[str, float]:
        with serve(gzip.config(bench)) as daemon, daemon.shuffled(gzip.batch_size) as loader:
            return _costs(daemon, iter(loader), len(loader))

    costs = bench.medians(first_epoch)
    per_chunk = costs["dispatcher"] / gzip.batch_size * 1e3
    note = "first epoch, the batches' own cost included"
    yield Figure("gzip-rows: dispatcher CPU a decoded chunk", per_chunk, "ms", note=note)


@case
def small_batches(bench: Bench) -> Iterator[Figure]:
    """Batches of 16 table rows, to one trainer"""
    stack = SMALL.warmed(bench)
    with serve(stack.config(bench)) as daemon, daemon.shuffled(stack.batch_size) as loader:
        stream = endless(loader)
        rates = bench.race({"h5feed": lambda: rate(stream, bench.seconds(1)) / stack.batch_size})
    yield Figure("h5feed", rates["h5feed"], "batches/s", at_least=5000)


@case
def first_batch(bench: Bench) -> Iterator[Figure]:
    """From `h5feed.open` to a first batch, in a new interpreter"""
    path = bench.warm(data.TABLE.with_rows(1024).path(bench))

    def run() -> dict[str, float]:
        printed = subprocess.check_output([sys.executable, "-c", FIRST_BATCH, path], timeout=120)
        return dict(zip(("import", "open"), map(float, printed.split()), strict=True))

    seconds = bench.medians(run)
    yield Figure("import h5feed", seconds["import"], "s")
    yield Figure("open to first batch", seconds["open"], "s", at_most=1)
