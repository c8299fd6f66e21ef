"""Ranges of bytes, and what either kind of file can do with them."""

from typing import Protocol

import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices

SMALLEST_GAP = 8 << 10
"""Ranges that are closer than this are read as one."""


class ByteSource(Protocol):
    """An open file, local or remote. Any thread may read from it."""

    def announce(self, starts: Indices, stops: Indices) -> None:
        """Begins to read these ranges in the background, since they will soon be asked for."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fills the whole buffer, or raises."""

    def read(self, offset: int, size: int) -> bytes | bytearray:
        """Gives exactly so many bytes, or raises."""

    def mapping(self, keep: bool) -> Bytes | None:
        """The whole file as memory, or None where it cannot be mapped."""


def merged(starts: Indices, sizes: Indices | int) -> tuple[Indices, Indices]:
    """The starts and stops of the ranges in ascending order, with neighbours joined."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate((starts + sizes)[order])
    apart = np.flatnonzero(starts[1:] > stops[:-1] + SMALLEST_GAP)
    return starts[np.append(0, apart + 1)], stops[np.append(apart, -1)]


def batches_of(sizes: Indices, limit: int) -> list[slice]:
    """Cuts a list of sizes into consecutive slices that each add up to about `limit`."""
    edges = (np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // limit)) + 1).tolist()
    return list(map(slice, [0, *edges], [*edges, len(sizes)]))
