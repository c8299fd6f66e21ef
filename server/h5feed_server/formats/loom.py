"""Loom, whose matrices have a row for each gene and a column for each cell."""

from h5feed_server.formats.model import ColumnNames, Kind, Meaning
from h5feed_server.formats.node import OF_GENES, Node, as_names

MARKS = frozenset[str]()
_GENES = ("Accession", "ensembl_id", "Gene", "var_names", "gene_name", "gene_names")
"""The attributes of rows in which writers name genes, with the identifiers first."""
_NOT_BY_CELL = {
    "attrs": "describes the file",
    "row_attrs": OF_GENES,
    "row_graphs": "relates genes to each other",
    "col_graphs": "relates cells to each other",
    "layers": 'holds other forms of the matrix; name one in fields, as "layers/NAME", to serve it',
}


def meaning(node: Node) -> Meaning | None:
    if node.is_group:
        return Meaning(Kind.GROUP, "loom", sample_axis=1) if _is_loom(node) else None
    if not (node.is_array and node.handle.rank):
        return None
    if node.parent.name == "col_attrs" and _is_loom(node.parent.parent):
        return Meaning(format="loom", sample_axis=0)
    root = node.parent.parent if node.parent.name in ("layers", "row_attrs") else node.parent
    if not (node.name == "matrix" or root is not node.parent) or not _is_loom(root):
        return None
    found = [listed for name in _GENES if (listed := root / f"row_attrs/{name}").is_array]
    names = [as_names(listed.labels()) for listed in found[:1] + found[1:][-1:]]
    genes = ColumnNames(0, names[0], names[1] if names[1:] else ()) if names else None
    by_cell = node.parent.name != "row_attrs"
    return Meaning(format="loom", columns=genes, sample_axis=1 if by_cell else None)


def why_no_data(node: Node) -> str:
    reason = _NOT_BY_CELL.get(node.name, "")
    return reason if reason and _is_loom(node.parent) else ""


def _is_loom(group: Node) -> bool:
    return group.holds("matrix", "row_attrs", "col_attrs")
