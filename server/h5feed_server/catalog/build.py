"""Builds a dataset's catalog from its files' indexes."""

import functools
import posixpath
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import abridged, printable, quoted
from h5feed_server.catalog.content import Content, check_is_field
from h5feed_server.catalog.content_finder import ContentFinder
from h5feed_server.catalog.fields import FieldResolver
from h5feed_server.catalog.finder import FileLists, SourceFinder, files_of
from h5feed_server.catalog.focus import with_foreground
from h5feed_server.catalog.locators import locate_items
from h5feed_server.catalog.model import Catalog
from h5feed_server.catalog.samples import count_samples
from h5feed_server.catalog.skipping import built_of_the_rest
from h5feed_server.catalog.sources import SourceList
from h5feed_server.catalog.where import narrowed
from h5feed_server.config.model import MAX_FIELDS, DatasetDefinition, FieldConfig
from h5feed_server.index.indexer import Indexer
from h5feed_server.index.model import place
from h5feed_server.ints import product
from h5feed_server.names import long_series
from h5feed_server.store.local import ChangeDetector
from h5feed_server.store.overlap import overlapped

_MOST_NAMED = 20


class CatalogBasis(NamedTuple):
    """What was found in the files, from which the catalogs of a dataset's views are built."""

    finder: SourceFinder
    contents: dict[str, Content]


def describe_dataset(dataset: DatasetDefinition) -> Catalog:
    """A catalog without chunk tables, which is quick to make and cannot be read from."""
    return build_catalog(dataset, Indexer(index_chunks=False))


def build_catalog(dataset: DatasetDefinition, indexer: Indexer | None = None) -> Catalog:
    return build_with_basis(dataset, indexer or Indexer(), files_of(dataset))[0]


def build_with_basis(
    dataset: DatasetDefinition, indexer: Indexer, lists: FileLists
) -> tuple[Catalog, CatalogBasis]:
    if dataset.config.missing == "error":
        finder = SourceFinder(dataset, indexer, lists)
        return _built(dataset, finder, _fields_of(finder))
    build = functools.partial(_built, dataset)
    (catalog, basis), reports = built_of_the_rest(dataset, indexer, lists, _fields_of, build)
    return msgspec.structs.replace(catalog, warnings=(*reports, *catalog.warnings)), basis


def _built(
    dataset: DatasetDefinition, finder: SourceFinder, fields: Mapping[str, FieldConfig]
) -> tuple[Catalog, CatalogBasis]:
    config, content_finder = dataset.config, ContentFinder(finder)
    if config.fields:
        contents = content_finder.named(fields)
        fields = {name: content.config for name, content in contents.items()}
        config = msgspec.structs.replace(config, fields=fields)
    else:
        contents = content_finder.inferred(fields)
    _save_if_unchanged(finder)
    for name in sorted(config.expose):
        check_is_field("expose", name, contents)
    used = SourceList()
    items, locators = locate_items(config, finder, contents)
    resolved = [
        FieldResolver(config, items, content, locators[name]).field(name, used.number_of)
        for name, content in contents.items()
    ]
    catalog = count_samples(
        msgspec.structs.replace(dataset, config=config), items, used.sources, resolved
    )
    if config.where:
        catalog = narrowed(catalog, finder, contents)
    if config.crop_focus:
        catalog = with_foreground(catalog, finder, contents, locators)
    if config.segments or config.items_from or config.where or config.crop_focus:
        _save_if_unchanged(finder)
    doubts = (*_samples_taken_for_fields(catalog), *empty_selections(catalog))
    warnings = (*content_finder.warnings, *doubts, *catalog.warnings)
    return msgspec.structs.replace(catalog, warnings=warnings), CatalogBasis(finder, contents)


def _save_if_unchanged(finder: SourceFinder) -> None:
    """Saves what has been scanned since the last call, unless a file changed meanwhile."""
    check_unchanged(finder)
    finder.indexer.save()


def check_unchanged(finder: SourceFinder) -> None:
    versions = finder.matches.versions
    for file, changed in zip(versions, overlapped(ChangeDetector().change, versions), strict=True):
        if changed:
            raise DataError(
                f"{printable(file.name)} {changed} while it was read; let its writer finish"
            )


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


def empty_selections(catalog: Catalog) -> Iterator[str]:
    for field in catalog.fields:
        select = catalog.config.fields[field.name].select if catalog.config.fields else None
        emptied = np.atleast_1d((product(field.shape) == 0) & (product(field.extents) > 0))
        if select is not None and emptied.any():
            where = catalog.items.place_in(catalog.sources[field.source], int(emptied.argmax()))
            yield (
                f"select {quoted(select)} leaves nothing of {where}, so those samples of "
                f"{quoted(field.name)} are empty; it indexes one sample, without the axis of the "
                "samples, and a slice ends before its stop"
            )


def _fields_of(finder: SourceFinder) -> dict[str, FieldConfig]:
    """Those of the config, or else the arrays of the first item."""
    if finder.config.fields:
        return finder.config.fields
    file, item = finder.files[0], finder.matches.paths[0]
    shapes, where = finder.indexer.members(file, item), place(file.name, item)
    if "." in shapes:
        return {"data": FieldConfig()}
    if not shapes:
        raise ConfigError(
            f"{where} holds no array directly; set fields or items, as `h5feed inspect` proposes"
        )
    lengths = {shape[0] if shape else None for shape in shapes.values()}
    unequal = finder.config.sample == "row" and (len(lengths) > 1 or None in lengths)
    if unequal or len(shapes) > MAX_FIELDS:
        shown = [f"{quoted(name)} {shapes[name]}" for name in abridged(list(shapes), _MOST_NAMED)]
        more = f" and {len(shapes) - len(shown)} more" if len(shapes) > len(shown) else ""
        raise ConfigError(
            f"the arrays of {where} {'differ in length' if unequal else 'are too many'}, so set "
            f"fields to some of them: {', '.join(shown)}{more}; or, if each is a sample, set "
            'items and sample = "item"'
        )
    return {name: FieldConfig(name) for name in shapes}
