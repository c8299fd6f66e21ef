"""Builds a dataset's catalog. The work that needs HDF5 is cut into calls that can run anywhere."""

import itertools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable, quoted
from h5feed_server.catalog import sources
from h5feed_server.catalog.fields import FieldResolver
from h5feed_server.catalog.files import Stamp, change, find_files, first_stamp
from h5feed_server.catalog.items import arrays_in, find_items
from h5feed_server.catalog.model import Catalog, Items, Source, place
from h5feed_server.catalog.names import Names, long_series
from h5feed_server.catalog.samples import count_samples
from h5feed_server.catalog.scan import Run, Target, scan
from h5feed_server.columns import settled
from h5feed_server.config.model import MAX_FIELDS, Dataset, FieldConfig

Runner = Callable[[str, Callable[..., Any], Sequence[tuple[Any, ...]]], list[Any]]
"""Given a label for its progress, calls a function with each tuple of arguments."""

_CALLS = 256
_FILE_WEIGHT = 8
"""Opening a file takes as long as describing so many items."""
_LEAST_WEIGHT = 512


def run_here(_: str, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> list[Any]:
    return list(itertools.starmap(function, calls))


def build_catalog(dataset: Dataset, run: Runner = run_here, index_chunks: bool = True) -> Catalog:
    config = dataset.config
    files = find_files(config.files, dataset.folder)
    paths, stamps = list(files), list(map(first_stamp, files))
    numbers = {path: number for number, path in enumerate(paths)}

    def number(path: str, stamp: Stamp) -> int:
        if path not in numbers:
            numbers[path] = len(paths)
            paths.append(path)
            stamps.append(stamp)
        return numbers[path]

    names = _find_items(dataset, files, run)
    file_of_item = np.repeat(np.arange(len(files)), list(map(len, names)))
    items = Items(paths, stamps, settled(file_of_item), Names.joined(names))
    fields = config.fields or _infer_fields(dataset, files[0], names[0][0], run)

    wanted = {name: (_target(field), field.files) for name, field in fields.items()}
    distinct = list(dict.fromkeys(wanted.values()))
    looked_in = [_paired(dataset, files, own) for _, own in distinct]
    opened = [np.array([number(path, first_stamp(path)) for path in own]) for own in looked_in]
    targets = [target for target, _ in distinct]
    calls = [(targets, runs, index_chunks) for runs in _runs(names, looked_in, len(targets))]
    scans = run(f"{dataset.name}: reading the layout", scan, calls)
    found: list[Source] = []
    for index, target in enumerate(targets):
        where = opened[index] if target.path.startswith("/") else opened[index][file_of_item]
        parts = [one.pop(0) for one in scans]
        found.append(sources.join(target, parts, items, settled(where), number))
    for path, stamp in zip(paths, stamps, strict=True):
        if changed := change(path, stamp):
            raise DataError(f"{printable(path)} {changed} while it was read; let its writer finish")

    resolved = []
    for name, field in fields.items():
        index = distinct.index(wanted[name])
        resolved.append(FieldResolver(config, field, items, found[index]).field(name, index))
    catalog = count_samples(dataset, items, found, resolved)
    return msgspec.structs.replace(catalog, warnings=(*_doubts(catalog), *catalog.warnings))


def _doubts(catalog: Catalog) -> Iterator[str]:
    """Inferred fields that look like samples. They are served all the same, as columns may be."""
    config = catalog.config
    series = long_series(field.name for field in catalog.fields)
    if series and not config.fields and config.sample == "row":
        pattern, count = series
        yield (
            f"{count} arrays named like {quoted(pattern)} are each taken for a field, and their "
            "rows for the samples; if each array is a sample, set items = "
            f'{quoted(posixpath.join(config.items[0], pattern))} and sample = "item", or else '
            "name the fields"
        )


def _target(field: FieldConfig) -> Target:
    return Target(field.path, field.attr, field.dtype if field.attr else None)


def _find_items(dataset: Dataset, files: list[str], run: Runner) -> list[Names]:
    if dataset.config.items == ("/",):
        return [Names.of(["/"])] * len(files)
    step = -(-len(files) // _CALLS)
    calls = [(files[at : at + step], dataset.config.items) for at in range(0, len(files), step)]
    return list(itertools.chain(*run(f"{dataset.name}: finding items", find_items, calls)))


def _infer_fields(dataset: Dataset, file: str, item: str, run: Runner) -> dict[str, FieldConfig]:
    [shapes] = run(f"{dataset.name}: finding fields", arrays_in, [(file, item)])
    if "." in shapes:
        return {"data": FieldConfig()}
    if not shapes:
        raise ConfigError(
            f"{place(file, item)} holds no array directly; set fields or items, as "
            "`h5feed inspect` proposes"
        )
    lengths = {shape[0] if shape else None for shape in shapes.values()}
    unequal = dataset.config.sample == "row" and (len(lengths) > 1 or None in lengths)
    if unequal or len(shapes) > MAX_FIELDS:
        shown = [f"{quoted(name)} {shape}" for name, shape in itertools.islice(shapes.items(), 20)]
        more = f" and {len(shapes) - len(shown)} more" if len(shapes) > len(shown) else ""
        raise ConfigError(
            f"the arrays of {place(file, item)} {'differ in length' if unequal else 'are too many'}"
            f", so set fields to some of them: {', '.join(shown)}{more}; or, if each is a sample, "
            'set items and sample = "item"'
        )
    return {name: FieldConfig(name) for name in shapes}


def _paired(dataset: Dataset, files: list[str], patterns: Sequence[str] | None) -> list[str]:
    own = find_files(patterns, dataset.folder) if patterns else files
    if len(own) != len(files):
        unpaired = max(own, files, key=len)[min(len(own), len(files))]
        raise ConfigError(
            f"a field's files, {quoted(own[0])} and on, number {len(own)} but the dataset's number "
            f"{len(files)}, so {quoted(unpaired)} has no partner; they are paired in order"
        )
    return own


def _runs(names: list[Names], looked_in: list[list[str]], targets: int) -> Iterator[list[Run]]:
    """The items, dealt into calls of about equal work.

    Calls grow with the dataset. Each reads its groups' names anew, so calls of a fixed size would
    take quadratic time over one huge group.
    """
    total = sum(len(one) + _FILE_WEIGHT for one in names)
    share = max(-(-total // _CALLS), _LEAST_WEIGHT // targets, 1)
    call: list[Run] = []
    weight = 0
    for number, items in enumerate(names):
        for start in range(0, len(items), share):
            run = Run(
                [own[number] for own in looked_in], items.cut(start, start + share), not start
            )
            call.append(run)
            weight += len(run.items) + _FILE_WEIGHT
            if weight >= share:
                yield call
                call, weight = [], 0
    if call:
        yield call
