"""Many strings in two arrays, and the order in which people expect to find them."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import msgspec
import numpy as np

from h5feed_protocol.columns import Bytes
from h5feed_protocol.permutation import Indices

_DIGITS = re.compile(r"[0-9]+")
_LONG_SERIES = 16


def natural(name: str) -> str:
    """A sort key under which demo_2 comes before demo_10."""

    def by_length(digits: re.Match[str]) -> str:
        number = digits[0].lstrip("0")
        return f"{len(number):04}{number}"

    return f"{_DIGITS.sub(by_length, name).replace('/', chr(1))}\0{name}"


def long_series(names: Iterable[str]) -> tuple[str, int] | None:
    """Where many names differ only in numbers, as those of samples do, their glob and count."""
    patterns = collections.Counter(_DIGITS.sub("*", name) for name in names)
    return next((entry for entry in patterns.most_common(1) if entry[1] >= _LONG_SERIES), None)


def encode(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")


def decode(name: bytes) -> str:
    return name.decode("utf-8", "surrogateescape")


class Names(msgspec.Struct, frozen=True):
    """A list of strings as their joined UTF-8 and their edges, which processes can share."""

    data: Bytes
    edges: Indices

    @classmethod
    def of(cls, names: Iterable[str]) -> Self:
        encoded = list(map(encode, names))
        edges = np.cumsum([0, *map(len, encoded)])
        return cls(np.frombuffer(b"".join(encoded), np.uint8), edges)

    @classmethod
    def joined(cls, parts: Sequence["Names"]) -> Self:
        counts = [len(part) for part in parts]
        sizes = np.array([len(part.data) for part in parts])
        stops = np.concatenate([part.edges[1:] for part in parts])
        edges = np.concatenate([[0], stops + np.repeat(np.cumsum(sizes) - sizes, counts)])
        return cls(np.concatenate([part.data for part in parts]), edges)

    def cut(self, start: int, stop: int) -> "Names":
        if not start and stop >= len(self):
            return self
        edges = self.edges[start : stop + 1]
        return Names(self.data[edges[0] : edges[-1]], edges - edges[0])

    def __len__(self) -> int:
        return len(self.edges) - 1

    def encoded(self, indices: Indices) -> list[bytes]:
        data, starts, stops = self.data.data, self.edges[indices], self.edges[indices + 1]
        return [bytes(data[a:b]) for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]

    def __iter__(self) -> Iterator[str]:
        data = self.data.tobytes()
        return (decode(data[start:stop]) for start, stop in itertools.pairwise(self.edges.tolist()))

    def __getitem__(self, index: int) -> str:
        return decode(self.data[self.edges[index] : self.edges[index + 1]].tobytes())
