"""Checks the keys of a view, and applies them to a dataset's table.

A client sends these keys, so nothing here trusts them. They can name no path or file, nor on a
daemon any code, and what would reach a value that the dataset does not serve is refused.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np

from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import listing, quoted, suggestion
from h5feed_server.config.datasets import changed, with_removals
from h5feed_server.config.model import Condition, DatasetConfig, FieldConfig, NormalizeConfig
from h5feed_server.config.nested_selection import nested_selection

VIEW_KEYS = (
    *("sample", "window", "stride", "window_pad", "crop", "crops_per_sample", "crop_stride"),
    *("crop_focus", "where", "shuffle_plan", "shuffle_buffer", "fields", "normalize"),
)
CODE_KEYS = "transform", "transform_args", "batch_transform", "batch_transform_args", "varying"
"""Only a private server takes these."""
_FIELD_KEYS = "select", "dtype"
_MOST_CONDITIONS = 64
_TYPE_NAME = re.compile(r"[<>=|]?[\w?]{1,16}")
"""NumPy reads only such a name, and none of the expressions that it also takes for types."""
_ASK_FOR_A_DATASET = "serve or open the files as another dataset"


class FieldCondition(NamedTuple):
    """One entry of a `where`, with the field's table as it was when the entry was given."""

    name: str
    field: FieldConfig
    condition: Condition


class ViewConfig(NamedTuple):
    """A dataset's table after some views. Its `where` is still the dataset's own."""

    config: DatasetConfig
    conditions: tuple[FieldCondition, ...] = ()
    """Those that the views have added."""


class StoredForm(NamedTuple):
    """What a sample of a field is without `select`, `crop` and `dtype`."""

    shape: tuple[int | None, ...] | None
    """None on an axis that varies among the items, and as a whole for a ragged field."""
    dtypes: tuple[DType, ...]
    """The types that its numbers are stored in. Empty where it cannot be cast."""


class ViewRules:
    """What the clients of one dataset may make of it."""

    def __init__(
        self,
        config: DatasetConfig,
        trusted: bool,
        forms_of: Callable[[DatasetConfig, Iterable[str]], Mapping[str, StoredForm]],
    ) -> None:
        """`config` names all its fields. A trusted client has given that config itself."""
        self._fields, self._forms_of = dict(config.fields or {}), forms_of
        self._config, self._trusted = config, trusted
        self._exposed = set(config.expose if config.runs_code and not trusted else self._fields)

    def apply(self, view: ViewConfig, keys: Mapping[str, Any]) -> ViewConfig:
        old = view.config
        if not self._trusted and (code := [key for key in keys if key in CODE_KEYS]):
            raise ConfigError(
                f"a daemon runs no client's code, so a view cannot set {code[0]}; set it in the "
                "daemon's config, give the loader a map=, or use h5feed.open"
            )
        _check_keys(keys, VIEW_KEYS + CODE_KEYS * self._trusted, "a view")
        fields, wanted = old.fields or {}, _field_tables(keys.get("fields"))
        named = [*wanted, *_names_in(keys.get("where")), *_focused_field(keys.get("crop_focus"))]
        for name in named:
            self.check_named(name, fields)
        kept = {name: fields[name] for name in wanted or fields}
        changes = with_removals(keys, msgspec.structs.asdict(old))
        new = changed(old, changes | {"fields": self._cropped(old, keys, kept)})
        conditions = view.conditions
        if "where" in keys:
            conditions = self._conditions(view, keys["where"] is None, new.where or {})
        self._check_rows(old, new, kept, conditions)
        narrowed = dict(new.fields or {})
        if names := [name for name, table in wanted.items() if table]:
            for name, form in self._forms_of(new, names).items():
                narrowed[name] = _narrowed(name, narrowed[name], wanted[name], form)
        new = msgspec.structs.replace(new, fields=narrowed, where=old.where)
        new = msgspec.structs.replace(new, normalize=_normalized(old, new))
        _check_normalized(new, wanted, keys.get("normalize") or {})
        self._check_inputs(old, new)
        return ViewConfig(new, conditions)

    def check_named(self, name: str, fields: Collection[str]) -> None:
        """A hidden field gets the same answer as one that does not exist."""
        known = [name for name in fields if name in self._exposed]
        if name in known:
            return
        if self._exposed == self._fields.keys():
            raise ConfigError(f"there is no field {quoted(name)}; {suggestion(name, known)}")
        raise ConfigError(
            f"{quoted(name)} is not among the exposed fields, which are {listing(known)}; the "
            "dataset's code may redact its inputs, so the daemon's config must list the field, as "
            f"in expose = [{quoted(name)}]"
        )

    def _cropped(
        self, old: DatasetConfig, keys: Mapping[str, Any], fields: dict[str, FieldConfig]
    ) -> dict[str, FieldConfig]:
        """The fields have the dataset's `crop_axes` and `crop_scale` wherever there is a crop."""
        cropped = keys.get("crop", old.crop) is not None
        tables = {name: self._fields[name] if cropped else FieldConfig() for name in fields}
        return {
            name: msgspec.structs.replace(
                field, crop_axes=tables[name].crop_axes, crop_scale=tables[name].crop_scale
            )
            for name, field in fields.items()
        }

    def _conditions(
        self, view: ViewConfig, removes: bool, given: Mapping[str, Condition]
    ) -> tuple[FieldCondition, ...]:
        if removes:
            if self._config.where and not view.conditions:
                raise ConfigError(f"the dataset's own where stays in a view; {_ASK_FOR_A_DATASET}")
            return ()
        fields = view.config.fields or {}
        for name in filter(lambda name: fields[name].decode, given):
            raise ConfigError(f"{quoted(name)} holds images, which where cannot test; name another")
        added = (FieldCondition(name, fields[name], wanted) for name, wanted in given.items())
        if len(conditions := (*view.conditions, *added)) > _MOST_CONDITIONS:
            raise ConfigError(f"a view may have {_MOST_CONDITIONS} conditions; remove some")
        return conditions

    def _check_rows(
        self,
        old: DatasetConfig,
        new: DatasetConfig,
        fields: Mapping[str, FieldConfig],
        conditions: tuple[FieldCondition, ...],
    ) -> None:
        """Refuses other samples where those would reach other rows, or give a select other axes."""
        base = self._config
        if new.window_pad != old.window_pad and max(new.window_pad) >= (new.window or 1):
            raise ConfigError("a view's window_pad must be shorter than its window; lower it")
        if base.stride > (base.window or 1) and not _within_the_windows(base, new):
            raise ConfigError(
                f"the dataset's stride of {base.stride} leaves rows out, and this view would reach "
                "them; take a multiple of that stride and no longer window, or "
                + _ASK_FOR_A_DATASET
            )
        used = [*fields.items(), *((condition.name, condition.field) for condition in conditions)]
        focused = [new.crop_focus.field] if new.crop_focus else []
        used += [(name, self._fields[name]) for name in (*(base.where or ()), *focused)]
        for name, field in used if _cuts_rows_anew(old, new) else ():
            if field.select is not None and field.has_rows:
                raise ConfigError(
                    f"{quoted(name)} has select = {quoted(field.select[:80])}, which would take "
                    "other values under another sample, window, window_pad or stride; set those "
                    f"before a view's select, leave the field out, or {_ASK_FOR_A_DATASET}"
                )

    def _check_inputs(self, old: DatasetConfig, new: DatasetConfig) -> None:
        """Code that redacts relies on the form of its inputs, which stays while any is hidden."""
        hidden = (new.fields or {}).keys() - self._exposed
        tiles_move = old.crop_stride and new.crop_stride != old.crop_stride
        cropped_anew = (new.transform or new.batch_transform) and (
            new.crop != old.crop or tiles_move
        )
        scaled_anew = new.batch_transform and new.normalize != old.normalize
        if hidden and (cropped_anew or scaled_anew or _cuts_rows_anew(old, new)):
            raise ConfigError(
                "this view would change what the dataset's code is given, and that code may "
                "redact it; the daemon's config must list all the dataset's fields in expose"
            )


def _normalized(old: DatasetConfig, new: DatasetConfig) -> dict[str, NormalizeConfig] | None:
    """A view adds to the entries so far, of which it drops those of the fields that it drops."""
    if new.normalize is None:
        return None
    dropped = () if new.transform or new.prepare else (old.fields or {}).keys() - (new.fields or {})
    earlier = old.normalize or {}
    entries = (earlier | new.normalize).items()
    return {name: one for name, one in entries if name not in dropped or one != earlier.get(name)}


def _check_normalized(
    config: DatasetConfig, tables: Mapping[str, Mapping[str, Any]], given: Collection[str]
) -> None:
    """A view's `select` and `dtype` come before `normalize`, though they are written after it."""
    for name, entry in (config.normalize or {}).items():
        table = {} if name in given else tables.get(name, {})
        if "dtype" in table or ("select" in table and math.prod(entry.shape) > 1):
            raise ConfigError(
                f"{quoted(name)} is normalized, which decides its type and goes by its stored "
                "places; take this view first and normalize that, or give normalize here anew"
            )


def _check_keys(keys: Mapping[str, Any], known: tuple[str, ...], owner: str) -> None:
    for key in keys:
        if key in {*DatasetConfig.__struct_fields__, *FieldConfig.__struct_fields__} - {*known}:
            raise ConfigError(
                f"{owner} cannot set {key}, but only {', '.join(known)}; for anything else, "
                + _ASK_FOR_A_DATASET
            )
        if key not in known:
            raise ConfigError(
                f"{owner} has no key {quoted(key)[:80]}; {suggestion(str(key), known)}"
            )


def _field_tables(fields: object) -> dict[str, dict[str, Any]]:
    """By name, the keys for each field that is kept. Empty where the fields stay as they are."""
    if fields is None:
        return {}
    fields = [fields] if isinstance(fields, str) else fields
    if isinstance(fields, list) and all(isinstance(name, str) for name in fields):
        fields = {name: {} for name in fields}
    if not (fields and isinstance(fields, dict) and all(type(t) is dict for t in fields.values())):
        raise ConfigError(
            'a view\'s fields are some of the dataset\'s, by name: write ["x", "y"], or '
            '{"x": {"select": "0:2", "dtype": "float32"}, "y": {}}'
        )
    for table in fields.values():
        _check_keys(table, _FIELD_KEYS, "a view's field")
        if None in table.values():
            raise ConfigError("a field's select and dtype cannot be removed; leave the key out")
    return {str(name): table for name, table in fields.items()}


def _names_in(where: object) -> list[str]:
    return list(map(str, where)) if isinstance(where, dict) else []


def _focused_field(focus: object) -> list[str]:
    return [str(focus["field"])] if isinstance(focus, dict) and "field" in focus else []


def _cuts_rows_anew(old: DatasetConfig, new: DatasetConfig) -> bool:
    """Whether the new samples are anything but rows, or windows that the old ones include."""
    if (old.sample, old.window, old.window_pad) != (new.sample, new.window, new.window_pad):
        return True
    return bool(old.window and new.stride % old.stride) or old.window_across != new.window_across


def _within_the_windows(old: DatasetConfig, new: DatasetConfig) -> bool:
    """Whether each new sample begins where an old one does, and is no longer."""
    aligned = not new.stride % old.stride and new.window_across == old.window_across
    same_start = aligned and (new.sample, new.window_pad) == (old.sample, old.window_pad)
    return same_start and (new.window or 1) <= (old.window or 1)


def _narrowed(
    name: str, field: FieldConfig, table: Mapping[str, Any], form: StoredForm
) -> FieldConfig:
    given: dict[str, Any] = {key: str(value) for key, value in table.items()}
    try:
        if field.decode:
            raise ValueError("select and dtype would apply to its encoded bytes; remove them")
        if "dtype" in given and not _TYPE_NAME.fullmatch(given["dtype"]):
            raise ValueError('dtype is not the name of a type; write for example "float32"')
        FieldConfig(select=given.get("select"), dtype=given.get("dtype"))  # This checks both.
        if "select" in given and field.select is not None:
            given["select"] = nested_selection(field.select, given["select"], form.shape)
        if "dtype" in given:
            given["dtype"] = _cast(field, given["dtype"], form)
        return FieldConfig(**msgspec.structs.asdict(field) | given)
    except ValueError as error:
        raise ConfigError(f"the field {quoted(name)}: {error}") from None


def _cast(field: FieldConfig, dtype: str, form: StoredForm) -> str:
    """Values are cast once, from the stored type, so a second cast must not undo a lossy first."""
    wanted = np.dtype(dtype)
    if not form.dtypes:
        raise ValueError("it does not hold plain numbers; remove dtype")
    served = np.dtype(field.dtype or wanted)
    rounder = wanted.kind == served.kind == "f" and wanted.itemsize < served.itemsize
    exact = all(np.can_cast(stored, served) for stored in form.dtypes)
    if not (wanted == served or rounder or exact):
        raise ValueError(
            f"it is already cast to {served}, which drops some of what is stored, and another "
            "dtype would bring that back; remove dtype, and cast the batch"
        )
    return wanted.name
