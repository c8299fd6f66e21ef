"""Arranges an epoch by its samples' sizes: into buckets, and into batches of bounded size.

No sample leaves its shuffle window, so no block is decoded more often for it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed._order.epochs import Epochs
from h5feed._order.numbers import Numbers
from h5feed._order.order import Order, Picks, Window
from h5feed_protocol.permutation import Indices, Purpose, hashed, key_of

_STEPS_IN_POOL = 64
"""Larger pools pad less, and put the same samples together more often."""
_DEVIATIONS = 6
"""An epoch has so many standard deviations more batches than the first one needed."""


class Limit(NamedTuple):
    """One entry of `max_size`."""

    lengths: Indices
    """For each sample of the loader's data."""
    most: int


class Rearranged:
    """Another order's samples, each moved within its shuffle window."""

    def __init__(self, inner: Order, picks: Picks, batches: Indices | None = None) -> None:
        self._picks, self.windows = picks, inner.windows
        self.batches = batches
        """Under `max_size`, the position at which each batch begins, and then the length."""

    def __len__(self) -> int:
        return len(self._picks.samples)

    def take(self, positions: Indices) -> Picks:
        return self._picks.at(positions)


def bucketed(epochs: Epochs, epoch: int, partition: int, sizes: Indices, step: int) -> Rearranged:
    """Each pool is sorted, and its steps are shuffled. `step` is the partition's part of one."""
    order = epochs.order(epoch, partition)
    # A last step that is not full stays unsorted, or `drop_last` would always drop the extremes.
    end = len(order) // step * step
    picks, pools = _sorted_in_pools(epochs, order, sizes, step, end)
    places = _shuffled_steps(pools, np.arange(0, end + 1, step), _key(epochs, epoch))
    picks = picks.at(np.append(places, np.arange(end, len(order))))
    storage = epochs.datasets[0].storage
    if storage.random and not epochs.is_mix and epochs.partitions == 1:
        # Here a sample's draws count its repeats in the order in which they now come.
        picks = Picks(picks.samples, Numbers(storage.samples.at(picks.samples)).occurrences())
    return Rearranged(order, picks)


class Packing:
    """Cuts epochs into batches under `max_size`.

    Schedules and frameworks rely on `len(loader)`, so all epochs get equally many steps: a few more
    than the first one needs. The fullest batches are halved to make up that number.
    """

    def __init__(
        self,
        epochs: Epochs,
        limits: list[Limit],
        sizes: Indices | None,
        batch_size: int,
        world_size: int,
        fixed_epoch: int | None,
    ) -> None:
        """`sizes` are those of `bucket_by`."""
        self._epochs, self._limits, self._sizes = epochs, limits, sizes
        self._batch_size, self.ranks = batch_size, world_size // epochs.partitions
        """The ranks that take each partition's batches."""
        packed = self._packed(fixed_epoch or 0)
        spare = 0 if fixed_epoch is not None or not epochs.shuffle else self._spare(*packed[0][::2])
        wanted = -(-(max(len(batches) - 1 for *_, batches in packed) + spare) // self.ranks)
        self.steps = min(wanted, int(epochs.lengths[-1]) // self.ranks)
        self._first = {fixed_epoch or 0: packed}

    def orders(self, epoch: int) -> list[Rearranged]:
        """Those of all partitions."""
        packed = self._first.pop(epoch, None) or self._packed(epoch)
        needed = -(-max(len(batches) - 1 for *_, batches in packed) // self.ranks)
        count, orders = max(self.steps, needed) * self.ranks, []
        if count > self._epochs.lengths[-1]:
            raise ValueError(
                f"under max_size, the {self._epochs.length} samples cannot give every rank "
                f"{needed} batches; raise max_size or batch_size, or use fewer ranks"
            )
        for partition, (picks, pools, batches) in enumerate(packed):
            batches = _halved(batches, count)
            if pools is not None:
                places = _shuffled_steps(pools, batches[:: self.ranks], _key(self._epochs, epoch))
                batches = np.append(np.flatnonzero(np.isin(places, batches)), len(places))
                picks = picks.at(places)
            orders.append(Rearranged(self._epochs.order(epoch, partition), picks, batches))
        return orders

    def _packed(self, epoch: int) -> list[tuple[Picks, Indices | None, Indices]]:
        """For each partition: its samples, their pools, and batches that are as full as can be."""
        packed = []
        for partition in range(self._epochs.partitions):
            order = self._epochs.order(epoch, partition)
            picks, pools = order.take(np.arange(len(order))), None
            if self._sizes is not None:
                step = self.ranks * round(1 / self._costs(picks).mean())
                picks, pools = _sorted_in_pools(self._epochs, order, self._sizes, step, len(order))
            sums = [(np.cumsum(own[picks.samples]), most) for own, most in self._limits]
            batches = [start := 0]
            while start < len(order):
                stops = (
                    own.searchsorted(most + (own[start - 1] if start else 0), "right")
                    for own, most in sums
                )
                batches.append(start := min(start + self._batch_size, *map(int, stops)))
            packed.append((picks, pools, np.array(batches)))
        return packed

    def _costs(self, picks: Picks) -> NDArray[np.float64]:
        """The share of a batch that each sample takes."""
        shares = [lengths[picks.samples] / most for lengths, most in self._limits]
        costs: NDArray[np.float64] = np.maximum(np.max(shares, axis=0), 1 / self._batch_size)
        return costs

    def _spare(self, picks: Picks, batches: Indices) -> int:
        """How many more batches another epoch may need."""
        costs = self._costs(picks)
        fills = np.add.reduceat(costs, batches[:-1])
        full = fills[:-1] if len(fills) > 1 else fills
        variance = len(full) * full.var() + self._epochs.varies * len(costs) * costs.var()
        return 1 + round(_DEVIATIONS * math.sqrt(variance) / float(full.mean()))


def _key(epochs: Epochs, epoch: int) -> int:
    return key_of(Purpose.BUCKETS, *[epochs.seed, epoch] * epochs.shuffle)


def _sorted_in_pools(
    epochs: Epochs, order: Order, sizes: Indices, step: int, end: int
) -> tuple[Picks, Indices]:
    """Also gives the pool of each position before `end`. Shuffle windows are cut into pools."""
    windows: Iterator[Window] = (
        window for dataset in range(len(epochs.datasets)) for window in order.windows(dataset, 0)
    )
    lengths = np.diff(np.unique([0, end, *(min(window.stop, end) for window in windows)]))
    counts = -(-lengths // (_STEPS_IN_POOL * step))
    window = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(window)) - (np.cumsum(counts) - counts)[window]
    least, longer = np.divmod(lengths[window], counts[window])
    pools = np.repeat(np.arange(len(window)), least + (numbers < longer))
    picks = order.take(np.arange(len(order)))
    own = sizes[picks.samples[:end]]
    # Pools ascend and descend in turn, so a step that lies across two also gets similar sizes.
    by_size = np.lexsort((np.where(pools % 2, -own, own), pools))
    return picks.at(np.append(by_size, np.arange(end, len(order)))), pools


def _shuffled_steps(pools: Indices, steps: Indices, key: int) -> Indices:
    """For each position, the one that comes there once the steps within each pool are shuffled."""
    firsts, lasts = pools[steps[:-1]], pools[steps[1:] - 1]
    order, within = np.arange(len(firsts)), np.flatnonzero(firsts == lasts)
    order[within] = within[np.lexsort((hashed(within, key), firsts[within]))]
    counts = np.diff(steps)[order]
    places: Indices = np.repeat(steps[order] - (np.cumsum(counts) - counts), counts)
    return places + np.arange(steps[-1])


def _halved(batches: Indices, count: int) -> Indices:
    """Halves the batches with the most samples, until there are so many."""
    while missing := count + 1 - len(batches):
        sizes = np.diff(batches)
        largest = (-sizes).argsort(kind="stable")[:missing]
        batches = np.union1d(batches, batches[largest] + sizes[largest] // 2)
    return batches
