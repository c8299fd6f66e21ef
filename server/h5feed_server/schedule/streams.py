"""The scheduler's records of one client: its requests, their parts, its slots and its windows."""

from __future__ import annotations

import enum
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from h5feed_protocol.messages import Read
from h5feed_protocol.permutation import Indices
from h5feed_server.plan.recipe import Recipe
from h5feed_server.plan.samples import Samples
from h5feed_server.schedule.cache import Image
from h5feed_server.schedule.lanes import Lane
from h5feed_server.schedule.prefetch import Prefetch

Holding = list[tuple[Image, Indices]]


class Use(enum.Enum):
    FREE = enum.auto()
    FILLING = enum.auto()
    LENT = enum.auto()
    """The client may keep views of it."""
    PASSING = enum.auto()
    """The client gives it back as soon as it takes the batch."""


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    size: int
    use: Use = Use.FILLING
    since: float = 0.0
    new: bool = True


@dataclass(eq=False, slots=True)
class Window:
    """A shuffle window that a client has announced."""

    epoch: int
    ranges: tuple[int, int]
    """The dataset's number and a hash of `starts` and `stops`."""
    starts: Indices
    stops: Indices
    blocks: Holding | None = None
    """Worked out when first needed."""
    leased: bool = False
    unfilled: Holding = field(default_factory=list)

    def is_twin_of(self, other: Window) -> bool:
        """The ranks of one job announce twins, and share their turn."""
        return (self.epoch, self.ranges) == (other.epoch, other.ranges)


@dataclass(eq=False, slots=True)
class Job:
    """One request, from its arrival to its answer."""

    read: Read
    size: int = 0
    slot: Slot | None = None
    unfinished: int = 0
    result: Any = None
    error: Exception | None = None
    cancelled: bool = False
    repeated: bool = False
    """Whether it has turned out too large for a slot before."""
    _samples: Samples | None = None

    def samples(self, recipe: Recipe) -> Samples:
        """Most jobs never need them in the dispatcher."""
        if self._samples is None:
            self._samples = recipe.samples(self.read)
        return self._samples


@dataclass(eq=False, slots=True)
class Part:
    """What one task does of a job."""

    stream: Stream
    job: Job
    start: int
    stop: int
    lease: int | None
    share: int = 0
    shares: int = 1
    needs: dict[int, Indices] = field(default_factory=dict)
    """By source, the blocks that it reads. A source that is pinned whole has no entry."""
    held: Holding = field(default_factory=list)
    pinned: list[Image] = field(default_factory=list)
    absent: dict[int, Indices] = field(default_factory=dict)
    awaited: int = 0
    kills: int = 0


@dataclass(eq=False, slots=True)
class Stream:
    number: int
    dataset: int
    recipe: Recipe
    images: dict[int, Image]
    lends: bool
    """Whether the client maps its slots."""
    prefetch: Prefetch
    batch_bytes: int
    window_bytes: int
    sample_bytes: float
    """What to expect in a slot, where that is not known ahead. It grows with experience."""
    sample_weight: int
    sample_seconds: float = 0.001
    lane: Lane[Any] = field(default_factory=Lane)
    jobs: dict[int, Job] = field(default_factory=dict)
    pending: int = 0
    """The samples in its jobs."""
    waiting: deque[Job] = field(default_factory=deque)
    """Jobs without a slot."""
    parts: deque[Part] = field(default_factory=deque)
    """Parts that have a slot, but not yet their blocks."""
    slotted: int = 0
    """The id of the latest request to be given a slot."""
    under_way: int = 0
    """Parts that have their blocks."""
    tasks: int = 0
    """Fills on its behalf that have not ended."""
    slots: dict[int, Slot] = field(default_factory=dict)
    free: list[Slot] = field(default_factory=list)
    windows: dict[int, Window] = field(default_factory=dict)
    current: int | None = None
    """The number of the window that it has its turn with."""
    active_at: float = 0.0
    warned: bool = False
    closed: bool = False
