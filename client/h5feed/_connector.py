"""Makes connections on which one dataset is open, and checks that it is always the same data."""

import os
import socket
import sys
from typing import Any

import msgspec

from h5feed._connection import Connection
from h5feed._dialling import dial
from h5feed._target import DaemonTarget
from h5feed._transport import ConnectionLost, ask
from h5feed_protocol.addresses import Address
from h5feed_protocol.errors import DataError
from h5feed_protocol.messages import Open, Opened, Start, Started
from h5feed_protocol.text import printable


class Connector:
    """How to reach one dataset. It holds no socket: the `RequestQueue` that calls it owns those."""

    def __init__(
        self,
        target: DaemonTarget,
        request: Open,
        opened: Opened | None = None,
        start: Start | None = None,
    ) -> None:
        self.target, self._request = target, request
        self.opened = opened
        """The first daemon's description of the dataset, which all later ones must match."""
        self.start = start
        """Sent on each new connection. Without it, a connection cannot read batches."""
        self._address: Address | None = None
        """The address that answered last."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Connector, (self.target, self._request, self.opened)

    def copy(self, start: Start | None = None) -> "Connector":
        """A connector to the same data, for another queue."""
        other = Connector(self.target, self._request, self.opened, start)
        other._address = self._address
        return other

    def connect(self, lost: ConnectionLost | None) -> Connection:
        """Waits up to the timeout for a daemon. `lost` is how the previous connection ended."""
        connection, _ = dial(self.target, self._open, self._address, lost)
        self._address = connection.address
        return connection

    def _open(self, connection: Connection) -> None:
        known = self.opened
        request = msgspec.structs.replace(self._request, stamp=known.stamp if known else "")
        opened = ask(connection, request, Opened)
        known = self.opened = known or opened
        # A fingerprint covers only some of the bytes, so files at the same paths must be unwritten.
        rewritten = opened.origin == known.origin and opened.stamp != known.stamp
        if rewritten or (opened.fingerprint, opened.fields) != (known.fingerprint, known.fields):
            raise DataError(
                f"{printable(known.name)} at {connection} is not the data that this dataset was "
                f"opened on: its files ({printable(opened.file)}), its transform's code or its "
                "config have changed; serve the same again, or open the dataset anew"
            )
        if self.start:
            connection.started = ask(connection, with_client_keys(self.start), Started)


def with_client_keys(start: Start) -> Start:
    """Adds this process's name for `h5feed status`, and what this client is able to unpack."""
    script = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
    name = f"{script[:200]} {os.getpid()}@{socket.gethostname()}"
    return msgspec.structs.replace(start, trainer=name, list_bundles=True)
