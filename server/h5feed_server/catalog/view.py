"""Builds a view's catalog from what the building of its dataset's catalog has found.

No layout is scanned again. Only a `where` or a `crop_focus` may have to read values.
"""

from collections.abc import Collection, Iterable

import msgspec
import numpy as np

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import ROLES, View
from h5feed_protocol.text import quoted, size
from h5feed_server.catalog.build import CatalogBasis, check_unchanged, empty_selections
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.content_finder import ContentFinder
from h5feed_server.catalog.fields import FieldResolver
from h5feed_server.catalog.finder import SourceFinder
from h5feed_server.catalog.focus import with_foreground
from h5feed_server.catalog.lengths import as_lengths
from h5feed_server.catalog.locators import Locator, locate_items
from h5feed_server.catalog.mixing import ALIGNED_KEYS, with_alignment
from h5feed_server.catalog.model import Catalog, ItemTable, ResolvedField
from h5feed_server.catalog.samples import count_samples
from h5feed_server.catalog.sources import SourceList
from h5feed_server.catalog.types import element_of
from h5feed_server.catalog.unfilled import unfilled
from h5feed_server.catalog.values import attribute_values
from h5feed_server.catalog.where import BYTES_OF_A_ROW, RowTest, passing, rows_to_test
from h5feed_server.config.load import with_functions
from h5feed_server.config.model import DatasetConfig, DatasetDefinition, FieldConfig
from h5feed_server.config.view import FieldCondition, StoredForm, ViewConfig, ViewRules
from h5feed_server.ints import volume

_LEAST_ROOM = 1 << 30


class ViewBuilder:
    """Builds the catalog of one view. Only one builder may use a dataset's basis at a time."""

    def __init__(
        self, dataset: DatasetDefinition, base: Catalog, basis: CatalogBasis, memory: int
    ) -> None:
        self._dataset, self._base, self._basis, self._memory = dataset, base, basis, memory
        self._fields = {name: content.config for name, content in basis.contents.items()}
        self._config = msgspec.structs.replace(base.config, fields=self._fields)

    def build(self, request: View, trusted: bool) -> Catalog:
        """A view of one field has no other, and runs none of the dataset's code."""
        rules, view = ViewRules(self._config, trusted, self._forms_of), ViewConfig(self._config)
        for keys in request.changes:
            if keys.keys() == {"align"}:
                view = view._replace(config=with_alignment(view.config, self._base, keys["align"]))
            else:
                view = rules.apply(view, keys)
        fields = view.config.fields or {}
        self._dataset = with_functions(
            msgspec.structs.replace(self._dataset, config=view.config), request
        )
        if not request.field:
            return self._catalog(view, fields)
        rules.check_named(request.field, fields)
        if request.unfilled:
            view = view._replace(config=unfilled(view.config, self._base, request.field))
        catalog = _without_code(self._catalog(view, [request.field]))
        return as_lengths(catalog) if request.lengths else catalog

    def _catalog(self, view: ViewConfig, kept: Collection[str]) -> Catalog:
        config, base = view.config, self._config
        own = [
            FieldCondition(n, self._fields[n], wanted) for n, wanted in (base.where or {}).items()
        ]
        contents = self._contents(config, [*own, *view.conditions])
        items, locators = locate_items(config, self._basis.finder, contents)
        used = SourceList()

        def resolve(name: str) -> ResolvedField:
            resolver = FieldResolver(config, items, contents[name], locators[name])
            return resolver.field(name, used.number_of)

        resolved = list(map(resolve, kept))
        # The other fields only count the samples. Their sources come last, and are cut off.
        sources = len(used.sources)
        resolved += [resolve(name) for name in contents if name not in kept]
        catalog = count_samples(self._dataset, items, used.sources, resolved)
        if own or view.conditions:
            self._check_rows(catalog)
            first, then = (
                [
                    self._test(config, items, locators[condition.name], condition)
                    for condition in conditions
                ]
                for conditions in (own, view.conditions)
            )
            catalog = passing(catalog, first, then)
        if config.crop_focus:
            focused = config.crop_focus.field
            finder = self._finder_for(focused, contents[focused].config)
            catalog = with_foreground(catalog, finder, contents, locators)
        if view.conditions or config.crop_focus != base.crop_focus:
            check_unchanged(self._basis.finder)
        fields = {name: contents[name].config for name in kept}
        catalog = msgspec.structs.replace(
            catalog,
            config=msgspec.structs.replace(config, fields=fields),
            fields=catalog.fields[: len(kept)],
            sources=catalog.sources[:sources],
            probes=self._base.probes,
        )
        self._check_samples(catalog)
        warnings = (*empty_selections(catalog), *catalog.warnings)
        return msgspec.structs.replace(catalog, warnings=warnings)

    def _contents(
        self, config: DatasetConfig, conditions: Iterable[FieldCondition]
    ) -> dict[str, Content]:
        """A field that the view leaves out still counts the samples, where its table fits them."""
        base, fields = self._config, config.fields or {}
        needed = {condition.name for condition in conditions}
        focused = config.crop_focus.field if config.crop_focus else None
        counts = config.sample == base.sample or base.segments or base.item_axis is not None
        same_crop = all(
            getattr(config, k) == getattr(base, k) for k in ("sample", "window", "crop")
        )
        contents = {}
        for name, field in self._fields.items():
            if name in fields:
                contents[name] = self._content(name, fields[name])
            elif same_crop or name == focused:
                contents[name] = self._basis.contents[name]
            elif counts or name in needed:
                contents[name] = self._content(name, _bare(field))
        return contents

    def _content(self, name: str, field: FieldConfig) -> Content:
        content = self._basis.contents[name]
        own = content.config
        as_found = all(getattr(field, key) == getattr(own, key) for key in ALIGNED_KEYS)
        as_found &= field.default is own.default
        if as_found and field.dtype == own.dtype:
            return content._replace(config=field)
        if content.is_presence:
            return content._replace(config=field, dtype=np.dtype(field.dtype))
        if (
            as_found
            and content.location
            and not (content.unpacking or content.indices)
            and field.default is None
        ):
            element = element_of(field, content.member, self._basis.finder.matches, content.source)
            return content._replace(config=field, dtype=element.dtype)
        # The other kinds of field have rules of their own for their types.
        check_unchanged(self._basis.finder)
        return ContentFinder(self._basis.finder).named({name: field})[name]

    def _test(
        self, config: DatasetConfig, items: ItemTable, locator: Locator, given: FieldCondition
    ) -> RowTest:
        content = self._content(given.name, _uncropped(given.field))
        field = FieldResolver(config, items, content, locator).field(given.name, lambda _: 0)
        if content.values is None and content.config.attr and not (content.member or field.gaps):
            content = content._replace(values=attribute_values(content.source, content.dtype))
        return RowTest(field, content, given.condition, self._finder_for(given.name, given.field))

    def _finder_for(self, name: str, field: FieldConfig) -> SourceFinder:
        """Answers under a client's own select are not kept, since clients may send any number."""
        finder = self._basis.finder
        if field.select == self._fields[name].select:
            return finder
        return finder.using(finder.indexer.without_answers())

    def _forms_of(self, config: DatasetConfig, names: Iterable[str]) -> dict[str, StoredForm]:
        items, locators = locate_items(config, self._basis.finder, self._contents(config, ()))
        forms = {}
        for name in names:
            content = self._content(name, _bare(self._fields[name]))
            field = FieldResolver(config, items, content, locators[name]).field(name, lambda _: 0)
            forms[name] = _stored_form(field, content)
        return forms

    def _check_rows(self, catalog: Catalog) -> None:
        """Refuses a `where` that takes more than `memory`, unless the dataset's own did so too."""
        rows = rows_to_test(catalog)
        if self._fits(rows) or (self._config.where and rows <= rows_to_test(self._base)):
            return
        raise ConfigError(
            f"where takes {size(rows * BYTES_OF_A_ROW)} to test {rows:,} rows, and memory is "
            f"{size(self._memory)}; raise memory, or use ds.column and ds.subset"
        )

    def _check_samples(self, catalog: Catalog) -> None:
        """Refuses a view that would take more than `memory` to plan, or to transform one sample."""
        runs, each = len(catalog.kept.breaks if catalog.kept else catalog.bounds), 0.0
        for field in catalog.fields:
            elements = volume(field.shape)
            each += float(np.max(elements)) * field.dtype.itemsize
            entries = sum(len(cut.entries or ()) for cut in field.cuts)
            select = (catalog.config.fields or {})[field.name].select
            if select != self._fields[field.name].select and not self._fits(entries * runs):
                raise ConfigError(
                    f"the select of {quoted(field.name)} lists {entries:,} entries, too many for "
                    f"a dataset of {runs:,} runs of rows; write a slice, or raise memory"
                )
        if (catalog.transform or catalog.config.has_records) and each > self._memory:
            raise ConfigError(
                f"a sample of this view takes {size(each)}, and memory is {size(self._memory)}; "
                "take a shorter window or a crop"
            )

    def _fits(self, entries: int) -> bool:
        """Planning a box takes about as much as testing a row."""
        return entries * BYTES_OF_A_ROW <= max(self._memory, _LEAST_ROOM)


def _stored_form(field: ResolvedField, content: Content) -> StoredForm:
    shape = tuple(extent if type(extent) is int else None for extent in field.shape)
    stored = tuple(
        np.dtype(np.float64) if content.unpacking else encoding.member(column)[0].base
        for encoding in content.source.encodings
        for column in field.members or [field.column]
        if column in (None, *(encoding.dtype.names or ()))
    )
    numbers = not field.text and all(dtype.kind in "biufc" for dtype in (*stored, field.dtype))
    return StoredForm(None if field.runs else shape, stored if numbers else ())


def _uncropped(field: FieldConfig) -> FieldConfig:
    return field if field.attr else msgspec.structs.replace(field, crop_axes=(), crop_scale=None)


def _bare(field: FieldConfig) -> FieldConfig:
    """A table that fits samples of any form."""
    return msgspec.structs.replace(_uncropped(field), select=None, pad_value=None)


def _without_code(catalog: Catalog) -> Catalog:
    config, defaults = catalog.config, DatasetConfig(catalog.config.files)
    keys = *ROLES, *(f"{role}_args" for role in ROLES), "varying", "expose", "normalize"
    cleared = {key: getattr(defaults, key) for key in keys}
    if config.prepare and config.crop:  # The crop is of what prepare returns.
        fields = (config.fields or {}).items()
        cleared["fields"] = {
            n: msgspec.structs.replace(table, crop_axes=None, crop_scale=None)
            for n, table in fields
        }
        cleared |= {"crop": None, "crops_per_sample": 1}
    config = msgspec.structs.replace(config, **cleared)
    return msgspec.structs.replace(catalog, config=config, **dict.fromkeys(ROLES))
