"""Cuts epochs into steps, and gives one rank's requests for them. There is no I/O here."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed._channel import Order
from h5feed._epochs import Epoch, Windows
from h5feed._indices import checked_indices, occurrences
from h5feed._pace import Pace
from h5feed._ranks import Ranks
from h5feed_protocol import limits
from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Lease, Opened, Read

_MOST_CUTS = 4096
_REPEAT = 1 << 40
"""Sets the draws of a last step's repeats apart from all others."""


class Cursor(NamedTuple):
    epoch: int
    position: int = 0
    """The samples of the epoch that all ranks together have been handed."""


class Step(NamedTuple):
    at: Cursor
    after: Cursor | None
    """None for the last of an epoch."""
    samples: int
    """This rank's."""


class Stretch(NamedTuple):
    """The steps that one order is for."""

    steps: list[Step]
    order: Order


class Split(NamedTuple):
    length: int
    batch_size: int
    drop_last: bool

    def steps(self, world_size: int, position: int = 0) -> int:
        whole, rest = divmod(self.length - position, self.batch_size * world_size)
        return whole + bool(rest and not self.drop_last)


class Planned(NamedTuple):
    """One rank's way through the epochs."""

    split: Split
    ranks: Ranks
    fixed: bool
    epoch_of: Callable[[int], Epoch]

    def stretches(self, cursor: Cursor, pace: Pace) -> Iterator[Stretch]:
        """Goes on from one epoch into the next, for as long as they have steps."""
        split, ranks, (number, position) = self.split, self.ranks, cursor
        width, first_lease = split.batch_size * ranks.world_size, 0
        while left := split.steps(ranks.world_size, position):
            epoch = self.epoch_of(number)
            leases = _Leases(epoch.windows, number, first_lease) if epoch.windows else None
            while left:
                # A bundle is of full steps within one window.
                reach = leases.window_end(position) if leases else split.length
                steps = max(min(pace.next_bundle(), (reach - position) // width), 1)
                end, left = min(position + steps * width, split.length), left - steps
                order = _order(epoch, number, position, end, steps, ranks, leases)
                cursors = [Cursor(number, start) for start in range(position, end, width)]
                afters = [*cursors[1:], Cursor(number, end) if left else None]
                samples = itertools.repeat(order.read.count // steps)
                yield Stretch(list(map(Step, cursors, afters, samples)), order)
                position = end
            first_lease += len(epoch.windows.bounds) - 1 if epoch.windows else 0
            number, position = number + (not self.fixed), 0


class Sampled:
    """One pass over a batch_sampler. The user may set that up anew before the next."""

    def __init__(self, sampler: Iterable[Any], opened: Opened) -> None:
        self._sampler, self._samples, self._random = sampler, opened.plan.samples, opened.random
        self._begun = False

    def stretches(self, cursor: Cursor, _: Pace) -> Iterator[Stretch]:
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
                yield Stretch([Step(at, after, read.count)], Order(read))
            elif position > cursor.position:
                break
        if not found:
            raise StateError(
                "the batch_sampler does not repeat the batches that the state has counted; give "
                "it the seed and epoch that it had"
            )

    def _reads(self, epoch: int) -> Iterator[Read]:
        drawn = np.zeros(self._samples if self._random else 0, np.uint32)
        for batch in self._sampler:
            indices, draws = checked_indices(batch, self._samples), None
            if not 0 < len(indices) <= limits.MAX_BATCH:
                raise ValueError(
                    f"the batch_sampler gave {len(indices)} indices; a batch has 1 to "
                    f"{limits.MAX_BATCH}"
                )
            if self._random:
                draws = drawn[indices].astype(np.int64)
                if (within := occurrences(indices)) is not None:
                    draws += within
                np.add.at(drawn, indices, np.uint32(1))
            yield Read(0, len(indices), epoch, indices=indices, draws=draws)


Route = Planned | Sampled


def _order(
    epoch: Epoch,
    number: int,
    position: int,
    end: int,
    steps: int,
    ranks: Ranks,
    leases: "_Leases | None",
) -> Order:
    size = -(-(end - position) // (ranks.world_size * steps))
    start, count = position + ranks.rank * size, size * steps
    gap = size * (ranks.world_size - 1) if steps > 1 else 0
    repeats = min(max(start + size - end, 0), size)
    cuts, announced = leases.of(min(start, end - 1), count, end) if leases else ((), ())
    read = Read(
        0, count, number, start, None, None, repeats, cuts, rank=ranks.rank, batches=steps, gap=gap
    )
    if repeats:
        # Repeats come from the step itself, whose blocks are at hand.
        rounds, places = np.divmod(np.arange(start, start + count) - position, end - position)
        indices, draws = epoch.take([(position, end)])
        indices, draws = indices[places], rounds * _REPEAT + (0 if draws is None else draws[places])
    elif epoch.explicit:
        indices, draws = epoch.take(read.spans())
    else:
        return Order(read, announced)
    named = msgspec.structs.replace(read, start=0, gap=0, indices=indices, draws=draws)
    return Order(named, announced)


class _Leases:
    """Numbers an epoch's windows from `first`."""

    def __init__(self, windows: Windows, epoch: int, first: int) -> None:
        self._windows, self._epoch, self._first = windows, epoch, first
        self._bounds: list[int] = windows.bounds.tolist()
        self._at = 0
        self._announced: tuple[Lease, ...] = ()

    def window_end(self, position: int) -> int:
        return self._bounds[bisect.bisect_right(self._bounds, position, self._at)]

    def of(
        self, start: int, count: int, end: int
    ) -> tuple[tuple[tuple[int, int], ...], tuple[Lease, ...]]:
        """A batch's cuts, and the leases for its last window and the next.

        The windows before those end with this batch, so nothing is gained by leasing them now.
        """
        at, cuts, stop = self._at, [], min(start + count, end)
        while self._bounds[at + 1] < stop:
            if (inside := self._bounds[at + 1] - start) > 0:
                cuts.append((self._first + at, inside))
                start, count = start + inside, count - inside
            at += 1
        cuts.append((self._first + at, count))
        if at != self._at or not self._announced:
            self._at = at
            self._announced = tuple(
                Lease(self._first + one, self._epoch, *self._windows.ranges(one))
                for one in range(at, min(at + 2, len(self._bounds) - 1))
            )
        if len(cuts) > _MOST_CUTS:  # Naming the last window still ends the earlier leases.
            cuts = [(self._first + at, sum(length for _, length in cuts))]
        return tuple(cuts), self._announced
