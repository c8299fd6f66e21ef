"""Makes connections on which one dataset is open, and checks that it is always the same data."""

import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

import msgspec

from h5feed._net.connection import Connection
from h5feed._net.link import Link
from h5feed._net.queue import RequestQueue
from h5feed._net.target import DaemonTarget, Secret
from h5feed._net.transport import ask
from h5feed_protocol import codec
from h5feed_protocol.addresses import Address
from h5feed_protocol.errors import DataError
from h5feed_protocol.messages import Definition, Open, Opened, Start, Started, View
from h5feed_protocol.text import printable
from h5feed_protocol.urls import shown


class Connector:
    """How to reach one dataset. It holds no socket: the queues that it makes own those."""

    def __init__(
        self,
        target: DaemonTarget,
        request: Open,
        opened: Opened | None = None,
        start: Start | None = None,
        view: View | None = None,
        base: Opened | None = None,
    ) -> None:
        self.target, self._request, self._view = target, request, view
        self.opened = opened
        """The first daemon's description of the dataset, which all later ones must match."""
        self._base = base
        """Under a view, the same for the dataset that the request opens."""
        self.start = start
        """Sent on each new connection. Without it, a connection cannot read batches."""
        self._address: Address | None = None
        """The address that answered last."""

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.target, self._request, self.opened, None, self._view, self._base
        if not self._request.definition:
            return Connector, state
        definition = codec.convert(codec.unpack(self._request.definition), Definition)
        if (keys := _without_secrets(definition.keys)) == definition.keys:
            return Connector, state
        public = Open(definition=codec.pack(msgspec.structs.replace(definition, keys=keys)))
        return _with_request, (Secret(self._request), self.target, public, *state[2:])

    @property
    def view(self) -> View:
        """What leads to this dataset from the one that is opened."""
        return self._view or View()

    @property
    def definition(self) -> bytes:
        """Empty unless it comes from `h5feed.open`."""
        return self._request.definition

    def copy(self, start: Start | None = None) -> "Connector":
        """A connector to the same data, for another queue."""
        other = Connector(self.target, self._request, self.opened, start, self._view, self._base)
        other._address = self._address
        return other

    def of_view(self, view: View) -> "Connector":
        """A connector to another view of the same version of the dataset."""
        other = Connector(self.target, self._request, view=view, base=self._base or self.opened)
        other._address = self._address
        return other

    def of_field(self, name: str, lengths: bool = False, unfilled: bool = False) -> "Connector":
        """A connector to the same samples, on which this field is as no code has changed it."""
        return self.of_view(View(self.view.changes, name, lengths, unfilled=unfilled))

    def begin(self, queue: RequestQueue, start: Start) -> None:
        """Lets the queue that uses this connector read batches, now and after a reconnection."""
        queue.ask(with_trainer_name(start), Started)
        self.start = start

    def new_queue(self, earlier: Sequence["Connector"] = (), spread: bool = False) -> RequestQueue:
        """It connects when it is first used. `earlier` are opened before this, in each session."""

        def greet(link: Link) -> None:
            for connector in (*earlier, self):
                connector._greet(link)

        prefetch = self.start.prefetch if self.start else None
        return RequestQueue(Connection(self.target, greet, self._address, spread, prefetch).connect)

    def _greet(self, link: Link) -> None:
        """Opens the dataset on a new connection. Raises DataError where it is not the same."""
        known = self._base or self.opened
        request = msgspec.structs.replace(self._request, stamp=known.stamp if known else "")
        opened = _unchanged(known, ask(link, request, Opened), link)
        if self._view:
            view = msgspec.structs.replace(
                self._view, stamp=self.opened.stamp if self.opened else ""
            )
            opened = _unchanged(self.opened, ask(link, view, Opened), link)
        self.opened, self._address = opened, link.address
        if self.start:
            link.started = ask(link, with_trainer_name(self.start), Started)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return shown(value) if isinstance(value, str) else value


def _with_request(
    signed: Secret[Open], target: DaemonTarget, public: Open, *others: Any
) -> Connector:
    """Unpickles a connector. A process that does not know its signed URLs tries them unsigned."""
    return Connector(target, signed.value or public, *others)


def _unchanged(known: Opened | None, opened: Opened, link: Link) -> Opened:
    """The first description of a dataset, once the latest one is seen to match it."""
    known = known or opened
    # A fingerprint covers only some of the bytes, so files at the same paths must be unwritten.
    rewritten = opened.origin == known.origin and opened.stamp != known.stamp
    rewritten |= any(known.inputs.get(path, now) != now for path, now in opened.inputs.items())
    if rewritten or (opened.fingerprint, opened.fields) != (known.fingerprint, known.fields):
        raise DataError(
            f"{printable(known.name)} at {link} is not the data that this dataset was "
            f"opened on: its files ({printable(opened.file)}), its transform's code, what "
            "that reads, or its config have changed; serve the same again, or open the dataset anew"
        )
    return known


def with_trainer_name(start: Start) -> Start:
    """Adds this process's name for `h5feed status`."""
    script = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
    name = f"{script[:200]} {os.getpid()}@{socket.gethostname()}"
    return msgspec.structs.replace(start, trainer=name)
