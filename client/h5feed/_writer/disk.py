"""The bytes of a draft, in a file that has no name until it is whole.

HDF5 cannot recover from a failed write: the file then fails to close, and the process crashes as it
exits. So HDF5 never sees one. It writes through `DraftFile`, which notes the first failure and
drops what follows.
"""

import contextlib
import ctypes
import errno
import os
import secrets
import sys
from pathlib import Path
from typing import Any

import numpy as np

_LIBC = ctypes.CDLL(None, use_errno=True)
_DESCRIPTORS = "/proc/self/fd"


class DraftFile:
    """The file object through which h5py reads and writes a draft. The `Draft` owns it."""

    def __init__(self, path: Path) -> None:
        self.failure: BaseException | None = None
        self.skipped_size = 0
        """Reads of this size are skipped, as `Draft.allocate_chunks` wants only their offsets."""
        self._path = path
        self._partial = path.with_name(f"{path.name[:48]}.{secrets.token_hex(4)}.partial")
        self._position = 0
        try:
            self._descriptor = _open_nameless(path.parent) or os.open(
                self._partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666
            )
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path.parent)) from None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (os.fstat(self._descriptor).st_size if whence else 0)

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        return os.pread(self._descriptor, size, self._position).ljust(size, b"\0")

    def readinto(self, buffer: Any) -> None:
        if len(buffer) != self.skipped_size:
            memoryview(buffer)[:] = self.read(len(buffer))

    def write(self, data: Any) -> None:
        self.write_at(self._position, data, len(data))

    def write_at(self, offset: int, data: Any, size: int) -> None:
        try:
            if self.failure is None:
                write_whole(self._descriptor, offset, data, size)
        except BaseException as failure:  # This includes Ctrl-C, which most often arrives here.
            self.failure = failure.with_traceback(None)

    def truncate(self, size: int) -> None:
        try:
            if self.failure is None:
                os.ftruncate(self._descriptor, size)
        except BaseException as failure:
            self.failure = failure.with_traceback(None)

    def flush(self) -> None:
        """Nothing is buffered."""

    def preallocate(self, offset: int, size: int) -> None:
        """Reserve space if the file system can, so that no write must search for free blocks."""
        if size > 0 and self.failure is None:
            allocate(self._descriptor, offset, size)

    def publish(self) -> None:
        # After a power cut, the name must not lead to a file with zeros in place of its rows.
        os.fsync(self._descriptor)
        if not self._partial.exists():
            # With src_dir_fd, which an absolute path ignores, Python follows the link in /proc.
            nameless = f"{_DESCRIPTORS}/{self._descriptor}"
            os.link(nameless, self._partial, src_dir_fd=self._descriptor)
        self._partial.replace(self._path)

    def close(self, remove: bool) -> None:
        if remove:
            self._partial.unlink(missing_ok=True)
        os.close(self._descriptor)


def write_whole(descriptor: int, offset: int, data: Any, size: int) -> None:
    """`data` is any contiguous buffer of so many bytes. One system call may write only a part."""
    done = os.pwrite(descriptor, data, offset)
    while done < size:
        done += os.pwrite(descriptor, np.frombuffer(data, np.uint8)[done:].data, offset + done)


def allocate(descriptor: int, offset: int, size: int) -> int:
    """Reserves room for a part of a file. Gives the number of the error, or 0."""
    if sys.platform != "linux":
        return errno.EOPNOTSUPP
    # os.posix_fallocate would write to every block where a file system lacks the call.
    failed = _LIBC.fallocate(descriptor, 0, ctypes.c_int64(offset), ctypes.c_int64(size))
    return ctypes.get_errno() if failed else 0


def _open_nameless(folder: Path) -> int | None:
    """A file that even SIGKILL leaves no trace of. Network file systems and macOS have none."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_DESCRIPTORS):
        with contextlib.suppress(OSError):
            return os.open(folder, os.O_RDWR | os.O_TMPFILE, 0o666)
    return None
