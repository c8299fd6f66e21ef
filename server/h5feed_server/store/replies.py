"""What every kind of service is asked, and what it replies."""

import importlib
import re
from typing import Any, NamedTuple, Protocol

from h5feed_protocol.errors import ConfigError
from h5feed_server.store.retries import LastingFault

SETTLED_AFTER = 2
"""Seconds after which a Last-Modified is sure to change with the next write."""

_COMPRESSED = re.compile(r"\b(gzip|deflate|br|zstd|compress)\b", re.IGNORECASE)


class Reply(NamedTuple):
    """Some bytes of an object, and whatever the service has said of the whole with them."""

    data: bytes
    size: int | None = None
    tag: str = ""
    """An ETag, or the like."""
    modified: int = 0
    """Its Last-Modified, in nanoseconds since 1970."""
    recent: bool = False
    """Whether a further write might yet fall in the same second, and so go unnoticed."""


class Service(Protocol):
    """One kind of service. Each method tries once, and raises the faults of `retries`."""

    def matching(self, pattern: str) -> list[str]:
        """The URLs of the files that a glob matches."""

    def locate(self, url: str) -> str:
        """The URL to give to `describe` and `read`, for one that a user has given."""

    def describe(self, url: str) -> Reply:
        """A reply that has the object's size, and its version if the service gives one."""

    def read(self, url: str, start: int, stop: int) -> Reply:
        """The bytes of a range, or at least the first of them."""


def check_encoding(encoding: str) -> None:
    if found := _COMPRESSED.search(encoding):
        raise LastingFault(
            f"the server sends it with Content-Encoding {found[0]}, so its ranges are not those "
            "of the file; store and serve it without that encoding, or download it"
        )


def library(name: str) -> Any:
    """A service's library, which is imported only once a URL needs it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        further = f" {name}" if name in ("gcsfs", "adlfs", "huggingface_hub") else ""
        raise ConfigError(
            f"reading this URL needs {name}; run `pip install 'h5feed[remote]'{further}`"
        ) from None
