"""What a file's values are depends on the first file, so nothing may carry over unchecked."""

import numpy as np
import pytest

import h5feed
from h5feed import ConfigError
from tests.data.conventions import h5ad, netcdf, same
from tests.data.files import write

MAPS = np.arange(24.0).reshape(2, 3, 4)


def unchanged(sample):
    return sample


def genes(folder, sparse=False):
    return [h5ad(folder / f"{names}.h5ad", names, sparse) for names in ("abc", "cab")]


def years(folder):
    """The second begins its times anew, and is upside down."""
    return [
        netcdf(
            folder / f"{year}.nc",
            {
                "time": (np.arange(2), {"units": f"days since {year}-01-01"}),
                "lat": np.arange(3.0)[::step],
                "lon": np.arange(4.0),
            },
            {"v": (["time", "lat", "lon"], MAPS[:, ::step], {})},
        )
        for year, step in ((2001, 1), (2002, -1))
    ]


@pytest.mark.parametrize(
    ("make", "table"),
    [
        (genes, {"path": "X"}),
        (genes, {"path": "X", "select": "0"}),
        (years, {"path": "v", "select": "0"}),
        (years, {"path": "v", "select": "[0, 1]"}),
        (years, {"path": "time"}),
    ],
)
def test_records_are_not_shared_with_another_first_file(tmp_path, opened, make, table):
    files = make(tmp_path)
    for order in (files, files[::-1], files[1:]):
        prepared = opened(order, fields={"x": table}, prepare=unchanged)
        same(prepared[:]["x"], opened(order, fields={"x": table})[:]["x"])


def test_a_zip_does_not_pair_times_of_other_units(tmp_path, opened):
    files = years(tmp_path)
    both = opened(files, fields=["time"])
    with pytest.raises(ValueError, match='units = "days since 2001-01-01'):
        h5feed.zip([both, opened(files[1], fields=["time", "v"])], on="time", missing="skip")
    time = {"path": "time", "units": "days since 2001-01-01"}
    later = opened(files[1], fields={"time": time, "v": "v"})
    assert h5feed.zip([both, later], on="time", missing="skip")[:]["time"].tolist() == [365, 366]


@pytest.mark.parametrize(
    ("make", "path", "axis", "cause", "remedy"),
    [
        (genes, "X", 0, "another order", {"column": ["a", "b", "c"]}),
        (years, "v", 0, "the other way", {"select": "::-1"}),
        (years, "time", None, "other units", {"units": "days since 2001-01-01"}),
    ],
)
def test_statistics_fit_only_fields_of_one_meaning(
    tmp_path, opened, make, path, axis, cause, remedy
):
    first, second = make(tmp_path)
    seen = opened(first, fields={"x": path}).statistics("x", per_axis=axis)
    with pytest.raises(ConfigError, match=cause):
        opened(second, fields={"x": path}).view(normalize={"x": seen})
    with pytest.raises(ConfigError, match=cause):
        opened(second, fields={"x": path}, normalize={"x": seen})
    alike = opened(second, fields={"x": {"path": path} | remedy})
    wanted = (alike[:]["x"] - seen.mean) / np.where(seen.std, seen.std, 1)
    np.testing.assert_allclose(alike.view(normalize={"x": seen})[:]["x"], wanted, atol=1e-5)


def test_statistics_of_all_columns_fit_any_order(tmp_path, opened):
    first, second = (opened(file, fields=["X"]) for file in genes(tmp_path))
    assert second.view(normalize={"X": first.statistics("X")})[0]["X"][2] == 0


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_statistics_count_a_default_as_nan(tmp_path, opened, dtype):
    files = [
        write(tmp_path / "a.h5", x=np.arange(3), y=np.array([-9, 3, 9], dtype)),
        write(tmp_path / "b.h5", x=np.arange(2)),
    ]
    data = opened(files, fields={"x": "x", "y": {"path": "y", "default": -9}})
    for dataset in (data, data.view(fields=["y"], normalize={"y": {"mean": 5, "std": 2}})):
        seen = dataset.statistics("y")
        assert (seen.count, seen.nans, seen.mean) == (3, 2, 1)
    assert data.subset([1, 4]).statistics("y").mean == 3
    assert data[4]["y"] == -9


@pytest.mark.parametrize("form", ["dense", "sparse", "csr"])
def test_statistics_leave_out_the_genes_that_a_file_lacks(tmp_path, opened, form):
    files = [h5ad(tmp_path / f"{names}.h5ad", names, form != "dense") for names in ("abc", "db")]
    table = {"path": "X", "column": ["c", "b"], "default": 0, "sparse": form == "csr"}
    seen = opened(files, fields={"x": table}).statistics("x", per_axis=0)
    assert (seen.count.tolist(), seen.mean.tolist()) == ([2, 4], [3, 2])


def test_statistics_leave_out_the_lines_that_a_csv_file_lacks(tmp_path, opened):
    (tmp_path / "grades.csv").write_text("name,grade\na,2\nb,\nc,4\n")
    path = write(tmp_path / "x.h5", **dict.fromkeys("abcd", np.arange(2)))
    grade = {"csv": str(tmp_path / "grades.csv"), "key": "name", "column": "grade", "default": -1}
    seen = opened(path, items="/*", fields={"x": ".", "grade": grade}).statistics("grade")
    assert (seen.count, seen.nans, seen.mean) == (4, 4, 3)


def test_the_advice_for_sparse_matrices_works(tmp_path, opened):
    files, gene = genes(tmp_path, sparse=True), {"c": {"path": "X", "column": "c"}}
    with pytest.raises(ConfigError, match=r"ds\.subset\(ds\.column"):
        opened(files, fields=gene, where={"c": 3})
    assert opened(files, fields=gene).column("c").tolist() == [3] * 4
    files.append(write(tmp_path / "other.h5ad", y=np.arange(2)))
    with pytest.raises(ConfigError, match='missing = "skip"'):
        opened(files, fields={"x": {"path": "X", "default": 0}})
    with pytest.warns(UserWarning, match="left out"):
        assert len(opened(files, fields=["X"], missing="skip")) == 4


def test_crop_focus_names_a_flipped_axis(tmp_path, opened):
    with pytest.raises(ConfigError, match="run the other way"):
        opened(years(tmp_path), fields=["v"], crop=[2, 2], crop_focus={"field": "v"})
