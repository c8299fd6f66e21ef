"""Checks what a client asks for against the dataset, the limits and the budget, where it enters."""

from collections.abc import Mapping
from typing import NamedTuple

from h5feed_protocol import limits
from h5feed_protocol.errors import ConfigError, ProtocolError
from h5feed_protocol.messages import Lease, Read
from h5feed_protocol.text import size
from h5feed_server.config.sizes import setting
from h5feed_server.plan.shuffle import shuffle_plan_of
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.schedule.leases import ShuffleWindow
from h5feed_server.schedule.slots import slot_size
from h5feed_server.schedule.streams import Stream

_HDF5_FRACTION, _HDF5_PER_WORKER = 1 / 32, 64 << 20


class Budget(NamedTuple):
    """How the `memory` setting is divided."""

    shared: int
    """For blocks and slots."""
    reserved: int
    """For HDF5's own caches."""

    @classmethod
    def of(cls, memory: int, workers: int) -> "Budget":
        reserved = min(int(memory * _HDF5_FRACTION), _HDF5_PER_WORKER * workers)
        return cls(memory - reserved, reserved)

    @property
    def total(self) -> int:
        return self.shared + self.reserved


def check_fit(spec: BatchSpec, count: int, batch: int, window: int, budget: Budget) -> None:
    """`batch` and `window` are the bytes of a batch of `count` samples and of a shuffle window."""
    batch, name, memory = slot_size(batch), spec.catalog.name, size(budget.total)
    enough = setting(2 * budget.reserved + window + 4 * batch)
    if batch > budget.shared:
        raise ConfigError(
            f"{name}: a batch of {count} takes {size(batch)}, and memory is {memory}; set memory "
            f"= {enough}, or lower the batch size"
        )
    if batch + window > budget.shared:
        full = shuffle_plan_of(spec.catalog) == "full"
        other = f"lower shuffle_buffer from {size(spec.catalog.config.shuffle_buffer)}"
        raise ConfigError(
            f"{name}: {'a full shuffle' if full else 'a shuffle window'} takes {size(window)} and "
            f"a batch {size(batch)}, but memory is {memory}; set memory = {enough}, or a cache_dir "
            f"with a cache_size of {setting(window)}, or {'remove shuffle_plan' if full else other}"
        )


def check_read(stream: Stream, read: Read) -> None:
    samples = stream.spec.catalog.samples
    if read.id in stream.reads or len(stream.reads) >= limits.MAX_PREFETCH:
        raise ProtocolError(
            f"a client may have {limits.MAX_PREFETCH} requests open, each with its own id"
        )
    if stream.pending_samples + read.count > limits.MAX_PENDING_SAMPLES:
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


def check_lease(stream: Stream, announced: Mapping[int, ShuffleWindow], lease: Lease) -> None:
    starts, stops = lease.starts, lease.stops
    ranges = len(starts) + sum(len(window.starts) for window in announced.values())
    if len(announced) >= limits.MAX_LEASES or ranges > limits.MAX_PENDING_SAMPLES:
        raise ProtocolError(f"a client may announce {limits.MAX_LEASES} windows ahead")
    if not (
        lease.number not in announced
        and len(starts) == len(stops) > 0
        and starts[0] >= 0
        and stops[-1] <= stream.spec.catalog.samples
        and (starts < stops).all()
        and (stops[:-1] <= starts[1:]).all()
    ):
        raise ProtocolError("a lease must have a new number, and ascending ranges of samples")
