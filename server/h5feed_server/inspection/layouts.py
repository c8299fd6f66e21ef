"""Recognises what the items and samples of a file are. This is guesswork, and reads nothing.

Where shapes and names allow a second reading, a note says how to get that one.
"""

import collections
import glob
import math
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from h5feed_protocol.text import listing
from h5feed_server.inspection import words
from h5feed_server.inspection.rows import RowArrays, rows_of, sparse_matrices
from h5feed_server.inspection.series import series_in
from h5feed_server.inspection.tree import (
    ArrayNode,
    GroupNode,
    TreeNode,
    arrays_below,
    matching,
    servable,
    weight,
)
from h5feed_server.inspection.words import says, split_of

_NEGLIGIBLE = 0.1
"""A layout with less than this part of the largest one's bytes is taken for metadata."""
_MOST_LAYOUTS = 8
_WINDOW_NOTE = "For runs of consecutive steps, add window = 10."


@dataclass
class LayoutGuess:
    """One guess at what a file's items, samples and fields are."""

    kind: str
    name: str
    """Tells this layout apart from the others in the same file."""
    items: list[str]
    fields: dict[str, dict[str, Any]]
    """Each field's config keys, keyed by its path from the item."""
    weight: float
    keys: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def examples(self, root: GroupNode) -> tuple[list[TreeNode], float]:
        """The items that were surveyed, and about how many the file has."""
        found = [matching(root, pattern) for pattern in self.items]
        return [one for nodes, _ in found for one in nodes], sum(count for _, count in found)


def layouts_in(root: GroupNode, many_files: bool) -> list[LayoutGuess]:
    """Guesses a file's layouts. A training split comes first, and then the largest."""
    sparse = tuple(f"{group.path.rstrip('/')}/" for group in sparse_matrices(root))
    loose = [one for [one] in servable(root).values() if not one.path.startswith(sparse)]
    if not loose:
        return []
    layouts, candidates = [], [_of_series(root, patterns) for patterns in _series_below(root)]
    for layout in candidates:
        items, count = layout.examples(root)
        inside = {array for item in items for array in arrays_below(item)}
        outside = [array for array in loose if array not in inside]
        # cam_1 and cam_2 beside an action of the same length are fields, not items.
        lengths = {array.shape[:1] for array in inside}
        fields = count <= 8 and len(lengths) == 1 and any(a.shape[:1] in lengths for a in outside)
        if layout.fields and layout.weight >= _NEGLIGIBLE**2 * weight(root) and not fields:
            layouts.append(layout)
            loose = outside
            beside = [one.path for one in outside if one.shape[:1] == (round(count),)]
            others = (one for one in candidates[:_MOST_LAYOUTS] if one is not layout)
            beside += [one.items[0] for one in others if one.examples(root)[1] == count]
            if beside and not split_of(layout.name):
                layout.notes.append(
                    f"{listing(beside, 3)} may hold an entry for each item, but cannot be a field: "
                    'a transform can read it, as in the recipe "Masks or labels beside the images" '
                    "of docs/recipes.md."
                )
    if not layouts and many_files and _is_one_sample(root, loose):
        whole: dict[str, dict[str, Any]] = {array.path[1:]: {} for array in loose}
        return [
            LayoutGuess("a file per sample", "", ["/"], whole, weight(root), {"sample": "item"})
        ]
    layouts += [_of_rows(rows, many_files) for rows in rows_of(root, loose)]
    least = _NEGLIGIBLE * max((layout.weight for layout in layouts), default=0)
    # A small validation set is kept if its training set is large enough to be kept.
    splits = any(split_of(layout.name) and layout.weight >= least for layout in layouts)
    layouts = [one for one in layouts if one.weight >= least or (splits and split_of(one.name))]
    layouts.sort(key=lambda layout: (not layout.name.startswith("train"), -layout.weight))
    return layouts[:_MOST_LAYOUTS]


def _series_below(group: GroupNode) -> Iterator[list[str]]:
    """The globs of the outermost series, or of the inner ones where those are mere folders."""
    rest = [one for one in group.members if isinstance(one, GroupNode) and not one.alias]
    for patterns, members in series_in(group):
        paths = [posixpath.join(glob.escape(group.path), pattern) for pattern in patterns]
        folders = [member for member in members if isinstance(member, GroupNode)]
        while folders and _are_folders(folders):
            paths = [f"{path}/*" for path in paths]
            folders = [one for one in folders[0].members if isinstance(one, GroupNode)]
        rest = [one for one in rest if one not in members]
        yield paths
    for member in rest:
        yield from _series_below(member)


def _are_folders(groups: Sequence[GroupNode]) -> bool:
    """Whether each holds just a series, as the folder of a class does."""
    only_series = [series.patterns for series in series_in(groups[0])] == [["*"]]
    return only_series and (groups[0].count >= 8 or len({one.names for one in groups}) > 1)


def _of_series(root: GroupNode, patterns: list[str]) -> LayoutGuess:
    folder = posixpath.dirname(patterns[0].partition("*")[0])
    name = split_of(patterns[0]) or folder.strip("/").replace("/", "_")
    layout = LayoutGuess("a dataset per sample", name, patterns, {}, 0, {"sample": "item"})
    items, count = layout.examples(root)
    typical = max(items, key=weight)
    arrays = {path: own[items.index(typical)] for path, own in servable(*items).items()}
    layout.fields = {path: {} for path in arrays}
    layout.weight = count * sum(map(weight, items)) / len(items)
    if isinstance(typical, ArrayNode):
        if typical.dtype.names and len(typical.shape) == 1:
            layout.kind, layout.keys = "rows of several tables", {}
        else:
            layout.notes.append('If each row of these is a sample, remove sample = "item".')
    elif steps := _steps(typical, arrays):
        layout.kind, layout.keys = "episodes", {}
        layout.fields = {
            path: {} if array.shape else {"static": True}
            for path, array in arrays.items()
            if array.shape[:1] in ((), steps)
        }
        layout.notes.append(f'{_WINDOW_NOTE} For whole episodes, add sample = "item".')
    else:
        layout.kind = "a group per sample"
    if layout.keys and any(
        len(one.shape) == 3 and min(one.shape) >= 128 for one in arrays.values()
    ):
        layout.notes.append("For random boxes from these volumes, add crop = [64, 64, 64].")
    if patterns[0].count("*") > 1:
        layout.notes.append(
            'A transform finds the name of a sample\'s group in sample["_path"], as in the recipe '
            '"A group for each class" of docs/recipes.md.'
        )
    return layout


def _steps(item: TreeNode, arrays: dict[str, ArrayNode]) -> tuple[int, ...]:
    """The length that an episode's arrays share, or nothing where the item is no episode."""
    shapes = [array.shape for array in arrays.values() if array.shape]
    if not shapes:
        return ()
    [(steps, agreeing)] = collections.Counter(shape[:1] for shape in shapes).most_common(1)
    if any(says(name, words.EPISODES) for name in (item.name, *arrays)):
        return steps
    # An image and its mask agree in their first length too, but then also in their second.
    pictures = len({shape[:2] for shape in shapes}) == 1
    return steps if agreeing == len(shapes) and not pictures and steps > (4,) else ()


def _is_one_sample(root: GroupNode, arrays: Sequence[ArrayNode]) -> bool:
    main = max(arrays, key=lambda array: array.size)
    others = [array for array in arrays if array is not main]
    if _is_volume(arrays) or any(array.scales for array in arrays):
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
    item = posixpath.commonpath([posixpath.dirname(array.path) for array in rows.axes])
    fields: dict[str, dict[str, Any]] = {
        posixpath.relpath(array.path, item): {"axis": axis} if axis else {}
        for array, axis in rows.axes.items()
    }
    name = rows.split or item.strip("/").replace("/", "_")
    layout = LayoutGuess(
        rows.kind, name, [glob.escape(item)], fields, rows.weight, notes=rows.notes
    )
    arrays = list(rows.axes)
    if rows.kind == "rows" and _is_volume(arrays):
        box = arrays[0].shape[-3:]
        crop = [min(64, 1 << (extent // 2).bit_length() - 1) for extent in box]
        crops = math.prod(box) // math.prod(crop)
        layout.kind = "volumes to crop"
        layout.keys = {"sample": "item", "crop": crop, "crops_per_sample": crops}
        layout.notes += [
            f"For tiles that cover a volume, replace crops_per_sample by crop_stride = {crop}.",
            "If this is a stack of pictures, remove sample, crop and crops_per_sample.",
        ]
    elif any(says(path, words.EPISODES) for path in fields) or (
        many_files and len(arrays) == 1 and len(arrays[0].shape) >= 4
    ):
        layout.notes.append(_WINDOW_NOTE)
    return layout
