"""Which samples an epoch holds, in what order, and where its shuffle windows lie.

All of it follows from the plan, the seed, the epoch and the user's choice of samples. Saved states
rely on that, so it never changes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from h5feed._buckets import bucketed
from h5feed._choice import Choice
from h5feed._indices import occurrences
from h5feed_protocol.messages import Opened
from h5feed_protocol.order import Plan, Shuffle, Spans, positions_in
from h5feed_protocol.permutation import Indices, Purpose, mix


class ShuffleWindows(NamedTuple):
    """The parts of an epoch whose blocks are leased together. Their `Epoch` owns them."""

    bounds: Indices
    """The position at which each shuffle window begins, and then the epoch's length."""
    ranges: Callable[[int], tuple[Indices, Indices]]
    """The starts and stops of the runs of samples that a shuffle window draws on."""


class Epoch:
    """One epoch's samples, by position. The generator of that epoch's requests owns it."""

    def __init__(
        self,
        opened: Opened,
        plan: Plan,
        choice: Choice,
        shuffle: bool,
        seed: int,
        number: int,
        step_size: int = 1,
    ) -> None:
        """`step_size` counts the samples of all ranks. Only buckets depend on it."""
        self.number = number
        self.shuffle_windows: ShuffleWindows | None = None
        """None where nothing is worth leasing."""
        self._indices = choice.samples_in(seed, number)
        self._draws: Indices | None = None
        self._shuffle: Shuffle | None = None
        if shuffle:
            self._set_up_shuffle(plan, seed, number)
        elif opened.run and (self._indices is None or is_ascending(self._indices)):
            self._lease_in_order(opened.run, plan.samples)
        if choice.sizes is not None:
            samples, _ = self.take([(0, choice.length)])
            bounds = self.shuffle_windows.bounds if self.shuffle_windows else [0, choice.length]
            key = mix(Purpose.BUCKETS, seed, number) if shuffle else mix(Purpose.BUCKETS)
            places = bucketed(choice.sizes[samples], np.asarray(bounds), step_size, key)
            self._indices, self._shuffle = samples[places], None
        if opened.random and self._indices is not None:
            self._draws = occurrences(self._indices)
        self.needs_indices = self._indices is not None
        """False where the daemon can work out the samples from their positions."""

    def take(self, spans: Spans) -> tuple[Indices, Indices | None]:
        """The samples at these positions, and how often each was drawn before."""
        places = self._shuffle.take(spans) if self._shuffle else positions_in(spans)
        if self._indices is None:
            return places, None
        return self._indices[places], None if self._draws is None else self._draws[places]

    def _set_up_shuffle(self, plan: Plan, seed: int, number: int) -> None:
        """Shuffles by the plan's groups. Chosen samples are first sorted into their groups."""
        counts = plan.sizes()
        stops = np.cumsum(counts)
        starts = stops - counts
        if self._indices is not None:
            groups = stops.searchsorted(self._indices, "right")
            self._indices = self._indices[groups.argsort(kind="stable")]
            counts = np.bincount(groups, minlength=len(counts))
            counts, starts, stops = (values[counts > 0] for values in (counts, starts, stops))
        self._shuffle = shuffle = Shuffle(counts, plan.window, seed, number)
        if plan.groups:
            self.shuffle_windows = ShuffleWindows(
                shuffle.bounds, lambda at: (starts[shuffle.groups(at)], stops[shuffle.groups(at)])
            )

    def _lease_in_order(self, run: int, samples: int) -> None:
        """Treats each run of consecutive samples as a shuffle window, so that it is leased."""
        if self._indices is None:
            starts = np.arange(0, samples, run)
            bounds = np.append(starts, samples)
        else:
            starts = np.unique(self._indices // run) * run
            bounds = np.append(self._indices.searchsorted(starts), len(self._indices))
        stops = np.minimum(starts + run, samples)
        self.shuffle_windows = ShuffleWindows(
            bounds, lambda at: (starts[at : at + 1], stops[at : at + 1])
        )


def is_ascending(indices: Indices) -> bool:
    return bool((indices[1:] >= indices[:-1]).all())
