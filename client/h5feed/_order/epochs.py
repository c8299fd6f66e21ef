"""Puts a loader's orders together, for any epoch and partition."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from h5feed._order.draws import Classes, Weights
from h5feed._order.listed import Cycles, Listed, Partitions, ShuffledGroups, Storage, even_shares
from h5feed._order.mixed import Mixed
from h5feed._order.numbers import Numbers
from h5feed._order.order import Order
from h5feed_protocol.order import Recent
from h5feed_protocol.permutation import Indices, Purpose, key_of


class Choice(NamedTuple):
    """What a loader takes of one dataset."""

    samples: Numbers
    draws: Weights | Classes | None
    """Draws among those, where it is given."""
    length: int
    """The samples in one cycle through them."""
    per_epoch: int
    """The samples in one epoch."""


class DatasetOrders:
    """The orders of one dataset's samples."""

    def __init__(
        self, storage: Storage, choice: Choice, shuffle: bool, seed: int, partitions: int
    ) -> None:
        self.storage, self.choice, self._shuffle, self._seed = storage, choice, shuffle, seed
        self._partitions = partitions
        self._lists = Recent[tuple[Listed, Partitions | None]]()
        self._cycles = Recent[dict[int, Order]]()

    def order(self, epoch: int, partition: int) -> Order | None:
        """None where the dataset gives no sample."""
        shares = self._partitions or 1
        length, count = (
            total // shares + (partition < total % shares)
            for total in (self.choice.length, self.choice.per_epoch)
        )
        cycle_of = functools.partial(self._cycle, partition)
        if not count or count == length:
            return cycle_of(epoch) if count else None
        return Cycles(cycle_of, length, count, epoch, self.storage.random)

    def _cycle(self, partition: int, number: int) -> Order:
        orders = self._cycles.get(number, lambda _: {})
        if partition not in orders:
            listed, dealt = self._lists.get(number if self.choice.draws else 0, self._listed)
            if not self._shuffle:
                orders[partition] = listed.only(dealt[partition].positions) if dealt else listed
            elif dealt:
                seed = key_of(Purpose.PARTITIONS, self._seed, partition)
                orders[partition] = ShuffledGroups(listed, dealt[partition], seed, number)
            else:
                orders[partition] = ShuffledGroups(listed, listed.grouped, self._seed, number)
        return orders[partition]

    def _listed(self, number: int) -> tuple[Listed, Partitions | None]:
        samples, draws, length, _ = self.choice
        if draws:
            samples = samples.subset(Numbers(draws.draw(length, self._seed, number)))
        listed = Listed.of(self.storage, samples)
        dealt = Partitions(listed, self._partitions, self._seed) if self._partitions else None
        return listed, dealt


class Epochs:
    """The orders of all of a loader's data."""

    def __init__(
        self,
        storages: Sequence[Storage],
        choices: Sequence[Choice],
        shuffle: bool,
        seed: int,
        partitions: int,
        is_mix: bool,
        pattern: Indices | None,
    ) -> None:
        """`partitions` is 0 where none were asked for. `pattern` is as `Mixed` takes it."""
        self.shuffle, self.seed, self.partitions = shuffle, seed, partitions or 1
        self.is_mix, self._pattern = is_mix, None if shuffle or partitions else pattern
        self.datasets = [
            DatasetOrders(storage, choice, shuffle, seed_of(seed, at, is_mix), partitions)
            for at, (storage, choice) in enumerate(zip(storages, choices, strict=True))
        ]
        self.firsts = np.cumsum([0, *(len(storage.samples) for storage in storages[:-1])])
        """Each dataset's first number among the samples of all."""
        counts = [choice.per_epoch for choice in choices]
        self._earlier = np.cumsum([0, *counts]).tolist()
        self.length = sum(counts)
        self.lengths = even_shares(self.length, self.partitions)
        """Those of the partitions."""
        self.varies = any(choice.draws or choice.per_epoch != choice.length for choice in choices)
        """Whether epochs differ in their samples, and not only in their order."""
        whole = storages[0].samples.whole and choices[0].samples.whole
        self.is_plain = whole and not (
            self.varies or partitions or is_mix or storages[0].has_partners
        )
        """Whether the server can work out the samples from their positions."""

    def order(self, epoch: int, partition: int) -> Order:
        # The datasets' longer partitions are staggered, so that the sums differ by one at most.
        orders = [
            dataset.order(epoch, (partition - earlier) % self.partitions)
            for dataset, earlier in zip(self.datasets, self._earlier, strict=False)
        ]
        if not self.is_mix:
            assert orders[0]
            return orders[0]
        key = (Purpose.INTERLEAVING, self.seed, epoch) + (partition,) * (self.partitions > 1)
        return Mixed(orders, self.firsts, key if self.shuffle else None, self._pattern)


def seed_of(seed: int, dataset: int, is_mix: bool) -> int:
    """Each dataset of a mix has its own, or equal numbers would get equal orders and crops."""
    return key_of(Purpose.MIX_SEED, seed, dataset) if is_mix else seed
