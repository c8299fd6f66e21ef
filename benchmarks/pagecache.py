"""Put files into the page cache or take them out, so that no case is warm or cold by accident."""

import contextlib
import ctypes
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

# Python's `mmap` has no `mlock`, and holds a descriptor for each of what may be 10,000 files.
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.mlock.argtypes = _libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def files_under(path: Path) -> list[Path]:
    return sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]


def warm(path: Path) -> int:
    """Read a file, or a folder's files, from end to end. Returns the bytes read."""
    buffer = bytearray(8 << 20)
    total = 0
    for file in files_under(path):
        with file.open("rb", buffering=0) as stream:
            while count := stream.readinto(buffer):
                total += count
    return total


@contextlib.contextmanager
def pinned(path: Path) -> Iterator[None]:
    """Warm the files and lock them in memory: some virtual machines drop idle pages in seconds."""
    warm(path)
    with contextlib.ExitStack() as mappings:
        for file in files_under(path):
            size = file.stat().st_size
            with file.open("rb") as stream:
                address = _libc.mmap(
                    None, size, mmap.PROT_READ, mmap.MAP_SHARED, stream.fileno(), 0
                )
            mappings.callback(_libc.munmap, address, size)
            if _libc.mlock(address, size):
                print(f"  {path.name} is warm, but `ulimit -l` is too low to keep it so")
                break
        yield


def evict(path: Path) -> None:
    """Drop a file, or a folder's files. Pages that a process has mapped stay: end it first."""
    for file in files_under(path):
        with file.open("rb", buffering=0) as stream:
            os.fsync(stream.fileno())  # The kernel drops only clean pages.
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
