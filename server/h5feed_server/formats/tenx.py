"""The matrices of 10x Genomics, which store each cell as a column of a CSC matrix."""

from h5feed_server.formats.model import ColumnNames, Kind, Meaning
from h5feed_server.formats.node import CSR_ARRAYS, OF_GENES, ROW_NAMES, Node, as_names, matrix_shape

MARKS = frozenset[str]()
_GENES = (("features/id", "features/name"), ("genes", "gene_names"))
"""The identifiers and the symbols, since Cell Ranger 3 and before it."""


def meaning(node: Node) -> Meaning | None:
    if not _is_matrix(node):
        return None
    shape = matrix_shape((node / "shape").read())
    names = [as_names((node / path).labels()) for pair in _GENES for path in pair if node / path]
    return Meaning(
        Kind.SPARSE,
        "10x Genomics",
        parts=CSR_ARRAYS,
        shape=shape[::-1],
        columns=ColumnNames(1, names[0], names[1] if names[1:] else ()) if names else None,
        sample_axis=0,
    )


def why_no_data(node: Node) -> str:
    if node.name in (*CSR_ARRAYS.values(), "shape") or not _is_matrix(node.parent):
        return ""
    return ROW_NAMES if node.name == "barcodes" else OF_GENES


def _is_matrix(group: Node) -> bool:
    """Other writers store a shape in this way too, so only the barcodes tell what a column is."""
    return group.holds("barcodes", "shape", *CSR_ARRAYS.values())
