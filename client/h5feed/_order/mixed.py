"""The order of a mix: which dataset gives the sample at each position, from an order of its own."""

import bisect
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5feed._order.numbers import Numbers, counted_up
from h5feed._order.order import Order, Picks, Window, gather
from h5feed_protocol.permutation import Indices, key_of, uniform

_PAGE = 8192
"""About so many positions are worked out together."""


class _Page(NamedTuple):
    """Consecutive positions of a mix."""

    start: int
    datasets: Indices
    positions: Indices
    """For each, the position in its dataset's own order."""


class Mixed:
    """Deals each dataset as many positions as its order has.

    Without a key, the datasets follow one another. With one, each dataset's positions lie at random
    but evenly, so that every batch has nearly the epoch's shares.
    """

    def __init__(
        self,
        orders: Sequence[Order | None],
        firsts: Indices,
        key: tuple[int, ...] | None,
        datasets: Indices | None = None,
    ) -> None:
        """`firsts` has each dataset's first number in the mix, and `datasets` any given pattern."""
        self._orders, self._firsts, self._key = orders, firsts, key
        self._counts = [len(order or ()) for order in orders]
        self._pages = -(-len(self) // _PAGE)
        self._page = _Page(0, firsts[:0], firsts[:0])
        if datasets is not None:
            positions = Numbers(datasets).occurrences()
            self._page = _Page(0, datasets, datasets * 0 if positions is None else positions)

    def __len__(self) -> int:
        return sum(self._counts)

    def take(self, positions: Indices) -> Picks:
        datasets, own = [], []
        while len(positions):
            page = self._page_with(int(positions[0]))
            count = positions.searchsorted(page.start + len(page.datasets))
            places, positions = positions[:count] - page.start, positions[count:]
            datasets.append(page.datasets[places])
            own.append(page.positions[places])
        return gather(self._take, np.concatenate(datasets), np.concatenate(own))

    def windows(self, dataset: int, start: int) -> Iterator[Window]:
        page, order = self._page_with(start), self._orders[dataset]
        earlier = np.count_nonzero(page.datasets[: start - page.start] == dataset)
        own = self._before(self._number_of(page.start))[dataset] + int(earlier)
        for window in order.windows(dataset, own) if order and own < len(order) else ():
            yield window._replace(stop=self._position_of(dataset, window.stop))

    def _take(self, dataset: int, positions: Indices) -> Picks:
        order = self._orders[dataset]
        assert order
        samples, draws = order.take(positions)
        return Picks(samples + self._firsts[dataset], draws)

    def _position_of(self, dataset: int, own: int) -> int:
        if own >= self._counts[dataset]:
            return len(self)
        number = bisect.bisect(range(self._pages), own, key=lambda at: self._before(at)[dataset])
        page = self._page_with(sum(self._before(number - 1)))
        return page.start + int(((page.datasets == dataset) & (page.positions == own)).argmax())

    def _before(self, page: int) -> list[int]:
        """How many positions each dataset has on the earlier pages."""
        if self._key:
            return [count * page // self._pages for count in self._counts]
        starts = np.cumsum(self._counts) - self._counts
        return list(np.clip(page * _PAGE - starts, 0, self._counts).tolist())

    def _number_of(self, position: int) -> int:
        return bisect.bisect(range(self._pages), position, key=lambda at: sum(self._before(at))) - 1

    def _page_with(self, position: int) -> _Page:
        if 0 <= position - self._page.start < len(self._page.datasets):
            return self._page
        number = self._number_of(position)
        before = np.array(self._before(number))
        counts = self._before(number + 1) - before
        datasets = np.repeat(np.arange(len(counts)), counts)
        within = counted_up(0, counts)
        if self._key:
            # With strict turns, a rank or a place in the batch could always get the same dataset.
            jitter = uniform(len(datasets), key_of(*self._key, number))
            order = ((within + jitter) / counts[datasets]).argsort(kind="stable")
            datasets, within = datasets[order], within[order]
        self._page = _Page(int(before.sum()), datasets, before[datasets] + within)
        return self._page
