"""Runs a dataset's transform on each sample, and holds its results to the first sample's form."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from h5feed_protocol import dtypes
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.messages import FieldInfo
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import listing, printable, quoted
from h5feed_server.catalog.fields import can_pad
from h5feed_server.catalog.model import Catalog
from h5feed_server.columns import pick
from h5feed_server.index.encodings import plain
from h5feed_server.index.model import HANDLE
from h5feed_server.plan.samples import Samples
from h5feed_server.usage import meter
from h5feed_server.workers import importing
from h5feed_server.workers.user_code import CodeSnapshot


class _Misfit(Exception):
    """What is wrong with a result, worded to follow "the transform"."""


class Transformer:
    """One dataset's transform in one process, for all of that dataset's clients."""

    def __init__(
        self,
        catalog: Catalog,
        snapshot: CodeSnapshot | None = None,
        progress: Indices | None = None,
    ) -> None:
        """While a sample is in the transform, `progress[0]` is its number plus one, and else 0."""
        assert catalog.transform
        self._catalog = catalog
        self._loaded = importing.LoadedTransform(catalog.transform, snapshot)
        self._progress = np.zeros(1, np.int64) if progress is None else progress
        self._fields = {field.name: field for field in catalog.fields}

    def take_snapshot(self) -> CodeSnapshot:
        return self._loaded.take_snapshot()

    def describe(self, batch: dict[str, Any], samples: Samples) -> list[FieldInfo]:
        """The fields that the one sample of a batch turns into."""
        infos: list[FieldInfo] = []
        self._each(batch, samples, lambda result: infos.extend(self._infos(result)))
        return infos

    def apply(
        self,
        batch: dict[str, Any],
        samples: Samples,
        infos: list[FieldInfo],
    ) -> dict[str, Any]:
        added = {f"{name}_shape" for name, f in self._fields.items() if f.pad_value is not None}
        names = {info.name for info in infos}
        wanted = [
            (info, None if info.dtype is None else dtypes.rebuild(info.dtype))
            for info in infos
            if not (info.name in added and info.name.removesuffix("_shape") in names)
        ]
        results: dict[str, Any] = {info.name: [] for info, _ in wanted}

        def keep(result: Mapping[str, Any]) -> None:
            for info, dtype in wanted:
                results[info.name].append(self._checked(info, dtype, result))

        self._each(batch, samples, keep)
        return results

    def _each(
        self,
        batch: dict[str, Any],
        samples: Samples,
        use: Callable[[Mapping[str, Any]], None],
    ) -> None:
        assert samples.keys is not None
        function, items = self._function(), self._catalog.items
        began = time.perf_counter()
        for at, (index, key) in enumerate(
            zip(samples.index.tolist(), samples.keys.tolist(), strict=True)
        ):
            item = pick(samples.item, at)
            sample = {name: values[at] for name, values in batch.items()}
            sample |= {"_index": index, "_item": item, "_row": pick(samples.row, at)}
            sample |= {"_file": items.file_name(item), "_path": items.item_path(item)}
            if samples.origin:
                sample["_origin"] = np.array([axis[at] for axis in samples.origin])
            self._progress[0] = index + 1
            try:
                result = function(sample, np.random.Generator(np.random.PCG64(key)))
                if not isinstance(result, Mapping):
                    raise _Misfit(f"returned a {type(result).__name__}; it must return a dict")
                use(result)
            except (Exception, SystemExit) as error:
                what = str(error) if isinstance(error, _Misfit) else f"raised:\n{_trace(error)}"
                where = f"on sample {index}, from {items.item_place(item)}"
                raise DataError(f"{self._catalog.name}: {where}, the transform {what}") from None
            finally:
                self._progress[0] = 0
        meter.now.transform += time.perf_counter() - began

    def _function(self) -> importing.Function:
        transform = self._catalog.transform
        assert transform
        failed = f"{self._catalog.name}: the transform {quoted(transform.target)} cannot be loaded"
        try:
            return self._loaded.function()
        except importing.UnfitTransform as error:
            raise ConfigError(f"{failed}: {error}") from None
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"{failed}: {type(error).__name__}: {printable(error)}; its module must be "
                f"installed or lie in {listing(transform.search_path, 3)}"
            ) from None

    def _infos(self, result: Mapping[str, Any]) -> Iterator[FieldInfo]:
        names = [name for name in result if not str(name).startswith("_") or name in self._fields]
        if not names or not all(isinstance(name, str) for name in names):
            raise _Misfit("must return a dict of at least one field, with strings as keys")
        for name in names:
            value, field = self._value(name, result[name]), self._fields.get(name)
            leaf, shape = _leaf(value)
            if isinstance(leaf, str):
                yield FieldInfo(name, shape, None, True)
                continue
            padding = field.pad_value if field else None
            varies = bool(
                field and (field.ragged or field.variable) and not field.text and leaf.ndim
            )
            listed = varies and padding is None
            # Codes that come back under their field's name, and as integers, are still its codes.
            categories = field.categories if field and leaf.dtype.kind in "iu" else None
            yield FieldInfo(
                name, shape + leaf.shape, dtypes.describe(leaf.dtype), listed, categories
            )
            if padding is not None:
                if not can_pad(padding, leaf.dtype) or f"{name}_shape" in result:
                    raise _Misfit(
                        f"returned {quoted(name)} as {leaf.dtype}, which must hold pad_value "
                        f"{padding}, and h5feed alone may add {name}_shape"
                    )
                yield FieldInfo(f"{name}_shape", (leaf.ndim,), HANDLE.str)

    def _checked(
        self, info: FieldInfo, dtype: dtypes.DType | None, result: Mapping[str, Any]
    ) -> Any:
        if info.name not in result:
            raise _Misfit(f"returned no {quoted(info.name)}, as it did for the first sample")
        value, field = self._value(info.name, result[info.name]), self._fields.get(info.name)
        leaf, shape = _leaf(value)
        if isinstance(leaf, str) or dtype is None:
            if isinstance(leaf, str) and dtype is None:
                return value
            if dtype is None and not leaf.size:
                return []
        elif leaf.dtype == dtype or leaf.dtype.kind == dtype.kind == "S":
            varies = info.listed or (field and field.pad_value is not None)
            shape += leaf.shape
            if shape == info.shape or (varies and len(shape) == len(info.shape)):
                return value
            raise _Misfit(
                f"returned {quoted(info.name)} in the shape {shape}, but in {info.shape} for the "
                "first sample; return one shape, or give the field of that name a pad_value"
            )
        found = "text" if isinstance(leaf, str) else leaf.dtype
        raise _Misfit(
            f"returned {quoted(info.name)} as {found}, but as {dtype or 'text'} for the first "
            "sample; return one type"
        )

    def _value(self, name: str, value: Any) -> Any:
        """A string or an array in native order, or nested lists of these where a field has such."""
        if isinstance(value, str):
            return value
        field = self._fields.get(name)
        if field and field.nested and _is_nested(value):
            return [self._value(name, entry) for entry in value]
        array = np.asarray(value)
        if array.dtype.kind == "U":
            return array.tolist()
        if array.dtype.hasobject:
            raise _Misfit(f"returned {quoted(name)} as objects; return arrays, numbers or strings")
        # The result is copied, since a transform may fill the same array for every sample.
        if array.dtype.names is None:
            return array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
        copy = np.zeros(array.shape, plain(array.dtype).newbyteorder("="))  # The gaps are zeros.
        copy[...] = array
        return copy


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


def _trace(error: BaseException) -> str:
    """The traceback from the transform's own frame on."""
    frames = error.__traceback__.tb_next if error.__traceback__ else None
    text = "".join(traceback.format_exception(type(error), error, frames))
    return "\n".join(map(printable, text.splitlines()))
