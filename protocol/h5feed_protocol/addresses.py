"""What an address means, and where the per-user sockets are."""

import ipaddress
import os
import re
import struct
from pathlib import Path
from typing import NamedTuple

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted

NONCE_BYTES = 16
SLOT_NUMBER = struct.Struct("<Q")
"""A slot socket carries a nonce, and then such a number with each descriptor."""

_SLOT_SUFFIX = ".fd"
MAX_SOCKET_PATH = 107 - len(_SLOT_SUFFIX)
_TCP = re.compile(r"tcp://(?:\[([0-9A-Fa-f:.]+)\]|([\w.*-]+)):([0-9]{1,5})", re.ASCII)


class Local(NamedTuple):
    """An `ipc://` address: a Unix socket on this host, over which batches come as slots."""

    path: Path

    @property
    def slot_path(self) -> str:
        """The Unix socket beside ZeroMQ's, which carries the slots' descriptors."""
        return f"{self.path}{_SLOT_SUFFIX}"

    def __str__(self) -> str:
        return f"ipc://{self.path}"


class Remote(NamedTuple):
    """A `tcp://` address, over which batches come as frames."""

    host: str
    port: int

    @property
    def is_loopback(self) -> bool:
        """For a host that is given as a number."""
        return ipaddress.ip_address(self.host).is_loopback

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


Address = Local | Remote


def parse(text: str, folder: Path = Path()) -> Address:
    """Raises ValueError for what is no address. A relative path starts from `folder`."""
    text = text.strip()
    if (tcp := _TCP.fullmatch(text)) and int(tcp[3]) < 65536:
        return Remote(tcp[1] or tcp[2], int(tcp[3]))
    name = text.removeprefix("ipc://")
    # "@" and "*" are ZeroMQ's abstract and temporary sockets, which no permissions guard.
    if name == text or name[:1] in ("", "@", "*") or "\0" in name:
        raise ValueError(
            f"{quoted(text)} is not an address; write ipc:///path/to/feed.sock or tcp://host:port"
        )
    path = Path(os.path.abspath(folder / os.path.expanduser(name)))
    if (length := len(os.fsencode(path))) > MAX_SOCKET_PATH:
        raise ValueError(
            f"the socket path {quoted(path)} has {length} bytes, and Unix sockets allow "
            f"{MAX_SOCKET_PATH}; choose a shorter one"
        )
    return Local(path)


def user_folder() -> Path:
    """Where this user's default socket and private servers live.

    XDG_RUNTIME_DIR and TMPDIR do not move it: a daemon under systemd and a trainer under Slurm
    see different ones, and must still find each other.
    """
    return Path(os.environ.get("H5FEED_RUNTIME_DIR") or "/tmp", f"h5feed-{os.geteuid()}").absolute()


def default() -> Local:
    return Local(user_folder() / "feed.sock")


def own_token_file() -> Path:
    """Holds the token of this user's daemons that listen on loopback without a `token_file`."""
    return user_folder() / "loopback.token"


def check_private(folder: Path, status: os.stat_result) -> None:
    """Raises ConfigError unless `lstat` shows a real folder that only this user can enter."""
    if status.st_uid != os.geteuid() or status.st_mode & 0o170077 != 0o040000:
        raise ConfigError(
            f"{quoted(folder)} must be a folder of your own with mode 700, or others could plant "
            "a socket there; remove it, or set H5FEED_RUNTIME_DIR to another place"
        )
