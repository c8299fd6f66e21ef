"""Turns slots into arrays, and tracks when the daemon may have each slot back.

The daemon may rewrite a slot once it is freed, which is when the last view of its batch has died.
A slot that has views during a fork is never rewritten, since the child may still read it. It is
mapped copy-on-write, so that neither process sees the other's writes, and later it is retired.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from h5feed_protocol.columns import unpack_batches
from h5feed_protocol.errors import ProtocolError
from h5feed_protocol.limits import MAX_VIEWS
from h5feed_protocol.messages import Batch

_GET_SEALS, _SEAL_SHRINK = 1034, 2  # Conda's Pythons are built without these names.
_MAP_FIXED = 0x10
_VIEW_FROM = 64 << 10
"""Columns of fewer bytes are copied, so that keeping the labels does not keep the images."""

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long


class SlotMapping(mmap.mmap):
    """A slot in this process's memory. It lives while its connection or an array refers to it."""

    pin: object = None
    """The slot's registration with CUDA. As an attribute, it dies before the memory is unmapped."""
    is_shared = False
    """Whether this process's writes reach the slot. That ends at a fork."""
    _descriptor: int

    @classmethod
    def of_descriptor(cls, descriptor: int) -> Self:
        """Maps a slot that the daemon has passed. The caller still owns the descriptor."""
        # Whoever could shrink a slot could crash this process.
        if not fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK:
            raise ProtocolError("a slot's size is not sealed")
        # `make_private` needs a descriptor, and Python hides the one that it keeps for a mapped
        # file. So Python only reserves the addresses, and a slot still takes just one descriptor.
        mapping = cls(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE)
        mapping._descriptor = os.dup(descriptor)
        weakref.finalize(mapping, os.close, mapping._descriptor).atexit = False
        mapping._map_in_place(mmap.MAP_SHARED)
        mapping.is_shared = True
        return mapping

    def make_private(self) -> None:
        """Makes the mapping copy-on-write. No byte is copied, and all arrays keep their address."""
        # A second remapping would discard what was written since the first.
        if not self.is_shared:
            return
        self.is_shared = False
        self.pin = None  # CUDA would go on reading the shared pages, and miss later writes.
        try:
            self._map_in_place(mmap.MAP_PRIVATE)
        except OSError:
            # A kernel that has no memory to promise may already have unmapped the addresses.
            self._map_in_place(mmap.MAP_SHARED)
            raise

    def _map_in_place(self, sharing: int) -> None:
        address = np.frombuffer(self, np.uint8).ctypes.data
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, sharing | _MAP_FIXED
        if _mmap(address, len(self), access, flags, self._descriptor, 0) != address:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot map a batch of {len(self)} bytes: {os.strerror(code)}")


class PackedBatch(NamedTuple):
    """An answer that has arrived and has not been made into arrays. Its request owns it."""

    batch: Batch
    buffer: Any
    """The slot's mapping, or else the frame that the batch came in."""


class _ViewRef(weakref.ref[Any]):
    """A weak reference to the array that all views of one slot are based on. `_views` owns it."""

    __slots__ = ("forks", "slot")
    __hash__, __eq__ = object.__hash__, object.__eq__
    slot: int
    forks: int
    """The value of `_forks` when the views were made."""


_views: set[_ViewRef] = set()
"""One for each slot of this process that has views, or whose views died and are not collected."""
_forks = 0
"""Counts up before and after each fork, so it is odd during one."""


def _count_fork() -> None:
    global _forks
    _forks += 1


def _before_fork() -> None:
    # Counting comes first, so that every slot that is made private here will be retired.
    _count_fork()
    for view in tuple(_views):
        if (mapping := mapping_of(view())) is not None:
            mapping.make_private()


os.register_at_fork(before=_before_fork, after_in_parent=_count_fork, after_in_child=_count_fork)


class SlotTracker:
    """Knows which slots of one connection have views, and which are unused. A queue owns it."""

    def __init__(self) -> None:
        self._freed: list[int] = []
        self._dead_views: deque[_ViewRef] = deque()
        self._viewed_slots = 0
        # Each slot that has views keeps a descriptor open.
        self._max_views_in_process = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4, 256)

    def free(self, slot: int) -> None:
        """Notes that a slot without views is no longer needed."""
        self._freed.append(slot)

    def must_copy(self, packed: PackedBatch) -> bool:
        """Whether it is a large batch in a slot that the trainer may not keep at present."""
        batch, buffer = packed
        return _is_large_slot(buffer) and not (batch.lent and self._may_view_another())

    def unpack(self, packed: PackedBatch, sizes: Sequence[int]) -> list[dict[str, Any]]:
        """Batches of these sizes. Their slot is freed at once, or when their views have died."""
        batch, buffer = packed
        # NumPy makes this array the base of every view, and of every view of those.
        root = np.frombuffer(buffer, np.uint8)
        if _is_large_slot(buffer) and not self.must_copy(packed):
            self._watch(batch.slot, root, buffer)
            return unpack_batches(batch.layout, root, sizes, _VIEW_FROM)
        # Nothing bounds the frames that a trainer keeps, so a frame is viewed by one batch at most.
        is_frame = not isinstance(buffer, SlotMapping)
        view_from = _VIEW_FROM if is_frame and root.flags.writeable and len(sizes) == 1 else np.inf
        batches = unpack_batches(batch.layout, root, sizes, view_from)
        self._freed.append(batch.slot)
        return batches

    def collect_unused(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The slots to free and those to retire. The caller must tell the daemon of them."""
        retired: list[int] = []
        while self._dead_views:
            view = self._dead_views.popleft()
            _views.discard(view)
            self._viewed_slots -= 1
            forked = view.forks != _forks or _forks % 2
            (retired if forked else self._freed).append(view.slot)
        freed, self._freed = self._freed, []
        return tuple(freed), tuple(retired)

    def _may_view_another(self) -> bool:
        if len(_views) >= self._max_views_in_process:
            # Nobody collects the views that die after their connection was closed.
            _views.difference_update([view for view in tuple(_views) if view() is None])
        alive = self._viewed_slots - len(self._dead_views)
        return alive < MAX_VIEWS and len(_views) < self._max_views_in_process

    def _watch(self, slot: int, root: object, mapping: SlotMapping) -> None:
        # The callback runs no Python code, so it is safe in any thread and swallows no Ctrl-C.
        view = _ViewRef(root, self._dead_views.append)
        view.slot, view.forks = slot, _forks
        _views.add(view)
        self._viewed_slots += 1
        if view.forks % 2:  # Another thread is forking, and its hook may have missed this view.
            mapping.make_private()


def _is_large_slot(buffer: object) -> bool:
    return isinstance(buffer, SlotMapping) and len(buffer) >= _VIEW_FROM


def mapping_of(array: object) -> SlotMapping | None:
    """The slot that an array of a batch is a view of, if it is one."""
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return array if isinstance(array, SlotMapping) else None
