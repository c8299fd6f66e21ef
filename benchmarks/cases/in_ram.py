"""Data that fits in memory, where both sides may keep what they decode.

A first epoch begins with a warm file and nothing decoded, on a daemon that has started. Its peer
is the best of those that read as they go, and of the one that loads everything first.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import cells, data, usage
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, Unavailable, case, ratio
from benchmarks.peers import dataloader, hidefix, loaded, scdataset
from benchmarks.peers.readers import Rows
from benchmarks.photos import photos
from benchmarks.trainer import WARM_UP, SetUp, best, epoch_rate, rate, warmed_up

TRIAL, RUN = 0.4, 1.0


class _Work(NamedTuple):
    """One job, as h5feed and its peers do it."""

    count: int
    batch_size: int
    config: Mapping[str, Any]
    streaming: Mapping[str, SetUp]
    load: Callable[[], Mapping[str, SetUp]]  # Reads all of the data, and gives ways to index it.
    code: Path | None = None


def _named(peer: str, set_ups: Mapping[str, SetUp]) -> dict[str, SetUp]:
    return {f"{peer}, {name}": set_up for name, set_up in set_ups.items()}


def _dense(stack: data.Stack, bench: Bench) -> _Work:
    stack = stack.warmed(bench)
    path, size = stack.path(bench), stack.batch_size
    streaming = _named("DataLoader", dataloader.set_ups(Rows(path, stack.fields), size))
    if stack.gzip and hidefix.installed():
        streaming["hidefix"] = functools.partial(hidefix.stream, path, size)
    load = functools.partial(loaded.arrays, path, size)
    return _Work(stack.rows, size, stack.config(bench), streaming, load)


def _jpeg(bench: Bench) -> _Work:
    from benchmarks import augment
    from benchmarks.peers.jpeg import Photos

    count, size = bench.scaled(4000), 64
    path = bench.warm(photos(bench, count))
    fields = {"x": {"path": "x", "decode": "image"}, "y": "y"}
    config = {"files": path, "fields": fields, "transform": "augment:random_resized_crop"}
    reader = Photos(path, augment.random_resized_crop)
    streaming = _named("DataLoader", dataloader.set_ups(reader, size))

    def load() -> Mapping[str, SetUp]:
        return _named("DataLoader", dataloader.set_ups(reader.decoded(), size))

    return _Work(count, size, config, streaming, load, Path(augment.__file__))


def _csr(bench: Bench) -> _Work:
    count, size = bench.scaled(60_000), cells.BATCH_SIZE
    path = cells.h5ad(bench, count, gzip=True)
    return _Work(
        count,
        size,
        {"files": path, "fields": {"x": {"path": "X", "sparse": True}}},
        _named("scDataset", scdataset.set_ups(path)) if scdataset.installed() else {},
        functools.partial(loaded.csr, path, size),
    )


WORKS: dict[str, Callable[[Bench], _Work]] = {
    "images": functools.partial(_dense, data.IMAGES),
    "table": functools.partial(_dense, data.TABLE),
    "gzip-rows": functools.partial(_dense, data.GZIP_ROWS),
    "jpeg": _jpeg,
    "csr": _csr,
}


def _steady(bench: Bench, set_ups: Mapping[str, SetUp], notes: dict[str, str], row: str) -> float:
    """The rate of the best set-up. The first call finds it, and names it in `notes[row]`."""
    candidates = {notes[row]: set_ups[notes[row]]} if row in notes else set_ups
    with best(candidates, bench.seconds(TRIAL)) as (notes[row], stream):
        return rate(stream, bench.seconds(RUN))


def _round(bench: Bench, work: _Work, notes: dict[str, str]) -> dict[str, float]:
    seen = {}
    with (
        serve(work.config, code=work.code, memory="4GiB") as daemon,
        daemon.shuffled(work.batch_size) as loader,
    ):
        seen["h5feed, first epoch"] = epoch_rate(map(cells.looked_at, loader))
        stream = warmed_up(loader, bench.seconds(WARM_UP))
        seen["h5feed, later"] = rate(map(cells.looked_at, stream), bench.seconds(RUN))
        usage.await_idle(daemon.pid)
        seen["kept"] = daemon.status()["memory"]["blocks"]
    if work.streaming:
        seen["as it goes"] = _steady(bench, work.streaming, notes, "as it goes")
    start = time.perf_counter()
    in_memory = work.load()
    loading = time.perf_counter() - start
    seen["in RAM, later"] = later = _steady(bench, in_memory, notes, "in RAM, later")
    seen["in RAM, first epoch"] = work.count / (loading + work.count / later)
    return seen


@case
def in_ram(bench: Bench) -> Iterator[Figure]:
    """First and later epochs of data that fits in memory, beside the strongest peer of each"""
    if not all(map(importlib.util.find_spec, ["anndata", "cv2", "simplejpeg"])):
        raise Unavailable("pip install -e '.[benchmarks]' anndata")
    for row in bench.chosen(WORKS):
        with contextlib.ExitStack() as held:
            own, notes = dataclasses.replace(bench, held=held), dict[str, str]()
            seen = bench.medians(functools.partial(_round, bench, WORKS[row](own), notes))
        yield Figure(f"{row}: h5feed keeps", seen.pop("kept") / 2**20, "MiB")
        for name, value in seen.items():
            yield Figure(f"{row}: {name}", value, "samples/s", note=notes.get(name, ""))
        first = max(seen.get("as it goes", 0), seen["in RAM, first epoch"])
        yield ratio(f"{row}: first epoch over the best", seen["h5feed, first epoch"], first)
        later = max(seen.get("as it goes", 0), seen["in RAM, later"])
        yield ratio(f"{row}: later over the best", seen["h5feed, later"], later)
