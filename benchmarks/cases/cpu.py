"""h5feed's CPU for a batch, over the trainer, the dispatcher and the workers, beside h5py's.

Both sides are warm and past their first epoch, and neither looks at its batches. The plain h5py
loop is timed at the set-up that wins a short trial, and may have a chunk cache as large as
h5feed's `memory`.
"""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

import h5feed
from benchmarks import data, storages, usage
from benchmarks.daemon import Daemon, serve
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.peers import dataloader, hidefix, loop
from benchmarks.peers.readers import Rows
from benchmarks.storages import BATCH_SIZE, Storage
from benchmarks.trainer import Batch, Stream, best, endless, rate

MIB = 1 << 20
TRIAL, RUN, LONGEST_RUN = 0.02, 0.2, 1.0
SETTLING = 0.6
"""Seconds in which a loader settles on its bundles, and gets their slots."""
TIMES = 2
"""The usual bound for a batch, as a multiple of the loop's CPU."""
ORDERS = {"in order": False, "shuffled": True}


def _consume(stream: Stream, seconds: float, epoch: int = 1) -> int:
    """Counts batches. It stops at a whole number of epochs, unless that takes too long."""
    began, batches = time.perf_counter(), 0
    while True:
        next(stream)
        batches += 1
        passed = time.perf_counter() - began
        if passed > LONGEST_RUN or (passed > seconds and batches % epoch == 0):
            return batches


def _loop_cpu(stream: Stream, seconds: float) -> float:
    before = time.thread_time()
    batches = _consume(stream, seconds)
    return (time.thread_time() - before) / batches


def _h5feed_cpu(daemon: Daemon, stream: Stream, epoch: int) -> float:
    """From one rest to the next, so that the work done ahead is the same at both ends."""
    server, trainer = daemon.cpu_seconds(), time.process_time()
    batches = _consume(stream, RUN, epoch)
    trainer = time.process_time() - trainer
    usage.await_idle(daemon.pid)
    return (daemon.cpu_seconds() - server + trainer) / batches


def _best_loops(path: Path, memory: int) -> dict[bool, tuple[int, str]]:
    """For each order, the size of the chunk cache and the way to read that cost the least."""
    costs: dict[bool, dict[tuple[int, str], float]] = {False: {}, True: {}}
    for cache in loop.cache_sizes(path, memory):
        with loop.streams(path, BATCH_SIZE, cache) as ways:
            for shuffle, seen in costs.items():
                for way, stream in ways(shuffle).items():
                    next(stream)
                    seen[cache, way] = _loop_cpu(stream, TRIAL)
    return {shuffle: min(seen, key=seen.__getitem__) for shuffle, seen in costs.items()}


def _check_alike(ours: Batch, theirs: Batch) -> None:
    for field, expected in theirs.items():
        if not all(np.array_equal(a, b) for a, b in zip(ours[field], expected, strict=True)):
            raise AssertionError(f"h5feed and the loop give different values for {field}")


def _compare(
    bench: Bench, storage: Storage, memory: int, bounds: Mapping[str, float]
) -> Iterator[Figure]:
    """`bounds` holds the orders that have a stricter bound than the usual one."""
    path = bench.warm(storage.folder(bench)) / storages.MAIN
    loops = _best_loops(path, memory)
    with serve(storage.config(bench), memory=memory) as daemon:
        for order, shuffle in ORDERS.items():
            cache, way = loops[shuffle]
            with daemon.connect() as dataset, loop.streams(path, BATCH_SIZE, cache) as ways:
                loader = h5feed.Loader(dataset, BATCH_SIZE, shuffle=shuffle)
                ours, theirs = endless(loader), ways(shuffle)[way]
                if not shuffle:
                    _check_alike(next(ours), next(theirs))
                _consume(ours, bench.seconds(SETTLING), 2 * len(loader))
                usage.await_idle(daemon.pid)
                cpu = bench.race(
                    {
                        "loop": functools.partial(_loop_cpu, theirs, RUN),
                        "h5feed": functools.partial(_h5feed_cpu, daemon, ours, len(loader)),
                    }
                )
            bound = bounds.get(order, TIMES)
            note = f"{cpu['h5feed'] * 1e6:,.0f} µs against {cpu['loop'] * 1e6:,.0f}, {way}"
            note += ", cached" if cache else ""
            name = f"{storage.name}, {order}"
            yield ratio(name, cpu["h5feed"], cpu["loop"], at_most=bound, note=note)


@case
def cpu(bench: Bench) -> Iterator[Figure]:
    """CPU for a batch of 64 over a plain h5py loop's, for each storage and type"""
    rows = {storage.name: storage for storage in storages.STORAGES}
    for name in bench.chosen(rows):
        yield from _compare(bench, rows[name], 512 * MIB, {})


@case
def cpu_uncached(bench: Bench) -> Iterator[Figure]:
    """The same for rows of 16 KiB, a chunk each, that decode to five times `memory`"""
    width, memory = 4096, 64 * MIB
    bounds = {name: {"shuffled": 1} for name in ("blosc", "zstd", "lzf", "fletcher32")}
    for name in bench.chosen([*bounds, "gzip", "gzip-shuffle", "scale-offset"]):
        write = functools.partial(storages.filtered, (1, width), storages.FILTERS[name])
        storage = Storage(f"{name}-rows", write, 5 * memory // (4 * width))
        # Batches do not shrink with the scale, hence the floor.
        yield from _compare(
            bench, storage, max(bench.scaled(memory), 8 * MIB), bounds.get(name, {})
        )


def _race_uncached(
    bench: Bench, stack: data.Stack, memory: int, targets: Mapping[str, float]
) -> Iterator[Figure]:
    """`targets` has, for some peers, the multiple of their rate that h5feed's must be."""
    stack, seconds = stack.warmed(bench), bench.seconds(1.5)
    path, size = stack.path(bench), stack.batch_size
    with contextlib.ExitStack() as running:
        set_ups = dataloader.set_ups(Rows(path, stack.fields), size)
        set_up, theirs = running.enter_context(best(set_ups, bench.seconds(0.4)))
        memory = max(bench.scaled(memory), 32 * MIB)
        daemon = running.enter_context(serve(stack.config(bench), memory=memory))
        streams = {"DataLoader": theirs}
        if hidefix.installed():
            streams["hidefix"] = running.enter_context(hidefix.stream(path, size))
        else:
            print("  h5coro-hidefix is not installed")
        streams["h5feed"] = endless(running.enter_context(daemon.shuffled(size)))
        rate(streams["h5feed"], seconds)
        rates = bench.race({n: functools.partial(rate, s, seconds) for n, s in streams.items()})
    yield Figure("h5feed", ours := rates.pop("h5feed"), "samples/s")
    for peer, seen in rates.items():
        yield Figure(peer, seen, "samples/s", note=set_up if peer == "DataLoader" else "")
        yield ratio(f"h5feed over {peer}", ours, seen, at_least=targets.get(peer))


@case
def gzip_uncached(bench: Bench) -> Iterator[Figure]:
    """The rows of `gzip-rows` under a `memory` of 100 MiB, an eighth of what they decode to"""
    return _race_uncached(bench, data.GZIP_ROWS, 100 * MIB, {"DataLoader": 2.7, "hidefix": 1.1})


@case
def tiny_uncached(bench: Bench) -> Iterator[Figure]:
    """gzip rows of 1 KiB, a chunk each, that decode to six times `memory`"""
    return _race_uncached(bench, data.TINY_CHUNKS, 32 * MIB, {})
