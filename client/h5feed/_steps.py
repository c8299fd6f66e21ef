"""Cuts epochs into steps, and gives one rank's requests for them. There is no I/O here."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from h5feed._epochs import Epoch, ShuffleWindows
from h5feed._indices import checked_indices, occurrences
from h5feed._pace import Pace
from h5feed._queue import Cursor, PendingRequest, Step
from h5feed._ranks import Ranks
from h5feed_protocol import limits
from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Lease, Opened, Read
from h5feed_protocol.permutation import Indices

MAX_CUTS = 4096
"""The most shuffle windows that one read names, which keeps its message within the limits."""
REPEAT_DRAWS = 1 << 40
"""Sets the draws of a last step's repeats apart from all others."""


class RequestSource(Protocol):
    """What a prefetcher draws its requests from. A loader owns it."""

    def requests(self, cursor: Cursor, pace: Pace, /) -> Iterator[PendingRequest]: ...


class Split(NamedTuple):
    """How a loader cuts an epoch of `length` samples into steps."""

    length: int
    batch_size: int
    drop_last: bool

    def steps(self, world_size: int, position: int = 0) -> int:
        """The number of steps from a position to the end of the epoch."""
        whole, rest = divmod(self.length - position, self.batch_size * world_size)
        return whole + bool(rest and not self.drop_last)


class EpochRequests(NamedTuple):
    """One rank's requests, epoch after epoch. A loader keeps it for as long as its ranks stay."""

    split: Split
    ranks: Ranks
    fixed_epoch: bool
    """Whether an epoch is followed by itself, and not by the next."""
    epoch_of: Callable[[int], Epoch]

    def requests(self, cursor: Cursor, pace: Pace) -> Iterator[PendingRequest]:
        """The requests from the cursor on. They end only where an epoch has no steps."""
        split, ranks, (number, position) = self.split, self.ranks, cursor
        step_size, first_lease = split.batch_size * ranks.world_size, 0
        while steps_left := split.steps(ranks.world_size, position):
            epoch, leases = self.epoch_of(number), None
            if epoch.shuffle_windows:
                leases = EpochLeases(epoch.shuffle_windows, number, first_lease)
                first_lease += len(epoch.shuffle_windows.bounds) - 1
            while steps_left:
                # A bundle holds only full steps, and only those of one shuffle window.
                limit = leases.end_of_shuffle_window(position) if leases else split.length
                count = max(min(pace.next_bundle(), (limit - position) // step_size), 1)
                end, steps_left = (
                    min(position + count * step_size, split.length),
                    steps_left - count,
                )
                request = _request(epoch, position, end, count, ranks, leases)
                cursors = [Cursor(number, start) for start in range(position, end, step_size)]
                afters = [*cursors[1:], Cursor(number, end) if steps_left else None]
                samples = itertools.repeat(request.read.count // count)
                request.steps = list(map(Step, cursors, afters, samples))
                yield request
                position = end
            number, position = number + (not self.fixed_epoch), 0


class SamplerRequests:
    """The requests of a batch_sampler. Each pass has its own, since the user may reset that."""

    def __init__(self, sampler: Iterable[Any], opened: Opened, subset: Indices | None) -> None:
        self._sampler, self._subset, self._random = sampler, subset, opened.random
        self._samples = opened.plan.samples if subset is None else len(subset)
        self._begun = False

    def requests(self, cursor: Cursor, _: Pace) -> Iterator[PendingRequest]:
        """Replays the sampler up to the cursor. Its batches may differ, so none are bundled."""
        if self._begun and isinstance(self._sampler, Iterator):
            raise ValueError(
                "this pass was interrupted, and its batch_sampler is an iterator, which cannot be "
                "replayed; start another pass, or give a list"
            )
        self._begun = True
        position, found = 0, not cursor.position
        reads = itertools.chain(self._reads(cursor.epoch), [None])
        for read, following in itertools.pairwise(reads):
            assert read is not None
            at, position = Cursor(cursor.epoch, position), position + read.count
            if found := found or at == cursor:
                after = None if following is None else Cursor(cursor.epoch, position)
                yield PendingRequest(read, steps=[Step(at, after, read.count)])
            elif position > cursor.position:
                break
        if not found:
            raise StateError(
                "the batch_sampler does not repeat the batches that the state has counted; give "
                "it the seed and epoch that it had"
            )

    def _reads(self, epoch: int) -> Iterator[Read]:
        # A sample that is drawn again gets another crop and `rng`, so its draws are counted.
        numbers = self._samples if self._subset is None else self._subset.max() + 1
        drawn = np.zeros(numbers if self._random else 0, np.uint32)
        for batch in self._sampler:
            indices, draws = checked_indices(batch, self._samples), None
            if not 0 < len(indices) <= limits.MAX_BATCH:
                raise ValueError(
                    f"the batch_sampler gave {len(indices)} indices; a batch has 1 to "
                    f"{limits.MAX_BATCH}"
                )
            if self._subset is not None:
                indices = self._subset[indices]
            if self._random:
                draws = drawn[indices].astype(np.int64)
                if (within := occurrences(indices)) is not None:
                    draws += within
                np.add.at(drawn, indices, np.uint32(1))
            yield Read(0, len(indices), epoch, indices=indices, draws=draws)


def _request(
    epoch: Epoch, position: int, end: int, steps: int, ranks: Ranks, leases: "EpochLeases | None"
) -> PendingRequest:
    """This rank's request for the steps that cover the positions up to `end`."""
    batch_size = -(-(end - position) // (ranks.world_size * steps))
    start, count = position + ranks.rank * batch_size, batch_size * steps
    gap = batch_size * (ranks.world_size - 1) if steps > 1 else 0
    # An epoch's last step is padded with repeats, so that all ranks get equal batches.
    repeats = min(max(start + batch_size - end, 0), batch_size)
    cuts, announced = leases.for_read(min(start, end - 1), count, end) if leases else ((), ())
    read = Read(
        id=0,
        count=count,
        epoch=epoch.number,
        start=start,
        repeats=repeats,
        leases=cuts,
        rank=ranks.rank,
        batches=steps,
        gap=gap,
    )
    if repeats:
        # Repeats come from the step itself, whose blocks the daemon already has.
        rounds, places = np.divmod(np.arange(start, start + count) - position, end - position)
        indices, draws = epoch.take([(position, end)])
        indices = indices[places]
        draws = rounds * REPEAT_DRAWS + (0 if draws is None else draws[places])
    elif epoch.needs_indices:
        indices, draws = epoch.take(read.spans())
    else:
        return PendingRequest(read, announced)
    by_indices = msgspec.structs.replace(read, start=0, gap=0, indices=indices, draws=draws)
    return PendingRequest(by_indices, announced)


class EpochLeases:
    """The leases of one epoch's shuffle windows, numbered from `first`. One generator owns it."""

    def __init__(self, shuffle_windows: ShuffleWindows, epoch: int, first: int) -> None:
        self._ranges_of, self._epoch, self._first = shuffle_windows.ranges, epoch, first
        self._bounds: list[int] = shuffle_windows.bounds.tolist()
        self._current = 0
        """The shuffle window in which the latest read ended."""
        self._leases: tuple[Lease, ...] = ()

    def end_of_shuffle_window(self, position: int) -> int:
        return self._bounds[bisect.bisect_right(self._bounds, position, self._current)]

    def for_read(
        self, start: int, count: int, end: int
    ) -> tuple[tuple[tuple[int, int], ...], tuple[Lease, ...]]:
        """The value of `Read.leases`, and leases for the read's last shuffle window and the next.

        Earlier shuffle windows end with this read, so nothing is gained by leasing them now.
        """
        at, cuts, stop = self._current, [], min(start + count, end)
        while self._bounds[at + 1] < stop:
            if (inside := self._bounds[at + 1] - start) > 0:
                cuts.append((self._first + at, inside))
                start, count = start + inside, count - inside
            at += 1
        cuts.append((self._first + at, count))
        if at != self._current or not self._leases:
            self._current = at
            self._leases = tuple(
                Lease(self._first + one, self._epoch, *self._ranges_of(one))
                for one in range(at, min(at + 2, len(self._bounds) - 1))
            )
        if len(cuts) > MAX_CUTS:  # Naming only the last lease still ends the earlier ones.
            cuts = [(self._first + at, sum(length for _, length in cuts))]
        return tuple(cuts), self._leases
