"""Tries a target's addresses in turn until one answers, or the timeout is spent."""

import contextlib
import itertools
import logging
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from h5feed._connection import NOTHING_LISTENS, Connection, HandshakeClosed, HandshakeRefused, Login
from h5feed._private import starter
from h5feed._target import DaemonTarget, target_of
from h5feed._transport import ConnectionLost, ask
from h5feed_protocol.addresses import Address, Remote, check_private, own_token_file
from h5feed_protocol.errors import AuthError, ConfigError, ServerUnavailable
from h5feed_protocol.messages import Report, Status
from h5feed_protocol.text import printable

T = TypeVar("T")

log = logging.getLogger("h5feed")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_TELL_AFTER = 3.0
"""Seconds of waiting after which the user is told of it."""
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


def dial(
    target: DaemonTarget,
    greet: Callable[[Connection], T],
    last: Address | None = None,
    lost: ConnectionLost | None = None,
) -> tuple[Connection, T]:
    """A connection on which `greet` has succeeded, and what that returned.

    `last` is the address that answered before. It is tried first, or last if it was since `lost`.
    """
    first = target.addresses.index(last) + bool(lost) if last else 0
    addresses = target.addresses[first:] + target.addresses[:first]
    reasons: dict[Address, ConnectionLost] = {last: lost} if last and lost else {}
    hang_ups: Counter[Address] = Counter()
    spent = lost.silence if lost else 0.0
    told = target.private is not None or target.timeout < 4 * _TELL_AFTER
    with starter(target) as start_private_server:
        for address in itertools.cycle(addresses):
            if spent >= target.timeout:
                break
            began = time.monotonic()
            try:
                return try_address(address, target, greet, target.timeout - spent, hang_ups)
            except ConnectionLost as error:
                reasons[address] = reason = error
            start_private_server()
            if not told and spent >= _TELL_AFTER:
                told = True
                where, left = printable(address), target.timeout - spent
                log.warning(
                    "h5feed: waiting %.0f s more for a daemon at %s (%s)", left, where, reason
                )
            pause = min(_FIRST_PAUSE + spent / 8, _LONGEST_PAUSE, target.timeout / 4)
            time.sleep(pause if address == addresses[-1] else 0)
            # Whatever is beyond this bound is time for which the process was suspended.
            spent += min(time.monotonic() - began, reason.silence + pause + 0.25)
    raise unavailable(target, reasons)


def try_address(
    address: Address,
    target: DaemonTarget,
    greet: Callable[[Connection], T],
    time_left: float,
    hang_ups: Counter[Address],
    abandoned: Callable[[], bool] = lambda: False,
) -> tuple[Connection, T]:
    """Tries once each IP address that the host has. `hang_ups` counts those in a row, for each."""
    began = time.monotonic()
    endpoints = _resolve(address)
    silence = min(time.monotonic() - began, _LONGEST_LOOKUP)
    # An IP address that drops all packets must leave time for the others.
    time_each = min(time_left, target.timeout / len(target.addresses)) / len(endpoints)
    failures: list[ConnectionLost] = []
    for endpoint in endpoints:
        connection, asked = None, time.monotonic()
        login = _login(endpoint, target)
        silence += min(time.monotonic() - asked, _GREETING_WITHIN)
        try:
            connection = Connection(address, endpoint, target, login, time_each, abandoned)
            return connection, greet(connection)
        except BaseException as error:
            if connection:
                connection.close()
            if not isinstance(error, ConnectionLost):
                raise
            failures.append(failure := error)
        wanted = None
        if isinstance(endpoint, Remote) and isinstance(failure, HandshakeClosed):
            # A proxy with no daemon behind it hangs up too, and that is no refusal.
            asked = time.monotonic()
            wanted = _mechanism(endpoint, min(_GREETING_WITHIN, target.timeout))
            silence += min(time.monotonic() - asked, _GREETING_WITHIN)
        hang_ups[endpoint] = hang_ups[endpoint] + 1 if wanted else 0
        if wanted and wanted != login.mechanism and _login(endpoint, target) != login:
            wanted = None  # The daemon has only just started.
        repeated = hang_ups[endpoint] >= _HANG_UPS_OF_A_REFUSAL
        if wanted and (repeated or isinstance(failure, HandshakeRefused)):
            raise _refusal(address, target, login, wanted)
        silence += failure.silence
    # A daemon often listens on one family only, so the other's failure says nothing about it.
    telling = min(failures, key=lambda one: str(one) == NOTHING_LISTENS)
    raise ConnectionLost(str(telling), silence)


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
    found = sorted(found, key=lambda one: one[0] != socket.AF_INET)
    return list(dict.fromkeys(Remote(str(one[4][0]), address.port) for one in found))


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


def daemon_status(
    address: str | None, token: str | None = None, encrypt: bool | None = None, timeout: float = 5
) -> dict[str, Any]:
    """The daemon's report. The public way to it is `h5feed status --json`."""
    target = target_of(address, token, encrypt, timeout)
    connection, report = dial(target, lambda connection: ask(connection, Status(), Report))
    connection.close()
    return report.status


def unavailable(target: DaemonTarget, reasons: Mapping[Address, Exception]) -> ServerUnavailable:
    found = ", or at ".join(f"{printable(address)} ({why})" for address, why in reasons.items())
    if target.private is not None:
        return ServerUnavailable(f"the private server fails at {found}; see its output")
    return ServerUnavailable(
        f"no daemon answered within {target.timeout:g} s at {found}; start one with `h5feed serve "
        "CONFIG.toml`, give the address of one that runs, or use h5feed.open, which needs none"
    )
