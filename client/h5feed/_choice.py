"""Which of a dataset's samples a loader takes in each epoch, before they are put in order.

Saved states rely on the draws and the digests, so neither ever changes.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from h5feed._indices import checked_indices
from h5feed_protocol.permutation import Indices, Purpose, hashed, mix, uniform


class Classes(NamedTuple):
    """The chosen samples, by their value of the field that `balance` names. A choice owns it."""

    values: NDArray[Any]
    members: Indices
    """Places among the chosen samples: class after class, each in a scrambled order."""
    counts: Indices

    @classmethod
    def of(cls, labels: NDArray[Any]) -> Self:
        values, codes, counts = np.unique(labels, return_inverse=True, return_counts=True)
        scrambled = hashed(np.arange(len(labels)), mix(Purpose.BALANCE))
        return cls(values, np.lexsort((scrambled, codes)), counts)

    def draw(self, length: int, seed: int, epoch: int) -> Indices:
        """The classes take turns. Each goes round its members, on from the epoch before."""
        first, counts = epoch * length % 2**62, self.counts
        rounds, codes = np.divmod(np.arange(first, first + length), len(counts))
        offsets = hashed(np.arange(len(counts)), mix(Purpose.BALANCE, seed)) >> np.uint64(2)
        places = (rounds + offsets.astype(np.int64)[codes]) % counts[codes]
        drawn: Indices = self.members[(np.cumsum(counts) - counts)[codes] + places]
        return drawn


class Choice(NamedTuple):
    """The arguments that choose a loader's samples, checked and copied. The loader owns it."""

    indices: Indices | None
    """As the daemon numbers them, which for a subset is as its parent does."""
    cumulative: NDArray[np.float64] | None
    """The running sum of the weights, over the indices where there are any."""
    classes: Classes | None
    sizes: Indices | None
    """What `bucket_by` sorts by, under the daemon's numbers."""
    length: int
    """The samples in an epoch."""
    digest: str
    """Tells in a saved state whether the choice is the same. It is empty without a choice."""

    def samples_in(self, seed: int, epoch: int) -> Indices | None:
        """None for each of the dataset's samples once."""
        if self.cumulative is not None:
            drawn = _draw_by_weight(self.cumulative, self.length, mix(Purpose.WEIGHTS, seed, epoch))
        elif self.classes is not None:
            drawn = self.classes.draw(self.length, seed, epoch)
        else:
            return self.indices
        return drawn if self.indices is None else self.indices[drawn]


def choice_of(
    indices: Any,
    weights: Any,
    samples: int,
    *,
    subset: Indices | None = None,
    labels: NDArray[Any] | None = None,
    sizes: Indices | None = None,
    length: int | None = None,
) -> Choice:
    """`subset` has the daemon's number for each of the `samples`. All else uses their own."""
    if indices is not None and not len(indices := checked_indices(indices, samples)):
        raise ValueError("indices is empty; give at least one sample")
    chosen = slice(None) if indices is None else indices
    if weights is not None and not (weights := _checked_weights(weights, samples)[chosen]).any():
        raise ValueError("all weights are zero; give at least one sample a positive weight")
    classes = None if labels is None else Classes.of(labels[chosen])
    sizes = None if sizes is None else sizes[chosen]
    indices = indices if subset is None else subset[chosen]
    digest = digest_of(
        indices=indices,
        weights=weights,
        members=classes and classes.members,
        counts=classes and classes.counts,
        sizes=sizes,
        length=length and np.array([length]),
    )
    if sizes is not None and indices is not None:
        sizes, of_chosen = np.zeros(indices.max() + 1, np.int64), sizes
        sizes[indices] = of_chosen
    return Choice(
        indices,
        None if weights is None else np.cumsum(weights / weights.max()),
        classes,
        sizes,
        length or (samples if indices is None else len(indices)),
        digest,
    )


def digest_of(**arrays: Any) -> str:
    """Covers the arrays that are not None, with their names. It is empty where all are None."""
    given = {name: values for name, values in arrays.items() if values is not None}
    digest = hashlib.sha256()
    for name, values in given.items():
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)
    return digest.hexdigest()[:32] if given else ""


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


def _draw_by_weight(cumulative: NDArray[np.float64], length: int, key: int) -> Indices:
    """Places among the chosen samples, drawn with replacement."""
    # Sorted points make the search go through memory in order. The samples are shuffled later.
    points = np.sort(uniform(length, key)) * cumulative[-1]
    last_with_weight = cumulative.searchsorted(cumulative[-1])
    drawn: Indices = np.minimum(cumulative.searchsorted(points, "right"), last_with_weight)
    return drawn
