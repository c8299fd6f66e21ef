"""Several nodes on one machine: each is a daemon of its own, with its own cache and trainer."""

import contextlib
import functools
import logging
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import h5feed
from benchmarks import data, preprocess, usage
from benchmarks.cases.url import LINK, PROBES
from benchmarks.daemon import NAME, Daemon, free_port, serve
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.processes import Start, together
from benchmarks.trainer import endless, rate
from tests.storage.servers import HttpServer

NODES = 4
MIB = 1 << 20
SLEEP = 0.002
BILLION, WORLD, HOSTS = 10**9, 4096, 512


def _labels(daemon: Daemon, rank: int, epoch: int, parts: int | None, start: Start) -> np.ndarray:
    options = {"rank": rank, "world_size": NODES, "partitions": parts, "fixed_epoch": epoch}
    warnings.simplefilter("ignore")  # The windows are narrow, so that four nodes fit this machine.
    logging.disable()
    with daemon.shuffled(data.HOSTILE.batch_size, meta=True, **options) as loader:
        start()
        return np.concatenate([batch["y"][batch["_valid"]] for batch in loader])


def _epoch(daemons: list[Daemon], rows: int, epoch: int, parts: int | None) -> np.ndarray:
    """The most bytes that a node fetches in one epoch, and the most that one decodes."""

    def counts() -> np.ndarray:
        reports = [daemon.status()["storage"] for daemon in daemons]
        return np.array([(one["fetched_bytes"], one["decoded_bytes"]) for one in reports])

    before = counts()
    jobs = [functools.partial(_labels, one, rank, epoch, parts) for rank, one in enumerate(daemons)]
    if not np.array_equal(np.sort(np.concatenate(together(jobs))), np.arange(rows)):
        raise AssertionError("the nodes together did not get every sample exactly once")
    for daemon in daemons:
        usage.await_idle(daemon.pid)
    return (counts() - before).max(axis=0)


@case
def partitions(bench: Bench) -> Iterator[Figure]:
    """Four nodes on hostile chunks from a URL, each with a cache of a third of the data, one run"""
    stack = data.HOSTILE.warmed(bench)
    path, decoded = stack.path(bench), stack.rows * stack.sample_bytes
    quarters = np.array([path.stat().st_size, decoded]) / NODES
    # Memory holds less than a node's part, so the second epoch needs the cache folder.
    server = {"workers": 1, "memory": decoded // 5, "cache_size": decoded // 3}
    arms = {"partitions": NODES, "without": None}
    for name in bench.chosen(arms):
        with contextlib.ExitStack() as running:
            http = running.enter_context(HttpServer(bench.data, process=True, **LINK))
            config = {"files": http.url(path.name), "fields": stack.fields}
            config["shuffle_buffer"] = decoded // 10
            daemons = []
            for _ in range(NODES):
                cache = running.enter_context(tempfile.TemporaryDirectory(dir=bench.data))
                daemons.append(running.enter_context(serve(config, cache_dir=cache, **server)))
            for epoch, bound in enumerate([1.25, PROBES]):
                shares = _epoch(daemons, stack.rows, epoch, arms[name]) / quarters
                for what, share in zip(("fetched", "decoded"), shares.tolist(), strict=True):
                    label = f"{name}, epoch {epoch + 1}: {what}, over a quarter"
                    yield Figure(label, share, "x", at_most=bound if arms[name] else None)


@case
def spread(bench: Bench) -> Iterator[Figure]:
    """Four one-worker daemons over TCP and a transform that sleeps 2 ms, beside one"""
    stack = data.Stack("signals", (2048, 4096), "f4", 16).warmed(bench)
    with contextlib.ExitStack() as running:
        config = stack.config(bench) | {"transform": "preprocess:sleeping"}
        config["transform_args"] = {"seconds": SLEEP}
        addresses = []
        for _ in range(NODES):
            addresses.append(f"tcp://127.0.0.1:{free_port()}")
            code = Path(preprocess.__file__)
            running.enter_context(
                serve(config, tcp=addresses[-1], code=code, workers=1, insecure=True)
            )

        def run(count: int) -> float:
            # A loader that stayed open would keep the workers busy with its prefetch.
            with h5feed.connect(NAME, addresses[:count], spread=True) as dataset:
                loader = h5feed.Loader(dataset, stack.batch_size, shuffle=True)
                return rate(endless(loader), bench.seconds(3))

        rates = bench.race({"one": lambda: run(1), "four": lambda: run(NODES)})
    yield Figure("one daemon", rates["one"], "samples/s")
    yield Figure("four daemons", rates["four"], "samples/s")
    yield ratio("four over one", rates["four"], rates["one"], at_least=3.4)


def _write_unwritten(rows: int, chunks: tuple[int, ...] | None, path: Path) -> None:
    """Zeros, which take almost no disk: a sparse file, or small gzip chunks."""
    with h5py.File(path, "w") as file:
        if chunks:
            array = file.create_dataset("x", (rows, 4), "u1", chunks=chunks, compression=1)
            data.fill_deflated(array, blank=True)
        else:
            file.create_dataset("x", (rows, 4), "u1", fill_time="never")[-1] = 0


def _start_epoch(daemon: Daemon, parts: int | None, _: Start) -> dict[str, float]:
    options = {"rank": 0, "world_size": WORLD, "partitions": parts}
    began = time.perf_counter()
    with daemon.shuffled(256, **options) as loader:
        next(iter(loader))
        seconds = time.perf_counter() - began
    tracemalloc.start()
    with daemon.shuffled(256, seed=1, **options) as loader:
        next(iter(loader))
    return {"seconds": seconds, "peak": tracemalloc.get_traced_memory()[1] / MIB}


@case
def epoch_start(bench: Bench) -> Iterator[Figure]:
    """From `connect` to a first batch as rank 0 of 4,096, on a billion samples"""
    rows = bench.scaled(BILLION)
    for layout, chunks in {"contiguous": None, "gzip": (4096, 4)}.items():
        write = functools.partial(_write_unwritten, rows, chunks)
        path = bench.made(f"zeros-{layout}-{rows}.h5", write)
        with serve({"files": path, "shuffle_buffer": "16MiB"}) as daemon:
            for parts in (None, HOSTS):
                job = functools.partial(_start_epoch, daemon, parts)
                seen = bench.medians(lambda job=job: together([job])[0])
                name = f"{layout}, {parts or 'no'} partitions"
                yield Figure(f"{name}: time", seen["seconds"], "s", at_most=1)
                yield Figure(f"{name}: the trainer's peak", seen["peak"], "MiB", at_most=200)
            yield Figure(f"{layout}: the daemon's memory", daemon.memory_bytes() / MIB, "MiB")
