"""Makes a column, a category and a unit of time mean one thing across the datasets of a mix.

Each dataset that differs from the first is replaced by a view, so the server does the work.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from h5feed._dataset import views
from h5feed._dataset.dataset import Dataset
from h5feed._dataset.fields import dtype_of
from h5feed._dataset.parts import Part
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import listing, quoted


class _Agreed(NamedTuple):
    """What one field means in all the datasets."""

    columns: tuple[str, ...]
    categories: tuple[Any, ...]
    units: str
    dtype: str
    """For times whose types differ, one that holds them all."""


def aligned(datasets: Sequence[Dataset]) -> tuple[Dataset, ...]:
    """The datasets must have the same fields. Categories that the first lacks follow its own."""
    # Converted times may come in a wider type, which the second round gives to the others.
    result = _agreeing(_agreeing(datasets, widen=False), widen=True)
    _check_inputs(result)
    return result


def _agreeing(datasets: Sequence[Dataset], widen: bool) -> tuple[Dataset, ...]:
    wanted: dict[str, _Agreed] = {}
    for name in datasets[0]._infos:
        infos = {dataset._named(at): dataset._infos[name] for at, dataset in enumerate(datasets)}
        _check_axes(name, infos)
        labels = [label for info in infos.values() for label in info.categories or ()]
        units = next(filter(None, (info.units for info in infos.values())), "")
        types = {dtype_of(info) for info in infos.values() if info.units and widen}
        wide = "int64" if all(dtype.kind in "iu" for dtype in types) else "float64"
        wanted[name] = _Agreed(
            _columns(name, infos), tuple(dict.fromkeys(labels)), units, wide * (len(types) > 1)
        )
    result = []
    for at, dataset in enumerate(datasets):
        try:
            parts = [_aligned_part(part, wanted) for part in dataset._parts]
        except ConfigError as error:
            raise ValueError(f"{dataset._named(at)} cannot be aligned in a mix: {error}") from None
        same = all(new is old for new, old in zip(parts, dataset._parts, strict=True))
        result.append(dataset if same else Dataset(parts))
    return tuple(result)


def _columns(field: str, infos: dict[str, FieldInfo]) -> tuple[str, ...]:
    """Those of the first dataset that names any. `infos` are keyed as messages name datasets."""
    named = {name: info.columns for name, info in infos.items() if info.columns}
    first, columns = next(iter(named.items()), ("", ()))
    for name, others in named.items():
        if odd := sorted({*others} ^ {*columns}):
            raise ValueError(
                f"{quoted(field)} has other columns in {name} than in {first}: only one has "
                f"{listing(odd, 3)}; give the field one list as column in both, and set default "
                "to the value for a dataset that lacks a name"
            )
        if others != columns and max(len(others), len(columns)) > len(set(columns)):
            raise ValueError(
                f"{quoted(field)} has its columns in another order in {name} than in {first}, and "
                "some names are there twice; make them unique, or list others in column"
            )
    return columns


def _check_axes(field: str, infos: dict[str, FieldInfo]) -> None:
    named = {name: dict(info.axes) for name, info in infos.items() if info.axes}
    for (first, axes), (name, others) in itertools.combinations(named.items(), 2):
        shared = [axis for axis in axes if axis and axis in others]
        if shared != [axis for axis in others if axis in shared]:
            raise ValueError(
                f"{quoted(field)} has the axes {listing(axes)} in {first}, and {listing(others)} "
                f"in {name}; transpose one dataset's files"
            )
        for axis in (axis for axis in shared if axes[axis] * others[axis] < 0):
            raise ValueError(
                f"{quoted(axis)} of {quoted(field)} runs one way in {first} and the other way in "
                f'{name}; reverse that axis in one, with "::-1" in the field\'s select'
            )


def _aligned_part(part: Part, wanted: dict[str, _Agreed]) -> Part:
    """Code may rely on the order in which it gets its inputs, so those are left as they are."""
    changes: dict[str, dict[str, Any]] = {}
    for info, stored in zip(part.infos, part.served.opened.fields, strict=True):
        columns, categories, units, dtype = wanted[info.name]
        keys: dict[str, Any] = {}
        if info.columns and info.columns != columns:
            # One text holds more numbers than a message's lists may.
            places = {column: str(place) for place, column in enumerate(info.columns)}
            keys["order"] = " ".join(places[column] for column in columns)
        if info.categories and info.categories != categories:
            keys["categorical"] = categories
        if info.units and info.units != units:
            keys["units"] = units
        if info.units and dtype and dtype_of(info) != dtype:
            keys["dtype"] = dtype
        if keys:
            changes[stored.name if info.width is None else stored.name.rpartition("_")[0]] = keys
    if not changes or part.served.opened.runs_code:
        return part
    view = views.view_of(part, {"align": changes})
    # Closing the caller's dataset then closes the view and its loaders too.
    view.served.loader_queues = part.served.loader_queues
    part.served.loader_queues.add(view.served.queue)
    return view._replace(keys=part.keys)


def _check_inputs(datasets: Sequence[Dataset]) -> None:
    """What code returns has no named columns, so its inputs are compared."""
    for (at, first), (other_at, other) in itertools.combinations(enumerate(datasets), 2):
        for parts in zip(first._parts, other._parts, strict=False):
            ours, theirs = (part.served.opened for part in parts)
            differ = any(theirs.meanings.get(key, own) != own for key, own in ours.meanings.items())
            if differ and (ours.runs_code or theirs.runs_code):
                raise ValueError(
                    f"a stored field has other columns, categories, units or axes in "
                    f"{other._named(other_at)} than in {first._named(at)}, and prepare or a "
                    "transform gets it as it is; give it the same column, categorical or units in "
                    "both, or, if the code makes up for that, another name in one"
                )
