"""Takes a local address for this process alone.

ZeroMQ would take a path from a running daemon, and delete any file that is there. So a lock comes
first, and the kernel lets go of it however its holder ends.
"""

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from typing import NamedTuple

from h5feed_protocol import addresses
from h5feed_protocol.addresses import Local
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable


class Taken(ConfigError):
    """Another process listens there."""


class Claim(NamedTuple):
    """Two listening sockets: the one for ZeroMQ, and the one beside it."""

    address: Local
    messages: socket.socket
    slots: socket.socket


@contextlib.contextmanager
def claim(address: Local, mode: int) -> Iterator[Claim]:
    with contextlib.ExitStack() as stack:
        try:
            if address.path.parent == addresses.user_folder():
                make_user_folder()
            address.path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_lock(address))
            paths = str(address.path), address.slot_path
            sockets = [stack.enter_context(_listener(path, mode)) for path in paths]
        except OSError as error:
            raise ConfigError(
                f"cannot listen at {printable(address)}: {error.strerror}; choose a folder that "
                "you may write to"
            ) from None
        yield Claim(address, *sockets)


def make_user_folder() -> None:
    folder = addresses.user_folder()
    folder.mkdir(0o700, parents=True, exist_ok=True)
    addresses.check_private(folder, folder.lstat())


@contextlib.contextmanager
def _lock(address: Local) -> Iterator[None]:
    path = f"{address.path}.lock"
    while True:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise _taken(address) from None
            # Its last holder may have removed this very file between the open and the lock.
            if os.fstat(file.fileno()).st_nlink:
                with _removed_after(path):
                    yield
                return


@contextlib.contextmanager
def _listener(path: str, mode: int) -> Iterator[socket.socket]:
    if os.path.lexists(path):
        if not stat.S_ISSOCK(os.lstat(path).st_mode):
            raise ConfigError(
                f"{printable(path)} exists and is not a socket; move it, or listen elsewhere"
            )
        with socket.socket(socket.AF_UNIX) as visitor:
            visitor.setblocking(False)
            with contextlib.suppress(ConnectionRefusedError):
                visitor.connect(path)
                raise _taken(f"ipc://{path}")
        os.unlink(path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        with _removed_after(path):
            os.chmod(path, mode)  # Nobody can connect before `listen`.
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
            yield listener


@contextlib.contextmanager
def _removed_after(path: str) -> Iterator[None]:
    """Leaves alone whatever has taken the file's place."""
    ours = os.lstat(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.lstat(path), ours):
                os.unlink(path)


def _taken(address: object) -> Taken:
    return Taken(
        f"another daemon listens at {printable(address)}; stop it, or choose another address "
        "with --listen"
    )
