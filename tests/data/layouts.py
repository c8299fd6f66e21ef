"""Seeded datasets that combine the options of the dataset and field tables."""

import h5py
import numpy as np

from tests.data.arrays import one_of, random_storage

_FILTERS = [{}, {}, {"compression": "gzip"}, {"compression": "gzip", "shuffle": True}]
_FILTERS += [{"compression": "lzf"}]
_TYPES = ["u1", "<i2", ">i4", "<f4", ">f8", "<i8"]


def write_random_layout(seed, folder):
    """The keys of a dataset whose files have been written."""
    return _Layout(np.random.default_rng(seed), folder / str(seed)).keys


class _Layout:
    def __init__(self, rng, stem):
        self._rng, self._stem = rng, stem
        files, items = one_of(rng, [1, 1, 2, 3]), one_of(rng, [0, 1, 2, 4])
        self._paths = [f"/data/item_{number}" for number in range(items)] or ["/"]
        self.keys = {"files": self._files("own", files), "items": self._paths, "fields": {}}
        self._by_item = self._chance(0.25)
        self._rows = self._lengths(1, one_of(rng, [4, 12, 40]), 0.7)
        if self._rows.size > 1 and self._chance(0.2):
            self._rows = self._rows.copy()
            self._rows.flat[rng.integers(self._rows.size)] = 0
        for path in self.keys["files"]:
            with h5py.File(path, "w") as file:
                for item in self._paths:
                    file.require_group(item)
        self._sampling()
        self._cropping()
        for number in range(rng.integers(1, 4)):
            self._array_field(f"f{number}", leading=not number)
        if self._chance(0.3):
            self._attribute_field()

    def _chance(self, probability):
        return self._rng.random() < probability

    def _between(self, low, high):
        return int(self._rng.integers(low, high + 1))

    def _files(self, name, count):
        return [f"{self._stem}-{name}-{number}.h5" for number in range(count)]

    def _lengths(self, low, high, varying):
        """One for each item of each file."""
        shape = len(self.keys["files"]), len(self._paths)
        lengths = self._rng.integers(low, high + 1, shape if self._chance(varying) else None)
        return np.broadcast_to(lengths, shape)

    def _sampling(self):
        if self._by_item:
            self.keys["sample"] = "item"
            return
        if self._chance(0.5):
            self.keys["window"] = self._between(1, min(self._rows.max(), 6))
            if self._chance(0.5):
                self.keys["window_pad"] = [self._between(0, 4), self._between(0, 4)]
        if self._chance(0.3):
            self.keys["stride"] = self._between(1, 5)

    def _cropping(self):
        self._cropped = []
        if self._chance(0.6):
            return
        crop = self.keys["crop"] = [self._between(1, 4) for _ in range(self._between(1, 3))]
        self._cropped = [self._lengths(extent, extent + 5, 0.4) for extent in crop]
        if self._chance(0.4):
            self.keys["crop_stride"] = [self._between(max(n - 1, 1), n) for n in crop]
        elif self._chance(0.5):
            self.keys["crops_per_sample"] = self._between(1, 4)

    def _array_field(self, name, leading):
        rng, field = self._rng, {"path": name}
        self.keys["fields"][name] = field
        static = not leading and self._chance(0.25)
        has_rows = not (static or self._by_item)
        cropped = self._cropped if leading or self._chance(0.5) else []
        axes = [self._free_axis() for _ in range(self._between(0, 2 if cropped else 3))]
        axes += [self._cropped_axis(extents, number) for number, extents in enumerate(cropped)]
        if self._chance(0.3):
            axes = [axes[at] for at in rng.permutation(len(axes))]
        windowed = has_rows and "window" in self.keys
        window = [(np.array(self.keys["window"]), None, None)] if windowed else []
        self._select(field, window + axes, bool(cropped))
        extents = [lengths for lengths, _, _ in axes]
        if has_rows:
            axis = self._between(0, len(extents)) if self._chance(0.3) else 0
            extents.insert(axis, self._rows)
            field |= {"axis": axis - one_of(rng, [0, len(extents)])} if axis else {}
        field |= {"static": True} if static else {}
        field |= {"column": "b"} if self._chance(0.15) else {}
        field |= {"dtype": one_of(rng, ["float32", "int64"])} if self._chance(0.3) else {}
        field |= {"pad_value": 111} if self._chance(0.3) else {}
        field |= {"files": self._files(name, len(self._rows))} if self._chance(0.15) else {}
        field |= {"path": f"/{name}"} if static and not cropped and self._chance(0.5) else {}
        self._write(field, extents)
        if leading and self._chance(0.3):
            twin = self.keys["fields"]["twin"] = {k: v for k, v in field.items() if k != "select"}
            twin.pop("crop_axes", None)
            self._select(twin, [(n, None, None) for n, _, _ in window + axes], False)

    def _free_axis(self):
        """Its lengths, the term that `select` must have for it, and which of the crop's it is."""
        return self._lengths(one_of(self._rng, [0, 1, 1, 2, 2, 2, 2]), 7, 0.25), None, None

    def _cropped_axis(self, extents, number):
        choices = [(extents, ":")] * 4 + [(extents, "::-1"), (extents + 3, "1:-2")]
        return (*one_of(self._rng, [*choices, (extents * 2, "::2"), (extents * 2, "::-2")]), number)

    def _select(self, field, axes, cropped):
        selecting = self._chance(0.5)
        terms, listed = [], False
        for lengths, term, _ in axes:
            terms.append(term or (self._term(int(lengths.min()), listed) if selecting else ":"))
            listed |= terms[-1].startswith("[")
        kept = [axis for axis, term in zip(axes, terms, strict=True) if ":" in term or "[" in term]
        advanced = [at for at, term in enumerate(terms) if ":" not in term]
        if listed and advanced[-1] - advanced[0] >= len(advanced):
            moved = sum(":" in term for term in terms[: [t[0] for t in terms].index("[")])
            kept.insert(0, kept.pop(moved))
        order = [number for _, _, number in kept]
        if self._cropped:
            axes = [order.index(number) for number in range(len(self._cropped) * cropped)]
            if axes != list(range(len(order)))[-len(self._cropped) :] or self._chance(0.2):
                field["crop_axes"] = [axis - one_of(self._rng, [0, len(order)]) for axis in axes]
        while terms and terms[-1] == ":" and self._chance(0.8):
            terms.pop()
        if len(terms) == len(axes) and terms[:1] == [":"] and not self._cropped:
            terms[0] = "..."
        if terms:
            field["select"] = ", ".join(terms)

    def _term(self, length, listed):
        kind = self._rng.random()
        if length and kind < 0.2:
            return str(self._between(-length, length - 1))
        if length and kind < 0.45 and not listed:
            return str(self._rng.integers(-length, length, self._between(1, 4)).tolist())
        bounds = [self._between(-length - 1, length + 1) if self._chance(0.3) else "" for _ in "ab"]
        return ":".join(map(str, [*bounds, one_of(self._rng, ["", "", 1, 2, 3, -1, -2])]))

    def _write(self, field, extents):
        rng, dtype = self._rng, one_of(self._rng, _TYPES)
        constant = bool(extents) and np.ptp(extents[-1]) == 0 and extents[-1].min() > 0
        inner = constant and self._chance(0.15)
        text = not {"column", "dtype", "pad_value"} & set(field) and self._chance(0.08)
        storage = self._between(0, 2**32) if self._chance(0.6) else None
        for number, path in enumerate(field.get("files", self.keys["files"])):
            with h5py.File(path, "a") as file:
                for at, item in enumerate(self._paths):
                    group = file.require_group(item)
                    if field["path"] in group:
                        continue
                    shape = tuple(int(lengths[number, at]) for lengths in extents)
                    dtype = one_of(rng, _TYPES) if "dtype" in field else dtype
                    values = rng.integers(100, size=shape).astype(dtype)
                    element = np.dtype((dtype, shape[-1:]) if inner else dtype)
                    if text:
                        values = values.astype(str).astype(object)
                        element = h5py.string_dtype()
                    elif inner:
                        shape = shape[:-1]
                    if "column" in field:
                        element = np.dtype([("a", "u1"), ("b", element), ("c", "<i2")])
                        values, column = np.ones(shape, element), values
                        values["b"] = column
                    chooser = rng if storage is None else np.random.default_rng(storage)
                    options = random_storage(chooser, shape, element, _FILTERS)
                    array = group.create_dataset(field["path"], shape, element, **options)
                    if values.size:
                        array[...] = values

    def _attribute_field(self):
        field = self.keys["fields"]["label"] = {"attr": "label"}
        kind = one_of(self._rng, ["number", "text", "array", "texts"])
        lengths = self._lengths(2, 4, 0.5)
        field |= {"select": one_of(self._rng, ["1", "::-1"])} if kind in ("array", "texts") else {}
        field |= {"dtype": "float32"} if kind == "number" and self._chance(0.5) else {}
        for number, path in enumerate(self.keys["files"]):
            with h5py.File(path, "a") as file:
                for at, item in enumerate(self._paths):
                    numbers = self._rng.integers(1000, size=lengths[number, at])
                    texts = numbers.astype(str).tolist()
                    values = {"number": numbers[0], "text": texts[0], "array": numbers}
                    file[item].attrs["label"] = values.get(kind, texts)
