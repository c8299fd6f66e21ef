"""scDataset over anndata's backed matrix, in a DataLoader with two workers.

It shuffles blocks of consecutive cells, and mixes the cells of several batches that it fetches at
once. Rows are made dense in the workers, or in the trainer, which spares the queue their zeros.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from benchmarks.cells import BATCH_SIZE
from benchmarks.daemon import WORKERS
from benchmarks.trainer import SetUp, Stream, endless


def installed() -> bool:
    return all(map(importlib.util.find_spec, ["anndata", "scdataset"]))


class _BackedMatrix:
    """The file's `X`, opened by each worker for itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with h5py.File(path) as file:
            self._cells = int(file["X"].attrs["shape"][0])

    @functools.cached_property
    def _matrix(self) -> Any:
        import anndata

        return anndata.io.sparse_dataset(h5py.File(self._path)["X"])

    def __len__(self) -> int:
        return self._cells

    def __getitem__(self, rows: Any) -> Any:
        return self._matrix[rows]


@contextlib.contextmanager
def _stream(path: Path, block: int, fetch: int, dense_in: str) -> Iterator[Stream]:
    import anndata  # noqa: F401  (Each worker would otherwise import it anew.)
    import torch
    from scdataset import BlockShuffling, scDataset

    def hand_over(rows: Any) -> Any:
        return torch.from_numpy(rows.toarray()) if dense_in == "workers" else rows

    dataset = scDataset(_BackedMatrix(path), BlockShuffling(block), BATCH_SIZE, fetch, seed=0)
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        collate_fn=hand_over,
        num_workers=WORKERS,
        prefetch_factor=fetch + 1,  # As its manual advises, so that a fetch overlaps training.
        persistent_workers=True,
    )
    with contextlib.closing(endless(loader)) as batches:
        del loader  # Closing then drops its last reference, which ends its workers.
        yield ({"x": rows.toarray() if dense_in == "trainer" else rows} for rows in batches)


def set_ups(path: Path) -> dict[str, SetUp]:
    """Each lets a batch draw on at least 16 places in the file, as h5feed's own advice does."""
    choices = [(64, 4, "workers"), (64, 4, "trainer"), (64, 16, "trainer"), (256, 16, "trainer")]
    return {
        f"blocks of {block}, fetch factor {fetch}, dense in the {dense_in}": functools.partial(
            _stream, path, block, fetch, dense_in
        )
        for block, fetch, dense_in in choices
    }
