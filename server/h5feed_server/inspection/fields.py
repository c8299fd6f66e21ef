"""Turns a layout into the fields that every surveyed item has, and says what is left out."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from h5feed_protocol.dtypes import DType
from h5feed_protocol.text import listing
from h5feed_server.catalog.samples import SAMPLE_KEYS
from h5feed_server.inspection.attributes import common_type, label_attributes
from h5feed_server.inspection.families import FileFamily
from h5feed_server.inspection.layouts import LayoutGuess
from h5feed_server.inspection.tables import is_writable
from h5feed_server.inspection.tree import (
    ArrayNode,
    GroupNode,
    TreeNode,
    arrays_below,
    servable,
    weight,
)
from h5feed_server.inspection.words import split_of, without_split
from h5feed_server.store.versions import shown

Fields = dict[str, dict[str, Any]]

_LISTED_UP_TO = 12
_RAGGED_NOTE = "Samples differ in shape and come as lists; a field with pad_value = 0 is padded."


class FieldChooser:
    """Chooses the fields to propose for one layout in a family. Each step adds to `notes`."""

    def __init__(self, family: FileFamily, layout: LayoutGuess) -> None:
        self._family, self._layout = family, layout
        self._by_file = {file: layout.examples(tree)[0] for file, tree in family.trees.items()}
        self._items = [item for items in self._by_file.values() for item in items]
        self._by_item = layout.keys.get("sample") == "item"
        self.notes: list[str] = []

    def stored(self) -> Fields:
        """The arrays in the items themselves."""
        arrays = servable(*self._items)
        paths = [path for path in self._layout.fields if path in arrays and is_writable(path)]
        fields: Fields = {}
        ragged = False
        for path, name in zip(paths, self._names(paths), strict=True):
            keys, own = self._layout.fields[path], arrays[path]
            if own[0].dtype.names and len({array.dtype for array in own}) > 1:
                for column, table in _columns(own):
                    fields[_unused(column, fields)] = {"path": path, **keys, **table}
            else:
                fields[_unused(name, fields)] = {
                    "path": path,
                    **keys,
                    **_cast(one.dtype for one in own),
                }
            ragged |= len({self._sample_shape(one, keys.get("axis", 0)) for one in own}) > 1
        if ragged and "crop" not in self._layout.keys:
            self.notes.append(_RAGGED_NOTE)
        whole = {name: table["path"] for name, table in fields.items() if "column" not in table}
        if compounds := [name for name, path in whole.items() if arrays[path][0].dtype.names]:
            self.notes.append(
                f'For one member of {listing(compounds, 3)}, give its field column = "NAME".'
            )
        if left := self._left_out(paths):
            self.notes.append(f"Left out: {listing(left, 6)}.")
        return fields

    def paired(self, taken: Fields) -> Fields:
        """The arrays that the label files hold for the same items, with the files as a list."""
        fields: Fields = {}
        main = max(arrays_below(self._items[0]), key=weight)
        for role, partner in self._family.partners.items():
            found = list(self._counterparts(partner, main))
            for path, own in found:
                name = role if len(found) == 1 else f"{role}_{posixpath.basename(path)}"
                table = {"path": path, "files": partner.files, **_cast(one.dtype for one in own)}
                fields[_unused(name, taken | fields)] = table
            if not found:
                names = listing(list(map(shown, partner.files)), 1)
                self.notes.append(f"Left out, as they do not match: {names}.")
        return fields

    def attributes(self, taken: Fields) -> Fields:
        if len(self._items) == 1 and not self._by_item:
            return {}
        chosen, others = label_attributes(self._by_file)
        if others:
            self.notes.append(f'Further attributes, for {{ attr = "NAME" }}: {listing(others, 6)}.')
        fields: Fields = {}
        for name, cast in chosen.items():
            if is_writable(name):
                table = {"attr": name} | ({"dtype": cast} if cast else {})
                fields[_unused(name, taken | fields)] = table
        return fields

    def are_default(self, fields: Fields) -> bool:
        """Whether they are too many to list, and just what a config without `fields` gives."""
        return len(fields) > _LISTED_UP_TO and all(
            isinstance(item, GroupNode)
            and fields
            == {a.name: {"path": a.name} for a in item.members if isinstance(a, ArrayNode)}
            for item in self._items
        )

    def _names(self, paths: Sequence[str]) -> list[str]:
        """The last part of each path, or as many parts as tell them apart."""
        plain = without_split if split_of(self._layout.name) else str
        parts = [plain("data" if path == "." else path).split("/") for path in paths]
        # A categorical column of AnnData is a group, with its values in "codes".
        parts = [one[:-1] if one[1:] and one[-1] == "codes" else one for one in parts]
        lasts = [one[-1] for one in parts]
        names: Fields = {}
        for one in parts:
            name = one[-1] if lasts.count(one[-1]) == 1 else "_".join(one)
            names[_unused(name, names)] = {}
        return list(names)

    def _sample_shape(self, array: ArrayNode, axis: int) -> tuple[int, ...]:
        return array.shape if self._by_item else array.shape[:axis] + array.shape[axis + 1 :]

    def _left_out(self, paths: Sequence[str]) -> list[str]:
        item = self._items[0]
        split = split_of(self._layout.name)
        return [
            path
            for array in arrays_below(item)
            if (path := posixpath.relpath(array.path, item.path)) not in paths
            and not (array.unwritten or (split and split_of(path) not in ("", split)))
        ]

    def _counterparts(
        self, partner: FileFamily, main: ArrayNode
    ) -> Iterator[tuple[str, list[ArrayNode]]]:
        """Each array that goes with the first item, and those at its place in other items."""
        items: list[TreeNode] = [
            item for tree in partner.trees.values() for item in self._layout.examples(tree)[0]
        ]
        if not items or items[0].path != self._items[0].path:
            items = list(partner.trees.values()) if "*" not in self._layout.items[0] else []
        for path, own in servable(*items).items():
            if is_writable(path) and (self._by_item or own[0].shape[:1] == main.shape[:1]):
                yield path if items[0].path == self._items[0].path else own[0].path, own


def spelled(fields: Fields) -> Any:
    """The shortest way to write these fields in a config."""
    tables = {
        name: {key: value for key, value in table.items() if (key, value) != ("path", ".")}
        for name, table in fields.items()
    }
    short = {
        name: table.get("path", ".") if table.keys() <= {"path"} else table
        for name, table in tables.items()
    }
    as_list = all(isinstance(p, str) and posixpath.basename(p) == name for name, p in short.items())
    return list(short.values()) if as_list else short


def _columns(tables: Sequence[ArrayNode]) -> Iterator[tuple[str, dict[str, str]]]:
    """Compounds of differing types are no one field, but each of their members can be."""
    for name in tables[0].dtype.names or ():
        if all(name in (table.dtype.names or ()) for table in tables):
            yield name, {"column": name, **_cast(table.dtype[name] for table in tables)}


def _cast(dtypes: Iterable[DType]) -> dict[str, str]:
    dtype = common_type(list(dtypes))
    return {"dtype": dtype} if dtype else {}


def _unused(name: str, taken: Fields) -> str:
    while name in taken or name in SAMPLE_KEYS:
        name = name.lstrip("_") if name in SAMPLE_KEYS else f"{name}_"
    return name
