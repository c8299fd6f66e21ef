"""Opens files and arrays through h5py, in the one way that every part of a process agrees on."""

import contextlib
import importlib
import os
import re
from typing import Any

import h5py

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable
from h5feed_protocol.urls import is_url
from h5feed_server.names import encode
from h5feed_server.store import local, remote, services
from h5feed_server.store.finding import absolute
from h5feed_server.store.remote_stream import PageStore, RemoteStream
from h5feed_server.store.versions import FileVersion

Handle = Any
"""One of h5py's low-level identifiers."""

FAULTS = (OSError, KeyError, ValueError, RuntimeError, TypeError)
"""What h5py turns HDF5's errors into."""

BESIDE_THE_FILE = "${ORIGIN}"

MANY_OBJECTS_METADATA = 128 << 20
locking: bool | None = False
"""All opens of a file in one process must agree on it. None is h5py's default."""
_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def open_file(
    file: str | FileVersion, many_objects: bool = False, pages: PageStore | None = None
) -> h5py.File:
    """Read-only, and without locks, which fail on some network file systems.

    `many_objects` says that many of a group's members will be opened. `pages` keeps what is read
    from a URL.
    """
    if isinstance(file, str) and is_url(file):
        file = services.version_of(file)
    elif isinstance(file, str):
        local.refuse_if_held(file)
    name = file if isinstance(file, str) else file.name
    target: str | RemoteStream = name
    if isinstance(file, FileVersion) and file.url:
        target = RemoteStream(remote.open_version(file), many_objects, pages)
    try:
        opened = h5py.File(target, "r", locking=locking)
    except OSError as error:
        raise ConfigError(f"cannot open {printable(name)}: {_reason(target, error)}") from None
    if many_objects:
        # A group's names are one entry of this cache. Were that entry larger than the cache, it
        # would be read again for every name.
        limit_metadata_cache(opened, MANY_OBJECTS_METADATA)
    return opened


def limit_metadata_cache(file: h5py.File, size: int) -> None:
    cache = file.id.get_mdc_config()
    cache.max_size = size
    file.id.set_mdc_config(cache)


def open_array(file: h5py.File, path: str, chunk_cache: int, slots: int = 521) -> Handle:
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_chunk_cache(slots, chunk_cache, 0.75)
    # An array cannot be open with two prefixes at once, and virtual ones give their sources none.
    with contextlib.suppress(OSError, KeyError):
        array = h5py.h5d.open(file.id, encode(path), access)
        if not array.get_create_plist().get_external_count():
            return array
        array.close()
    # HDF5_EXTFILE_PREFIX overrides this. Without either, HDF5 would look in the current folder.
    access.set_efile_prefix(BESIDE_THE_FILE.encode())
    return h5py.h5d.open(file.id, encode(path), access)


def file_of(array: Handle) -> str:
    """The absolute path of the file that holds an array, however HDF5 came to open it."""
    return absolute(os.fsdecode(h5py.h5f.get_name(array)))


def has_byte_flags(array: Handle) -> bool:
    """Whether an array has bit fields of one byte, as PyTables' bools are, and nothing to convert.

    HDF5 cannot convert all such types, so they are read as they are stored.
    """

    def is_plain(stored: Handle) -> bool:
        if stored.get_class() == h5py.h5t.COMPOUND:
            return all(is_plain(stored.get_member_type(n)) for n in range(stored.get_nmembers()))
        if stored.get_class() == h5py.h5t.ARRAY:
            return is_plain(stored.get_super())
        if stored.get_class() == h5py.h5t.BITFIELD:
            return bool(stored.get_size() == 1)
        # PyTables' strings end in a zero where they have room, and are padded with more.
        fixed_text = stored.dtype.kind == "S" and stored.get_strpad() != h5py.h5t.STR_SPACEPAD
        return fixed_text or (
            stored.dtype.kind in "iuf" and stored == h5py.h5t.py_create(stored.dtype)
        )

    stored = array.get_type()
    return bool(stored.detect_class(h5py.h5t.BITFIELD)) and is_plain(stored)


def has_filter(number: int) -> bool:
    if not h5py.h5z.filter_avail(number):
        # Importing the plugins takes a tenth of a second, and few files need them.
        importlib.import_module("hdf5plugin")
    return bool(h5py.h5z.filter_avail(number))


def filters_of(creation: Handle) -> tuple[int, ...]:
    return tuple(creation.get_filter(index)[0] for index in range(creation.get_nfilters()))


def part_of_several(path: str) -> str | None:
    """The advice for a file that is one of several that HDF5's family or split driver wrote."""
    driver = None
    if path.endswith("-r.h5") and os.path.exists(path.removesuffix("-r.h5") + "-m.h5"):
        driver = "split"
    elif (head := _head(path)).startswith(_SIGNATURE):
        driver = "family" if b"NCSAfami" in head else "split" if b"NCSAmult" in head else None
    else:
        # Only the first member of a family has a header.
        first = re.sub(r"[0-9]+(?=\D*(\.h(df)?5)?$)", lambda n: "0" * len(n[0]), path, count=1)
        driver = "family" if b"NCSAfami" in _head(first) else None
    return driver and (
        f"it is one part of a file that HDF5's {driver} driver has spread over several, which "
        f'h5feed does not read; open that with h5py.File(…, driver="{driver}") and copy its '
        "members into one plain file"
    )


def _reason(target: str | RemoteStream, error: OSError) -> str:
    if error.errno:
        return f"{os.strerror(error.errno)}; check the path and its permissions"
    if "SWMR" in str(error) or "open for write" in str(error):
        return (
            "it is marked as being written; close it in the program that writes it or, if that "
            "has crashed, run `h5clear -s` on it"
        )
    if isinstance(target, str) and (advice := part_of_several(target)):
        return advice
    if "signature not found" in str(error):
        return "it is not an HDF5 file; check the path, or convert it with `h5feed pack`"
    return (
        f"{printable(error)}; is it still open for writing? Then close it there first; if not, it "
        "is damaged or incomplete, so copy or write it again"
    )


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(512)
    except OSError:
        return b""
