"""What h5py and plain NumPy indexing say that a batch should hold."""

import itertools
import posixpath

import h5py
import hdf5plugin  # noqa: F401
import numpy as np


def read(array):
    """A whole h5py dataset, with variable-length strings as `str`."""
    values = array[...]
    if not (array.dtype.hasobject and h5py.check_string_dtype(array.dtype.base)):
        return values
    texts = [(one or b"").decode("utf-8", "surrogateescape") for one in values.flat]
    return np.array(texts, object).reshape(values.shape)


def assert_same(got, wanted, label=""):
    """Bit for bit, apart from the byte order and a compound's gaps."""
    if isinstance(wanted, str):
        assert type(got) is str and got == wanted, label
    elif isinstance(wanted, list) or wanted.dtype.hasobject:
        assert type(got) is list and len(got) == len(wanted), label
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other, label)
    else:
        assert got.dtype.isnative and got.flags.c_contiguous and got.flags.aligned, label
        assert got.shape == wanted.shape, f"{label}: {got.shape} is not {wanted.shape}"
        _assert_same_bits(got, wanted, label)


def _assert_same_bits(got, wanted, label):
    assert got.dtype.names == wanted.dtype.names, label
    for name in got.dtype.names or ():
        _assert_same_bits(got[name], wanted[name], label)
    if got.dtype.names is None:
        assert got.dtype == wanted.dtype.newbyteorder("="), f"{label}: {got.dtype}, {wanted.dtype}"
        assert got.tobytes() == wanted.astype(got.dtype).tobytes(), f"{label}: {got} {wanted}"


class Oracle:
    """A dataset's samples, one by one. `keys` has lists for files and items, tables for fields."""

    def __init__(self, keys, items=None):
        """`items` has each item's arrays by field, where they are not to be read from the files."""
        self._keys, self._fields = keys, keys["fields"]
        self._window, self._crop = keys.get("window"), keys.get("crop")
        self._pad = keys.get("window_pad", (0, 0))
        self._items = items or [
            {name: self._array(field, number, item) for name, field in self._fields.items()}
            for number in range(len(keys["files"]))
            for item in keys.get("items", ["/"])
        ]
        self.samples = [
            (item, row, origin)
            for item in range(len(self._items))
            for row in self._first_rows(item)
            if self._is_kept(item, row)
            for origin in self._origins(item, row)
        ]
        """Each one's item, first row and crop origin, which is None where it is random."""

    def check(self, batch):
        """The batch must have come with `meta=True`."""
        chosen = [self.samples[index] for index in batch["_index"]]
        assert [(item, row) for item, row, _ in chosen] == list(
            zip(batch["_item"], batch["_row"], strict=True)
        )
        origins = batch["_origin"].tolist() if self._crop else [()] * len(chosen)
        assert all(one[2] in (None, tuple(at)) for one, at in zip(chosen, origins, strict=True))
        wanted = {}
        for name in self._fields:
            pairs = zip(chosen, origins, strict=True)
            wanted |= self._column(name, [self._value(name, *one[:2], at) for one, at in pairs])
        if any(self._pad):
            rows = [self._window_in(item, row)[1:] for item, row, _ in chosen]
            wanted["window_mask"] = np.array([(at >= 0) & (at < count) for at, count in rows])
        assert {name for name in batch if not name.startswith("_")} == set(wanted)
        for name, values in wanted.items():
            assert_same(batch[name], values, name)

    def _array(self, field, number, item):
        with h5py.File(field.get("files", self._keys["files"])[number]) as file:
            found = file[posixpath.normpath(posixpath.join(item, field.get("path", ".")))]
            if "attr" in field:
                value = found.attrs[field["attr"]]
                return np.asarray(value, object if isinstance(value, str) else None)
            values = read(found)
        values = values[field["column"]] if "column" in field else values
        return np.moveaxis(values, field["axis"], 0) if "axis" in field else values

    def _has_rows(self, name):
        field = self._fields[name]
        return self._keys.get("sample") != "item" and not (field.get("static") or "attr" in field)

    def _rows(self, item):
        return next(len(one) for name, one in self._items[item].items() if self._has_rows(name))

    def _first_rows(self, item):
        if self._keys.get("sample") == "item":
            return [0]
        _, (before, *_), rows = self._window_in(item, 0)
        stop = rows + self._pad[1] - (self._window or 1) + 1
        every = range(-self._pad[0], stop, self._keys.get("stride", 1)) if rows else []
        own = range(before, before + self._rows(item))
        return [row - before for row in every if min(max(row, 0), rows - 1) in own]

    def _window_in(self, item, row):
        """The items that a window may reach, its rows among all of theirs, and their number."""
        items = range(len(self._items)) if self._keys.get("window_across") else [item]
        before = sum(self._rows(one) for one in items if one < item)
        return items, before + row + np.arange(self._window or 1), sum(map(self._rows, items))

    def _is_kept(self, item, row):
        for name, allowed in self._keys.get("where", {}).items():
            values = self._selected(name, item, row)
            if self._keys.get("window_across") and not self._has_rows(name):
                items, rows, count = self._window_in(item, row)
                each = [self._items[one][name] for one in items for _ in range(self._rows(one))]
                values = np.array(each)[np.clip(rows, 0, count - 1)]
            if not np.isin(values, allowed).all():
                return False
        return True

    def _origins(self, item, row):
        if "crop_stride" not in self._keys:
            return [None] * self._keys.get("crops_per_sample", 1)
        values = {name: self._selected(name, item, row) for name in self._fields}
        name = next(name for name in values if self._crop_axes(name, values[name].ndim))
        extents = [values[name].shape[axis] for axis in self._crop_axes(name, values[name].ndim)]
        axes = zip(extents, self._crop, self._keys["crop_stride"], strict=True)
        return itertools.product(*([*range(0, n - crop, step), n - crop] for n, crop, step in axes))

    def _crop_axes(self, name, rank):
        field = self._fields[name]
        if not self._crop or "attr" in field or rank < len(self._crop):
            return []
        return field.get("crop_axes", range(-len(self._crop), 0))

    def _selected(self, name, item, row):
        values = self._items[item][name]
        if self._has_rows(name) and self._keys.get("window_across"):
            row = self._window_in(item, row)[1][0]
            values = np.concatenate([one[name] for one in self._items])
        if self._has_rows(name) and not len(values):  # Only its shape is of interest.
            values = np.zeros((1, *values.shape[1:]), values.dtype)
        if self._has_rows(name) and self._window:
            values = values[np.clip(row + np.arange(self._window), 0, len(values) - 1)]
        elif self._has_rows(name):
            values = values[row, ...]
        if "select" not in self._fields[name]:
            return values
        terms = eval(f"np.s_[{self._fields[name]['select']},]")
        return values[terms if ... in terms else (*terms, ...)]

    def _value(self, name, item, row, origin):
        values, field = self._selected(name, item, row), self._fields[name]
        axes = self._crop_axes(name, values.ndim)
        for axis, start, extent in zip(axes, origin, self._crop or (), strict=False):
            assert start >= 0
            values = values.take(np.arange(start, start + extent), axis)
        if values.dtype.hasobject:
            return values.tolist()
        return values.astype(field["dtype"]) if "dtype" in field else values

    def _column(self, name, values):
        if "pad_value" in self._fields[name]:
            shapes = np.array([one.shape for one in values], np.int64)
            fill = self._fields[name]["pad_value"]
            padded = np.full((len(values), *shapes.max(axis=0)), fill, values[0].dtype)
            for at, one in enumerate(values):
                padded[(at, *map(slice, one.shape))] = one
            return {name: padded, f"{name}_shape": shapes}
        listed = self._items[0][name].dtype.hasobject or self._varies(name)
        return {name: values if listed else np.stack(values)}

    def _varies(self, name):
        shapes = set()
        for item in range(len(self._items)):
            shape = np.array(self._selected(name, item, 0).shape, int)
            shape[list(self._crop_axes(name, len(shape)))] = 0
            shapes.add(tuple(shape))
        return len(shapes) > 1
