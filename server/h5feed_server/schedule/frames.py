"""Hands out ranges of the arena.

A freed frame keeps its memory for the next block of its size, because writing to memory that is
already there costs a fraction of getting it anew. The arena itself is sparse, so its addresses
are free, and there is no fragmentation to manage.
"""

from collections import defaultdict

from h5feed_server.schedule.actions import Action, Discard


class Frames:
    def __init__(self, budget: int, actions: list[Action]) -> None:
        self.arena_size = 2 * budget
        self.top = 0
        """Where the part of the arena that was never used begins."""
        self.used = 0
        self.spare = 0
        """Bytes in freed frames that still have their memory."""
        self._actions = actions
        self._spare: defaultdict[int, list[int]] = defaultdict(list)
        self._hollow: defaultdict[int, list[int]] = defaultdict(list)

    def take(self, size: int, capacity: int) -> int:
        """The caller has made sure that `used + size` is within `capacity`."""
        self.used += size
        if self._spare[size]:
            self.spare -= size
            return self._spare[size].pop()
        self.trim(capacity)
        return self.reserve(size)

    def free(self, address: int, size: int) -> None:
        self.used -= size
        self.spare += size
        self._spare[size].append(address)

    def reserve(self, size: int) -> int:
        """Addresses only: no memory is counted."""
        if self._hollow[size]:
            return self._hollow[size].pop()
        self.top += size
        while self.top > self.arena_size:
            self.arena_size *= 2
        return self.top - size

    def discard(self, address: int, size: int) -> None:
        self._hollow[size].append(address)
        self._actions.append(Discard(address, size))

    def trim(self, capacity: int) -> None:
        """Gives spare frames back until the memory is within `capacity`."""
        for size, addresses in self._spare.items():
            while addresses and self.used + self.spare > capacity:
                self.spare -= size
                self.discard(addresses.pop(), size)
