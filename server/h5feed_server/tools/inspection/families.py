"""Sorts bare files into those that make one dataset together, and pairs label files with them."""

import contextlib
import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import h5py

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted
from h5feed_protocol.urls import is_url, shown
from h5feed_server.names import natural
from h5feed_server.store.finding import absolute, find_files, versions_of
from h5feed_server.tools.inspection.series import alike, outline
from h5feed_server.tools.inspection.served import as_served
from h5feed_server.tools.inspection.survey import survey
from h5feed_server.tools.inspection.tree import GroupNode, servable, some_of
from h5feed_server.tools.inspection.words import (
    INPUTS,
    LABELS,
    shared_end,
    shared_start,
    split_of,
    without_numbers,
    words,
)

_SURVEYED = 16


@dataclass(eq=False)
class FileFamily:
    """Files that have one layout and belong to one split, and so can make one dataset."""

    name: str
    files: list[str] = field(default_factory=list)
    """A URL among them may hold a secret, so it must pass through `shown` to be printed."""
    stored: dict[str, GroupNode] = field(default_factory=dict)
    """The tree of each file that was surveyed. The first file always has one."""
    trees: dict[str, GroupNode] = field(default_factory=dict)
    """The same trees as a config sees them."""
    partners: dict[str, "FileFamily"] = field(default_factory=dict)
    """The label files that pair with `files`, keyed by the word that marks them as labels."""
    constants: list["FileFamily"] = field(default_factory=list)
    """Single files whose arrays go with every sample, as a map goes with years of weather."""

    @property
    def tree(self) -> GroupNode:
        return self.trees[self.files[0]]


def families_of(paths: Sequence[str | Path]) -> list[FileFamily]:
    """Sorts the files into families. A path may be a folder, or a glob that is not expanded."""
    given = [file for path in map(str, paths) for file in _files_in(path)]
    found = find_files(given, Path.cwd())
    files = sorted({file if is_url(file) else absolute(file) for file in found}, key=natural)
    versions = zip(files, versions_of(files), strict=True)
    names = {file: _as_path(version.name) for file, version in versions}
    folder = os.path.commonpath([os.path.dirname(name) for name in names.values()])
    stems = {file: os.path.splitext(names[file][len(folder) :].lstrip("/"))[0] for file in files}
    partners = _partners(stems)
    paired = {file for labels in partners.values() for file in labels.values()}
    by_role: dict[tuple[str, ...], list[str]] = {}
    for file in files:
        if file not in paired:
            by_role.setdefault((split_of(stems[file]), *partners.get(file, ())), []).append(file)
    families = []
    for (split, *roles), candidates in by_role.items():
        for family in _by_layout(candidates, max(_SURVEYED // len(by_role), 4)):
            family.name = (split if len(by_role) > 1 else "") or _name(family.files)
            for role in roles:
                paired_files = [partners[file][role] for file in family.files]
                stored = {file: survey(file) for file in some_of(paired_files, 2)}
                trees = {file: as_served(tree) for file, tree in stored.items()}
                family.partners[role] = FileFamily(role, paired_files, stored, trees)
            families.append(family)
    constants = []
    for family in families:
        family.constants = [other for other in families if _is_map_for(other, family)]
        constants += family.constants
    return [family for family in families if family not in constants]


def _files_in(path: str) -> list[str]:
    """The HDF5 files at any depth of a folder. A few of each suffix stand for the others."""
    if not os.path.isdir(path):
        return [path]
    by_suffix: dict[str, list[str]] = {}
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for file in (os.path.join(folder, name) for name in names if not name.startswith(".")):
            by_suffix.setdefault(os.path.splitext(file)[1] or file, []).append(file)
    found = [
        file
        for files in by_suffix.values()
        if any(os.access(file, os.R_OK) and h5py.is_hdf5(file) for file in some_of(files, 8))
        for file in files
    ]
    if not found:
        raise ConfigError(f"the folder {quoted(path)} holds no HDF5 file that can be read")
    return found


def _is_map_for(single: FileFamily, family: FileFamily) -> bool:
    """Whether all that one file holds are planes like the last axes of a series of files."""
    if len(single.files) > 1 or len(family.files) == 1 or not (large := servable(family.tree)):
        return False
    main = max((arrays[0] for arrays in large.values()), key=lambda array: array.size)
    planes = {arrays[0].shape for arrays in servable(single.tree).values()}
    return len(main.shape) > 2 and planes == {main.shape[-2:]}


def _as_path(file: str) -> str:
    """A URL's host and path as if they were folders, for the functions that compare names."""
    return "/" + shown(file).partition("://")[2] if is_url(file) else file


def _partners(stems: dict[str, str]) -> dict[str, dict[str, str]]:
    """Finds each file's label files: "labels/1" for "images/1", or "train_y" for "train_x"."""
    alike_named: dict[tuple[str, ...], list[tuple[str, str]]] = {}
    for file, stem in stems.items():
        said = words(stem)
        role = next((word for word in reversed(said) if word in LABELS), "")
        rest = tuple(word for word in said if word not in LABELS and word not in INPUTS)
        alike_named.setdefault(rest, []).append((role, file))
    partners = {}
    for named in alike_named.values():
        roles = dict(named)
        if len(roles) == len(named) > 1 and "" in roles:
            partners[roles.pop("")] = roles
    return partners


def _by_layout(files: list[str], most: int) -> list[FileFamily]:
    """Groups files by layout. One that is not surveyed joins the last one of a similar name."""
    patterns = [without_numbers(shown(file)) for file in files]
    firsts = dict(zip(reversed(patterns), reversed(files), strict=True))
    surveyed = {*some_of(files, most), *(firsts.values() if len(firsts) <= 2 * most else ())}
    families: list[FileFamily] = []
    by_pattern: dict[str, FileFamily] = {}
    family = FileFamily("")
    for file, pattern in zip(files, patterns, strict=True):
        if file in surveyed:
            tree = as_served(stored := survey(file))
            fitting = (known for known in families if alike(outline(known.tree), outline(tree)))
            family = by_pattern[pattern] = next(fitting, FileFamily(""))
            family.stored[file], family.trees[file] = stored, tree
            if not family.files:
                families.append(family)
        by_pattern.get(pattern, family).files.append(file)
    return families


def _name(files: list[str]) -> str:
    files = list(map(_as_path, files))
    if len(files) == 1:
        return Path(files[0]).stem
    shared = shared_start([Path(file).stem for file in files])
    return re.sub(r"[\W_0-9]+$", "", shared) or Path(os.path.commonpath(files)).name or "data"


def files_key(files: list[str]) -> str | list[str]:
    """A glob that gives exactly these files in this order, or else their list."""
    if len(files) == 1:
        return files[0]
    start = shared_start(files)
    # An HTTP server cannot list its files, and a glob must stay within one bucket.
    if any(map(is_url, files)) and not re.match(r"(?!https?:)\w+://[^/]+/", start, re.IGNORECASE):
        return files
    start, end = glob.escape(start), glob.escape(shared_end([file[len(start) :] for file in files]))
    depth = files[0].count("/") - start.count("/") - end.count("/")
    for middle in ("*", "[0-9]*"):
        pattern = start + middle + "/*" * depth + end
        # A glob that matches nothing is refused, and so may be the listing of a bucket.
        with contextlib.suppress(ConfigError):
            if find_files([pattern], Path()) == files:
                return pattern
    return files
