"""The scheduler's records of one client's reads.

Only `Scheduler` changes a stream and its reads. `SlotPool`, `Leases` and `Production` each keep
their own account of a stream, and only look at these.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from h5feed_protocol.messages import Read
from h5feed_server.blocks.record_table import RecordClaim, RecordSet
from h5feed_server.blocks.table import BlockSet
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.read.dataset import WHOLE, Portion
from h5feed_server.schedule.fair_queue import ClientQueue
from h5feed_server.schedule.prefetch import Prefetch

if TYPE_CHECKING:
    from h5feed_server.schedule.part_blocks import PartBlocks
    from h5feed_server.schedule.slots import Slot


@dataclass(eq=False, slots=True)
class PendingRead:
    """One request for a batch or a bundle, from its arrival to its answer."""

    read: Read
    size: int = 0
    """The bytes that its slot must have."""
    slot: Slot | None = None
    unfinished_parts: int = 0
    result: Any = None
    """The batch's layout and size, once a worker has made it."""
    error: Exception | None = None
    cancelled: bool = False
    outgrew_slot: bool = False
    _samples: Samples | None = None

    def samples(self, spec: BatchSpec) -> Samples:
        """The dispatcher works them out only for the few reads whose samples it needs."""
        if self._samples is None:
            self._samples = spec.samples(self.read)
        return self._samples


@dataclass(eq=False, slots=True)
class BatchPart:
    """What one task does of a read: some of its samples, or one portion of each of those."""

    stream: Stream
    pending: PendingRead
    start: int
    stop: int
    lease: int | None
    """The number of the shuffle window that its samples are from."""
    portion: Portion = WHOLE
    blocks: PartBlocks | None = None
    records: RecordClaim | None = None
    deaths: int = 0
    """The workers that have died of it."""
    losses: int = 0
    """How often it has found that blocks which it was promised were not there."""

    @property
    def samples(self) -> Samples:
        return self.pending.samples(self.stream.spec).cut(self.start, self.stop)


@dataclass(eq=False, slots=True)
class Stream:
    """One client that has started to read."""

    number: int
    dataset: int
    spec: BatchSpec
    blocks: dict[int, BlockSet]
    """By source, for those of its sources that are kept."""
    maps_slots: bool
    prefetch: Prefetch
    window_bytes: int
    """The memory that one of its shuffle windows takes."""
    sample_weight: int
    sample_bytes: float
    """What a sample takes in a slot. Where that is not known ahead, it grows with experience."""
    records: RecordSet | None = None
    sample_seconds: float = 0.001
    queue: ClientQueue[Any] = field(default_factory=ClientQueue)
    reads: dict[int, PendingRead] = field(default_factory=dict)
    """All that are unanswered, by their ids."""
    pending_samples: int = 0
    without_slot: deque[PendingRead] = field(default_factory=deque)
    without_blocks: deque[BatchPart] = field(default_factory=deque)
    under_way: int = 0
    """The parts that have their blocks, and have not ended."""
    last_with_slot: int = 0
    """The id of the latest read to be given a slot."""
    active_at: float = 0.0
    closed: bool = False

    @property
    def batch_bytes(self) -> int:
        return max(round(self.sample_bytes * (self.spec.start.batch_size or 1)), 1)
