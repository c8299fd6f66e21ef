"""Put files into the page cache or take them out, so that no case is warm or cold by accident."""

import os
from pathlib import Path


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


def evict(path: Path) -> None:
    """Drop a file, or a folder's files. Pages that a process has mapped stay: end it first."""
    for file in files_under(path):
        with file.open("rb", buffering=0) as stream:
            os.fsync(stream.fileno())  # The kernel drops only clean pages.
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
