"""Cuts any order into steps, and gives one rank its batch of each.

A step takes equally many samples from every partition, laid out partition by partition, and each
rank gets its run of them. So a rank meets the same partitions in every step, and orders no other.
"""

import enum
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from h5feed._order.epochs import Epochs
from h5feed._order.leases import WindowLeases
from h5feed._order.order import Order, Picks, gather
from h5feed._order.sizes import Limit, Packer, bucketed
from h5feed._ranks import Ranks
from h5feed_protocol.order import Recent
from h5feed_protocol.permutation import Indices

_REPEAT_DRAWS = 1 << 40
"""Sets the draws of a last step's repeats apart from all others."""


class Cursor(NamedTuple):
    """A place in the sequence of epochs."""

    epoch: int
    position: int = 0
    """The samples of the epoch that all ranks together have been handed."""


class Step(NamedTuple):
    """One training step, as the move of the cursor that its batch causes."""

    at: Cursor
    after: Cursor | None
    """None for the last step of an epoch."""
    samples: int
    """The size of this rank's batch."""


# These run for each batch. The classes' own constructors are Python, and take twice as long.
_new_cursor: Callable[[Any], Cursor] = functools.partial(tuple.__new__, Cursor)
_new_step: Callable[[Any], Step] = functools.partial(tuple.__new__, Step)


class LastStep(enum.Enum):
    """What becomes of a last step that is not full."""

    DROPPED = enum.auto()
    PADDED = enum.auto()
    """Each partition is padded with repeats of its own, so that all ranks get equal batches."""
    PADDED_AT_END = enum.auto()
    """The same with all repeats at the step's end, where a framework cuts them off."""
    UNEVEN = enum.auto()
    """Each sample comes once, and the ranks' batches differ by one."""


class Batching(NamedTuple):
    """The arguments that say how a loader cuts its epochs."""

    batch_size: int
    fixed_epoch: int | None = None
    sizes: Indices | None = None
    """What `bucket_by` sorts by."""
    limits: list[Limit] | None = None

    def following(self, cursor: Cursor) -> Cursor:
        """The start of the next pass."""
        return Cursor(cursor.epoch + (self.fixed_epoch is None))


class Bundle(NamedTuple):
    """One rank's batches of consecutive steps."""

    steps: list[Step]
    picks: Picks | None
    """None where the server works them out from the positions."""
    positions: Indices
    """How far each sample's partition has come. They ascend."""
    leases: dict[int, WindowLeases]
    """By dataset. They are good until the next bundle is drawn."""
    repeats: int = 0
    """The samples at the end that only pad a last step."""


class _Cut(NamedTuple):
    """Where a rank's samples of some steps lie."""

    ends: list[int]
    """The position of the cursor after each step."""
    sizes: list[int]
    partitions: Indices
    positions: Indices
    rounds: Indices | None = None
    """Where a last step is padded, how often each sample has come in it before."""


class Stepper:
    """One rank's way through a loader's epochs."""

    def __init__(self, epochs: Epochs, batching: Batching, ranks: Ranks, last: LastStep) -> None:
        self.epochs, self.ranks, self.last, self._batching = epochs, ranks, last, batching
        self.rank = ranks.rank
        self._orders, self._packer = Recent[dict[int, Order]](), None
        size, fixed_epoch, sizes, limits = batching
        self._size = size * ranks.world_size
        self._each = self._size // epochs.partitions
        """The samples that each partition gives to a full step."""
        _check_partitions(epochs.partitions, size, ranks.world_size, bool(limits))
        if limits and epochs.length:
            self._packer = Packer(epochs, limits, sizes, size, ranks.world_size, fixed_epoch)
        else:
            self._layout = np.divmod(np.arange(size) + ranks.rank * size, self._each)
            """For each sample of this rank's batch: its partition, and its place in that's run."""

    def count(self, cursor: Cursor) -> int:
        """The steps from a cursor to the end of its epoch."""
        if self._packer:
            steps = self._packer[cursor.epoch].steps
            return len(steps) - 1 - int(steps.searchsorted(cursor.position))
        whole, rest = divmod(self.epochs.length - cursor.position, self._size)
        return whole + bool(rest and self.last is not LastStep.DROPPED)

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        """The rest of an epoch, without its samples."""
        while self.count(cursor):
            cut = self._cut(cursor, 1 + (1 << 16) // self._size)
            yield from self._steps_of(cut, cursor)
            cursor = Cursor(cursor.epoch, cut.ends[-1])

    def check(self, cursor: Cursor) -> None:
        """Raises ValueError where the ranks cannot take equally many steps from there."""
        left, world_size = self.epochs.length - cursor.position, self.ranks.world_size
        steps = self.count(cursor)
        if self.last is LastStep.UNEVEN and left < steps * world_size:
            larger = ", or batch_size=2 or more" * (left > world_size)
            raise ValueError(
                f"{world_size} ranks cannot take equally many batches of {left} samples without "
                "repeats, which would falsify a metric; pass meta=True and leave out the samples "
                f"whose _valid is false{larger}, or world_size=1 to give each rank all samples"
            )

    def bundles(self, cursor: Cursor, most: Callable[[], int]) -> Iterator[Bundle]:
        """From the cursor on. They end only where an epoch has no steps."""
        numbers = [0] * len(self.epochs.datasets)
        while self.count(cursor):
            first, leases = self._cut(cursor, 1), {}
            orders = [self._order(cursor.epoch, at) for at in set(first.partitions.tolist())]
            for dataset, number in enumerate(numbers):
                windows = [order.windows(dataset, int(first.positions.min())) for order in orders]
                if leased := WindowLeases(windows, cursor.epoch, number):
                    leases[dataset] = leased
            at: Cursor | None = cursor
            while at:
                yield (bundle := self._bundle(at, most(), leases))
                at = bundle.steps[-1].after
            for dataset, leased in leases.items():
                numbers[dataset] = leased.number + 2  # The one in between may have been announced.
            cursor = self._batching.following(cursor)

    def _bundle(self, cursor: Cursor, most: int, leases: dict[int, WindowLeases]) -> Bundle:
        cut = self._cut(cursor, most)
        if leases and len(cut.ends) > 1:  # A bundle stays within one shuffle window.
            stop = min(leased.stop_after(int(cut.positions[0])) for leased in leases.values())
            if len(beyond := np.flatnonzero(cut.positions >= stop)):
                within = np.cumsum(cut.sizes).searchsorted(beyond[0], "right")
                cut = self._cut(cursor, max(int(within), 1))
        steps, reached = self._steps_of(cut, cursor), cut.positions
        if leases and (reached[1:] < reached[:-1]).any():
            # Such a step is read under its earliest lease, since the server keeps the next as well.
            reached = np.minimum.accumulate(reached[::-1])[::-1]
        if cut.rounds is not None:
            take = functools.partial(self._take_in_any_order, cursor.epoch)
            picks = gather(take, cut.partitions, cut.positions)
            picks = picks.drawn_later(cut.rounds * _REPEAT_DRAWS)
            return Bundle(steps, picks, reached, leases, int(np.count_nonzero(cut.rounds)))
        if self.epochs.is_plain and self._batching.sizes is None and not self._packer:
            return Bundle(steps, None, reached, leases)
        picks = gather(functools.partial(self._take, cursor.epoch), cut.partitions, cut.positions)
        return Bundle(steps, picks, reached, leases)

    def _steps_of(self, cut: _Cut, cursor: Cursor) -> list[Step]:
        cursors = [cursor, *map(_new_cursor, zip(itertools.repeat(cursor.epoch), cut.ends))]
        afters = [*cursors[1:-1], cursors[-1] if self.count(cursors[-1]) else None]
        return list(map(_new_step, zip(cursors, afters, cut.sizes, strict=False)))

    def _take(self, epoch: int, partition: int, positions: Indices) -> Picks:
        return self._order(epoch, partition).take(positions)

    def _take_in_any_order(self, epoch: int, partition: int, positions: Indices) -> Picks:
        distinct, places = np.unique(positions, return_inverse=True)
        return self._take(epoch, partition, distinct).at(places)

    def _order(self, epoch: int, partition: int) -> Order:
        if self._packer:
            return self._packer[epoch].orders[partition]
        orders, sizes = self._orders.get(epoch, lambda _: {}), self._batching.sizes
        if partition not in orders:
            orders[partition] = (
                self.epochs.order(epoch, partition)
                if sizes is None
                else bucketed(self.epochs, epoch, partition, sizes, self._each)
            )
        return orders[partition]

    def _cut(self, cursor: Cursor, most: int) -> _Cut:
        """At least one step, and at most so many."""
        if self._packer:
            return self._packed_cut(self._packer, cursor, most)
        position, size, partitions = cursor.position, self._size, self.epochs.partitions
        full, rest = divmod(self.epochs.length - position, size)
        # A last step with fewer samples than ranks takes some from the step before it.
        borrows = self.last is LastStep.UNEVEN and 0 < rest < self.ranks.world_size
        if (count := min(full - borrows, most)) < 1 or position % partitions:
            stop = position + size if full else self.epochs.length
            if borrows and full == 1:
                stop = self.epochs.length - self.ranks.world_size
            padded = self.last is LastStep.PADDED and not (full or position % partitions)
            return self._padded_cut(position) if padded else self._odd_cut(position, stop)
        owners, positions = self._layout[0], self._layout[1] + position // partitions
        if count > 1:
            is_one = owners[0] == owners[-1]  # Then the array need take no memory.
            owners = (
                np.broadcast_to(owners[0], count * len(owners))
                if is_one
                else np.tile(owners, count)
            )
            positions = (positions + np.arange(count)[:, None] * self._each).ravel()
        ends = list(range(position + size, position + (count + 1) * size, size))
        return _Cut(ends, [self._batching.batch_size] * count, owners, positions)

    def _odd_cut(self, start: int, stop: int) -> _Cut:
        """One step of any size. Positions go round the partitions, which says what each gives."""
        partitions, (rank, world_size) = self.epochs.partitions, self.ranks
        firsts, stops = (-((np.arange(partitions) - at) // partitions) for at in (start, stop))
        edges, count = np.append(0, np.cumsum(stops - firsts)), stop - start
        size, longer = divmod(count, world_size)
        if self.last is LastStep.UNEVEN or not longer:
            places = np.arange(size + (rank < longer)) + rank * size + min(rank, longer)
        else:
            places = np.arange(size + 1) + rank * (size + 1)
        rounds, places = np.divmod(places, count)
        owners = edges.searchsorted(places, "right") - 1
        positions = firsts[owners] + places - edges[owners]
        return _Cut([stop], [len(owners)], owners, positions, rounds if rounds.any() else None)

    def _padded_cut(self, start: int) -> _Cut:
        """The last step, to which all partitions give as many samples as the longest has left."""
        partitions, (rank, world_size) = self.epochs.partitions, self.ranks
        offset, lengths = start // partitions, self.epochs.lengths
        longest = int(lengths[0]) - offset
        each = longest + -longest % (world_size // math.gcd(partitions, world_size))
        size = each * partitions // world_size
        owners, places = np.divmod(np.arange(size) + rank * size, each)
        # A partition with no sample left repeats its last one.
        first = np.minimum(offset, lengths[owners] - 1)
        rounds, places = np.divmod(places + offset - first, lengths[owners] - first)
        order = (rounds > 0).argsort(kind="stable")  # A read marks only its last ones as repeats.
        repeated = rounds[order] if rounds.any() else None
        return _Cut([self.epochs.length], [size], owners[order], (first + places)[order], repeated)

    def _packed_cut(self, packer: Packer, cursor: Cursor, most: int) -> _Cut:
        _, batches, steps = packer[cursor.epoch]
        partition, place = divmod(self.ranks.rank, packer.ranks)
        first = int(steps.searchsorted(cursor.position))
        taken = np.arange(first, min(first + most, len(steps) - 1)) * packer.ranks + place
        starts, stops = batches[partition][taken], batches[partition][taken + 1]
        positions = np.concatenate(list(map(np.arange, starts, stops)))
        ends = steps[first + 1 : first + 1 + len(taken)].tolist()
        return _Cut(ends, (stops - starts).tolist(), np.full(len(positions), partition), positions)


def _check_partitions(partitions: int, batch_size: int, world_size: int, packed: bool) -> None:
    if packed and world_size % partitions:
        raise ValueError(
            f"under max_size a batch comes from one partition, so the {world_size} ranks must be a "
            f"multiple of the {partitions} partitions; pass the number of nodes"
        )
    if batch_size * world_size % partitions:
        multiple = partitions // math.gcd(partitions, world_size)
        raise ValueError(
            f"a step takes equally many samples from each of the {partitions} partitions, so "
            f"batch_size * world_size = {batch_size} * {world_size} must be a multiple of that; "
            f"pass batch_size={batch_size + -batch_size % multiple}, or other partitions"
        )
