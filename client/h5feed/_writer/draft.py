"""An HDF5 file under construction, which is published whole or discarded.

A failed write is raised from `check`, outside the library, and such a draft is never published.
"""

import contextlib
import errno
import functools
import os
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from h5feed._writer.disk import DraftFile
from h5feed_protocol.text import quoted

# The format of HDF5 1.8, which every h5py reads, unless a copied type needs a later one.
_FORMATS = ("v108", "latest")
# Appending revisits only the edge of a chunk index. Left alone, the cache would keep all of it.
_METADATA_CACHE = 256 << 10
_SMALLEST_USER_BLOCK = 512


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Defers signal handlers until the block has ended.

    To HDF5, Ctrl-C in a method of `DraftFile` is a failed write, which crashes an open or a close.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {
        n: signal.getsignal(n) for n in signal.valid_signals() if on_main_thread
    }
    with contextlib.ExitStack() as afterwards, contextlib.ExitStack() as restore:
        for number, handler in handlers.items():
            if handler not in (None, signal.SIG_DFL, signal.SIG_IGN):
                restore.callback(signal.signal, number, handler)
                signal.signal(number, functools.partial(afterwards.callback, handler))
        yield


def _destroy(file: h5py.File, disk: DraftFile, owner: int, lost: Path | None) -> None:
    # A forked child runs this too, and must neither write to its parent's file nor remove it.
    disk.failure = disk.failure or ValueError("the file is closed")
    try:
        file.close()
    finally:
        disk.close(remove=os.getpid() == owner)
    if lost and os.getpid() == owner:
        message = f"{quoted(lost)} was never closed, so it was not written"
        warnings.warn(message, stacklevel=1)


def _chunk_offsets(locate: Callable[[int], int], first: int, last: int, size: int) -> list[int]:
    """The offsets of chunks that lie in order. It bisects to find the index nodes between them."""
    run = range(locate(first), locate(last) + 1, size)
    if run[-1] == locate(last) and len(run) == last - first + 1:
        return list(run)
    middle = (first + last) // 2
    return _chunk_offsets(locate, first, middle, size) + _chunk_offsets(
        locate, middle + 1, last, size
    )


class Draft:
    """The open h5py file and its bytes on disk, until it is published. A `Writer` owns it."""

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool, user_block: bytes) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._overwrite = overwrite
        self._check_name()
        room = max(_SMALLEST_USER_BLOCK, 1 << (len(user_block) - 1).bit_length())
        with contextlib.ExitStack() as undo:
            with _signals_deferred():
                self._disk = DraftFile(self.path)
                self.file = h5py.File(
                    self._disk,
                    "w",
                    libver=_FORMATS,
                    userblock_size=room if user_block else 0,
                    track_order=True,
                )
                self._destroy = functools.partial(_destroy, self.file, self._disk, os.getpid())
                self._finalizer = weakref.finalize(self, self._destroy, lost=self.path)
                undo.callback(self.close)
            undo.pop_all()
        self.write_at = self._disk.write_at
        self.write_at(0, user_block, len(user_block))
        cache = self.file.id.get_mdc_config()
        cache.set_initial_size = True
        cache.min_size = cache.initial_size = cache.max_size = _METADATA_CACHE
        self.file.id.set_mdc_config(cache)

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def allocate_chunks(self, dataset: h5py.h5d.DatasetID, rows: range, size: int) -> list[int]:
        """Grow a dataset by a chunk at each of these rows, and return their offsets for `write_at`.

        The dataset must have early allocation and no fill. HDF5 then places many chunks in the
        time that it takes to write one. HDF5's own query for an offset walks the whole index, so
        this method watches where HDF5 would read each chunk.
        """
        shape, unread = dataset.shape[1:], np.empty(size, np.uint8)

        @functools.cache
        def locate(chunk: int) -> int:
            dataset.read_direct_chunk((rows[chunk], *(0 for _ in shape)), out=unread)
            return self._disk.tell()

        end = self.file.id.get_filesize()
        dataset.set_extent((rows.stop, *shape))
        self._disk.skipped_size = size  # No node of an index is as large as a chunk.
        try:
            if locate(0) < end:  # HDF5 is reusing freed space, in no certain order.
                return list(map(locate, range(len(rows))))
            offsets = _chunk_offsets(locate, 0, len(rows) - 1, size)
        finally:
            self._disk.skipped_size = 0
        self._disk.preallocate(offsets[0], offsets[-1] + size - offsets[0])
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
            with _signals_deferred():
                self.file.close()
            self.check()
            self._check_name()
            self._disk.publish()

    @_signals_deferred()
    def close(self) -> None:
        """Discard the draft, unless it was published."""
        if self._finalizer.detach():
            self._destroy(lost=None)

    def _check_name(self) -> None:
        if self.path.exists() and not (self._overwrite and self.path.is_file()):
            reason = "Pass overwrite=True to replace" if self.path.is_file() else "Not a file"
            raise FileExistsError(errno.EEXIST, reason, str(self.path))
