"""Opens files and objects through h5py, in the one way that every part of a process agrees on."""

import importlib
import os
from typing import Any

import h5py

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable
from h5feed_server.catalog.files import absolute
from h5feed_server.catalog.names import encode

Handle = Any
"""One of h5py's low-level identifiers."""

FAULTS = (OSError, KeyError, ValueError, RuntimeError, TypeError)
"""What h5py turns HDF5's errors into."""

_METADATA_CACHE = 128 << 20


def open_file(path: str, many_objects: bool = False) -> h5py.File:
    """Read-only, and without locks, which fail beside a writer and on some network file systems."""
    try:
        file = _open(path)
    except OSError as error:
        if error.errno:
            reason = f"{os.strerror(error.errno)}; check the path and its permissions"
        elif "SWMR" in str(error):
            reason = (
                "it is marked as being written; close it in the program that writes it or, if that "
                "has crashed, run `h5clear -s` on it"
            )
        elif not h5py.is_hdf5(path):
            reason = "it is not an HDF5 file; check the path, or convert it with `h5feed pack`"
        else:
            reason = (
                f"{printable(error)}; is it still open for writing? Then close it there first; if "
                "not, it is damaged or incomplete, so copy or write it again"
            )
        raise ConfigError(f"cannot open {printable(path)}: {reason}") from None
    if many_objects:
        # A group's names are one entry of this cache. Were it larger than the cache, it would be
        # read again for every name.
        cache = file.id.get_mdc_config()
        cache.max_size = _METADATA_CACHE
        file.id.set_mdc_config(cache)
    return file


def _open(path: str) -> h5py.File:
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "SWMR" not in str(error) and "open for write" not in str(error):
            raise
        return h5py.File(path, "r", locking=False, swmr=True)


def open_array(file: h5py.File, path: str, chunk_cache: int, slots: int = 521) -> Handle:
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(slots, chunk_cache, 0.75)
    # External storage is found beside its HDF5 file, whatever folder the daemon runs in.
    access.set_efile_prefix(b"${ORIGIN}")
    return h5py.h5d.open(file.id, encode(path), access)


def file_of(array: Handle) -> str:
    """The absolute path of the file that holds an array, however HDF5 came to open it."""
    return absolute(os.fsdecode(h5py.h5f.get_name(array)))


def has_filter(number: int) -> bool:
    if not h5py.h5z.filter_avail(number):
        # It takes a tenth of a second, and few files need it.
        importlib.import_module("hdf5plugin")
    return bool(h5py.h5z.filter_avail(number))


def filters_of(creation: Handle) -> tuple[int, ...]:
    return tuple(creation.get_filter(index)[0] for index in range(creation.get_nfilters()))
