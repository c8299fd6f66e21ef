"""Arranges an epoch by its samples' sizes: into buckets, and into batches of bounded size.

No sample leaves its shuffle window, so no block is decoded more often for it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed._order.epochs import Epochs
from h5feed._order.numbers import Numbers, counted_up
from h5feed._order.order import Order, Picks, Window
from h5feed_protocol.order import Recent
from h5feed_protocol.permutation import Indices, Purpose, hashed, key_of
from h5feed_protocol.text import counted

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

    def __init__(self, inner: Order, picks: Picks) -> None:
        self._picks, self.windows = picks, inner.windows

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


class PackedEpoch(NamedTuple):
    """An epoch under `max_size`. The lists have an entry for each partition."""

    orders: list[Rearranged]
    batches: list[Indices]
    """The position at which each batch begins, and then the partition's length."""
    steps: Indices
    """The position of the cursor before each step, and then the epoch's length."""


class _Filled(NamedTuple):
    """One partition's samples, in batches that are as full as can be."""

    picks: Picks
    pools: Indices | None
    """Under `bucket_by`, each sample's pool."""
    batches: Indices


class Packer:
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
        filled = self._filled(fixed_epoch or 0)
        self._first, self._packed = {fixed_epoch or 0: filled}, Recent[PackedEpoch]()
        spare = self._spare(filled[0]) if epochs.shuffle and fixed_epoch is None else 0
        self._most_steps = int(epochs.lengths[-1]) // self.ranks
        self._steps = min(self._steps_for(filled, spare), self._most_steps)

    def __getitem__(self, epoch: int) -> PackedEpoch:
        return self._packed.get(epoch, self._pack)

    def _steps_for(self, filled: list[_Filled], spare: int = 0) -> int:
        return -(-(max(len(batches) - 1 for *_, batches in filled) + spare) // self.ranks)

    def _pack(self, epoch: int) -> PackedEpoch:
        filled, epochs = self._first.pop(epoch, None) or self._filled(epoch), self._epochs
        if (steps := max(self._steps, self._steps_for(filled))) > self._most_steps:
            raise ValueError(
                f"under max_size, the {epochs.length} samples cannot give every rank "
                f"{counted(steps, 'step')}; use fewer ranks or more samples"
                + (", or raise max_size or batch_size" if self._most_steps else "")
            )
        orders, all_batches = [], []
        for partition, (picks, pools, batches) in enumerate(filled):
            batches = _halved(batches, steps * self.ranks)
            if pools is not None:
                places = _shuffled_steps(pools, batches[:: self.ranks], _key(epochs, epoch))
                batches = np.append(np.flatnonzero(np.isin(places, batches)), len(places))
                picks = picks.at(places)
            orders.append(Rearranged(epochs.order(epoch, partition), picks))
            all_batches.append(batches)
        return PackedEpoch(orders, all_batches, np.sum(all_batches, axis=0)[:: self.ranks])

    def _filled(self, epoch: int) -> list[_Filled]:
        return [self._fill(self._epochs.order(epoch, at)) for at in range(self._epochs.partitions)]

    def _fill(self, order: Order) -> _Filled:
        picks, pools = order.take(np.arange(len(order))), None
        if self._sizes is not None:
            step = self.ranks * round(1 / self._costs(picks).mean())
            picks, pools = _sorted_in_pools(self._epochs, order, self._sizes, step, len(order))
        # For each limit: the summed lengths before each position, and the most for one batch.
        sums = [(np.append(0, sizes[picks.samples].cumsum()), most) for sizes, most in self._limits]
        batches = [0]
        while (start := batches[-1]) < len(order):
            stops = (
                before.searchsorted(before[start] + most, "right") - 1 for before, most in sums
            )
            batches.append(min(start + self._batch_size, *map(int, stops)))
        return _Filled(picks, pools, np.array(batches))

    def _costs(self, picks: Picks) -> NDArray[np.float64]:
        """The share of a batch that each sample takes."""
        shares = [lengths[picks.samples] / most for lengths, most in self._limits]
        costs: NDArray[np.float64] = np.maximum(np.max(shares, axis=0), 1 / self._batch_size)
        return costs

    def _spare(self, filled: _Filled) -> int:
        """How many more batches another epoch may need."""
        costs = self._costs(filled.picks)
        fills = np.add.reduceat(costs, filled.batches[:-1])
        full = fills[:-1] if len(fills) > 1 else fills
        variance = len(full) * full.var() + self._epochs.varies * len(costs) * costs.var()
        return 1 + round(_DEVIATIONS * math.sqrt(variance) / float(full.mean()))


def _key(epochs: Epochs, epoch: int) -> int:
    return key_of(Purpose.BUCKETS, *((epochs.seed, epoch) if epochs.shuffle else ()))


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
    least, longer = np.divmod(lengths[window], counts[window])
    pools = np.repeat(np.arange(len(window)), least + (counted_up(0, counts) < longer))
    picks = order.take(np.arange(len(order)))
    sizes = sizes[picks.samples[:end]]
    # Pools ascend and descend in turn, so a step that lies across two also gets similar sizes.
    by_size = np.lexsort((np.where(pools % 2, -sizes, sizes), pools))
    return picks.at(np.append(by_size, np.arange(end, len(order)))), pools


def _shuffled_steps(pools: Indices, steps: Indices, key: int) -> Indices:
    """For each position, the one that comes there once the steps within each pool are shuffled."""
    firsts, lasts = pools[steps[:-1]], pools[steps[1:] - 1]
    order, within = np.arange(len(firsts)), np.flatnonzero(firsts == lasts)
    order[within] = within[np.lexsort((hashed(within, key), firsts[within]))]
    return counted_up(steps[order], np.diff(steps)[order])


def _halved(batches: Indices, count: int) -> Indices:
    """Halves the batches with the most samples, until there are so many."""
    while missing := count + 1 - len(batches):
        sizes = np.diff(batches)
        largest = (-sizes).argsort(kind="stable")[:missing]
        batches = np.union1d(batches, batches[largest] + sizes[largest] // 2)
    return batches
