"""The scheduler's state for one client's reads, and the work that a worker can be given.

Only `Scheduler` changes these. `SlotPool` and `Leases` each keep their own account of a stream.
"""

from __future__ import annotations

import enum
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from h5feed_protocol.messages import Read
from h5feed_server.plan.samples import Samples
from h5feed_server.plan.spec import BatchSpec
from h5feed_server.schedule.fair_queue import ClientQueue
from h5feed_server.schedule.prefetch import Prefetch
from h5feed_server.workers import tasks

if TYPE_CHECKING:
    from h5feed_server.schedule.admission import MemoryNeeds
    from h5feed_server.schedule.slots import Slot


class ReadState(enum.Enum):
    """Where a read is on its way. An answered read has no state, since nothing refers to it.

    NEW, OUTGROWN -> RUNNING      It gets a slot, and is cut into parts.
    PUT_OFF -> RUNNING            The same, for one that replaces a read of a silent server.
    RUNNING -> OUTGROWN           Its parts have ended, and the batch was larger than the slot.
    RUNNING -> FAILED             A part has failed. It is answered once the others have ended.
    any -> CANCELLED              It is withdrawn or replaced. Its slot comes back unused.
    """

    NEW = enum.auto()
    RUNNING = enum.auto()
    OUTGROWN = enum.auto()
    PUT_OFF = enum.auto()
    FAILED = enum.auto()
    CANCELLED = enum.auto()


@dataclass(eq=False, slots=True)
class PendingRead:
    """One request for a batch or a bundle, from its arrival to its answer."""

    read: Read
    arrival: int
    """Counts the reads of its stream."""
    state: ReadState = ReadState.NEW
    known_size: int = 0
    """The batch's bytes, once it has outgrown a slot."""
    slot: Slot | None = None
    unfinished_parts: int = 0
    outcome: Any = None
    """The batch's layout and size, or its error."""


@dataclass(eq=False, slots=True)
class BatchPart:
    """What one task does of a read: some of its samples, or one portion of each of those."""

    stream: Stream
    source: Stream
    """The one whose dataset it reads: its own, or one of that's `guests`."""
    pending: PendingRead
    start: int
    stop: int
    lease: int | None
    """The client's number for the shuffle window that its samples are from."""
    portion: tuple[int, int] = (0, 1)
    window: int = 0
    """The server's number for that shuffle window, where it is leased."""
    deaths: int = 0
    """The workers that have died of it."""
    has_paused: bool = False
    found: int = 0
    """The most entries that it had when it paused again."""
    ahead: ReadAhead | None = None
    """Lets other workers help with its entries, once it has had no time for all."""
    setbacks: int = 0
    """Grows with each pause that has brought it no further."""

    @property
    def samples(self) -> Samples:
        """The dispatcher works them out only where a worker has died."""
        return self.source.spec.samples(self.pending.read).cut(self.start, self.stop)


@dataclass(eq=False, slots=True)
class ReadAhead:
    """Entries that idle workers may make: those of a shuffle window, or of a part that has paused.

    Any number of workers may have it at once.
    """

    stream: Stream
    task: tasks.BatchTask
    window: tasks.SharedObject | None = None
    running: int = 0
    has_more: bool = False
    """Until a first task has said so, there is only that one."""
    rests_until: float = 0.0


@dataclass(eq=False, slots=True)
class CatalogWork:
    """A task for a dataset that is being loaded, or for `h5feed cache fill`. It has no client."""

    task: tasks.CatalogTask | tasks.ProbeTask | tasks.FillTask
    queue: ClientQueue[Any]
    """Each dataset that is being loaded has its own, so that a large one holds up no other."""
    future: Future[Any]
    subject: str
    needs: tuple[tasks.SharedObject, ...] = ()
    deaths: int = 0


Work = BatchPart | ReadAhead | CatalogWork


@dataclass(eq=False, slots=True)
class Stream:
    """One client that has started to read."""

    number: int
    dataset: int
    spec: BatchSpec
    needs: MemoryNeeds
    maps_slots: bool
    prefetch: Prefetch
    queue: ClientQueue[Any]
    sample_bytes: float
    """What a sample takes in a slot. Where that is not known ahead, it follows experience."""
    needs_leases: bool
    """Whether its latest task has needed essential blocks. One whose records are there does not."""
    sample_seconds: float = 0.001
    reads: dict[int, PendingRead] = field(default_factory=dict)
    """All that are unanswered, by their ids and in the order of their arrival."""
    arrivals: int = 0
    pending_samples: int = 0
    without_slot: deque[PendingRead] = field(default_factory=deque)
    without_turn: deque[BatchPart] = field(default_factory=deque)
    under_way: int = 0
    """The parts that have had their turn, and have not ended."""
    reading_ahead: int = 0
    """The tasks that workers have for it without a slot."""
    lacks_slot: bool = False
    """Whether its next read has been refused one."""
    promised: int = 0
    """The latest batch's `slotted`."""
    progress: float = 1.0
    """The share of its entries that a part had, where its latest task has paused."""
    active_at: float = 0.0
    closed: bool = False
    guests: list[Stream] = field(default_factory=list)
    """The earlier streams of its session. They get no reads, and give samples to this one's."""
    host: Stream | None = None

    @property
    def is_over(self) -> bool:
        in_use = self.under_way or self.reading_ahead or (self.host and self.host.under_way)
        return self.closed and not in_use

    def source(self, dataset: int) -> Stream:
        """By its number in a `Cut`."""
        return self.guests[dataset] if dataset < len(self.guests) else self

    @property
    def batch_bytes(self) -> int:
        return max(round(self.sample_bytes * (self.spec.start.batch_size or 1)), 1)
