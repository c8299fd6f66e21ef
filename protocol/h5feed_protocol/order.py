"""The order of an epoch: a pure function of plan, seed, epoch and position.

Samples form consecutive groups. An epoch permutes the groups, deals them into shuffle windows
and permutes the samples of each shuffle window. With one group that is a full permutation. Saved
states depend on this order, so it never changes.
"""

import zlib
from collections.abc import Callable
from typing import Annotated, Generic, Self, TypeVar

import msgspec
import numpy as np

from h5feed_protocol.limits import MAX_GROUPS, MAX_SAMPLES
from h5feed_protocol.permutation import Indices, Purpose, key_of, permute

T = TypeVar("T")
Permute = Callable[[Indices, int, int], Indices]

_PAGE = 8192
"""Positions that are permuted together and cached, for small batches to be cut from."""
_AT_ONCE = 1 << 15
"""The most positions permuted in one call, so that the arrays stay in the processor's cache."""


class Plan(msgspec.Struct, frozen=True):
    """How a dataset is shuffled. It is complete in itself, so a state can carry it."""

    samples: Annotated[int, msgspec.Meta(ge=1, le=MAX_SAMPLES)]
    groups: bytes = b""
    """The groups' sizes as deflated little-endian int64. Empty where samples are cheap."""
    window: Annotated[int, msgspec.Meta(ge=1, le=MAX_GROUPS)] = 1
    """The most groups in a shuffle window."""

    @classmethod
    def of_groups(cls, sizes: Indices, groups_per_shuffle_window: int) -> Self:
        return cls(
            int(sizes.sum()),
            zlib.compress(sizes.astype("<i8").tobytes()),
            groups_per_shuffle_window,
        )

    def sizes(self) -> Indices:
        """The samples in each group. Raises ValueError unless they add up to `samples`."""
        if not self.groups:
            return np.array([self.samples])
        inflater = zlib.decompressobj()
        try:
            sizes = np.frombuffer(inflater.decompress(self.groups, 8 * MAX_GROUPS + 1), "<i8")
        except zlib.error as error:
            raise ValueError(f"the plan's groups are damaged ({error})") from None
        ends = np.cumsum(sizes)
        if not (inflater.eof and sizes.size and ends[-1] == self.samples):
            raise ValueError("the plan's groups do not add up to its samples")
        if sizes.min() < 1 or ends.min() < 1:  # A sum that has overflowed shows as a negative end.
            raise ValueError("the plan has a group of impossible size")
        return sizes.astype(np.int64)


class Shuffle:
    """One epoch's order of `range(sum(sizes))`, owned by whoever reads that epoch.

    Its memory grows with the number of groups, and not with the number of samples.
    """

    def __init__(
        self,
        sizes: Indices,
        groups_per_shuffle_window: int,
        seed: int,
        epoch: int,
        permute: Permute = permute,
    ) -> None:
        """The server passes a compiled `permute`."""
        count, self._permute = len(sizes), permute
        self._key = key_of(Purpose.SHUFFLE_WINDOW, seed, epoch)
        self._groups = permute(np.arange(count), count, key_of(Purpose.GROUPS, seed, epoch))
        """The groups in their shuffled order."""
        self._edges = np.concatenate([[0], np.cumsum(sizes[self._groups])])
        """Where each group begins when the groups are laid end to end in that order."""
        self._shifts = (np.cumsum(sizes) - sizes)[self._groups] - self._edges[:-1]
        """For each group, what to add to such a place to get the sample's number."""
        # Groups are dealt evenly, or the last shuffle window could be one group and not mix at all.
        shuffle_windows = -(-count // groups_per_shuffle_window)
        self._first_groups = np.arange(shuffle_windows + 1) * count // shuffle_windows
        self.bounds: Indices = self._edges[self._first_groups]
        """The position at which each shuffle window begins, and then the epoch's length."""
        self._page_start = 0
        self._page: Indices = np.empty(0, np.int64)

    def groups(self, shuffle_window: int) -> Indices:
        """The groups that a shuffle window mixes."""
        first, stop = self._first_groups[shuffle_window : shuffle_window + 2]
        return np.sort(self._groups[first:stop])

    def take(self, positions: Indices) -> Indices:
        """The samples at these positions, which ascend."""
        start, stop = int(positions[0]), int(positions[-1]) + 1
        if stop - start > _PAGE // 4:
            return self._at(positions)
        # NumPy's cost per call dwarfs its cost per element, so small batches are cut from a page.
        if start < self._page_start or stop > self._page_start + len(self._page):
            self._page_start = start - start % (_PAGE // 2)
            page_stop = min(self._page_start + _PAGE, int(self.bounds[-1]))
            self._page = self._at(np.arange(self._page_start, page_stop))
        return self._page[positions - self._page_start]

    def _at(self, positions: Indices) -> Indices:
        parts = []
        while len(positions):
            number = int(self.bounds.searchsorted(positions[0], "right")) - 1
            low, high = self.bounds[number : number + 2].tolist()
            count = min(int(positions.searchsorted(high)), _AT_ONCE)
            places = low + self._permute(
                positions[:count] - low, high - low, key_of(self._key, number)
            )
            if len(self._groups) > 1:
                places += self._shifts[self._groups_at(places, low, high)]
            parts.append(places)
            positions = positions[count:]
        return np.concatenate(parts) if parts[1:] else parts[0]

    def _groups_at(self, places: Indices, low: int, high: int) -> Indices:
        """The group that each place from `low` to before `high` lies in."""
        if len(places) < _PAGE:
            return self._edges.searchsorted(places, "right") - 1
        # A search for each place would take most of the time. So a table gives the group at every
        # so many places, and only the few places that lie past its end are searched for.
        bits = ((high - low) // len(places)).bit_length() + 2
        table = self._edges.searchsorted(np.arange(low, high, 1 << bits), "right") - 1
        groups: Indices = table[(places - low) >> bits]
        beyond = np.flatnonzero(places >= self._edges[1:][groups])
        groups[beyond] = self._edges.searchsorted(places[beyond], "right") - 1
        return groups


class Recent(Generic[T]):
    """A function's results for the latest two epochs, since prefetch reaches into the next."""

    def __init__(self) -> None:
        self._results: dict[int, T] = {}

    def get(self, epoch: int, make: Callable[[int], T]) -> T:
        if epoch not in self._results:
            if len(self._results) > 1:
                del self._results[next(iter(self._results))]
            self._results[epoch] = make(epoch)
        return self._results[epoch]


class PlainOrder:
    """A whole dataset's order in any epoch, shuffled or not. The server keeps one for a client."""

    def __init__(self, plan: Plan, seed: int, shuffle: bool, permute: Permute = permute) -> None:
        self._plan, self._seed, self._shuffle, self._permute = plan, seed, shuffle, permute
        self._sizes = plan.sizes()
        self._recent = Recent[Shuffle]()

    def samples(self, epoch: int, positions: Indices) -> Indices:
        if not self._shuffle:
            return positions
        return self._recent.get(epoch, self._shuffle_of).take(positions)

    def _shuffle_of(self, epoch: int) -> Shuffle:
        return Shuffle(self._sizes, self._plan.window, self._seed, epoch, self._permute)
