"""Shuffled, resumable batches from HDF5 files.

    train = h5feed.open("train.h5")  # Or h5feed.connect("train"), for a daemon's dataset.
    for batch in h5feed.Loader(train, batch_size=64, shuffle=True):
        step(batch["x"], batch["y"])

Public are the names below, `h5feed.torch.Loader` and `h5feed.keras.Loader`. Importing this package
loads neither h5py nor a framework.
"""

import importlib
from typing import TYPE_CHECKING, Any

from h5feed._dataset.dataset import Dataset
from h5feed._dataset.mix import mix
from h5feed._dataset.opening import connect, open
from h5feed._dataset.zips import zip
from h5feed._loader.loader import Loader
from h5feed_protocol.errors import (
    AuthError,
    ConfigError,
    DataError,
    Error,
    ProtocolError,
    ServerUnavailable,
    StateError,
)

if TYPE_CHECKING:
    from h5feed._writer import Results, Writer

__all__ = [
    "AuthError",
    "ConfigError",
    "DataError",
    "Dataset",
    "Error",
    "Loader",
    "ProtocolError",
    "Results",
    "ServerUnavailable",
    "StateError",
    "Writer",
    "connect",
    "mix",
    "open",
    "zip",
]


def __getattr__(name: str) -> Any:
    if name in ("Results", "Writer"):
        return getattr(importlib.import_module("h5feed._writer"), name)
    if name in ("torch", "keras"):
        return importlib.import_module(f"h5feed.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("h5feed")
    raise AttributeError(f"module 'h5feed' has no attribute {name!r}")
