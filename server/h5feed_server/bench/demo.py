"""The demo: two trainers read one small compressed file, through h5feed and through h5py."""

import functools
import tempfile
from collections.abc import Generator
from pathlib import Path

import h5py
import numpy as np

import h5feed
from h5feed_protocol.errors import DataError
from h5feed_protocol.text import size
from h5feed_server.bench import fed, plain
from h5feed_server.bench.race import race
from h5feed_server.bench.report import comparison
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.config.load import load
from h5feed_server.opening import sample_bytes

_SAMPLES, _SHAPE, _BATCH = 2048, (128, 128, 3), 64
_TRAINERS = 2
_LIMIT = 6
"""Seconds for each of the four rates. Only a very busy machine comes near it."""


def run() -> Generator[str, None, None]:
    with tempfile.TemporaryDirectory(prefix="h5feed-demo-") as folder:
        path = Path(folder, "demo.h5")
        _write(path)
        stored = size(path.stat().st_size)
        yield f"Made a file of {_SAMPLES:,} gzipped images with their labels, {stored} in all."
        yield f"Two trainers each read all of them, shuffled, in batches of {_BATCH}.\n"
        seeds = range(_TRAINERS)
        with h5feed.open(path, workers=_TRAINERS) as dataset:
            readers = [functools.partial(fed.batches, dataset, _BATCH, seed) for seed in seeds]
            ours = race(readers, _SAMPLES, _LIMIT)
            _check(dataset, path)
            width = sample_bytes(dataset)
        catalog = describe_dataset(load([path], serving=False).datasets[path.stem])
        readers = [
            functools.partial(plain.batches, catalog, _BATCH, seed, 0, _SAMPLES) for seed in seeds
        ]
        theirs = race(readers, _SAMPLES, _LIMIT)
        yield from comparison(ours, theirs, _TRAINERS * _SAMPLES, width)
    yield ""
    yield "Rates are for both trainers together, and each side reads with two processes."
    yield "h5py decodes an image on every read. h5feed keeps it, for all trainers and epochs."
    yield "Checked a further epoch: every sample came once, and equals h5py's. The file is removed."
    yield "\nTry your own data:  h5feed bench FILE.h5"


def _write(path: Path) -> None:
    rng = np.random.default_rng(0)
    with h5feed.Writer(path, compression="gzip", level=1) as writer:
        for _ in range(_SAMPLES // _BATCH):
            images = rng.integers(64, size=(_BATCH, *_SHAPE), dtype=np.uint8)
            writer.extend({"image": images, "label": rng.integers(10, size=_BATCH)})


def _check(dataset: h5feed.Dataset, path: Path) -> None:
    seen = []
    with h5py.File(path, locking=False) as file:
        arrays = dict(file)
        for batch in h5feed.Loader(dataset, _BATCH, shuffle=True, meta=True, rank=0, world_size=1):
            seen += batch["_index"].tolist()
            for name, array in arrays.items():
                if not np.array_equal(batch[name], [array[row] for row in seen[-_BATCH:]]):
                    raise DataError(f"a batch's {name} differs from h5py's; please report this")
    if sorted(seen) != list(range(_SAMPLES)):
        raise DataError("an epoch did not hold every sample once; please report this")
