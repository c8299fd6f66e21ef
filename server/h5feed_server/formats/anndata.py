"""AnnData, in all its encodings: sparse matrices, categoricals, masks and the names of genes."""

from msgspec.structs import replace

from h5feed_protocol.text import quoted
from h5feed_server.formats.model import ColumnNames, Kind, Meaning, StoredLabel, TableColumn
from h5feed_server.formats.node import CSR_ARRAYS, OF_GENES, ROW_NAMES, Node, as_names, matrix_shape
from h5feed_server.index.encodings import Unservable

MARKS = frozenset({"encoding-type", "categories"})
_PLAIN = Meaning(format="AnnData")
_NOT_BY_CELL = {
    "var": OF_GENES,
    "varm": OF_GENES,
    "varp": OF_GENES,
    "obsp": "relates cells to each other",
    "uns": "is not stored by cell",
    "raw": "is an earlier state of X; name its matrix in fields to serve that",
    "layers": 'holds other forms of X; name one in fields, as "layers/NAME", to serve it',
}


def meaning(node: Node) -> Meaning | None:
    found = _meaning(node)
    if node.parent.name in ("var", "varm") and (genes := _index_of(node.parent.parent / "var")):
        is_column = found and found.kind in (Kind.ARRAY, Kind.CATEGORICAL, Kind.NULLABLE)
        if found and is_column and not (node.is_array and not node.handle.rank):
            return replace(found, columns=ColumnNames(0, genes))
    return found


def _meaning(node: Node) -> Meaning | None:
    if node.is_array:
        return _of_array(node)
    encoding = node.text("encoding-type") or node.text("h5sparse_format")
    if node.holds("codes", "categories"):
        categories = _listed(node / "categories")
        return replace(
            _PLAIN, kind=Kind.CATEGORICAL, parts={"values": "codes"}, categories=categories
        )
    if encoding.startswith("nullable") and node.holds("values", "mask"):
        return replace(_PLAIN, kind=Kind.NULLABLE, parts={"values": "values", "mask": "mask"})
    if encoding[:3] in ("csr", "csc") and node.holds(*CSR_ARRAYS.values()):
        return _of_matrix(node, encoding[:3])
    return replace(_PLAIN, kind=Kind.GROUP, sample_axis=0) if _is_anndata(node) else None


def why_no_data(node: Node) -> str:
    if node.name == "__categories":
        return "holds the categories of its group's columns"
    if node.name and node.name == node.parent.text("_index"):
        return ROW_NAMES
    reason = _NOT_BY_CELL.get(node.name.partition(".")[0], "")
    return reason if reason and _is_anndata(node.parent) else ""


def _is_anndata(group: Node) -> bool:
    return group.text("encoding-type") == "anndata" or group.holds("X", "obs", "var")


def _is_categorical(group: Node) -> bool:
    """Plain HDF5 may have arrays named codes and categories too, among others."""
    alone = group.path != "/" and group.handle.get_num_objs() == 2
    return alone or group.text("encoding-type") == "categorical"


def _of_array(node: Node) -> Meaning | None:
    if node.has("categories") and node.parent.has("_index"):
        categories = node.follow(node.attribute("categories"), "its categories").labels()
        return replace(_PLAIN, kind=Kind.CATEGORICAL, categories=categories)
    if node.name == "codes" and node.parent.holds("categories") and _is_categorical(node.parent):
        categories = _listed(node.parent / "categories")
        return replace(_PLAIN, kind=Kind.CATEGORICAL, categories=categories, keeps_type=True)
    if node.name in ("obs", "var") and node.handle.dtype.names and _is_anndata(node.parent):
        return replace(_PLAIN, table=tuple(_old_column(node, n) for n in node.handle.dtype.names))
    if node.handle.rank == 2 and (genes := _genes(node)):
        return replace(_PLAIN, columns=genes, sample_axis=0)
    return _PLAIN if node.has("encoding-type") or node.parent.has("_index") else None


def _old_column(table: Node, name: str) -> TableColumn:
    """Before version 0.7 a frame was one compound, with its categories under `uns`."""
    listed = table.parent / f"uns/{name}_categories"
    coded = listed.is_array and table.handle.dtype[name].kind in "iu"
    return TableColumn(name, name, categories=listed.labels() if coded else None)


def _of_matrix(node: Node, form: str) -> Meaning:
    matrix = replace(_PLAIN, kind=Kind.SPARSE, parts=CSR_ARRAYS, sample_axis=0)
    if form == "csc":
        problem = (
            "is a CSC matrix, in which each row is spread over the whole file; write it as CSR, as "
            "after `adata.X = adata.X.tocsr()`"
        )
        return replace(matrix, problem=problem)
    shape = node.numbers("shape" if node.has("shape") else "h5sparse_shape")
    return replace(matrix, shape=matrix_shape(shape), columns=_genes(node))


def _genes(matrix: Node) -> ColumnNames | None:
    """The index of the frame that describes the columns of `X` or of a layer."""
    if matrix.name in ("X", "raw.X"):
        var = matrix.parent / matrix.name.replace("X", "var")
    elif matrix.parent.name == "layers":
        var = matrix.parent.parent / "var"
    else:
        return None
    return ColumnNames(1, genes) if (genes := _index_of(var)) else None


def _index_of(frame: Node) -> tuple[str, ...]:
    if frame.is_array and "index" in (frame.handle.dtype.names or ()):
        return as_names(frame.labels("index"))
    index = frame.text("_index")
    return as_names(_listed(frame / index)) if index and frame / index else ()


def _listed(node: Node) -> tuple[StoredLabel, ...]:
    """The values of a column, in whichever encoding. One that is missing is empty text."""
    found = _meaning(node) or _PLAIN
    values = (node / found.parts.get("values", ".")).labels()
    if found.categories is not None:
        labels = dict[StoredLabel, StoredLabel](enumerate(found.categories))
        return tuple(labels.get(code, b"") for code in values)
    if found.kind is Kind.NULLABLE:
        if len(mask := (node / "mask").labels()) != len(values):
            raise Unservable(
                f"takes names from {quoted(node.path)}, which has {len(values)} values but a mask "
                f"of {len(mask)}; write it again"
            )
        return tuple(b"" if masked else value for value, masked in zip(values, mask, strict=True))
    return values
