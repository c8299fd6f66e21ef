"""Which of a mix's datasets gives the sample at each position of an epoch.

It is a pure function of the counts, the seed and the epoch, and its memory does not grow with the
epoch. Saved states rely on it, so it never changes.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from h5feed_protocol.permutation import Indices, Purpose, mix, uniform

_PAGE = 8192
"""About so many positions are worked out together."""


class _Page(NamedTuple):
    """Consecutive positions of one epoch. An interleaving keeps the latest."""

    epoch: int
    start: int
    stop: int
    owners: Indices
    numbers: Indices


class Interleaving:
    """Deals each dataset its count of an epoch's positions. Each reader of a mix owns one.

    Unshuffled, the datasets follow one another. Shuffled, each one's positions lie at random but
    evenly, so that every batch has nearly the epoch's shares.
    """

    def __init__(self, counts: Sequence[int], shuffle: bool, seed: int) -> None:
        self._counts, self._shuffle, self._seed = counts, shuffle, seed
        self._pages = -(-sum(counts) // _PAGE)
        self._page = _Page(-1, 0, 0, np.empty(0, np.int64), np.empty(0, np.int64))

    def at(self, epoch: int, start: int, stop: int) -> tuple[Indices, Indices]:
        """For each position, its dataset, and how many of the earlier positions that one has."""
        owners, numbers = [], []
        while start < stop:
            page = self._page
            if page.epoch != epoch or not page.start <= start < page.stop:
                page = self._page = self._page_with(epoch, start)
            within = slice(start - page.start, stop - page.start)
            owners.append(page.owners[within])
            numbers.append(page.numbers[within])
            start = page.stop
        if len(owners) == 1:
            return owners[0], numbers[0]
        return np.concatenate(owners), np.concatenate(numbers)

    def _before(self, page: int) -> list[int]:
        """How many positions each dataset has on the earlier pages."""
        if self._shuffle:
            return [count * page // self._pages for count in self._counts]
        starts = np.cumsum(self._counts) - self._counts
        return list(np.clip(page * _PAGE - starts, 0, self._counts).tolist())

    def _page_with(self, epoch: int, position: int) -> _Page:
        pages = range(self._pages)
        number = bisect.bisect_right(pages, position, key=lambda one: sum(self._before(one))) - 1
        before = np.array(self._before(number))
        counts = self._before(number + 1) - before
        owners = np.repeat(np.arange(len(counts)), counts)
        within = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        if self._shuffle:
            # With strict turns, a rank or a place in the batch could always get the same dataset.
            jitter = uniform(len(owners), mix(Purpose.INTERLEAVING, self._seed, epoch, number))
            order = ((within + jitter) / counts[owners]).argsort(kind="stable")
            owners, within = owners[order], within[order]
        start = int(before.sum())
        return _Page(epoch, start, start + len(owners), owners, before[owners] + within)
