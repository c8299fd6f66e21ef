"""h5coro-hidefix, which inflates chunks from its own index without the GIL, in a few threads."""

import collections
import contextlib
import importlib.util
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.daemon import WORKERS
from benchmarks.trainer import Batch, Stream


def installed() -> bool:
    return bool(importlib.util.find_spec("h5coro_hidefix"))


@contextlib.contextmanager
def stream(path: Path, batch_size: int) -> Iterator[Stream]:
    """Each thread makes whole shuffled batches of `x`, two ahead."""
    import h5coro_hidefix

    index, rng = h5coro_hidefix.Index(str(path)), np.random.default_rng(0)

    def read(rows: np.ndarray) -> Batch:
        return {"x": np.concatenate([index.read("/x", row, row + 1) for row in rows.tolist()])}

    def batches(threads: ThreadPoolExecutor) -> Stream:
        ahead: collections.deque = collections.deque()
        while True:
            order = rng.permutation(index.shape("/x")[0])
            for start in range(0, len(order), batch_size):
                ahead.append(threads.submit(read, order[start : start + batch_size]))
                if len(ahead) > 2 * WORKERS:
                    yield ahead.popleft().result()

    with ThreadPoolExecutor(WORKERS) as threads:
        yield batches(threads)
