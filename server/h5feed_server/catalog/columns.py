"""Makes a named column mean one thing in all of a field's files, or says which file differs."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, printable, quoted, suggestion
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.meanings import Meanings
from h5feed_server.catalog.values import Values
from h5feed_server.config.model import FieldConfig
from h5feed_server.formats.model import ColumnNames, Meaning, TableColumn
from h5feed_server.ints import Ints, broadcast, collapse, picks

_CHOOSE = (
    "list the ones that you want in column, and set default to the value for a file that lacks one"
)


class ColumnChoice(NamedTuple):
    """The columns that a field has along one axis, and where each array stores them."""

    axis: int
    names: tuple[str, ...]
    tables: Sequence[Indices]
    """Each has the stored column for every name, or -1."""
    table: Ints
    """For each array, its table."""
    widths: Ints
    """For each array, its stored columns."""
    fault: str = ""
    """Why the arrays cannot be aligned. It is no error where the samples lie along this axis."""


class ColumnChooser:
    """Compares the names along the labelled axis of one field's arrays."""

    def __init__(
        self, finder: SourceFinder, location: Location, config: FieldConfig, meanings: Meanings
    ) -> None:
        self._finder, self._location, self._config = finder, location, config
        self._meanings, self._count = meanings, finder.count(location)

    def of_axis(self, shape: Sequence[Ints]) -> ColumnChoice | None:
        """Along the axis that a format names. `shape` is the arrays'."""
        labelled = {a: m.columns for a, m in self._meanings.present() if m.columns}
        arrays = {columns.digest: array for array, columns in reversed(labelled.items())}
        found = self._finder.column_names(self._location, list(arrays.values()))
        names = dict(zip(arrays, found, strict=True))
        wanted = self._config.column_names
        return self._choice({a: names[c.digest] for a, c in labelled.items()}, shape, wanted)

    def of_block(self, block: str, shape: Sequence[Ints]) -> ColumnChoice | None:
        """Along the last axis of a table's member that holds several of its columns."""
        labelled = {}
        for array, meaning in self._meanings.present():
            inside = [c for c in meaning.table if c.member == block and c.index is not None]
            if inside and all(column.name != block for column in meaning.table):
                names = tuple(c.name for c in sorted(inside, key=lambda c: c.index or 0))
                labelled[array] = ColumnNames(len(shape) - 1, names)
        return self._choice(labelled, shape, ())

    def _place(self, array: int) -> str:
        return self._finder.place(self._location, array)

    def _choice(
        self, labelled: Mapping[int, ColumnNames], shape: Sequence[Ints], wanted: tuple[str, ...]
    ) -> ColumnChoice | None:
        """`labelled` has the names of the first array of each meaning that has any."""
        if not labelled:
            return None
        leader, first = next(iter(labelled.items()))
        axis, widths = first.axis, broadcast(shape[first.axis], self._count).copy()
        names = wanted or first.names
        tables, numbers, known = [np.arange(len(names))], {}, dict[ColumnNames, int]()
        of_array = broadcast(self._meanings.of_array, self._count)
        least, most = np.full((2, len(self._meanings.distinct)), [[widths.max()], [0]])
        np.minimum.at(least, of_array, widths)
        np.maximum.at(most, of_array, widths)
        for array, _ in self._meanings.present():
            columns, extents = labelled.get(array), {least[of_array[array]], most[of_array[array]]}
            # Names that do not fit the array say nothing about it.
            if not (columns and columns.axis == axis and extents == {len(columns.names)}):
                fault = (
                    f"{self._place(array)} has no name for each of its {widths[array]} columns; "
                    "correct the file, or pick them by position with select"
                )
                if wanted:
                    raise ConfigError(fault)
                if extents != {len(names)}:
                    return _unaligned(axis, fault, labelled)
                continue
            if columns not in known:
                if wanted:
                    tables.append(self._picked(array, columns, names))
                elif fault := self._difference(array, columns.names, leader, names):
                    return _unaligned(axis, fault, labelled if columns.local else None)
                else:
                    tables.append(_places(columns.names, names))
                known[columns] = len(tables) - 1
            numbers[array] = known[columns]
        if wanted and np.max(tables[1:]) < 0:
            raise self._lacking(leader, first, list(names))
        table = self._meanings.each([numbers.get(a, 0) for a in self._meanings.first_arrays])
        used, table = np.unique(broadcast(table, self._count), return_inverse=True)
        tables = [tables[number] for number in used]
        return ColumnChoice(axis, names, tables, collapse(table), collapse(widths))

    def _difference(
        self, array: int, names: tuple[str, ...], leader: int, first: tuple[str, ...]
    ) -> str:
        if names == first:
            return ""
        what = f"the columns of {self._place(array)} differ from those of {self._place(leader)}"
        own, others = set(names), set(first)
        if lacking := [name for name in first if name not in own]:
            return f"{what}: it lacks {listing(lacking, 3)}; {_CHOOSE}"
        if added := [name for name in names if name not in others]:
            return f"{what}: it also has {listing(added, 3)}; {_CHOOSE}"
        if repeated := _repeated(names) or _repeated(first):
            return (
                f"{what}, and cannot be aligned, since {listing(repeated, 3)} is there twice; make "
                "the names unique, or list others in column"
            )
        return ""

    def _picked(self, array: int, columns: ColumnNames, names: tuple[str, ...]) -> Indices:
        table = _places(columns.names, names)
        own, aliases = _repeated(columns.names), _repeated(columns.aliases)
        twice = {*own, *set(aliases).difference(columns.names)}
        if repeated := [name for name in names if name in twice]:
            raise ConfigError(
                f"{self._place(array)} has several columns named {listing(repeated, 3)}; make the "
                "names unique, or pick one by position with select"
            )
        if len(columns.aliases) == len(columns.names):
            table = np.where(table < 0, _places(columns.aliases, names), table)
        lacking = [names[at] for at in np.flatnonzero(table < 0)]
        if apart := [name for name in lacking if name in columns.elsewhere]:
            raise ConfigError(
                f"{self._place(array)} lacks {listing(apart, 3)}, which its frame keeps in another "
                "block, with the columns of that type; give each type's columns a field of their "
                'own, or write the frames with format="table"'
            )
        if lacking and self._config.default is None:
            raise self._lacking(array, columns, lacking)
        return table

    def _lacking(self, array: int, columns: ColumnNames, names: list[str]) -> ConfigError:
        advice = suggestion(names[0], (*columns.names, *columns.aliases))
        other = "" if self._config.default is not None else " Or set default to the value for it"
        return ConfigError(
            f"{self._place(array)} has no column {listing(names, 3)}; "
            f"{advice}{'' if advice.endswith('?') or not other else '.'}{other}"
        )

    def check_legend(self, member: str | tuple[str, ...] | None) -> None:
        """Refuses arrays that say different things of the same number, or of the same member."""
        members = (member,) if isinstance(member, str) else member
        first: dict[str, tuple[int, str]] = {}
        for array, meaning in self._meanings.present():
            for key, label in meaning.legend.items():
                leader, other = first.setdefault(key, (array, label))
                if label != other and (not members or key in members):
                    raise ConfigError(
                        f"{printable(key)} stands for {quoted(label)} in {self._place(array)} but "
                        f"for {quoted(other)} in {self._place(leader)}; write the files alike, or "
                        "set unpack = false for the stored numbers"
                    )

    def check_table(self) -> None:
        """Refuses a table that is served whole, or a list of its columns, where the files differ.

        Only a field of one column has its categories and its times aligned.
        """
        wanted = self._config.column
        first: dict[str, tuple[int, TableColumn]] = {}
        for array, meaning in self._meanings.present():
            for column in meaning.table:
                if wanted and not {column.name, column.member} & set(wanted):
                    continue
                key = column.name if wanted and column.name in wanted else ""
                leader, other = first.setdefault(
                    key or f"{column.member}/{column.index}", (array, column)
                )
                if column.name != other.name:
                    raise ConfigError(
                        f"{self._place(array)} has the column {quoted(column.name)} where "
                        f"{self._place(leader)} has {quoted(other.name)}; {_CHOOSE}"
                    )
                if (column.categories, column.units) != (other.categories, other.units):
                    raise ConfigError(
                        f"the column {quoted(column.name)} has other categories or units in "
                        f"{self._place(array)} than in {self._place(leader)}; give it a field of "
                        "its own, and they mean the same in all"
                    )


def _unaligned(
    axis: int, fault: str, harmless: Mapping[int, ColumnNames] | None
) -> ColumnChoice | None:
    """Arrays with `harmless` names stay as they lie, unless two have theirs in other orders."""
    lists = {columns.names for columns in (harmless or {}).values()}
    strict = any(not columns.local for columns in (harmless or {}).values())
    if harmless and len(lists) == (1 if strict else len(set(map(frozenset, lists)))):
        return None
    return ColumnChoice(axis, (), (), 0, 0, fault)


def picked_column(values: Values, choice: ColumnChoice) -> Values:
    """The one column of a choice, from whole arrays. One that lacks it counts as absent."""
    count, axis = len(values.first), choice.axis
    places = broadcast(collapse(np.concatenate(choice.tables)[choice.table]), count)
    absent = (places < 0) | (broadcast(values.absent, count) > 0)
    parts = []
    for array in np.flatnonzero(~absent).tolist():
        shape, first = picks(values.shape, array), values.first[array]
        whole = values.data[first : first + math.prod(shape)].reshape(shape)
        parts.append(whole.take(places[array], axis).ravel())
    others = [extent for at, extent in enumerate(values.shape) if at != axis]
    return Values.of(np.concatenate(parts), others, ~absent, values.labels)


def table_column(meaning: Meaning, name: str) -> TableColumn | None:
    """The column of that name, or else the first one within the member of that name."""
    by_name = (column for column in meaning.table if column.name == name)
    within = (column for column in meaning.table if column.member == name)
    return next(by_name, None) or next(within, None)


def _places(stored: tuple[str, ...], names: tuple[str, ...]) -> Indices:
    if stored == names:
        return np.arange(len(names))
    places = {name: place for place, name in enumerate(stored)}
    return np.array([places.get(name, -1) for name in names], np.int64)


def _repeated(names: tuple[str, ...]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if count > 1]
