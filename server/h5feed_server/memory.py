"""Shared memory that no file system bounds and no crash leaks, and mappings of it or of files."""

import ctypes
import fcntl
import mmap
import os
import tempfile
import weakref

import numpy as np

from h5feed_protocol.columns import Bytes

HUGE_PAGE = 2 << 20

_LARGEST_TEMPORARY = 4 << 20
_MAP_FIXED, _MADV_COLLAPSE, _PUNCH_HOLE = 0x10, 25, 3
_CLOSE_ON_EXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1033, 1, 2, 4
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

# Conda's Pythons are built without `os.memfd_create`, so it is taken from the C library.
SEALABLE = hasattr(_libc, "memfd_create")
"""Without it, memory is shared only within the daemon, and local clients get frames."""


def create(name: str, size: int, sealed: bool = False) -> int:
    """A descriptor of zeroed memory, which takes none until it is written."""
    if SEALABLE:
        descriptor: int = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC | _ALLOW_SEALING)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    if sealed and SEALABLE:
        # A client that could shrink its slot could kill the worker that writes to it.
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL)
    return descriptor


def view(descriptor: int, size: int, writable: bool = True, offset: int = 0) -> Bytes:
    """A mapping that lasts while anything refers to it.

    Python's own would keep a descriptor open for each, and cannot be aligned for huge pages.
    """
    room = size + (HUGE_PAGE if size >= HUGE_PAGE else 0)
    reserved = _map(None, room, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
    address = reserved + (-reserved % HUGE_PAGE if room > size else 0)
    owner = _Mapping(address, size, writable)
    weakref.finalize(owner, _libc.munmap, reserved, room).atexit = False
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    _map(address, size, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset)
    return np.asarray(owner)


def back_with_huge_pages(mapping: Bytes, start: int, stop: int) -> None:
    """Asks for the huge pages that begin in a range, where the kernel has them.

    One is several times quicker to get, and to map in each further process, than its small pages.
    """
    if SEALABLE:
        for page in range(
            start + -start % HUGE_PAGE, min(stop, len(mapping) - HUGE_PAGE + 1), HUGE_PAGE
        ):
            mapping[page]  # The kernel collapses only a range that has a page already.
            if _libc.madvise(mapping.ctypes.data + page, HUGE_PAGE, _MADV_COLLAPSE):
                return


def discard(descriptor: int, start: int, size: int) -> None:
    """Gives a range back to the system. It reads as zeros afterwards, in every process."""
    _libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(size))


def trim_heap() -> None:
    """Gives back what `malloc` keeps of freed memory. Cataloguing leaves ten times its result."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def keep_freed_arrays() -> None:
    """Spares each read the page faults of its temporary arrays.

    glibc gives back what is freed beyond twice the largest mapping that it has yet undone.
    """
    bytes(_LARGEST_TEMPORARY)


class _Mapping:
    """The owner of a mapping, which NumPy arrays keep alive."""

    def __init__(self, address: int, size: int, writable: bool) -> None:
        data = address, not writable
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": data}


def _map(address: int | None, size: int, access: int, flags: int, file: int, offset: int) -> int:
    result: int = _libc.mmap(address, size, access, flags, file, offset)
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
