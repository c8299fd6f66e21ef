"""Notes the files that a user's code reads, since what it makes depends on them.

Python announces every file that it opens, and h5py is made to. Other compiled libraries do not.
"""

import contextlib
import functools
import hashlib
import os
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import h5py

from h5feed_protocol.user_modules import is_users

_HASHED_UP_TO = 256 << 20
_CLOCK_OF_FILES = 5
"""CLOCK_REALTIME_COARSE, from which Linux takes the times of files."""

_opened: dict[str, tuple[int, ...]] | None = None
"""While reads are noted, the size and the times that each file had when it was first opened."""
_written: set[str] = set()


class FileState(NamedTuple):
    """What a file held."""

    size: int
    mtime: int
    ctime: int
    digest: str
    """Of its content, unless that is large. A file that is saved again unchanged stays the same."""

    def is_like(self, other: "FileState") -> bool:
        return self.digest == other.digest and (bool(self.digest) or self[:2] == other[:2])


def are_unchanged(files: Mapping[str, FileState]) -> bool:
    for path, known in files.items():
        stamp = _stamp(path)
        if stamp != known[:3] and not (stamp and known.is_like(_state(path, stamp))):
            return False
    return True


@contextlib.contextmanager
def noting_reads(files: dict[str, FileState]) -> Iterator[None]:
    """Adds what is read within, by its path as given. The code's own scratch files do not count."""
    global _opened
    _install_hooks()
    opened, began = dict[str, tuple[int, ...]](), time.clock_gettime_ns(_CLOCK_OF_FILES)
    _opened = opened
    try:
        yield
    finally:
        _opened = None
        for path, stamp in opened.items():
            scratch = path in _written or began <= stamp[1] <= time.time_ns() or not _stamp(path)
            if not scratch:
                files.setdefault(path, _state(path, stamp))


@functools.cache
def _install_hooks() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            _note(arguments[0], arguments[2] & os.O_ACCMODE != os.O_RDONLY)

    def open_hdf5(name: bytes, flags: int = h5py.h5f.ACC_RDWR, fapl: object = None) -> Any:
        _note(name, bool(flags & h5py.h5f.ACC_RDWR))
        return unnoted(name, flags, fapl)

    sys.addaudithook(audit)
    unnoted, h5py.h5f.open = h5py.h5f.open, open_hdf5


def _note(name: object, writing: bool) -> None:
    if _opened is None or not isinstance(name, str | bytes | os.PathLike):
        return
    path = os.fsdecode(name)
    if writing:
        _written.add(path)
        return
    # Code and installed packages are known by their text and their versions.
    known = path.endswith((".py", ".pyc")) or not is_users("", path)
    changing = path.startswith(("/proc/", "/sys/"))
    if not (known or changing or path in _opened) and (stamp := _stamp(path)):
        _opened[path] = stamp


def _stamp(path: str) -> tuple[int, ...]:
    """Empty for anything but a file."""
    with contextlib.suppress(OSError, ValueError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return ()


@functools.lru_cache(maxsize=4096)
def _state(path: str, stamp: tuple[int, ...]) -> FileState:
    size, mtime, ctime = stamp
    digest = ""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if size <= _HASHED_UP_TO:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
    return FileState(size, mtime, ctime, digest if _stamp(path) == stamp else "")
