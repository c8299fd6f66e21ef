"""A plain h5py loop in the trainer's own process, in each way that a user might write it.

Arrays stay open. As from h5feed, variable-length text comes as `str`, and numbers in native order.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks import layouts
from benchmarks.trainer import Batch, Stream

Read = Callable[[np.ndarray], Batch]


def _from_rows(array: h5py.Dataset, shuffle: bool) -> dict[str, Read]:
    shape, dtype, source = array.shape[1:], array.dtype, array
    if (text := h5py.check_string_dtype(dtype)) and text.length is None:
        source = array.asstr()

    def finish(block: np.ndarray) -> Batch:
        return {"x": block if dtype.isnative else block.astype(dtype.newbyteorder())}

    def row_by_row(rows: np.ndarray) -> Batch:
        block = np.empty((len(rows), *shape), dtype)
        for place, row in enumerate(rows.tolist()):
            block[place] = source[row]
        return finish(block)

    if shuffle:
        return {"by row": row_by_row, "by sorted batch": lambda rows: finish(source[np.sort(rows)])}
    return {"by slice": lambda rows: finish(source[int(rows[0]) : int(rows[-1]) + 1])}


def _from_items(arrays: list[h5py.Dataset]) -> dict[str, Read]:
    shape, dtype, names = arrays[0].shape, arrays[0].dtype, list(arrays[0].attrs)

    def item_by_item(numbers: np.ndarray) -> Batch:
        chosen = [arrays[number] for number in numbers.tolist()]
        batch: dict[str, Any] = {"x": np.empty((len(chosen), *shape), dtype)}
        for place, array in enumerate(chosen):
            batch["x"][place] = array[()]
        return batch | {name: np.array([array.attrs[name] for array in chosen]) for name in names}

    return {"by item": item_by_item}


def _batches(read: Read, samples: int, batch_size: int, shuffle: bool) -> Stream:
    rng = np.random.default_rng(0)
    while True:
        order = rng.permutation(samples) if shuffle else np.arange(samples)
        for start in range(0, samples, batch_size):
            yield read(order[start : start + batch_size])


def cache_sizes(path: Path, most: int) -> list[int]:
    """The chunk caches that are worth a try: none, and for a chunked array the largest allowed."""
    with h5py.File(path) as file:
        return [0, most] if "x" in file and file["x"].chunks else [0]


@contextlib.contextmanager
def streams(
    path: Path, batch_size: int, cache: int
) -> Iterator[Callable[[bool], dict[str, Stream]]]:
    """Opens the file with a full chunk cache. The result gives each way's stream for `shuffle`.

    An array's first open in a process fixes its cache, so use one of these at a time.
    """
    with h5py.File(path, rdcc_nbytes=cache, rdcc_nslots=100_003) as file:
        if "x" in file:
            array = file["x"]
            samples, ways = len(array), functools.partial(_from_rows, array)
            if cache or array.is_virtual:  # A virtual array opens each source at its first read.
                for start in range(0, samples, batch_size):
                    if cache and start * array.nbytes // samples > cache:
                        break
                    array[start : start + batch_size]
        else:
            group = file[layouts.GROUP]
            arrays = [group[str(number)] for number in range(len(group))]
            for array in arrays:
                array[()]  # h5py prepares a reader at an array's first read.
            samples, ways = len(arrays), lambda _: _from_items(arrays)
        yield lambda shuffle: {
            name: _batches(read, samples, batch_size, shuffle)
            for name, read in ways(shuffle).items()
        }
