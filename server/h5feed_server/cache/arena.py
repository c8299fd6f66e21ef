"""The arena, which is the shared memory that entries lie in, and the ranges that are free in it.

It is sparse and twice as large as the budget, so gaps take no memory and seldom leave an extent
without a place. A freed range keeps its memory until that is needed elsewhere, because writing to
memory that is already there costs a fraction of getting it anew.
"""

import bisect
import mmap

from h5feed_server import memory
from h5feed_server.kernels.library import SharedTable


def in_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


class _FreeRanges:
    """Ranges in the order of their addresses. Those that touch are joined."""

    def __init__(self) -> None:
        self.size = 0
        self.ranges: list[tuple[int, int]] = []

    def add(self, start: int, size: int) -> None:
        ranges, stop, self.size = self.ranges, start + size, self.size + size
        at = bisect.bisect(ranges, (start, stop))
        if at < len(ranges) and ranges[at][0] == stop:
            stop = ranges.pop(at)[1]
        if at and ranges[at - 1][1] == start:
            start = ranges.pop(at := at - 1)[0]
        ranges.insert(at, (start, stop))

    def take(self, least: int, most: int) -> tuple[int, int] | None:
        """The start and the size of up to `most` bytes, from the first range that has `least`."""
        for at, (start, stop) in enumerate(self.ranges):
            if stop - start >= least:
                size = min(stop - start, most)
                self.ranges[at : at + 1] = [(start + size, stop)] * (start + size < stop)
                self.size -= size
                return start, size
        return None


class Arena:
    """The dispatcher's account of the arena."""

    def __init__(self, budget: int, seats: int) -> None:
        start = in_pages(SharedTable.size(seats))
        # The process's limits allow for twice the budget, so the table's part comes out of that.
        end = 2 * budget + start * (budget < 8 * start)
        self.descriptor = memory.create("h5feed-cache", end)
        self.table = SharedTable(memory.view(self.descriptor, end), seats)
        self.used = 0
        self._spare, self._unbacked = _FreeRanges(), _FreeRanges()
        """The free ranges that still have their memory, and those that read as zeros."""
        self._unbacked.add(start, end - start)

    @property
    def backed(self) -> int:
        """The bytes that it may have memory for."""
        return self.used + self._spare.size

    def reuse(self, least: int, size: int) -> tuple[int, int] | None:
        """The start and the size of a range that has its memory: of `size`, or else of `least`."""
        if taken := self._spare.take(size, size) or self._spare.take(least, size):
            self.used += taken[1]
        return taken

    def take(self, size: int, capacity: int) -> tuple[int, int] | None:
        """A range of zeros. `used + size` must be within `capacity`."""
        for room in (capacity - size, 0):
            self.trim(room)
            if taken := self._unbacked.take(size, size):
                self.used += size
                return taken
        return None

    def free(self, start: int, size: int) -> None:
        self.used -= size
        self._spare.add(start, size)

    def trim(self, capacity: int) -> None:
        """Gives spare memory back to the system until the whole is within `capacity`."""
        while (excess := self.backed - capacity) > 0 and (
            taken := self._spare.take(1, in_pages(excess))
        ):
            memory.discard(self.descriptor, *taken)
            self._unbacked.add(*taken)
