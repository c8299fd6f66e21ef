"""h5coro-hidefix, which inflates chunks from its own index without the GIL, in a few threads."""

import contextlib
import importlib.util
from pathlib import Path

import numpy as np

from benchmarks.peers.loaded import in_threads
from benchmarks.trainer import Batch, Stream


def installed() -> bool:
    return bool(importlib.util.find_spec("h5coro_hidefix"))


def stream(path: Path, batch_size: int) -> contextlib.AbstractContextManager[Stream]:
    import h5coro_hidefix

    index = h5coro_hidefix.Index(str(path))

    def read(rows: np.ndarray) -> Batch:
        return {"x": np.concatenate([index.read("/x", row, row + 1) for row in rows.tolist()])}

    return in_threads(read, index.shape("/x")[0], batch_size)
