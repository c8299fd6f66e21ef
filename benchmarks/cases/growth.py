"""How time and memory grow with the job: the same work at one size and at ten times that, warm.

Each size runs once on a new daemon. Linear growth is a ratio of 10, and the bound of 12 on times
leaves room for noise and for processor caches, which hold more of a smaller job.
"""

import functools
import os
import time
import tracemalloc
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import h5feed
from benchmarks import cells, data, layouts
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, case, ratio, timed
from benchmarks.processes import Start, together
from benchmarks.trainer import endless, epoch_rate, rate
from benchmarks.usage import PeakMemory

LINEAR = 12


class _Cost(NamedTuple):
    """The seconds of start-up and of an epoch, and the peak memory in MiB."""

    start: float
    epoch: float
    memory: float


def _cost(config: Mapping[str, Any], batch_size: int, trainers: int = 1) -> _Cost:
    def job(start: Start) -> float:
        with daemon.shuffled(batch_size, seed=os.getpid()) as loader:
            start()
            return timed(lambda: epoch_rate(loader))

    with serve(config) as daemon, PeakMemory(daemon.pid) as peak:
        seconds = max(together([job] * trainers))
    return _Cost(daemon.start_seconds, seconds, peak.bytes / 2**20)


def _compare(name: str, small: _Cost, large: _Cost) -> Iterator[Figure]:
    aspects = [("start-up", "s", LINEAR), ("epoch", "s", LINEAR), ("daemon's memory", "MiB", 10)]
    for (aspect, unit, bound), before, after in zip(aspects, small, large, strict=True):
        note = f"{Figure('', before).amount} to {Figure('', after, unit).amount}"
        yield ratio(f"{name}: {aspect}", after, before, at_most=bound, note=note)


@case
def growth(bench: Bench) -> Iterator[Figure]:
    """Time and memory at ten times the samples, chunks, files and trainers"""

    def stacked(stack: data.Stack, trainers: int = 1) -> _Cost:
        return _cost(stack.warmed(bench).config(bench), stack.batch_size, trainers)

    def sharded(files: int) -> _Cost:
        folder = bench.warm(layouts.shards(bench, bench.scaled(files)))
        return _cost({"files": layouts.files(folder)}, 64)

    long, tiny = data.LONG, data.TINY_CHUNKS
    yield from _compare("10M to 100M samples", stacked(long.with_rows(10**7)), stacked(long))
    yield from _compare("20,000 to 200,000 chunks", stacked(tiny.with_rows(20_000)), stacked(tiny))
    yield from _compare("1,000 to 10,000 files", sharded(1000), sharded(10_000))
    yield from _compare("4 to 40 trainers", stacked(data.TABLE, 4), stacked(data.TABLE, 40))


@case
def layout_growth(bench: Bench) -> Iterator[Figure]:
    """Time and memory at ten times the segments, CSV lines and cells"""

    def segments(count: int) -> _Cost:
        path = bench.warm(layouts.short_segments(bench, count))
        config = {"files": path, "segments": {"ends": "ends"}, "window": 4, "fields": ["x"]}
        return _cost(config, 4096)

    def lines(count: int) -> _Cost:
        table = data.LONG.with_rows(count)
        label = {"csv": layouts.labels_csv(bench, count), "column": "label"}
        return _cost(
            {"files": bench.warm(table.path(bench)), "fields": {"x": "x", "y": label}}, 4096
        )

    def keys(count: int) -> _Cost:
        label = {"csv": layouts.labels_csv(bench, count), "key": "id", "column": "label"}
        config = layouts.item_config(bench.warm(layouts.traces(bench, count)))
        return _cost(config | {"fields": {"x": ".", "y": label}}, 256)

    def matrix(count: int) -> _Cost:
        config = {"files": cells.h5ad(bench, count, gzip=False), "fields": {"x": "X"}}
        return _cost(config, cells.BATCH_SIZE)

    rows = {
        "segments": (segments, 100_000, "segments"),
        "lines": (lines, 100_000, "CSV lines"),
        "keys": (keys, 10_000, "CSV keys"),
        "cells": (matrix, 6000, "cells"),
    }
    for row in bench.chosen(rows):
        cost, few, what = rows[row]
        few = bench.scaled(few)
        yield from _compare(f"{few:,} to {10 * few:,} {what}", cost(few), cost(10 * few))


@case
def catalog(bench: Bench) -> Iterator[Figure]:
    """Start-up on 100,000 and on 1,000,000 datasets in one group"""

    def start(count: int) -> tuple[float, int]:
        path = bench.warm(layouts.traces(bench, count))
        with serve(layouts.item_config(path)) as daemon, daemon.shuffled(256) as loader:
            # Some reading first, so that whatever the workers keep of the catalog is counted.
            rate(endless(loader), bench.seconds(0.5))
            return daemon.start_seconds, daemon.memory_bytes()

    few = bench.scaled(100_000)
    (small_seconds, small_bytes), (seconds, large_bytes) = start(few), start(10 * few)
    yield Figure(f"start-up, {few:,} items", small_seconds, "s")
    yield Figure(f"start-up, {10 * few:,} items", seconds, "s")
    yield ratio("the larger over the smaller", seconds, small_seconds, at_most=LINEAR)
    per_item = (large_bytes - small_bytes) / (9 * few)
    yield Figure("daemon's memory for each further item", per_item, "bytes", at_most=300)


def _resume(bench: Bench, stack: data.Stack) -> dict[str, float]:
    size = stack.batch_size
    with serve(stack.config(bench)) as daemon, daemon.connect() as dataset:
        # One step of a vast world is half an epoch, and a state resumes at any world size.
        ranks = stack.rows // 2 // size
        vast = h5feed.Loader(dataset, size, shuffle=True, rank=0, world_size=ranks)
        steps = iter(vast)
        next(steps)
        state = vast.state_dict()
        expected = np.array(next(steps)["y"])

    with serve(stack.config(bench)) as daemon:
        tracemalloc.start()
        start = time.perf_counter()
        with daemon.shuffled(size) as loader:
            loader.load_state_dict(state)
            labels = next(iter(loader))["y"]
            seconds = time.perf_counter() - start
            _, trainer_bytes = tracemalloc.get_traced_memory()
            tracemalloc.stop()
            if not np.array_equal(labels, expected):
                raise AssertionError("the loader did not resume where its state was saved")
            return {"seconds": seconds, "daemon": daemon.memory_bytes(), "trainer": trainer_bytes}


@case
def resume(bench: Bench) -> Iterator[Figure]:
    """Resume in the middle of 100 million contiguous samples, beside 10 million"""
    stacks = data.LONG.with_rows(10**7).warmed(bench), data.LONG.warmed(bench)
    small, large = (bench.medians(functools.partial(_resume, bench, stack)) for stack in stacks)
    yield Figure("connect to first batch", large["seconds"], "s", at_most=1)
    for name, whose in {
        "daemon's memory": "daemon",
        "trainer's peak allocation": "trainer",
    }.items():
        yield Figure(name, large[whose] / 2**20, "MiB")
    totals = (seen["daemon"] + seen["trainer"] for seen in (large, small))
    yield ratio("their sum over that for 10 million", *totals, at_most=1.05)
