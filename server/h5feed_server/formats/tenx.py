"""The matrices of 10x Genomics, which store each cell as a column of a CSC matrix."""

from h5feed_server.formats.model import ColumnNames, Kind, Meaning
from h5feed_server.formats.node import OF_GENES, ROW_NAMES, Node, as_names
from h5feed_server.index.encodings import Unservable

MARKS = frozenset[str]()
_PARTS = {"values": "data", "indices": "indices", "pointers": "indptr"}
_GENES = (("features/id", "features/name"), ("genes", "gene_names"))
"""The identifiers and the symbols, since Cell Ranger 3 and before it."""


def meaning(node: Node) -> Meaning | None:
    if not _is_matrix(node):
        return None
    shape = (node / "shape").read()
    if shape.shape != (2,) or shape.dtype.kind not in "iu" or shape.min() < 0:
        raise Unservable("is a sparse matrix without a valid shape; write it again")
    names = [as_names((node / path).labels()) for pair in _GENES for path in pair if node / path]
    return Meaning(
        Kind.SPARSE,
        "10x Genomics",
        parts=_PARTS,
        shape=tuple(shape.tolist()[::-1]),
        columns=ColumnNames(1, names[0], names[1] if names[1:] else ()) if names else None,
        sample_axis=0,
    )


def why_no_data(node: Node) -> str:
    if node.name in (*_PARTS.values(), "shape") or not _is_matrix(node.parent):
        return ""
    return ROW_NAMES if node.name == "barcodes" else OF_GENES


def _is_matrix(group: Node) -> bool:
    """Other writers store a shape in this way too, so only the barcodes tell what a column is."""
    return group.holds("barcodes", "shape", *_PARTS.values())
