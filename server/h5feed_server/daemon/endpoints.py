"""The sockets that clients reach. No send here ever waits, so no client can stall the daemon."""

import contextlib
import os
import secrets
import selectors
import socket
from collections.abc import Callable, Iterable

import zmq

from h5feed_protocol import codec, limits
from h5feed_protocol.addresses import NONCE_BYTES, SLOT_NUMBER, Remote
from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Batch, Reply
from h5feed_server.daemon.access import Authenticator, resolved
from h5feed_server.daemon.claim import Claim
from h5feed_server.daemon.loop import WatchedSocket

_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)
_UNREAD_REPLIES, _UNREAD_REQUESTS = 4 * limits.MAX_PREFETCH, 16
_UNACKNOWLEDGED_MS = 60_000


class RouterSocket(WatchedSocket):
    """Serves either local addresses or TCP ones, since only the latter ask for a token."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        remote: bool,
        receive: Callable[["RouterSocket"], None],
    ) -> None:
        super().__init__(context.socket(zmq.ROUTER), lambda: receive(self))
        self.remote = remote
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self.socket.setsockopt(zmq.MAXMSGSIZE, limits.MAX_MESSAGE)
        self.socket.setsockopt(zmq.SNDHWM, _UNREAD_REPLIES)
        self.socket.setsockopt(zmq.RCVHWM, _UNREAD_REQUESTS)

    def adopt(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self.socket.setsockopt(zmq.USE_FD, os.dup(claim.messages.fileno()))
            self.socket.bind(str(claim.address))

    def bind(self, wanted: Iterable[Remote], authenticator: Authenticator | None) -> list[Remote]:
        """Returns the addresses, with the port that the system chose for any port 0."""
        if authenticator:
            authenticator.guard(self.socket)
        self.socket.setsockopt(zmq.TCP_MAXRT, _UNACKNOWLEDGED_MS)
        self.socket.setsockopt(zmq.BACKLOG, socket.SOMAXCONN)
        bound = []
        for address in wanted:
            numeric = resolved(address)
            self.socket.setsockopt(zmq.IPV6, ":" in numeric.host)
            try:
                self.socket.bind(str(numeric))
            except zmq.ZMQError as error:
                raise ConfigError(
                    f"cannot listen at {address}: {os.strerror(error.errno or 0)}; stop what uses "
                    "that port, or choose another address with --listen"
                ) from None
            port = self.socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2]
            bound.append(Remote(address.host, int(port)))
        return bound

    def receive(self) -> tuple[bytes, bytes]:
        """A peer's name and its message. One of several frames counts as empty."""
        peer, frame = self.socket.recv(), self.socket.recv(copy=False)
        if not frame.more:
            return peer, frame.bytes
        while self.socket.recv(copy=False).more:
            pass
        return peer, b""

    def send(self, peer: bytes, reply: Reply, payload: Bytes | None = None) -> bool:
        """False where the peer is gone, or has long ceased to read."""
        data = (codec.pack_quickly if type(reply) is Batch else codec.pack)(reply)
        self.needs_poll = True
        try:
            self.socket.send(peer, _MORE)
        except zmq.ZMQError:
            return False
        self.socket.send(data, _NOW if payload is None else _MORE)
        if payload is not None:
            self.socket.send(payload.data, _NOW, copy=False)
        return True


class SlotSocket:
    """A local client's second connection. It carries slots, and its end is the client's end."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.nonce = secrets.token_bytes(NONCE_BYTES)
        self.on_end: Callable[[], None] | None = None
        """Set by the one session that has shown the nonce."""

    def pass_slot(self, number: int, descriptor: int) -> bool:
        try:
            socket.send_fds(self.socket, [SLOT_NUMBER.pack(number)], [descriptor])
        except OSError:
            return False
        return True


class SlotSockets:
    """Accepts local clients' slot sockets, and notices when they close."""

    def __init__(
        self, claims: Iterable[Claim], selector: selectors.BaseSelector, most: int
    ) -> None:
        self.by_nonce: dict[bytes, SlotSocket] = {}
        self._selector, self._most = selector, most
        for claim in claims:
            selector.register(claim.slots, selectors.EVENT_READ, lambda c=claim: self._accept(c))

    def close(self, slot_socket: SlotSocket) -> None:
        if self.by_nonce.pop(slot_socket.nonce, None):
            self._selector.unregister(slot_socket.socket)
            slot_socket.socket.close()
            if slot_socket.on_end:
                slot_socket.on_end()

    def _accept(self, claim: Claim) -> None:
        with contextlib.suppress(OSError):
            slot_socket = SlotSocket(claim.slots.accept()[0])
            if len(self.by_nonce) >= self._most:
                slot_socket.socket.close()
                return
            slot_socket.socket.setblocking(False)
            # Each descriptor that waits to be read takes most of a kilobyte of this.
            slot_socket.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 19)
            slot_socket.socket.send(slot_socket.nonce)
            self.by_nonce[slot_socket.nonce] = slot_socket
            self._selector.register(
                slot_socket.socket, selectors.EVENT_READ, lambda: self.close(slot_socket)
            )
