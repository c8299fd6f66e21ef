"""The sockets to one daemon: ZeroMQ's for messages, and on a local address one for slots.

A link never recovers. Whoever catches `ConnectionLost` makes another.
"""

import contextlib
import logging
import math
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import parse_monitor_message

from h5feed._net.slots import SlotMapping
from h5feed._net.target import DaemonTarget
from h5feed._net.transport import NOT_STARTED, ConnectionLost, ask
from h5feed._ranks import this_trainer
from h5feed_protocol import addresses, codec, credentials, limits, messages
from h5feed_protocol.addresses import Address, Local, Remote
from h5feed_protocol.errors import AuthError, ProtocolError
from h5feed_protocol.messages import Reply, Request
from h5feed_protocol.text import printable, size

log = logging.getLogger("h5feed")

NOTHING_LISTENS = "nothing listens there"

_NOW, _EVENTS, _READABLE = int(zmq.DONTWAIT), int(zmq.EVENTS), int(zmq.POLLIN)
_MORE = int(zmq.RCVMORE)
_DESCRIPTOR = struct.Struct("i")
_decode_batch = codec.quick_decoder(messages.Batch | messages.Dropped)
PING_EVERY = 0.5
_PROGRESS_EVERY = 5.0
_BYE_WITHIN_MS = 100
_UNACKNOWLEDGED_MS = 5000
"""TCP would otherwise retry a cut link ever more rarely, and be late to find it mended."""
_NEVER_MS = 1 << 29
"""The interval of ZeroMQ's own reconnects. Their events would fill an idle monitor's queue, which
blocks every socket of the process. With -1 a failed connect would give no event at all."""
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED

_contexts: dict[int, zmq.Context[zmq.Socket[bytes]]] = {}
"""One for each process id. A child keeps its parent's, since closing that harms the parent."""
_connections: "weakref.WeakSet[Link]" = weakref.WeakSet()
_inherited: list["Link"] = []
"""In a forked child, the parent's connections. They are kept so that nothing closes them."""


class Login(NamedTuple):
    """How a client presents itself over TCP: one of ZeroMQ's mechanisms, and the token for it."""

    mechanism: bytes = b"NULL"
    token: str = ""


class HandshakeClosed(ConnectionLost):
    """The other side hung up in the handshake. A client with the wrong CURVE key sees no more."""


class HandshakeRefused(HandshakeClosed):
    """The other side has refused the credentials, or uses another security mechanism."""


class Link:
    """The `Transport` over real sockets. It owns them, and the mappings of its open slots."""

    def __init__(
        self,
        address: Address,
        endpoint: Address,
        target: DaemonTarget,
        login: Login,
        time_left: float,
        abandoned: Callable[[], bool] | None = None,
    ) -> None:
        """Connects within `time_left`. `endpoint` is the address with its host name resolved.

        A wait ends early once `abandoned` gives True.
        """
        self.address, self.usable, self.abandoned = address, True, abandoned
        self.started, self._has_reply = NOT_STARTED, False
        self.silence = 0.0
        """Seconds of waiting since the daemon last sent anything."""
        self._unreported_wait = self._since_ping = 0.0
        self._progress_due = math.inf
        """When to say how far the daemon has come, if nothing but pongs arrives until then."""
        self._mappings: dict[int, SlotMapping] = {}
        timeout = target.timeout / len(target.addresses)
        self._timeout = min(timeout, time_left)
        """Seconds of silence after which the daemon counts as lost."""
        self.ping_interval = min(PING_EVERY, self._timeout / 4)
        self._poller = zmq.Poller()
        self._sockets: list[zmq.Socket[bytes] | socket.socket] = []
        self._close_sockets = weakref.finalize(self, _close, self._sockets, os.getpid())
        self._monitor: zmq.Socket[bytes] | None = None
        self._slot_socket: socket.socket | None = None
        _connections.add(self)
        try:
            nonce = self._open_slot_socket(address) if isinstance(address, Local) else b""
            self._socket = self._open_socket(endpoint, login)
            hello = messages.Hello(messages.VERSION, nonce, this_trainer())
            version = ask(self, hello, messages.Welcome).version
            if version != messages.VERSION:
                raise messages.version_mismatch(messages.VERSION, version)
        except BaseException:
            self.close()
            raise
        self._timeout = timeout

    def __str__(self) -> str:
        return printable(self.address)

    def send(self, request: Request) -> None:
        data = (codec.pack_quickly if type(request) is messages.Read else codec.pack)(request)
        if len(data) > limits.MAX_MESSAGE:
            raise ValueError(
                f"a request takes {size(len(data))}, and the limit is {size(limits.MAX_MESSAGE)}; "
                "if a transform holds large arrays, let it load them from a file"
            )
        try:
            self._socket.send(data, _NOW)
        except zmq.Again:
            raise self._diagnose_loss() from None

    def ready(self) -> bool:
        # Asking takes two system calls, and a reply that is there stays until it is received.
        self._has_reply = self._has_reply or bool(self._socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]
        return self._has_reply

    @property
    def watched(self) -> list[tuple[Any, int]]:
        """The sockets and events to poll for, where several connections are waited for at once."""
        return self._poller.sockets

    def waited(self, seconds: float) -> None:
        """Notes a wait without a reply, and pings the daemon. Raises ConnectionLost where due."""
        # The bound leaves out any time for which this process was suspended.
        seconds = min(seconds, 2 * self.ping_interval)
        self._unreported_wait += seconds
        self.silence, self._since_ping = self.silence + seconds, self._since_ping + seconds
        ended = self._poller.poll(0)
        if self.ready():
            return
        if ended:
            raise self._diagnose_loss(self.silence)
        if self.silence >= self._timeout:
            raise ConnectionLost("it does not answer", self.silence)
        if min(self.silence, self._since_ping) >= 0.9 * self.ping_interval:
            self._since_ping = 0.0
            self.send(messages.Ping(self.report_wait()))

    def receive(self) -> tuple[Reply, SlotMapping | zmq.Frame | None]:
        """Waits for the next reply. A batch comes with its slot's mapping, or with its frame."""
        if not self.ready():
            self._wait()
        self.silence, self._has_reply = 0.0, False
        # The header is received as bytes, since a Frame's finaliser can swallow a Ctrl-C.
        header = self._socket.recv(_NOW)
        payload = self._socket.recv(_NOW, copy=False) if self._socket.get(_MORE) else None
        if payload is not None and payload.more:
            raise ProtocolError("a reply has more than two frames")
        reply = _decode_batch(header) or messages.decode_reply(header)
        if isinstance(reply, messages.Unknown):
            raise ConnectionLost("it has been restarted")
        if isinstance(reply, messages.Pong):
            self._show_progress(reply.progress)
        else:
            self._progress_due = math.inf
        if payload is None and isinstance(reply, messages.Batch):
            return reply, self._mapping(reply.slot)
        if isinstance(reply, messages.Dropped):
            self._mappings.pop(reply.slot, None)
        return reply, payload

    def report_wait(self) -> int:
        waited, self._unreported_wait = self._unreported_wait, 0.0
        return int(1e6 * waited)

    def close(self, bye: bool = False) -> None:
        # A local daemon sees the slot socket close. A remote one would find out only later.
        if bye and self.usable and isinstance(self.address, Remote):
            with contextlib.suppress(zmq.ZMQError):
                self._socket.setsockopt(zmq.LINGER, _BYE_WITHIN_MS)
                self._socket.send(codec.pack(messages.Bye()), _NOW)
        self._close_sockets()
        self._mappings.clear()

    def _show_progress(self, progress: str) -> None:
        now = time.monotonic()
        if self._progress_due == math.inf:
            self._progress_due = now + _PROGRESS_EVERY / 2
        if progress and now >= self._progress_due:
            log.warning("h5feed: %s", printable(progress[:2000]))
            self._progress_due = now + _PROGRESS_EVERY

    def _mapping(self, slot: int) -> SlotMapping:
        while slot not in self._mappings:
            number, descriptor = self._receive_slot()
            try:
                self._mappings[number] = SlotMapping.of_descriptor(descriptor)
            finally:
                os.close(descriptor)
        return self._mappings[slot]

    def _receive_slot(self) -> tuple[int, int]:
        """A slot's number and descriptor, which the daemon sends before the slot's first batch."""
        if not self._slot_socket:
            raise ProtocolError("a batch came without its frame")
        try:
            # `socket.recv_fds` drops its flags, so a child could inherit the slot.
            data, control, flags, _ = self._slot_socket.recvmsg(
                addresses.SLOT_NUMBER.size,
                socket.CMSG_LEN(_DESCRIPTOR.size),
                socket.MSG_CMSG_CLOEXEC,
            )
        except BlockingIOError:
            raise ProtocolError("a batch came without its slot") from None
        except ConnectionError:
            raise ConnectionLost("it has gone") from None
        if flags & socket.MSG_CTRUNC:
            raise OSError("this process has too many open files; raise `ulimit -n`")
        if len(data) != addresses.SLOT_NUMBER.size or not control:
            raise ConnectionLost("it has gone")
        return addresses.SLOT_NUMBER.unpack(data)[0], _DESCRIPTOR.unpack(control[0][2])[0]

    def _wait(self) -> None:
        """Waits until a reply can be read, and pings the daemon meanwhile."""
        while True:
            self._check_wanted()
            began = time.monotonic()
            events = self._poller.poll(max(int(1000 * self.ping_interval), 1))
            if events and events[0][0] is self._socket:
                self._unreported_wait += min(time.monotonic() - began, 2 * self.ping_interval)
                return
            self.waited(time.monotonic() - began)
            if self.ready():
                return

    def _check_wanted(self) -> None:
        if self.abandoned and self.abandoned():
            raise ConnectionLost("it is no longer wanted")

    def _diagnose_loss(self, silence: float = 0.0) -> ConnectionLost:
        """Asks the socket's monitor, which only TCP has, why the connection has ended."""
        if not (self._monitor and self._monitor.poll(100)):
            return ConnectionLost("it has gone", silence)
        event = parse_monitor_message(self._monitor.recv_multipart())["event"]
        if event & _REFUSALS:
            return HandshakeRefused("it hangs up", silence)
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            return HandshakeClosed("it hangs up", silence)
        gone = event == zmq.EVENT_DISCONNECTED
        return ConnectionLost("it has gone" if gone else NOTHING_LISTENS, silence)

    def _open_slot_socket(self, address: Local) -> bytes:
        """Returns the nonce, by which the daemon pairs this socket with ZeroMQ's."""
        self._slot_socket = own = socket.socket(socket.AF_UNIX)
        self._sockets.append(own)
        own.settimeout(self.ping_interval)
        try:
            if (folder := address.path.parent) == addresses.user_folder():
                addresses.check_private(folder, folder.lstat())
            own.connect(address.slot_path)
            for _ in range(round(min(self._timeout / self.ping_interval, 1e9))):
                self._check_wanted()
                with contextlib.suppress(TimeoutError):
                    nonce = own.recv(addresses.NONCE_BYTES)
                    break
            else:
                raise ConnectionLost("it does not answer", self._timeout)
        except PermissionError:
            raise AuthError(
                f"you may not use {printable(address)}; run as the daemon's user, or join its "
                'group and have it set socket_mode = "660"'
            ) from None
        except OSError:
            raise ConnectionLost(NOTHING_LISTENS) from None
        if len(nonce) != addresses.NONCE_BYTES:
            raise ConnectionLost("it has gone, or has too many clients")
        own.setblocking(False)
        return nonce

    def _open_socket(self, endpoint: Address, login: Login) -> zmq.Socket[bytes]:
        if os.getpid() not in _contexts:
            _contexts[os.getpid()] = context = zmq.Context()
            context.set(zmq.MAX_SOCKETS, 1 << 14)
        dealer = _contexts[os.getpid()].socket(zmq.DEALER)
        self._sockets.append(dealer)
        for option in (zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM):
            dealer.setsockopt(option, 0)
        dealer.setsockopt(zmq.RECONNECT_IVL, _NEVER_MS)
        self._poller.register(dealer, zmq.POLLIN)
        if isinstance(endpoint, Remote):
            _authenticate(dealer, login)
            dealer.setsockopt(zmq.IPV6, ":" in endpoint.host)
            dealer.setsockopt(zmq.TCP_MAXRT, _UNACKNOWLEDGED_MS)
            dealer.setsockopt(zmq.CONNECT_TIMEOUT, _UNACKNOWLEDGED_MS)
            events = _REFUSALS | _ENDINGS | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            name = f"inproc://monitor-{os.urandom(8).hex()}"
            self._monitor = dealer.get_monitor_socket(events, name)
            self._sockets.append(self._monitor)
            self._poller.register(self._monitor, zmq.POLLIN)
        elif self._slot_socket:
            # Descriptors make the slot socket readable, so only its closing counts as an event.
            self._poller.register(self._slot_socket.fileno(), zmq.POLLERR)
        try:
            dealer.connect(str(endpoint))
        except zmq.ZMQError as error:
            raise ValueError(f"{printable(self.address)} is not an address: {error}") from None
        return dealer


def _authenticate(dealer: zmq.Socket[bytes], login: Login) -> None:
    if login.mechanism == b"CURVE":
        own = credentials.client_keys(login.token)
        dealer.setsockopt(zmq.CURVE_SERVERKEY, credentials.server_keys(login.token).public)
        dealer.setsockopt(zmq.CURVE_PUBLICKEY, own.public)
        dealer.setsockopt(zmq.CURVE_SECRETKEY, own.secret)
    elif login.mechanism == b"PLAIN":
        dealer.setsockopt(zmq.PLAIN_USERNAME, credentials.USER)
        dealer.setsockopt(zmq.PLAIN_PASSWORD, credentials.password(login.token))


def _close(sockets: list[zmq.Socket[bytes] | socket.socket], owner: int) -> None:
    if os.getpid() == owner:
        if len(sockets) == 2 and isinstance(sockets[0], zmq.Socket):
            # A monitor without a reader would block ZeroMQ's thread at its next event.
            sockets[0].monitor(None, 0)
        for opened in sockets:
            opened.close()


def _disown_after_fork() -> None:
    """Runs in the child, whose copy of a slot socket would keep the parent's session alive."""
    for connection in _connections:
        connection.usable = False
        connection._mappings.clear()
        if connection._slot_socket:
            connection._slot_socket.close()
    _inherited.extend(_connections)
    _connections.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
