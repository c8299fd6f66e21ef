"""What the dispatcher tells a worker, and what it hears back. A worker answers tasks in order.

These are pickled, which is safe between the daemon and its own children. Any task can be run
again after its worker has died, with the same result.
"""

import itertools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from h5feed_protocol import limits
from h5feed_protocol.columns import Bytes
from h5feed_protocol.messages import FieldInfo, Read, Start
from h5feed_protocol.permutation import Indices
from h5feed_server.blocks.record_table import RecordPlaces, RecordsMade
from h5feed_server.catalog.identity import digest
from h5feed_server.pipeline.user_code import CodeSnapshot
from h5feed_server.plan.segments import BlockIds
from h5feed_server.read.dataset import WHOLE, Portion
from h5feed_server.usage import Usage

numbers = itertools.count(1)
"""Names for what is shared with the workers. None is ever used twice."""


class SharedProgress(msgspec.Struct, frozen=True):
    """Comes with the memory in which a worker notes the sample that it is transforming."""


class SharedNotes(msgspec.Struct, frozen=True):
    """Comes with the memory of `store.notes`."""


class SharedArena(msgspec.Struct, frozen=True):
    """Comes with the memory in which blocks lie, and has the settings for reading."""

    size: int
    chunk_caches: int
    cache_dir: Path | None
    cache_size: int | None
    ledger: str
    """The path of the file that all ledgers share where there is no `cache_dir`."""


class SharedAddresses(msgspec.Struct, frozen=True):
    """Comes with the table of the blocks' addresses by their ids, which grows."""


class SharedDataset(msgspec.Struct, frozen=True):
    """A pickled `DatasetPlan`, whose arrays lie in the memory that comes with it."""

    pickled: bytes
    buffers: list[tuple[int, int]]
    size: int

    def load(self, mapping: Bytes) -> Any:
        buffers = [mapping[start:stop].data for start, stop in self.buffers]
        return pickle.loads(self.pickled, buffers=buffers)


class SharedCode(msgspec.Struct, frozen=True):
    """The code that a dataset's transform and prepare were loaded with."""

    dataset: int
    transform: CodeSnapshot | None
    prepare: CodeSnapshot | None
    ledger: str = ""
    """The key of the ledger of `prepare`."""
    edition: str = ""
    """The edition of its results in that ledger."""

    def is_current(self) -> bool:
        return all(code.is_current() for code in (self.transform, self.prepare) if code)

    def inputs(self) -> dict[str, str]:
        """As `Opened.inputs`."""
        files = (code.files.items() for code in (self.transform, self.prepare) if code)
        first = itertools.islice(itertools.chain(*files), limits.MAX_INPUTS_LISTED)
        return {digest([path]): digest([state.size, state.digest]) for path, state in first}


class SharedSpec(msgspec.Struct, frozen=True):
    """What a worker needs to make one client's batches."""

    dataset: int
    code: int | None
    infos: list[FieldInfo]
    start: Start
    block_ids: dict[int, BlockIds]
    """By source."""


class SharedSlot(msgspec.Struct, frozen=True):
    """Comes with a slot's memory."""

    size: int


Description = (
    SharedProgress
    | SharedNotes
    | SharedArena
    | SharedAddresses
    | SharedDataset
    | SharedCode
    | SharedSpec
    | SharedSlot
)


class Learn(msgspec.Struct, frozen=True):
    """Something that later tasks name by its number."""

    number: int
    description: Description


class Forget(msgspec.Struct, frozen=True):
    """Lets go of what was learned under a number."""

    number: int


class ProduceTask(msgspec.Struct, frozen=True):
    """Produces some blocks, or a portion of a large one. Its result says whether they are kept."""

    dataset: int
    source: int
    blocks: Indices
    addresses: Indices
    portion: Portion = WHOLE
    unused: tuple[int, int] = (0, 0)
    """A range of the arena that has never held anything."""


class FillTask(ProduceTask, frozen=True):
    """Produces blocks in `cache_dir` alone, whichever tier batches would read them from."""


class GatherTask(msgspec.Struct, frozen=True):
    """Writes some of a batch's samples, or one portion of each, to its slot.

    Its result is the batch's layout and size. A size beyond the slot's asks for a larger slot.
    """

    spec: int
    slot: int
    read: Read
    start: int
    stop: int
    portion: Portion = WHOLE
    absent: dict[int, Indices] = {}
    """By source, the blocks that the task must do without. All others are pinned for it."""
    leased: dict[int, Indices] = {}
    """By source, the only blocks that are pinned, where the worker must check the samples."""
    new_slot: bool = False
    suspect: bool = False
    """Whether a worker has died of it."""
    records: RecordPlaces | None = None


class ProbeTask(msgspec.Struct, frozen=True):
    """Makes the first sample. Its result is `Probed`."""

    dataset: int
    code: SharedCode | None = None
    """For a view, the code that its dataset was loaded with."""


class Probed(msgspec.Struct, frozen=True):
    """What the first sample has shown of a dataset."""

    infos: list[FieldInfo]
    sizes: dict[str, int]
    """By field, its bytes of those that vary in shape."""
    code: SharedCode
    record_size: int


class CatalogTask(msgspec.Struct, frozen=True):
    """Calls one of the functions that scan files."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


Task = ProduceTask | GatherTask | ProbeTask | CatalogTask


class Ready(msgspec.Struct, frozen=True):
    """A worker's first message."""


class Done(msgspec.Struct, frozen=True):
    """The answer to a task."""

    result: Any = None
    error: Exception | None = None
    usage: Usage = msgspec.field(default_factory=Usage)
    lost_blocks: bool = False
    """Whether the task stopped because blocks that it was promised were not there."""
    records: RecordsMade | None = None
    """Those that it has made. They are good even where a later sample failed."""


class Death(msgspec.Struct, frozen=True):
    """Stands in for the answer of a worker that has died."""

    how: str
    sample: int | None = None
    """The sample that was in the transform at the time."""
    crashed: bool = False
    """Whether the worker ended by itself, and was not killed."""
