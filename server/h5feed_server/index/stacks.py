"""Recognises the usual virtual array: one that only stacks whole rows of its sources.

HDF5 goes through all mappings for each read of a virtual array, and keeps every source open. The
sources of a stack are read like any other arrays instead.
"""

import math

import h5py

from h5feed_server.index.externals import VirtualSource
from h5feed_server.index.model import Encoding
from h5feed_server.store.hdf5 import Handle


class StackBuilder:
    """Collects the mappings of one array, for as long as each is of whole rows."""

    def __init__(self, array: Handle, creation: Handle, encoding: Encoding) -> None:
        self._array, self._creation = array, creation
        self._shape: tuple[int, ...] = array.shape
        self._possible = bool(self._shape) and not encoding.variable
        self._sources = 0
        self._rows: list[tuple[int, int, int, int]] = []
        """For each mapping: its first row, its source, its first row there, and its row count."""

    def add(self, source: VirtualSource) -> bool:
        """Returns whether the array may still be a stack. The source then has the next number."""
        own, shape = source.array.get_create_plist(), source.array.shape
        as_row = shape == self._shape[1:]
        self._possible = (
            self._possible
            and source.plain
            and own.get_layout() != h5py.h5d.VIRTUAL
            and not own.get_external_count()
            and source.array.get_type().equal(self._array.get_type())
            and (as_row or (bool(shape) and shape[1:] == self._shape[1:]))
            and all(self._add_mapping(index, shape, as_row) for index in source.mappings)
        )
        self._sources += 1
        return self._possible

    def mappings(self) -> list[tuple[int, int, int]]:
        """In the form of `StackScan.mappings`, or none unless each row comes from one source."""
        reached = 0
        for first, _, _, count in sorted(self._rows):
            self._possible &= first == reached
            reached += count
        whole = self._possible and reached == self._shape[0]
        return [row[:3] for row in sorted(self._rows)] if whole else []

    def _add_mapping(self, index: int, shape: tuple[int, ...], as_row: bool) -> bool:
        given = _whole_rows(self._creation.get_virtual_vspace(index), self._shape)
        taken = _whole_rows(self._creation.get_virtual_srcspace(index), shape)
        if as_row:
            taken = range(1) if not shape or taken == range(shape[0]) else None
        if not given or not taken or len(given) != len(taken):
            return False
        self._rows.append((given.start, self._sources, taken.start, len(given)))
        return True


def _whole_rows(space: Handle, shape: tuple[int, ...]) -> range | None:
    """The rows that a selection consists of, if they are consecutive and whole."""
    if not shape:
        return None
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return range(shape[0])
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS:
        return None
    if space.is_regular_hyperslab() and any(
        h5py.h5s.UNLIMITED in part for part in space.get_regular_hyperslab()
    ):
        return None
    low, high = space.get_select_bounds()
    rows = range(low[0], high[0] + 1)
    full = len(low) == len(shape) and not any(low[1:])
    full = full and tuple(last + 1 for last in high[1:]) == shape[1:]
    return rows if full and space.get_select_npoints() == len(rows) * math.prod(shape[1:]) else None
