"""A slow shared file system: a FUSE mount with 2 ms a request and 250 MB/s in all.

Each contender gets a new mount, of which nothing is cached, and is timed over the first seconds of
a shuffled epoch. The files behind the mount are warm, so that the disk does not count.
"""

import functools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import data
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, Unavailable, case, ratio
from benchmarks.peers import dataloader
from benchmarks.peers.readers import Rows
from tests.storage.mounts import Mount, why_no_mount

LINK = {"latency": 0.002, "bandwidth": 250e6}
THREADS = PEER_WORKERS = 8
RUN, RAW_RUN, LONGEST_EPOCH = 4, 1.5, 15

Contender = Callable[[Path], float]


def _mounted(path: Path, contender: Contender) -> float:
    with Mount(path.parent, **LINK) as mount:
        return contender(mount.path / path.name)


def _raw(stack: data.Stack, piece: int, shuffle: bool, seconds: float, path: Path) -> float:
    """Samples a second, if threads did nothing but read the file in pieces of this size."""
    size = path.stat().st_size
    offsets = list(range(0, size, piece))
    if shuffle:
        random.shuffle(offsets)

    def read(descriptor: int, share: Sequence[int]) -> int:
        buffer, total = bytearray(piece), 0
        for offset in share:
            total += os.preadv(descriptor, [buffer], offset)
            if time.perf_counter() > began + seconds:
                break
        return total

    # An open drops the file's cached pages, so all threads share one.
    with path.open("rb") as file, ThreadPoolExecutor(THREADS) as pool:
        step = -(-len(offsets) // THREADS)
        shares = [offsets[start : start + step] for start in range(0, len(offsets), step)]
        began = time.perf_counter()
        total = sum(pool.map(functools.partial(read, file.fileno()), shares))
        return total / size * stack.rows / (time.perf_counter() - began)


def _h5feed(stack: data.Stack, keys: dict[str, Any], seconds: float, path: Path) -> float:
    with serve({"files": path, "fields": stack.fields} | keys) as daemon:
        return daemon.early_rate(stack.batch_size, seconds)


def _dataloader(stack: data.Stack, by_batch: bool, seconds: float, path: Path) -> float:
    reader = Rows(path, stack.fields)
    return dataloader.early(reader, stack.batch_size, PEER_WORKERS, by_batch, seconds)


def _race(bench: Bench, stack: data.Stack, contenders: dict[str, Contender]) -> dict[str, float]:
    path = stack.path(bench)
    return bench.race({n: functools.partial(_mounted, path, c) for n, c in contenders.items()})


def _default_settings(bench: Bench, stack: data.Stack, base: str, bound: float) -> Iterator[Figure]:
    stack, seconds = stack.warmed(bench), bench.seconds(RUN)
    peers = {
        way: functools.partial(_dataloader, stack, way == "batch", seconds)
        for way in ("sample", "batch")
    }
    way = max(peers, key=lambda way: _mounted(stack.path(bench), peers[way]))
    contenders = {
        "h5feed": functools.partial(_h5feed, stack, {}, seconds),
        "DataLoader": peers[way],
    }
    if base == "raw reads":
        raw_seconds = bench.seconds(RAW_RUN)
        contenders[base] = functools.partial(_raw, stack, stack.sample_bytes, True, raw_seconds)
    rates = _race(bench, stack, contenders)
    notes = {"DataLoader": f"{PEER_WORKERS} workers, by {way}", "raw reads": f"{THREADS} threads"}
    for name, seen in rates.items():
        yield Figure(f"{stack.name}: {name}", seen, "samples/s", note=notes.get(name, ""))
    yield ratio(f"{stack.name}: h5feed over {base}", rates["h5feed"], rates[base], at_least=bound)


def _blocks(bench: Bench) -> Iterator[Figure]:
    """A whole epoch is timed, since its first batch waits for a window."""
    stack = data.TABLE.with_rows(8_000_000).warmed(bench)
    contenders = {
        "h5feed": functools.partial(_h5feed, stack, data.by_blocks(bench), LONGEST_EPOCH),
        "sequential read": functools.partial(_raw, stack, 1 << 20, False, bench.seconds(RAW_RUN)),
    }
    rates = _race(bench, stack, contenders)
    yield from (Figure(f"blocks: {name}", seen, "samples/s") for name, seen in rates.items())
    yield ratio("blocks: h5feed over the sequential read", *rates.values(), at_least=0.6)


@case
def mount(bench: Bench) -> Iterator[Figure]:
    """Images and the table from a mount of 2 ms a request and 250 MB/s, and the table by blocks"""
    if reason := why_no_mount():
        raise Unavailable(reason)
    rows = {
        "images": lambda: _default_settings(bench, data.IMAGES, "raw reads", 0.8),
        "table": lambda: _default_settings(bench, data.TABLE, "DataLoader", 1),
        "blocks": lambda: _blocks(bench),
    }
    for name in bench.chosen(rows):
        yield from rows[name]()
