"""A file for each way that HDF5 stores an array, and for each type. Made on first use.

Each has the array `x`, or else a group of items.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin
import numpy as np

from benchmarks import layouts
from benchmarks.data import values
from benchmarks.harness import Bench

ROWS, WIDTH, CHUNK_ROWS = 64_000, 256, 16
ITEMS = 6400
SOURCES = 1000
BATCH_SIZE = 64
MAIN = "main.h5"

Write = Callable[[h5py.File, int], object]

FILTERS: dict[str, dict[str, Any]] = {
    "chunks": {},
    "gzip": {"compression": 1},
    "gzip-shuffle": {"compression": 1, "shuffle": True},
    "lzf": {"compression": "lzf"},
    "blosc": dict(hdf5plugin.Blosc()),
    "zstd": dict(hdf5plugin.Zstd()),
    "fletcher32": {"fletcher32": True},
    "scale-offset": {"scaleoffset": 2},
}


@dataclass(frozen=True)
class Storage:
    """A folder with the file `MAIN` and whatever that refers to, and how h5feed serves it."""

    name: str
    write: Write
    samples: int = ROWS
    item_fields: dict[str, Any] | None = None  # Given where each sample is an item.

    def folder(self, bench: Bench) -> Path:
        samples = bench.scaled(self.samples, BATCH_SIZE)

        def make(folder: Path) -> None:
            folder.mkdir()
            with h5py.File(folder / MAIN, "w") as file:
                self.write(file, samples)

        return bench.made(f"storage-{self.name}-{samples}", make)

    def config(self, bench: Bench) -> dict[str, Any]:
        path = self.folder(bench) / MAIN
        if self.item_fields:
            return layouts.item_config(path) | {"fields": self.item_fields}
        return {"files": path, "fields": ["x"]}


def plain(file: h5py.File, rows: int, width: int = WIDTH, dtype: str = "f4") -> None:
    file["x"] = values(0, (rows, width), dtype)


def filtered(chunk: tuple[int, int], options: dict[str, Any], file: h5py.File, rows: int) -> None:
    """HDF5 encodes the first chunks, and the rest are copies, which cost as much to decode."""
    height, width = chunk
    array = file.create_dataset("x", (rows, width), "f4", chunks=chunk, **options)
    distinct = min(rows // height, 101)
    array[: distinct * height] = values(0, (distinct * height, width), "f4")
    file.flush()
    chunks = [array.id.read_direct_chunk((number * height, 0)) for number in range(distinct)]
    for number in range(distinct, rows // height):
        mask, encoded = chunks[number % distinct]
        array.id.write_direct_chunk((number * height, 0), encoded, mask)


def _external(file: h5py.File, rows: int) -> None:
    # HDF5 looks for a relative name in the working folder, so the name is the finished folder's.
    draft = Path(file.filename).parent
    values(0, (rows, WIDTH), "f4").tofile(draft / "x.bin")
    final = draft.with_name(draft.name.removeprefix("partial-")) / "x.bin"
    file.create_dataset("x", (rows, WIDTH), "f4", external=[(final, 0, rows * WIDTH * 4)])


def virtual(file: h5py.File, rows: int) -> None:
    """Each source is a file of its own, of `ROWS // SOURCES` rows."""
    height = ROWS // SOURCES
    layout = h5py.VirtualLayout((rows, WIDTH), "f4")
    for start in range(0, rows, height):
        name = f"source-{start}.h5"
        with h5py.File(Path(file.filename).with_name(name), "w") as source:
            source["x"] = values(start, (height, WIDTH), "f4")
        layout[start : start + height] = h5py.VirtualSource(name, "x", (height, WIDTH), "f4")
    file.create_virtual_dataset("x", layout)


def _compound(file: h5py.File, rows: int) -> None:
    table = np.empty(rows, [("id", "i8"), ("weight", "f8"), ("position", "f4", (28,))])
    table["id"] = table["weight"] = np.arange(rows)
    table["position"] = values(0, (rows, 28), "f4")
    file["x"] = table


def _sentences(rows: int) -> list[bytes]:
    return [b"sample %d " % row + b"word " * (row * 7 % 20) for row in range(rows)]


def _fixed_strings(file: h5py.File, rows: int) -> None:
    file["x"] = np.array(_sentences(rows), "S128")


def _strings(file: h5py.File, rows: int) -> None:
    file.create_dataset("x", data=_sentences(rows), dtype=h5py.string_dtype())


def ragged(file: h5py.File, rows: int, mean: int = WIDTH) -> None:
    """Rows of variable length, from half of `mean` floats to one and a half times that."""
    longest, table = values(0, (2 * mean,), "f4"), np.empty(rows, object)
    for row, length in enumerate(np.random.default_rng(0).integers(mean, size=rows)):
        table[row] = longest[row % 7 :][: mean // 2 + length]
    file.create_dataset("x", data=table, dtype=h5py.vlen_dtype("f4"))


def items(file: h5py.File, count: int, compact: bool = False, labelled: bool = False) -> None:
    """The low-level calls are several times quicker than h5py's usual ones."""
    group, rows = file.create_group(layouts.GROUP), values(0, (count, WIDTH), "f4")
    space, scalar = h5py.h5s.create_simple((WIDTH,)), h5py.h5s.create(h5py.h5s.SCALAR)
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    if compact:
        creation.set_layout(h5py.h5d.COMPACT)
    for number, row in enumerate(rows):
        array = h5py.h5d.create(group.id, b"%d" % number, h5py.h5t.NATIVE_FLOAT, space, creation)
        array.write(space, space, row)
        if labelled:
            h5py.h5a.create(array, b"label", h5py.h5t.NATIVE_INT64, scalar).write(np.array(number))


LABELLED = Storage(
    "attributes",
    functools.partial(items, labelled=True),
    ITEMS,
    {"x": ".", "label": {"attr": "label"}},
)
VIRTUAL = Storage("virtual", virtual)
STORAGES = [
    Storage("contiguous", plain),
    Storage("small-rows", functools.partial(plain, width=32)),
    *(
        Storage(name, functools.partial(filtered, (CHUNK_ROWS, WIDTH), options))
        for name, options in FILTERS.items()
    ),
    Storage("items", items, ITEMS, {"x": "."}),
    Storage("compact", functools.partial(items, compact=True), ITEMS, {"x": "."}),
    Storage("external", _external),
    VIRTUAL,
    Storage("compound", _compound),
    Storage("big-endian", functools.partial(plain, dtype=">f4")),
    Storage("fixed-strings", _fixed_strings),
    Storage("strings", _strings),
    Storage("ragged", ragged),
    LABELLED,
]
