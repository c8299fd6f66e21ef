"""What the scheduler asks of the dispatcher. All are carried out before the next task is sent."""

from typing import NamedTuple

from h5feed_protocol.messages import Batch, Failure, Notice, Read


class Send(NamedTuple):
    """Sends a message to a stream's client."""

    stream: int
    message: Batch | Failure | Notice
    size: int = 0
    """A batch's bytes."""
    read: Read | None = None
    """The one that it answers."""


class CloseSlot(NamedTuple):
    """Lets go of a slot's memory, and tells its client."""

    stream: int
    slot: int
    unused: bool
    """Whether it is certain that the client has no view of it."""


class ForgetWindow(NamedTuple):
    """Lets the workers forget a shuffle window that is no longer leased."""

    number: int


class EndWaits(NamedTuple):
    """Ends the tasks that wait for a server, since others need their slots and their pins."""

    server: str


Action = Send | CloseSlot | ForgetWindow | EndWaits
