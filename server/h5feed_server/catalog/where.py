"""Applies `where`: finds the rows that meet its conditions, and numbers their samples anew."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.host import check_room
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, quoted, suggestion
from h5feed_server import ints
from h5feed_server.casts import as_compared
from h5feed_server.catalog.content import Content, check_is_field
from h5feed_server.catalog.finder import SourceFinder
from h5feed_server.catalog.model import Catalog, KeptSteps, ResolvedField
from h5feed_server.catalog.unpacking import unpacked
from h5feed_server.catalog.values import Values
from h5feed_server.config.model import Condition, Label, Restriction
from h5feed_server.index.values import numbered
from h5feed_server.ints import Ints, broadcast, collapse, equals, expand, pick, picks

Mask = NDArray[np.bool_]
BYTES_OF_A_ROW = 64
"""About what testing takes for each row, at its peak."""


class RowTest(NamedTuple):
    """A condition, with all that it takes to get the values of its field."""

    field: ResolvedField
    content: Content
    condition: Condition
    finder: SourceFinder


def narrowed(catalog: Catalog, finder: SourceFinder, contents: Mapping[str, Content]) -> Catalog:
    rows = rows_to_test(catalog)
    remedy = "leave it out, or open fewer files at a time"
    check_room(f"where on {rows:,} rows", rows * BYTES_OF_A_ROW, remedy)
    fields, tests = {field.name: field for field in catalog.fields}, []
    for name, condition in (catalog.config.where or {}).items():
        check_is_field("where", name, fields)
        tests.append(RowTest(fields[name], contents[name], condition, finder))
    return passing(catalog, tests)


def rows_to_test(catalog: Catalog) -> int:
    steps = int((np.diff(catalog.bounds) // catalog.crops).sum())
    return max(int(broadcast(catalog.rows, len(catalog.items)).sum()), steps)


def passing(catalog: Catalog, own: Sequence[RowTest], of_views: Sequence[RowTest] = ()) -> Catalog:
    """The tests of views see only the rows that the dataset serves, so no error tells of others."""
    config, warnings = catalog.config, list(catalog.warnings)
    rows = broadcast(catalog.rows, len(catalog.items))
    good = np.ones(rows.sum(), bool)

    def meeting(test: RowTest, among: Mask | None) -> Mask:
        name, condition = test.field.name, test.condition
        values, first, step = _values_of(catalog, test.finder, test.field, test.content)
        if among is None:
            meets = _meets(name, values, condition)[_positions(rows, first, step)]
        else:
            values = _taken(values, _positions(rows, first, step)[among])
            meets = _meets(name, values, condition)
        if not meets.any():
            raise ConfigError(
                f"where keeps no sample: no {quoted(name)} is {_shown(condition)} in "
                f"{catalog.items.file_name(0)} or any other file; {_advice(values, condition)}"
            )
        warnings.extend(_unknown_labels(name, values, condition))
        return meets

    for test in own:
        good &= meeting(test, None)
    if of_views:
        served, window = good.copy(), config.window or 1
        if config.stride > window:
            served &= _positions(rows, -catalog.first_row, 1) % config.stride < window
        for test in of_views if served.any() else ():
            _check_whole_window(test.field)
            good[served] &= meeting(test, served)
    return msgspec.structs.replace(_with_rows(catalog, good), warnings=tuple(warnings))


def _positions(rows: Indices, first: Ints, step: Ints) -> Indices:
    """For the rows of all items in turn, their entries among a field's values."""
    positions = np.arange(rows.sum())
    positions *= step if type(step) is int else np.repeat(step, rows)
    positions += np.repeat(first - (np.cumsum(rows) - rows) * step, rows)
    return positions


def _check_whole_window(field: ResolvedField) -> None:
    if field.row_axis is not None and field.terms[field.row_axis] != slice(None):
        raise ConfigError(
            f"where tests every row of a window, and the select of {quoted(field.name)} leaves "
            "some out; use ds.column and ds.subset"
        )


def _taken(values: Values, entries: Indices) -> Values:
    """These entries in a row, with only the labels that they have."""
    data, labels = values.data[entries], values.labels
    if labels is not None:
        used = np.flatnonzero(np.bincount(data[data >= 0]))
        codes = np.full(len(labels) + 1, -1)  # The last entry is for a code of -1.
        labels, codes[used] = numbered(list(map(labels.__getitem__, used.tolist())))
        data = codes[data]
    return Values(data, (len(data),), np.zeros(1, np.int64), labels)


def _values_of(
    catalog: Catalog, finder: SourceFinder, field: ResolvedField, content: Content
) -> tuple[Values, Ints, Ints]:
    """A field's values, with each item's first entry there and the step from row to row."""
    others = [axis for axis in range(len(field.cuts)) if axis != field.row_axis]
    single = all(equals(field.cuts[axis].count, 1) for axis in others)
    if single and field.sparse:
        raise ConfigError(
            f"where cannot test a column of a sparse matrix, as {quoted(field.name)} is; write "
            f"ds.subset(ds.column({quoted(field.name)}) > 0), with your own condition"
        )
    if not single or content.pieces or field.members or (field.variable and not field.text):
        raise ConfigError(
            f"where needs one value for each sample or row, and {quoted(field.name)} has more; "
            "add a field that selects one, and name that"
        )
    start: list[Ints] = [field.corner.get(axis, 0) for axis in range(len(field.cuts))]
    for axis in others:
        cut = field.cuts[axis]
        own = cut.entries[0] % field.extents[axis] if cut.entries else cut.start
        start[axis] = collapse(start[axis] + own)
    for axis, flipped in field.flips.items():
        start[axis] = collapse(
            np.where(flipped, field.extents[axis] - 1 - start[axis], start[axis])
        )
    values = content.values
    if values is None:
        assert content.location
        # Only what every item takes alike can be left out of the reading.
        index = [
            at if axis in others and type(at) is int else None for axis, at in enumerate(start)
        ]
        values = finder.values(content.location, field.column, tuple(index))
        values = _as_served(values, field, index)
        start = [at if chosen is None else 0 for at, chosen in zip(start, index, strict=True)]
    array = catalog.items.array_of(content.source, np.arange(len(catalog.items)))
    strides = ints.strides(picks(values.shape, array), 1)
    first = pick(values.first, array) + sum(
        at * stride for at, stride in zip(start, strides, strict=True)
    )
    step = 0 if field.row_axis is None else strides[field.row_axis]
    if field.gaps and np.any(absent := field.gaps.absent):
        default, labels = field.gaps.default, values.labels
        if labels is not None and field.categories is None:
            labels = list(dict.fromkeys([*labels, default]))
            default = labels.index(default)
        first, step = np.where(absent, len(values.data), first), collapse(step * (1 - absent))
        data = np.append(values.data, np.array(default))
        data = as_compared(data, field.dtype) if labels is None else data
        values = values._replace(data=data, labels=labels)
    return values, first, step


def _as_served(values: Values, field: ResolvedField, index: list[int | None]) -> Values:
    if values.labels is not None:
        return values
    data = unpacked(values, field.unpacking, index) if field.unpacking else values.data
    return values._replace(data=as_compared(data, field.dtype))


def _meets(name: str, values: Values, condition: Condition) -> Mask:
    """For each of the values."""
    labels = values.labels
    if isinstance(condition, Restriction) and condition.excluded is not None:
        meets = ~_is_excluded(name, values, _listed(condition.excluded))
        if condition.min is None and condition.max is None:
            return meets
        return meets & _meets(name, values, Restriction(condition.min, condition.max))
    text = labels is not None and any(isinstance(label, str) for label in labels)
    wanted = _listed(condition)
    if any(isinstance(label, str) != text for label in wanted) and (labels is None or len(labels)):
        holds = f"labels such as {listing(labels or (), 3)}, never codes" if text else "numbers"
        raise ConfigError(
            f"where compares {quoted(name)} with {_shown(condition)}, but it takes {holds}; "
            f"write the values {'in quotes' if text else 'without quotes, or give min and max'}"
        )
    if labels is None:
        return _numbers_meet(values.data, condition)
    if isinstance(condition, Restriction):
        by_label = _numbers_meet(np.array(labels), condition).tolist()
    else:
        by_label = list(map(set(wanted).__contains__, labels))
    result: Mask = np.array([*by_label, False])[values.data]  # The last entry is for a code of -1.
    return result


def _is_excluded(name: str, values: Values, excluded: tuple[Label, ...]) -> Mask:
    """NaN and empty text stand for a missing value, which equals nothing."""
    found = _meets(name, values, excluded)
    if any(label == "" or label != label for label in excluded):
        found |= values.data != values.data if values.labels is None else values.data < 0
    # A label that is misspelled would keep just what was to be left out, such as the test set.
    labels = values.labels or ()
    for label in sorted(one for one in {*excluded} - {*labels, ""} if isinstance(one, str)):
        raise ConfigError(
            f"where leaves out {quoted(label)}, which no {quoted(name)} is; remove it, or "
            + suggestion(label, map(str, labels))
        )
    return found


def _numbers_meet(data: NDArray[Any], condition: Condition) -> Mask:
    """A Python number is compared in the array's type, so that 0.1 finds a float32's 0.1."""
    if not isinstance(condition, Restriction):
        wanted = np.array(_listed(condition), data.dtype if data.dtype.kind == "f" else None)
        return np.isin(data, wanted)
    meets = np.ones(len(data), bool)
    if condition.min is not None:
        meets &= data >= condition.min
    if condition.max is not None:
        meets &= data <= condition.max
    return meets


def _listed(condition: Condition) -> tuple[Label, ...]:
    if isinstance(condition, Restriction):
        return tuple(bound for bound in (condition.min, condition.max) if bound is not None)
    return condition if isinstance(condition, tuple) else (condition,)


def _shown(condition: Condition) -> str:
    if isinstance(condition, Restriction):
        bounds = {"at least": condition.min, "at most": condition.max}
        parts = [f"{word} {bound}" for word, bound in bounds.items() if bound is not None]
        excluded = (
            [] if condition.excluded is None else [f"other than {_shown(condition.excluded)}"]
        )
        return " and ".join(parts + excluded)
    return " or ".join(
        quoted(label) if isinstance(label, str) else str(label) for label in _listed(condition)
    )


def _advice(values: Values, condition: Condition) -> str:
    if values.labels is not None and isinstance(condition, Restriction):
        return f"its labels are {listing(values.labels)}"
    if values.labels is not None:
        return suggestion(str(_listed(condition)[0]), map(str, values.labels))
    return f"its values run from {np.fmin.reduce(values.data)} to {np.fmax.reduce(values.data)}"


def _unknown_labels(name: str, values: Values, condition: Condition) -> Iterator[str]:
    if values.labels is not None and isinstance(condition, tuple):
        for label in sorted(map(str, set(condition).difference(values.labels))):
            yield (
                f"where asks for {quoted(label)}, which no {quoted(name)} is; "
                + suggestion(label, map(str, values.labels))
            )


def _good_steps(catalog: Catalog, good: Mask) -> tuple[Indices, Indices]:
    """The item and the number of each step all of whose rows are good."""
    config, rows = catalog.config, broadcast(catalog.rows, len(catalog.items))
    bases = np.cumsum(rows) - rows
    if not config.window and config.stride == 1:  # Each row is a step, so no others need memory.
        found = np.flatnonzero(good)
        item = bases.searchsorted(found, "right") - 1
        return item, found - bases[item]
    item, step = expand(np.diff(catalog.bounds) // np.asarray(catalog.crops))
    start = (bases + catalog.first_row)[item] + step * config.stride
    low: Ints = 0
    high: Ints = len(good) - 1
    if not config.window_across:
        low, high = bases[item], (bases + rows - 1)[item]
    first, last = (np.clip(start + edge, low, high) for edge in (0, (config.window or 1) - 1))
    bad = np.append(0, np.cumsum(~good))
    kept = bad[last + 1] == bad[first]
    return item[kept], step[kept]


def _with_rows(catalog: Catalog, good: Mask) -> Catalog:
    """`good` has the rows of all items in turn."""
    config, count = catalog.config, len(catalog.items)
    item, step = _good_steps(catalog, good)
    if not len(item):
        within = " in every row of a window" if config.window else ""
        raise ConfigError(
            f"where keeps no sample of {catalog.items.file_name(0)} or any other file: each "
            f"condition is met somewhere, but never all{within}; loosen or remove one"
        )
    row = pick(catalog.first_row, item) + step * config.stride
    steps = np.bincount(item, minlength=count)
    bounds, first_step = np.append(0, np.cumsum(steps * catalog.crops)), np.cumsum(steps) - steps
    gaps = np.flatnonzero((np.diff(item, prepend=-1) > 0) | (np.diff(step, prepend=0) > 1))
    starts = bounds[item[gaps]] + (gaps - first_step[item[gaps]]) * pick(catalog.crops, item[gaps])
    return msgspec.structs.replace(
        catalog, bounds=bounds, kept=KeptSteps(row, first_step, np.append(starts, bounds[-1]))
    )
