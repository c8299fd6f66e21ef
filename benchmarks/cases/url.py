"""Files behind an HTTP server on loopback, with 20 ms a request and 250 MB/s in all.

The server has a process of its own, and its count of the bytes that it sent is what was fetched.
An epoch is timed from the making of its loader, and must give every sample once.
"""

import contextlib
import functools
import http.client
import importlib.util
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import data, usage
from benchmarks.daemon import WORKERS, Daemon, serve
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.peers import dataloader, litdata
from benchmarks.peers.fsspec import RemoteRows, download_seconds
from benchmarks.peers.readers import Rows
from benchmarks.trainer import epoch_labels
from tests.storage.servers import HttpServer

LINK = {"latency": 0.02, "bandwidth": 250e6}
STACKS = {stack.name: stack for stack in (data.IMAGES, data.TABLE, data.GZIP_ROWS)}
THREADS, RANGE = 8, 8 << 20
PEER_RUN, LONGEST_EPOCH = 4, 15
PROBES = 0.001
"""The share of a file that may be fetched to learn its version. That is not counted as data."""


def _served(bench: Bench) -> Iterator[tuple[data.Stack, HttpServer, dict[str, Any]]]:
    """Each chosen file, its server, and the dataset that names its URL."""
    for name in bench.chosen(STACKS):
        stack = STACKS[name].warmed(bench)
        with HttpServer(bench.data, process=True, **LINK) as server:
            yield stack, server, stack.config(bench) | {"files": server.url(stack.path(bench).name)}


def _link_rate(server: HttpServer, path: Path) -> float:
    """Bytes a second, for threads that fetch large ranges and drop them."""
    size = path.stat().st_size

    def fetch(thread: int) -> int:
        buffer, total = bytearray(RANGE), 0
        host = server.address.removeprefix("http://")
        with contextlib.closing(http.client.HTTPConnection(host)) as connection:
            for turn in range(4):
                start = (turn * THREADS + thread) % max(size // RANGE, 1) * RANGE
                headers = {"Range": f"bytes={start}-{start + RANGE - 1}"}
                connection.request("GET", f"/{path.name}", headers=headers)
                total += connection.getresponse().readinto(buffer)
        return total

    with ThreadPoolExecutor(THREADS) as pool:
        began = time.perf_counter()
        return sum(pool.map(fetch, range(THREADS))) / (time.perf_counter() - began)


def _epoch_rate(daemon: Daemon, stack: data.Stack, seed: int = 0) -> float:
    began = time.perf_counter()
    with daemon.shuffled(stack.batch_size, seed=seed) as loader:
        # The check of the labels comes after the last batch, and is left out of the time.
        ended = []

        def batches() -> Iterator[Any]:
            yield from loader
            ended.append(time.perf_counter())

        epoch_labels(batches(), stack.rows)
    return stack.rows / (ended[0] - began)


def _first_epoch(
    bench: Bench, stack: data.Stack, server: HttpServer, config: dict[str, Any]
) -> dict[str, float]:
    path = stack.path(bench)
    seen = {"link": _link_rate(server, path) / path.stat().st_size * stack.rows}
    with serve(stack.config(bench)) as daemon:
        seen["local"] = _epoch_rate(daemon, stack)
    server.reset()
    with serve(config) as daemon:
        seen |= {"start": daemon.start_seconds, "scan": server.counts().requests}
        return seen | {"h5feed": _epoch_rate(daemon, stack)} | server.counts()._asdict()


@case
def url(bench: Bench) -> Iterator[Figure]:
    """A first epoch from a URL, over a link of 20 ms a request and 250 MB/s"""
    for stack, server, config in _served(bench):
        seen = bench.medians(functools.partial(_first_epoch, bench, stack, server, config))
        name, size = stack.name, stack.path(bench).stat().st_size
        yield Figure(f"{name}: the link", seen["link"], "samples/s", note=f"{THREADS} threads")
        yield Figure(f"{name}: h5feed, local first epoch", seen["local"], "samples/s")
        yield Figure(f"{name}: start-up", seen["start"], "s", note=f"{seen['scan']:,.0f} requests")
        note = f"{seen['requests']:,.0f} requests, up to {seen['most_in_flight']:.0f} at once"
        yield Figure(f"{name}: h5feed", seen["h5feed"], "samples/s", note=note)
        limit = min(seen["link"], seen["local"])
        yield ratio(f"{name}: h5feed over the slower limit", seen["h5feed"], limit, at_least=0.8)
        yield ratio(f"{name}: fetched over the file's size", seen["bytes"], size, at_most=1.15)


@case
def url_cached(bench: Bench) -> Iterator[Figure]:
    """Epochs from that URL with a `cache_dir`, in less `memory` than the data, one run"""
    for stack, server, config in _served(bench):
        size, decoded = stack.path(bench).stat().st_size, stack.rows * stack.sample_bytes
        # Memory must not hold the data, or the next epoch would not need the folder.
        memory = max(decoded // 2, 8 * stack.batch_size * stack.sample_bytes)
        windows = {"shuffle_buffer": memory // 4}
        with tempfile.TemporaryDirectory(dir=bench.data) as cache:
            for epochs in (["first epoch", "next epoch"], ["after a restart"]):
                with serve(config | windows, memory=memory, cache_dir=cache) as daemon:
                    for epoch in epochs:
                        rate = _epoch_rate(daemon, stack, seed=len(epoch))
                        usage.await_idle(daemon.pid)
                        requests, fetched, _ = server.counts()
                        server.reset()
                        name = f"{stack.name}, {epoch}"
                        yield Figure(name, rate, "samples/s")
                        bound = 1.15 if epoch == "first epoch" else PROBES
                        note = f"{fetched:,} bytes in {requests:,} requests"
                        yield ratio(f"{name}: fetched", fetched, size, at_most=bound, note=note)


def _dataloaders(bench: Bench, stack: data.Stack, address: str) -> Iterator[Figure]:
    if not all(map(importlib.util.find_spec, ["fsspec", "aiohttp"])):
        print("  fsspec and aiohttp are not installed")
        return
    # A worker fetches a batch's rows one after another, so only a small batch comes in time.
    seconds = bench.seconds(PEER_RUN)
    rate = dataloader.early(RemoteRows(address, stack.rows), 8, 16, False, seconds, steady=True)
    note = "16 workers, batches of 8"
    yield Figure(f"{stack.name}: DataLoader, exact ranges", rate, "samples/s", note=note)

    with tempfile.TemporaryDirectory(dir=bench.data) as folder:
        copy = Path(folder, "copy.h5")
        download, reader = download_seconds(address, copy), Rows(copy, stack.fields)
        local = max(
            dataloader.early(reader, stack.batch_size, workers, True, seconds / 2, steady=True)
            for workers in (0, WORKERS)
        )
    rate = stack.rows / (download + stack.rows / local)
    note = f"{download:.1f} s, and then an epoch at {local:,.0f} a second"
    yield Figure(f"{stack.name}: DataLoader, after a download", rate, "samples/s", note=note)


def _litdata(bench: Bench, stack: data.Stack) -> Iterator[Figure]:
    if reason := litdata.why_not():
        print(f"  {reason}")
        return
    folder, seconds = litdata.converted(bench, stack.path(bench), stack.gzip is not None)
    bench.warm(folder)
    note = "from a local file, when the copy was made"
    yield Figure(f"{stack.name}: LitData's conversion", seconds, "s", note=note)
    rates = {
        workers: litdata.rate(
            bench, folder, LINK, stack.batch_size, workers, bench.seconds(LONGEST_EPOCH)
        )
        for workers in (WORKERS, 2 * WORKERS)
    }
    workers = max(rates, key=rates.__getitem__)
    yield Figure(f"{stack.name}: LitData", rates[workers], "samples/s", note=f"{workers} workers")


@case
def url_peers(bench: Bench) -> Iterator[Figure]:
    """That first epoch beside the DataLoader over fsspec and LitData's converted copy, one run"""
    for stack, _, config in _served(bench):
        peers = [*_dataloaders(bench, stack, config["files"]), *_litdata(bench, stack)]
        yield from peers
        with serve(config) as daemon:
            rate = stack.rows / (daemon.start_seconds + stack.rows / _epoch_rate(daemon, stack))
        yield Figure(f"{stack.name}: h5feed", rate, "samples/s", note="start-up included")
        for peer in ("DataLoader", "LitData"):
            if rates := [one.value for one in peers if peer in one.name and one.unit != "s"]:
                yield ratio(f"{stack.name}: h5feed over the best {peer}", rate, max(rates))
