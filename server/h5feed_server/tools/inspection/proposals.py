"""Proposes datasets for bare files. None is proposed that the daemon's own catalog refuses.

Where there are too many items to catalog quickly, the figures are estimated from some of them.
"""

import glob
import itertools
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from h5feed_protocol.errors import ConfigError, Error
from h5feed_protocol.messages import Definition
from h5feed_protocol.text import quoted
from h5feed_protocol.urls import shown
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.catalog.content_finder import ContentFinder
from h5feed_server.catalog.finder import SourceFinder, files_of
from h5feed_server.catalog.model import Catalog
from h5feed_server.config.load import defined
from h5feed_server.config.model import DatasetDefinition, FieldConfig, Label
from h5feed_server.index.indexer import Indexer
from h5feed_server.store import hdf5
from h5feed_server.tools.inspection.families import FileFamily, families_of, files_key
from h5feed_server.tools.inspection.fields import FieldChooser, is_writable, omission_notes, spelled
from h5feed_server.tools.inspection.layouts import AddedFields, Fields, LayoutGuess, layouts_in
from h5feed_server.tools.inspection.served import omissions
from h5feed_server.tools.inspection.tree import GroupNode, arrays_below, some_of
from h5feed_server.tools.inspection.values import ValueReader
from h5feed_server.tools.inspection.words import is_training, split_of

_MOST_ARRAYS, _MOST_FILES = 2000, 64
"""A proposal is checked against this many, which takes a few tenths of a second."""
_MOST_COUNTED = 20_000
"""The same where `items_from` needs all the items, which takes a few seconds."""
_MOST_TRIES = 48
"""Fields that are refused together are tried in halves, until this many checks have been made."""
_SECRETS_LEFT_OUT = (
    "A URL's query, user and password are never shown: add them back to files, or it may not open."
)

SharedKeys = Mapping[str, Fields]
"""For each dataset, the keys that give its fields the categories of the other datasets."""
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")
_WIDTH = 100


@dataclass(frozen=True)
class Proposal:
    """A dataset that `inspect` proposes, with its TOML table and the catalog that checked it."""

    dataset: DatasetDefinition
    table: str
    kind: str
    notes: list[str]
    catalog: Catalog
    """It has only some of the items where there are too many to scan quickly."""
    files: int
    items: int


def proposed_datasets(paths: Sequence[str | Path]) -> list[DatasetDefinition]:
    """What `h5feed inspect` proposes, the main one first. Raises ConfigError where that is none."""
    proposals, remarks = propose(families_of(paths))
    if not proposals:
        raise ConfigError("; ".join([*remarks, "`h5feed inspect` shows what the files hold"]))
    return [proposal.dataset for proposal in proposals]


def propose(families: Sequence[FileFamily]) -> tuple[list[Proposal], list[str]]:
    """The proposals, and remarks on what got none."""
    proposals, remarks = _propose_all(families, {})
    shared = _shared_categories(proposals)
    return _propose_all(families, shared) if shared else (proposals, remarks)


def _shared_categories(proposals: Sequence[Proposal]) -> SharedKeys:
    """One list for all datasets with the same categorical field, so that a code has one meaning."""
    tables: dict[str, dict[str, FieldConfig]] = {}
    datasets = {proposal.dataset.name: proposal.dataset for proposal in proposals}
    for proposal in proposals:
        dataset = proposal.dataset
        for field in proposal.catalog.fields:
            if field.categories is not None:
                table = (dataset.config.fields or {}).get(field.name, FieldConfig(field.name))
                tables.setdefault(field.name, {})[dataset.name] = table
    shared: dict[str, Fields] = {}
    for name, users in tables.items() if len(datasets) > 1 else ():
        lists = [_all_categories(datasets[user], table) for user, table in users.items()]
        # The training split is the first, so the others cannot shift its codes.
        union = list(dict.fromkeys(itertools.chain(*lists)))
        keys: Fields = {user: {"categorical": union} for user in users}
        by_group = any(table.name for table in users.values())
        for other in proposals if by_group else ():
            # A split with one class has no series of groups by which to recognise a label.
            group = posixpath.basename(posixpath.dirname(other.dataset.config.items[0]))
            if group in union and all(field.name != name for field in other.catalog.fields):
                keys[other.dataset.name] = {"name": "parent", "categorical": union}
        # Categories that every file stores alike, which may be thousands, need no list.
        if len(keys) > 1 and (by_group or len(set(lists)) > 1):
            for user in keys:
                shared.setdefault(user, {})[name] = keys[user]
    return shared


def _all_categories(dataset: DatasetDefinition, field: FieldConfig) -> tuple[Label, ...]:
    """From every file and item, since a proposal's catalog may have only some of them."""
    finder = SourceFinder(dataset, Indexer(index_chunks=False), files_of(dataset))
    return ContentFinder(finder).named({"": field})[""].categories or ()


def _propose_all(
    families: Sequence[FileFamily], shared: SharedKeys
) -> tuple[list[Proposal], list[str]]:
    proposals: dict[str, Proposal] = {}
    remarks = []
    for family in sorted(families, key=lambda family: not is_training(family.name)):
        with hdf5.open_file(family.files[0], many_objects=True) as file:
            remarks += _propose_for(family, ValueReader(file), shared, proposals)
    return list(proposals.values()), remarks


def _propose_for(
    family: FileFamily, reader: ValueReader, shared: SharedKeys, taken: dict[str, Proposal]
) -> list[str]:
    """Adds one family's proposals to those that are taken, and gives the remarks."""
    layouts = layouts_in(family.tree, len(family.files) > 1, reader)
    reasons = dict(omissions(family.stored[family.files[0]]))
    omitted = omission_notes(reasons | _outside(family.tree, layouts))
    if not layouts:
        nothing = f"{quoted(shown(family.files[0]))} holds no arrays that look like samples"
        return [". ".join([nothing, *(note.removesuffix(".") for note in omitted)])]
    remarks = []
    for layout in layouts:
        name = next(free for free in _names(family, layout, len(layouts)) if free not in taken)
        try:
            taken[name] = _proposal(name, family, layout, reader, shared)
        except Error as error:
            remarks.append(f"{quoted(name)} looks like {layout.kind}, but {error}")
        else:
            taken[name].notes.extend(omitted)
            omitted = []
    return remarks


def _outside(root: GroupNode, layouts: Sequence[LayoutGuess]) -> dict[str, str]:
    """Why no layout has the arrays that lie outside all items."""
    items = [item for layout in layouts for item in layout.examples(root)[0]]
    inside = {array.path for item in items for array in arrays_below(item)}
    inside.update(*(layout.used for layout in layouts))
    apart = "lies outside the items, and was not found to belong to them"
    return {
        array.path: array.problem or (apart if array.size else "is empty")
        for array in arrays_below(root)
        if array.path not in inside
    }


def _names(family: FileFamily, layout: LayoutGuess, layouts: int) -> Iterator[str]:
    part = layout.name if layouts > 1 or split_of(layout.name) else ""
    yield (part or family.name)[:200]
    name = "_".join(filter(None, [Path(shown(family.files[0])).stem, part]))[:200]
    while True:
        yield name
        name += "_"


def _proposal(
    name: str, family: FileFamily, layout: LayoutGuess, reader: ValueReader, shared: SharedKeys
) -> Proposal:
    chooser = FieldChooser(family, layout, reader)
    stored = chooser.stored()
    if not stored:
        raise ConfigError("its items have no array in common; name the fields in a config")
    optional = chooser.optional(stored)

    additions = [*(AddedFields({field: stored[field]}) for field in stored), *optional]

    def tried(chosen: Sequence[AddedFields]) -> Proposal:
        added = [addition for addition in additions if addition in chosen]
        fields = {field: table for addition in added for field, table in addition.fields.items()}
        for field, further in shared.get(name, {}).items():
            if field in fields or "name" in further:
                fields[field] = fields.get(field, {}) | further
        keys = _keys(family.files, layout, fields, chooser.are_default(fields))
        public = _without_secrets(keys)
        table = table_text(name, public)
        catalog, items = _catalog(name, family, layout, fields)
        notes = ([] if public == keys else [_SECRETS_LEFT_OUT]) + layout.notes
        notes += [addition.note for addition in added if addition.note] + chooser.notes
        kind = _kind(family, layout, fields)
        return Proposal(_dataset(name, keys), table, kind, notes, catalog, len(family.files), items)

    # Where two fields do not go together, the larger one stays.
    largest_first = sorted(
        additions[: len(stored)], key=lambda addition: -chooser.size_of(addition.fields)
    )
    pending, kept = [[*largest_first, *optional]], list[AddedFields]()
    proposal, refusals, tries = None, list[tuple[Fields, Error]](), 0
    while pending:
        group, tries = pending.pop(), tries + 1
        try:
            proposal = tried([*kept, *group])
            kept += group
        except Error as error:
            if len(group) > 1 and tries < _MOST_TRIES:
                pending += [group[len(group) // 2 :], group[: len(group) // 2]]
            else:
                refusals += [(addition.fields, error) for addition in group]
    if proposal is None or kept[0] not in largest_first:
        raise refusals[0][1]
    proposal.notes.extend(
        omission_notes(
            {field: f"cannot be served: {error}" for fields, error in refusals for field in fields}
        )
    )
    return proposal


def _without_secrets(table: dict[str, Any]) -> dict[str, Any]:
    """A dataset's keys, or a field's, with each `files` as it may be shown."""
    public = {
        key: _without_secrets(value) if isinstance(value, dict) else value
        for key, value in table.items()
    }
    if isinstance(files := table.get("files"), str):
        public["files"] = shown(files)
    elif isinstance(files, list):
        public["files"] = list(map(shown, files))
    return public


def _kind(family: FileFamily, layout: LayoutGuess, fields: Fields) -> str:
    keys = {key for table in fields.values() if "static" not in table for key in table}
    shards = layout.kind == "rows" and len(family.files) > 1
    labels = [
        text for key, text in (("files", "other files"), ("attr", "attributes")) if key in keys
    ]
    kind = "rows in several files" if shards else layout.kind
    return f"{kind}, with labels in {' and '.join(labels)}" if labels else kind


def _keys(files: list[str], layout: LayoutGuess, fields: Fields, default: bool) -> dict[str, Any]:
    keys: dict[str, Any] = {"files": files_key(files)}
    if layout.items != ["/"]:
        keys["items"] = layout.items if len(layout.items) > 1 else layout.items[0]
    keys |= layout.keys
    if not default and fields != {"data": {"path": "."}}:
        keys["fields"] = spelled(
            {
                name: table | ({"files": files_key(table["files"])} if "files" in table else {})
                for name, table in fields.items()
            }
        )
    return keys


def _catalog(
    name: str, family: FileFamily, layout: LayoutGuess, fields: Fields
) -> tuple[Catalog, int]:
    """A catalog of as many items as there is time for, and how many there are in all."""
    counts = [layout.examples(tree)[1] for tree in family.trees.values()]
    each = max(sum(counts) / len(counts), 1)
    affordable = int(_MOST_ARRAYS / (each * len(fields)))
    chosen = some_of(range(len(family.files)), min(max(affordable, 1), _MOST_FILES))
    items, examples = layout.items, layout.examples(family.tree)[0]
    keys, share = dict(layout.keys), 1.0
    # A list that names the items cannot be checked against some of them.
    thorough = "items_from" in keys and each * len(fields) <= _MOST_COUNTED
    if not affordable and len(examples) < each and not thorough:
        items, share = [glob.escape(item.path) for item in examples], layout.share
        keys.pop("items_from", None)

    def chosen_of(files: list[str]) -> list[str]:
        return files if len(files) == 1 else [files[at] for at in chosen]

    tables = {
        name: table | ({"files": chosen_of(table["files"])} if "files" in table else {})
        for name, table in fields.items()
    }
    keys |= {"files": chosen_of(family.files), "items": items, "fields": tables}
    catalog = describe_dataset(_dataset(name, keys))
    each = len(catalog.items) / len(chosen) if items is layout.items else each * share
    return catalog, round(each * len(family.files))


def _dataset(name: str, keys: dict[str, Any]) -> DatasetDefinition:
    return DatasetDefinition(name, Path("/"), defined(Definition(keys, "/")).config)


def table_text(name: str, keys: Mapping[str, Any]) -> str:
    """A dataset's keys as TOML. Any name stays one string, with nothing in it unprintable."""
    lines = [f"[datasets.{_toml_key(name)}]"]
    for key, value in keys.items():
        if len(line := _toml_pair(key, value)) <= _WIDTH or isinstance(value, str):
            lines.append(line)
        elif isinstance(value, Mapping):
            lines += [f"{key}.{_toml_pair(*pair)}" for pair in value.items()]
        else:
            lines += [f"{key} = [", *(f"    {_toml_value(entry)}," for entry in value), "]"]
    return "\n".join(lines)


def _toml_pair(name: str, value: object) -> str:
    return f"{_toml_key(name)} = {_toml_value(value)}"


def _toml_key(name: str) -> str:
    return name if _BARE_KEY.fullmatch(name) else _toml_value(name)


def _toml_value(value: object) -> str:
    match value:
        case str() if not is_writable(value):
            raise ConfigError(
                f"a config cannot name {quoted(value)}, which is not UTF-8; rename it"
            )
        case str():
            return '"' + "".join(map(_toml_character, value)) + '"'
        case Mapping():
            return "{ " + ", ".join(itertools.starmap(_toml_pair, value.items())) + " }"
        case list():
            return "[" + ", ".join(map(_toml_value, value)) + "]"
    return str(value).lower()


def _toml_character(character: str) -> str:
    if character.isprintable():
        return f"\\{character}" if character in '"\\' else character
    code = ord(character)
    return f"\\u{code:04x}" if code < 1 << 16 else f"\\U{code:08x}"
