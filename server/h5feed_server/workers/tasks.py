"""What the dispatcher tells a worker, and what it hears back. A worker answers tasks in order.

These are pickled, which is safe between the daemon and its own children. Any task can be run
again after its worker has died, with the same result.
"""

import itertools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from h5feed_protocol.columns import Bytes
from h5feed_protocol.messages import FieldInfo, Read, Start
from h5feed_protocol.permutation import Indices
from h5feed_server.cache.extents import Grant, RoomWanted
from h5feed_server.cache.ids import DatasetIds
from h5feed_server.cache.worker_cache import Pause
from h5feed_server.pipeline.batches import DatasetCode
from h5feed_server.usage import Usage

numbers = itertools.count(1)
"""Names for what is shared with the workers. None is ever used twice."""


class SharedProgress(msgspec.Struct, frozen=True):
    """Comes with the memory of the worker's `meter.progress`."""

    seat: int
    """Its place in the arena's table of pins."""


class SharedNotes(msgspec.Struct, frozen=True):
    """Comes with the memory of `store.notes`."""


class SharedArena(msgspec.Struct, frozen=True):
    """Comes with the memory in which entries lie, and has the settings for reading."""

    seats: int
    budget: int
    chunk_caches: int
    cache_dir: Path | None
    cache_size: int | None
    ledger: str
    """The path of the file that all ledgers share where there is no `cache_dir`."""


class SharedDataset(msgspec.Struct, frozen=True):
    """A pickled `DatasetPlan`, whose arrays lie in the memory that comes with it."""

    pickled: bytes
    buffers: list[tuple[int, int]]
    size: int

    def load(self, mapping: Bytes) -> Any:
        buffers = [mapping[start:stop].data for start, stop in self.buffers]
        return pickle.loads(self.pickled, buffers=buffers)


class SharedVersion(msgspec.Struct, frozen=True):
    """What is known of a dataset once it has been loaded."""

    dataset: int
    code: DatasetCode
    ids: DatasetIds


class SharedSpec(msgspec.Struct, frozen=True):
    """What a worker needs to make one client's batches."""

    version: int
    infos: list[FieldInfo]
    start: Start
    on_disk: dict[int, str]
    """As `BatchMaker` takes it."""


class SharedWindow(msgspec.Struct, frozen=True):
    """The ranges of samples in a leased shuffle window."""

    starts: Indices
    stops: Indices


class SharedSlot(msgspec.Struct, frozen=True):
    """Comes with a slot's memory."""

    size: int


Description = (
    SharedProgress
    | SharedNotes
    | SharedArena
    | SharedDataset
    | SharedVersion
    | SharedWindow
    | SharedSpec
    | SharedSlot
)


class SharedObject(NamedTuple):
    """Something that a worker is told of before the first task that needs it."""

    number: int
    description: Description
    descriptor: int | None = None


class Learn(msgspec.Struct, frozen=True):
    """Something that later tasks name by its number."""

    number: int
    description: Description


class Forget(msgspec.Struct, frozen=True):
    """Lets go of what was learned under a number."""

    number: int


class BatchTask(msgspec.Struct, frozen=True, array_like=True):
    """Finds or makes the entries for some of a batch's samples, and writes those to the slot.

    Its result is `Written`. Without a slot it only makes some of the entries, and without a read
    some of the shuffle window's.
    """

    spec: int
    window: int = 0
    read: Read | None = None
    start: int = 0
    stop: int = 0
    slot: int = 0
    new_slot: bool = False
    portion: tuple[int, int] = (0, 1)
    has_paused: bool = False
    may_pause: bool = True
    deaths: int = 0
    """The workers that have died of it."""


class FillTask(msgspec.Struct, frozen=True):
    """Makes all blocks of a range of samples. Its result says whether the disk had room."""

    spec: int
    start: int
    stop: int


class ProbeTask(msgspec.Struct, frozen=True):
    """Makes the first sample. Its result is `Probed`."""

    dataset: int
    code: DatasetCode
    """For a view, that of the functions which it has from its dataset."""


class CatalogTask(msgspec.Struct, frozen=True):
    """Calls one of the functions that scan files."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


Task = BatchTask | FillTask | ProbeTask | CatalogTask


class Ready(msgspec.Struct, frozen=True):
    """A worker's first message."""


class MemoryRequest(msgspec.Struct, frozen=True):
    """Asks for memory in the middle of a task. The dispatcher answers at once."""

    wanted: RoomWanted | int
    """An extent, or slots in the table for so many entries."""


class MemoryReply(msgspec.Struct, frozen=True):
    """Answers a `MemoryRequest`."""

    granted: Grant | bool | None


class Done(msgspec.Struct, frozen=True):
    """The answer to a task."""

    result: Any = None
    error: Exception | None = None
    usage: Usage = msgspec.field(default_factory=Usage)
    pause: Pause | None = None
    needed_essential: bool = False
    """Whether it has looked for any block that is worth a lease."""


class Death(msgspec.Struct, frozen=True):
    """Stands in for the answer of a worker that has died."""

    how: str
    sample: int | None = None
    """The sample that was in the transform at the time."""
    crashed: bool = False
    """Whether the worker ended by itself, and was not killed."""
