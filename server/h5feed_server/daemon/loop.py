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


class Loop:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        """Each key's data is what to call."""
        self._sockets: list[tuple[zmq.Socket[bytes], Callable[[], None]]] = []
        self._posted: deque[Callable[[], object]] = deque()
        self._bell, self.ringer = socket.socketpair()
        self.ringer.setblocking(False)
        self.selector.register(self._bell, selectors.EVENT_READ, self._run_posted)

    def watch(self, watched: zmq.Socket[bytes], receive: Callable[[], None]) -> None:
        self.selector.register(watched.fileno(), selectors.EVENT_READ, lambda: None)
        self._sockets.append((watched, receive))

    def post(self, call: Callable[[], object]) -> None:
        """Has the dispatcher make the call. Any thread and any signal handler may use this."""
        self._posted.append(call)
        with contextlib.suppress(BlockingIOError):
            self.ringer.send(b"\0")

    def turn(self, timeout: float) -> None:
        # ZeroMQ's descriptor signals edges, and any send may have swallowed one.
        for watched, _ in self._sockets:
            if watched.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                timeout = 0
        for key, _ in self.selector.select(timeout):
            key.data()
        for watched, receive in self._sockets:
            for _ in range(_BURST):
                if not watched.get(_EVENTS) & _READABLE:  # type: ignore[operator]
                    break
                receive()

    def _run_posted(self) -> None:
        self._bell.recv(4096)
        while self._posted:
            self._posted.popleft()()
