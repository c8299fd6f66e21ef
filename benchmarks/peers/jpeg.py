"""JPEG rows for a DataLoader: read by h5py, decoded by the fastest library, and augmented."""

import copy
import functools
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from benchmarks.daemon import WORKERS
from benchmarks.harness import timed
from benchmarks.peers.readers import Reader, Rows
from benchmarks.trainer import Batch

Augmentation = Callable[[dict[str, Any], np.random.Generator], Batch]

_DECODERS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Pillow": lambda data: np.asarray(Image.open(io.BytesIO(data))),
    "OpenCV": lambda data: cv2.imdecode(data, cv2.IMREAD_COLOR_RGB),
    "simplejpeg": simplejpeg.decode_jpeg,
}


class Photos(Reader):
    """Augmented images, by way of the decoder that wins a short trial."""

    def __init__(self, path: Path, augmentation: Augmentation) -> None:
        cv2.setNumThreads(0)  # The DataLoader's workers inherit this, and they fill the cores.
        self._rows, self._augmentation = Rows(path, ["x", "y"]), augmentation
        self.decoder = _fastest(self._rows.arrays["x"][:20])
        self._kept: list[Batch] = []

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        sample = self._kept[index] if self._kept else self._decode(index)
        return self._augmentation(dict(sample), _generator(os.getpid()))

    def decoded(self) -> Self:
        """A reader that holds all the pixels. Forked workers share them."""
        other = copy.copy(self)
        with ThreadPoolExecutor(WORKERS) as threads:
            other._kept = list(threads.map(self._decode, range(len(self))))
        return other

    def _decode(self, index: int) -> Batch:
        row = self._rows[index]
        return {"x": _DECODERS[self.decoder](row["x"]), "y": row["y"]}


@functools.cache
def _generator(pid: int) -> np.random.Generator:
    return np.random.default_rng(pid)


def _fastest(files: Sequence[np.ndarray]) -> str:
    def seconds(name: str) -> float:
        return sum(
            min(timed(functools.partial(_DECODERS[name], file)) for _ in range(3)) for file in files
        )

    return min(_DECODERS, key=seconds)
