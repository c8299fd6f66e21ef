"""The orders of one dataset: its samples as listed, divided into partitions, and shuffled."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from h5feed._order.numbers import Numbers
from h5feed._order.order import Order, Picks, Ranges, Window, gather, merged
from h5feed_protocol import limits
from h5feed_protocol.order import Plan, Shuffle
from h5feed_protocol.permutation import Indices, Purpose, key_of, permute

_RUNS_IN_A_PARTITION = 64
"""Where a plan has no groups, equal runs of samples stand in for them. More runs would mix sorted
data better, and would have neighbouring nodes read more of the same pages."""
_RANGES_OF_A_RUN = 256


class Storage(NamedTuple):
    """What an order must know of the dataset that it goes through."""

    samples: Numbers
    """The server's number for each of its samples."""
    plan: Plan
    bounds: Indices
    """Where each group begins in the server's numbers, and where the last one ends."""
    run: int
    """As `Opened.run`."""
    random: bool
    """Whether draws make a difference."""
    has_partners: bool
    """Whether it is the first part of a zip, whose other parts have to be told the samples."""


def group_bounds(plan: Plan, partitions: int) -> Indices:
    sizes = plan.sizes()
    if partitions and not plan.groups:
        runs = min(_RUNS_IN_A_PARTITION * partitions, limits.MAX_GROUPS, plan.samples)
        sizes = even_shares(plan.samples, runs)
    return np.append(0, np.cumsum(sizes))


class Grouped(NamedTuple):
    """Some positions of a `Listed`, sorted by the group in which their samples lie."""

    positions: Numbers
    groups: Indices
    counts: Indices


class Listed:
    """Samples in the order in which they are given."""

    def __init__(self, storage: Storage, samples: Numbers, draws: Indices | None = None) -> None:
        self.storage, self._samples, self._draws = storage, samples, draws

    @classmethod
    def of(cls, storage: Storage, samples: Numbers) -> "Listed":
        draws = storage.samples.subset(samples).occurrences() if storage.random else None
        return cls(storage, samples, draws)

    def __len__(self) -> int:
        return len(self._samples)

    def take(self, positions: Indices) -> Picks:
        """The positions need not ascend."""
        draws = None if self._draws is None else self._draws[positions]
        return Picks(self._samples.at(positions), draws)

    def windows(self, _: int, start: int) -> Iterator[Window]:
        """Where the samples ascend, those within each run of the storage are one."""
        run, numbers = self.storage.run, self._numbers
        while run and numbers.ascending and start < len(self):
            first = int(numbers.at(np.array([start]))[0]) // run * run
            low, start = numbers.count_below(np.array([first, first + run])).tolist()
            yield Window(start, functools.partial(self._ranges, low, start))

    def only(self, positions: Numbers) -> "Listed":
        """The samples at these positions, in the order that they have here."""
        positions = positions if positions.ascending else Numbers(np.sort(positions.array()))
        draws = None if self._draws is None else self._draws[positions.array()]
        return Listed(self.storage, self._samples.subset(positions), draws)

    @functools.cached_property
    def grouped(self) -> Grouped:
        bounds, positions = self.storage.bounds, Numbers.all(len(self))
        if len(bounds) == 2:
            counts = np.array([len(self)])
        elif self._numbers.ascending:
            counts = np.diff(self._numbers.count_below(bounds))
        else:
            groups = bounds[1:].searchsorted(self._numbers.array(), "right")
            positions = Numbers(groups.argsort(kind="stable"))
            counts = np.bincount(groups, minlength=len(bounds) - 1)
        return Grouped(positions, np.flatnonzero(counts), counts[counts > 0])

    @functools.cached_property
    def _numbers(self) -> Numbers:
        return self.storage.samples.subset(self._samples)

    def _ranges(self, start: int, stop: int) -> Ranges:
        numbers = self._numbers.subset(Numbers.of_range(start, stop))
        return merged([numbers.ranges()], gap=self.storage.run // _RANGES_OF_A_RUN)


class Partitions:
    """The seed alone permutes the groups, and that sequence is cut into equal partitions.

    So a node meets the same samples in every epoch, or nearly the same where they are drawn.
    """

    def __init__(self, listed: Listed, count: int, seed: int) -> None:
        self._grouped = grouped = listed.grouped
        self._bounds = np.append(0, np.cumsum(even_shares(len(listed), count)))
        counts = np.zeros(len(listed.storage.bounds) - 1, np.int64)
        counts[grouped.groups] = grouped.counts
        self._firsts = np.cumsum(counts) - counts
        self._dealt = permute(np.arange(len(counts)), len(counts), key_of(Purpose.PARTITIONS, seed))
        self._edges = np.append(0, np.cumsum(counts[self._dealt]))
        """Where each group begins when the groups are laid end to end as they were dealt."""

    def __getitem__(self, partition: int) -> Grouped:
        low, high = self._bounds[partition : partition + 2]
        first, stop = self._edges.searchsorted(low, "right") - 1, self._edges.searchsorted(high)
        edges = self._edges[first : stop + 1]
        groups, within = self._dealt[first:stop], edges.clip(low, high)
        firsts, counts = self._firsts[groups] + (within - edges)[:-1], np.diff(within)
        order = groups.argsort()
        order = order[counts[order] > 0]
        places = Numbers.of_ranges(firsts[order], (firsts + counts)[order])
        return Grouped(self._grouped.positions.subset(places), groups[order], counts[order])


class ShuffledGroups:
    """The groups permuted, and the samples mixed within each shuffle window."""

    def __init__(self, listed: Listed, grouped: Grouped, seed: int, epoch: int) -> None:
        self._listed, self._grouped, plan = listed, grouped, listed.storage.plan
        window = plan.window if plan.groups else len(grouped.groups)
        self._shuffle = Shuffle(grouped.counts, window, seed, epoch)

    def __len__(self) -> int:
        return len(self._grouped.positions)

    def take(self, positions: Indices) -> Picks:
        return self._listed.take(self._grouped.positions.at(self._shuffle.take(positions)))

    def windows(self, _: int, start: int) -> Iterator[Window]:
        stops = self._shuffle.bounds[1:]
        if self._listed.storage.plan.groups:
            for number in range(stops.searchsorted(start, "right"), len(stops)):
                yield Window(int(stops[number]), functools.partial(self._ranges, number))

    def _ranges(self, window: int) -> Ranges:
        groups = self._grouped.groups[self._shuffle.groups(window)]
        return self._listed.storage.bounds[groups], self._listed.storage.bounds[groups + 1]


class Cycles:
    """So many samples an epoch, from an order that goes round and round.

    Each cycle has the order that it would have as an epoch by itself, and an epoch goes on where
    the last one left. So no sample repeats before all have come.
    """

    def __init__(
        self, cycle_of: Callable[[int], Order], length: int, count: int, epoch: int, random: bool
    ) -> None:
        self._cycle_of, self._length, self._count, self._random = cycle_of, length, count, random
        self._first, self._offset = divmod(epoch * count, length)

    def __len__(self) -> int:
        return self._count

    def take(self, positions: Indices) -> Picks:
        return gather(self._take, *np.divmod(positions + self._offset, self._length))

    def windows(self, dataset: int, start: int) -> Iterator[Window]:
        first, start = divmod(start + self._offset, self._length)
        for cycle in range(first, -(-(self._count + self._offset) // self._length)):
            shift, window = cycle * self._length - self._offset, None
            for window in self._cycle_of(self._first + cycle).windows(dataset, start):
                yield window._replace(stop=window.stop + shift)
            if not window:
                return
            start = 0

    def _take(self, cycle: int, positions: Indices) -> Picks:
        picks = self._cycle_of(self._first + cycle).take(positions)
        return picks.drawn_later(cycle * self._length) if self._random and cycle else picks


def even_shares(total: int, count: int) -> Indices:
    """The first have one more, where the total does not divide."""
    least, longer = divmod(total, count)
    return least + (np.arange(count) < longer)
