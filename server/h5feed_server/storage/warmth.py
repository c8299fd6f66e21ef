"""Tells by measurement whether a dataset is in the page cache, and announces reads where not.

A mapping is by far the quickest way to warm data and the slowest to cold data, where each fault
waits for the disk alone and reads far more than it needs.
"""

import os
import resource

import numpy as np

from h5feed_protocol.permutation import Indices

_MOST_PATIENCE = 256
_SMALLEST_GAP = 8 << 10
"""Ranges closer than this are announced as one."""
_LONGEST_ANNOUNCEMENT = 512 << 10
"""The kernel cuts each to about its read-ahead size."""


def blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock


class Times:
    """The seconds spent in each way, from which `h5feed status` tells what limits the rate."""

    def __init__(self) -> None:
        self.disk = self.decoding = self.transform = 0.0

    def taken(self) -> tuple[float, float, float]:
        """Those since the last call."""
        spent = self.disk, self.decoding, self.transform
        self.disk = self.decoding = self.transform = 0.0
        return spent


class Warmth:
    """Starts cold, which is safe. Each relapse doubles the evidence that it takes to turn warm."""

    def __init__(self) -> None:
        self.warm = False
        self._calm = 0
        self._patience = 1

    def observe(self, went_to_disk: bool) -> None:
        if went_to_disk and self.warm:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
        self._calm = 0 if went_to_disk else self._calm + 1
        self.warm = self._calm >= self._patience


def merged(starts: Indices, sizes: Indices | int) -> tuple[Indices, Indices]:
    """The starts and stops of the ranges in order, with neighbours joined."""
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate((starts + sizes)[order])
    apart = np.flatnonzero(starts[1:] > stops[:-1] + _SMALLEST_GAP)
    return starts[np.append(0, apart + 1)], stops[np.append(apart, -1)]


def announce(descriptor: int, starts: Indices, stops: Indices) -> None:
    """Lets the disk work on all ranges at once."""
    if hasattr(os, "posix_fadvise"):
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            for offset in range(start, stop, _LONGEST_ANNOUNCEMENT):
                size = min(stop - offset, _LONGEST_ANNOUNCEMENT)
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
