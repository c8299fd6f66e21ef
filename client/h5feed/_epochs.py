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
    """A loader's `indices` and `weights`."""

    indices: Indices | None
    cumulative: NDArray[np.float64] | None
    """The running sum of the weights, over the indices where there are any."""
    length: int
    digest: str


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


class Windows(NamedTuple):
    bounds: Indices
    """The position at which each begins, and then the epoch's length."""
    ranges: Callable[[int], tuple[Indices, Indices]]
    """The starts and stops of the runs of samples that one draws on."""


class Epoch:
    def __init__(
        self, opened: Opened, plan: Plan, choice: Choice, shuffle: bool, seed: int, number: int
    ) -> None:
        self.explicit = choice.indices is not None or choice.cumulative is not None
        """If not, the daemon can work out the samples from their positions."""
        self.windows: Windows | None = None
        """None where nothing is worth leasing."""
        self._indices = choice.indices
        self._draws: Indices | None = None
        self._shuffle: Shuffle | None = None
        if choice.cumulative is not None:
            self._indices = _drawn(choice, mix(Purpose.WEIGHTS, seed, number))
        if shuffle:
            self._shuffle_by(plan, seed, number)
        elif opened.run and (self._indices is None or is_ascending(self._indices)):
            self._walk(opened.run, plan.samples)
        if opened.random and self._indices is not None:
            self._draws = occurrences(self._indices)

    def take(self, spans: Spans) -> tuple[Indices, Indices | None]:
        """The samples at these positions, and how often each was drawn before."""
        places = self._shuffle.take(spans) if self._shuffle else positions_in(spans)
        if self._indices is None:
            return places, None
        return self._indices[places], None if self._draws is None else self._draws[places]

    def _shuffle_by(self, plan: Plan, seed: int, number: int) -> None:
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
            self.windows = Windows(
                shuffle.bounds, lambda at: (starts[shuffle.groups(at)], stops[shuffle.groups(at)])
            )

    def _walk(self, run: int, samples: int) -> None:
        if self._indices is None:
            starts = np.arange(0, samples, run)
            bounds = np.append(starts, samples)
        else:
            starts = np.unique(self._indices // run) * run
            bounds = np.append(self._indices.searchsorted(starts), len(self._indices))
        stops = np.minimum(starts + run, samples)
        self.windows = Windows(bounds, lambda at: (starts[at : at + 1], stops[at : at + 1]))


def is_ascending(indices: Indices) -> bool:
    return bool((indices[1:] >= indices[:-1]).all())


def _drawn(choice: Choice, key: int) -> Indices:
    cumulative = choice.cumulative
    assert cumulative is not None
    # Sorted, the search runs through memory in order. The shuffle comes afterwards anyway.
    points = np.sort(uniform(choice.length, key)) * cumulative[-1]
    last_with_weight = cumulative.searchsorted(cumulative[-1])
    drawn: Indices = np.minimum(cumulative.searchsorted(points, "right"), last_with_weight)
    return drawn if choice.indices is None else choice.indices[drawn]
