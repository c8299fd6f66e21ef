"""Recognises what the items and samples of a file are. This is guesswork, from few values.

Where shapes and names allow a second reading, a note says how to get that one.
"""

import collections
import dataclasses
import fnmatch
import glob
import math
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from h5feed_protocol.text import listing, quoted
from h5feed_server.tools.inspection import words
from h5feed_server.tools.inspection.rows import RowArrays, end_flags, rows_of
from h5feed_server.tools.inspection.series import series_in
from h5feed_server.tools.inspection.tree import (
    ArrayNode,
    GroupNode,
    TreeNode,
    arrays_below,
    matching,
    servable,
    weight,
)
from h5feed_server.tools.inspection.values import ValueReader
from h5feed_server.tools.inspection.words import says, split_of, without_split

_NEGLIGIBLE = 0.1
"""A layout with less than this part of the largest one's bytes is taken for metadata."""
_MOST_LAYOUTS, _LONG_SIGNAL = 8, 1000
_WINDOW_NOTE = "For runs of consecutive steps, add window = 10."
Fields = dict[str, dict[str, Any]]


class AddedFields(NamedTuple):
    """Fields that a proposal can do without, by name, and the note that goes with them."""

    fields: Fields
    note: str = ""


@dataclass(eq=False)
class LayoutGuess:
    """One guess at what a file's items, samples and fields are."""

    kind: str
    name: str
    """Tells this layout apart from the others in the same file."""
    items: list[str]
    fields: Fields
    """Each field's config keys, keyed by its path from the item."""
    weight: float
    keys: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    added: list[AddedFields] = field(default_factory=list)
    """Further fields, such as those from outside the items."""
    used: set[str] = field(default_factory=set)
    """The absolute paths of the arrays that `keys` and `added` read."""
    share: float = 1
    """The part of the items that `items_from` keeps."""

    def examples(self, root: GroupNode) -> tuple[list[TreeNode], float]:
        """The items that were surveyed, and about how many the file has."""
        found = [matching(root, pattern) for pattern in self.items]
        return [node for nodes, _ in found for node in nodes], sum(count for _, count in found)


def layouts_in(root: GroupNode, many_files: bool, reader: ValueReader) -> list[LayoutGuess]:
    """Guesses a file's layouts. A training split comes first, and then the largest."""
    if not (loose := [array for [array] in servable(root).values()]):
        return []
    if runs := [array for array in loose if array.meaning.item_axis == 0]:
        paths: Fields = {array.path[1:]: {} for array in runs}
        return [LayoutGuess("trajectories", "", ["/"], paths, 1, {"item_axis": 0}, [_WINDOW_NOTE])]
    series = []
    candidates = _series_below(root) if root.meaning.sample_axis is None else []
    guesses = [_of_series(root, patterns) for patterns in candidates]
    for layout in join_namesakes(root, [guess for guess in guesses if guess.fields]):
        items, count = layout.examples(root)
        inside = {array for item in items for array in arrays_below(item)}
        outside = [node for node in loose if node not in inside and node.path not in layout.used]
        # cam_1 and cam_2 beside an action of the same length are fields, not items.
        lengths = {array.shape[:1] for array in inside}
        fields = count <= 8 and len(lengths) == 1 and any(a.shape[:1] in lengths for a in outside)
        if layout.weight >= _NEGLIGIBLE**2 * weight(root) and not fields:
            series.append(layout)
            loose = outside
    series.sort(key=lambda layout: -layout.weight)
    layouts = []
    for layout in series[:_MOST_LAYOUTS]:
        layouts += add_neighbours(root, layout, loose, reader)
        loose = [array for array in loose if array.path not in layout.used]
    if not layouts and many_files and _is_one_sample(root, loose):
        whole: Fields = {array.path[1:]: {} for array in loose}
        return [LayoutGuess("a file per sample", "", ["/"], whole, 1, {"sample": "item"})]
    layouts += [_of_rows(rows, many_files) for rows in rows_of(root, loose, reader)]
    least = _NEGLIGIBLE * max((layout.weight for layout in layouts), default=0)
    # A small validation set is kept if its training set is large enough to be kept.
    splits = any(split_of(layout.name) and layout.weight >= least for layout in layouts)
    layouts = [
        layout for layout in layouts if layout.weight >= least or (splits and split_of(layout.name))
    ]
    layouts.sort(key=lambda layout: (not layout.name.startswith("train"), -layout.weight))
    return layouts[:_MOST_LAYOUTS]


def _series_below(group: GroupNode) -> Iterator[list[str]]:
    """The globs of the outermost series, or of the inner ones where those are mere folders."""
    rest = [node for node in group.members if isinstance(node, GroupNode) and not node.alias]
    for patterns, members in series_in(group):
        paths = [posixpath.join(glob.escape(group.path), pattern) for pattern in patterns]
        folders = [member for member in members if isinstance(member, GroupNode)]
        while folders and _are_folders(folders):
            paths = [f"{path}/*" for path in paths]
            folders = [member for member in folders[0].members if isinstance(member, GroupNode)]
        rest = [member for member in rest if member not in members]
        yield paths
    for member in rest:
        yield from _series_below(member)


def _are_folders(groups: Sequence[GroupNode]) -> bool:
    """Whether each holds just a series, as the folder of a class does."""
    only_series = [series.patterns for series in series_in(groups[0])] == [["*"]]
    named = not any(words.is_numbered(group.name) for group in groups)
    return only_series and (named or groups[0].count >= 8 or len({g.names for g in groups}) > 1)


def _of_series(root: GroupNode, patterns: list[str]) -> LayoutGuess:
    folder = posixpath.dirname(patterns[0].partition("*")[0])
    name = split_of(patterns[0]) or folder.strip("/").replace("/", "_")
    layout = LayoutGuess("a dataset per sample", name, patterns, {}, 0, {"sample": "item"})
    items, count = layout.examples(root)
    typical = max(items, key=weight)
    arrays = {path: found[items.index(typical)] for path, found in servable(*items).items()}
    layout.fields = {path: {} for path in arrays}
    layout.weight = count * sum(map(weight, items)) / len(items)
    if isinstance(typical, ArrayNode):
        if typical.dtype.names and len(typical.shape) == 1:
            layout.kind, layout.keys = "rows of several tables", {}
        elif typical.shape:
            layout.notes.append('If each row of these is a sample, remove sample = "item".')
    elif steps := _steps(typical, arrays):
        layout.kind, layout.keys = "episodes", {}
        layout.fields = {
            path: {} if array.shape else {"static": True}
            for path, array in arrays.items()
            if array.shape[:1] in ((), steps)
        }
        _add_next_steps(layout, servable(*items))
        layout.notes.append(f'{_WINDOW_NOTE} For whole episodes, add sample = "item".')
    else:
        layout.kind = "a group per sample"
    if layout.keys and any(
        len(array.shape) == 3 and min(array.shape) >= 128 for array in arrays.values()
    ):
        layout.notes.append("For random boxes from these volumes, add crop = [64, 64, 64].")
    if patterns[0].count("*") > 1:
        note = (
            "The name of an item's group is taken for its class. If it is none, remove that field. "
            'If the groups hold parts of the same samples, pair them with a path "/GROUP/{item}".'
        )
        layout.added.append(AddedFields({"label": {"name": "parent", "categorical": True}}, note))
    return layout


def _add_next_steps(layout: LayoutGuess, arrays: dict[str, list[ArrayNode]]) -> None:
    """Serves each array with one row more than the episode has steps as two fields."""
    steps = next(arrays[path] for path, keys in layout.fields.items() if not keys)
    wanted = [tuple(rows + 1 for rows in array.shape[:1]) for array in steps]
    longer = [
        path for path, found in arrays.items() if [array.shape[:1] for array in found] == wanted
    ]
    for path in longer:
        layout.fields[path] = {"rows": ":-1"}
    if longer:
        note = (
            f"{quoted(longer[0])} has one row more than there are steps, so its rows are taken for "
            "the states before and after each step. If they are not, change rows."
        )
        after = {f"next_{path.replace('/', '_')}": {"path": path, "rows": "1:"} for path in longer}
        layout.added.append(AddedFields(after, note))


def _steps(item: TreeNode, arrays: dict[str, ArrayNode]) -> tuple[int, ...]:
    """The length that an episode's arrays share, or nothing where the item is no episode."""
    shapes = [array.shape for array in arrays.values() if array.shape]
    if not shapes:
        return ()
    [(steps, agreeing)] = collections.Counter(shape[:1] for shape in shapes).most_common(1)
    # Observations may outnumber the actions by one, and then the actions count the steps.
    for path, array in arrays.items():
        if says(path, words.ACTIONS) and array.shape[:1] == (steps[0] - 1,):
            return array.shape[:1]
    if any(says(name, words.EPISODES) for name in (item.name, *arrays)):
        return steps
    # An image and its mask agree in their first length too, but then also in their second.
    pictures = len({shape[:2] for shape in shapes}) == 1
    return steps if agreeing == len(shapes) and not pictures and steps > (4,) else ()


def _is_one_sample(root: GroupNode, arrays: Sequence[ArrayNode]) -> bool:
    main = max(arrays, key=lambda array: array.size)
    others = [array for array in arrays if array is not main]
    if _is_volume(arrays) or any(a.scales or a.meaning.sample_axis is not None for a in arrays):
        return False
    coloured = len(main.shape) == 3 and main.dtype == "u1" and main.shape[2] in (1, 3, 4)
    if coloured or (len(main.shape) <= 3 and says(main.name, words.PICTURES)):
        return not any(array.shape == main.shape[:1] for array in others)
    if main.shape and any(array.shape[:1] == main.shape[:1] for array in others):
        return False
    single = [array.name for array in others if math.prod(array.shape) == 1]
    return not main.shape or any(says(name, words.LABELS) for name in (*single, *root.attributes))


def _is_volume(arrays: Sequence[ArrayNode]) -> bool:
    """Whether these are volumes of one size, and no stacks of pictures."""
    arrays = [array for array in arrays if array.shape]
    if len({array.shape[-3:] for array in arrays}) != 1:
        return False
    box, ranks = arrays[0].shape[-3:], {len(array.shape) for array in arrays}
    square_pictures = box[1:2] == box[2:] != box[:1]
    return (
        3 in ranks
        and ranks <= {3, 4}
        and min(box) >= 16
        and box[0] <= 2 * max(box[1:])
        and (not square_pictures or any(says(array.name, words.VOLUMES) for array in arrays))
        and not any(array.scales or array.dtype.kind == "c" for array in arrays)
        and not any(array.chunks == (1, *array.shape[1:]) for array in arrays)
        and not any(says(array.name, words.STACKS) for array in arrays)
    )


def _of_rows(rows: RowArrays, many_files: bool) -> LayoutGuess:
    every = [*rows.axes, *(cut.array for cut in rows.cuts)]
    item = posixpath.commonpath([posixpath.dirname(array.path) for array in every])
    fields: Fields = {
        posixpath.relpath(array.path, item): {"axis": axis} if axis else {}
        for array, axis in rows.axes.items()
    }
    name = rows.split or item.strip("/").replace("/", "_")
    layout = LayoutGuess(
        rows.kind, name, [glob.escape(item)], fields, rows.weight, notes=rows.notes
    )
    arrays = list(rows.axes)
    if rows.cuts:
        _apply_cuts(layout, rows, item)
    elif flags := end_flags(arrays):
        layout.kind = "episodes end to end"
        last = [posixpath.relpath(array.path, item) for array in flags]
        layout.keys = {"segments": {"last": last}}
        layout.notes.append(
            "These flags are taken to mark the last step of each episode; if they do not, remove "
            "segments. For each step with the next one, add window = 2."
        )
    elif rows.kind == "rows" and _is_volume(arrays):
        box = arrays[0].shape[-3:]
        crop = [min(64, 1 << (extent // 2).bit_length() - 1) for extent in box]
        crops = math.prod(box) // math.prod(crop)
        layout.kind = "volumes to crop"
        layout.keys = {"sample": "item", "crop": crop, "crops_per_sample": crops}
        layout.notes += [
            f"For tiles that cover a volume, replace crops_per_sample by crop_stride = {crop}.",
            "If this is a stack of pictures, remove sample, crop and crops_per_sample.",
        ]
    elif any(says(path, words.EPISODES) for path in fields):
        layout.notes.append(f"{_WINDOW_NOTE} If the rows hold several episodes, add segments too.")
    elif rows.kind == "rows" and all(
        len(array.shape) >= 4 and array.dtype.kind == "f" for array in arrays
    ):
        across = " If each file continues the last, add window_across = true." if many_files else ""
        layout.notes += [
            f"The first axis is taken to count samples. {_WINDOW_NOTE}{across}",
            "If it counts trajectories, and the second axis their steps, add item_axis = 0.",
        ]
    elif signal := _signal_note(rows):
        layout.notes.append(signal)
    if not layout.keys and (many_files or any(says(path, words.PATCHES) for path in fields)):
        layout.notes.append(
            'If each file is one sample, such as a patch or a bag of patches, add sample = "item".'
        )
    return layout


def _signal_note(rows: RowArrays) -> str:
    """Where the largest array may be one long recording, how to get stretches of it."""
    main = max(rows.axes, key=lambda array: array.size)
    steps = max(main.shape)
    named = len(rows.axes) <= 8 and any(says(array.path, words.SIGNALS) for array in rows.axes)
    thin = len(main.shape) <= 2 and steps >= max(_LONG_SIGNAL, math.prod(main.shape) // steps * 16)
    plain = main.dtype.kind in "iufc" and not (main.columns or main.meaning.parts)
    if not (plain and thin and (named or len(rows.axes) == 1)):
        return ""
    axis = main.shape.index(steps)
    along = "" if axis == rows.axes[main] else f", and give its field axis = {axis}"
    return f"If {quoted(main.name)} is one long signal, add window = 256 and stride = 128{along}."


def _apply_cuts(layout: LayoutGuess, rows: RowArrays, item: str) -> None:
    """Makes each segment an episode where the names suggest steps, and else one sample."""
    tables = {cut.rows: {cut.form: posixpath.relpath(cut.array.path, item)} for cut in rows.cuts}
    first = rows.cuts[0]
    layout.used |= {cut.array.path for cut in rows.cuts}
    stepwise = any(says(array.path, words.EPISODES) for array in (first.array, *rows.axes))
    if stepwise and len(tables) == 1:
        parts, layout.keys = "episodes", {"segments": tables[first.rows]}
        other = f'{_WINDOW_NOTE} For whole episodes, add sample = "item".'
    else:
        parts = "sequences"
        other = "For windows within each, use that table as segments, and per_item for the labels."
    layout.kind = f"{parts} end to end"
    for array in rows.axes:
        keys, table = layout.fields[posixpath.relpath(array.path, item)], tables.get(array.shape[0])
        if layout.keys and not table:
            keys["per_item"] = True
        elif table and not layout.keys:
            keys["ragged"] = table
    layout.notes.append(
        f"{quoted(first.array.path)} is taken for the {first.form} of {parts}. {other}"
    )


def join_namesakes(root: GroupNode, layouts: Sequence[LayoutGuess]) -> list[LayoutGuess]:
    """Makes one layout of those whose items have the same names, as images and their masks do."""
    kept: list[LayoutGuess] = []
    labels_last = sorted(layouts, key=lambda guess: (says(guess.name, words.LABELS), -guess.weight))
    for layout in labels_last:
        main = next((other for other in kept if _are_namesakes(root, other, layout)), None)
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
        for item in layout.examples(root)[0]:
            main.used.update(array.path for array in arrays_below(item))
    return sorted(kept, key=layouts.index)


def _are_namesakes(root: GroupNode, main: LayoutGuess, other: LayoutGuess) -> bool:
    """Some may be missing among labels, so that the check of the proposal names the first."""
    names, others = _item_names(root, main), _item_names(root, other)
    labels = says(other.name, words.LABELS) and not names.isdisjoint(others)
    return (
        bool(names)
        and (names == others or labels)
        and main.keys == other.keys == {"sample": "item"}
        # Splits and numbered shards each count their items from 0, and are no pairs for that.
        and split_of(main.items[0]) == split_of(other.items[0])
        and words.without_numbers(main.name) != words.without_numbers(other.name)
    )


def _item_names(root: GroupNode, layout: LayoutGuess) -> set[str]:
    """The names that the survey listed, where the items are members of one group."""
    folder, pattern = posixpath.split(layout.items[0])
    groups = [] if len(layout.items) > 1 or "*" in folder else matching(root, folder)[0]
    names = [name for group in groups if isinstance(group, GroupNode) for name in group.names]
    return set(fnmatch.filter(names, pattern))


def add_neighbours(
    root: GroupNode, layout: LayoutGuess, outside: Sequence[ArrayNode], reader: ValueReader
) -> list[LayoutGuess]:
    """Adds the arrays with a row for each item, and gives a layout for each listed split."""
    names, count = _item_names(root, layout), layout.examples(root)[1]
    split = split_of(layout.items[0])
    listed = {
        (array, column): entries
        for array in (outside if names else ())
        for column, entries in reader.names(array)
        if not names.isdisjoint(entries)
    }
    keys = [key for key, entries in listed.items() if names <= entries]
    keys = [key for key in keys if split_of(key[0].path) in ("", split)]
    lists = {
        array: len(entries)
        for (array, column), entries in listed.items()
        if split_of(array.path) and not column and (array, column) not in keys
    }
    layout.used |= {array.path for array in (*lists, *(key for key, column in keys if not column))}
    unnamed = []
    for array in outside:
        if array.path in layout.used or split_of(array.path) not in ("", split):
            continue
        # Far from the items, an equal count is more likely a coincidence.
        near = layout.items[0].startswith(posixpath.dirname(posixpath.dirname(array.path)))
        # A mean image may be as high as there are images.
        labels = len(array.shape) <= 2 or says(array.path, words.LABELS)
        if labels and (key := _key_for(array, keys)):
            layout.added.append(
                AddedFields({without_split(array.name): {"path": array.path, "key": key}})
            )
            layout.used.add(array.path)
        elif (
            near and labels and array.shape[:1] == (count,) != (1,) and array.size <= layout.weight
        ):
            unnamed.append(array.path)
    if unnamed:
        layout.notes.append(
            f"Left out: {listing(unnamed, 3)}, with a row for each item, since no list of names "
            "says whose. If the rows follow the items, add a field such as { path = "
            f'{quoted(unnamed[0])}, per_item = true, order = "natural" }}, or order = "stored" if '
            "they were written in a loop over the group."
        )
        layout.used.update(unnamed)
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


def _key_for(array: ArrayNode, keys: Sequence[tuple[ArrayNode, str]]) -> str:
    """The column of the array that names its rows, or else a list in its group that does."""
    for names, column in sorted(keys, key=lambda key: key[0] is not array):
        beside = posixpath.dirname(names.path) == posixpath.dirname(array.path)
        if names is array or (beside and not column and names.shape == array.shape[:1]):
            return column or names.path
    return ""
