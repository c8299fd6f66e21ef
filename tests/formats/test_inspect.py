"""What `inspect` proposes for each library's files gives that library's samples, as pasted."""

import tomllib

import numpy as np
import pytest

from h5feed_server.tools.inspection.as_text import as_text
from h5feed_server.tools.inspection.report import report_on
from tests.formats import test_anndata as anndata
from tests.formats import test_loom as loom
from tests.formats import test_matlab as matlab
from tests.formats import test_netcdf as netcdf
from tests.formats import test_nwb as nwb
from tests.formats import test_pandas as pandas
from tests.formats.served import same, served

pytestmark = pytest.mark.slow


def proposed(folder, *said):
    report = report_on([folder])
    for words in said:
        assert words in " ".join(as_text(report).replace("\n# ", " ").split())
    [table] = tomllib.loads(report.config)["datasets"].values()
    return served(table.pop("files"), **table)


@pytest.mark.parametrize("form", anndata.FORMS)
def test_anndata(tmp_path, form):
    genes = [anndata.shuffled(anndata.GENES, seed) for seed in (1, 2)]
    files = [
        anndata.write(tmp_path, n, genes[n - 1], form, anndata.nullable(n), "string")
        for n in (1, 2)
    ]
    got = proposed(tmp_path, f'columns "{genes[0][0]}", "{genes[0][1]}"', "masked where missing")
    same(got["X"], anndata.frames(files).to_numpy())
    assert got.keys() >= anndata.nullable(1).keys()


def test_anndata_with_other_genes(tmp_path):
    for seed in (1, 2):
        anndata.write(tmp_path, seed, anndata.GENES[seed : seed + 9], obs=anndata.nullable(seed))
    assert "age" in proposed(tmp_path, 'Left out: "X", which cannot be served', "set default")


def test_loom(tmp_path):
    wanted = loom.read([loom.write(tmp_path, seed) for seed in (1, 2)])
    got = proposed(tmp_path, "describes genes")
    assert got.keys() == {"matrix", "cluster", "umap"}
    same(got["matrix"], wanted.to_numpy())
    same(got["cluster"], wanted.index.to_numpy())


def test_netcdf(tmp_path):
    dtype, fill, attributes = netcdf.PACKINGS["single"]
    stored = {n: netcdf.numbers(n, dtype, fill) for n in (1, 2)}
    files = [netcdf.write(tmp_path / f"{n}.nc", stored[n], attributes(n), fill) for n in stored]
    got = proposed(tmp_path, "as netCDF: times 0.01, plus 271, NaN where missing")
    same(got["v"], netcdf.by_xarray(files))


@pytest.mark.parametrize("form", pandas.BLOCKS)
def test_pandas(tmp_path, form):
    files = pandas.saved(tmp_path, [pandas.frame(n, label=np.arange(8)) for n in (1, 2)], form)
    values, labels = proposed(tmp_path).values()
    same(values, pandas.read(files).drop(columns="label").to_numpy())
    same(labels.ravel(), pandas.read(files)["label"].to_numpy())


def test_nwb(tmp_path):
    files = [nwb.write(tmp_path, n, shape=(2000, 3), conversion=0.25 * n) for n in (1, 2)]
    same(proposed(tmp_path, "as NWB: times 0.25", "add window")["data"], nwb.read(files))


@pytest.mark.parametrize("axis", [0, 1])
def test_matlab_cells(tmp_path, axis):
    cells = matlab.trials(1).swapaxes(0, axis)
    names = np.array([*"abcd"], object).reshape(cells.shape)
    path = matlab.write(tmp_path / "a.mat", trials=cells, names=names, rate=250.0)
    got = proposed(tmp_path)
    matlab.all_same(got["trials"], [cell.T for cell in matlab.read(path, "trials").flat])
    assert list(got["names"]) == [*"abcd"]


def test_matlab_matrices(tmp_path):
    x = np.random.default_rng(0).random((6, 3))
    matlab.write(tmp_path / "a.mat", x=x, y=np.arange(6.0)[:, None], note="a run", none=x[:0])
    got = proposed(tmp_path)
    assert got.keys() == {"x", "y"}
    same(got["x"], x)
