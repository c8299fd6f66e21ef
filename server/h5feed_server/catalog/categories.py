"""Gives labels codes that mean the same in every file."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import listing, quoted
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.values import Values
from h5feed_server.config.model import Label
from h5feed_server.index.outlines import ObjectKind
from h5feed_server.names import decode


def stored_categorical(finder: SourceFinder, location: Location, codes: Location) -> Values:
    """Stored codes, labelled by the categories that all files store alike or by their union."""
    source, values = finder.source(codes), finder.values(codes)
    lists = [tuple(map(_label, outline.categories)) for outline in finder.outlines(location)]
    # `pack` writes codes in the type that their field had, which may be a float or a bool.
    if values.labels is not None or (values.data.dtype.kind == "f" and (values.data % 1).any()):
        raise ConfigError(f"{finder.matches.place(source, 0)} must hold integers; write it again")
    if values.data.dtype.kind != "i":
        values = values._replace(data=values.data.astype(np.int64))
    counts = np.array(list(map(len, lists)))
    wrong = (values.data < -1) | (values.data >= np.repeat(counts, values.sizes))
    if wrong.any():
        array, entry = values.array_at(at := int(wrong.argmax()))
        raise DataError(
            f"entry {entry} of {finder.matches.place(source, array)} is {values.data[at]}, but "
            f"there are {counts[array]} categories; write the file again"
        )
    if len(set(lists)) == 1:
        return values._replace(labels=lists[0])
    labels = _sorted(set[Label]().union(*lists))
    numbers = {label: number for number, label in enumerate(labels)}
    # Each list is led by an entry for the missing value, which its code of -1 then reaches.
    table = np.array([n for listed in lists for n in (-1, *map(numbers.__getitem__, listed))])
    zeros = np.repeat(np.cumsum(counts + 1) - counts, values.sizes)
    return values._replace(data=table[zeros + values.data], labels=labels)


def categories_of(values: Values) -> Values:
    """Text or numbers, labelled by the distinct ones in order. Empty text and NaN are missing."""
    if values.labels is None:
        distinct, codes = np.unique(values.data, return_inverse=True)
        values = values._replace(data=codes, labels=distinct.tolist())
    return relabelled(values, _sorted({label for label in values.labels or () if _is_given(label)}))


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


def check_raw_codes(finder: SourceFinder, name: str, location: Location) -> None:
    """Refuses a field that reads the raw codes of categoricals that differ."""
    parent, _, last = location.array.path.rstrip("/").rpartition("/")
    source = finder.source(location)
    if last != "codes" or source.size == 1:
        return
    group = location.at(parent or ("/" if source.per_file else "."))
    [(_, first)] = finder.identify([group])
    outlines = finder.outlines(group) if first.kind is ObjectKind.CATEGORICAL else []
    for array, outline in enumerate(outlines):
        if outline.kind is ObjectKind.CATEGORICAL and outline.categories != outlines[0].categories:
            raise ConfigError(
                f"the codes of {quoted(name)} mean one thing in {finder.matches.place(source, 0)} "
                f"and another in {finder.matches.place(source, array)}, whose categories differ; "
                'leave "/codes" off the path, and they mean the same in all'
            )


def _label(stored: Any) -> Label:
    return decode(stored) if isinstance(stored, bytes) else stored


def _is_given(label: Label) -> bool:
    return label != "" and not (isinstance(label, float) and math.isnan(label))


def _sorted(labels: set[Label]) -> tuple[Label, ...]:
    return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))
