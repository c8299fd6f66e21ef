"""Several datasets that a loader takes as one, and the checks that their batches can be joined."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

from h5feed._arguments import as_dataset
from h5feed._dataset import Dataset
from h5feed_protocol import dtypes
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import listing, quoted


class Mix:
    """What `h5feed.mix` gives. Its datasets stay the caller's, who closes them."""

    def __init__(self, datasets: tuple[Dataset, ...], weights: tuple[float, ...] | None) -> None:
        self._datasets, self._weights = datasets, weights

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def __repr__(self) -> str:
        names = listing(dataset._opened.name for dataset in self._datasets)
        return f"<h5feed.mix of {names}: {len(self)} samples>"

    def _counts(self, length: int) -> list[int]:
        """Each dataset's samples in an epoch of this length. Saved states rely on the rounding."""
        weights = [Fraction(one) for one in self._weights or map(len, self._datasets)]
        total = sum(weights)
        exact = [weight * length / total for weight in weights]
        counts = [math.floor(share) for share in exact]
        by_remainder = sorted(range(len(exact)), key=lambda at: counts[at] - exact[at])
        for at in by_remainder[: length - sum(counts)]:
            counts[at] += 1
        for at, weight in enumerate(weights):
            if weight and not counts[at]:
                raise ValueError(
                    f"{_named(self._datasets, at)} would give no sample to an epoch of {length}; "
                    f"raise its weight, or pass num_samples={math.ceil(total / weight)} or more"
                )
        return counts


def mix(datasets: Iterable[Dataset], weights: Iterable[float] | None = None) -> Mix:
    """Several datasets with the same fields, which a `Loader` takes in place of one.

    Args:
        datasets: From any daemons or files. They may be views and subsets.
        weights: Each dataset's share of an epoch. Without them, each sample comes once an epoch.
    """
    if isinstance(datasets, Dataset | Mapping) or not isinstance(datasets, Iterable):
        raise ValueError("mix takes a list of datasets, as in h5feed.mix([first, second])")
    members = tuple(map(as_dataset, datasets))
    if not members:
        raise ValueError("the mix is empty; give at least one dataset")
    for at in range(1, len(members)):
        _check_fields(members, at)
    return Mix(members, None if weights is None else _checked_shares(weights, len(members)))


def _checked_shares(given: Any, count: int) -> tuple[float, ...]:
    try:
        weights = () if isinstance(given, Mapping | str) else tuple(map(float, given))
    except (TypeError, ValueError, OverflowError):
        weights = ()
    if len(weights) != count or not all(0 <= one < math.inf for one in weights) or not any(weights):
        raise ValueError(
            f"a mix's weights must be a list of {count} numbers, one for each dataset, that are 0 "
            f"or more and not all 0, and not {given!r:.80}"
        )
    return weights


def _check_fields(datasets: tuple[Dataset, ...], at: int) -> None:
    """Holds one dataset's fields to those of the first."""
    first, other = ({one.name: one for one in datasets[n]._opened.fields} for n in (0, at))
    names = _named(datasets, 0), _named(datasets, at)
    for own, others, name in ((first, other, names[0]), (other, first, names[1])):
        if extra := [field for field in own if field not in others]:
            raise ValueError(
                f"{names[0]} and {names[1]} cannot be mixed, since only {name} has "
                f"{listing(extra)}; keep the fields that both have, with view(fields=…)"
            )
    for field, info in first.items():
        for (what, remedy), (ours, theirs) in _traits(info, other[field]).items():
            if ours != theirs:
                raise ValueError(
                    f"{quoted(field)} differs in its {what}: {ours!s:.200} in {names[0]}, and "
                    f"{theirs!s:.200} in {names[1]}; {remedy}"
                )
        if None in info.shape and not (info.listed or info.padding or info.width):
            raise ValueError(
                f"the daemon of {names[0]} does not say what {quoted(field)} is padded with; "
                "upgrade h5feed there"
            )


def _traits(*pair: FieldInfo) -> dict[tuple[str, str], list[object]]:
    """What two fields must agree in, with the remedy where they do not, and the value of each."""
    types = [str if one.dtype is None else dtypes.rebuild(one.dtype) for one in pair]
    varying = all(one.listed or one.padding for one in pair)
    padded = "give it the same pad_value in both"
    return {
        ("categories", "give the field one list in both, as in categorical = [...], or drop it"): [
            one.categories for one in pair
        ],
        ("type", "give it one dtype, with view(fields=…)"): list(types),
        ("number of axes", "bring it to one shape with select"): [len(one.shape) for one in pair],
        ("form", padded): [
            "a list" if one.listed else "padded" if one.padding else "an array" for one in pair
        ],
        ("shape", f"bring it to one shape with select or crop, or {padded}"): [
            None if varying else one.shape for one in pair
        ],
        ("pad_value's bytes", padded): [one.padding and one.padding.hex() for one in pair],
        ("nesting", "return it in the same dicts from both"): [one.path for one in pair],
        ("number of columns", "leave the field out"): [one.width for one in pair],
    }


def _named(datasets: tuple[Dataset, ...], at: int) -> str:
    return f"dataset {at} ({quoted(datasets[at]._opened.name)})"
