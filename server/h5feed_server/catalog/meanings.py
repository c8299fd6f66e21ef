"""What the arrays of one source mean, and the types that they have by that."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from h5feed_protocol.permutation import Indices
from h5feed_server.formats.model import Kind, Meaning, Referents
from h5feed_server.formats.queries import MeaningTable, with_columns
from h5feed_server.formats.references import with_rank
from h5feed_server.index.model import HANDLE, Encoding
from h5feed_server.index.values import renumbered
from h5feed_server.ints import Ints, broadcast, collapse

_decode = msgspec.msgpack.Decoder(Meaning).decode


class Meanings(NamedTuple):
    """The meaning of each array of a source. Equal ones are kept once, in the arrays' order."""

    distinct: Sequence[Meaning] = (Meaning(),)
    of_array: Ints = 0
    first_arrays: Sequence[int] = (0,)
    """For each meaning, the first array that has it."""

    @classmethod
    def of(cls, tables: Sequence[MeaningTable]) -> "Meanings":
        local = [np.frombuffer(table.numbers, np.int32) for table in tables]
        packed, numbers = renumbered([table.distinct for table in tables], local)
        of_array = numbers.astype(np.int64)
        first = np.unique(of_array, return_index=True)[1].tolist()
        return cls(list(map(_decode, packed)), collapse(of_array), first)

    def present(self) -> Iterator[tuple[int, Meaning]]:
        """Each meaning of an array that exists, after the first array that has it."""
        pairs = zip(self.first_arrays, self.distinct, strict=True)
        return (pair for pair in pairs if pair[1].kind is not Kind.ABSENT)

    def each(self, values: Sequence[int]) -> Ints:
        """A column over the arrays, from one value for each meaning."""
        return collapse(np.array(values, np.int64)[self.of_array])

    def has(self, *kinds: Kind) -> bool:
        return any(meaning.kind in kinds for meaning in self.distinct)


PLAIN = Meanings()


def restated(
    meanings: Meanings, encodings: Sequence[Encoding], numbers: Indices, by_name: bool
) -> tuple[tuple[Encoding, ...], Indices]:
    """The encodings with the types that the stored bytes are meant to have, and each array's.

    An array without values takes another's, so that it never makes the types differ. With
    `by_name`, a table has a member for each of its columns.
    """
    count, forms = len(meanings.distinct), [m.referents for m in meanings.distinct if m.referents]
    blank = [m.empty or bool(m.referents and m.referents.blank) for m in meanings.distinct]
    pairs = numbers * count + meanings.of_array
    ranking = 2 * (numbers < 0) + broadcast(meanings.each(blank), len(numbers))
    pairs = np.where(ranking > ranking.min(), pairs[ranking.argmin()], pairs)
    found, first, inverse = np.unique(pairs, return_index=True, return_inverse=True)
    shape = _common_shape(forms)
    new = [
        _as_meant(encodings[pair // count], meanings.distinct[pair % count], shape, by_name)
        for pair in found.tolist()
    ]
    distinct = {new[at]: None for at in np.argsort(first)}
    places = {encoding: place for place, encoding in enumerate(distinct)}
    return tuple(distinct), np.array([places[encoding] for encoding in new])[inverse]


def _as_meant(
    encoding: Encoding, meaning: Meaning, shape: tuple[int | None, ...], by_name: bool
) -> Encoding:
    if form := meaning.referents:
        if not form.dtype:
            return replace(encoding, text=True)
        if all(shape):
            return replace(encoding, dtype=np.dtype((form.dtype, shape)), referred=shape)
        return replace(encoding, dtype=HANDLE, vlen=np.dtype(form.dtype), referred=shape)
    if meaning.dtype and not (by_name and encoding.dtype.names):
        return replace(encoding, dtype=np.dtype(meaning.dtype))
    if by_name and meaning.table:
        return replace(encoding, dtype=with_columns(encoding.dtype, meaning.table))
    return encoding


def _common_shape(forms: Sequence[Referents]) -> tuple[int | None, ...]:
    """That of all files' referred arrays, with None where they differ."""
    rank = max((len(form.shape) for form in forms if not form.blank), default=2)
    shapes = [with_rank(form.shape, rank) for form in forms if form.dtype]
    return tuple(axis[0] if len(set(axis)) == 1 else None for axis in zip(*shapes, strict=True))
