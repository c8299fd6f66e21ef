"""Deals a loader's samples into partitions, and puts each partition in order. There is no I/O.

The seed alone permutes the plan's groups, and that sequence is cut into equal partitions. So a node
meets the same samples in every epoch. Saved states rely on these orders, so they never change.
"""

from typing import NamedTuple

import numpy as np

from h5feed._epochs import ShuffleWindows, is_ascending
from h5feed._indices import occurrences
from h5feed_protocol import limits
from h5feed_protocol.messages import Opened, Start
from h5feed_protocol.order import Plan, Shuffle, Spans, positions_in
from h5feed_protocol.permutation import Indices, Purpose, mix, permute

_RUNS_IN_A_PARTITION = 64
"""Where a plan has no groups, equal runs of samples stand in for them. More runs would mix sorted
data better, and would have neighbouring nodes read more of the same pages."""


def plan_for_partitions(opened: Opened) -> Plan:
    """The dataset's plan, in groups that are small enough to be dealt."""
    return opened.fine_plan or opened.plan


class _Pieces(NamedTuple):
    """What one partition has of some groups, in ascending order. Only two can be partial."""

    groups: Indices
    firsts: Indices
    """Where each begins among the loader's samples, when those are sorted by group."""
    counts: Indices


class Partitioning:
    """Which partition has which of a loader's samples. Its source of requests owns it."""

    def __init__(self, opened: Opened, start: Start, indices: Indices | None) -> None:
        self.opened, self.start, self.indices = opened, start, indices
        counts = start.plan.sizes() if start.plan.groups else _equal_runs(start)
        self.group_bounds = np.concatenate([[0], np.cumsum(counts)])
        """Each group's first sample, and then the number of the dataset's samples."""
        self.by_group: Indices | None = None
        """The places in `indices`, sorted by the group of the sample there."""
        self.draws = occurrences(indices) if opened.random and indices is not None else None
        self.ascending = indices is None or is_ascending(indices)
        if indices is not None:
            groups = self.group_bounds[1:].searchsorted(indices, "right")
            self.by_group = groups.argsort(kind="stable")
            counts = np.bincount(groups, minlength=len(counts))
        key = mix(Purpose.PARTITIONS, start.seed)
        self._dealt = permute(np.arange(len(counts)), len(counts), key)
        self._firsts = np.cumsum(counts) - counts
        self._edges = np.concatenate([[0], np.cumsum(counts[self._dealt])])
        """Where each group begins when the groups are laid end to end as they were dealt."""

    def pieces(self, partition: int) -> _Pieces:
        """The first partitions have one sample more, where the samples do not divide evenly."""
        least, longer = divmod(int(self._edges[-1]), self.start.partitions)
        low, high = (one * least + min(one, longer) for one in (partition, partition + 1))
        first, stop = self._edges.searchsorted(low, "right") - 1, self._edges.searchsorted(high)
        edges = self._edges[first : stop + 1]
        groups, within = self._dealt[first:stop], edges.clip(low, high)
        firsts, counts = self._firsts[groups] + (within - edges)[:-1], np.diff(within)
        order = groups.argsort()
        order = order[counts[order] > 0]
        return _Pieces(groups[order], firsts[order], counts[order])


class PartitionEpoch:
    """One partition's samples in one epoch, by position. That epoch's generator owns it."""

    def __init__(self, partitioning: Partitioning, partition: int, epoch: int) -> None:
        self._partitioning, start = partitioning, partitioning.start
        self._pieces = pieces = partitioning.pieces(partition)
        self._edges = np.concatenate([[0], np.cumsum(pieces.counts)])
        self.length = int(self._edges[-1])
        self._shuffle: Shuffle | None = None
        self._in_order: Indices | None = None
        """Without a shuffle, the partition's places in `indices`, as the user has ordered them."""
        self.shuffle_windows: ShuffleWindows | None = None
        """None where nothing is worth leasing."""
        if start.shuffle:
            window = start.plan.window if start.plan.groups else len(pieces.counts)
            seed = mix(Purpose.PARTITIONS, start.seed, partition)
            self._shuffle = shuffle = Shuffle(pieces.counts, window, seed, epoch)
            if start.plan.groups:
                self.shuffle_windows = ShuffleWindows(
                    shuffle.bounds, lambda at: self._ranges(shuffle.groups(at))
                )
            return
        if partitioning.by_group is not None:
            self._in_order = np.sort(partitioning.by_group[self._grouped(np.arange(self.length))])
        if start.plan.groups and partitioning.opened.run and partitioning.ascending:
            each = max(partitioning.opened.run // int(np.diff(partitioning.group_bounds).max()), 1)
            self.shuffle_windows = ShuffleWindows(
                np.append(self._edges[:-1:each], self.length),
                lambda at: self._ranges(slice(at * each, (at + 1) * each)),
            )

    def take(self, spans: Spans) -> tuple[Indices, Indices | None]:
        """The samples at these positions, and how often each stands earlier in `indices`."""
        whole = self._partitioning
        places = self._shuffle.take(spans) if self._shuffle else positions_in(spans)
        if whole.indices is None or whole.by_group is None:
            return self._grouped(places), None
        if self._in_order is None:
            places = whole.by_group[self._grouped(places)]
        else:
            places = self._in_order[places]
        return whole.indices[places], None if whole.draws is None else whole.draws[places]

    def _grouped(self, places: Indices) -> Indices:
        """From places within the partition, to those among all samples sorted by group."""
        piece = self._edges.searchsorted(places, "right") - 1
        grouped: Indices = self._pieces.firsts[piece] + places - self._edges[piece]
        return grouped

    def _ranges(self, pieces: Indices | slice) -> tuple[Indices, Indices]:
        groups, bounds = self._pieces.groups[pieces], self._partitioning.group_bounds
        return bounds[groups], bounds[groups + 1]


def _equal_runs(start: Start) -> Indices:
    samples = start.plan.samples
    runs = min(_RUNS_IN_A_PARTITION * start.partitions, limits.MAX_GROUPS, samples)
    least, longer = divmod(samples, runs)
    return least + (np.arange(runs) < longer)
