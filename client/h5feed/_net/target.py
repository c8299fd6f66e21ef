"""The addresses, credentials and timeout with which a client connects."""

import dataclasses
import functools
import numbers
import os
import secrets
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, Generic, NamedTuple, TypeVar

from h5feed._values import as_text
from h5feed_protocol import addresses
from h5feed_protocol.addresses import Address, Remote
from h5feed_protocol.text import quoted

_FLAGS = {"0": False, "false": False, "no": False, "off": False}
_FLAGS |= {"": True, "1": True, "true": True, "yes": True, "on": True}
T = TypeVar("T")
_values: dict[str, Any] = {}


class Secret(Generic[T]):
    """A token or a signed URL. No `repr` shows it, and no pickle, as of a checkpoint.

    A pickle holds only a random name, which finds the value again in the same process and in its
    forks. What `multiprocessing` sends to its own processes, such as a DataLoader's, has the value.
    """

    def __init__(self, value: T | None, name: str = "") -> None:
        self._name = name or _name_of(value)
        self.value: T | None = _values.get(name) if value is None else value
        """None where it was unpickled in a process that does not know it."""
        if value is not None:
            _values[self._name] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Secret) and self._name == other._name

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Secret, (None if self.value else self.value, self._name)

    def _reduce_for_child(self) -> tuple[Any, ...]:
        return Secret, (self.value, self._name)


@functools.cache
def _name_of(_value: object) -> str:
    return secrets.token_hex(16)


ForkingPickler.register(Secret, Secret._reduce_for_child)


class PrivateServerSpec(NamedTuple):
    """What a private server is started with, the first time and after it has died."""

    settings: str
    """The arguments of `h5feed.open` that are the server's, as JSON."""
    hdf5_variables: tuple[tuple[str, str], ...]
    """The `HDF5_*` variables that were set when the dataset was opened."""
    folder: str
    """The current folder at that time, from which a user's function opens its files."""


@dataclasses.dataclass(frozen=True)
class DaemonTarget:
    """Where a dataset is served and how to be admitted. A dataset and its loaders all use one."""

    addresses: tuple[Address, ...]
    timeout: float = 60.0
    token: Secret[str] = dataclasses.field(default_factory=lambda: Secret(""))
    encrypt: bool = True
    """Whether a token is used to encrypt, and not only as a password."""
    private: PrivateServerSpec | None = None
    """How to start the server at the address, if it is a private one."""
    spread: bool = False
    """Whether loaders use all of the addresses at once, and not the first that answers."""

    def known_token(self) -> str:
        """A pickle that comes from another process has no token, and takes the environment's."""
        return _token_from_environment() if self.token.value is None else self.token.value


def target_of(
    address: str | bytes | Iterable[str | bytes] | None,
    token: str | bytes | None,
    encrypt: bool | None,
    timeout: float,
    spread: bool = False,
) -> DaemonTarget:
    """Checks the arguments of `connect`. Those that are None come from the environment."""
    if not (isinstance(timeout, numbers.Real) and timeout > 0):
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    address, token = as_text(address), as_text(token)
    if address is None:
        address = os.environ.get("H5FEED_ADDRESS", "").strip() or [str(addresses.default())]
    if isinstance(address, str):
        address = list(filter(str.strip, address.split(",")))
    texts = list(address) if isinstance(address, Iterable) else [address]
    found = tuple(addresses.parse(str(as_text(text))) for text in texts)
    if not found:
        raise ValueError("the list of addresses is empty; give one, or leave it out")
    for parsed in found:
        if isinstance(parsed, Remote) and ("*" in parsed.host or not parsed.port):
            raise ValueError(f"{parsed} is for listening; connect to a host and a port")
    if not isinstance(token, str | None):
        raise ValueError("token must be the text of the token file")
    token = _token_from_environment() if token is None else token.lstrip("\ufeff").strip()
    if encrypt is None:
        flag = os.environ.get("H5FEED_ENCRYPT", "")
        if (encrypt := _FLAGS.get(flag.strip().lower())) is None:
            raise ValueError(f"H5FEED_ENCRYPT is {quoted(flag)}; set it to 1 or 0")
    found = tuple(dict.fromkeys(found)) if spread else found
    spread = bool(spread) and len(found) > 1
    return DaemonTarget(found, float(timeout), Secret(token), bool(encrypt), spread=spread)


def _token_from_environment() -> str:
    return os.environ.get("H5FEED_TOKEN", "").lstrip("\ufeff").strip()
