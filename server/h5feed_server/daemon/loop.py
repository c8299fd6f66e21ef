"""Waits on descriptors and ZeroMQ sockets together, and takes calls from other threads."""

import contextlib
import selectors
import socket
from collections import deque
from collections.abc import Callable

import zmq

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)
_BURST = 32
"""Messages that one socket may deliver before the workers are heard again."""


class WatchedSocket:
    """A ZeroMQ socket. Its descriptor signals edges, and any send may swallow one."""

    def __init__(self, socket: zmq.Socket[bytes], receive: Callable[[], None]) -> None:
        self.socket, self._receive = socket, receive
        self.needs_poll = True
        """Whether it must be asked for messages before the loop sleeps. A send sets this."""

    def drain(self) -> bool:
        received = 0
        while received < _BURST and self.socket.get(_EVENTS) & _READABLE:  # type: ignore[operator]
            self._receive()
            received += 1
        self.needs_poll = received == _BURST
        return bool(received)


class Loop:
    """The dispatcher's event loop."""

    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        """Each key's data is what to call."""
        self._watched: list[WatchedSocket] = []
        self._posted: deque[Callable[[], object]] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self.selector.register(self._wake_reader, selectors.EVENT_READ, self._run_posted)

    def watch(self, watched: WatchedSocket) -> None:
        self.selector.register(watched.socket.fileno(), selectors.EVENT_READ, watched.drain)
        self._watched.append(watched)

    def post(self, call: Callable[[], object]) -> None:
        """Has the dispatcher make the call. Any thread and any signal handler may use this."""
        self._posted.append(call)
        with contextlib.suppress(BlockingIOError):
            self._wake_writer.send(b"\0")

    def turn(self, timeout: float) -> None:
        if self._drain():
            timeout = 0
        for key, _ in self.selector.select(timeout):
            key.data()

    def _drain(self) -> bool:
        """Whether any socket had a message."""
        received = False
        for watched in self._watched:
            received |= watched.needs_poll and watched.drain()
        return received

    def _run_posted(self) -> None:
        self._wake_reader.recv(4096)
        while self._posted:
            self._posted.popleft()()
