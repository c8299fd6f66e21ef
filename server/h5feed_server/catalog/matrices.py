"""Checks that the sparse matrices of a field agree in themselves and with each other."""

import posixpath

import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.permutation import Indices
from h5feed_server.catalog.bounds import Pieces
from h5feed_server.catalog.content import Content
from h5feed_server.catalog.finder import Location, SourceFinder
from h5feed_server.catalog.model import Source
from h5feed_server.catalog.types import element_of
from h5feed_server.config.model import FieldConfig
from h5feed_server.index.model import hdf5_path, place
from h5feed_server.index.outlines import ObjectKind, Outline
from h5feed_server.ints import broadcast, collapse, expand, pick

_ALIGN_GENES = (
    "give all files the same genes in the same order, as anndata.concat does, or serve them as "
    "separate datasets"
)


def sparse_content(finder: SourceFinder, config: FieldConfig, location: Location) -> Content:
    matches, outlines = finder.matches, finder.outlines(location)
    _check_alike(finder, location, outlines)
    for key in config.given & {"ragged", "unpack", "column", "categorical", "axis"}:
        raise ConfigError(f"{_place(finder, location, 0)} is a sparse matrix; remove {key}")
    members = [location.member(name) for name in ("data", "indices", "indptr")]
    finder.find(members)
    data, indices, pointers = map(finder.source, members)
    for source, kinds in ((data, "biufc"), (indices, "iu"), (pointers, "iu")):
        if not source.holds_only(kinds) or len(source.shape) != 1:
            raise ConfigError(
                f"{matches.place(source, 0)} is not the flat array of numbers that a sparse "
                "matrix has there; write the matrix again"
            )
    rows = np.array([outline.shape[0] for outline in outlines])
    _check_length(finder, indices, broadcast(data.shape[0], data.size), "one for each value")
    _check_length(finder, pointers, rows + 1, "one more than the matrix has rows")
    bounds = _bounds(finder, members[2], broadcast(data.shape[0], data.size))
    first = matches.per_item(data, collapse(rows.cumsum() - rows))
    count = matches.per_item(data, collapse(rows))
    dtype, shape = element_of(config, matches, data).dtype, (count, outlines[0].shape[1])
    return Content(config, data, dtype, shape, pieces=Pieces(bounds, first, count), indices=indices)


def check_genes(finder: SourceFinder, location: Location) -> None:
    """Refuses dense AnnData matrices whose columns have different names."""
    parent, name = posixpath.split(location.array.path.rstrip("/"))
    if posixpath.basename(parent) == "layers":
        parent, name = posixpath.dirname(parent), "X"
    if name != "X" or finder.source(location).size == 1:
        return
    [(_, var)] = finder.identify([location.at(posixpath.join(parent, "var"))])
    if var.kind is ObjectKind.GROUP:
        _check_same_genes(finder, location, finder.outlines(location))


def _check_alike(finder: SourceFinder, location: Location, outlines: list[Outline]) -> None:
    first = outlines[0]
    for array, outline in enumerate(outlines):
        if outline.kind is ObjectKind.CSC:
            raise ConfigError(
                f"{_place(finder, location, array)} is a CSC matrix, in which each row is spread "
                "over the whole file; write it as CSR, as after `adata.X = adata.X.tocsr()`"
            )
        if not outline.shape:
            raise ConfigError(
                f"{_place(finder, location, array)} is {outline.kind.value} but "
                f"{_place(finder, location, 0)} is {first.kind.value}; store them alike"
            )
        if outline.shape[1] != first.shape[1]:
            raise ConfigError(
                f"{_place(finder, location, array)} has {outline.shape[1]} genes or columns but "
                f"{_place(finder, location, 0)} has {first.shape[1]}; {_ALIGN_GENES}"
            )
    _check_same_genes(finder, location, outlines)


def _check_same_genes(finder: SourceFinder, location: Location, outlines: list[Outline]) -> None:
    named = [(array, outline.genes) for array, outline in enumerate(outlines) if outline.genes]
    for array, genes in named:
        if genes != named[0][1]:
            raise ConfigError(
                f"the genes of {_place(finder, location, array)} differ from those of "
                f"{_place(finder, location, named[0][0])}, so a column would mean different "
                f"things; {_ALIGN_GENES}"
            )


def _check_length(finder: SourceFinder, source: Source, wanted: Indices, reason: str) -> None:
    if (unequal := source.shape[0] != wanted).any():
        array = int(unequal.argmax())
        raise DataError(
            f"{finder.matches.place(source, array)} has {pick(source.shape[0], array)} entries "
            f"and needs {wanted[array]}, {reason}; write the matrix again"
        )


def _bounds(finder: SourceFinder, location: Location, stored: Indices) -> Indices:
    """The row pointers of all matrices as one, given how many values each matrix stores."""
    values = finder.values(location)
    pointers, (owner, number) = values.data.astype(np.int64), expand(values.sizes)
    closing, total = number == values.sizes[owner] - 1, stored[owner]
    faults = {
        "must be 0": (number == 0) & (pointers != 0),
        "reaches past the last value": pointers > total,
        "is less than the one before it": (number > 0) & (pointers < np.roll(pointers, 1)),
        "leaves the last values out": closing & (pointers < total),
    }
    for fault, wrong in faults.items():
        if wrong.any():
            array, entry = values.array_at(at := int(wrong.argmax()))
            raise DataError(
                f"entry {entry} of {finder.matches.place(finder.source(location), array)} is "
                f"{pointers[at]}, which {fault}, in a matrix of {stored[array]} values; write "
                "the matrix again"
            )
    return np.append((pointers + (stored.cumsum() - stored)[owner])[~closing], stored.sum())


def _place(finder: SourceFinder, location: Location, array: int) -> str:
    matches, path = finder.matches, location.array
    file = array if path.per_file else pick(matches.file, array)
    item = "/" if path.per_file else matches.paths[array]
    return place(finder.paired(location)[file].name, hdf5_path(item, path.path))
