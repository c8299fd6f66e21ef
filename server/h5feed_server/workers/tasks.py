"""What the dispatcher tells a worker, and what it hears back. A worker answers tasks in order.

These are pickled, which is safe between the daemon and its own children. Any task can be run
again after its worker has died, with the same result.
"""

import itertools
import pickle
from collections.abc import Callable
from typing import Any

import msgspec

from h5feed_protocol.columns import Bytes
from h5feed_protocol.messages import FieldInfo, Read, Start
from h5feed_protocol.permutation import Indices

numbers = itertools.count(1)
"""Names for what is shared with the workers. None is ever used twice."""


class ArenaShare(msgspec.Struct, frozen=True):
    """The memory of the block cache. Its descriptor comes with it."""

    chunk_caches: int


class DatasetShare(msgspec.Struct, frozen=True):
    """A pickled plan, whose arrays lie in the memory that comes with it."""

    pickled: bytes
    buffers: list[tuple[int, int]]
    size: int

    def load(self, mapping: Bytes) -> Any:
        buffers = [mapping[start:stop].data for start, stop in self.buffers]
        return pickle.loads(self.pickled, buffers=buffers)


class RecipeShare(msgspec.Struct, frozen=True):
    dataset: int
    infos: list[FieldInfo]
    start: Start


class SlotShare(msgspec.Struct, frozen=True):
    size: int


Share = ArenaShare | DatasetShare | RecipeShare | SlotShare


class Learn(msgspec.Struct, frozen=True):
    """Something that later tasks name by its number."""

    number: int
    share: Share


class Forget(msgspec.Struct, frozen=True):
    number: int


class Fill(msgspec.Struct, frozen=True):
    """Decodes blocks into the cache, or one share of a large block."""

    dataset: int
    source: int
    blocks: Indices
    addresses: Indices
    arena_size: int
    untouched: tuple[int, int]
    """A range of the arena that has never held anything."""
    share: int = 0
    shares: int = 1


class Gather(msgspec.Struct, frozen=True):
    """Writes some of a batch's samples, or one share of each, to its slot."""

    recipe: int
    slot: int
    read: Read
    start: int
    stop: int
    share: int
    shares: int
    tables: dict[int, int]
    """By cached source, where the addresses of its blocks lie in the arena."""
    absent: dict[int, Indices]
    arena_size: int
    new_slot: bool
    suspect: bool
    """Whether it has killed a worker. The next one then reports each sample that it transforms."""


class Probe(msgspec.Struct, frozen=True):
    """Transforms the first sample, to learn the fields and the files of the transform's code."""

    dataset: int


class Call(msgspec.Struct, frozen=True):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


Task = Fill | Gather | Probe | Call


class Ready(msgspec.Struct, frozen=True):
    pass


class Progress(msgspec.Struct, frozen=True):
    sample: int


class Done(msgspec.Struct, frozen=True):
    """A gather's result is its layout and size. If that exceeds the slot, nothing was written."""

    result: Any = None
    error: Exception | None = None
    busy: float = 0.0
    disk: float = 0.0
    decoding: float = 0.0
    transform: float = 0.0


class Death(msgspec.Struct, frozen=True):
    """In place of an answer."""

    how: str
    sample: int | None
    """The sample in the transform at the time, where that is known."""
