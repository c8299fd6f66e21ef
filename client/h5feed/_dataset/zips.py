"""Joins the samples of several datasets: by their position, or by equal values of a field."""

import builtins
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from h5feed._dataset.columns import info_of
from h5feed._dataset.dataset import Dataset, as_datasets
from h5feed._dataset.parts import Part
from h5feed._dataset.splits import labels_of
from h5feed._order.numbers import Numbers
from h5feed._values import as_text, checked_name
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import counted, listing, quoted


def zip(
    datasets: Iterable[Dataset] | Mapping[str, Dataset],
    on: str | bytes | None = None,
    missing: Literal["error", "skip"] = "error",
) -> Dataset:
    """A dataset whose samples join those of several, in the order of the first.

    Each has its own crops and `rng`, so one dataset that is given twice gives two augmentations.

    Args:
        datasets: A list merges their fields, whose names must differ. A dict nests them.
        on: Pairs samples by this field, which is unique in all but the first, and not by position.
        missing: "skip" drops the samples of the first that have no partner.
    """
    if missing not in ("error", "skip"):
        raise ValueError(f'missing must be "error" or "skip", not {missing!r:.80}')
    keys: list[str] = []
    if isinstance(datasets, Mapping):
        keys, datasets = list(map(as_text, datasets)), datasets.values()
    if not all(isinstance(key, str) and key and "/" not in key for key in keys):
        raise ValueError('the keys of a zip must be text without "/"')
    members = as_datasets(datasets, "zip", "a list or a dict")
    names = list(map(quoted, keys)) or [member._named(at) for at, member in enumerate(members)]
    on = None if on is None else checked_name("on", on)
    if not keys:
        _check_names(members, names, on)
    if on is None:
        places = _by_position(members, names, missing == "skip")
    else:
        places = _by_key(members, names, on, missing == "skip")
    parts: list[Part] = []
    for at, member in enumerate(members):
        for part in member._parts:
            parts.append(part.subset(places[at])._replace(keys=(*keys[at : at + 1], *part.keys)))
    return Dataset(parts)


def _check_names(members: list[Dataset], names: list[str], on: str | None) -> None:
    owners: dict[str, str] = {}
    for member, name in builtins.zip(members, names, strict=True):
        # A name with a "/" in it is also that of a field within a dict.
        infos = member._infos.values()
        taken = {key for info in infos for key in (info.name, *info.path[:1])} - {on}
        if shared := sorted(taken & owners.keys()):
            raise ValueError(
                f"{owners[shared[0]]} and {name} both have {listing(shared)}; give zip a dict, "
                "which nests each one's fields under its key, or drop one with view(fields=…)"
            )
        owners |= dict.fromkeys(taken, name)


def _by_position(members: list[Dataset], names: list[str], skip: bool) -> list[Numbers]:
    lengths = list(map(len, members))
    if len(set(lengths)) == 1:
        return [Numbers.all(lengths[0])] * len(members)
    if not skip:
        other = next(at for at, length in enumerate(lengths) if length != lengths[0])
        raise ValueError(
            f"{names[0]} has {counted(lengths[0], 'sample')} and {names[other]} has "
            f"{lengths[other]:,}, so they cannot pair by position; name a field that both have "
            "with on=, or take subsets of equal length"
        )
    return [Numbers.of_range(0, min(lengths))] * len(members)


def _by_key(members: list[Dataset], names: list[str], on: str, skip: bool) -> list[Numbers]:
    wanted = _keys_of(members[0], on)
    places, found = [np.arange(len(wanted))], np.ones(len(wanted), bool)
    for member, name in builtins.zip(members[1:], names[1:], strict=True):
        offered = _keys_of(member, on)
        ours, theirs = (dataset._of_field(info_of, on).units for dataset in (members[0], member))
        if ours and theirs and ours != theirs:
            raise ValueError(
                f"{quoted(on)} counts {quoted(ours)} in {names[0]} but {quoted(theirs)} in {name}; "
                f"give the field units = {quoted(ours)} in both"
            )
        for kind, what in ("U", "text"), ("V", "a compound"):
            if (offered.dtype.kind == kind) != (wanted.dtype.kind == kind):
                raise ValueError(
                    f"{quoted(on)} is {what} in only one of {names[0]} and {name}; store it alike "
                    "in both"
                )
        partners, has_one = _partners(wanted, offered, f"{quoted(on)} of {name}")
        if not (skip or has_one.all()):
            lacking = np.unique(wanted[~has_one])
            raise ValueError(
                f"{name} has no sample whose {quoted(on)} is {listing(map(str, lacking[:8]))}, so "
                f"{counted(int((~has_one).sum()), 'sample')} of {names[0]} would have no partner; "
                'add what is lacking, or pass missing="skip"'
            )
        places.append(partners)
        found &= has_one
    if not found.any():
        raise ValueError(
            f"no sample of {names[0]} has a partner in all the others; check that {quoted(on)} is "
            f"written alike in each, where the first has {listing(map(str, wanted[:3]))}"
        )
    first = Numbers.all(len(found)) if found.all() else Numbers.of(places[0][found])
    return [first, *(Numbers.of(partners[found]) for partners in places[1:])]


def _keys_of(dataset: Dataset, on: str) -> NDArray[Any]:
    keys = labels_of(dataset, on, "on")
    return keys.astype(str) if keys.dtype.kind == "O" else keys


def _partners(
    wanted: NDArray[Any], offered: NDArray[Any], name: str
) -> tuple[Indices, NDArray[np.bool_]]:
    """For each wanted key, where it is among the others, and whether it is there at all."""
    if np.result_type(wanted, offered).kind == "f" and wanted.dtype.kind != offered.dtype.kind:
        wanted, offered = wanted.astype(object), offered.astype(object)  # Floats round large ids.
    order = offered.argsort(kind="stable")
    ordered = offered[order]
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(
            f"{name} repeats {listing(map(str, np.unique(repeated)[:8]))}, so a sample would have "
            "several partners; put that dataset first, or keep one sample of each with subset"
        )
    places = np.minimum(ordered.searchsorted(wanted), len(offered) - 1)
    return order[places], ordered[places] == wanted
