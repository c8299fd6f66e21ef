"""Checks what a client asks for against the dataset, the limits and the budget, where it enters."""

import math

from h5feed_protocol import dtypes, limits
from h5feed_protocol.errors import ConfigError, ProtocolError
from h5feed_protocol.messages import Lease, Read
from h5feed_protocol.text import size
from h5feed_server.config.sizes import setting
from h5feed_server.plan.recipe import Recipe
from h5feed_server.schedule.slots import slot_size
from h5feed_server.schedule.streams import Stream


def sample_bytes(recipe: Recipe) -> float:
    """What a sample takes in a slot: at most, under a transform that keeps to one shape."""
    if not recipe.catalog.transform:
        return recipe.typical_size(1024) / 1024
    sizes = (
        math.prod(extent or 1 for extent in info.shape)
        * dtypes.rebuild(info.dtype or "|S16").itemsize
        for info in recipe.infos
    )
    return sum(sizes) + 8 * (len(recipe.meta) + len(recipe.catalog.crop_extents))


def check_fit(
    recipe: Recipe, count: int, batch: int, window: int, budget: int, reserved: int
) -> None:
    """`reserved` is what HDF5's own caches take of `memory` beside the budget."""
    batch, name, memory = slot_size(batch), recipe.catalog.name, size(budget + reserved)
    if batch > budget:
        raise ConfigError(
            f"{name}: a batch of {count} takes {size(batch)}, and memory is {memory}; set memory "
            f"= {setting(2 * reserved + 4 * batch)}, or lower the batch size"
        )
    if batch + window > budget:
        raise ConfigError(
            f"{name}: a shuffle window takes {size(window)} and a batch {size(batch)}, but memory "
            f"is {memory}; set memory = {setting(2 * reserved + window + 4 * batch)}, or lower "
            f"shuffle_buffer from {size(recipe.catalog.config.shuffle_buffer)}"
        )


def check_read(stream: Stream, read: Read) -> None:
    samples = stream.recipe.catalog.samples
    if read.id in stream.jobs or len(stream.jobs) >= limits.MAX_PREFETCH:
        raise ProtocolError(
            f"a client may have {limits.MAX_PREFETCH} requests open, each with its own id"
        )
    if stream.pending + read.count > limits.MAX_PENDING_SAMPLES:
        raise ProtocolError(
            f"a client may have requests for {limits.MAX_PENDING_SAMPLES} samples open"
        )
    for values in (read.indices, read.draws):
        if values is not None and len(values) != read.count:
            raise ProtocolError("a request's indices and draws must number its count")
    if read.repeats > read.count or (read.leases and sum(n for _, n in read.leases) != read.count):
        raise ProtocolError("a request's repeats and leases must agree with its count")
    if read.count % read.batches:
        raise ProtocolError("the batches of a bundle must be of equal size")
    low, high = read.start, read.start + read.count + (read.batches - 1) * read.gap - 1
    if read.indices is not None:
        low, high = read.indices.min(), read.indices.max()
    if low < 0 or high >= samples:
        raise IndexError(f"sample {low if low < 0 else high} is outside the dataset's {samples}")


def check_lease(stream: Stream, lease: Lease) -> None:
    starts, stops = lease.starts, lease.stops
    ranges = len(starts) + sum(len(window.starts) for window in stream.windows.values())
    if len(stream.windows) >= limits.MAX_LEASES or ranges > limits.MAX_PENDING_SAMPLES:
        raise ProtocolError(f"a client may announce {limits.MAX_LEASES} windows ahead")
    if not (
        lease.number not in stream.windows
        and len(starts) == len(stops) > 0
        and starts[0] >= 0
        and stops[-1] <= stream.recipe.catalog.samples
        and (starts < stops).all()
        and (stops[:-1] <= starts[1:]).all()
    ):
        raise ProtocolError("a lease must have a new number, and ascending ranges of samples")
