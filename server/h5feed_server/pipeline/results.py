"""Describes the first sample's results, holds all later ones to that form, and writes them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from h5feed_protocol import dtypes
from h5feed_protocol.columns import CSR_PARTS
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.text import listing, quoted
from h5feed_server.casts import can_hold
from h5feed_server.catalog.model import Catalog, ResolvedField
from h5feed_server.index.encodings import plain
from h5feed_server.index.model import HANDLE
from h5feed_server.pipeline.normalizing import Normalizer
from h5feed_server.pipeline.user_function import Misfit, members_of
from h5feed_server.pipeline.writer import ColumnWriter
from h5feed_server.plan import results
from h5feed_server.plan.outputs import field_infos, packed_padding

_MOST_DEPTH = 32


class _Expected(NamedTuple):
    """One value that each result must have."""

    info: FieldInfo
    dtype: dtypes.DType | None
    field: ResolvedField | None
    normalizer: Normalizer | None


class ResultWriter:
    """Takes the results of one task's samples."""

    def __init__(
        self,
        catalog: Catalog,
        infos: list[FieldInfo],
        columns: Mapping[str, NDArray[Any]],
        writer: ColumnWriter,
        normalizers: Mapping[str, Normalizer],
    ) -> None:
        """Results go straight to these columns. All others wait in lists, for the writer."""
        self._catalog, self._writer = catalog, writer
        self._pad_values = results.pad_values(catalog, infos)
        added = {f"{name}_shape" for name in self._pad_values}
        fields = {field.name: field for field in catalog.fields}
        self._targets: list[tuple[_Expected, Any]] = []
        for info in (info for info in infos if info.name not in added):
            dtype = None if info.dtype is None else dtypes.rebuild(info.dtype)
            expected = _Expected(info, dtype, fields.get(info.name), normalizers.get(info.name))
            self._targets.append((expected, columns.get(info.name, [])))
        self._matrices = [
            info.name[:-5] for info in infos if info.width and info.name[-5:] == "_data"
        ]
        self._rows: dict[str, int] = {}

    def write(self, at: int, result: Mapping[str, Any]) -> None:
        for name in self._matrices:
            self._check_matrix(name, result)
        for expected, target in self._targets:
            value = _found(result, expected.info)
            if type(target) is list:
                # A transform may fill the same array for every sample.
                value = self._checked(expected, value, copy=bool(self._catalog.transform))
                target.append(self._writer.held(value, _size_of(value)))
                continue
            fits = isinstance(value, np.ndarray | np.generic) and value.shape == expected.info.shape
            normalizer = expected.normalizer
            if fits and not normalizer and value.dtype == expected.dtype:
                target[at] = value
            elif (
                fits
                and normalizer
                and normalizer.of(value.shape, value.dtype).dtype == target.dtype
            ):
                normalizer.write(np.asarray(value), target[at : at + 1])
            else:
                target[at] = self._checked(expected, value, copy=False)

    def finish(self) -> None:
        """Writes the columns whose size was not known ahead."""
        lists = {
            expected.info.name: (expected.info, to)
            for expected, to in self._targets
            if type(to) is list
        }
        for name in self._matrices:
            data, indices, pointers = (lists.pop(f"{name}_{part}")[1] for part in CSR_PARTS)
            ends = np.cumsum(np.append(0, np.diff(pointers)), dtype=indices[0].dtype)
            self._writer.csr(name, [np.concatenate(data), np.concatenate(indices), ends])
        for name, (info, values) in lists.items():
            self._writer.result(info, values, self._pad_values.get(name))

    def _check_matrix(self, name: str, result: Mapping[str, Any]) -> None:
        data, indices, pointers = (
            np.asarray(result.get(f"{name}_{part}", ())) for part in CSR_PARTS
        )
        rows = self._rows.setdefault(name, len(pointers))
        if (
            len(data) != len(indices)
            or not 0 < len(pointers) == rows
            or ((pointers[0], pointers[-1]) != (0, len(data)) or (np.diff(pointers) < 0).any())
        ):
            raise Misfit(
                f"returned the arrays of the sparse {quoted(name)} at odds with each other; give "
                f"it an index for each value, and let {name}_indptr rise from 0 to their number"
            )

    def _checked(self, expected: _Expected, value: Any, copy: bool) -> Any:
        info, dtype, field, normalizer = expected
        returned = plain_value(info.name, value, field, copy and not normalizer)
        value = normalizer.applied(returned) if normalizer else returned
        leaf, shape = _leaf(value)
        if isinstance(leaf, str) or dtype is None:
            if isinstance(leaf, str) and dtype is None:
                return value
            if dtype is None and not leaf.size:
                return []
            if info.listed and isinstance(value, list) and not value:
                return value  # A sample may have no runs of a ragged field.
        elif leaf.dtype != dtype and _holds_csr_positions(info, leaf, dtype):
            return leaf.astype(dtype)
        elif leaf.dtype == dtype or leaf.dtype.kind == dtype.kind == "S":
            if leaf.dtype != dtype and not (self._catalog.transform or self._catalog.prepare):
                value = np.asarray(value, dtype)  # A string that stands alone has lost its width.
            shape += leaf.shape
            varies = info.listed or info.width or info.name in self._pad_values
            if shape == info.shape or (varies and len(shape) == len(info.shape)):
                return value
            raise Misfit(
                f"returned {quoted(info.name)} in the shape {shape}, but in {info.shape} for the "
                f"first sample; {self._remedy('one number of axes' if varies else None)}"
            )
        found = "text" if isinstance(leaf, str) else leaf.dtype
        if normalizer:
            # The first sample's own type is not kept, but only what normalize made of it.
            raise Misfit(
                f"returned {quoted(info.name)} as {_leaf(returned)[0].dtype}, which normalize "
                f"makes {found}, but it made the first sample {dtype}; {self._remedy('one type')}"
            )
        raise Misfit(
            f"returned {quoted(info.name)} as {found}, but as {dtype or 'text'} for the first "
            f"sample; {self._remedy('one type')}"
        )

    def _remedy(self, required: str | None) -> str:
        """`required` is what even a result that varies must keep to."""
        catalog = self._catalog
        if not (catalog.transform or catalog.prepare):
            return 'give it a color other than "raw", or convert it in prepare'
        if required:
            return f"return {required}"
        padded = ", or give the field of that name a pad_value" * results.follows_fields(catalog)
        return f"return one shape, or name it in varying{padded}"


def describe_result(catalog: Catalog, result: Mapping[str, Any]) -> list[FieldInfo]:
    fields = {field.name: field for field in catalog.fields}
    kept = {key: member for key, member in result.items() if key in fields or str(key)[:1] != "_"}
    leaves = list(leaves_in_dicts(kept, ()))
    if not leaves:
        raise Misfit("must return a dict of at least one field, with strings as keys")
    names = ["/".join(path) for path, _ in leaves]
    if twice := [name for name in names if "/" in name and names.count(name) > 1]:
        raise Misfit(f"returned {quoted(twice[0])} as a key and within a dict; rename one")
    for entry in catalog.config.varying or ():
        if not any(f"{name}/".startswith(f"{entry}/") for name in names):
            raise Misfit(f"returned no {quoted(entry)}; in varying, name some of {listing(names)}")
    # A sparse field stays one if all three of its arrays come back.
    sparse = {info.name: info for info in field_infos(catalog) if info.width}
    infos = []
    for name, (path, value) in zip(names, leaves, strict=True):
        inner, matrix = path if path[1:] else (), name.rpartition("_")[0]
        if name in sparse and all(f"{matrix}_{part}" in names for part in CSR_PARTS):
            dtype = np.asarray(value).dtype if name.endswith("_data") else None
            described = sparse[name].dtype if dtype is None else dtypes.describe(dtype)
            infos.append(msgspec.structs.replace(sparse[name], dtype=described))
            continue
        info = _described(catalog, name, inner, value, fields.get(name))
        padding = results.pad_value(catalog, name)
        if padding is None or info.dtype is None:
            infos.append(info)
            continue
        dtype = dtypes.rebuild(info.dtype)
        if not can_hold(padding, dtype) or f"{name}_shape" in names:
            raise Misfit(
                f"returned {quoted(name)} as {dtype}, which must hold pad_value {padding}, "
                f"and h5feed alone may add {name}_shape"
            )
        infos.append(msgspec.structs.replace(info, padding=packed_padding(padding, info.dtype)))
        beside = (*inner[:-1], f"{inner[-1]}_shape") if inner else ()
        infos.append(FieldInfo(f"{name}_shape", (len(info.shape),), HANDLE.str, path=beside))
    return infos


def varying_sizes(infos: list[FieldInfo], result: Mapping[str, Any]) -> dict[str, int]:
    """By name, the bytes that this result has of each array whose shape is not known ahead."""
    varying = (info for info in infos if None in info.shape and info.dtype is not None)
    values = {info.name: _found(result, info) for info in varying}
    return {name: np.asarray(_leaf(value)[0]).nbytes for name, value in values.items()}


def _described(
    catalog: Catalog, name: str, path: tuple[str, ...], value: Any, field: ResolvedField | None
) -> FieldInfo:
    leaf, lists = _leaf(plain_value(name, value, field, copy=False))
    if isinstance(leaf, str):
        return FieldInfo(name, (None,) * len(lists), None, True, path=path)
    shape: tuple[int | None, ...] = lists + leaf.shape
    padded = results.pad_value(catalog, name) is not None
    if results.follows_fields(catalog):
        varies = bool(field and (field.ragged or field.variable) and not field.text)
    else:
        varies = results.entry_in_varying(catalog, name) is not None
    if varies := (varies or padded) and bool(leaf.ndim):
        shape = (None,) * len(shape)
    listed = varies and not padded
    # Codes that come back under their field's name, and as integers, are still its codes.
    categories = field.categories if field and leaf.dtype.kind in "iu" else None
    info = FieldInfo(name, shape, dtypes.describe(leaf.dtype), listed, categories, path=path)
    # A result with its field's name and shape is taken to have its columns and its axes too.
    if field and not (field.image or field.ragged) and shape == field.shape:
        return msgspec.structs.replace(
            info, columns=field.columns, units=field.units or None, axes=field.dimensions
        )
    return info


def leaves_in_dicts(
    level: Mapping[Any, Any], outer: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value within nested dicts, and the keys that lead to it."""
    if not all(isinstance(key, str) for key in level):
        raise Misfit("must return a dict of at least one field, with strings as keys")
    if len(outer) > _MOST_DEPTH:
        raise Misfit(f"returned dicts that are nested more than {_MOST_DEPTH} deep; flatten them")
    for key, value in level.items():
        members = members_of(value)
        if members is None or (isinstance(value, tuple) and _is_one_array(value)):
            yield (*outer, str(key)), value
        else:
            yield from leaves_in_dicts(members, (*outer, str(key)))


def _is_one_array(members: tuple[Any, ...]) -> bool:
    try:
        return not np.asarray(members).dtype.hasobject
    except ValueError:
        return False


def _found(result: Mapping[str, Any], info: FieldInfo) -> Any:
    value: Any = result
    for key in info.path or (info.name,):
        members = value if type(value) is dict else members_of(value)
        if members is None or key not in members:
            raise Misfit(f"returned no {quoted(info.name)}, as it did for the first sample")
        value = members[key]
    return value


def plain_value(name: str, value: Any, field: ResolvedField | None, copy: bool) -> Any:
    """A string or an array in native order, or nested lists of these where a field has such."""
    if isinstance(value, str):
        return value
    if field and field.nested and not field.image and _is_nested(value):
        return [plain_value(name, entry, field, copy) for entry in value]
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return array.tolist()
    if array.dtype.hasobject:
        raise Misfit(f"returned {quoted(name)} as objects; return arrays, numbers or strings")
    if array.dtype.names is None:
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        return array.astype(native, copy=copy)
    clean = np.zeros(array.shape, plain(array.dtype).newbyteorder("="))  # The gaps are zeros.
    clean[...] = array
    return clean


def _holds_csr_positions(info: FieldInfo, array: NDArray[Any], dtype: dtypes.DType) -> bool:
    """Whether these are a sparse field's indices or pointers, and the field's type holds them."""
    if not info.width or info.name.endswith("_data") or array.ndim != 1:
        return False
    return array.dtype.kind in "iu" and np.array_equal(array, array.astype(dtype))


def _size_of(value: Any) -> int:
    if isinstance(value, list):
        return sum(map(_size_of, value))
    return len(value) if isinstance(value, str) else int(value.nbytes)


def _is_nested(value: Any) -> bool:
    """Whether these are lists of strings or arrays, and not of numbers that make one array."""
    leaf, shape = _leaf(value)
    return bool(shape) and (isinstance(leaf, str) or np.ndim(leaf) > 0)


def _leaf(value: Any) -> tuple[Any, tuple[int, ...]]:
    """The first string or array in nested lists, and their shape."""
    shape: tuple[int, ...] = ()
    while isinstance(value, list):
        value, shape = value[0] if value else "", (*shape, len(value))
    return value, shape
