"""A URL as the file object that h5py reads.

HDF5 walks a file's trees one node at a time, which would cost a round trip for each. So whenever a
node passes through here, the nodes that it points to are fetched at once, and theirs as they
arrive. These are only guesses at what HDF5 will ask for: a wrong one wastes a page, and HDF5 alone
decides what the bytes mean.
"""

import contextlib
import io
import struct
import threading
from collections import deque
from typing import Any, Protocol

import numpy as np

from h5feed_protocol.errors import DataError
from h5feed_server.store.remote import PAGE, RemoteFile

_NODE = 4096
"""The bytes to fetch where a node is expected. Few nodes are larger."""
_WAVE = 512
"""The nodes that are fetched together."""
_MOST_AHEAD = 2048
"""The nodes that may be fetched before HDF5 has asked for any of them."""
_INNER_NODES = (b"EAHD", b"EAIB", b"EASB", b"FAHD", b"BTHD", b"BTIN", b"FRHP", b"FHIB")
"""The nodes of the newer formats that point to other nodes, and not to the arrays' data."""


class PageStore(Protocol):
    """Somewhere to keep the pages of one file, so that they are fetched only once."""

    def load(self, pages: range) -> list[bytes | None]: ...

    def save(self, pages: list[int], data: list[bytes | bytearray]) -> None: ...


class RemoteStream(io.RawIOBase):
    """h5py owns it, for as long as the file is open."""

    def __init__(self, file: RemoteFile, many_objects: bool, pages: PageStore | None) -> None:
        self._file, self._pages, self._position = file, pages, 0
        self._many_objects = many_objects
        self._seen: set[int] = set()

    def __repr__(self) -> str:
        """h5py takes this for the file's name."""
        return self._file.version.name

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.version.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        offset = self._position
        view = memoryview(buffer).cast("B")[: max(self._file.version.size - offset, 0)]
        if not view:
            return 0
        if self._pages:
            self._read_kept(self._pages, view, offset)
        else:
            self._file.read_into(view, offset)
            self._look_ahead(offset, bytes(view[:_NODE]))
        self._position += len(view)
        return len(view)

    def _read_kept(self, store: PageStore, view: memoryview, offset: int) -> None:
        numbers = range(offset // PAGE, -(-(offset + len(view)) // PAGE))
        kept: dict[int, Any] = dict(zip(numbers, store.load(numbers), strict=True))
        if absent := [page for page in numbers if not kept[page]]:
            self._file.prefetch((page * PAGE, (page + 1) * PAGE) for page in absent)
            for page in absent:
                size = min(PAGE, self._file.version.size - page * PAGE)
                kept[page] = self._file.read(page * PAGE, size)
            store.save(absent, [kept[page] for page in absent])
        view[:] = memoryview(b"".join(kept.values()))[offset % PAGE :][: len(view)]

    def _look_ahead(self, offset: int, node: bytes) -> None:
        if offset not in self._seen and (children := self._children(node)):
            self._seen.add(offset)
            self._prefetch(children[:_WAVE])
            threading.Thread(target=self._explore, args=[children], daemon=True).start()

    def _explore(self, first: list[int]) -> None:
        """Fetches a tree level by level, with all nodes of a level in flight together."""
        queue, left, size = deque(first), _MOST_AHEAD, self._file.version.size
        with contextlib.suppress(DataError, OSError, RuntimeError):  # HDF5's own read meets it too.
            while queue and left > 0:
                wave = [queue.popleft() for _ in range(min(len(queue), _WAVE))]
                left -= len(wave)
                self._prefetch(wave)
                for address in wave:
                    node = bytes(self._file.read(address, min(_NODE, size - address)))
                    children = [] if address in self._seen else self._children(node)
                    # HDF5's own visit starts on the children that there is no room for now.
                    if len(queue) + len(children) <= left:
                        self._seen.add(address)
                        queue += children

    def _prefetch(self, addresses: list[int]) -> None:
        self._file.prefetch((address, address + _NODE) for address in addresses)

    def _children(self, node: bytes) -> list[int]:
        """The addresses in a node that are likely to be those of other nodes."""
        kind, size = node[:4], self._file.version.size
        found: list[int] = []
        with contextlib.suppress(struct.error, ValueError, IndexError):
            if kind == b"TREE":
                found = _tree_children(node, size)
            elif kind == b"SNOD" and self._many_objects:
                count = int.from_bytes(node[6:8], "little")
                found = [struct.unpack_from("<Q", node, 16 + 40 * n)[0] for n in range(count)]
            elif kind in _INNER_NODES or (self._many_objects and kind == b"FHDB"):
                found = _plausible_addresses(node[:1024] if kind != b"FHDB" else node, size)
            elif self._many_objects and (kind == b"OHDR" or node[:2] == b"\1\0"):
                found = _header_children(node)
        return [address for address in found if 0 < address < size and address not in self._seen]


def _tree_children(node: bytes, size: int) -> list[int]:
    """Those of a node of a version 1 B-tree, which indexes a group or an array's chunks."""
    of_chunks, level, count = struct.unpack_from("<BBH", node, 4)
    if of_chunks and not level:
        return []  # Its children are the chunks themselves.
    # A chunk's key has a coordinate for each axis, and the node does not say how many there are.
    # Coordinates repeat or are zero, so only the true width gives distinct addresses throughout.
    for key in range(24, 8 * 36, 8) if of_chunks else [8]:
        if 24 + count * (key + 8) > len(node):
            break
        found = [struct.unpack_from("<Q", node, 24 + key + n * (key + 8))[0] for n in range(count)]
        if len(set(found)) == count and all(96 <= address < size for address in found):
            return found
    return []


def _header_children(node: bytes) -> list[int]:
    """The continuations of an object's header, and the roots of its trees."""
    if node[:4] == b"OHDR":
        flags = node[5]
        at = 6 + 16 * bool(flags & 0x20) + 4 * bool(flags & 0x10)
        width = 1 << (flags & 3)
        end = at + width + int.from_bytes(node[at : at + width], "little")
        at, form = at + width, "<BHB2x" if flags & 4 else "<BHB"
    else:
        at, end, form = 16, 16 + int.from_bytes(node[8:12], "little"), "<HHB3x"
    found = []
    while at + struct.calcsize(form) <= min(end, len(node)):
        kind, length, _ = struct.unpack_from(form, node, at)
        at += struct.calcsize(form)
        body, at = node[at : at + length], at + length
        if kind == 0x10:  # The header goes on elsewhere.
            found.append(int.from_bytes(body[:8], "little"))
        elif kind == 0x11:  # A group's tree and the heap of its names.
            found += struct.unpack_from("<QQ", body)
        elif kind == 0x06:  # A link, which ends in its target.
            found.append(int.from_bytes(body[-8:], "little"))
        elif kind == 0x08 and body[1] == 2:  # The layout of a chunked array.
            found.append(int.from_bytes(body[3:11] if body[0] == 3 else body[-8:], "little"))
    return found


def _plausible_addresses(node: bytes, size: int) -> list[int]:
    """The eight-byte numbers in a node that could be addresses, wherever they begin."""
    words = np.ndarray(len(node) - 7, "<u8", node, strides=(1,))
    found, after = [], 0
    for at in np.flatnonzero((words >= 512) & (words < size)).tolist():
        # Read from one byte further on, an address gives a smaller number that is none.
        if at >= after and node[at] | node[at + 1]:
            found.append(int(words[at]))
            after = at + 7
    return found
