"""Every message of the protocol. docs/protocol.md says how they follow each other."""

import math
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

import msgspec
import numpy as np

from h5feed_protocol import codec, errors, limits
from h5feed_protocol.order import Plan

if TYPE_CHECKING:
    from h5feed_protocol.permutation import Indices
else:
    Indices = np.ndarray  # msgspec checks a class, not a parametrised alias.

VERSION = 2

Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Name = Annotated[str, msgspec.Meta(max_length=1024)]
BatchSize = Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_BATCH)]
Bundle = Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_BUNDLE)]
Seed = Annotated[int, msgspec.Meta(ge=0)]
Role = Literal["prepare", "transform", "batch_transform"]
"""The key under which a dataset has one of the user's functions."""
ROLES: tuple[Role, ...] = get_args(Role)


class Message(msgspec.Struct, frozen=True, omit_defaults=True, tag=str.lower):
    """A frozen value that is sent as one frame. Its class name, in lower case, is its wire tag."""


# The client sends these.


class Trainer(msgspec.Struct, frozen=True):
    """The process that a session belongs to."""

    launch: Name
    """Equal for the ranks of one job on one host."""
    rank: Count | None = None


class Hello(Message, frozen=True):
    """Begins a session. The daemon answers with `Welcome`."""

    version: int
    nonce: bytes = b""
    """What the daemon sent on the slot socket. Without it, batches come as frames."""
    trainer: Trainer | None = None


class Definition(msgspec.Struct, frozen=True):
    """The arguments of `h5feed.open`. A daemon refuses them: only a private server takes them."""

    keys: dict[str, Any]
    folder: str
    config: str = ""
    """The path of a config, whose table the keys then override."""
    name: str | None = None
    """Which of the config's datasets."""
    search_path: tuple[str, ...] = ()
    functions: dict[Role, bytes] = {}
    """Each is pickled together with its arguments."""


class Open(Message, frozen=True):
    """Chooses the session's dataset, or after a `Start` its next. The answer is `Opened`."""

    name: Name = ""
    definition: bytes = b""
    """A packed `Definition`, in place of a name."""
    stamp: Name = ""
    """Asks for the dataset's version that the client knows, even if a newer one is loaded."""


class View(Message, frozen=True):
    """Replaces the session's dataset with a view of it. The daemon answers with `Opened`."""

    changes: list[dict[str, Any]] = []
    """The keys of each `Dataset.view` call that leads to it, in order."""
    field: Name = ""
    """Asks for this field as it is before any of the dataset's code has run."""
    lengths: bool = False
    """Asks for that field's lengths in its place, where the daemon can read them by themselves."""
    search_path: tuple[str, ...] = ()
    functions: dict[Role, bytes] = {}
    """As in `Definition`, for those that the keys name. A daemon refuses them."""
    stamp: Name = ""
    """As in `Open`."""
    unfilled: bool = False
    """Asks for NaN in place of that field's default, if it is among `Opened.filled`."""


class Start(Message, frozen=True):
    """What all batches of the latest dataset have in common. The answer is `Started`."""

    plan: Plan
    batch_size: BatchSize | None = None
    """None where sizes are not known ahead, as in direct access."""
    shuffle: bool = False
    seed: Seed = 0
    fields: list[Name] | None = None
    meta: bool = False
    prefetch: Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_PREFETCH)] | None = None
    trainer: Name = ""
    """How `h5feed status` names this client."""
    partitions: Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_PARTITIONS)] = 1
    """The client's shuffle windows then lie within one of so many equal parts of the data."""
    as_samples: bool = False
    """Whether to leave out the dataset's `batch_transform`."""


class Lease(Message, frozen=True):
    """Announces a shuffle window, as ranges of samples, so that its blocks are kept."""

    number: Count
    epoch: Count
    starts: Indices
    stops: Indices


Cut = tuple[Count, Count | None, BatchSize]
"""Consecutive samples of a read: their dataset in the session, their lease, and their count."""


class Read(Message, frozen=True):
    """Asks for `count` samples: the `indices`, or else those from position `start` on."""

    id: Count
    count: BatchSize
    epoch: Count = 0
    start: Count = 0
    indices: Indices | None = None
    draws: Indices | None = None
    """How often each of the `indices` was drawn before. It varies crops and `rng`."""
    repeats: Count = 0
    """How many samples at the end only pad a last step."""
    cuts: tuple[Cut, ...] = ()
    """Without any, all samples are of the first dataset, and under no lease."""
    rows: Indices | None = None
    """Where several datasets make the batch, each sample's place in it."""
    free: tuple[Count, ...] = ()
    """Slots that may be rewritten, as in `Release`."""
    rank: Count = 0
    waited: Count = 0
    """Microseconds that the trainer has spent waiting since it last said so."""
    batches: Bundle = 1
    """More than one make a bundle: batches in one answer, which the client cuts apart."""
    gap: Count = 0
    """The positions between one batch of a bundle and the next, which belong to other ranks."""

    def positions(self) -> Indices:
        """Those that it asks for where it has no `indices`."""
        positions = np.arange(self.start, self.start + self.count)
        if self.gap:
            positions += np.arange(self.count) * self.batches // self.count * self.gap
        return positions


class Release(Message, frozen=True):
    """Gives slots back to the daemon, where no `Read` is due that could carry them."""

    free: tuple[Count, ...] = ()
    """Slots that may be rewritten."""
    retired: tuple[Count, ...] = ()
    """Slots that must never be rewritten."""


class Cancel(Message, frozen=True):
    """Withdraws every unanswered request and every lease."""


class ListItems(Message, frozen=True):
    """Asks for the dataset's items from number `start` on. The daemon answers with `Items`."""

    start: Count


Fact = Literal["file", "item", "row", "span", "shape", "first"]


class ListSamples(Message, frozen=True):
    """Asks for a fact about some samples. The daemon answers with `SampleFacts`."""

    indices: Indices
    """For "first", they are the numbers of items, whose first samples are wanted."""
    fact: Fact
    field: Name = ""
    """The one whose shapes are wanted."""


class Summarize(Message, frozen=True):
    """Asks for a field's statistics over ranges of samples. The answer is `Summarized`."""

    field: Name
    axes: Annotated[tuple[int, ...], msgspec.Meta(max_length=64)]
    """Those of a sample that are kept."""
    starts: Indices
    stops: Indices
    more: bool = False
    """Whether another page of ranges follows. The answer to this one is then empty."""


class Pass(Message, frozen=True):
    """Says that a rank takes its share of a pass. The daemon answers with `Shares`."""

    trainer: Trainer
    samples: Name
    """A digest of the data, and of the arguments that choose and cut its samples."""
    seed: Seed = 0
    epoch: Count = 0
    """Like `seed`, it is 0 where the order does not depend on it."""
    stage: Literal["begun", "waiting", "finished"] = "begun"
    """It is "waiting" where it asks again whether others take part."""


class Status(Message, frozen=True):
    """Asks for the daemon's figures. The daemon answers with `Report`."""


class Ping(Message, frozen=True):
    """Asks for a `Pong`, which tells a waiting client that the daemon is still there."""

    waited: Count = 0


class Bye(Message, frozen=True):
    """Ends the session."""


# The daemon sends these.


class Welcome(Message, frozen=True):
    """Accepts a `Hello`."""

    version: int


class FieldInfo(msgspec.Struct, frozen=True):
    """What one sample holds of a field, as part of `Opened`."""

    name: str
    shape: tuple[Count | None, ...]
    dtype: Any
    """None for variable-length strings."""
    listed: bool = False
    """Whether a batch holds this field as a list."""
    categories: tuple[bool | int | float | str, ...] | None = None
    """What the codes of a categorical field stand for."""
    width: Count | None = None
    """For the three arrays of a `Csr` column, the number of the matrix's columns."""
    path: tuple[str, ...] = ()
    """For a value within nested dicts, the keys that lead to it. Its name joins them with "/"."""
    padding: bytes | None = None
    """For a field with a `pad_value`, that value as one element of `dtype`."""
    columns: tuple[str, ...] | None = None
    """The names along its labelled axis, as it is served. Of a `Csr` column, its indices say."""
    units: str | None = None
    """What its times count, as in "days since 2001-01-01 (noleap)"."""
    axes: tuple[tuple[str, int], ...] = ()
    """For each named axis of a sample: its name, and 1, -1 or 0 as its coordinates ascend, descend
    or do neither."""


class DataIdentity(msgspec.Struct, frozen=True):
    """What a loader's state knows of its data. Saved states rely on these digests."""

    layout: str
    """Of the files' sizes, and of which samples each item has."""
    content: str
    """Of places in each file, or of a remote file's tag."""
    names: str
    """Of the files' names without their folders."""
    remote: bool


class Opened(Message, frozen=True):
    """Describes the dataset that the client has opened."""

    name: str
    file: str
    """The first of its files."""
    items: Count
    fields: list[FieldInfo]
    plan: Plan
    fingerprint: str
    """Equal for copies of the same files under the same config."""
    origin: str
    """Equal for the same paths on the same host."""
    stamp: str
    """Changes with the fingerprint, and whenever a file is written to."""
    keys: str
    """Equal for the same keys, wherever the files lie and in every release."""
    data: DataIdentity
    random: bool = False
    """Whether `draws` make a difference."""
    run: Count = 0
    """The length of the runs of consecutive samples that an unshuffled loader leases, or 0."""
    warnings: tuple[str, ...] = ()
    mixing: str = ""
    """A warning for loaders that shuffle."""
    fine_plan: Plan | None = None
    """Where `plan` is one group, an equally full shuffle in groups that follow the storage."""
    costly: bool = False
    """Whether a host saves much work by reading only a part of the data."""
    inputs: dict[str, str] = {}
    """Digests of the paths and the contents of files that the dataset's code is known to read."""
    overlapping: bool = False
    """Whether samples can share stored values, as windows and crops do."""
    shared_rows: bool = False
    """Whether samples with different first rows can, as windows do."""
    tangled: bool = False
    """Whether items share rows, so that the samples' spans need not ascend."""
    whole_batches: bool = False
    """Whether it has a `batch_transform`. Its `fields` are then what that is given."""
    form: str = ""
    """Equal for datasets that can make a batch together. Empty where this one cannot."""
    runs_code: bool = False
    """Whether a user's function makes `fields` from the stored ones."""
    meanings: dict[str, str] = {}
    """Digests of each stored field's name, and of its columns, categories, units and directions."""
    filled: tuple[str, ...] = ()
    """The fields of numbers in which a default stands for values that are not stored."""


class Started(Message, frozen=True):
    """Accepts a `Start`, and advises the client on how far to prefetch."""

    prefetch: Annotated[int, msgspec.Meta(ge=1, le=limits.MAX_PREFETCH)]
    """The batches to ask for ahead."""
    reads: Annotated[int, msgspec.Meta(ge=0, le=limits.MAX_PREFETCH)] = 0
    """The reads to keep open, however many batches each has."""


class Batch(Message, frozen=True):
    """Answers the `Read` with this id. The client owns the slot until it frees or retires it."""

    id: Count
    slot: Count
    layout: bytes
    lent: bool = False
    """Whether the client may keep views. If not, it copies and frees the slot at once."""
    slotted: Count = 0
    """The latest read that is sure of a slot. Until a later one is open, freeing is not urgent."""
    bundle: Bundle = 1
    """The most batches that further reads should bundle."""


class Dropped(Message, frozen=True):
    """The daemon has closed this slot, and the client should unmap it when it is done."""

    slot: Count


class Items(Message, frozen=True):
    """Answers `ListItems` with consecutive items."""

    files: list[str]
    paths: list[str]
    bounds: list[Count]
    """Each item's first sample, and then the end of the last."""


class SampleFacts(Message, frozen=True):
    """Answers `ListSamples`."""

    columns: list[Indices]
    """One, two for a span, or one for each axis of a shape. None where only the data tells."""


class Summarized(Message, frozen=True):
    """Answers `Summarize` with tables of float64, each row of which has this shape."""

    shape: tuple[Count, ...] = ()
    table: bytes = b""
    """Count, NaNs, mean, deviation, least, most, and the error of the quantiles."""
    ranks: bytes = b""
    """Numbers that rise from 0 to 1, one for each row of `points`."""
    points: bytes = b""
    """The quantiles at those."""


class Shares(Message, frozen=True):
    """Answers `Pass` with what the other ranks of the launch do."""

    taken: bool
    """Whether another takes a share of this pass."""
    others: bool = False
    """Whether any other has used this daemon."""
    idle: float = math.inf
    """Seconds since another has read from a pass that is shared, and so may still come to this."""
    differing: tuple[Count, Seed, Count] | None = None
    """The rank, seed and epoch of another that waits as well, in a pass of the same samples."""


class Report(Message, frozen=True):
    """Answers `Status` with what `h5feed status --json` prints."""

    status: dict[str, Any]


class Notice(Message, frozen=True):
    """A warning that the client should show to its user."""

    warning: str


class Pong(Message, frozen=True):
    """Answers `Ping`. The daemon also sends it unasked, to find clients that have gone."""

    progress: str = ""
    """In words, how far a long job that the client waits for has come."""


class Unknown(Message, frozen=True):
    """The daemon has had no hello on this connection. It has probably been restarted."""


class Failure(Message, frozen=True):
    """An error in the daemon, which the client raises as the exception of that name."""

    error: str
    message: str
    id: Count = 0
    """The request that failed, or 0 for any other message."""
    sample: Count | None = None
    """The one at fault, where another would do."""
    lasting: bool = False
    """Whether that would fail under any crop and `rng`."""

    @classmethod
    def of(cls, error: Exception, id: int = 0) -> "Failure":
        if isinstance(error, errors.DataError):
            return cls("DataError", str(error), id, error._sample, error._lasting)
        return cls(type(error).__name__, str(error), id)

    def exception(self) -> Exception:
        if self.sample is not None:
            return errors.bad_sample(self.message, self.sample, self.lasting)
        return _ERRORS.get(self.error, errors.Error)(self.message)


Request = (
    Hello
    | Open
    | View
    | Start
    | Lease
    | Read
    | Release
    | Cancel
    | ListItems
    | ListSamples
    | Summarize
    | Pass
    | Status
    | Ping
    | Bye
)
Reply = (
    Welcome
    | Opened
    | Started
    | Batch
    | Dropped
    | Items
    | SampleFacts
    | Summarized
    | Shares
    | Report
    | Notice
    | Pong
    | Unknown
    | Failure
)

_REQUESTS: dict[str, type[Request]] = {kind.__name__.lower(): kind for kind in get_args(Request)}
_REPLIES: dict[str, type[Reply]] = {kind.__name__.lower(): kind for kind in get_args(Reply)}
_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (errors.ConfigError, errors.DataError, errors.ProtocolError, IndexError, ValueError)
}


def decode_request(data: bytes) -> Request:
    plain = codec.unpack(data, limits.MAX_ENTRIES)
    return codec.convert(plain, _kind(plain, _REQUESTS))


def decode_reply(data: bytes) -> Reply:
    plain = codec.unpack(data)
    return codec.convert(plain, _kind(plain, _REPLIES))


def version_mismatch(client: int, daemon: int) -> errors.ProtocolError:
    older = "the trainer's" if client < daemon else "the daemon's"
    return errors.ProtocolError(
        f"the client speaks protocol {client} and the daemon speaks protocol {daemon}; "
        f"upgrade h5feed on {older} side"
    )


def _kind(plain: Any, kinds: dict[str, type[codec.T]]) -> type[codec.T]:
    name = plain.get("type") if isinstance(plain, dict) else None
    if not isinstance(name, str) or name not in kinds:
        raise errors.ProtocolError("a message is of no known type")
    return kinds[name]
