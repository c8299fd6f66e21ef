"""What many items cost: their first scan, a restart, and the dispatcher's work for each batch."""

import itertools
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import layouts, storages, usage
from benchmarks.daemon import serve
from benchmarks.data import values
from benchmarks.harness import Bench, Figure, case, ratio

ITEMS_A_FILE = 10_000
BATCH_SIZE = 32


def _start_cpu(config: dict[str, Any], cache: Path) -> tuple[np.ndarray, float]:
    """The CPU seconds up to a first batch, and the seconds of start-up.

    The first entry is the dispatcher's, the second that of processes that have ended, and the rest
    are the workers'.
    """
    server = {"cache_dir": cache}
    with serve(config, **server) as daemon, daemon.connect() as dataset:
        if dataset[[len(dataset) - 1]]["label"][0] != len(dataset) - 1:
            raise AssertionError("the last item has the wrong label")
        usage.await_idle(daemon.pid)
        dispatcher, *workers = map(usage.cpu_seconds, usage.family(daemon.pid))
        ended = usage.ended_children_seconds(daemon.pid)
        return np.array([dispatcher, ended, *workers]), daemon.start_seconds


def _h5py_cpu(path: Path, most: int = 10_000) -> float:
    """The CPU seconds that plain h5py takes to find an item's shape, type, place and label."""
    with h5py.File(path) as file:
        group, before = file[layouts.GROUP], time.process_time()
        arrays = (group[str(number)] for number in range(min(len(group), most)))
        found = [(a.shape, a.dtype, a.id.get_offset(), a.attrs["label"]) for a in arrays]
        return (time.process_time() - before) / len(found)


@case
def restart(bench: Bench) -> Iterator[Figure]:
    """A first scan of one file of 50,000 items with an attribute each, and a restart, one run"""
    few, many = (replace(storages.LABELLED, samples=count) for count in (1, 50_000))
    count = bench.scaled(many.samples, storages.BATCH_SIZE)
    plain = _h5py_cpu(bench.warm(many.folder(bench)) / storages.MAIN)
    with tempfile.TemporaryDirectory(dir=bench.data) as folder:
        base, _ = _start_cpu(few.config(bench), Path(folder, "few"))
        first, first_seconds = _start_cpu(many.config(bench), Path(folder, "many"))
        again, seconds = _start_cpu(many.config(bench), Path(folder, "many"))
    scan, reload = first.sum() - base.sum(), again.sum() - base.sum()
    yield Figure("CPU of a start on 64 items", base.sum(), "s", note="left out of the CPU below")
    yield Figure("first scan: CPU", scan, "s", note=f"ready after {first_seconds:.1f} s")
    yield Figure("first scan: CPU an item", scan / count * 1e3, "ms", at_most=0.275)
    note = f"h5py takes {plain * 1e3:.3f} ms"
    yield ratio("first scan: that over a plain h5py walk's", scan / count, plain, note=note)
    busiest = max(first[0] - base[0], first[2:].max() - base[2:].mean())
    yield ratio("first scan: the busiest process's share", busiest, scan, at_most=0.65)
    yield Figure("restart: CPU", reload, "s", note=f"ready after {seconds:.1f} s")
    yield ratio("restart over the first scan", reload, scan, at_most=0.15)


def _varied_items(bench: Bench, files: int) -> Path:
    """Copies of one file of gzip items, whose shapes differ and whose labels are text."""
    count = bench.scaled(ITEMS_A_FILE)

    def write(path: Path) -> None:
        with h5py.File(path, "w", libver="latest") as file:
            for number in range(count):
                rows = values(number, (16 + number * 7 % 48, 8), "f4")
                name = f"{layouts.GROUP}/{number}"
                array = file.create_dataset(name, data=rows, chunks=rows.shape, compression=1)
                array.attrs["label"] = f"class {number % 1000}"

    def copy(folder: Path) -> None:
        original = bench.made(f"varied-{count}.h5", write)
        folder.mkdir()
        for number in range(files):
            shutil.copyfile(original, folder / f"{number}.h5")

    return bench.made(f"varied-{files}x{count}", copy)


@case
def many_items(bench: Bench) -> Iterator[Figure]:
    """The dispatcher's CPU on 20,000 and 200,000 gzip items of varying shape, one run"""
    # Both sizes give the same number of batches, all from a first epoch.
    tenth = max(1, 2 * bench.scaled(ITEMS_A_FILE) // BATCH_SIZE // 10)
    costs = []
    for files in (2, 20):
        config = layouts.item_config(bench.warm(_varied_items(bench, files)))
        config["fields"] = {"x": ".", "label": {"attr": "label"}}
        # The scan is not measured here, so its indexes are kept for the next run.
        with (
            serve(config, user_cache=bench.data / "indexes") as daemon,
            # A deep prefetch would reach the smaller dataset's second epoch, which decodes nothing.
            daemon.shuffled(BATCH_SIZE, prefetch=8) as loader,
        ):
            batches, marks = iter(loader), []
            for count in (tenth, 6 * tenth):
                for _ in itertools.islice(batches, count):
                    pass
                usage.await_idle(daemon.pid)
                marks.append(usage.cpu_seconds(daemon.pid))
        costs.append((marks[1] - marks[0]) / (6 * tenth))
        items = files * bench.scaled(ITEMS_A_FILE)
        yield Figure(f"{items:,} items: CPU a batch of {BATCH_SIZE}", costs[-1] * 1e6, "µs")
    yield ratio("the larger over the smaller", costs[1], costs[0], at_most=1.25)
