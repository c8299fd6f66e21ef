"""A link's slots, and who may write to each.

The daemon may rewrite a slot once it is freed, which is when the last view of its batch has died.
A slot that was viewed during a fork is retired in place of that, since the child may still look.
"""

import fcntl
import mmap
import os
import resource
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from h5feed._link import Link
from h5feed_protocol.columns import unpack_bundle
from h5feed_protocol.errors import ProtocolError
from h5feed_protocol.limits import MAX_VIEWS
from h5feed_protocol.messages import Batch, Read

_GET_SEALS, _SEAL_SHRINK = 1034, 2  # Conda's Pythons are built without these names.
_VIEW_FROM = 64 << 10
"""Smaller columns are copied, so that keeping the labels does not keep the images."""


class _View(weakref.ref[Any]):
    """Watches the array that all views of one batch are based on."""

    __slots__ = ("forks", "slot")
    __hash__, __eq__ = object.__hash__, object.__eq__
    slot: int
    forks: int


_views: set[_View] = set()
_forks = 0
"""Counts up before and after each fork, so it is odd during one."""


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_count_fork)


class Mapping(mmap.mmap):
    pin: object = None
    """Whatever must be undone first. An attribute dies before the memory is unmapped."""


class Packed(NamedTuple):
    batch: Batch
    buffer: Any
    """The slot's mapping, or else the frame that the batch came in."""


def _is_large_slot(buffer: object) -> bool:
    return isinstance(buffer, Mapping) and len(buffer) >= _VIEW_FROM


class Slots:
    def __init__(self) -> None:
        self.freed: list[int] = []
        self._dead: deque[_View] = deque()
        self._mappings: dict[int, Mapping] = {}
        self._viewed = 0
        # Each kept slot keeps a descriptor open.
        self._views_in_process = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 256)

    def mapping(self, slot: int, link: Link) -> Mapping:
        while slot not in self._mappings:
            number, descriptor = link.receive_slot()
            try:
                # Whoever could shrink a slot could crash this process.
                if not fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK:
                    raise ProtocolError("a slot's size is not sealed")
                self._mappings[number] = Mapping(descriptor, 0)
            finally:
                os.close(descriptor)
        return self._mappings[slot]

    def drop(self, slot: int) -> None:
        self._mappings.pop(slot, None)

    def must_copy(self, packed: Packed) -> bool:
        """Whether it is a large batch in a slot that the trainer may not keep at present."""
        batch, buffer = packed
        return _is_large_slot(buffer) and not (batch.lent and self._has_room())

    def unpack(self, packed: Packed, read: Read) -> list[dict[str, Any]]:
        batch, buffer = packed
        # NumPy makes this array the base of every view, and of every view of those.
        root = np.frombuffer(buffer, np.uint8)
        if _is_large_slot(buffer) and not self.must_copy(packed):
            self._lend(batch.slot, root)
            return unpack_bundle(batch.layout, root, read.count, read.batches, _VIEW_FROM)
        # Nothing bounds the frames that a trainer keeps, so each may hold only one batch.
        own = root.flags.writeable and not isinstance(buffer, Mapping) and read.batches == 1
        view_from = _VIEW_FROM if own else np.inf
        batches = unpack_bundle(batch.layout, root, read.count, read.batches, view_from)
        self.freed.append(batch.slot)
        return batches

    def given_back(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The slots to free and those to retire, each named once."""
        retired: list[int] = []
        while self._dead:
            view = self._dead.popleft()
            _views.discard(view)
            self._viewed -= 1
            (self.freed if view.forks == _forks and not _forks % 2 else retired).append(view.slot)
        freed, self.freed = self.freed, []
        return tuple(freed), tuple(retired)

    def _has_room(self) -> bool:
        if len(_views) >= self._views_in_process:  # Closed links leave their dead ones behind.
            _views.difference_update([view for view in tuple(_views) if view() is None])
        return self._viewed - len(self._dead) < MAX_VIEWS and len(_views) < self._views_in_process

    def _lend(self, slot: int, root: object) -> None:
        # The callback runs no Python code, so it is safe in any thread and swallows no Ctrl-C.
        view = _View(root, self._dead.append)
        view.slot, view.forks = slot, _forks
        _views.add(view)
        self._viewed += 1


def mapping_of(array: object) -> Mapping | None:
    """The slot that an array of a batch is a view of, if it is one."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, Mapping) else None
