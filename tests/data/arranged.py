"""Seeded datasets whose samples are made up first, and then stored in one of the public layouts."""

import csv

import h5py
import numpy as np
import scipy.sparse

from tests.data.arrays import one_of, random_storage
from tests.data.oracle import Oracle

_FILTERS = [{}, {"compression": "gzip"}, {"compression": "gzip"}, {"compression": "lzf"}]
_LABELS = ["ant", "bee", "cat", "dog"]
_WIDTH = 6


class Arrangement:
    """`keys` describes the files that have been written, and `check` knows their samples."""

    def __init__(self, seed, folder):
        rng = self._rng = np.random.default_rng(seed)
        self._stem, self._cut = folder / f"a{seed}", one_of(rng, [None, "segments", "item_axis"])
        files = [f"{self._stem}-{number}.h5" for number in range(self._between(1, 3))]
        names = [f"m{number}" for number in range(self._between(1, 3))]
        self.keys = {"files": files, "items": "/data/*", "fields": {}}
        self._matches = [(file, name) for file in files for name in names]
        self._rows = [self._rows_of_items(first=not at) for at in range(len(self._matches))]
        self._items = [{} for rows in self._rows for _ in rows]
        self._plain, self._by_item = {}, self._chance(0.25)
        self._cropped = self._chance(0.3)
        self._sampling()
        self._storage = self._between(0, 2**32)
        self._dense("x")
        kinds = [self._dense, self._columns, self._packed, self._per_item, self._categorical]
        kinds += [self._from_csv, self._name] + [self._ragged, self._sparse] * 2
        for number in range(self._between(1, 3)):
            one_of(rng, kinds)(f"f{seed}_{number}")
        if self._cut == "segments":
            self.keys["segments"] = self._bounds("episodes", self._rows)
        elif self._cut:
            self.keys["item_axis"] = 0
        where = self._where() if self._chance(0.35) else {}
        items = self._items_from() if self._chance(0.25) else self._items
        self.oracle = Oracle(self.keys | {"fields": self._plain, "where": where}, items)

    def check(self, batch):
        """SciPy makes dense rows of CSR arrays, which the oracle then checks."""
        batch, count = dict(batch), len(batch["_index"])
        for name in [name for name, field in self.keys["fields"].items() if field.get("sparse")]:
            parts = tuple(batch.pop(f"{name}_{part}") for part in ("data", "indices", "indptr"))
            rows = scipy.sparse.csr_array(parts, (len(parts[2]) - 1, _WIDTH)).toarray()
            batch[name] = rows.reshape(count, -1, _WIDTH) if "window" in self.keys else rows
        self.oracle.check(batch)

    def _chance(self, probability):
        return self._rng.random() < probability

    def _between(self, low, high):
        return int(self._rng.integers(low, high + 1))

    def _rows_of_items(self, first):
        """The very first item has enough rows for any window."""
        count = self._between(1, 4) if self._cut else 1
        rows = [self._between(1, 12) for _ in range(count)]
        rows[0] += 4 * first
        return rows[:1] * count if self._cut == "item_axis" else rows

    def _sampling(self):
        keys = self.keys
        if self._by_item:
            keys["sample"] = "item"
        elif self._chance(0.6):
            keys["window"] = self._between(1, 4)
            keys |= {"window_pad": [self._between(0, 3), 2]} if self._chance(0.4) else {}
            keys |= {"window_across": True} if self._chance(0.4) else {}
        keys |= {"stride": self._between(1, 3)} if not self._by_item and self._chance(0.3) else {}
        if self._cropped:
            keys["crop"] = [2]
            keys |= one_of(self._rng, [{}, {"crop_stride": [2]}, {"crops_per_sample": 2}])

    def _made_up(self, *shape, high=100, extra=0):
        """For each match, an array for each of its items."""
        draw = self._rng.integers
        return [[draw(high, size=(n + extra, *shape)) for n in rows] for rows in self._rows]

    def _joined(self, arrays):
        return np.stack(arrays) if self._cut == "item_axis" else np.concatenate(arrays)

    def _write(self, path, arrays, **attributes):
        """An array for each match. Each attribute is a list with a value for each."""
        for number, ((name, match), values) in enumerate(zip(self._matches, arrays, strict=True)):
            chooser = self._rng if self._storage % 3 == 0 else np.random.default_rng(self._storage)
            options = random_storage(chooser, values.shape, values.dtype, _FILTERS)
            with h5py.File(name, "a") as file:
                group = file.require_group(f"/data/{match}")
                array = group.create_dataset(path.format(item=match), data=values, **options)
                array.attrs.update({key: each[number] for key, each in attributes.items()})

    def _add(self, name, field, values, croppable=False, selectable=False, **plain):
        """`values` are what the items hold, and `plain` how the oracle is to take them."""
        if selectable and self._chance(0.4):
            last = ["::-1"] if self._cropped else ["::-2", "1:4", "[3, 0, -1]", "2"]
            rows = ["...", "...", "::-1", "-1", "[0]"] if "window" in self.keys else ["..."]
            rows = one_of(self._rng, rows if not plain.get("static") else ["..."])
            last = one_of(self._rng, last)
            plain["select"] = field["select"] = (
                f"{rows}, {'1:' if '[' in rows and '[' in last else last}"
            )
        if self._cropped and not croppable:
            plain["crop_axes"] = field["crop_axes"] = []
        if selectable and self._by_item and not plain.get("static") and self._chance(0.5):
            plain["pad_value"] = field["pad_value"] = 111
        self.keys["fields"][name], self._plain[name] = field, plain
        for item, own in zip(self._items, [one for match in values for one in match], strict=True):
            item[name] = own

    def _dense(self, name):
        extra = 2 * (self._cut != "segments" and self._chance(0.3))
        stored, axis = self._made_up(_WIDTH, extra=extra), int(self._chance(0.2))
        field = {"path": one_of(self._rng, [name, f"/{name}/{{item}}"])}
        field |= {"rows": "1:-1"} if extra else {}
        turned = axis and not self._by_item
        field |= {"axis": -1} if turned else {}
        arrays = map(self._joined, stored)
        self._write(field["path"], [one.swapaxes(-1, -2) if turned else one for one in arrays])
        values = [[one[1:-1] if extra else one for one in match] for match in stored]
        self._add(name, field, values, croppable=True, selectable=True)

    def _columns(self, name):
        values, members = self._made_up(_WIDTH), [f"c{number}" for number in range(_WIDTH)]
        types = one_of(self._rng, [["<f4"] * _WIDTH, ["u1", ">i2", "<f8"] * 2])
        order = self._rng.permutation(_WIDTH) if self._chance(0.7) else range(_WIDTH)
        arrays = []
        for joined in map(self._joined, values):
            arrays.append(np.zeros(joined.shape[:-1], [(members[n], types[n]) for n in order]))
            for number, member in enumerate(members):
                arrays[-1][member] = joined[..., number]
        self._write(name, arrays)
        field = {"path": name, "column": members, "dtype": "float32"}
        self._add(name, field, values, croppable=True, selectable=True, dtype="float32")

    def _packed(self, name):
        stored = self._made_up(_WIDTH, high=256)
        scales = [np.float32(self._between(1, 9) / 7) for _ in stored]
        self._write(
            name,
            [self._joined(match).astype("u1").view("i1") for match in stored],
            scale_factor=scales,
            add_offset=[np.float32(3)] * len(stored),
            _Unsigned=["true"] * len(stored),
            _FillValue=[np.int8(-1)] * len(stored),
        )
        values = [
            [np.where(one == 255, np.nan, one.astype("u1") * scale + 3) for one in match]
            for match, scale in zip(stored, scales, strict=True)
        ]
        self._add(name, {"path": name, "unpack": True}, values, croppable=True, selectable=True)

    def _per_item(self, name):
        values = [self._rng.integers(100, size=(len(rows), _WIDTH)) for rows in self._rows]
        path = one_of(self._rng, [name, f"/{name}"])
        if path == name:
            self._write(name, values)
        for file in self.keys["files"] if path != name else ():
            own = [one for one, at in zip(values, self._matches, strict=True) if at[0] == file]
            with h5py.File(file, "a") as opened:
                opened.create_dataset(name, data=np.concatenate(own), compression="gzip")
        self._add(name, {"path": path, "per_item": True}, values, True, True, static=True)

    def _categorical(self, name):
        codes = self._made_up(high=len(_LABELS))
        texts = [np.array(_LABELS, "S")[self._joined(match)] for match in codes]
        self._write(name, texts)
        listed = self._rng.permutation(_LABELS).tolist()
        table = np.array(list(map(listed.index, _LABELS)))
        values = [[table[one] for one in match] for match in codes]
        self._add(name, {"path": name, "categorical": listed}, values)

    def _name(self, name):
        values = [
            [np.array(match, object)] * len(rows)
            for (_, match), rows in zip(self._matches, self._rows, strict=True)
        ]
        self._add(name, {"name": "item"}, values, static=True)

    def _from_csv(self, name):
        field = {"csv": f"{self._stem}-{name}.csv", "column": "value"}
        if keyed := self._chance(0.5):
            field["key"] = "id"
            lines = [(match, int(match[1:]) * 7) for match in ("m2", "m0", "m9", "m1")]
            pairs = zip(self._matches, self._rows, strict=True)
            values = [[np.array(dict(lines)[match])] * len(rows) for (_, match), rows in pairs]
        else:
            values = self._made_up()
            values = [[one[0, ...] for one in m] for m in values] if self._by_item else values
            lines = [("", n) for match in values for one in match for n in one.ravel().tolist()]
        with open(field["csv"], "w", newline="") as file:
            csv.writer(file).writerows([("id", "value"), *lines])
        self._add(name, field, values, static=keyed)

    def _bounds(self, name, lengths):
        """Writes the lengths of each match's pieces in one of the four forms."""
        kinds = ["lengths", "ends", "starts", "closed"] + ["last"] * all(map(all, lengths))
        kind, arrays = one_of(self._rng, kinds), []
        for own in lengths:
            edges = np.cumsum([0, *own])
            forms = {"lengths": np.array(own), "ends": edges[1:], "closed": edges}
            forms["starts"] = edges[:-1] if own[-1] else edges
            forms["last"] = np.isin(np.arange(edges[-1]) + 1, edges[:-1])
            arrays.append(forms[kind])
        in_column = self._chance(0.3)
        self._write(name, [np.stack([~one, one], 1) for one in arrays] if in_column else arrays)
        return {
            kind.replace("closed", "starts"): {"path": name, "select": "1"} if in_column else name
        }

    def _ragged(self, name):
        if self._cut == "item_axis":
            return self._per_item(name)
        lengths, axis = self._made_up(high=5), int(self._chance(0.3))
        field, inner, values, stored = {"path": name, "axis": axis}, np.s_[:], [], []
        if self._chance(0.3):
            field["select"], inner = ("..., [2, 0], :" if axis else "..., [2, 0]"), [2, 0]
        for match in lengths:
            runs = [[self._rng.integers(100, size=(n, 3)) for n in item] for item in match]
            joined = np.concatenate([run for item in runs for run in item])
            stored.append(joined.T if axis else joined)
            served = [[run[:, inner].T if axis else run[:, inner] for run in item] for item in runs]
            values.append([np.fromiter(item, object, len(item)) for item in served])
        self._write(name, stored)
        field["ragged"] = self._bounds(
            f"{name}_index", [np.concatenate(m).tolist() for m in lengths]
        )
        nested = "window" in self.keys or self._by_item
        padding = {"pad_value": 111} if not nested and self._chance(0.4) else {}
        return self._add(name, field | padding, values, **padding)

    def _sparse(self, name):
        if self._cut == "item_axis":
            return self._packed(name)
        dense = [[(one * (one < 40)).astype("f4") for one in m] for m in self._made_up(_WIDTH)]
        matrices = [scipy.sparse.csr_array(np.concatenate(match)) for match in dense]
        for part in ("data", "indices", "indptr"):
            self._write(f"{name}/{part}", [getattr(matrix, part) for matrix in matrices])
        for (path, match), matrix in zip(self._matches, matrices, strict=True):
            with h5py.File(path, "a") as file:
                attributes = {"encoding-type": "csr_matrix", "shape": matrix.shape}
                file[f"/data/{match}/{name}"].attrs.update(attributes)
        as_csr = not self._by_item and self._chance(0.4)
        field = {"path": name, "sparse": as_csr}
        return self._add(name, field, dense, croppable=not as_csr, selectable=not as_csr)

    def _where(self):
        """Gives the condition as the oracle takes it. The first item always meets it."""
        per_item = self._by_item or self._chance(0.3)
        values = self._made_up(high=5)
        values[0][0][...] = 1
        values = [[one[0, ...] for one in match] for match in values] if per_item else values
        self._write("kept", list(map(np.stack if per_item else self._joined, values)))
        self._add("kept", {"path": "kept", "per_item": per_item}, values, static=per_item)
        self.keys["where"] = {"kept": one_of(self._rng, [[1, 2, 3, 4], {"min": 1}])}
        return {"kept": [1, 2, 3, 4]}

    def _items_from(self):
        self.keys["items_from"] = "/mask/train"
        names = {match for _, match in self._matches}
        for path in self.keys["files"]:
            with h5py.File(path, "a") as file:
                file["/mask/train"] = np.array(sorted(names - {"m1"}), "S")
        pairs = zip(self._matches, self._rows, strict=True)
        names = [match for (_, match), rows in pairs for _ in rows]
        return [item for item, name in zip(self._items, names, strict=True) if name != "m1"]
