"""Gives labels codes that mean the same in every file."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import listing, quoted
from h5feed_server.catalog.values import Values
from h5feed_server.config.model import Label
from h5feed_server.formats.model import StoredLabel
from h5feed_server.ints import Ints, broadcast
from h5feed_server.names import decode


def stored_categorical(
    values: Values,
    stored: Sequence[tuple[StoredLabel, ...] | None],
    of_array: Ints,
    place: Callable[[int], str],
) -> Values:
    """Stored codes, labelled by the categories that all files store alike or by their union.

    Each array has one of the `stored` lists, which is None where the array is absent.
    """
    lists = [tuple(map(_label, listed or ())) for listed in stored]
    # `pack` writes codes in the type that their field had, which may be a float or a bool.
    if values.labels is not None or (values.data.dtype.kind == "f" and (values.data % 1).any()):
        raise ConfigError(f"{place(0)} must hold integers; write it again")
    codes = values.data if values.data.dtype.kind == "i" else values.data.astype(np.int64)
    which, counts = broadcast(of_array, len(values.first)), np.array(list(map(len, lists)))
    if np.any(values.absent):
        codes = np.where(np.repeat(values.absent, values.sizes), -1, codes)
    wrong = (codes < -1) | (codes >= np.repeat(counts[which], values.sizes))
    if wrong.any():
        array, entry = values.array_at(at := int(wrong.argmax()))
        raise DataError(
            f"entry {entry} of {place(array)} is {codes[at]}, but there are "
            f"{counts[which[array]]} categories; write the file again"
        )
    given = {listed for listed, found in zip(lists, stored, strict=True) if found is not None}
    if len(given) == 1:
        return values._replace(data=codes, labels=given.pop())
    labels = _sorted(set[Label]().union(*lists))
    numbers = {label: number for number, label in enumerate(labels)}
    # Each list is led by an entry for the missing value, which its code of -1 then reaches.
    table = np.array([n for listed in lists for n in (-1, *map(numbers.__getitem__, listed))])
    zeros = np.repeat((np.cumsum(counts + 1) - counts)[which], values.sizes)
    return values._replace(data=table[zeros + codes], labels=labels)


def categories_of(values: Values) -> Values:
    """Text or numbers, labelled by the distinct ones in order. Empty text and NaN are missing."""
    if values.labels is None:
        distinct, codes = np.unique(values.data, return_inverse=True)
        values = values._replace(data=codes, labels=distinct.tolist())
    return relabelled(values, _sorted({label for label in values.labels or () if is_given(label)}))


def relabelled(values: Values, categories: Sequence[Label]) -> Values:
    """The codes of the same labels among these categories, in the smallest type that holds them."""
    numbers = {label: number for number, label in enumerate(categories)}
    codes = [*(numbers.get(label, -1) for label in values.labels or ()), -1]
    table = np.array(codes, np.min_scalar_type(-len(categories) - 1))
    return values._replace(data=table[values.data], labels=tuple(categories))


def unlisted(name: str, values: Values, categories: Sequence[Label]) -> list[str]:
    """The warning for labels that a fixed list of categories lacks."""
    labels, listed = values.labels or (), set(categories)
    used = np.flatnonzero(np.bincount(values.data.astype(np.int64) + 1)[1:]).tolist()
    if lacking := [labels[code] for code in used if labels[code] not in listed]:
        return [
            f"the categories of {quoted(name)} lack {listing(lacking)}, which therefore get the "
            "code -1; add them to categorical, or drop their samples with where"
        ]
    return []


def _label(stored: StoredLabel) -> Label:
    return decode(stored) if isinstance(stored, bytes) else stored


def is_given(label: Label) -> bool:
    return label != "" and not (isinstance(label, float) and math.isnan(label))


def _sorted(labels: set[Label]) -> tuple[Label, ...]:
    return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))
