"""The folder in which saved indexes and the cache's entries lie, and the bound on its size.

It is only a cache: whatever goes wrong here raises OSError, and callers go on without it. Any
number of servers may use one folder at once. They share a count of its bytes, and each lists the
entries that it is using, which nobody evicts. So a cache that is smaller than the data keeps what
it has, and stays useful from epoch to epoch.
"""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import stat
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import imagecodecs

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable

_ENTRY = re.compile(r"[0-9a-f]{32}\.(index|statistics|entries|ledger|users|partial|blocks|records)")
"""The last two are of earlier formats. Nothing reads them, and they are evicted like any other."""
_COUNT = "bytes-used"
_CHECKED_COUNT = struct.Struct("<qq")
"""The bytes and their complement, since a count that was damaged may be too low."""
_LOCK_WITHIN = 2.0
_RECOUNT_EVERY = 5.0
"""Seconds. Counting a full folder anew for each block would cost more than the block."""
_ABANDONED_AFTER = 600.0
_USER_CACHE_SIZE = 1 << 30


class CacheFile(NamedTuple):
    """One file that h5feed has written."""

    path: Path
    size: int
    """The bytes that it takes on disk."""
    used: float


class CacheFolder:
    """One user's part of a `cache_dir`. Each process has an object of its own."""

    def __init__(self, cache_dir: Path, size: int | None = None) -> None:
        self.path = cache_dir / f"h5feed-{os.geteuid()}"
        self._size = size
        self._recounted = -_RECOUNT_EVERY

    @classmethod
    def of_user(cls) -> "CacheFolder":
        """Where indexes go without a `cache_dir`."""
        home = os.environ.get("XDG_CACHE_HOME", "")
        return cls(
            Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache")), _USER_CACHE_SIZE
        )

    @classmethod
    def usable(cls, cache_dir: Path, size: int | None) -> "CacheFolder":
        """The prepared folder of a `cache_dir`. Raises ConfigError."""
        folder = cls(cache_dir, size)
        try:
            folder.prepare()
        except OSError as error:
            raise ConfigError(
                f"the cache_dir {printable(cache_dir)} cannot be used: {error.strerror}; "
                "choose a local folder that you may write to"
            ) from None
        return folder

    def prepare(self) -> None:
        """Makes the folder, and makes sure that nobody else can read it or plant data in it."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        self.check()

    def check(self) -> None:
        status = self.path.lstat()
        if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EPERM, f"{self.path.name} in it is not a folder of your own")
        if status.st_mode & 0o077:
            self.path.chmod(0o700)

    @property
    def size(self) -> int:
        """The most bytes that it may hold: by default, four fifths of what is free for it."""
        if self._size is None:
            self.prepare()
            disk = os.statvfs(self.path)
            held = sum(entry.size for entry in self.entries())
            self._size = (disk.f_bavail * disk.f_frsize + held) * 4 // 5
        return self._size

    def entry(self, key: str, kind: str) -> Path:
        return self.path / f"{key}.{kind}"

    def entries(self) -> list[CacheFile]:
        found = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for file in filter(lambda file: _ENTRY.fullmatch(file.name), listing):
                with contextlib.suppress(FileNotFoundError):
                    status = file.stat(follow_symlinks=False)
                    found.append(CacheFile(Path(file), status.st_blocks * 512, status.st_mtime))
        return found

    @contextlib.contextmanager
    def draft(self) -> Iterator[tuple[Path, IO[bytes]]]:
        """A new file, for the caller to fill and then link or rename into place."""
        path = self.entry(secrets.token_hex(16), "partial")
        try:
            with open(path, "x+b", buffering=0, opener=_private) as file:
                yield path, file
        finally:
            path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def reserving(self, size: int) -> Iterator[None]:
        """Evicts to make room for bytes that the caller allocates within this, and counts them.

        No recount can run meanwhile, and so none misses them.
        """
        self.prepare()
        with (
            open(self.path / _COUNT, "a+b", buffering=0, opener=_private) as file,
            locked(file.fileno()),
        ):
            saved = os.pread(file.fileno(), _CHECKED_COUNT.size, 0).ljust(_CHECKED_COUNT.size)
            used, complement = _CHECKED_COUNT.unpack(saved)
            due = time.monotonic() - self._recounted > _RECOUNT_EVERY
            if used != ~complement or (used + size > self.size and due):
                used = self._recount(size)
                if used + size > self.size:
                    self._recounted = time.monotonic()
            if fits := used + size <= self.size:
                used += size
            file.truncate(0)
            file.write(_CHECKED_COUNT.pack(used, ~used))
            if not fits:
                raise OSError(errno.ENOSPC, "cache_size is reached")
            yield

    def load(self, key: str, kind: str) -> memoryview | None:
        """What `save` has written, or None where that is absent or damaged."""
        try:
            with open(f"{self.path}/{key}.{kind}", "rb", buffering=0) as file:
                content = memoryview(file.readall())
                os.utime(file.fileno())  # Eviction goes by this time.
        except OSError:
            return None
        return content[4:] if content[:4] == _checksum(key, content[4:]) else None

    def save(self, key: str, kind: str, data: bytes) -> bool:
        """Writes a whole file, behind its checksum. Returns whether it could."""
        try:
            with self.reserving(len(data) + -len(data) % 4096), self.draft() as (path, file):
                file.write(_checksum(key, data) + data)
                path.rename(self.entry(key, kind))
        except OSError:
            return False
        return True

    def protect(self, keys: Iterable[str]) -> IO[bytes]:
        """Keeps the entries with these keys from eviction, until the returned file is closed."""
        self.prepare()
        with self.draft() as (path, file):
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write("\n".join(keys).encode())
            path.rename(path.with_suffix(".users"))
            return open(os.dup(file.fileno()), "rb")

    def keys_in_use(self) -> set[str]:
        """Also removes the lists of servers that have ended."""
        keys: set[str] = set()
        for path in self.path.glob("*.users"):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    keys.update(file.read().decode("latin-1").split())
                else:
                    if _ENTRY.fullmatch(path.name):
                        path.unlink()
        return keys

    def clear(self) -> int:
        """Removes what h5feed has written, and nothing else. Returns the bytes freed."""
        self.keys_in_use()
        entries = [entry for entry in self.entries() if entry.path.suffix != ".users"]
        for path in (*(entry.path for entry in entries), self.path / _COUNT):
            path.unlink(missing_ok=True)
        return sum(entry.size for entry in entries)

    def _recount(self, wanted: int) -> int:
        """Evicts the entries that were used longest ago, and returns the bytes that are left."""
        in_use, entries = self.keys_in_use(), self.entries()
        used = sum(entry.size for entry in entries)
        goal = self.size - wanted - self.size // 16
        for path, size, when in sorted(entries, key=lambda entry: entry.used):
            if path.suffix == ".partial":
                evictable = time.time() - when > _ABANDONED_AFTER
            else:
                evictable = used > goal and path.suffix != ".users" and path.stem not in in_use
            if evictable:
                path.unlink(missing_ok=True)
                used -= size
        return used


@contextlib.contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Raises OSError if that takes long, since the lock's holder may be a suspended job."""
    began = time.monotonic()
    while True:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except BlockingIOError:
            if (waited := time.monotonic() - began) > _LOCK_WITHIN:
                raise
            time.sleep(min(waited / 4, 0.005))
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _checksum(key: str, data: bytes | memoryview) -> bytes:
    checksum: int = imagecodecs.deflate_crc32(data, zlib.crc32(key.encode()))
    return checksum.to_bytes(4)
