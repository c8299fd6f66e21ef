"""Owns each request from when it is submitted until its answer is taken. There is no I/O here.

A batch is a pure function of its request. So after any fault, an interrupt included, the connection
is dropped, and all pending requests are sent again on a new one.
"""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from h5feed._net.slots import PackedBatch, SlotTracker
from h5feed._net.transport import NOT_STARTED, ConnectionLost, R, Transport, ask
from h5feed._warnings import warn
from h5feed_protocol import messages
from h5feed_protocol.errors import ServerUnavailable
from h5feed_protocol.messages import Batch, Failure, Lease, Read

T = TypeVar("T")
Answer = list[dict[str, Any]] | Exception
"""The batches of one request, or its error."""
Connect = Callable[[ConnectionLost | None], Transport]
"""Makes a connection. It is told how the previous one was lost, if it was."""

_MAX_LOSSES = 20
"""Connections lost in a row. Without a limit, a daemon that dies of a request is asked for ever."""


@dataclasses.dataclass(slots=True, eq=False)
class PendingRequest:
    """A read whose answer has not been taken. Once submitted, only its queue changes it."""

    read: Read
    sizes: Sequence[int]
    """Those of the batches that its samples are cut into."""
    leases: Sequence[Lease] = ()
    """The leases that the daemon must know before it gets the read."""
    id: int = 0
    """The read's id on the current connection, or 0 while it has not been sent there."""
    answer: PackedBatch | Answer | None = None


class _ConnectionState:
    """What a queue knows about its current connection. The queue drops the two together."""

    def __init__(self, transport: Transport) -> None:
        self.transport, self.slots = transport, SlotTracker()
        self.last_id = 0
        self.last_lease = -1
        """The number of the latest lease that was sent."""
        self.last_slotted = 0
        """The id of the latest read that the daemon has given a slot."""
        self.max_bundle = 1


class RequestQueue:
    """Pending requests, answered in order. A dataset and a loader have their own."""

    def __init__(self, connect: Connect) -> None:
        self.pending: deque[PendingRequest] = deque()
        """Oldest first. Those that were sent come before the others, with consecutive ids."""
        self.started = NOT_STARTED
        """The latest daemon's advice on how far to prefetch."""
        self.reconnects = 0
        self.closed = False
        self._connect = connect
        self._state: _ConnectionState | None = None
        self._lost: ConnectionLost | None = None

    @property
    def connected(self) -> bool:
        return self._state is not None and self._state.transport.usable

    @property
    def max_bundle(self) -> int:
        """The most batches that the daemon allows in one request at present."""
        return self._state.max_bundle if self._state else 1

    @property
    def has_answer(self) -> bool:
        """Whether the oldest request's answer has been received."""
        return bool(self.pending) and self.pending[0].answer is not None

    def connect(self) -> None:
        """Connects now. Otherwise the first call that needs a connection makes it."""
        self._retrying(lambda _: None)

    def ask(self, request: messages.Request, kind: type[R]) -> R:
        """The reply to a message other than a read."""
        return self._retrying(lambda state: ask(state.transport, request, kind))

    def ask_in_turn(self, requests: Sequence[messages.Request], kind: type[R]) -> R:
        """The reply to the last of some messages, all of which one session must get."""
        return self._retrying(
            lambda state: [ask(state.transport, one, kind) for one in requests][-1]
        )

    def submit(self, request: PendingRequest) -> None:
        """Adds a request, which the next `wait`, `take` or `catch_up` sends."""
        self.pending.append(request)

    def wait(self, block: bool = True) -> bool:
        """Sends and receives until the oldest request has its answer, or until it would wait."""
        return self._retrying(lambda state: self._await_oldest(state, block))

    def take(self) -> Answer:
        """Waits for the oldest request's answer, and removes that request."""
        return self._retrying(self._take)

    def catch_up(self) -> None:
        """Receives, unpacks and sends all that it can without waiting, to speed up later takes."""
        if self._state and self.connected:
            self._attempt(self._state, self._catch_up)

    def cancel(self) -> None:
        """Withdraws all pending requests and all leases."""
        if self._state and self.connected:
            self._attempt(self._state, self._cancel)
        self.pending.clear()

    def close(self) -> None:
        self.closed = True
        self._disconnect(bye=True)

    def _retrying(self, action: Callable[[_ConnectionState], T]) -> T:
        """Calls the action, and calls it again on a new connection whenever one is lost."""
        for _ in range(_MAX_LOSSES):
            if self.closed:
                raise ValueError("the dataset or loader is closed")
            state = self._state
            if not (state and state.transport.usable):
                state = self._reconnect()
            if result := self._attempt(state, action):
                return result[0]
        assert state
        raise ServerUnavailable(
            f"the connection to {state.transport} was lost {_MAX_LOSSES} times in a row "
            f"({self._lost}); see the server's output for why it fails"
        )

    def _attempt(
        self, state: _ConnectionState, action: Callable[[_ConnectionState], T]
    ) -> tuple[T] | None:
        """The action's result in a tuple, or None if the connection was lost."""
        try:
            return (action(state),)
        except ConnectionLost as lost:
            self._disconnect()
            self._lost = lost.with_traceback(None)
            self.reconnects += 1
            return None
        except BaseException:
            # The action may have stopped between any two lines, so its state cannot be trusted.
            self._disconnect()
            raise

    def _reconnect(self) -> _ConnectionState:
        self._disconnect()
        lost, self._lost = self._lost, None
        transport = self._connect(lost)
        self.started = transport.started
        self._state = _ConnectionState(transport)
        return self._state

    def _disconnect(self, bye: bool = False) -> None:
        state, self._state = self._state, None
        if state:
            state.transport.close(bye)
        for request in self.pending:
            request.id, request.answer = 0, None

    def _take(self, state: _ConnectionState) -> Answer:
        self._await_oldest(state, block=True)
        request = self.pending[0]
        answer = request.answer
        assert answer is not None
        if isinstance(answer, PackedBatch):
            answer = state.slots.unpack(answer, request.sizes)
        self.pending.popleft()
        return answer

    def _await_oldest(self, state: _ConnectionState, block: bool) -> bool:
        """Receives until the oldest request has its answer. False if it stopped short of that."""
        if not self.pending[-1].id:
            self._flush(state)
        while self.pending[0].answer is None:
            if not state.transport.ready():
                self._flush(state)  # The daemon may need a freed slot to make this batch.
                if not block:
                    return False
            self._receive(state)
        return True

    def _catch_up(self, state: _ConnectionState) -> None:
        while self.pending and self.pending[0].id and state.transport.ready():
            self._receive(state)
        for request in self.pending:
            answer = request.answer
            if answer is None:
                break
            if isinstance(answer, PackedBatch):
                # By the time of its turn, the trainer may have made room to view this batch.
                if state.slots.must_copy(answer):
                    break
                request.answer = state.slots.unpack(answer, request.sizes)
        self._flush(state)

    def _flush(self, state: _ConnectionState) -> None:
        """Sends the requests that have not been sent, and gives back the slots that are unused."""
        if self.pending and 0 < self.pending[-1].id <= state.last_slotted:
            return  # Every request has its slot, so the unused ones can wait for the next read.
        transport, (free, retired) = state.transport, state.slots.collect_unused()
        unsent = list(itertools.takewhile(lambda request: not request.id, reversed(self.pending)))
        for request in reversed(unsent):
            for lease in request.leases:
                if lease.number > state.last_lease:
                    state.last_lease = lease.number
                    transport.send(lease)
            request.id = state.last_id = state.last_id + 1
            waited = transport.report_wait()
            transport.send(
                msgspec.structs.replace(request.read, id=request.id, free=free, waited=waited)
            )
            free = ()
        if free or retired:
            transport.send(messages.Release(free, retired))

    def _receive(self, state: _ConnectionState) -> None:
        """Receives one reply, and stores it with its request if it answers one."""
        reply, buffer = state.transport.receive()
        if isinstance(reply, Batch):
            state.last_slotted, state.max_bundle = reply.slotted, reply.bundle
            if request := self._request_with(reply.id, state):
                request.answer = PackedBatch(reply, buffer)
            else:
                state.slots.free(reply.slot)
        elif isinstance(reply, Failure):
            if not reply.id:
                raise reply.exception()
            if request := self._request_with(reply.id, state):
                request.answer = reply.exception()
        elif isinstance(reply, messages.Notice):
            warn(reply.warning)

    def _request_with(self, id: int, state: _ConnectionState) -> PendingRequest | None:
        """None for a request that was cancelled while its answer was on the way."""
        first = self.pending[0].id
        return self.pending[id - first] if first <= id <= state.last_id else None

    def _cancel(self, state: _ConnectionState) -> None:
        for request in self.pending:
            if isinstance(request.answer, PackedBatch):
                state.slots.free(request.answer.batch.slot)
        self.pending.clear()
        state.last_lease = -1
        state.transport.send(messages.Cancel())
