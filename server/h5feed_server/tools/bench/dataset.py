"""Races h5feed against h5py on one dataset of the user's, with as many processes on each side."""

import functools
from collections.abc import Generator

from h5feed_protocol.text import listing, printable
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.config.model import DatasetDefinition, Server
from h5feed_server.tools.bench import fed, plain
from h5feed_server.tools.bench.race import race
from h5feed_server.tools.bench.report import comparison
from h5feed_server.tools.inspection.lengths import variable_bytes
from h5feed_server.tools.opening import open_privately, sample_bytes

_LARGEST_BATCH = 256 << 20
_USUAL_BATCH = 64
_METHOD = """
h5py makes the same kind of batches in as many processes as h5feed has workers, with open
handles and 8 MiB of chunk cache an array. It runs second, so the page cache can only help it,
and it sends its batches to no trainer."""


def bench_dataset(
    dataset: DatasetDefinition, server: Server, batch_size: int | None, seconds: float
) -> Generator[str, None, None]:
    catalog = describe_dataset(dataset)
    samples = catalog.samples
    with open_privately(dataset, server) as opened:
        width = sample_bytes(opened)
        decoded = any(field.image for field in catalog.fields)
        if width and not (dataset.transform or catalog.config.prepare or decoded):
            width += round(variable_bytes(catalog))
        room = min(_LARGEST_BATCH, server.memory // 8)
        size = batch_size or min(_USUAL_BATCH, max(room // max(width, 1), 1))
        yield f"{printable(dataset.name)}: {samples:,} samples of {listing(opened.fields)}"
        yield f"Shuffled, in batches of {size}, with workers = {server.workers}.\n"
        # h5feed goes first, so that what it leaves in the page cache can only help h5py.
        ours = race([functools.partial(fed.batches, opened, size, 0)], samples, seconds)
    if reason := plain.beyond_h5py(catalog):
        yield from comparison(ours, None, samples, width)
        yield f"\nOnly h5feed is timed: the dataset uses {reason}, which a plain h5py loop lacks."
        return
    processes = min(server.workers, samples)
    share = samples // processes
    readers = [
        functools.partial(plain.batches, catalog, size, 1, number * share, (number + 1) * share)
        for number in range(processes)
    ]
    yield from comparison(ours, race(readers, share, seconds), samples, width)
    yield _METHOD
