"""Short notes that a daemon and its workers share: a service's pause, or a redirect's target.

They lie in sparse shared memory, each at a place that follows from its key. No lock is taken, so a
note that is half written, or that another has displaced, fails its checksum and counts as absent.
"""

import hashlib
import json
import os
import resource
import zlib
from typing import Any

from h5feed_server import memory

_NOTE_SIZE, _CHECKSUM_SIZE = 16 << 10, 16
_MOST_BYTES = 1 << 38

descriptor = memory.create("h5feed-notes", 0)


def adopt(shared: int) -> None:
    """Has this process use another's notes, given that process's `descriptor`."""
    os.dup2(shared, descriptor, inheritable=False)
    os.close(shared)


def get(key: str) -> Any:
    """The latest value under a key, or None."""
    note = os.pread(descriptor, _NOTE_SIZE, _offset(key))
    text = note[_CHECKSUM_SIZE:].partition(b"\0")[0]
    return json.loads(text) if note.startswith(_checksum(key, text)) else None


def put(key: str, value: object) -> None:
    text = json.dumps(value).encode()
    os.pwrite(descriptor, (_checksum(key, text) + text + b"\0")[:_NOTE_SIZE], _offset(key))


def _offset(key: str) -> int:
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # `ulimit -f` bounds shared memory too.
    places = (limit if _NOTE_SIZE <= limit < _MOST_BYTES else _MOST_BYTES) // _NOTE_SIZE
    return zlib.crc32(ascii(key).encode()) % places * _NOTE_SIZE


def _checksum(key: str, text: bytes) -> bytes:
    return hashlib.blake2b(ascii(key).encode() + text, digest_size=_CHECKSUM_SIZE).digest()
