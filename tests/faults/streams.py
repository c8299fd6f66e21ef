"""Several trainers' streams side by side, so that one fault meets every dataset and transport."""

import hashlib
import itertools
import warnings

import h5feed

NAMES = ["plain", "hostile", "noisy"]
LENGTH = 150
"""Batches in a stream, which is four epochs."""


def digest(batch):
    result = hashlib.sha256()
    for name, array in batch.items():
        result.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return result.hexdigest()


def loader_of(dataset):
    with warnings.catch_warnings(action="ignore"):  # Small windows mix poorly.
        return h5feed.Loader(dataset, 16, shuffle=True, seed=7, meta=True, prefetch=4)


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


class Streams:
    """`addresses` has one address, or one list of them, for each trainer of each dataset."""

    def __init__(self, undisturbed, addresses, **options):
        self._undisturbed = undisturbed
        self.loaders = [
            (name, loader_of(h5feed.connect(name, address, **options)))
            for name in NAMES
            for address in addresses
        ]
        self._streams = [endless(loader) for _, loader in self.loaders]
        self._held = []
        self._position = 0

    def take(self, count):
        """Checks so many batches of each stream, and keeps the last."""
        for _ in range(count):
            taken = [
                (next(stream), self._undisturbed[name][self._position])
                for (name, _), stream in zip(self.loaders, self._streams, strict=True)
            ]
            assert all(digest(batch) == expected for batch, expected in taken), self._position
            self._position += 1
        self._held += taken

    def finish(self):
        """Goes on into a later epoch, and checks again the batches that were kept."""
        self.take(min(45, LENGTH - self._position))
        assert all(digest(batch) == expected for batch, expected in self._held)
        for _, loader in self.loaders:
            loader.close()
            loader.dataset.close()
