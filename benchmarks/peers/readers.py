"""Samples through h5py, written as a careful user would. Every peer loader reads through these.

Datasets stay open, since looking one up by name costs more than reading a small sample.
"""

import abc
import functools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.trainer import Batch


class Reader(abc.ABC):
    """A dataset that gives a sample by its index, or a batch of them in sorted order."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: int) -> Batch: ...

    def batch(self, indices: Sequence[int]) -> Batch:
        batch = {}
        for place, index in enumerate(sorted(indices)):
            for field, value in self[index].items():
                if place == 0:
                    batch[field] = np.empty((len(indices), *value.shape), value.dtype)
                batch[field][place] = value
        return batch


class Rows(Reader):
    """Rows of one file. Without a chunk cache HDF5 reads a whole chunk straight into place."""

    def __init__(self, path: Path, fields: Sequence[str]) -> None:
        self._path = path
        self._fields = fields

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arrays"}

    @functools.cached_property
    def arrays(self) -> dict[str, Any]:
        file = h5py.File(self._path, rdcc_nbytes=0)
        return {field: file[field] for field in self._fields}

    def __len__(self) -> int:
        return len(self.arrays["x"])

    def __getitem__(self, index: int) -> Batch:
        return {field: array[index] for field, array in self.arrays.items()}

    def batch(self, indices: Sequence[int]) -> Batch:
        if getattr(self.arrays["x"], "chunks", None):
            return super().batch(indices)  # h5py's fancy indexing is very slow over chunks.
        rows = np.sort(indices)
        return {field: array[rows] for field, array in self.arrays.items()}


class Items(Reader):
    """One dataset for each sample."""

    def __init__(self, path: Path, group: str) -> None:
        self._arrays = list(h5py.File(path)[group].values())

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, index: int) -> Batch:
        return {"x": self._arrays[index][()]}


class Crops(Reader):
    """Random cubes from one volume a file. Each volume's chunk cache is filled with all of it."""

    def __init__(self, files: Sequence[Path], edge: int, per_volume: int) -> None:
        self._volumes = [h5py.File(file, rdcc_nbytes=16 << 20)["x"] for file in files]
        self._edge = edge
        self._per_volume = per_volume
        for volume in self._volumes:
            volume[()]

    def __len__(self) -> int:
        return len(self._volumes) * self._per_volume

    def __getitem__(self, index: int) -> Batch:
        volume = self._volumes[index // self._per_volume]
        origin = (random.randint(0, size - self._edge) for size in volume.shape)
        return {"x": volume[tuple(slice(start, start + self._edge) for start in origin)]}


class Windows(Reader):
    """Runs of consecutive rows within episodes."""

    def __init__(self, path: Path, group: str, window: int) -> None:
        episodes = [dict(episode) for episode in h5py.File(path)[group].values()]
        self._windows = [
            (episode, slice(start, start + window))
            for episode in episodes
            for start in range(len(episode["x"]) - window + 1)
        ]

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> Batch:
        episode, rows = self._windows[index]
        return {field: array[rows] for field, array in episode.items()}


class Shards(Reader):
    """Rows of more files than may be open at once, so each read opens its file."""

    def __init__(self, files: Sequence[Path], rows_per_file: int) -> None:
        self._files = files
        self._rows_per_file = rows_per_file

    def __len__(self) -> int:
        return len(self._files) * self._rows_per_file

    def __getitem__(self, index: int) -> Batch:
        number, row = divmod(index, self._rows_per_file)
        with h5py.File(self._files[number]) as file:
            return {field: file[field][row] for field in ("x", "y")}
