"""What all orders have in common. Each is one epoch of one partition, and most wrap others."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from h5feed_protocol.permutation import Indices

Ranges = tuple[Indices, Indices]
"""The starts and the stops of ascending ranges."""


class Picks(NamedTuple):
    """The samples at some positions of an order."""

    samples: Indices
    """As the loader's data numbers them. In a mix, the numbers run on through all datasets."""
    draws: Indices | None = None
    """Tells a sample's repeats within an epoch apart, for their crops and `rng`. None means 0."""

    def at(self, places: Indices) -> "Picks":
        return Picks(self.samples[places], None if self.draws is None else self.draws[places])

    def drawn_later(self, by: Indices | int) -> "Picks":
        earlier = np.zeros_like(self.samples) if self.draws is None else self.draws
        return Picks(self.samples, earlier + by)


class Window(NamedTuple):
    """A stretch of an order whose blocks are leased together."""

    stop: int
    """The position after its last."""
    ranges: Callable[[], Ranges]
    """The samples that it draws on, as their server numbers them."""


class Order(Protocol):
    """Maps the positions of an epoch to samples."""

    def __len__(self) -> int: ...

    def take(self, positions: Indices, /) -> Picks:
        """The positions ascend."""

    def windows(self, dataset: int, start: int, /) -> Iterator[Window]:
        """One dataset's, from the one that holds a position. None, if nothing is worth a lease."""


def gather(take: Callable[[int, Indices], Picks], owners: Indices, positions: Indices) -> Picks:
    """Takes each position from the order that owns it."""
    changes = owners[1:] != owners[:-1]
    if not changes.any():
        return take(int(owners[0]), positions)
    by_owner = owners.argsort(kind="stable")
    owners, positions = owners[by_owner], positions[by_owner]
    edges = [0, *(np.flatnonzero(owners[1:] != owners[:-1]) + 1).tolist(), len(owners)]
    samples, draws = np.empty_like(positions), None
    for start, stop in itertools.pairwise(edges):
        picks, places = take(int(owners[start]), positions[start:stop]), by_owner[start:stop]
        samples[places] = picks.samples
        if picks.draws is not None:
            draws = np.zeros_like(samples) if draws is None else draws
            draws[places] = picks.draws
    return Picks(samples, draws)


def merged(ranges: Sequence[Ranges], gap: int = 0) -> Ranges:
    """All these ranges, of which those that lie at most `gap` apart become one."""
    starts, stops = (np.sort(np.concatenate(column)) for column in zip(*ranges, strict=True))
    apart = starts[1:] > stops[:-1] + gap
    return starts[np.append(True, apart)], stops[np.append(apart, True)]
