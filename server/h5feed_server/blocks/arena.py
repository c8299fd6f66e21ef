"""Hands out ranges of the arena, the shared memory in which blocks lie.

A freed range keeps its memory for the next block of its size, because writing to memory that is
already there costs a fraction of getting it anew. The arena is sparse and twice as large as the
budget, so that gaps between blocks take no memory and seldom leave a block without a place.
"""

from collections import defaultdict
from collections.abc import Callable


class RangeAllocator:
    """Hands out ranges of numbers one after another, and goes round again once it is at the end."""

    def __init__(self, size: int) -> None:
        self._ahead = [(0, size)]
        """The free ranges that are yet to be passed, with the next one last."""
        self._behind: list[tuple[int, int]] = []

    def take(self, size: int) -> int | None:
        for _ in range(2):
            while self._ahead:
                start, stop = self._ahead.pop()
                if stop - start >= size:
                    self._ahead.append((start + size, stop))
                    return start
                self._behind.append((start, stop))
            self.rewind()
        return None

    def take_between(self, least: int, most: int) -> tuple[int, int] | None:
        """The start and size of the next free range that has `least`, cut to `most`."""
        if (start := self.take(least)) is None:
            return None
        stop = self._ahead.pop()[1]
        self._ahead.append((rest := min(start + most, stop), stop))
        return start, rest - start

    def put_back(self, start: int, size: int) -> None:
        """As `give_back`, but the range is the next to be handed out."""
        stop = start + size
        if self._ahead and self._ahead[-1][0] == stop:
            stop = self._ahead.pop()[1]
        self._ahead.append((start, stop))

    def give_back(self, start: int, size: int) -> None:
        self._behind.append((start, start + size))

    def rewind(self) -> None:
        """Joins the free ranges that touch, and goes on from the lowest."""
        joined: list[tuple[int, int]] = []
        for start, stop in sorted(self._ahead + self._behind, reverse=True):
            if joined and joined[-1][0] == stop:
                stop = joined.pop()[1]
            joined.append((start, stop))
        self._ahead, self._behind = joined, []


class ArenaAllocator:
    """The dispatcher's account of the arena. `BlockTable` owns it."""

    def __init__(self, budget: int, discard: Callable[[int, int], None]) -> None:
        """`discard` gives the memory of a range back to the system."""
        self.size = 2 * budget
        self.top = 0
        """Where the part of the arena that was never used begins."""
        self.used = 0
        self.spare = 0
        """The bytes of freed ranges that still have their memory."""
        self._discard = discard
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        self._without_memory = RangeAllocator(self.size)

    def take(self, size: int, capacity: int) -> int | None:
        """The caller has made sure that `used + size` is within `capacity`."""
        if self._spare[size]:
            self.spare -= size
            self.used += size
            return self._spare[size].pop()
        self.trim(capacity - size)
        address = self._without_memory.take(size)
        if address is not None:
            self.used, self.top = self.used + size, max(self.top, address + size)
        return address

    def take_between(self, least: int, most: int, capacity: int) -> tuple[int, int] | None:
        """A range for contents of unknown size. `used + most` must be within `capacity`."""
        self.trim(capacity - most)
        if taken := self._without_memory.take_between(least, most):
            self.used, self.top = self.used + taken[1], max(self.top, sum(taken))
        return taken

    def put_back(self, address: int, size: int) -> None:
        """Frees all or the end of a range from `take_between`, together with its memory."""
        if size:
            self.used -= size
            self._without_memory.put_back(address, size)
            self._discard(address, size)

    def free(self, address: int, size: int) -> None:
        self.used -= size
        self.spare += size
        self._spare[size].append(address)

    def trim(self, capacity: int) -> None:
        """Gives spare memory back until the whole is within `capacity`."""
        for size, addresses in self._spare.items() if self.used + self.spare > capacity else ():
            while addresses and self.used + self.spare > capacity:
                self.spare -= size
                self._without_memory.give_back(address := addresses.pop(), size)
                self._discard(address, size)
