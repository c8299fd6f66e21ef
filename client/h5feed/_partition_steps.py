"""Cuts partitioned epochs into steps, and gives one rank's requests. There is no I/O.

A step takes equally many samples from every partition, laid out partition by partition, and each
rank gets its run of them. So a rank meets the same partitions in every step, and orders no other.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5feed._epochs import ShuffleWindows
from h5feed._pace import Pace
from h5feed._partitions import PartitionEpoch, Partitioning
from h5feed._queue import Cursor, PendingRequest, Step
from h5feed._ranks import Ranks
from h5feed._steps import REPEAT_DRAWS, EpochLeases, Split
from h5feed_protocol.messages import Read
from h5feed_protocol.permutation import Indices


def check_partitions(partitions: int, batch_size: int, world_size: int) -> None:
    if batch_size * world_size % partitions:
        multiple = partitions // math.gcd(partitions, world_size)
        raise ValueError(
            f"a step takes equally many samples from each of the {partitions} partitions, so "
            f"batch_size * world_size = {batch_size} * {world_size} must be a multiple of that; "
            f"pass batch_size={batch_size + -batch_size % multiple}, or other partitions"
        )


class _Cut(NamedTuple):
    """Of the samples that one partition gives to a step, the run that one rank gets."""

    partition: int
    start: int
    stop: int


def _cuts_of(ranks: Ranks, partitions: int, each: int) -> list[_Cut]:
    """A rank's cuts of a step to which every partition gives `each` samples."""
    size = each * partitions // ranks.world_size
    low, high = ranks.rank * size, (ranks.rank + 1) * size
    own = range(low // each, -(-high // each))
    return [_Cut(one, max(low - one * each, 0), min(high - one * each, each)) for one in own]


class PartitionRequests(NamedTuple):
    """One rank's requests, epoch after epoch. A loader keeps it for as long as its ranks stay."""

    split: Split
    ranks: Ranks
    fixed_epoch: bool
    partitioning: Partitioning

    def requests(self, cursor: Cursor, pace: Pace) -> Iterator[PendingRequest]:
        """The requests from the cursor on. They end only where an epoch has no steps."""
        first_lease = 0
        while self.split.steps(self.ranks.world_size, cursor.position):
            epoch = _RankEpoch(self, cursor, first_lease)
            yield from epoch.requests(pace)
            first_lease += epoch.lease_count
            cursor = Cursor(cursor.epoch + (not self.fixed_epoch))


class _RankEpoch:
    """What is left of one epoch for one rank, with its steps counted from the cursor on.

    The rank's *own positions* count the samples of its batches from there on. A daemon knows one
    current lease for each client, so a lease covers a shuffle window of each of the partitions.
    """

    def __init__(self, source: PartitionRequests, cursor: Cursor, first_lease: int) -> None:
        self._source, self._cursor = source, cursor
        split, ranks = source.split, source.ranks
        self._partitions = source.partitioning.start.partitions
        self._step_size = split.batch_size * ranks.world_size
        self._steps = split.steps(ranks.world_size, cursor.position)
        self._each = self._step_size // self._partitions
        """The samples that each partition gives to a full step."""
        self._cuts = _cuts_of(ranks, self._partitions, self._each)
        self._epochs = [
            PartitionEpoch(source.partitioning, cut.partition, cursor.epoch) for cut in self._cuts
        ]
        windows = self._joined_windows()
        self._leases = EpochLeases(windows, cursor.epoch, first_lease) if windows else None
        self.lease_count = len(windows.bounds) - 1 if windows else 0

    def requests(self, pace: Pace) -> Iterator[PendingRequest]:
        split, step = self._source.split, 0
        full_steps = (split.length - self._cursor.position) // self._step_size
        while step < full_steps:
            # A bundle holds only full steps, and only those of one lease.
            count = min(pace.next_bundle(), full_steps - step)
            if self._leases:
                end = self._leases.end_of_shuffle_window(step * split.batch_size)
                count = max(min(count, end // split.batch_size - step), 1)
            yield self._request(step, count, *self._full_steps(step, count))
            step += count
        if step < self._steps:
            yield self._request(step, 1, *self._last_step(step))

    def _offset(self, step: int) -> int:
        """The samples that each partition has given before a step."""
        return self._cursor.position // self._partitions + step * self._each

    def _full_steps(self, first: int, count: int) -> tuple[Indices, Indices | None, int]:
        offsets = range(self._offset(first), self._offset(first + count), self._each)
        taken = []
        for cut, epoch in zip(self._cuts, self._epochs, strict=True):
            if cut.stop - cut.start == self._each:
                taken.append(epoch.take([(offsets.start, offsets.stop)]))
            else:
                taken.append(epoch.take([(at + cut.start, at + cut.stop) for at in offsets]))
        indices = np.hstack([own.reshape(count, -1) for own, _ in taken]).ravel()
        draws = [own.reshape(count, -1) for _, own in taken if own is not None]
        return indices, np.hstack(draws).ravel() if draws else None, 0

    def _last_step(self, step: int) -> tuple[Indices, Indices | None, int]:
        """Each partition is padded with repeats of its own, so no rank reads another's samples."""
        ranks, offset = self._source.ranks, self._offset(step)
        longest = -(-self._source.split.length // self._partitions) - offset
        each = longest + -longest % (
            ranks.world_size // math.gcd(self._partitions, ranks.world_size)
        )
        indices, draws, repeated = [], [], []
        for cut, epoch in zip(_cuts_of(ranks, self._partitions, each), self._epochs, strict=True):
            # A partition that has no sample left repeats its last one.
            first = min(offset, epoch.length - 1)
            wanted = np.arange(cut.start, cut.stop) + offset - first
            rounds, places = np.divmod(wanted, epoch.length - first)
            left, earlier = epoch.take([(first, epoch.length)])
            indices.append(left[places])
            draws.append(rounds * REPEAT_DRAWS + (0 if earlier is None else earlier[places]))
            repeated.append(rounds > 0)
        # A read can mark only its last samples as repeats.
        repeats = np.concatenate(repeated)
        order = repeats.argsort(kind="stable")
        return np.concatenate(indices)[order], np.concatenate(draws)[order], int(repeats.sum())

    def _request(
        self, first: int, count: int, indices: Indices, draws: Indices | None, repeats: int
    ) -> PendingRequest:
        (epoch, position), own = self._cursor, first * self._source.split.batch_size
        size = len(indices)
        cuts, leases = self._leases.for_read(own, size, own + size) if self._leases else ((), ())
        read = Read(
            id=0,
            count=size,
            epoch=epoch,
            indices=indices,
            draws=draws,
            repeats=repeats,
            leases=cuts,
            rank=self._source.ranks.rank,
            batches=count,
        )
        cursors = [
            Cursor(epoch, position + step * self._step_size)
            for step in range(first, first + count + 1)
        ]
        afters = [*cursors[1:-1], cursors[-1] if first + count < self._steps else None]
        samples = itertools.repeat(size // count)
        return PendingRequest(read, leases, list(map(Step, cursors, afters, samples)))

    def _joined_windows(self) -> ShuffleWindows | None:
        """In own positions. A new one begins wherever one of the partitions enters its next."""
        windows = [epoch.shuffle_windows for epoch in self._epochs if epoch.shuffle_windows]
        if not windows:
            return None
        columns = itertools.accumulate((cut.stop - cut.start for cut in self._cuts), initial=0)
        changes = [
            self._own_positions(own.bounds[1:-1], cut, column)
            for own, cut, column in zip(windows, self._cuts, columns, strict=False)
        ]
        end = self._steps * self._source.split.batch_size
        bounds = np.unique(np.concatenate([[0, end], *changes]).clip(0, end))

        def ranges(at: int) -> tuple[Indices, Indices]:
            current = (int(own.searchsorted(bounds[at], "right")) for own in changes)
            return _union([own.ranges(one) for own, one in zip(windows, current, strict=True)])

        return ShuffleWindows(bounds, ranges)

    def _own_positions(self, positions: Indices, cut: _Cut, column: int) -> Indices:
        """Where this rank first takes a sample from each of a partition's positions, or beyond.

        `column` is where the cut lies in the rank's batch. What is passed already comes out as 0.
        """
        steps, places = np.divmod(positions - self._offset(0) - cut.start, self._each)
        missed = places >= cut.stop - cut.start
        own = (steps + missed) * self._source.split.batch_size + np.where(missed, 0, places)
        return np.where(own > 0, own + column, 0)


def _union(ranges: Sequence[tuple[Indices, Indices]]) -> tuple[Indices, Indices]:
    """Two ranges are whole groups, so they are equal or apart."""
    starts, stops = (np.unique(np.concatenate(column)) for column in zip(*ranges, strict=True))
    return starts, stops
