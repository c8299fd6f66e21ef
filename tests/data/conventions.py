"""Writes files as the libraries of some formats do, with h5py alone."""

import pickle

import h5py
import numpy as np

from h5feed_server.plan.outputs import field_infos
from tests.data.inprocess import InProcess, planned

TEXT = h5py.string_dtype()


def served(files, **keys):
    """All samples in order. They are read shuffled and in parts, so that a batch crosses files."""
    with InProcess(files, **keys) as dataset:
        order = np.random.default_rng(0).permutation(len(dataset))
        batch, back = dataset.batch(order, parts=2, portions=2), np.argsort(order)
    return {
        name: [values[at] for at in back] if isinstance(values, list) else values[back]
        for name, values in batch.items()
    }


def field(files, path, **keys):
    return served(files, fields={"x": {"path": path, **keys}})["x"]


def info(files, path, **keys):
    return field_infos(planned(files, fields={"x": {"path": path, **keys}}).catalog)[0]


def labels(files, path, **keys):
    names = [*info(files, path, **keys).categories, None]
    return [names[code] for code in field(files, path, **keys)]


def same(got, wanted, dtype=None):
    np.testing.assert_array_equal(got, np.asarray(wanted, dtype), strict=True)


def put(file, path, values, attributes=(), **options):
    array = file.create_dataset(path, data=values, **options)
    array.attrs.update(attributes)
    return array


def csr(group, matrix, names=("data", "indices", "indptr")):
    rows, columns = np.nonzero(matrix)
    pointers = np.searchsorted(rows, np.arange(len(matrix) + 1))
    group.update(zip(names, (matrix[rows, columns], columns, pointers), strict=True))
    return group


def gene_counts(genes, cells=2):
    """Gene "a" is 1 in every cell, "b" is 2, and so on."""
    return np.tile(np.float32([ord(gene[0]) - 96 for gene in genes]), (cells, 1))


def h5ad(path, genes="abc", sparse=False, cells=2, **options):
    matrix = gene_counts(genes, cells)
    with h5py.File(path, "w") as file:
        for name, index in (("obs", map(str, range(cells))), ("var", genes)):
            put(file, f"{name}/_index", np.array(list(index), TEXT))
            file[name].attrs.update({"_index": "_index", "encoding-type": "dataframe"})
        for name in ("X", "layers/counts"):
            if sparse:
                group = csr(file.create_group(name), matrix)
                group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
            else:
                put(file, name, matrix, **options)
    return path


def tenx(path, genes):
    with h5py.File(path, "w") as file:
        group = csr(file.create_group("matrix"), gene_counts(genes))
        group["shape"], group["barcodes"] = [len(genes), 2], np.array(["A", "C"], "S")
        group["features/id"] = np.array(list(genes), "S")
        group["features/name"] = np.array([gene.upper() for gene in genes], "S")
    return path


def loom(path, genes, cells=2):
    with h5py.File(path, "w") as file:
        put(file, "matrix", gene_counts(genes, cells).T, chunks=(2, 2), compression="gzip")
        file["row_attrs/Gene"] = np.array(list(genes), TEXT)
        file["col_attrs/cluster"] = np.arange(cells) % 2
    return path


def obs_column(path, name, form, values, other):
    """Adds a column whose `other` array is its categories or its mask."""
    values, other = (np.array(a, TEXT if isinstance(a[0], str) else None) for a in (values, other))
    with h5py.File(path, "r+") as file:
        if form == "old":
            categories = put(file, f"obs/__categories/{name}", other)
            put(file, f"obs/{name}", values.astype("i1"), {"categories": categories.ref})
        elif form == "plain":
            put(file, f"obs/{name}", values)
        else:
            group = file.create_group(f"obs/{name}")
            group.attrs["encoding-type"] = form
            coded = form == "categorical"
            group["codes" if coded else "values"] = values.astype("i1") if coded else values
            group["categories" if coded else "mask"] = other
    return path


def netcdf(path, coordinates, variables, **options):
    """Each variable is its dimensions, its stored numbers and its attributes. Time is unlimited."""
    with h5py.File(path, "w") as file:
        file.attrs["_NCProperties"] = np.bytes_("version=2")
        for name, given in coordinates.items():
            values, attributes = given if isinstance(given, tuple) else (given, {})
            maxshape = (None,) if name == "time" else None
            put(file, name, values, attributes, maxshape=maxshape).make_scale(name)
        for name, (dimensions, values, attributes) in variables.items():
            limits = [
                None if d == "time" else n for d, n in zip(dimensions, values.shape, strict=True)
            ]
            array = put(file, name, values, attributes, maxshape=limits, **options)
            for axis, dimension in zip(array.dims, dimensions, strict=True):
                axis.attach_scale(file[dimension])
    return path


def fixed_frame(path, *blocks):
    """Each block is a dict of columns of one type."""
    with h5py.File(path, "w") as file:
        file.create_group("df").attrs["pandas_type"] = np.bytes_("frame")
        for number, block in enumerate(blocks):
            put(file, f"df/block{number}_items", np.array(list(block), "S"))
            values = np.stack(list(block.values()), axis=1)
            put(file, f"df/block{number}_values", values, {"transposed": np.uint8(1)})
    return path


def table_frame(path, block, categories=None, **data_columns):
    """`categories` are those of every data column."""
    values = np.stack(list(block.values()), axis=1)
    members = {"index": np.arange(len(values)), "values_block_0": values, **data_columns}
    table = np.empty(len(values), [(n, a.dtype, a.shape[1:]) for n, a in members.items()])
    attributes = {"values_block_0_kind": np.bytes_(pickle.dumps(list(block), 0))}
    with h5py.File(path, "w") as file:
        for name, column in members.items():
            table[name] = column
            if categories and name in data_columns:
                attributes[f"{name}_meta"] = np.bytes_("category")
                listed = np.array(list(enumerate(categories)), [("index", "i8"), ("values", "S4")])
                put(file, f"df/meta/{name}/meta/table", listed)
        put(file, "df/table", table, attributes)
        file["df"].attrs["pandas_type"] = np.bytes_("frame_table")
    return path


def _matlab_value(file, path, value):
    """Arrays have HDF5's order of axes here, and a list is a cell array with one row."""
    if isinstance(value, list):
        names = (f"#refs#/{path.replace('/', '.')}{number}" for number in range(len(value)))
        cells = [[_matlab_value(file, *pair).ref] for pair in zip(names, value, strict=True)]
        return put(file, path, np.array(cells, h5py.ref_dtype), {"MATLAB_class": b"cell"})
    kind = "char" if isinstance(value, str) else "logical" if value.dtype == bool else "double"
    if kind == "char":
        value = np.frombuffer(value.encode("utf-16-le"), "u2")[:, None]
    elif value.dtype.kind in "bc":
        value = value.view("u1" if kind == "logical" else [("real", "f8"), ("imag", "f8")])
    if value.size:
        return put(file, path, value, {"MATLAB_class": np.bytes_(kind)})
    marks = {"MATLAB_class": np.bytes_(kind), "MATLAB_empty": np.uint8(1)}
    return put(file, path, np.uint64(value.shape[::-1]), marks)


def mat(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            _matlab_value(file, name, value)
    return path


def nwb(path, counts, gains=None, **attributes):
    with h5py.File(path, "w") as file:
        put(file, "acquisition/lfp/data", np.tile(np.int16(counts), (4, 1)), attributes)
        file["acquisition/lfp"].attrs["neurodata_type"] = "ElectricalSeries"
        if gains:
            file["acquisition/lfp/channel_conversion"] = np.float32(gains)
    return path
