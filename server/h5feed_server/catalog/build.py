"""Builds a dataset's catalog from its files' indexes."""

import itertools
import posixpath
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import abridged, printable, quoted
from h5feed_server.catalog import sources
from h5feed_server.catalog.fields import FieldResolver
from h5feed_server.catalog.model import Catalog, ItemTable, Source
from h5feed_server.catalog.samples import count_samples
from h5feed_server.columns import collapse, product
from h5feed_server.config.model import MAX_FIELDS, DatasetDefinition, FieldConfig
from h5feed_server.index.indexer import ArrayQuestion, Indexer
from h5feed_server.index.model import ArrayPath, place
from h5feed_server.names import Names, long_series
from h5feed_server.store.finding import find_files, versions_of
from h5feed_server.store.local import ChangeDetector
from h5feed_server.store.overlap import overlapped
from h5feed_server.store.versions import FileVersion

FileLists = dict[tuple[str, ...], list[FileVersion]]
"""The files that each `files` key of a dataset stands for."""

_MOST_NAMED = 20


def files_of(dataset: DatasetDefinition) -> FileLists:
    paired = [field.files for field in (dataset.config.fields or {}).values() if field.files]
    return {
        patterns: versions_of(find_files(patterns, dataset.folder))
        for patterns in dict.fromkeys((dataset.config.files, *paired))
    }


def describe_dataset(dataset: DatasetDefinition) -> Catalog:
    """A catalog without chunk tables, which is quick to make and cannot be read from."""
    return build_catalog(dataset, Indexer(index_chunks=False))


def build_catalog(
    dataset: DatasetDefinition, indexer: Indexer | None = None, lists: FileLists | None = None
) -> Catalog:
    config, indexer, lists = dataset.config, indexer or Indexer(), lists or files_of(dataset)
    files = lists[config.files]
    versions, numbers = list(files), {file: number for number, file in enumerate(files)}

    def number_of(file: FileVersion) -> int:
        if file not in numbers:
            numbers[file] = len(versions)
            versions.append(file)
        return numbers[file]

    names = indexer.items(files, config.items)
    file_of_item = np.repeat(np.arange(len(files)), list(map(len, names)))
    items = ItemTable(versions, collapse(file_of_item), Names.joined(names))
    fields = config.fields or _infer_fields(dataset, files[0], names[0][0], indexer)

    # Fields that differ only in what they take of the same arrays have one source.
    wanted = {name: (_array_path(one), one.files or config.files) for name, one in fields.items()}
    distinct = list(dict.fromkeys(wanted.values()))
    questions = [
        ArrayQuestion(file, own_items, path)
        for path, patterns in distinct
        for file, own_items in zip(_paired(files, lists[patterns]), names, strict=True)
    ]
    answers = iter(indexer.arrays(questions))
    found: list[Source] = []
    for path, patterns in distinct:
        opened = np.array(list(map(number_of, lists[patterns])))
        results = list(itertools.chain.from_iterable(itertools.islice(answers, len(files))))
        opened = opened if path.per_file else opened[file_of_item]
        found.append(sources.join(path, results, items, collapse(opened), number_of))
    for file, changed in zip(versions, overlapped(ChangeDetector().change, versions), strict=True):
        if changed:
            raise DataError(
                f"{printable(file.name)} {changed} while it was read; let its writer finish"
            )
    indexer.save()

    resolved = []
    for name, field in fields.items():
        number = distinct.index(wanted[name])
        resolved.append(FieldResolver(config, field, items, found[number]).field(name, number))
    catalog = count_samples(dataset, items, found, resolved)
    doubts = (*_samples_taken_for_fields(catalog), *_empty_selections(catalog))
    return msgspec.structs.replace(catalog, warnings=(*doubts, *catalog.warnings))


def _samples_taken_for_fields(catalog: Catalog) -> Iterator[str]:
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


def _empty_selections(catalog: Catalog) -> Iterator[str]:
    for field in catalog.fields:
        select = catalog.config.fields[field.name].select if catalog.config.fields else None
        emptied = np.atleast_1d((product(field.shape) == 0) & (product(field.extents) > 0))
        if select is not None and emptied.any():
            where = catalog.items.place(catalog.sources[field.source], int(emptied.argmax()))
            yield (
                f"select {quoted(select)} leaves nothing of {where}, so those samples of "
                f"{quoted(field.name)} are empty; it indexes one sample, without the axis of the "
                "samples, and a slice ends before its stop"
            )


def _array_path(field: FieldConfig) -> ArrayPath:
    return ArrayPath(field.path, field.attr, field.dtype if field.attr else None)


def _infer_fields(
    dataset: DatasetDefinition, file: FileVersion, item: str, indexer: Indexer
) -> dict[str, FieldConfig]:
    shapes, where = indexer.members(file, item), place(file.name, item)
    if "." in shapes:
        return {"data": FieldConfig()}
    if not shapes:
        raise ConfigError(
            f"{where} holds no array directly; set fields or items, as `h5feed inspect` proposes"
        )
    lengths = {shape[0] if shape else None for shape in shapes.values()}
    unequal = dataset.config.sample == "row" and (len(lengths) > 1 or None in lengths)
    if unequal or len(shapes) > MAX_FIELDS:
        shown = [f"{quoted(name)} {shapes[name]}" for name in abridged(list(shapes), _MOST_NAMED)]
        more = f" and {len(shapes) - len(shown)} more" if len(shapes) > len(shown) else ""
        raise ConfigError(
            f"the arrays of {where} {'differ in length' if unequal else 'are too many'}, so set "
            f"fields to some of them: {', '.join(shown)}{more}; or, if each is a sample, set "
            'items and sample = "item"'
        )
    return {name: FieldConfig(name) for name in shapes}


def _paired(files: Sequence[FileVersion], own: Sequence[FileVersion]) -> Sequence[FileVersion]:
    if len(own) != len(files):
        unpaired = max(own, files, key=len)[min(len(own), len(files))]
        raise ConfigError(
            f"a field's files, {quoted(own[0].name)} and on, number {len(own)} but the dataset's "
            f"number {len(files)}, so {quoted(unpaired.name)} has no partner; they are paired in "
            "order"
        )
    return own
