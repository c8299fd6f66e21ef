"""What the request queue needs of a connection, so that the queue itself does no I/O.

Users get a `Link`, or under `spread` a `SpreadTransport`. A simulation can pass its own.
"""

from typing import Any, Protocol, TypeVar

from h5feed_protocol.messages import Failure, Reply, Request, Started

R = TypeVar("R", bound=Reply)

NOT_STARTED = Started(prefetch=1)
"""Stands in for the daemon's advice on prefetch until that has come."""


class ConnectionLost(Exception):
    """The daemon is not there, or no longer. Whoever catches this makes a new connection."""

    def __init__(self, reason: str, silence: float = 0.0) -> None:
        super().__init__(reason)
        self.silence = silence
        """The seconds for which the daemon had not answered, which count towards the timeout."""


class Transport(Protocol):
    """One session with a daemon, owned by a `RequestQueue`. Its `str` names the daemon.

    `send` and `receive` raise ConnectionLost once the session has ended.
    """

    started: Started
    """The daemon's advice on how far to prefetch."""

    @property
    def usable(self) -> bool:
        """False in a forked child, which must leave its parent's session alone."""

    def send(self, request: Request) -> None:
        """Never waits."""

    def ready(self) -> bool:
        """Whether `receive` would return without waiting."""

    def receive(self) -> tuple[Reply, Any]:
        """Waits for the next reply. A `Batch` comes with its `SlotMapping`, or with its frame."""

    def report_wait(self) -> int:
        """The microseconds that `receive` has waited since this was last called."""

    def close(self, bye: bool = False) -> None:
        """Ends the session. With `bye`, it tells a daemon that would not notice at once."""


def ask(transport: Transport, request: Request, kind: type[R]) -> R:
    """Sends a request and waits for its reply. No read may be under way, or its batch is lost."""
    transport.send(request)
    while True:
        reply = transport.receive()[0]
        if isinstance(reply, kind):
            return reply
        if isinstance(reply, Failure):
            raise reply.exception()
