"""Pickled messages, some with a descriptor, over a Unix stream socket.

On a non-blocking socket neither direction ever waits, so a frozen peer stalls only itself.
"""

import os
import pickle
import socket
from collections import deque
from typing import Any

_HEADER = 8
_READ = 1 << 16


class Pipe:
    """One end of the connection between the dispatcher and a worker."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.descriptors: deque[int] = deque()
        """Those received, in the order of their messages."""
        self._received = bytearray()
        self._unsent: deque[tuple[bytearray, int | None]] = deque()

    def send(self, message: object, descriptor: int | None = None) -> bool:
        self.put(message, descriptor)
        return self.flush()

    def put(self, message: object, descriptor: int | None = None) -> None:
        """Leaves the message for `flush`, which writes as many at a time as it can."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if descriptor is not None or not self._unsent:
            self._unsent.append((bytearray(), None if descriptor is None else os.dup(descriptor)))
        unsent = self._unsent[-1][0]
        unsent += len(data).to_bytes(_HEADER)
        unsent += data

    def flush(self) -> bool:
        """Returns whether everything has gone out. If not, call it again when there is room."""
        while self._unsent:
            data, descriptor = self._unsent[0]
            try:
                if descriptor is None:
                    sent = self.socket.send(data)
                else:
                    sent = socket.send_fds(self.socket, [data], [descriptor])
                    os.close(descriptor)
            except ConnectionError:
                return True  # The reading side reports the end.
            except OSError:  # The socket is full, or too many descriptors are in flight.
                return False
            if sent < len(data):
                del data[:sent]
                self._unsent[0] = data, None
            else:
                self._unsent.popleft()
        return True

    def receive(self, with_descriptors: bool = False) -> list[Any]:
        """The messages that one read completes. Raises EOFError when the peer is gone."""
        try:
            if with_descriptors:
                data, descriptors, _, _ = socket.recv_fds(self.socket, _READ, 4)
                self.descriptors.extend(descriptors)
            else:
                data = self.socket.recv(_READ)
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        received, messages = self._received, []
        received += data
        while len(received) >= (end := _HEADER + int.from_bytes(received[:_HEADER])):
            messages.append(pickle.loads(received[_HEADER:end]))
            del received[:end]
        return messages

    def close(self) -> None:
        self.socket.close()
        while self._unsent:
            if (descriptor := self._unsent.pop()[1]) is not None:
                os.close(descriptor)
