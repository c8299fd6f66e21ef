"""h5feed's side of a race: a trainer that does nothing but take shuffled batches."""

from collections.abc import Iterator

import h5feed


def batches(dataset: h5feed.Dataset, size: int, seed: int) -> Iterator[int]:
    loader = h5feed.Loader(dataset, size, shuffle=True, seed=seed, rank=0, world_size=1)

    def sizes() -> Iterator[int]:
        # A batch does not show its size: its arrays may be nested, or those of a sparse matrix.
        while True:
            left = len(dataset)
            for _ in loader:
                yield min(size, left)
                left -= size

    return sizes()
