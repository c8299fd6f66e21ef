"""Opens a config's dataset through the client, for the commands that read it as a trainer does."""

import contextlib
import math
import sys

import msgspec
import numpy as np

import h5feed
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import quoted, suggestion
from h5feed_server.config.model import DatasetDefinition, Server


def dataset_named(datasets: dict[str, DatasetDefinition], name: str | None) -> DatasetDefinition:
    """Without a name, the first."""
    if name is not None and name not in datasets:
        raise ConfigError(f"there is no dataset {quoted(name)}; {suggestion(name, datasets)}")
    return datasets[next(iter(datasets)) if name is None else name]


def open_privately(dataset: DatasetDefinition, server: Server) -> h5feed.Dataset:
    """As a script in the config's folder would, so that paths and the transform are found."""
    sys.path.insert(0, str(dataset.folder))
    try:
        with contextlib.chdir(dataset.folder):
            keys = msgspec.to_builtins(dataset.config)
            keys |= {"cache_dir": server.cache_dir, "cache_size": server.cache_size}
            return h5feed.open(**keys, workers=server.workers, memory=server.memory)
    finally:
        sys.path.remove(str(dataset.folder))


def sample_bytes(dataset: h5feed.Dataset) -> int:
    """Or 0, where samples differ in size."""
    total = 0
    for field in dataset.fields.values():
        extents = [extent for extent in field.shape if extent is not None]
        if len(extents) < len(field.shape):
            return 0
        total += math.prod(extents) * np.dtype(field.dtype).itemsize
    return total
