"""Tries one address until it has a link, with growing pauses, at once or in the background."""

import atexit
import contextlib
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable

from h5feed._net.link import NOTHING_LISTENS, HandshakeClosed, HandshakeRefused, Link, Login
from h5feed._net.target import DaemonTarget
from h5feed._net.transport import ConnectionLost
from h5feed_protocol.addresses import Address, Remote, check_private, own_token_file
from h5feed_protocol.errors import AuthError, ConfigError

_FIRST_PAUSE, _LONGEST_PAUSE, _PAUSE_AFTER_REFUSAL = 0.01, 0.25, 5.0
_WAKE_EVERY, _JOIN_WITHIN = 0.02, 2.0
_LONGEST_LOOKUP = 30.0
"""Seconds. A name lookup that seems to take longer is of a process that was suspended."""
_HANG_UPS_OF_A_REFUSAL = 3
"""A daemon that is being restarted also hangs up, but not so often in a row."""
_GREETING, _GREETING_WITHIN = b"\xff" + bytes(8) + b"\x7f\x03", 2.0
"""The start of ZeroMQ's greeting, which makes the other side name its security mechanism."""
_TOKEN = "the text of its token_file as token= or in H5FEED_TOKEN"
_REMEDIES = {
    b"NULL": 'it has no token, so pass token="", or give it a token_file',
    b"PLAIN": f"pass {_TOKEN}, and, since it does not encrypt, encrypt=False or H5FEED_ENCRYPT=0",
    b"CURVE": f"pass {_TOKEN}, and do not switch encrypt or H5FEED_ENCRYPT off",
}

_in_background: "weakref.WeakKeyDictionary[Dialler, threading.Thread]" = weakref.WeakKeyDictionary()


class Dialler:
    """The attempts at one address. Only the thread that makes them writes `link` and `failure`."""

    def __init__(
        self, address: Address, target: DaemonTarget, greet: Callable[[Link], object]
    ) -> None:
        self.address, self._target, self._greet = address, target, greet
        self.link: Link | None = None
        self.failure: Exception | None = None
        """Why the latest attempt failed."""
        self.due = 0.0
        """When the next attempt may be made."""
        self.stopped = False
        """Ends its attempts. A link that it still makes is closed when it is collected."""
        self._pause, self._hang_ups = _FIRST_PAUSE, Counter[Address]()

    @property
    def is_refused(self) -> bool:
        """Whether a daemon has answered, and is unfit."""
        return not (self.link or self.failure is None or isinstance(self.failure, ConnectionLost))

    def attempt(self, time_left: float) -> None:
        try:
            self.link = self._try_endpoints(time_left)
        except Exception as error:
            self.failure = error.with_traceback(None)
            self.due = time.monotonic() + (_PAUSE_AFTER_REFUSAL if self.is_refused else self._pause)
            self._pause = min(self._pause * 9 / 8, _LONGEST_PAUSE, self._target.timeout / 4)

    def go_on_in_background(self) -> None:
        """So that a daemon which is absent holds up no batch."""
        if not _in_background:
            # The handler that closes all sockets was registered earlier, and so runs later.
            atexit.unregister(_join_all)
            atexit.register(_join_all)
        thread = threading.Thread(target=self._run, name="h5feed-dialler", daemon=True)
        _in_background[self] = thread
        thread.start()

    def _run(self) -> None:
        while not (self.stopped or self.link):
            if time.monotonic() >= self.due:
                self.attempt(self._target.timeout)
            else:  # A fork could copy a lock while it is held, so this only sleeps.
                time.sleep(_WAKE_EVERY)

    def _try_endpoints(self, time_left: float) -> Link:
        """Tries once each IP address that the host has."""
        address, target, began = self.address, self._target, time.monotonic()
        endpoints = _resolve(address)
        silence = min(time.monotonic() - began, _LONGEST_LOOKUP)
        # An IP address that drops all packets must leave time for the others.
        time_each = min(time_left, target.timeout / len(target.addresses)) / len(endpoints)
        failures: list[ConnectionLost] = []
        for endpoint in endpoints:
            link, asked = None, time.monotonic()
            login = _login(endpoint, target)
            silence += min(time.monotonic() - asked, _GREETING_WITHIN)
            try:
                link = Link(address, endpoint, target, login, time_each, self._is_stopped)
                self._greet(link)
                link.abandoned = None
                return link
            except BaseException as error:
                if link:
                    link.close()
                if not isinstance(error, ConnectionLost):
                    raise
                failures.append(failure := error)
            asked = time.monotonic()
            self._check_admitted(endpoint, login, failure)
            silence += failure.silence + min(time.monotonic() - asked, _GREETING_WITHIN)
        # A daemon often listens on one family only, so the other's failure says nothing about it.
        telling = min(failures, key=lambda failure: str(failure) == NOTHING_LISTENS)
        raise ConnectionLost(str(telling), silence)

    def _is_stopped(self) -> bool:
        return self.stopped

    def _check_admitted(self, endpoint: Address, login: Login, failure: ConnectionLost) -> None:
        target, hang_ups, wanted = self._target, self._hang_ups, None
        if isinstance(endpoint, Remote) and isinstance(failure, HandshakeClosed):
            # A proxy with no daemon behind it hangs up too, and that is no refusal.
            wanted = _mechanism(endpoint, min(_GREETING_WITHIN, target.timeout))
        hang_ups[endpoint] = hang_ups[endpoint] + 1 if wanted else 0
        if wanted and wanted != login.mechanism and _login(endpoint, target) != login:
            return  # The daemon has only just started.
        repeated = hang_ups[endpoint] >= _HANG_UPS_OF_A_REFUSAL
        if wanted and (repeated or isinstance(failure, HandshakeRefused)):
            raise _refusal(self.address, target, login, wanted)


def _join_all() -> None:
    """A socket must not be closed at exit while another thread is using it."""
    running = list(_in_background.items())
    for dialler, _ in running:
        dialler.stopped = True
    for _, thread in running:
        thread.join(_JOIN_WITHIN)


def _resolve(address: Address) -> list[Address]:
    """The host's IP addresses, with IPv4 first. ZeroMQ would try only one, of one family."""
    if not isinstance(address, Remote):
        return [address]
    began = time.monotonic()
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is no valid host name"
        silence = min(time.monotonic() - began, _LONGEST_LOOKUP)
        raise ConnectionLost(f"its name does not resolve: {cause}", silence) from None
    found = sorted(found, key=lambda entry: entry[0] != socket.AF_INET)
    return list(dict.fromkeys(Remote(str(entry[4][0]), address.port) for entry in found))


def _mechanism(address: Remote, within: float) -> bytes | None:
    """The security mechanism that a daemon at the address asks for, if there is a daemon."""
    try:
        with socket.create_connection(address, within) as peer, peer.makefile("rb") as answer:
            peer.sendall(_GREETING)
            greeting = answer.read(32)
    except OSError:
        return None
    name = greeting[12:].rstrip(b"\0")
    return name if greeting[:1] == _GREETING[:1] and name in _REMEDIES else None


def _login(endpoint: Address, target: DaemonTarget) -> Login:
    """Without a token, a daemon on loopback that asks for one is shown this user's own."""
    if token := target.known_token():
        return Login(b"CURVE" if target.encrypt else b"PLAIN", token)
    if isinstance(endpoint, Remote) and endpoint.is_loopback:
        with contextlib.suppress(OSError, ConfigError):
            path = own_token_file()
            check_private(path.parent, path.parent.lstat())
            token = path.read_text()
            return Login(_mechanism(endpoint, min(_GREETING_WITHIN, target.timeout)) or b"", token)
    return Login()


def _refusal(address: Address, target: DaemonTarget, login: Login, wanted: bytes) -> AuthError:
    remedy = _REMEDIES[wanted]
    if not target.known_token():
        remedy += "; a daemon without a token_file admits only its own user on its own host"
    elif login.mechanism == wanted:
        remedy = f"the token is wrong; pass {_TOKEN}"
    return AuthError(f"the daemon at {address} did not admit this client: {remedy}")
