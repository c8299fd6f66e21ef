"""What the scheduler asks of the dispatcher. All are carried out before the next task is sent."""

from typing import NamedTuple

from h5feed_protocol.messages import Batch, Failure, Notice
from h5feed_protocol.permutation import Indices


class Send(NamedTuple):
    """Sends a message to a stream's client."""

    stream: int
    message: Batch | Failure | Notice
    size: int = 0
    """A batch's bytes."""
    samples: int = 0
    batches: int = 1


class CloseSlot(NamedTuple):
    """Lets go of a slot's memory, and tells its client."""

    stream: int
    slot: int
    unused: bool
    """Whether it is certain that the client has no view of it."""


class Publish(NamedTuple):
    """Enters blocks in the shared table from which the workers learn their addresses."""

    ids: Indices
    addresses: Indices


class Discard(NamedTuple):
    """Gives a range of the arena back to the system."""

    start: int
    size: int


Action = Send | CloseSlot | Publish | Discard
