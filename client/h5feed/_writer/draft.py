"""An HDF5 file under construction, which takes its name only when it is whole.

HDF5 cannot recover from a failed write: the file then fails to close, and the process crashes as it
exits. So HDF5 never sees one. It writes through `_Disk`, which notes the first failure and drops
what follows, and the draft raises that failure from outside the library.
"""

import contextlib
import ctypes
import errno
import functools
import os
import secrets
import sys
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from h5feed_protocol.text import quoted

# The format of HDF5 1.8, which every h5py reads, unless a copied type needs a later one.
_FORMATS = ("v108", "latest")
# Appending revisits only the edge of a chunk index. Left alone, the cache would keep all of it.
_METADATA_CACHE = 256 << 10
# Tells a chunk that only holds a place from the metadata that HDF5 may write beside it.
_CLAIM = secrets.token_bytes(16)
_LIBC = ctypes.CDLL(None)


class _Disk:
    """The file object that h5py's driver calls."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.failure: BaseException | None = None
        self.claimed: list[int] | None = None
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (os.fstat(self.descriptor).st_size if whence else 0)

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> bytes:
        return os.pread(self.descriptor, size, self._position).ljust(size, b"\0")

    def write(self, data: Any) -> None:
        if self.claimed is not None and bytes(data[: len(_CLAIM)]) == _CLAIM:
            self.claimed.append(self._position)
        else:
            self.write_at(self._position, data, len(data))

    def write_at(self, offset: int, data: Any, size: int) -> None:
        try:
            done = 0 if self.failure else os.pwrite(self.descriptor, data, offset)
            while done < size and not self.failure:
                done += os.pwrite(self.descriptor, np.frombuffer(data, "u1")[done:], offset + done)
        except BaseException as failure:  # Ctrl-C too, which most often arrives here.
            self.failure = failure.with_traceback(None)

    def truncate(self, size: int) -> None:
        try:
            if self.failure is None:
                os.ftruncate(self.descriptor, size)
        except BaseException as failure:
            self.failure = failure.with_traceback(None)

    def flush(self) -> None:
        """Nothing is buffered."""


def _preallocate(descriptor: int, offset: int, size: int) -> None:
    """A hint, which spares each write the search for free blocks. A write reports any failure."""
    # Not os.posix_fallocate: where a file system lacks the call, that writes to every block.
    if sys.platform == "linux" and size > 0:
        _LIBC.fallocate(descriptor, 0, ctypes.c_int64(offset), ctypes.c_int64(size))


def _destroy(file: h5py.File, disk: _Disk, partial: Path, owner: int, lost: Path | None) -> None:
    # A forked child runs this too, and must neither write to its parent's file nor remove it.
    disk.failure = disk.failure or ValueError("the file is closed")
    file.close()
    os.close(disk.descriptor)
    if os.getpid() == owner:
        partial.unlink(missing_ok=True)
        if lost:
            warnings.warn(f"{quoted(lost)} was never closed, so it was not written", stacklevel=1)


class Draft:
    """As a context manager, it is published if the block succeeds and discarded if not."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool,
        user_block: bytes = b"",
        track_order: bool = False,
    ) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._overwrite = overwrite
        self._check_name()
        name = f".{self.path.name[:48]}.{secrets.token_hex(4)}.partial"
        self._partial = self.path.with_name(name)
        try:
            self._disk = _Disk(os.open(self._partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path.parent)) from None
        self.file = h5py.File(
            self._disk,
            "w",
            libver=_FORMATS,
            userblock_size=len(user_block),
            track_order=track_order,
        )
        self._destroy = functools.partial(
            _destroy, self.file, self._disk, self._partial, os.getpid()
        )
        self._forgotten = weakref.finalize(self, self._destroy, lost=self.path)
        self.write_at = self._disk.write_at
        self.write_at(0, user_block, len(user_block))
        cache = self.file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE
        self.file.id.set_mdc_config(cache)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.publish()
        else:
            with contextlib.closing(self):
                self.check()  # After a failed write, any other error is only its consequence.

    @property
    def closed(self) -> bool:
        return not self._forgotten.alive

    def claim(
        self, dataset: h5py.Dataset, origins: Sequence[tuple[int, ...]], size: int
    ) -> list[int]:
        """Enter unfiltered chunks in the index, and return their offsets for `write_at`.

        HDF5 does this much faster in one tight loop than between writes, each of which empties the
        processor's caches.
        """
        placeholder = np.empty(size, np.uint8)
        placeholder[: len(_CLAIM)] = list(_CLAIM)
        offsets: list[int] = []
        self._disk.claimed = offsets
        try:
            write = dataset.id.write_direct_chunk
            for origin in origins:
                write(origin, placeholder)
        finally:
            self._disk.claimed = None
        assert len(offsets) == len(origins)
        if not self._disk.failure:
            _preallocate(self._disk.descriptor, offsets[0], offsets[-1] + size - offsets[0])
        return offsets

    def check(self) -> None:
        """Raise whatever made a write fail."""
        failure = self._disk.failure
        if isinstance(failure, OSError):
            reason = f"{failure.strerror}, so the file was not written"
            raise OSError(failure.errno, reason, str(self.path)) from None
        if failure is not None:
            raise failure

    def publish(self) -> None:
        with contextlib.closing(self):
            self.check()
            self.file.close()
            self.check()
            self._check_name()
            if self.path.exists():
                os.fsync(self._disk.descriptor)  # Or a power cut could take the old file too.
            # Network file systems report a full disk only when a descriptor is closed.
            os.close(os.dup(self._disk.descriptor))
            self._partial.replace(self.path)

    def close(self) -> None:
        """Discard the draft, unless it was published."""
        if self._forgotten.detach():
            self._destroy(lost=None)

    def _check_name(self) -> None:
        if self.path.exists() and not (self._overwrite and self.path.is_file()):
            reason = "Pass overwrite=True to replace" if self.path.is_file() else "Not a file"
            raise FileExistsError(errno.EEXIST, reason, str(self.path))
