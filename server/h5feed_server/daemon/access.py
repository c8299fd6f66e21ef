"""Who may connect over TCP. Whatever is not known to be allowed is refused."""

import contextlib
import hmac
import os
import secrets
import socket
import tempfile
from pathlib import Path

import zmq
from zmq.utils import z85

from h5feed_protocol import addresses, credentials
from h5feed_protocol.addresses import Remote
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable
from h5feed_server.config.model import Server
from h5feed_server.daemon.claim import make_user_folder
from h5feed_server.daemon.limited_log import LimitedLog

_SHORTEST_TOKEN, _LONGEST_TOKEN = 16, 4096


def check_access(server: Server) -> str | None:
    """The token, if there is one. Raises ConfigError for settings that would let anybody in."""
    if server.token_file:
        return _read_token(server.token_file)
    remote = [address for address in server.listen if isinstance(address, Remote)]
    if server.insecure or not remote:
        return None
    for address in remote:
        if not resolved(address).is_loopback:
            raise ConfigError(
                f"{address} can be reached from other hosts, and there is no token; make one with "
                "`h5feed token FILE` and set token_file, or set insecure = true"
            )
    return _read_token(_own_token_file())


def _own_token_file() -> Path:
    """The token that keeps other users of this host away from a loopback port. It is made once."""
    path = addresses.own_token_file()
    try:
        make_user_folder()
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(secrets.token_urlsafe(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError as error:
        raise ConfigError(
            f"cannot write the token {printable(path)}: {error.strerror}; set token_file, or set "
            "H5FEED_RUNTIME_DIR to a folder that you may write to"
        ) from None
    return path


def resolved(address: Remote) -> Remote:
    """With its host as a number. ZeroMQ binds to numbers and interfaces, but not to names."""
    host = "0.0.0.0" if address.host == "*" else address.host
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"cannot listen at {address}: {error}; give an address of this host"
        ) from None
    # Clients try the IPv4 addresses of a name first.
    return Remote(str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]), address.port)


def _read_token(path: Path) -> str:
    name = printable(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            token = file.read(_LONGEST_TOKEN + 1).strip()
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigError(
            f"cannot read the token_file {name}: {reason}; make one with `h5feed token FILE`"
        ) from None
    if not (_SHORTEST_TOKEN <= len(token) < _LONGEST_TOKEN and token.isprintable()):
        raise ConfigError(
            f"the token_file {name} must hold one line of {_SHORTEST_TOKEN} characters or more; "
            "make one with `h5feed token FILE`"
        )
    return token


class Authenticator:
    """Answers ZeroMQ's question, by its ZAP protocol, of whether a client holds the token."""

    def __init__(
        self,
        context: zmq.Context[zmq.Socket[bytes]],
        token: str,
        encrypt: bool,
        client_log: LimitedLog,
    ) -> None:
        self.socket = context.socket(zmq.REP)
        self.socket.bind("inproc://zeromq.zap.01")
        self._token, self._encrypt, self._client_log = token, encrypt, client_log
        self._expected = [b"PLAIN", credentials.USER, credentials.password(token)]
        if encrypt:
            self._expected = [b"CURVE", z85.decode(credentials.client_keys(token).public)]

    def guard(self, router: zmq.Socket[bytes]) -> None:
        router.setsockopt(zmq.ZAP_DOMAIN, b"h5feed")
        router.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        if self._encrypt:
            router.setsockopt(zmq.CURVE_SECRETKEY, credentials.server_keys(self._token).secret)
        router.setsockopt(zmq.CURVE_SERVER if self._encrypt else zmq.PLAIN_SERVER, 1)

    def answer(self) -> None:
        version, request, _, host, _, *given = self.socket.recv_multipart()
        admitted = hmac.compare_digest(b"\0".join(given), b"\0".join(self._expected))
        if not admitted:
            self._client_log.log(f"a client at {host.decode()} gave a wrong token")
        self.socket.send_multipart([version, request, b"200" if admitted else b"400", *[b""] * 3])
