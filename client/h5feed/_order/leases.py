"""Follows the shuffle windows that a rank passes, so that the server keeps their blocks."""

import functools
import math
from collections.abc import Iterator, Sequence

from h5feed._order.order import Ranges, Window, merged
from h5feed_protocol.messages import Lease
from h5feed_protocol.permutation import Indices

_MOST_CUTS = 256
"""The most shuffle windows of a dataset that one read names, which keeps it within the limits."""


class WindowLeases:
    """One dataset's leases in one epoch. The positions that it is given never go back."""

    def __init__(self, windows: Sequence[Iterator[Window]], epoch: int, first: int) -> None:
        """`windows` has those of each partition that the rank reads. Numbers begin at `first`."""
        self._upcoming = windows[0] if len(windows) == 1 else _joined(windows)
        self._current, self._next = next(self._upcoming, None), next(self._upcoming, None)
        self._epoch, self.number = epoch, first
        self._announced: list[Lease] = []

    def __bool__(self) -> bool:
        return self._current is not None

    def stop_after(self, position: int) -> float:
        """Moves on to the shuffle window that holds a position, and says where it ends."""
        while self._current and self._next and self._current.stop <= position:
            self._current, self._next = self._next, next(self._upcoming, None)
            self.number += 1
        return self._current.stop if self._current and self._next else math.inf

    def cuts(self, positions: Indices) -> list[tuple[int, int]]:
        """These ascending positions as runs: each one's lease, and its length."""
        cuts, done = [], 0
        while done < len(positions):
            stop = self.stop_after(int(positions[done]))
            end = len(positions) if positions[-1] < stop else int(positions.searchsorted(stop))
            cuts.append((self.number, end - done))
            done = end
        # Naming only the last lease still ends the earlier ones.
        return cuts if len(cuts) <= _MOST_CUTS else [(self.number, done)]

    def announced(self) -> list[Lease]:
        """Those of the current shuffle window and the next. Earlier ones end with this read."""
        if not self._announced or self._announced[0].number != self.number:
            known = {lease.number: lease for lease in self._announced}
            self._announced = [
                known.get(number) or Lease(number, self._epoch, *window.ranges())
                for number, window in enumerate((self._current, self._next), self.number)
                if window
            ]
        return self._announced


def _joined(partitions: Sequence[Iterator[Window]]) -> Iterator[Window]:
    """A server knows one current lease, so that covers a shuffle window of each partition."""
    current = {rest: window for rest in partitions if (window := next(rest, None))}
    while current:
        stop = min(window.stop for window in current.values())
        yield Window(stop, functools.partial(_ranges, list(current.values())))
        for rest in [rest for rest, window in current.items() if window.stop == stop]:
            if window := next(rest, None):
                current[rest] = window
            else:
                del current[rest]


def _ranges(windows: list[Window]) -> Ranges:
    return merged([window.ranges() for window in windows])
