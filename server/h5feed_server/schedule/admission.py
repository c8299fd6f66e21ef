"""Checks what a client asks for against the dataset, the limits and the budget, where it enters."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from h5feed_protocol import limits
from h5feed_protocol.errors import ConfigError, ProtocolError
from h5feed_protocol.messages import Lease, Read
from h5feed_protocol.text import size
from h5feed_server.config.sizes import setting
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.plan.tiers import ROOM_FOR_BLOCKS, SIZE_SLACK, Tier
from h5feed_server.schedule.slots import slot_size
from h5feed_server.schedule.streams import Stream

if TYPE_CHECKING:
    from h5feed_server.schedule.leases import ShuffleWindow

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


class MemoryNeeds(NamedTuple):
    """What one client's entries take of the arena, by the identities of their sources."""

    window: dict[str, int]
    """In one of its shuffle windows, or in one run that it leases where it does not shuffle."""
    total: dict[str, int]
    """In all."""
    ahead: int
    """The bytes of the shuffle windows that it leases at a time."""

    @classmethod
    def of(cls, spec: BatchSpec, windows: Mapping[int, int], record_size: int) -> "MemoryNeeds":
        """`windows` has those of its essential sources that lie in memory."""
        plan, start = spec.plan, spec.start
        in_memory = (n for n in spec.kept if n in windows or not plan.kept[n].essential)
        total = {
            kept.identity: math.ceil(kept.blocks.cost.total * SIZE_SLACK)
            for kept in map(plan.kept.__getitem__, in_memory)
            if kept.tier is Tier.MEMORY
        }
        if plan.records:
            segments = plan.records.segments
            total[segments.digests[0]] = math.ceil(record_size * SIZE_SLACK) * int(
                segments.first[-1]
            )
        window = {plan.kept[source].identity: size for source, size in windows.items()}
        single = start.shuffle and len(start.plan.sizes()) <= start.plan.window
        return cls(window, total, sum(windows.values()) * (1 if single else 2))

    @property
    def window_bytes(self) -> int:
        return sum(self.window.values())


def windows_in_memory(spec: BatchSpec) -> dict[int, int]:
    """By source, what one lease of this client takes of the arena."""
    plan, start = spec.plan, spec.start
    sizes = plan.window_bytes(start.plan, start.partitions) if start.shuffle else plan.lease_bytes
    return {n: sizes[n] for n in spec.essential if plan.kept[n].tier is Tier.MEMORY}


def beyond_memory(spec: BatchSpec, windows: Mapping[int, int], budget: Budget) -> list[int]:
    """The sources that a full shuffle must keep in temporary files, the largest first."""
    start, total = spec.start, sum(windows.values())
    if not (start.shuffle and len(start.plan.sizes()) <= start.plan.window):
        return []
    batch, sources = slot_size(spec.typical_size(start.batch_size or 1)), []
    if batch <= budget.shared < batch + total:
        for source in sorted(windows, key=windows.__getitem__, reverse=True):
            if total > min(ROOM_FOR_BLOCKS * budget.shared, budget.shared - batch):
                sources.append(source)
                total -= windows[source]
    return sources


def check_fit(spec: BatchSpec, count: int, batch: int, window: int, budget: Budget) -> None:
    """`batch` and `window` are the bytes of a batch of `count` samples and of a shuffle window."""
    batch, name, memory = slot_size(batch), spec.catalog.name, size(budget.total)
    enough, plan = setting(2 * budget.reserved + window + 4 * batch), spec.start.plan
    if batch > budget.shared:
        raise ConfigError(
            f"{name}: a batch of {count} takes {size(batch)}, and memory is {memory}; set memory "
            f"= {enough}, or lower the batch size"
        )
    if batch + window <= budget.shared:
        return
    remedies = f"set memory = {enough}, or a cache_dir with a cache_size of {setting(window)}"
    if len(plan.sizes()) > plan.window:
        raise ConfigError(
            f"{name}: a shuffle window takes {size(window)} and a batch {size(batch)}, but memory "
            f"is {memory}; {remedies}, or lower shuffle_buffer from "
            f"{size(spec.catalog.config.buffer_size)}"
        )
    raise ConfigError(
        f"{name}: a full shuffle takes {size(window)} and a batch {size(batch)}, but memory is "
        f"{memory}, and no temporary folder on a disk has the room; {remedies}, or point TMPDIR to "
        f'a larger disk, or accept a narrower shuffle with shuffle_plan = "auto" and '
        f"shuffle_buffer = {setting(budget.shared // 2)}, or rewrite the data with `h5feed pack`"
    )


def check_read(stream: Stream, read: Read) -> None:
    if read.id in stream.reads or len(stream.reads) >= limits.MAX_PREFETCH:
        raise ProtocolError(
            f"a client may have {limits.MAX_PREFETCH} requests open, each with its own id"
        )
    if stream.pending_samples + read.count > limits.MAX_PENDING_SAMPLES:
        raise ProtocolError(
            f"a client may have requests for {limits.MAX_PENDING_SAMPLES} samples open"
        )
    for values in (read.indices, read.draws, read.rows):
        if values is not None and len(values) != read.count:
            raise ProtocolError("a request's indices, draws and rows must number its count")
    if read.repeats > read.count or (read.cuts and sum(cut[2] for cut in read.cuts) != read.count):
        raise ProtocolError("a request's repeats and cuts must agree with its count")
    if read.batches > 1 and stream.spec.whole:
        raise ProtocolError("a batch_transform takes one batch at a time, and no bundle")
    if read.indices is None and read.count % read.batches:
        raise ProtocolError("the batches of a bundle without indices must be of equal size")
    if stream.guests or read.rows is not None or any(cut[0] for cut in read.cuts):
        _check_joint(stream, read)
    elif read.indices is None:
        last = read.start + read.count + (read.batches - 1) * read.gap - 1
        _check_samples(stream, read.start, last)
    else:
        _check_samples(stream, read.indices.min(), read.indices.max())


def _check_joint(stream: Stream, read: Read) -> None:
    indices, rows, stop = read.indices, read.rows, 0
    if not (
        stream.guests
        and read.cuts
        and indices is not None
        and rows is not None
        and (np.sort(rows) == np.arange(read.count)).all()
        and all(dataset <= len(stream.guests) and lease is None for dataset, lease, _ in read.cuts)
    ):
        raise ProtocolError(
            "a read of several datasets needs indices, cuts without leases, and rows"
        )
    for dataset, _, count in read.cuts:
        own = indices[stop : (stop := stop + count)]
        _check_samples(stream.source(dataset), own.min(), own.max())


def _check_samples(stream: Stream, low: int, high: int) -> None:
    samples = stream.spec.catalog.samples
    if low < 0 or high >= samples:
        raise IndexError(f"sample {low if low < 0 else high} is outside the dataset's {samples}")


def check_lease(stream: Stream, announced: Mapping[int, "ShuffleWindow"], lease: Lease) -> None:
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
