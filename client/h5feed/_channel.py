"""Requests to one dataset, answered in order by whichever daemon serves it.

A batch is a pure function of its request. So after any fault, an interrupt included, the link is
dropped, and what was not yet taken is asked for again on a new one.
"""

import itertools
import os
import socket
import sys
import warnings
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgspec

from h5feed._dialling import dial, unavailable
from h5feed._link import Link, Lost, R
from h5feed._slots import Packed, Slots
from h5feed._target import Target
from h5feed_protocol import messages
from h5feed_protocol.addresses import Address
from h5feed_protocol.errors import DataError
from h5feed_protocol.messages import Batch, Failure, Lease, Open, Opened, Read, Start
from h5feed_protocol.text import printable

T = TypeVar("T")
Answer = list[dict[str, Any]] | Exception
"""The batches of one read."""

_MOST_LOSSES = 20
"""In a row, without an answer. A daemon that dies of a request would else be asked for ever."""


class Order(NamedTuple):
    """A read, and the leases that the daemon should know by then."""

    read: Read
    leases: tuple[Lease, ...] = ()


class _Session:
    """What holds only for as long as one link does."""

    def __init__(self, link: Link) -> None:
        self.link, self.slots = link, Slots()
        self.ids = itertools.count(1)
        self.sent: deque[int] = deque()
        self.arrived: dict[int, Packed | Answer] = {}
        self.announced = -1
        self.slotted = 0
        self.bundle = 1


class Channel:
    def __init__(
        self, target: Target, request: Open, known: Opened | None = None, start: Start | None = None
    ) -> None:
        self._target, self._request, self._known, self._start = target, request, known, start
        self._orders: deque[Order] = deque()
        self._session: _Session | None = None
        self._lost: tuple[Address, Lost] | None = None
        self.prefetch, self.reads = 1, 0
        self.reconnects = 0
        self.closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Channel, (self._target, self._request, self._known, self._start)

    def another(self, start: Start | None = None) -> "Channel":
        """To the same data, on a link of its own."""
        other = Channel(self._target, self._request, self._known, start)
        if self._session:  # The address that works goes first.
            addresses = self._target.addresses
            before = addresses[addresses.index(self._session.link.address) - 1]
            other._lost = before, Lost("it has gone")
        return other

    def open(self) -> Opened:
        self._retrying(lambda _: None)
        assert self._known
        return self._known

    def ask(self, request: messages.Request, kind: type[R]) -> R:
        return self._retrying(lambda session: session.link.ask(request, kind, session.slots.drop))

    def start(self, start: Start) -> None:
        """For a channel that was made without a start."""
        if self._start is None:
            self.ask(_signed(start), messages.Started)
            self._start = start

    def submit(self, order: Order) -> None:
        """It is sent by the next `take` or `catch_up`."""
        self._orders.append(order)

    def take(self) -> Answer:
        """The answer to the oldest order. That is withdrawn only if this returns."""
        return self._retrying(self._take)

    @property
    def connected(self) -> bool:
        return self._session is not None and self._session.link.usable

    @property
    def bundle(self) -> int:
        """The most batches that an order should have at present."""
        return self._session.bundle if self._session else 1

    @property
    def has_next(self) -> bool:
        """Whether the oldest order's answer has been received."""
        session = self._session
        return bool(session and session.sent and session.sent[0] in session.arrived)

    def catch_up(self) -> None:
        """Does all that can be done without waiting, so that the next `take`s find it done."""
        if self._session and self._session.link.usable:
            self._attempt(self._session, self._catch_up)

    def cancel(self) -> None:
        self._orders.clear()
        if self._session and self._session.link.usable:
            self._attempt(self._session, self._cancel)

    def close(self) -> None:
        self.closed = True
        if self._session and self._session.link.usable:
            self._session.link.say_bye()
        self._drop()

    def _retrying(self, action: Callable[[_Session], T]) -> T:
        for _ in range(_MOST_LOSSES):
            if self.closed:
                raise ValueError("the dataset or loader is closed")
            if not (self._session and self._session.link.usable):
                self._session = None
                lost, self._lost = self._lost, None
                self._session = _Session(dial(self._target, self._greet, lost)[0])
            if result := self._attempt(self._session, action):
                return result[0]
        raise unavailable(self._target, dict([self._lost] if self._lost else []))

    def _attempt(self, session: _Session, action: Callable[[_Session], T]) -> tuple[T] | None:
        try:
            return (action(session),)
        except Lost as lost:
            self._drop()
            self._lost = session.link.address, lost.with_traceback(None)
            self.reconnects += 1
            return None
        except BaseException:
            self._drop()
            raise

    def _drop(self) -> None:
        session, self._session = self._session, None
        if session:
            session.link.close()

    def _greet(self, link: Link) -> None:
        known = self._known
        request = msgspec.structs.replace(self._request, stamp=known.stamp if known else "")
        opened = link.ask(request, Opened)
        known = self._known = known or opened
        # A fingerprint is of a sample of the bytes, so files in the same place must be untouched.
        rewritten = opened.origin == known.origin and opened.stamp != known.stamp
        if rewritten or (opened.fingerprint, opened.fields) != (known.fingerprint, known.fields):
            raise DataError(
                f"{printable(known.name)} at {printable(link.address)} is not the data that this "
                f"dataset was opened on: its files ({printable(opened.file)}) or its config have "
                "changed; serve the same again, or open the dataset anew"
            )
        if self._start:
            started = link.ask(_signed(self._start), messages.Started)
            self.prefetch, self.reads = started.prefetch, started.reads

    def _take(self, session: _Session) -> Answer:
        if len(session.sent) < len(self._orders):
            self._flush(session)
        while session.sent[0] not in session.arrived:
            # The daemon may be waiting for a slot.
            self._sort(session, *session.link.receive(lambda: self._flush(session)))
        answer = session.arrived.pop(session.sent.popleft())
        if type(answer) is Packed:
            answer = session.slots.unpack(answer, self._orders[0].read)
        self._orders.popleft()
        return answer  # type: ignore[return-value]

    def _catch_up(self, session: _Session) -> None:
        while session.sent and session.link.ready():
            self._sort(session, *session.link.receive())
        for number, order in zip(session.sent, self._orders, strict=False):
            answer = session.arrived.get(number)
            if answer is None or (type(answer) is Packed and session.slots.must_copy(answer)):
                break
            if type(answer) is Packed:
                session.arrived[number] = session.slots.unpack(answer, order.read)
        self._flush(session)

    def _flush(self, session: _Session) -> None:
        if len(session.sent) == len(self._orders) > 0 and session.sent[-1] <= session.slotted:
            return  # Free slots can wait for the next request.
        link, (free, retired) = session.link, session.slots.given_back()
        for index in range(len(session.sent), len(self._orders)):
            read, leases = self._orders[index]
            for lease in leases:
                if lease.number > session.announced:
                    session.announced = lease.number
                    link.send(lease)
            session.sent.append(number := next(session.ids))
            link.send(
                msgspec.structs.replace(read, id=number, free=free, waited=link.report_wait())
            )
            free = ()
        if free or retired:
            link.send(messages.Release(free, retired))

    def _sort(self, session: _Session, reply: messages.Reply, frame: object) -> None:
        if isinstance(reply, Batch):
            session.slotted, session.bundle = reply.slotted, reply.bundle
            buffer = session.slots.mapping(reply.slot, session.link) if frame is None else frame
            if session.sent[0] <= reply.id <= session.sent[-1]:
                session.arrived[reply.id] = Packed(reply, buffer)
            else:  # It was withdrawn.
                session.slots.freed.append(reply.slot)
        elif isinstance(reply, Failure):
            if not reply.id:
                raise reply.exception()
            if session.sent[0] <= reply.id <= session.sent[-1]:
                session.arrived[reply.id] = reply.exception()
        elif isinstance(reply, messages.Dropped):
            session.slots.drop(reply.slot)
        elif isinstance(reply, messages.Notice):
            warn(reply.warning)

    def _cancel(self, session: _Session) -> None:
        for answer in session.arrived.values():
            if isinstance(answer, Packed):
                session.slots.freed.append(answer.batch.slot)
        session.arrived.clear()
        session.sent.clear()
        session.announced = -1
        session.link.send(messages.Cancel())


def warn(text: str) -> None:
    """Blames the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__package__") == "h5feed":
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(text), stacklevel=level)


def _signed(start: Start) -> Start:
    script = os.path.basename(sys.argv[0] if sys.argv else "") or "python"
    name = f"{script[:200]} {os.getpid()}@{socket.gethostname()}"
    return msgspec.structs.replace(start, trainer=name)
