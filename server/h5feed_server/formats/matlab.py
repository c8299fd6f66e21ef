"""MATLAB 7.3: empty arrays, logicals, complex numbers, characters and sparse matrices.

Its cell arrays and struct arrays are arrays of references, which `references` follows.
"""

import h5py
import numpy as np
from msgspec.structs import replace

from h5feed_server.formats.model import Kind, Meaning
from h5feed_server.formats.node import Node
from h5feed_server.index.encodings import Unservable

MARKS = frozenset({"MATLAB_class"})
_PLAIN = Meaning(format="MATLAB", reversed_axes=True)
_TYPES = {"double": "float64", "single": "float32", "logical": "bool", "char": "uint16"}
_TYPES |= {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}
_MOST_AXES = 32


def meaning(node: Node) -> Meaning | None:
    if not node.is_array:
        return _of_matrix(node) if node.has("MATLAB_sparse") else None
    in_matrix = node.name == "data" and node.parent.has("MATLAB_sparse")
    if not (name := (node.parent if in_matrix else node).text("MATLAB_class")):
        return None
    if node.has("MATLAB_object_decode"):
        problem = (
            f"is an object of the class {name}, which only MATLAB can read; save its numbers as a "
            "matrix, or its text with cellstr"
        )
        return replace(_PLAIN, problem=problem)
    found = replace(_PLAIN, characters=name == "char")
    if node.numbers("MATLAB_empty").any():
        return replace(found, shape=_empty_shape(node), empty=True, dtype=_TYPES.get(name, ""))
    stored = node.handle.dtype
    if name == "logical" and stored == np.uint8:
        return replace(found, dtype="bool")
    if stored.names == ("real", "imag") and stored["real"].kind == "f":
        part = stored["real"]
        if stored == np.dtype([("real", part), ("imag", part)]) and part.itemsize in (4, 8):
            both = np.dtype(f"c{stored.itemsize}").newbyteorder(part.byteorder)
            return replace(found, dtype=str(both))
    return found


def why_no_data(node: Node) -> str:
    return "is MATLAB's own" if node.name in ("#refs#", "#subsystem#") else ""


def _empty_shape(node: Node) -> tuple[int, ...]:
    """An empty array stores its extents in place of its values, and in MATLAB's order."""
    listed = node.handle.rank == 1 and node.handle.shape[0] <= _MOST_AXES
    extents = np.zeros(node.handle.shape if listed else 0, np.int64)
    if listed:
        node.handle.read(h5py.h5s.ALL, h5py.h5s.ALL, extents)
    if extents.all() or extents.min() < 0:
        raise Unservable("is marked as empty, but does not hold its extents; write it again")
    return tuple(extents.tolist()[::-1])


def _of_matrix(node: Node) -> Meaning:
    """A column is a sample, which is also how HDF5 shows a dense matrix."""
    rows, pointers = node.numbers("MATLAB_sparse"), node / "jc"
    if not (pointers.is_array and pointers.handle.rank == 1 and len(rows) == 1 and rows[0] >= 0):
        raise Unservable("is a sparse matrix without a valid shape; write it again")
    return replace(
        _PLAIN,
        kind=Kind.SPARSE,
        parts={"values": "data", "indices": "ir", "pointers": "jc"},
        shape=(max(pointers.handle.shape[0] - 1, 0), int(rows[0])),
        empty=not node.holds("data"),
        dtype=(meaning(node / "data") or _PLAIN).dtype,
        sample_axis=0,
    )
