"""One connection to one daemon. It never recovers: whoever meets `Lost` makes another."""

import contextlib
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

import zmq
from zmq.utils.monitor import parse_monitor_message

from h5feed._target import Target
from h5feed_protocol import addresses, codec, credentials, limits, messages
from h5feed_protocol.addresses import Address, Local, Remote
from h5feed_protocol.errors import AuthError, ProtocolError
from h5feed_protocol.messages import Reply, Request
from h5feed_protocol.text import printable, size

R = TypeVar("R", bound=Reply)

_NOW, _EVENTS, _READABLE = int(zmq.DONTWAIT), int(zmq.EVENTS), int(zmq.POLLIN)
_MORE = int(zmq.RCVMORE)
_DESCRIPTOR = struct.Struct("i")
_PING_EVERY = 0.5
_BYE_WITHIN_MS = 100
_UNACKNOWLEDGED_MS = 5000
"""TCP would otherwise retry a cut link ever more rarely, and be late to find it mended."""
_NEVER_MS = 1 << 29
"""For ZeroMQ's own reconnects. On an idle link their events would fill the monitor's queue, which
blocks every socket of the process. With -1 a failed connect would give no event at all."""
_REFUSALS = zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_ENDINGS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED

_contexts: dict[int, zmq.Context[zmq.Socket[bytes]]] = {}
"""By process. A child keeps its parent's, since closing one there would harm the parent."""
_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_inherited: list["Link"] = []


class Lost(Exception):
    """The daemon is not there, or no longer."""

    def __init__(self, reason: str, silence: float = 0.0) -> None:
        super().__init__(reason)
        self.silence = silence


class HungUp(Lost):
    """During the handshake. That is all that a client with the wrong CURVE key gets to see."""


class Refused(HungUp):
    """And the other side has said so, or does not speak as this client does."""


class Link:
    def __init__(self, address: Address, target: Target, time_left: float) -> None:
        self.address, self.usable = address, True
        self.unreported = 0.0
        """Seconds of waiting that the daemon has not been told of."""
        patience = target.timeout / len(target.addresses)
        self._patience = min(patience, time_left)
        self._interval = min(_PING_EVERY, self._patience / 4)
        self._poller = zmq.Poller()
        self._sockets: list[zmq.Socket[bytes] | socket.socket] = []
        self.close = weakref.finalize(self, _close, self._sockets, os.getpid())
        self._monitor: zmq.Socket[bytes] | None = None
        self._slot_socket: socket.socket | None = None
        _links.add(self)
        try:
            nonce = self._open_slot_socket(address) if isinstance(address, Local) else b""
            self._socket = self._open_socket(target)
            version = self.ask(messages.Hello(messages.VERSION, nonce), messages.Welcome).version
            if version != messages.VERSION:
                raise messages.version_mismatch(messages.VERSION, version)
        except BaseException:
            self.close()
            raise
        self._patience = patience

    def send(self, request: Request) -> None:
        data = codec.pack(request)
        if len(data) > limits.MAX_MESSAGE:
            raise ValueError(
                f"a request takes {size(len(data))}, and the limit is {size(limits.MAX_MESSAGE)}; "
                "if a transform holds large arrays, let it load them from a file"
            )
        try:
            self._socket.send(data, _NOW)
        except zmq.Again:
            raise self._cause() from None

    def ask(self, request: Request, kind: type[R], drop: Callable[[int], None] | None = None) -> R:
        """For when nothing else is under way."""
        self.send(request)
        while True:
            reply = self.receive()[0]
            if isinstance(reply, kind):
                return reply
            if isinstance(reply, messages.Failure):
                raise reply.exception()
            if drop and isinstance(reply, messages.Dropped):
                drop(reply.slot)

    def say_bye(self) -> None:
        """A local daemon sees the slot socket close. A remote one would find out only later."""
        if isinstance(self.address, Remote):
            with contextlib.suppress(zmq.ZMQError):
                self._socket.setsockopt(zmq.LINGER, _BYE_WITHIN_MS)
                self._socket.send(codec.pack(messages.Bye()), _NOW)

    def ready(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]

    def receive(
        self, before_waiting: Callable[[], None] | None = None
    ) -> tuple[Reply, zmq.Frame | None]:
        """The next reply, and the frame that came with it."""
        if not self.ready():
            if before_waiting:
                before_waiting()
            self._wait()
        header = self._socket.recv(_NOW)  # No Frame, whose finaliser can swallow a Ctrl-C.
        payload = self._socket.recv(_NOW, copy=False) if self._socket.get(_MORE) else None
        if payload is not None and payload.more:
            raise ProtocolError("a reply has more than two frames")
        reply = messages.decode_reply(header)
        if isinstance(reply, messages.Unknown):
            raise Lost("it has been restarted")
        return reply, payload

    def receive_slot(self) -> tuple[int, int]:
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
            raise Lost("it has gone") from None
        if flags & socket.MSG_CTRUNC:
            raise OSError("this process has too many open files; raise `ulimit -n`")
        if len(data) != addresses.SLOT_NUMBER.size or not control:
            raise Lost("it has gone")
        return addresses.SLOT_NUMBER.unpack(data)[0], _DESCRIPTOR.unpack(control[0][2])[0]

    def _wait(self) -> None:
        silence = 0.0
        while True:
            began = time.monotonic()
            events = self._poller.poll(max(int(1000 * self._interval), 1))
            elapsed = min(time.monotonic() - began, 2 * self._interval)
            self.unreported += elapsed
            if events:
                if events[0][0] is self._socket or self.ready():
                    return
                raise self._cause(silence + elapsed)
            # Counted in intervals, so that the time for which this process is suspended is not.
            silence += elapsed
            if silence >= self._patience:
                raise Lost("it does not answer", silence)
            self.send(messages.Ping(self.report_wait()))

    def report_wait(self) -> int:
        waited, self.unreported = self.unreported, 0.0
        return int(1e6 * waited)

    def _cause(self, silence: float = 0.0) -> Lost:
        if not (self._monitor and self._monitor.poll(100)):
            return Lost("it has gone", silence)
        event = parse_monitor_message(self._monitor.recv_multipart())["event"]
        if event & _REFUSALS:
            return Refused("it hangs up", silence)
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL:
            return HungUp("it hangs up", silence)
        gone = event == zmq.EVENT_DISCONNECTED
        return Lost("it has gone" if gone else "nothing listens there", silence)

    def _open_slot_socket(self, address: Local) -> bytes:
        self._slot_socket = own = socket.socket(socket.AF_UNIX)
        self._sockets.append(own)
        own.settimeout(self._interval)
        try:
            if (folder := address.path.parent) == addresses.user_folder():
                addresses.check_private(folder, folder.lstat())
            own.connect(address.slot_path)
            for _ in range(round(min(self._patience / self._interval, 1e9))):
                with contextlib.suppress(TimeoutError):
                    nonce = own.recv(addresses.NONCE_BYTES)
                    break
            else:
                raise Lost("it does not answer", self._patience)
        except PermissionError:
            raise AuthError(
                f"you may not use {printable(address)}; run as the daemon's user, or join its "
                'group and have it set socket_mode = "660"'
            ) from None
        except OSError:
            raise Lost("nothing listens there") from None
        if len(nonce) != addresses.NONCE_BYTES:
            raise Lost("it has gone, or has too many clients")
        own.setblocking(False)
        return nonce

    def _open_socket(self, target: Target) -> zmq.Socket[bytes]:
        if os.getpid() not in _contexts:
            _contexts[os.getpid()] = context = zmq.Context()
            context.set(zmq.MAX_SOCKETS, 1 << 14)
        dealer = _contexts[os.getpid()].socket(zmq.DEALER)
        self._sockets.append(dealer)
        for option in (zmq.LINGER, zmq.SNDHWM, zmq.RCVHWM):
            dealer.setsockopt(option, 0)
        dealer.setsockopt(zmq.RECONNECT_IVL, _NEVER_MS)
        self._poller.register(dealer, zmq.POLLIN)
        if isinstance(self.address, Remote):
            _authenticate(dealer, target)
            dealer.setsockopt(zmq.IPV6, ":" in self.address.host)
            dealer.setsockopt(zmq.TCP_MAXRT, _UNACKNOWLEDGED_MS)
            dealer.setsockopt(zmq.CONNECT_TIMEOUT, _UNACKNOWLEDGED_MS)
            events = _REFUSALS | _ENDINGS | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            name = f"inproc://monitor-{os.urandom(8).hex()}"
            self._monitor = dealer.get_monitor_socket(events, name)
            self._sockets.append(self._monitor)
            self._poller.register(self._monitor, zmq.POLLIN)
        elif self._slot_socket:
            # Slots arrive there too, so only its end may count as an event.
            self._poller.register(self._slot_socket.fileno(), zmq.POLLERR)
        try:
            dealer.connect(str(self.address))
        except zmq.ZMQError as error:
            raise ValueError(f"{printable(self.address)} is not an address: {error}") from None
        return dealer


def _authenticate(dealer: zmq.Socket[bytes], target: Target) -> None:
    if target.encrypt:
        own = credentials.client_keys(target.token)
        dealer.setsockopt(zmq.CURVE_SERVERKEY, credentials.server_keys(target.token).public)
        dealer.setsockopt(zmq.CURVE_PUBLICKEY, own.public)
        dealer.setsockopt(zmq.CURVE_SECRETKEY, own.secret)
    elif target.token:
        dealer.setsockopt(zmq.PLAIN_USERNAME, credentials.USER)
        dealer.setsockopt(zmq.PLAIN_PASSWORD, credentials.password(target.token))


def _close(sockets: list[zmq.Socket[bytes] | socket.socket], owner: int) -> None:
    if os.getpid() == owner:
        if len(sockets) == 2 and isinstance(sockets[0], zmq.Socket):
            # Left on, a monitor without a reader would block ZeroMQ's thread at its next event.
            sockets[0].monitor(None, 0)
        for one in sockets:
            one.close()


def _disown() -> None:
    """In a forked child. Its copy of a slot socket would keep the parent's session alive."""
    for link in _links:
        link.usable = False
        if link._slot_socket:
            link._slot_socket.close()
    _inherited.extend(_links)
    _links.clear()


os.register_at_fork(after_in_child=_disown)
