"""Cuts a mix's epochs into steps, and gives one rank's requests to each dataset. There is no I/O.

Each dataset goes round and round its own samples, in each cycle in the order that it would have as
an epoch by itself. An epoch of the mix takes its count of them, on from where the last one left.
So a dataset repeats no sample before all have come, and its shuffle still follows its chunks.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from h5feed._epochs import Epoch
from h5feed._interleaving import Interleaving
from h5feed._pace import Pace
from h5feed._queue import Cursor, PendingRequest, Step
from h5feed._ranks import Ranks
from h5feed._steps import MAX_CUTS, REPEAT_DRAWS, EpochLeases, Split
from h5feed_protocol.messages import Lease, Read
from h5feed_protocol.permutation import Indices

_LONGEST_GAP = 256
"""Prefetch for a dataset ends before so many steps without it, and begins again at its next."""


class MixStep(NamedTuple):
    """One rank's batch of a mix, before any dataset has been asked for its part."""

    step: Step
    owners: Indices
    """Each sample's dataset."""
    numbers: Indices
    """Each sample's place among those that its dataset gives to this epoch."""
    rounds: Indices | None
    """Where a last step is padded, how often each sample has come in it before."""


class MixSteps(NamedTuple):
    """How one rank goes through a mix's epochs. A loader keeps it for as long as its ranks stay."""

    split: Split
    ranks: Ranks
    fixed_epoch: bool
    counts: Sequence[int]
    shuffle: bool
    seed: int

    def interleaving(self) -> Interleaving:
        return Interleaving(self.counts, self.shuffle, self.seed)

    def at(self, cursor: Cursor, interleaving: Interleaving) -> MixStep | None:
        """None where the epoch has no step left."""
        split, (rank, world_size), (epoch, position) = self.split, self.ranks, cursor
        if not split.steps(world_size, position):
            return None
        end = min(position + split.batch_size * world_size, split.length)
        size = -(-(end - position) // world_size)
        step = Step(cursor, Cursor(epoch, end) if split.steps(world_size, end) else None, size)
        start = position + rank * size
        if start + size <= end:
            return MixStep(step, *interleaving.at(epoch, start, start + size), None)
        rounds, places = np.divmod(np.arange(start, start + size) - position, end - position)
        owners, numbers = interleaving.at(epoch, position, end)
        return MixStep(step, owners[places], numbers[places], rounds)


class _Part(NamedTuple):
    """One dataset's samples in one rank's batch, on their way into a request."""

    step: Step
    indices: Indices
    draws: Indices | None
    repeats: int
    cuts: tuple[tuple[int, int], ...]
    leases: tuple[Lease, ...]

    def can_follow(self, other: "_Part") -> bool:
        """A bundle has no repeats, and lies in one epoch and one shuffle window."""
        windows = {number for number, _ in self.cuts + other.cuts}
        same_epoch = other.step.after is not None and self.step.at.epoch == other.step.at.epoch
        return same_epoch and len(windows) < 2 and not (self.repeats or other.repeats)


class MemberRequests(NamedTuple):
    """One rank's requests to one dataset of a mix, for the steps to which that gives samples."""

    steps: MixSteps
    number: int
    """The dataset's place in the mix."""
    length: int
    """The samples in one of its cycles."""
    random: bool
    """Whether draws make a difference to it."""
    cycle_of: Callable[[int], Epoch]

    def requests(self, cursor: Cursor, pace: Pace) -> Iterator[PendingRequest]:
        parts = self._parts(cursor)
        following = next(parts, None)
        while following:
            bundle, most = [following], pace.next_bundle()
            while (following := next(parts, None)) and len(bundle) < most:
                if not following.can_follow(bundle[-1]):
                    break
                bundle.append(following)
            yield _request(bundle, self.steps.ranks.rank)

    def _parts(self, cursor: Cursor) -> Iterator[_Part]:
        steps, interleaving, gap = self.steps, self.steps.interleaving(), 0
        cycles = _Cycles(self)
        while gap < _LONGEST_GAP and (mixed := steps.at(cursor, interleaving)):
            own = mixed.owners == self.number
            if len(numbers := mixed.numbers[own]):
                gap, rounds = 0, None if mixed.rounds is None else mixed.rounds[own]
                yield cycles.part(mixed.step, numbers, rounds)
            else:
                gap += 1
            cursor = mixed.step.after or Cursor(cursor.epoch + (not steps.fixed_epoch))


class _Cycles:
    """Looks up one dataset's samples, and numbers their leases. One generator owns it."""

    def __init__(self, member: MemberRequests) -> None:
        self._member = member
        self._cycle: Epoch | None = None
        self._leases: EpochLeases | None = None
        self._next_lease = self._reached = 0

    def part(self, step: Step, numbers: Indices, rounds: Indices | None) -> _Part:
        member = self._member
        # Without repeats the numbers are consecutive.
        low, high = (numbers[0], numbers[-1]) if rounds is None else (numbers.min(), numbers.max())
        first = step.at.epoch * member.steps.counts[member.number]
        start, stop = first + int(low), first + int(high) + 1
        all_indices, all_draws = [], []
        cuts: tuple[tuple[int, int], ...] = ()
        leases: tuple[Lease, ...] = ()
        while start < stop:
            number, place = divmod(start, member.length)
            count = min(stop - start, member.length - place)
            indices, draws = self._move_to(number, place, count).take([(place, place + count)])
            all_indices.append(indices)
            if member.random:
                # A sample that comes again in a later cycle of this epoch gets another crop.
                earlier = (number - first // member.length) * member.length
                all_draws.append(np.full(count, earlier) if draws is None else draws + earlier)
            if self._leases:
                more, leases = self._leases.for_read(place, count, member.length)
                cuts += more
            start += count
        indices = np.concatenate(all_indices)
        draws = np.concatenate(all_draws) if all_draws else None
        if cuts and (rounds is not None or len(cuts) > MAX_CUTS):
            cuts = ((cuts[-1][0], len(numbers)),)
        if rounds is None:
            return _Part(step, indices, draws, 0, cuts, leases)
        places = numbers - low
        draws = None if draws is None else draws[places] + rounds * REPEAT_DRAWS
        return _Part(step, indices[places], draws, int(np.count_nonzero(rounds)), cuts, leases)

    def _move_to(self, number: int, place: int, count: int) -> Epoch:
        # Under `fixed_epoch` a cycle may be gone through again, which takes new leases.
        if not self._cycle or self._cycle.number != number or place < self._reached:
            self._cycle = self._member.cycle_of(number)
            if windows := self._cycle.shuffle_windows:
                self._leases = EpochLeases(windows, number % 2**62, self._next_lease)
                self._next_lease += len(windows.bounds) - 1
        self._reached = place + count
        return self._cycle


def _request(bundle: list[_Part], rank: int) -> PendingRequest:
    """A bundle's batches must be equal, so shorter parts repeat their last sample."""
    last, lengths = bundle[-1], np.array([len(part.indices) for part in bundle])
    size, indices, draws, cuts = int(lengths.max()), last.indices, last.draws, last.cuts
    if len(bundle) > 1:
        stops = np.cumsum(lengths)[:, None]
        places = np.minimum(stops - lengths[:, None] + np.arange(size), stops - 1).ravel()
        indices = np.concatenate([part.indices for part in bundle])[places]
        if draws is not None:
            draws = np.concatenate([p.draws for p in bundle if p.draws is not None])[places]
        cuts = tuple((number, len(indices)) for number, _ in cuts)
    read = Read(
        id=0,
        count=len(indices),
        epoch=last.step.at.epoch,
        indices=indices,
        draws=draws,
        repeats=last.repeats,
        leases=cuts,
        rank=rank,
        batches=len(bundle),
    )
    return PendingRequest(read, last.leases, [Step(p.step.at, p.step.after, size) for p in bundle])
