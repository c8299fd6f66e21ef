"""Times h5feed beside h5py on one dataset of the user's, with as many processes on each side."""

import functools
from collections.abc import Generator, Iterator

from h5feed_protocol.text import listing, printable, size
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.config.model import DatasetDefinition, Server
from h5feed_server.tools.bench import plain
from h5feed_server.tools.bench.timing import EpochRates, Rate, loader_batches, time_readers
from h5feed_server.tools.inspection.figures import variable_bytes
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
        if width and not (dataset.transform or catalog.config.has_records):
            width += round(variable_bytes(catalog))
        room = min(_LARGEST_BATCH, server.memory // 8)
        size = batch_size or min(_USUAL_BATCH, max(room // max(width, 1), 1))
        yield f"{printable(dataset.name)}: {samples:,} samples of {listing(opened.fields)}"
        yield f"Shuffled, in batches of {size}, with workers = {server.workers}.\n"
        # h5feed goes first, so that what it leaves in the page cache can only help h5py.
        ours = time_readers([functools.partial(loader_batches, opened, size, 0)], samples, seconds)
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
    yield from comparison(ours, time_readers(readers, share, seconds), samples, width)
    yield _METHOD


def comparison(
    fed: EpochRates, plain: EpochRates | None, epoch: int, sample_bytes: float
) -> Iterator[str]:
    """`epoch` is the samples that all of a side's processes read in one. `plain` may be missing."""

    def cell(rate: Rate | None) -> str:
        if rate is None:
            return "not reached"
        if not rate.samples:
            return "nothing in time"
        text = f"{_figure(rate.per_second)} samples/s"
        return f"{text}, {size(rate.per_second * sample_bytes)}/s" if sample_bytes else text

    def ratio(ours: Rate | None, theirs: Rate | None) -> str:
        if not (ours and theirs and ours.samples and theirs.samples):
            return "-"
        return f"{_figure(ours.per_second / theirs.per_second)}x"

    sides = {"h5feed": fed} | ({"h5py": plain} if plain else {})
    rows = [("", "first epoch", "later epochs")]
    rows += [(name, cell(side.first), cell(side.later)) for name, side in sides.items()]
    if plain:
        rows.append(("ratio", ratio(fed.first, plain.first), ratio(fed.later, plain.later)))
    width = max(len(first) for _, first, _ in rows)
    yield from (f"  {name:<8}{first:<{width}}   {later}" for name, first, later in rows)
    for name, result in sides.items():
        if result.later is None:
            done = f"{result.first.samples:,} of the first epoch's {epoch:,} samples"
            yield f"  {name} read {done} in the time allowed; --seconds gives it more."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
