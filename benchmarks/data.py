"""The files that the cases read, made on first use from fixed seeds.

Values are random integers below 200, so that `float32` compresses about threefold. Each row's
label is its own number, which lets a case tell exactly which samples it was given.
"""

import functools
import itertools
import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from benchmarks.harness import Bench

DISTINCT_CHUNKS = 521  # More than one hostile row has, or packed rows would compress too well.


def values(seed: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    return np.random.default_rng(seed).integers(200, size=shape, dtype="u1").astype(dtype)


@functools.cache
def _deflated_chunks(shape: tuple[int, ...], dtype: str, level: int) -> list[bytes]:
    def compress(seed: int) -> bytes:
        return zlib.compress(values(seed, shape, dtype).tobytes(), level)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(compress, range(DISTINCT_CHUNKS)))


def fill_deflated(array: h5py.Dataset, blank: bool = False) -> None:
    """Fill a gzip dataset with chunks that HDF5's own zlib made, used over and over.

    Each copy lies at its own place in the file and costs a full decode, so readers gain nothing,
    while gigabytes are made in seconds.
    """
    chunks = _deflated_chunks(array.chunks, array.dtype.str, array.compression_opts)
    if blank:
        chunks = [zlib.compress(np.zeros(array.chunks, array.dtype).tobytes())]
    axes = (range(0, size, step) for size, step in zip(array.shape, array.chunks, strict=True))
    for origin, chunk in zip(itertools.product(*axes), itertools.cycle(chunks)):
        array.id.write_direct_chunk(origin, chunk)


@dataclass(frozen=True)
class Stack:
    """A file of stacked samples: arrays of one shape, and the labels `y`."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    batch_size: int
    chunks: tuple[int, ...] | None = None
    gzip: int | None = None
    arrays: tuple[str, ...] = ("x",)
    blank: bool = False  # Compressed zeros, where only the chunks' number matters.

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize * len(self.arrays)

    @property
    def fields(self) -> list[str]:
        return [*self.arrays, "y"]

    def with_rows(self, rows: int) -> Self:
        return replace(self, shape=(rows, *self.shape[1:]))

    def at(self, bench: Bench) -> Self:
        """This file at the bench's scale. Tall chunks shrink too, so blocks keep their count."""
        if self.chunks is None or self.chunks[0] == 1:
            return self.with_rows(bench.scaled(self.rows, math.gcd(self.rows, self.batch_size)))
        height = bench.scaled(self.chunks[0])
        shorter = self.with_rows(self.rows // self.chunks[0] * height)
        return replace(shorter, chunks=(height, *self.chunks[1:]))

    def path(self, bench: Bench) -> Path:
        return bench.made(f"{self.name}-{self.rows}.h5", self._write)

    def config(self, bench: Bench) -> dict[str, Any]:
        return {"files": self.path(bench), "fields": self.fields}

    def warmed(self, bench: Bench) -> Self:
        """This file at the bench's scale, made and in the page cache."""
        stack = self.at(bench)
        bench.warm(stack.path(bench))
        return stack

    def _write(self, path: Path) -> None:
        with h5py.File(path, "w") as file:
            file["y"] = np.arange(self.rows)
            for number, name in enumerate(self.arrays):
                array = file.create_dataset(
                    name, self.shape, self.dtype, chunks=self.chunks, compression=self.gzip
                )
                if self.gzip is None:
                    self._fill_plain(array, seed=number << 32)
                else:
                    fill_deflated(array, self.blank)

    def _fill_plain(self, array: h5py.Dataset, seed: int) -> None:
        step = max(1, (32 << 20) // self.sample_bytes)
        for start in range(0, self.rows, step):
            shape = (min(step, self.rows - start), *self.shape[1:])
            array[start : start + step] = values(seed + start, shape, self.dtype)


def by_blocks(bench: Bench) -> dict[str, str]:
    """The dataset keys that shuffle a table in windows, of which a large one has several."""
    return {"shuffle_plan": "blocks", "shuffle_buffer": f"{bench.scaled(256)}MiB"}


IMAGES = Stack("images", (8192, 256, 256, 3), "u1", 64, chunks=(1, 256, 256, 3))
FEATURES = Stack("features", (4096, 36, 2048), "f4", 64)
TABLE = Stack("table", (2_000_000, 32), "f4", 4096)
GZIP_ROWS = Stack("gzip-rows", (6144, 2, 128, 128), "f4", 32, chunks=(1, 2, 128, 128), gzip=4)
HOSTILE = Stack("hostile", (24_000, 2, 128, 128), "f4", 32, chunks=(750, 1, 8, 8), gzip=1)
# The chunks that h5py picks by itself for 210,000 such rows, over three blocks of them.
AUTO_CHUNKS = Stack(
    "auto-chunks",
    (3 * 6563, 2, 128, 128),
    "f4",
    32,
    (6563, 1, 4, 4),
    gzip=9,
    arrays=("x", "target"),
)
MANY_IMAGES = replace(IMAGES.with_rows(20_000), batch_size=32)
LONG = Stack("long", (100_000_000, 4), "u1", 4096)
TINY_CHUNKS = Stack("tiny-chunks", (200_000, 256), "f4", 256, chunks=(1, 256), gzip=4)
