"""Several datasets that a loader takes as one, and the checks that their batches can be joined."""

import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from h5feed._dataset.aligning import aligned
from h5feed._dataset.dataset import Dataset, as_datasets
from h5feed._dataset.fields import Field, dtype_of
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import listing, quoted


class Mix:
    """What `h5feed.mix` gives. Its datasets stay the caller's, who closes them."""

    def __init__(self, datasets: tuple[Dataset, ...], weights: tuple[float, ...] | None) -> None:
        self._datasets, self._weights = datasets, weights

    def __len__(self) -> int:
        return sum(map(len, self._datasets))

    def __repr__(self) -> str:
        names = listing(dataset._name for dataset in self._datasets)
        return f"<h5feed.mix of {names}: {len(self)} samples>"

    @property
    def fields(self) -> dict[str, Field]:
        """As the first dataset's, with the categories of all."""
        return self._datasets[0].fields

    def _counts(self, length: int, shares: Sequence[float]) -> list[int]:
        """Each dataset's samples in an epoch of this length. Saved states rely on the rounding.

        `shares` hold where the mix has no weights. One of 0 means that no sample is on offer.
        """
        given = zip(self._weights or shares, shares, strict=True)
        weights = [Fraction(weight if share else 0) for weight, share in given]
        if not (total := sum(weights)):
            raise ValueError(
                "the loader's indices or weights choose only samples of datasets whose weight in "
                "the mix is 0; choose others, or give those datasets a weight"
            )
        exact = [weight * length / total for weight in weights]
        counts = [math.floor(share) for share in exact]
        by_remainder = sorted(range(len(exact)), key=lambda at: counts[at] - exact[at])
        for at in by_remainder[: length - sum(counts)]:
            counts[at] += 1
        for at, weight in enumerate(weights):
            if weight and not counts[at]:
                raise ValueError(
                    f"{self._datasets[at]._named(at)} would give no sample to an epoch of "
                    f"{length}; raise its weight, or pass num_samples={math.ceil(total / weight)} "
                    "or more"
                )
        return counts


def mix(datasets: Iterable[Dataset], weights: Iterable[float] | None = None) -> Mix:
    """Several datasets with the same fields, which a `Loader` takes in place of one.

    Their columns, categories and units of time are aligned with the first dataset's.

    Args:
        datasets: From any daemons or files. They may be views and subsets.
        weights: Each dataset's share of an epoch. Without them, each sample comes once an epoch.
    """
    given = as_datasets(datasets, "mix", "a list")
    for at in range(1, len(given)):
        _check_names(given, at)
    members = aligned(given)
    for at in range(1, len(members)):
        _check_fields(members, at)
    return Mix(members, None if weights is None else _checked_shares(weights, len(members)))


def _checked_shares(given: Any, count: int) -> tuple[float, ...]:
    try:
        weights = () if isinstance(given, Mapping | str) else tuple(map(float, given))
    except (TypeError, ValueError, OverflowError):
        weights = ()
    if (
        len(weights) != count
        or not all(0 <= weight < math.inf for weight in weights)
        or not any(weights)
    ):
        raise ValueError(
            f"a mix's weights must be a list of {count} numbers, one for each dataset, that are 0 "
            f"or more and not all 0, and not {given!r:.80}"
        )
    return weights


def _check_names(datasets: Sequence[Dataset], at: int) -> None:
    first, other = datasets[0]._infos, datasets[at]._infos
    names = datasets[0]._named(0), datasets[at]._named(at)
    for fields, others, name in ((first, other, names[0]), (other, first, names[1])):
        if extra := [field for field in fields if field not in others]:
            raise ValueError(
                f"{names[0]} and {names[1]} cannot be mixed, since only {name} has "
                f"{listing(extra)}; keep the fields that both have, with view(fields=…)"
            )


def _check_fields(datasets: Sequence[Dataset], at: int) -> None:
    """Holds one dataset's fields to those of the first."""
    first, other = datasets[0]._infos, datasets[at]._infos
    names = datasets[0]._named(0), datasets[at]._named(at)
    for field, info in first.items():
        for (what, remedy), (ours, theirs) in _traits(info, other[field]).items():
            if ours != theirs:
                raise ValueError(
                    f"{quoted(field)} differs in its {what}: {ours!s:.200} in {names[0]}, and "
                    f"{theirs!s:.200} in {names[1]}; {remedy}"
                )


def _traits(*pair: FieldInfo) -> dict[tuple[str, str], list[object]]:
    """What two fields must agree in, with the remedy where they do not, and the value of each."""
    types = [str if info.dtype is None else dtype_of(info) for info in pair]
    varying = all(info.listed or info.padding for info in pair)
    padded = "give it the same pad_value in both"
    return {
        ("categories", "give the field one list in both, as in categorical = [...], or drop it"): [
            info.categories for info in pair
        ],
        ("type", "give it one dtype, with view(fields=…)"): list(types),
        ("number of axes", "bring it to one shape with select"): [len(info.shape) for info in pair],
        ("form", padded): [
            "a list" if info.listed else "padded" if info.padding else "an array" for info in pair
        ],
        ("shape", f"bring it to one shape with select or crop, or {padded}"): [
            None if varying else info.shape for info in pair
        ],
        ("pad_value's bytes", padded): [info.padding and info.padding.hex() for info in pair],
        ("nesting", "return it in the same dicts from both"): [info.path for info in pair],
        ("number of columns", "leave the field out"): [info.width for info in pair],
    }
