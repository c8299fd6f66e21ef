"""Files whose chunks span many rows, warm. Each h5feed run is a first epoch from a new daemon.

h5py is given the order that suits it, consecutive rows, and is timed over part of the file. Its
cost is the same for every block.
"""

import functools
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import data, pagecache
from benchmarks.budget import Budget
from benchmarks.daemon import H5FEED
from benchmarks.epochs import Epoch, epochs_at_once
from benchmarks.harness import Bench, Figure, case, ratio, timed


def _budget(bench: Bench, mebibytes: int) -> Budget:
    """Blocks shrink with the scale and slots do not, hence the floor."""
    return Budget(max(bench.scaled(mebibytes), 256))


def _h5py_rate(path: Path, stack: data.Stack, rows: int, step: int, cache: int | None) -> float:
    """Samples a second over the first `rows`, read `step` at a time into one buffer."""
    buffer = np.ones((step, *stack.shape[1:]), stack.dtype)
    with h5py.File(path, rdcc_nbytes=cache, rdcc_nslots=cache and 1_000_003) as file:
        arrays = [file[name] for name in stack.arrays]
        starts = range(0, rows - step + 1, step)
        began = time.perf_counter()
        for start in starts:
            for array in arrays:
                array.read_direct(buffer, np.s_[start : start + step])
        return len(starts) * step / (time.perf_counter() - began)


def _epochs(budget: Budget, config: dict[str, Any], stack: data.Stack, jobs: int) -> list[Epoch]:
    with budget.serve(config) as daemon:
        return epochs_at_once(daemon, stack, jobs)


@case
def hostile(bench: Bench) -> Iterator[Figure]:
    """3.1 GB in gzip chunks of (750, 1, 8, 8), shuffled across 800 MiB"""
    stack = data.HOSTILE.warmed(bench)
    config = stack.config(bench) | {"shuffle_buffer": f"{bench.scaled(800 << 10)}KiB"}
    roomy, tight = _budget(bench, 2048), _budget(bench, 1400)
    block = stack.chunks[0]

    def run() -> dict[str, float]:
        h5py_rate = _h5py_rate(stack.path(bench), stack, 4 * block, block, cache=None)
        [(alone, blocks)] = _epochs(roomy, config, stack, jobs=1)
        both = max(seconds for seconds, _ in _epochs(tight, config, stack, jobs=2))
        return {"h5py": stack.rows / h5py_rate, "alone": alone, "blocks": blocks, "both": both}

    seen = bench.medians(run)
    yield Figure(
        "h5py, chunk-aligned sequential pass", seen["h5py"], "s", note="from 4 blocks of 32"
    )
    yield Figure("h5feed, shuffled epoch", seen["alone"], "s")
    yield ratio("its time over h5py's", seen["alone"], seen["h5py"], at_most=0.5)
    yield Figure("blocks in the median batch of 32", seen["blocks"], at_least=7)
    yield roomy.figure()
    yield Figure("h5feed, two seeds at once", seen["both"], "s")
    yield ratio("their time over h5py's", seen["both"], seen["h5py"], at_most=1.5)
    yield tight.figure("peak memory, two seeds")


@case
def hostile_full(bench: Bench) -> Iterator[Figure]:
    """The same chunks under `shuffle_plan = "full"`, with 512 MiB and a new `cache_dir`"""
    stack = data.HOSTILE.warmed(bench)
    config, budget = stack.config(bench) | {"shuffle_plan": "full"}, _budget(bench, 512)
    block = stack.chunks[0]

    def run() -> dict[str, float]:
        h5py_rate = _h5py_rate(stack.path(bench), stack, 4 * block, block, cache=None)
        with (
            tempfile.TemporaryDirectory(dir=bench.data) as cache,
            budget.serve(config, cache_dir=cache) as daemon,
        ):
            [(first, blocks)] = epochs_at_once(daemon, stack, 1)
            [(later, _)] = epochs_at_once(daemon, stack, 1, first_seed=1)
        return {"h5py": stack.rows / h5py_rate, "first": first, "later": later, "blocks": blocks}

    seen = bench.medians(run)
    note = "from 4 blocks of 32"
    yield Figure("h5py, chunk-aligned sequential pass", seen["h5py"], "s", note=note)
    for epoch, bound in {"first": 1, "later": 0.2}.items():
        yield Figure(f"h5feed, {epoch} epoch", seen[epoch], "s")
        yield ratio(
            f"the {epoch} epoch's time over h5py's", seen[epoch], seen["h5py"], at_most=bound
        )
    note = "a full permutation gives about 20"
    yield Figure("blocks in the median batch of 32", seen["blocks"], at_least=19, note=note)
    yield budget.figure()


@case
def auto_chunks(bench: Bench) -> Iterator[Figure]:
    """Two fields in h5py's automatic gzip chunks of (6563, 1, 4, 4), 5.2 GB, one run"""
    stack = data.AUTO_CHUNKS.warmed(bench)
    config = stack.config(bench) | {"shuffle_buffer": f"{bench.scaled(4 << 20)}KiB"}
    path, size, budget = stack.path(bench), stack.batch_size, _budget(bench, 6144)

    default = _h5py_rate(path, stack, size, size, cache=None)
    [(seconds, _)] = _epochs(budget, config, stack, jobs=1)
    cached = _h5py_rate(path, stack, max(size, stack.chunks[0]), size, cache=1 << 30)

    rate = stack.rows / seconds
    yield Figure("h5py, consecutive, default cache", default, "samples/s", note="one batch")
    yield Figure("h5py, consecutive, 1 GiB cache a field", cached, "samples/s", note="one block")
    yield Figure("h5feed, shuffled epoch", rate, "samples/s")
    yield ratio("h5feed over h5py's default cache", rate, default, at_least=100)
    yield ratio("h5feed over h5py's large cache", rate, cached)
    yield budget.figure()


def _write_sparse(rows: int, path: Path) -> None:
    """Every chunk is allocated and indexed, and none is written."""
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    shape = data.IMAGES.with_rows(rows).shape
    with h5py.File(path, "w") as file:
        chunks = data.IMAGES.chunks
        file.create_dataset("x", shape, "u1", chunks=chunks, dcpl=creation, fill_time="never")
        file["y"] = np.arange(rows)


@case
def inspect(bench: Bench) -> Iterator[Figure]:
    """`h5feed inspect` on 50 GB of images, a chunk each: a sparse file with its whole index"""
    rows = bench.scaled(255_000)
    path = bench.made(f"sparse-{rows}.h5", functools.partial(_write_sparse, rows))

    def run() -> float:
        return timed(lambda: subprocess.check_output([H5FEED, "inspect", path], timeout=300))

    def cold() -> float:
        pagecache.evict(path)
        return run()

    seconds = bench.race({"cold": cold, "again": run})
    yield Figure("file size", path.stat().st_size / 1e9, "GB", note=f"{rows:,} chunks")
    yield Figure("inspect, cold", seconds["cold"], "s", at_most=1.5)
    yield Figure("inspect, again", seconds["again"], "s", at_most=1.5)
