"""The public `Writer`: samples in, one array a field out.

A sample is checked as a whole before any of it is written, so the fields are always equally long.
"""

import operator
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, Self

import h5py
import numpy as np

from h5feed._values import as_text
from h5feed._writer.arrays import ArrayWriter, Rows, create_array
from h5feed._writer.compression import GzipPool
from h5feed._writer.draft import Draft
from h5feed._writer.values import as_rows, conform, file_type
from h5feed_protocol.text import listing, quoted

_ByName = Mapping[str, Any] | Mapping[bytes, Any]

_PLAIN = (np.ndarray, int, float, np.generic)


class Writer:
    """Writes samples to an HDF5 file that is fast to shuffle, in constant memory.

        with h5feed.Writer("train.h5") as writer:
            for image, label in samples:
                writer.append({"image": image, "label": label})

    The first sample sets the fields, with their shapes and types. The file appears at `close()`,
    whole. An exception in the `with` block, or a failed write, leaves nothing behind.

    Args:
        path: The file to make.
        length: The number of samples, if known. Uncompressed fields are then contiguous.
        compression: `"gzip"` compresses each sample by itself, on all cores.
        level: From 1, the fastest, to 9, the smallest. The default is 4.
        overwrite: Replace an existing file, once the new one is whole.
        user_block: Bytes to put before the HDF5 data, such as MATLAB's header.
    """

    def __init__(
        self,
        path: str | bytes | os.PathLike[str] | os.PathLike[bytes],
        *,
        length: int | None = None,
        compression: Literal["gzip"] | None = None,
        level: int | None = None,
        overwrite: bool = False,
        user_block: bytes = b"",
    ) -> None:
        if compression not in (None, "gzip"):
            raise ValueError(f'compression is {compression!r}; choose "gzip" or None')
        if compression is None and level is not None:
            raise ValueError('level needs compression="gzip"')
        self._length = _checked_length(length)
        self._count = 0
        self._failed = False
        self._fields: dict[str, ArrayWriter] = {}
        self._gzip = GzipPool(level) if compression else None
        self._draft = Draft(os.fsdecode(path), overwrite=overwrite, user_block=user_block)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def __len__(self) -> int:
        """The number of samples so far."""
        return self._count

    @property
    def file(self) -> h5py.File:
        """The unfinished file, for attributes, links and the like. Leave the fields' data alone."""
        self._check_open()
        self._draft.check()
        return self._draft.file

    def append(self, sample: _ByName) -> None:
        """Add one sample: field → array, number, `str` or `bytes`.

        A sample that is refused with `ValueError` leaves the writer as it was.
        """
        rows = self._rows_if_conforming(sample)
        if rows is None:
            self.extend({name: [value] for name, value in self._by_field(sample).items()})
            return
        try:
            for array, row in rows:
                array.append(row)
            self._draft.check()
            self._count += 1
        except BaseException:
            self._abandon()
            raise

    def extend(self, batch: _ByName) -> None:
        """Add a batch: field → array or list, with the samples along its first axis."""
        rows = {name: as_rows(name, values) for name, values in self._by_field(batch).items()}
        count, *others = {len(values) for values in rows.values()}
        if others:
            counts = ", ".join(f"{quoted(name)} has {len(rows[name])}" for name in rows)
            raise ValueError(f"the fields of a batch must have equally many samples, but {counts}")
        if count:
            self._add(rows, count)

    def add_array(
        self,
        name: str | bytes,
        batches: Iterable[Any],
        *,
        length: int | None = None,
        datatype: h5py.Datatype | None = None,
    ) -> None:
        """Write a whole array apart from the fields, laid out and compressed as they are.

        An error while it is being written discards the file.

        Args:
            name: Its path in the file.
            batches: Arrays or lists, each with the next rows along its first axis.
            length: The number of rows, if known.
            datatype: An HDF5 type that NumPy lacks. The batches' elements are stored unconverted.
        """
        self._check_open()
        path = as_text(name)
        check_paths([path])
        length = _checked_length(length)
        pieces = filter(len, (as_rows(path, batch) for batch in batches))
        rows = next(pieces, None)
        if rows is None:
            raise ValueError(f"{quoted(path)} has no rows, so its shape is unknown")
        kind, count = file_type(path, rows, datatype), 0
        try:
            array = self._create(path, kind, rows, length)
            while rows is not None:
                count += len(rows)
                _check_room(length, count)
                array.extend(conform(path, rows, array.shape, array.dtype))
                self._draft.check()
                rows = next(pieces, None)
            _check_full(length, count)
            array.finish()
        except BaseException:
            self._abandon()
            raise

    def close(self) -> None:
        """Finish the file and give it its name. After that, or `discard()`, it does nothing."""
        if self._failed:
            raise ValueError(f"an earlier error discarded {quoted(self._draft.path)}")
        if self._draft.closed:
            return
        try:
            _check_full(self._length, self._count)
            for array in self._fields.values():
                array.finish()
            self._draft.publish()
        except BaseException:
            self._abandon()
            raise
        self.discard()

    def discard(self) -> None:
        """Close without making the file. After `close()` it does nothing."""
        self._draft.close()
        self._fields.clear()
        if self._gzip:
            self._gzip.close()

    def _rows_if_conforming(
        self, sample: Mapping[Any, Any]
    ) -> list[tuple[ArrayWriter, Rows]] | None:
        """Each array with its row, in the usual case that the sample can be written as it is."""
        fields = self._fields
        if type(sample) is not dict or len(sample) != len(fields) or self._count == self._length:
            return None
        rows = []
        for name, array in fields.items():
            value = sample.get(name)
            if not isinstance(value, _PLAIN) or isinstance(value, np.ma.MaskedArray):
                return None
            row = np.asarray(value, order="C")
            if row.shape != array.shape or row.dtype != array.dtype or row.dtype.hasobject:
                return None
            rows.append((array, row))
        return rows or None

    def _check_open(self) -> None:
        if self._draft.closed:
            raise ValueError(f"the Writer of {quoted(self._draft.path)} is closed")

    def _by_field(self, given: _ByName) -> dict[str, Any]:
        """The values under their names as text. Raises ValueError unless those are the fields."""
        self._check_open()
        if type(given) is not dict and not isinstance(given, Mapping):
            raise ValueError(f'expected a dict such as {{"x": x}}, not {type(given).__name__}')
        values = {as_text(name): value for name, value in given.items()}
        if len(values) < len(given):
            raise ValueError("a field is named twice, as str and as bytes; leave one of them out")
        if not self._fields:
            if not values:
                raise ValueError("a sample needs at least one field")
            check_paths(values)
        elif values.keys() != self._fields.keys():
            raise ValueError(
                f"sample {self._count} has the fields {listing(values)} but the first has "
                f"{listing(self._fields)}; all samples need the same fields"
            )
        return values

    def _add(self, batch: dict[str, Rows], count: int) -> None:
        _check_room(self._length, self._count + count)
        kinds = {} if self._fields else {name: file_type(name, batch[name]) for name in batch}
        for name, array in self._fields.items():
            batch[name] = conform(name, batch[name], array.shape, array.dtype)
        try:
            for name, kind in kinds.items():
                self._fields[name] = self._create(name, kind, batch[name], self._length)
            for name, array in self._fields.items():
                array.extend(batch[name])
            self._draft.check()
            self._count += count
        except BaseException:
            self._abandon()  # Some fields may have a sample that others lack.
            raise

    def _create(
        self, name: str, kind: h5py.h5t.TypeID, first: Rows, length: int | None
    ) -> ArrayWriter:
        shape, dtype = first.shape[1:], first.dtype
        return create_array(self._draft, name, kind, shape, dtype, length=length, gzip=self._gzip)

    def _abandon(self) -> None:
        """Discard, and raise a write's failure, of which any other error is only a consequence."""
        try:
            if not self._draft.closed:
                self._failed = True
                self._draft.check()
        finally:
            self.discard()


def check_paths(names: Collection[str]) -> None:
    for name in names:
        if not isinstance(name, str) or "\0" in name or {"", "."} & set(name.split("/")):
            raise ValueError(f'{name!r} cannot name a field; use "image" or "obs/image", say')
        if any(str(other).startswith(f"{name}/") for other in names):
            raise ValueError(f"{quoted(name)} is both a field and a group of fields")


def _checked_length(length: int | None) -> int | None:
    if length is not None and operator.index(length) < 0:
        raise ValueError(f"length is {length}; give the number of samples, or None")
    return length


def _check_room(length: int | None, count: int) -> None:
    if length is not None and count > length:
        raise ValueError(f"length is {length}, and more samples than that came")


def _check_full(length: int | None, count: int) -> None:
    if length not in (None, count):
        raise ValueError(
            f"length is {length} but {count} samples came, so the file was not written; leave "
            "length out if it is not certain"
        )
