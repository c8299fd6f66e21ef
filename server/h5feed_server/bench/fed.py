"""h5feed's side of a race: a trainer that does nothing but take shuffled batches."""

from collections.abc import Iterator
from typing import Any

import h5feed


def batches(dataset: h5feed.Dataset, size: int, seed: int) -> Iterator[int]:
    loader = h5feed.Loader(dataset, size, shuffle=True, seed=seed, rank=0, world_size=1)
    return _sizes(loader)


def _sizes(loader: h5feed.Loader) -> Iterator[int]:
    while True:
        for batch in loader:
            column: Any = batch
            while isinstance(column, dict):  # A transform may nest its results.
                column = next(iter(column.values()))
            yield len(column)
