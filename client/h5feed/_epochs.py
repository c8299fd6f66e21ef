"""Which samples an epoch holds, in what order, and where its shuffle windows lie.

All of it follows from the plan, the seed, the epoch and the user's choice of samples. Saved states
rely on that, so it never changes.
"""

import hashlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed._indices import checked_indices, occurrences
from h5feed_protocol.messages import Opened
from h5feed_protocol.order import Plan, Shuffle, Spans, positions_in
from h5feed_protocol.permutation import Indices, Purpose, mix, uniform


class Choice(NamedTuple):
    """A loader's `indices` and `weights`, checked and copied. The loader owns it."""

    indices: Indices | None
    cumulative: NDArray[np.float64] | None
    """The running sum of the weights, over the indices where there are any."""
    length: int
    """The samples in an epoch."""
    digest: str
    """Tells in a saved state whether the choice is the same. It is empty without a choice."""


def choice_of(indices: Any, weights: Any, samples: int) -> Choice:
    if indices is not None and not len(indices := checked_indices(indices, samples)):
        raise ValueError("indices is empty; give at least one sample")
    if weights is not None:
        weights = _checked_weights(weights, samples)
        weights = weights if indices is None else weights[indices]
        if not weights.any():
            raise ValueError("all weights are zero; give at least one sample a positive weight")
    digest = hashlib.sha256()
    for name, values in ((b"indices", indices), (b"weights", weights)):
        if values is not None:
            digest.update(name)
            digest.update(values.astype(values.dtype.newbyteorder("<"), copy=False))
    return Choice(
        indices,
        None if weights is None else np.cumsum(weights / weights.max()),
        samples if indices is None else len(indices),
        "" if indices is None and weights is None else digest.hexdigest()[:32],
    )


def _checked_weights(given: Any, samples: int) -> NDArray[np.float64]:
    try:
        array = np.asarray(list(given) if isinstance(given, Iterator) else given)
        weights = array.astype(np.float64, order="C", casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError("weights must be numbers, one for each sample of the dataset") from None
    if weights.shape != (samples,):
        raise ValueError(
            f"weights has the shape {weights.shape}; give one for each of the {samples} samples"
        )
    if len(bad := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))):
        raise ValueError(
            f"weight {bad[0]} is {weights[bad[0]]}; weights must be finite, and 0 or more"
        )
    return weights


class ShuffleWindows(NamedTuple):
    """The parts of an epoch whose blocks are leased together. Their `Epoch` owns them."""

    bounds: Indices
    """The position at which each shuffle window begins, and then the epoch's length."""
    ranges: Callable[[int], tuple[Indices, Indices]]
    """The starts and stops of the runs of samples that a shuffle window draws on."""


class Epoch:
    """One epoch's samples, by position. The generator of that epoch's requests owns it."""

    def __init__(
        self, opened: Opened, plan: Plan, choice: Choice, shuffle: bool, seed: int, number: int
    ) -> None:
        self.number = number
        self.needs_indices = choice.indices is not None or choice.cumulative is not None
        """False where the daemon can work out the samples from their positions."""
        self.shuffle_windows: ShuffleWindows | None = None
        """None where nothing is worth leasing."""
        self._indices = choice.indices
        self._draws: Indices | None = None
        self._shuffle: Shuffle | None = None
        if choice.cumulative is not None:
            self._indices = _draw_by_weight(choice, mix(Purpose.WEIGHTS, seed, number))
        if shuffle:
            self._set_up_shuffle(plan, seed, number)
        elif opened.run and (self._indices is None or is_ascending(self._indices)):
            self._lease_in_order(opened.run, plan.samples)
        if opened.random and self._indices is not None:
            self._draws = occurrences(self._indices)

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


def _draw_by_weight(choice: Choice, key: int) -> Indices:
    """An epoch's samples, drawn with replacement."""
    cumulative = choice.cumulative
    assert cumulative is not None
    # Sorted points make the search go through memory in order. The samples are shuffled later.
    points = np.sort(uniform(choice.length, key)) * cumulative[-1]
    last_with_weight = cumulative.searchsorted(cumulative[-1])
    drawn: Indices = np.minimum(cumulative.searchsorted(points, "right"), last_with_weight)
    return drawn if choice.indices is None else choice.indices[drawn]
