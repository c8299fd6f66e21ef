"""The four headline shapes, warm and shuffled: h5feed beside every other loader, and the limit.

Each peer runs at the set-up that won a short trial. All are started before the race, so that only
steady reading is timed. The exception is a first epoch, for which each run gets a new daemon.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from benchmarks import data
from benchmarks.daemon import serve
from benchmarks.harness import Bench, Figure, case, ratio
from benchmarks.peers import bare, dataloader, grain, spdl
from benchmarks.peers.readers import Rows
from benchmarks.trainer import WARM_UP, SetUp, best, epoch_rate, rate, warmed_up

TRIAL = 0.25
RUN = 0.8
OF_LIMIT = 0.85


def _peers(bench: Bench, stack: data.Stack) -> dict[str, dict[str, SetUp]]:
    reader = Rows(stack.path(bench), stack.fields)
    peers = {"DataLoader": dataloader.set_ups(reader, stack.batch_size)}
    for name, peer in {"Grain": grain, "SPDL": spdl}.items():
        if importlib.util.find_spec(name.lower()):
            peers[name] = peer.set_ups(reader, stack.batch_size)
        else:
            print(f"  {name} is not installed")
    return peers


def _race(
    bench: Bench,
    stack: data.Stack,
    others: Mapping[str, Callable[[], float]],
) -> dict[str, Figure]:
    with contextlib.ExitStack() as running:
        streams, notes = {}, {}
        for name, set_ups in _peers(bench, stack).items():
            notes[name], streams[name] = running.enter_context(best(set_ups, bench.seconds(TRIAL)))
        daemon = running.enter_context(serve(stack.config(bench)))
        loader = running.enter_context(daemon.shuffled(stack.batch_size))
        streams = {"h5feed": warmed_up(loader, bench.seconds(WARM_UP))} | streams
        steady = {
            name: functools.partial(rate, stream, bench.seconds(RUN))
            for name, stream in streams.items()
        }
        rates = bench.race(steady | dict(others))
    return {
        name: Figure(name, seen, "samples/s", note=notes.get(name, ""))
        for name, seen in rates.items()
    }


def _over(
    rates: Mapping[str, Figure], name: str, base: str, at_least: float | None = None
) -> Figure:
    return ratio(f"{name} over {base}", rates[name].value, rates[base].value, at_least=at_least)


def _uncompressed(
    bench: Bench, stack: data.Stack, at_least: float, of_limit: float = OF_LIMIT
) -> Iterator[Figure]:
    stack = stack.warmed(bench)
    path = stack.path(bench)
    limit = functools.partial(bare.from_file, path, stack.batch_size, bench.seconds(RUN))
    rates = _race(bench, stack, {"bare gather": limit})
    yield from rates.values()
    yield _over(rates, "h5feed", "DataLoader", at_least)
    yield _over(rates, "h5feed", "bare gather", of_limit)


@case
def images(bench: Bench) -> Iterator[Figure]:
    """Images of 256 x 256 x 3 bytes, a chunk each, in batches of 64"""
    return _uncompressed(bench, data.IMAGES, at_least=4)


@case
def features(bench: Bench) -> Iterator[Figure]:
    """Features of 36 x 2048 floats, contiguous, in batches of 64"""
    return _uncompressed(bench, data.FEATURES, at_least=2.3)


@case
def table(bench: Bench) -> Iterator[Figure]:
    """A table of 32 floats a row, contiguous, in batches of 4,096"""
    return _uncompressed(bench, data.TABLE, at_least=40, of_limit=0.6)


@case
def gzip_rows(bench: Bench) -> Iterator[Figure]:
    """Rows of 2 x 128 x 128 floats, a gzip chunk each, in batches of 32"""
    stack = data.GZIP_ROWS.warmed(bench)
    path, batch_size, seconds = stack.path(bench), stack.batch_size, bench.seconds(RUN)
    plain = replace(data.GZIP_ROWS, name="plain-rows", chunks=None, gzip=None)
    decoded = plain.warmed(bench).path(bench)

    def first_epoch(recycled: bool = False) -> float:
        with serve(stack.config(bench)) as daemon, daemon.shuffled(batch_size) as loader:
            if recycled:  # A virtual machine's host has not yet taken back pages just freed.
                np.ones(2 * stack.rows * stack.sample_bytes, "u1")
            return epoch_rate(loader)

    first, later = "h5feed, first epoch", "h5feed"
    others = {
        first: first_epoch,
        f"{first}, recycled pages": functools.partial(first_epoch, recycled=True),
        "bare inflate": functools.partial(bare.from_file, path, batch_size, seconds),
        "bare gather": functools.partial(bare.from_file, decoded, batch_size, seconds),
    }
    rates = _race(bench, stack, others)
    yield from rates.values()
    yield _over(rates, first, "DataLoader")
    yield _over(rates, first, "bare inflate")
    yield _over(rates, later, "DataLoader", 20)
    yield _over(rates, later, "bare gather", 0.7)
