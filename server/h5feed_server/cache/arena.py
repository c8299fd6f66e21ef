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


class Arena:
    """The dispatcher's account of the arena."""

    def __init__(self, budget: int, seats: int) -> None:
        start = in_pages(SharedTable.size(seats))
        # The process's limits allow for twice the budget, so the table's part comes out of that.
        end = 2 * budget + start * (budget < 8 * start)
        self.descriptor = memory.create("h5feed-cache", end)
        self.table = SharedTable(memory.view(self.descriptor, end), seats)
        self.used = 0
        self.spare = 0
        """The bytes of freed ranges that still have their memory."""
        self._spare: list[tuple[int, int]] = []
        """Their sizes and starts, in order."""
        self._unbacked = [(start, end)]
        """The starts and stops of the other free ranges, in order. They read as zeros."""

    def reuse(self, least: int, size: int) -> tuple[int, int] | None:
        """The start and size of a spare range: of `size` or a little more, or else of `least`."""
        at = bisect.bisect_left(self._spare, (size, 0))
        if at == len(self._spare) or self._spare[at][0] > size + size // 8:
            at -= 1
        if at < 0 or self._spare[at][0] < least:
            return None
        size, start = self._spare.pop(at)
        self.used, self.spare = self.used + size, self.spare - size
        return start, size

    def take(self, size: int, capacity: int) -> int | None:
        """The start of a range of zeros. `used + size` must be within `capacity`."""
        for room in (capacity - size, 0):
            self.trim(room)
            for at, (start, stop) in enumerate(self._unbacked):
                if stop - start >= size:
                    self._unbacked[at : at + 1] = [(start + size, stop)] * (stop - start > size)
                    self.used += size
                    return start
        return None

    def free(self, start: int, size: int) -> None:
        self.used, self.spare = self.used - size, self.spare + size
        bisect.insort(self._spare, (size, start))

    def trim(self, capacity: int) -> None:
        """Gives spare memory back to the system until the whole is within `capacity`."""
        free = self._unbacked
        while self._spare and self.used + self.spare > capacity:
            size, start = self._spare.pop(0)
            self.spare, stop = self.spare - size, start + size
            memory.discard(self.descriptor, start, size)
            at = bisect.bisect(free, (start, stop))
            if at < len(free) and free[at][0] == stop:
                stop = free.pop(at)[1]
            if at and free[at - 1][1] == start:
                start = free.pop(at := at - 1)[0]
            free.insert(at, (start, stop))
