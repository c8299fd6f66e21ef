"""Finds what belongs to a series of items and lies beside it: masks, labels and lists of names."""

import dataclasses
import fnmatch
import posixpath
from collections.abc import Sequence

from h5feed_protocol.text import listing, quoted
from h5feed_server.tools.inspection import words
from h5feed_server.tools.inspection.guess import AddedFields, Fields, LayoutGuess
from h5feed_server.tools.inspection.tree import ArrayNode, GroupNode, arrays_below, matching
from h5feed_server.tools.inspection.values import ValueReader
from h5feed_server.tools.inspection.words import says, split_of, without_split


def join_namesakes(root: GroupNode, layouts: Sequence[LayoutGuess]) -> list[LayoutGuess]:
    """Makes one layout of those whose items have the same names, as images and their masks do."""
    kept: list[LayoutGuess] = []
    for layout in sorted(layouts, key=lambda one: (says(one.name, words.LABELS), -one.weight)):
        main = next((one for one in kept if _are_namesakes(root, one, layout)), None)
        if main is None:
            kept.append(layout)
            continue
        folder = posixpath.dirname(layout.items[0])
        fields: Fields = {}
        for path, keys in layout.fields.items():
            name = layout.name + ("" if path == "." else f"_{path.replace('/', '_')}")
            fields[name] = {"path": posixpath.normpath(f"{folder}/{{item}}/{path}"), **keys}
        note = (
            f"Each item is paired with its namesake in {quoted(folder)}. If those are samples of "
            f"their own, remove that field, and add {quoted(layout.items[0])} to items."
        )
        main.added.append(AddedFields(fields, note))
        main.used |= {one.path for item in layout.examples(root)[0] for one in arrays_below(item)}
    return sorted(kept, key=layouts.index)


def _are_namesakes(root: GroupNode, one: LayoutGuess, other: LayoutGuess) -> bool:
    """Some may be missing among labels, so that the check of the proposal names the first."""
    names, others = _item_names(root, one), _item_names(root, other)
    labels = says(other.name, words.LABELS) and not names.isdisjoint(others)
    return (
        bool(names)
        and (names == others or labels)
        and one.keys == other.keys == {"sample": "item"}
        # Splits and numbered shards each count their items from 0, and are no pairs for that.
        and split_of(one.items[0]) == split_of(other.items[0])
        and words.without_numbers(one.name) != words.without_numbers(other.name)
    )


def _item_names(root: GroupNode, layout: LayoutGuess) -> set[str]:
    """The names that the survey listed, where the items are members of one group."""
    folder, pattern = posixpath.split(layout.items[0])
    groups = [] if len(layout.items) > 1 or "*" in folder else matching(root, folder)[0]
    names = [name for group in groups if isinstance(group, GroupNode) for name in group.names]
    return set(fnmatch.filter(names, pattern))


def _have_an_order(root: GroupNode, layout: LayoutGuess) -> bool:
    """Whether the items' names differ only in their numbers."""
    return len({words.without_numbers(item.path) for item in layout.examples(root)[0]}) == 1


def add_neighbours(
    root: GroupNode, layout: LayoutGuess, outside: Sequence[ArrayNode], reader: ValueReader
) -> list[LayoutGuess]:
    """Adds the arrays with a row for each item, and gives a layout for each listed split."""
    names, count = _item_names(root, layout), layout.examples(root)[1]
    lists = {
        array: len(texts)
        for array in outside
        if names and split_of(array.path) and not names.isdisjoint(texts := reader.texts(array))
    }
    layout.used |= {array.path for array in lists}
    beside = [
        array
        for array in outside
        if array.shape[:1] == (count,) and count > 1 and array not in lists
        if split_of(array.path) == split_of(layout.items[0]) and array.size <= layout.weight
        # Far from the items, the count is more likely a coincidence.
        if layout.items[0].startswith(posixpath.dirname(posixpath.dirname(array.path)))
        # A mean image may be as high as there are images.
        if len(array.shape) <= 2 or says(array.path, words.LABELS)
    ]
    if beside and not _have_an_order(root, layout):
        layout.notes.append(
            f"Left out: {listing([array.path for array in beside], 3)}, with a row for each item, "
            "since the items' names do not tell which. Join by name from a CSV file with csv, key "
            "and column, or if the rows follow the sorted names, add a field with per_item = true."
        )
        layout.used.update(array.path for array in beside)
    elif beside:
        fields = {without_split(one.name): {"path": one.path, "per_item": True} for one in beside}
        paths = [str(table["path"]) for table in fields.values()]
        note = (
            f"The rows of {listing(paths, 3)} are taken to follow the items in their order. "
            "If they do not, remove that field, and join by name from a "
            "CSV file with csv, key and column."
        )
        layout.added.append(AddedFields(fields, note))
        layout.used.update(paths)
    splits = [array for array in lists if array.name.lower() == split_of(array.name)]
    if others := [array.path for array in lists if array not in splits]:
        layout.notes.append(f"Further lists of names, for items_from: {listing(others, 4)}.")
    return [
        dataclasses.replace(
            layout,
            name=split_of(array.name),
            keys={"items_from": array.path, **layout.keys},
            notes=[*layout.notes, "For all items, remove items_from."],
            share=min(lists[array] / count, 1),
        )
        for array in splits
    ] or [layout]
