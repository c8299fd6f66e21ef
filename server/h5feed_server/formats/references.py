"""Follows an array's object references to the arrays that hold its values, as a cell array's do."""

from collections.abc import Iterator
from typing import Any, TypeVar

import h5py
import numpy as np
from numpy.typing import NDArray

from h5feed_server.formats import matlab
from h5feed_server.formats.model import Meaning, Referents
from h5feed_server.formats.node import Node
from h5feed_server.index.encodings import Unservable, load_filters, plain, reads_other_files
from h5feed_server.index.queries import QueriedFile
from h5feed_server.store import hdf5
from h5feed_server.store.hdf5 import Handle

Extent = TypeVar("Extent", int, int | None)


def holds_references(node: Node) -> bool:
    shaped = node.is_array and node.handle.shape is not None
    refers = shaped and node.handle.get_type().get_class() == h5py.h5t.REFERENCE
    return refers and h5py.check_ref_dtype(node.handle.dtype) is h5py.Reference


def referents_of(node: Node) -> Referents:
    """Opens each, so that whatever is wrong with one is known before any sample is read."""
    forms: dict[bool, set[tuple[str, tuple[int, ...]]]] = {False: set(), True: set()}
    for array, found in _followed(node.handle, node.read()):
        shape = array.shape if found.shape is None else found.shape
        if found.characters or h5py.check_string_dtype(array.dtype):
            if np.prod(shape[found.characters :]) > 1:
                raise Unservable("refers to several strings at once; store each by itself")
            forms[found.empty].add(("", ()))
        else:
            forms[found.empty].add((np.dtype(found.dtype or array.dtype).name, shape))
    dtypes, shapes = zip(*forms[False] or sorted(forms[True])[:1] or [("", ())], strict=True)
    if len(set(map(bool, dtypes))) > 1:
        raise Unservable("refers to both text and numbers; store them in two arrays")
    rank = max(map(len, shapes))
    padded = [with_rank(shape, rank) for shape in (*shapes, *(form[1] for form in forms[True]))]
    extents = (axis[0] if len(set(axis)) == 1 else None for axis in zip(*padded, strict=True))
    dtype = np.result_type(*set(dtypes)).name if dtypes[0] else ""
    return Referents(dtype, tuple(extents), blank=not forms[False])


def referred_values(owner: Handle, references: NDArray[Any], form: Referents) -> list[Any]:
    """What these references of an array lead to: UTF-8, or arrays of the form's type and rank."""
    values: list[Any] = []
    for array, found in _followed(owner, references):
        if found.empty:
            shape = with_rank(found.shape or (), len(form.shape))
            values.append(np.empty(shape, form.dtype) if form.dtype else b"")
            continue
        stored = np.empty(array.shape, array.dtype)
        array.read(h5py.h5s.ALL, h5py.h5s.ALL, stored)
        if form.dtype:
            stored = stored.view(found.dtype or plain(stored.dtype)).astype(form.dtype, copy=False)
            values.append(stored.reshape(with_rank(stored.shape, len(form.shape))))
        else:
            texts = strings_of(stored) if found.characters else stored
            values.append(texts.item() if texts.size else b"")
    return values


def strings_of(characters: NDArray[Any]) -> NDArray[Any]:
    """UTF-8 strings, from UTF-16 along the first axis. Blanks that pad a matrix's rows go."""
    rows = np.moveaxis(np.atleast_1d(characters), 0, -1).astype("<u2")
    strings = np.empty(rows.shape[:-1], object)
    for index in np.ndindex(strings.shape):
        text = rows[index].tobytes().decode("utf-16-le", "replace")
        strings[index] = (text.rstrip(" ") if strings.size > 1 else text).encode()
    return strings


def with_rank(shape: tuple[Extent, ...], rank: int) -> tuple[Extent | int, ...]:
    """MATLAB drops the extents of 1 that would come first here. An empty array stays empty."""
    if len(shape) > rank:
        return (0,) * rank
    return (int(0 not in shape),) * (rank - len(shape)) + shape


def _followed(owner: Handle, references: NDArray[Any]) -> Iterator[tuple[Handle, Meaning]]:
    file = QueriedFile(h5py.HLObject(owner).file)
    holder = Node(file, "/")
    holder.handle = owner
    for entry, reference in enumerate(references.flat):
        node = Node(file, "/")  # Finding the path of a reference takes a search of the whole file.
        node.handle = holder.dereference(reference)
        if not node:
            raise Unservable(f"has a reference to nothing as entry {entry}; write the file again")
        found = matlab.meaning(node) or Meaning()
        if found.problem:
            raise Unservable(f"refers in entry {entry} to what {found.problem}")
        if not _holds_values(node, found):
            raise Unservable(
                f"refers in entry {entry} to a group, to further references or to compounds; "
                "only arrays of numbers and strings can be served, so store those in arrays"
            )
        yield node.handle, found


def _holds_values(node: Node, found: Meaning) -> bool:
    if not node.is_array or node.handle.shape is None:
        return False
    dtype, creation = node.handle.dtype, node.handle.get_create_plist()
    if reads_other_files(creation):
        return False
    load_filters(hdf5.filters_of(creation))
    return bool(found.dtype or dtype.kind in "biufc" or h5py.check_string_dtype(dtype))
