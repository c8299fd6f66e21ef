"""Data that comes from the disk: one shuffled epoch, beside a sequential read of the same files.

The files are dropped from the page cache before each contender, and h5feed gets a new daemon each
time, since mapped pages cannot be dropped. The kernel's count of bytes read shows that it worked.
"""

import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import psutil

from benchmarks import data, layouts, pagecache, usage
from benchmarks.budget import Budget
from benchmarks.harness import Bench, Figure, case, ratio, timed
from benchmarks.trainer import epoch_rate


def _disk_bytes(pid: int) -> int:
    return sum(psutil.Process(member).io_counters().read_bytes for member in usage.family(pid))


def _race(
    bench: Bench,
    path: Path,
    config: dict[str, Any],
    batch_size: int,
    h5py_samples: Callable[[], Iterator[Any]],
    at_least: float,
) -> Iterator[Figure]:
    size = sum(file.stat().st_size for file in pagecache.files_under(path))
    budget = Budget(2048)

    def plain_h5py() -> float:
        return size / timed(lambda: sum(sample.nbytes for sample in h5py_samples()))

    def chill() -> None:
        """Each contender follows a whole read, so a host's own cache treats all alike."""
        pagecache.warm(path)
        pagecache.evict(path)

    def run() -> dict[str, float]:
        chill()
        seen = {"raw": size / timed(lambda: pagecache.warm(path))}
        chill()
        seen["h5py"] = plain_h5py()
        with budget.serve(config) as daemon, daemon.shuffled(batch_size) as loader:
            chill()
            before = _disk_bytes(daemon.pid)
            seen["h5feed"] = size / timed(lambda: epoch_rate(loader))
            return seen | {"disk": _disk_bytes(daemon.pid) - before}

    seen = bench.medians(run)
    yield Figure("raw sequential read", seen["raw"] / 1e9, "GB/s", note=f"{size / 1e9:.1f} GB")
    yield Figure("h5py, one process", seen["h5py"] / 1e9, "GB/s")
    yield Figure("h5feed, shuffled", seen["h5feed"] / 1e9, "GB/s")
    yield ratio("h5feed over the raw read", seen["h5feed"], seen["raw"], at_least=at_least)
    yield ratio("h5feed's disk reads over the files' size", seen["disk"], size, at_least=0.95)
    yield budget.figure()


@case
def cold_grids(bench: Bench) -> Iterator[Figure]:
    """Samples of 268 MB, a dataset each, from the disk"""
    folder = layouts.grids(bench, bench.scaled(5))

    def samples() -> Iterator[Any]:
        for path in pagecache.files_under(folder):
            with h5py.File(path) as file:
                yield from (array[()] for array in file[layouts.GROUP].values())

    return _race(bench, folder, layouts.item_config(folder), 1, samples, at_least=0.8)


@case
def cold_images(bench: Bench) -> Iterator[Figure]:
    """20,000 images from the disk, in batches of 32"""
    stack = data.MANY_IMAGES.at(bench)
    path = stack.path(bench)

    def samples() -> Iterator[Any]:
        with h5py.File(path, rdcc_nbytes=0) as file:
            array = file["x"]
            yield from (array[row] for row in random.sample(range(stack.rows), stack.rows))

    return _race(bench, path, stack.config(bench), stack.batch_size, samples, at_least=0.8)


@case
def cold_table(bench: Bench) -> Iterator[Figure]:
    """24 million rows of 128 bytes from the disk, with `shuffle_plan = "blocks"`"""
    stack = data.TABLE.with_rows(24_000_000).at(bench)
    path, step = stack.path(bench), 1 << 16

    def blocks() -> Iterator[Any]:
        starts = range(0, stack.rows, step)
        with h5py.File(path) as file:
            for start in random.sample(starts, len(starts)):
                yield from (file[field][start : start + step] for field in stack.fields)

    config = stack.config(bench) | data.by_blocks(bench)
    return _race(bench, path, config, stack.batch_size, blocks, at_least=0.6)
