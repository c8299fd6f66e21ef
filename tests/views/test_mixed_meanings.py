"""A column, a category and a unit of time mean one thing across the datasets of a mix."""

import h5py
import numpy as np
import pytest
import scipy.sparse

import h5feed
from tests.data.files import epoch

pytestmark = pytest.mark.slow
VALUES = {"a": 1, "b": 2, "c": 3, "d": 4}


def cells(path, genes, kinds="BT"):
    """Each gene has one value everywhere, and the cells have each kind in turn."""
    x = np.tile(np.float32([VALUES[gene] for gene in genes]), (4, 1))
    with h5py.File(path, "w") as file:
        file["X"], file["var/_index"] = x, np.array(list(genes), "S")
        file["var"].attrs["_index"] = "_index"
        file["obs/kind/codes"] = np.int8([0, 1, 0, 1])
        file["obs/kind/categories"] = np.array(list(kinds), "S")
        matrix, group = scipy.sparse.csr_matrix(x), file.create_group("layers/csr")
        group.update({name: getattr(matrix, name) for name in ("data", "indices", "indptr")})
        group.attrs.update({"encoding-type": "csr_matrix", "shape": x.shape})
    return str(path)


def year(path, units, lat=(10.0, 20.0), calendar="standard"):
    with h5py.File(path, "w") as file:
        file.attrs["Conventions"] = "CF-1.8"
        file["time"], file["lat"], file["t"] = np.int32([0, 12]), lat, np.float32([lat, lat])
        file["time"].attrs.update(units=units, calendar=calendar)
        for axis, name in enumerate(["time", "lat"]):
            file[name].make_scale()
            file["t"].dims[axis].attach_scale(file[name])
    return str(path)


@pytest.fixture(scope="module")
def daemon(serve_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    abc, cab = cells(folder / "1.h5ad", "abc"), cells(folder / "2.h5ad", "cab", "NB")
    fields = {"x": "X", "dense": "layers/csr", "kind": "obs/kind"}
    tables = {"abc": (abc, fields), "cab": (cab, fields)}
    tables["abd"] = cells(folder / "3.h5ad", "abd"), fields
    for name, path in (("abc", abc), ("cab", cab)):
        tables[f"csr-{name}"] = path, {"x": {"path": "layers/csr", "sparse": True}}
    tables["filled"] = tables["abd"][0], {"x": {"path": "X", "column": [*"cba"], "default": 0}}
    tables["listed"] = abc, {"x": {"path": "X", "column": [*"abc"], "default": 0}}
    tables["fixed"] = cab, {"kind": {"path": "obs/kind", "categorical": ["N"]}}
    for name, arguments in {
        "2001": ["days since 2001-01-01"],
        "2002": ["days since 2002-01-01"],
        "hours": ["hours since 2001-01-02"],
        "flipped": ["days since 2001-01-01", (20.0, 10.0)],
        "noleap": ["days since 2001-01-01", (10.0, 20.0), "noleap"],
    }.items():
        tables[name] = year(folder / f"{name}.nc", *arguments), ["t", "time"]
    datasets = {name: {"files": path, "fields": fields} for name, (path, fields) in tables.items()}
    code = {"fields": {"x": "X"}, "transform": "renaming:rename"}
    datasets |= {"code-abc": {"files": abc, **code}, "code-cab": {"files": cab, **code}}
    daemon = serve_module(datasets, start=False)
    (daemon.folder / "renaming.py").write_text("def rename(sample, rng): return {'z': sample['x']}")
    return daemon.start()


@pytest.fixture
def data(daemon):
    opened = []
    yield lambda *names: opened.extend(map(daemon.connect, names)) or opened[-len(names) :]
    for dataset in opened:
        dataset.close()


@pytest.mark.parametrize("shuffle", [False, True])
def test_columns_and_categories_are_aligned_with_the_first_datasets(data, shuffle):
    first, second = data("abc", "cab")
    both = h5feed.mix([first, second.subset([3, 0, 2])])
    got = epoch(both, 4, shuffle=shuffle)
    assert got["x"].tolist() == got["dense"].tolist() == [[1, 2, 3]] * 7
    assert both.fields["x"].columns == [*"abc"] and both.fields["kind"].categories == [*"BTN"]
    kinds = np.array([[*"BT"], [*"NB"]])[got["_dataset"], got["_index"] % 2]
    assert np.array([*"BTN"])[got["kind"]].tolist() == kinds.tolist()
    assert second[0]["x"].tolist() == [3, 1, 2] and second.fields["x"].columns == [*"cab"]
    assert "&quot;c&quot;, &quot;a&quot;" in second._repr_html_()


def test_sparse_batches_zips_and_listed_columns_are_aligned(data):
    [batch] = h5feed.Loader(h5feed.mix(data("csr-abc", "csr-cab")), 8)
    arrays = batch["x_data"], batch["x_indices"], batch["x_indptr"]
    assert scipy.sparse.csr_matrix(arrays).toarray().tolist() == [[1, 2, 3]] * 8
    zips = [
        h5feed.zip({"u": one, "v": other})
        for one, other in [data("abc", "cab"), data("cab", "abc")]
    ]
    [batch] = h5feed.Loader(h5feed.mix(zips), 8)
    assert (batch["u"]["x"].tolist(), batch["v"]["x"].tolist()) == (
        [[1, 2, 3]] * 8,
        [[3, 1, 2]] * 8,
    )
    got = epoch(h5feed.mix(data("listed", "filled")), 8)["x"]
    assert got.tolist() == [[1, 2, 3]] * 4 + [[1, 2, 0]] * 4


@pytest.mark.parametrize(("name", "times"), [("2002", [365, 377]), ("hours", [1, 1.5])])
def test_times_count_in_the_first_datasets_units(data, name, times):
    both = h5feed.mix(data("2001", name))
    assert epoch(both, 4)["time"].tolist() == [0, 12, *times]
    assert both.fields["time"].units == "days since 2001-01-01"


def test_closing_a_dataset_closes_the_loaders_of_its_aligned_form(data):
    first, second = data("abc", "cab")
    loader = h5feed.Loader(h5feed.mix([first, second]), 8)
    assert len(list(loader)) == 1
    second.close()
    with pytest.raises(ValueError, match="closed"):
        list(loader)


@pytest.mark.parametrize(
    ("names", "keys", "said"),
    [
        (["abc", "abd"], {}, 'only one has "c", "d"; .* column .* default'),
        (["2001", "flipped"], {}, '"lat" of "t" runs one way'),
        (["2001", "noleap"], {}, "calendars differ"),
        (["abc", "fixed"], {"fields": ["kind"]}, "its list of categories is fixed"),
        (["abc", "cab"], {"fields": {"x": {"select": ":"}}}, "select picks from it by position"),
        (["abc", "cab"], {"normalize": {"x": {"mean": [1, 2, 3], "std": 1}}}, "normalize relies"),
        (["code-abc", "code-cab"], {}, "a transform gets it as it is"),
    ],
)
def test_what_cannot_be_aligned_is_refused(data, names, keys, said):
    with pytest.raises(ValueError, match=said):
        h5feed.mix([dataset.view(**keys) if keys else dataset for dataset in data(*names)])


def test_the_remedy_for_a_flipped_axis_works(data):
    first, flipped = data("2001", "flipped")
    turned = flipped.view(fields={"t": {"select": "::-1"}, "time": {}})
    assert epoch(h5feed.mix([first, turned]), 4)["t"].tolist() == [[10, 20]] * 4


@pytest.mark.parametrize(
    ("name", "align"),
    [
        ("listed", {"x": {"order": "0 1 3"}}),
        ("listed", {"x": {"order": "0 1"}}),
        ("listed", {"x": {"column": ["d"]}}),
        ("listed", {"x": {"categorical": [1.0]}}),
        ("listed", {"y": {}}),
        ("code-abc", {"x": {"order": "2 1 0"}}),
    ],
)
def test_an_alignment_reaches_nothing_that_is_not_served(data, name, align):
    with pytest.raises(h5feed.ConfigError):
        data(name)[0].view(align=align)
