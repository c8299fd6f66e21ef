"""Races h5feed against h5py on one dataset of the user's, with as many processes on each side."""

import contextlib
import functools
import math
import sys
from collections.abc import Generator

import msgspec
import numpy as np

import h5feed
from h5feed_protocol.text import listing, printable
from h5feed_server.bench import fed, plain
from h5feed_server.bench.race import race
from h5feed_server.bench.report import comparison
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.model import Dataset, Server

_LARGEST_BATCH = 256 << 20
_USUAL_BATCH = 64


def bench_dataset(
    dataset: Dataset, server: Server, batch_size: int | None, seconds: float
) -> Generator[str, None, None]:
    catalog = build_catalog(dataset, index_chunks=False)
    samples = catalog.samples
    with open_privately(dataset, server) as opened:
        width = sample_bytes(opened)
        room = min(_LARGEST_BATCH, server.memory // 8)
        size = batch_size or min(_USUAL_BATCH, max(room // max(width, 1), 1))
        yield f"{printable(dataset.name)}: {samples:,} samples of {listing(opened.fields)}"
        yield f"Shuffled, in batches of {size}, with workers = {server.workers}.\n"
        # h5feed goes first, so that what it leaves in the page cache can only help h5py.
        ours = race([functools.partial(fed.batches, opened, size, 0)], samples, seconds)
    processes = min(server.workers, samples)
    share = samples // processes
    readers = [
        functools.partial(plain.batches, catalog, size, 1, number * share, (number + 1) * share)
        for number in range(processes)
    ]
    yield from comparison(ours, race(readers, share, seconds), samples, width)


def open_privately(dataset: Dataset, server: Server) -> h5feed.Dataset:
    """As a script in the config's folder would, so that paths and the transform are found."""
    sys.path.insert(0, str(dataset.folder))
    try:
        with contextlib.chdir(dataset.folder):
            keys = msgspec.to_builtins(dataset.config)
            return h5feed.open(**keys, workers=server.workers, memory=server.memory)
    finally:
        sys.path.remove(str(dataset.folder))


def sample_bytes(dataset: h5feed.Dataset) -> int:
    """Or 0, where samples differ in size."""
    total = 0
    for field in dataset.fields.values():
        extents = [extent for extent in field.shape if extent is not None]
        if len(extents) < len(field.shape):
            return 0
        total += math.prod(extents) * np.dtype(field.dtype).itemsize
    return total
