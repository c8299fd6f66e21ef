"""Turns a layout into the fields that every surveyed item has, and says what is left out."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_protocol.text import abridged, counted, listing, quoted
from h5feed_protocol.urls import shown
from h5feed_server.catalog.samples import SAMPLE_KEYS
from h5feed_server.formats.model import Kind
from h5feed_server.formats.node import Node
from h5feed_server.index.queries import QueriedFile
from h5feed_server.store import hdf5
from h5feed_server.tools.inspection.families import FileFamily
from h5feed_server.tools.inspection.layouts import AddedFields, Fields, LayoutGuess
from h5feed_server.tools.inspection.tree import (
    ArrayNode,
    GroupNode,
    TreeNode,
    arrays_below,
    servable,
    some_of,
    weight,
)
from h5feed_server.tools.inspection.values import (
    ValueReader,
    file_axes,
    image_format,
    propose_decoding,
)
from h5feed_server.tools.inspection.words import BOUNDS, FACTS, says, split_of, without_split

_LISTED_UP_TO = 12
_MOST_TRIED_AS_IMAGES = 16
_MOST_NAMED = 64
"""A block of more columns is proposed under its own name, without a list of theirs."""
_RAGGED_NOTE = "Samples differ in shape and come as lists; a field with pad_value = 0 is padded."
_ITEMS_READ, _ATTRIBUTES_READ, _MOST_LABELS, _LARGEST_LABEL = 24, 64, 8, 1024
_MOST_REASONS = 8
_HINTS: list[tuple[Callable[[ArrayNode], object], str]] = [
    (
        lambda array: array.columns,
        'To pick from {} by name, give its field column = "NAME", or a list of names.',
    ),
    (
        lambda array: array.meaning.kind is Kind.SPARSE,
        "{} is stored sparse and comes as dense rows. For a batch's CSR arrays, which is faster, "
        "give its field sparse = true.",
    ),
    (
        lambda array: array.meaning.categories,
        "The codes of {} mean the same in every file, and ds.fields[NAME].categories lists their "
        "meanings.",
    ),
    (
        lambda array: array.meaning.packing and array.meaning.packing.scales,
        "For the numbers of {} as they are stored, give its field unpack = false.",
    ),
]


class FieldChooser:
    """Chooses the fields to propose for one layout in a family. Each step adds to `notes`."""

    def __init__(self, family: FileFamily, layout: LayoutGuess, reader: ValueReader) -> None:
        self._family, self._layout, self._reader = family, layout, reader
        self._by_file = {file: layout.examples(tree)[0] for file, tree in family.trees.items()}
        self._items = [item for items in self._by_file.values() for item in items]
        self._by_item = layout.keys.get("sample") == "item"
        self._arrays = servable(*self._items)
        self.notes: list[str] = []

    def size_of(self, fields: Fields) -> int:
        """The bytes of some of the stored fields in the first item."""
        return sum(self._arrays[table["path"]][0].size for table in fields.values())

    def stored(self) -> Fields:
        """The arrays in the items themselves."""
        arrays = self._arrays
        paths = [path for path in self._layout.fields if path in arrays and is_writable(path)]
        fields: Fields = {}
        ragged = False
        # Looking for image files costs a read for each array, so only so many are looked into.
        maybe_images = [path for path in paths if file_axes(arrays[path][0]) is not None]
        maybe_images = maybe_images[:_MOST_TRIED_AS_IMAGES]
        for path, name in zip(paths, self._names(paths), strict=True):
            keys, stored = self._layout.fields[path], arrays[path]
            unequal = stored[0].dtype.names and len({array.dtype for array in stored}) > 1
            if stored[0].meaning.table or unequal:
                for column, table in _columns(stored):
                    fields[_unused(column, fields)] = {"path": path, **keys, **table}
            else:
                name = _unused(name, fields)
                decoding = self._decoding(name, keys, stored) if path in maybe_images else {}
                fields[name] = {"path": path, **keys, **(decoding or _conversion(stored))}
                if decoding:
                    continue
            shapes = {self._sample_shape(array, keys.get("axis", 0)) for array in stored}
            ragged |= "ragged" in keys or (
                len(shapes) > 1 and stored[0].meaning.kind is not Kind.SPARSE
            )
            ragged |= any(None in a.meaning.referents.shape for a in stored if a.meaning.referents)
        if ragged and "crop" not in self._layout.keys:
            self.notes.append(_RAGGED_NOTE)
        plain = {name: table["path"] for name, table in fields.items() if "column" not in table}
        for test, hint in _HINTS:
            if names := [name for name, path in plain.items() if test(arrays[path][0])]:
                self.notes.append(hint.format(listing(names, 3)))
        self.notes += omission_notes(self._left_out(paths))
        return fields

    def optional(self, stored: Fields) -> list[AddedFields]:
        """The fields from beside the items, from other files and from attributes."""
        found = [*self._layout.added, self._paired(), *self._constants(), self._attributes()]
        taken, named = dict(stored), []
        for fields, note in found:
            renamed: Fields = {}
            for name, table in fields.items():
                if is_writable(name + table.get("path", "")):
                    free = _unused(name, taken)
                    renamed[free] = taken[free] = table
            named += [AddedFields(renamed, note)] if renamed else []
        csv = os.path.splitext(self._family.files[0])[0] + ".csv"
        if len(taken) == 1 and self._by_item and os.path.isfile(csv):
            self.notes.append(
                f"For labels from the CSV file, add a field such as {{ csv = {quoted(csv)}, "
                'key = "id", column = "label" }, where the key column has the names of the items.'
            )
        return named

    def _constants(self) -> Iterator[AddedFields]:
        """The arrays of single files that go with every sample."""
        for other in self._family.constants:
            fields: Fields = {
                posixpath.basename(path): {"path": f"/{path}", "files": other.files, "static": True}
                for path in servable(other.tree)
            }
            note = (
                f"{quoted(shown(other.files[0]))} has the shape of the samples' last axes, and is "
                "taken for a map that goes with each. If it is none, remove its fields."
            )
            yield AddedFields(fields, note)

    def _paired(self) -> AddedFields:
        """The arrays that the label files hold for the same items, with the files as a list."""
        fields: Fields = {}
        main = max(arrays_below(self._items[0]), key=weight)
        for role, partner in self._family.partners.items():
            found = list(self._counterparts(partner, main))
            for path, arrays in found:
                name = role if len(found) == 1 else f"{role}_{posixpath.basename(path)}"
                table = {
                    "path": path,
                    "files": partner.files,
                    **common_cast(array.dtype for array in arrays),
                }
                fields[_unused(name, fields)] = table
            if not found:
                names = listing(list(map(shown, partner.files)), 1)
                self.notes.append(f"Left out, as they do not match: {names}.")
        return AddedFields(fields)

    def _attributes(self) -> AddedFields:
        if len(self._items) == 1 and not self._by_item:
            return AddedFields({})
        chosen, others = _label_attributes(self._by_file)
        if others:
            self.notes.append(f'Further attributes, for {{ attr = "NAME" }}: {listing(others, 6)}.')
        return AddedFields(chosen)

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
        lasts = [steps[-1] for steps in parts]
        names: Fields = {}
        for steps in parts:
            name = steps[-1] if lasts.count(steps[-1]) == 1 else "_".join(steps)
            names[_unused(name, names)] = {}
        return list(names)

    def _sample_shape(self, array: ArrayNode, axis: int) -> tuple[int, ...]:
        return array.shape if self._by_item else array.shape[:axis] + array.shape[axis + 1 :]

    def _decoding(
        self, name: str, keys: dict[str, Any], arrays: Sequence[ArrayNode]
    ) -> dict[str, Any]:
        """For a field of image files, the keys that give pixels which can be batched."""
        # The reader has only the first file, whose items come first.
        first = arrays[: len(self._by_file[self._family.files[0]])]
        files = self._reader.image_files(first) if first else []
        if not files:
            return {}
        if keys.keys() - {"rows"} or file_axes(first[0]) != (0 if self._by_item else 1):
            self.notes.append(
                f"{quoted(name)} holds {image_format(files[0])} files, which come as their bytes. "
                'Where each is one sample or one row, decode = "image" gives their pixels.'
            )
            return {}
        decoding, note = propose_decoding(name, files)
        self.notes.append(note)
        return decoding

    def _left_out(self, paths: Sequence[str]) -> dict[str, str]:
        """Why each further array of the items is no field."""
        split, common, taken = split_of(self._layout.name), self._arrays, set(paths)
        reasons: dict[str, str] = {}
        for item in self._items:
            for array in arrays_below(item):
                path = array.path[len(item.path) :].lstrip("/") or "."
                if path in taken or array.path in self._layout.used:
                    continue
                if not (split and split_of(path) not in ("", split)):
                    reasons.setdefault(path, self._why_left_out(array, path in common))
        return reasons

    def _why_left_out(self, array: ArrayNode, in_all: bool) -> str:
        if array.problem:
            return array.problem
        if not in_all:
            return "is not in every item" if array.size else "is empty"
        if not is_writable(array.path):
            return "has a name that is not UTF-8, so no config can name it"
        if "item_axis" in self._layout.keys:
            return "does not vary by both trajectory and step"
        if not array.shape:
            return "is a single value; static = true gives it with each sample"
        if array.scales:
            return "lacks the samples' dimension; static = true gives it with each sample"
        return f"has {counted(array.rows, 'row')}, unlike the fields"

    def _counterparts(
        self, partner: FileFamily, main: ArrayNode
    ) -> Iterator[tuple[str, list[ArrayNode]]]:
        """Each array that goes with the first item, and those at its place in other items."""
        items: list[TreeNode] = [
            item for tree in partner.trees.values() for item in self._layout.examples(tree)[0]
        ]
        if not items or items[0].path != self._items[0].path:
            items = list(partner.trees.values()) if "*" not in self._layout.items[0] else []
        for path, arrays in servable(*items).items():
            if is_writable(path) and (self._by_item or arrays[0].shape[:1] == main.shape[:1]):
                yield path if items[0].path == self._items[0].path else arrays[0].path, arrays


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


def _columns(tables: Sequence[ArrayNode]) -> Iterator[tuple[str, dict[str, Any]]]:
    """A field for each member of a frame, or of compounds whose types differ."""
    for member in tables[0].dtype.names or ():
        names = [column.name for column in tables[0].meaning.table if column.member == member]
        if len(names) > 1:
            yield member, {"column": names if len(names) <= _MOST_NAMED else member}
        elif names and names != ["index"]:
            yield names[0], {"column": names[0]}
        elif not names and all(member in (table.dtype.names or ()) for table in tables):
            yield member, {"column": member, **common_cast(table.dtype[member] for table in tables)}


def _conversion(arrays: Sequence[ArrayNode]) -> dict[str, Any]:
    """The keys that make one field of these arrays, with the values that they stand for."""
    first = arrays[0]
    if first.meaning.characters:
        return {"dtype": "str"}
    if first.meaning.referents:  # A vector of references may be stored as a matrix of one row.
        return {"select": "0"} if len(first.shape) == 2 and 1 in first.shape else {}
    if any(array.meaning.applied() for array in arrays):
        return {} if all(array.meaning.format for array in arrays) else {"unpack": True}
    return common_cast(array.dtype for array in arrays)


def _unused(name: str, taken: Fields) -> str:
    while name in taken or name in SAMPLE_KEYS:
        name = name.lstrip("_") if name in SAMPLE_KEYS else f"{name}_"
    return name


def _label_attributes(items: Mapping[str, Sequence[TreeNode]]) -> tuple[Fields, list[str]]:
    """Takes items by file. Gives fields for the attributes that look like labels, and the rest."""
    examples = some_of([(file, item) for file in items for item in items[file]], _ITEMS_READ)
    shared = set.intersection(*(set(item.attributes) for _, item in examples))
    names = [name for name in examples[0][1].labels if name in shared]
    values: dict[str, list[Any]] = {name: [] for name in names[:_ATTRIBUTES_READ]}
    for path in dict(examples) if values else ():
        with hdf5.open_file(path, many_objects=True) as file:
            for item in (node for holder, node in examples if holder == path):
                node = Node(QueriedFile(file), item.path)
                for name, seen in values.items():
                    seen.append(np.asarray(node.attribute(name)))
    uniform = [name for name, seen in values.items() if _are_uniform(seen)]
    varying = [name for name in uniform if len({value.tobytes() for value in values[name]}) > 1]
    # In a group the labels are mostly arrays, and text beside them says where it came from.
    if not isinstance(examples[0][1], ArrayNode):
        varying = [name for name in varying if values[name][0].dtype.kind not in "SU"]
    # Writers note sizes, such as num_samples, for their own readers.
    varying = [name for name in varying if not says(name, BOUNDS["lengths"])]
    named_as_labels = [name for name in uniform if name == "y" or says(name, FACTS)]
    chosen = (named_as_labels or varying)[:_MOST_LABELS]
    fields: Fields = {
        name: {"attr": name, **common_cast(value.dtype for value in values[name])}
        for name in chosen
    }
    every = dict.fromkeys(name for _, item in examples for name in item.labels)
    return fields, [name for name in every if name not in fields]


def common_cast(dtypes: Iterable[DType]) -> dict[str, str]:
    """The `dtype` key for a field whose numbers are stored in several types, or else no key."""
    distinct = {dtype.base.newbyteorder("=") for dtype in dtypes if dtype.base.kind in "biufc"}
    return {"dtype": np.result_type(*distinct).name} if len(distinct) > 1 else {}


def _are_uniform(values: Sequence[Any]) -> bool:
    """Whether they are all small, and all text or all numbers of one shape."""
    kinds = {"f" if value.dtype.kind in "biuf" else value.dtype.kind for value in values}
    small = all(value.nbytes <= _LARGEST_LABEL for value in values)
    alike = len(kinds) == len({value.shape for value in values}) == 1
    return small and alike and kinds <= set("fcSU")


def omission_notes(reasons: Mapping[str, str]) -> list[str]:
    """Takes a reason for each path, worded to follow its name. Gives a note for each reason."""
    by_reason: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        by_reason.setdefault(reason, []).append(path)
    shown = abridged(list(by_reason.items()), _MOST_REASONS)
    notes = []
    for reason, paths in shown:
        which = "which" if len(paths) == 1 else "each of which"
        notes.append(f"Left out: {listing(paths, 4)}, {which} {reason}.")
    if rest := [path for paths in list(by_reason.values())[len(shown) :] for path in paths]:
        notes.append(f"Left out for such reasons too: {listing(rest, 4)}.")
    return notes


def is_writable(text: str) -> bool:
    """TOML has no way to write the bytes of a name that is not UTF-8."""
    return not re.search("[\ud800-\udfff]", text)
