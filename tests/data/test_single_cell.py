"""Sparse matrices and categoricals, against anndata and SciPy."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import h5feed
from h5feed import ConfigError, DataError
from h5feed_server.tools.commands.app import app
from tests.data.files import epoch
from tests.data.inprocess import InProcess, planned
from tests.storage.servers import HttpServer

GENES = [f"gene{number}" for number in range(50)]
CSR = ("x_data", "x_indices", "x_indptr")


def cells(path, count, types, genes=GENES, form="csr", **options):
    rng = np.random.default_rng(count)
    dense = rng.integers(1, 9, (count, len(genes))) * (rng.random((count, len(genes))) < 0.2)
    dense[[0, count // 2, -1]] = 0
    x = dense.astype("f4") if form == "dense" else scipy.sparse.csr_matrix(dense, dtype="f4")
    labels = pd.Categorical(rng.choice([*types, None], count), types)
    names = pd.Index([f"{path.stem}-{number}" for number in range(count)], dtype=object)
    obs = pd.DataFrame({"cell_type": labels, "depth": dense.sum(axis=1)}, names)
    var = pd.DataFrame(index=pd.Index(genes, dtype=object))
    data = anndata.AnnData(x.tocsc() if form == "csc" else x, obs, var, layers={"twice": 2 * x})
    data.write_h5ad(path, **options)
    return path


@pytest.fixture(scope="module")
def atlas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("atlas")
    files = [
        cells(folder / "one.h5ad", 40, ["T", "B"]),
        cells(folder / "two.h5ad", 30, ["NK", "T", "Mono"], compression="gzip"),
    ]
    return files, anndata.concat(list(map(anndata.read_h5ad, files)))


def test_rows_and_labels_equal_those_of_anndata_concat(opened, atlas):
    files, joined = atlas
    dataset = opened(files, fields={"x": "X", "twice": "layers/twice", "type": "obs/cell_type"})
    got = epoch(dataset, 16, shuffle=True)
    assert np.array_equal(got["x"], joined.X.toarray()[got["_index"]])
    assert np.array_equal(got["twice"], 2 * got["x"])
    categories = dataset.fields["type"].categories
    assert categories == ["B", "Mono", "NK", "T"] and -1 in got["type"]
    labels = joined.obs["cell_type"].cat.set_categories(categories)
    assert np.array_equal(got["type"], labels.cat.codes.to_numpy()[got["_index"]])
    shape, dtype = dataset.fields["x"]
    assert (shape, dtype, dataset.fields["x"].categories) == ((50,), np.float32, None)


def test_categories_keep_their_stored_order_or_that_of_a_list(atlas):
    files, joined = atlas
    assert planned(files[0], fields=["obs/cell_type"]).catalog.fields[0].categories == ("T", "B")
    fields = {"y": {"path": "obs/cell_type", "categorical": ["T", "B"]}}
    with InProcess(files, fields=fields, where={"y": ["B"]}) as dataset:
        assert len(dataset) == (joined.obs["cell_type"] == "B").sum()
        assert set(dataset.batch(range(len(dataset)))["y"]) == {1}
        assert '"Mono", "NK"' in dataset.planned.catalog.warnings[0]


def test_csr_batches_equal_scipy_alone_and_in_bundles(opened, atlas):
    files, joined = atlas
    dataset = opened(files, fields={"x": {"path": "X", "sparse": True}})
    assert tuple(dataset.fields) == CSR and dataset.fields["x_indices"].width == 50
    dense, loader = joined.X.toarray(), h5feed.Loader(dataset, 2, shuffle=True, meta=True)
    for _ in range(12):  # A quick trainer is given bundles after some batches.
        for batch in loader:
            rows = scipy.sparse.csr_array(tuple(map(batch.get, CSR)), (2, 50))
            assert np.array_equal(rows.toarray(), dense[batch["_index"]])
    for sample, row in zip(dataset.__getitems__([3, 0, 41]), dense[[3, 0, 41]], strict=True):
        rows = scipy.sparse.csr_array(tuple(map(sample.get, CSR)), (1, 50))
        assert np.array_equal(rows.toarray()[0], row)
    assert dataset[[]]["x_indptr"].tolist() == [0]


def test_cells_come_from_urls_in_shuffle_windows(opened, atlas):
    files, joined = atlas
    with HttpServer(files[0].parent) as server:
        urls = [server.url(file.name) for file in files]
        dataset = opened(urls, fields=["X", "obs/cell_type"], where={"cell_type": "T"})
        got = epoch(dataset, 8, shuffle=True)
    wanted = joined[joined.obs["cell_type"] == "T"].X.toarray()
    assert len(got["X"]) == len(wanted) and np.array_equal(got["X"], wanted[got["_index"]])


@pytest.mark.slow
def test_a_transform_gets_dense_rows(opened, atlas):
    files, joined = atlas
    dataset = opened(files, fields=["X"], transform=lambda sample, _: {"sum": sample["X"].sum()})
    assert np.array_equal(epoch(dataset, 32)["sum"], joined.obs["depth"])


def test_a_repeated_index_is_summed_as_scipy_does(tmp_path):
    with h5py.File(path := cells(tmp_path / "a.h5ad", 9, ["T"]), "a") as file:
        file["X/indices"][1] = file["X/indices"][0]
    with InProcess(path, fields=["X"]) as dataset:
        assert np.array_equal(dataset.batch(range(9))["X"], anndata.read_h5ad(path).X.toarray())


def test_inspect_describes_a_config_with_csr_arrays_and_names(tmp_path, atlas, capsys):
    fields = '{ x = { path = "X", sparse = true }, origin = { name = "file" } }'
    (tmp_path / "a.toml").write_text(f'[datasets.a]\nfiles = "{atlas[0][0]}"\nfields = {fields}')
    app(["inspect", str(tmp_path / "a.toml")], standalone_mode=False)
    assert {"x_data", "origin"} <= set(capsys.readouterr().out.split())


def test_a_glob_names_the_columns_of_obs(atlas):
    with InProcess(atlas[0], fields=["X", "obs/*"], meta=True) as dataset:
        assert [key for key in dataset.batch([0]) if key[0] != "_"] == ["X", "cell_type", "depth"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"genes": GENES[1:]}, 'odd.h5ad differ .* lacks "gene0".* column.* default'),
        ({"form": "csc"}, "odd.h5ad is a CSC matrix.*tocsr"),
        ({"form": "dense"}, "odd.h5ad is a dense array but"),
    ],
)
def test_files_that_do_not_go_together_are_named(tmp_path, atlas, options, message):
    with pytest.raises(ConfigError, match=message):
        planned([atlas[0][0], cells(tmp_path / "odd.h5ad", 5, ["T"], **options)], fields=["X"])


@pytest.mark.parametrize(("group", "genes"), [("matrix", "features/id"), ("GRCh38", "genes")])
def test_a_10x_matrix_gives_a_row_for_each_cell(tmp_path, group, genes):
    matrix = scipy.sparse.csc_array(np.random.default_rng(0).integers(3, size=(7, 11), dtype="i4"))
    with h5py.File(tmp_path / "tenx.h5", "w") as file:
        file[f"{group}/indices"] = matrix.indices.astype("i8")
        for name in ("data", "indptr", "shape"):
            file[f"{group}/{name}"] = getattr(matrix, name)
        file[f"{group}/barcodes"] = np.arange(11).astype("S")
        file[f"{group}/{genes}"] = np.array(GENES[:7], "S")
    with InProcess(tmp_path / "tenx.h5", fields={"x": group}) as dataset:
        assert np.array_equal(dataset.batch(range(len(dataset)))["x"], matrix.toarray().T)


@pytest.mark.parametrize(
    ("path", "entry", "value", "message"),
    [
        ("X/indptr", 0, 1, 'entry 0 of "/X/indptr" in .*bad.h5ad is 1, which must be 0'),
        ("X/indptr", 4, 0, "entry 4 of .* less than the one before"),
        ("X/indptr", 9, 10**6, "entry 9 of .* reaches past"),
        ("obs/cell_type/codes", 2, 1, "entry 2 of .* is 1, but there are 1 categories"),
        ("X/indices", 3, 50, "sample 1 .*bad.h5ad: entry 3 of its indices is 50"),
        ("X/indices", 3, -1, "sample 1 .*bad.h5ad: entry 3 of its indices is -1"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, path, entry, value, message):
    with h5py.File(cells(tmp_path / "bad.h5ad", 9, ["T"]), "a") as file:
        file[path][entry] = value
    fields = ["X", "obs/cell_type"]
    with (
        pytest.raises(DataError, match=message),
        InProcess(tmp_path / "bad.h5ad", fields=fields) as ds,
    ):
        ds.batch(range(9))
