"""`statistics` and `normalize`, against NumPy on the values that a loader gives."""

import concurrent.futures
import logging
import os
import pickle
import re
import time

import h5py
import numpy as np
import pytest
import scipy.sparse

import h5feed
from tests.data.files import damage_chunk, gzip, write


def check(seen, values, axes=None):
    """`values` has the samples along its first axis, and NaN for what is left out."""
    kept = () if axes is None else np.atleast_1d(axes) % (values.ndim - 1) + 1
    over = tuple(axis for axis in range(values.ndim) if axis not in kept)
    values = values.astype(np.longdouble)
    for name, function in {
        "mean": np.nanmean,
        "std": np.nanstd,
        "min": np.nanmin,
        "max": np.nanmax,
    }.items():
        wanted = function(values, over, keepdims=True)[0]
        wanted = wanted.item() if axes is None else wanted
        assert np.shape(getattr(seen, name)) == np.shape(wanted)
        np.testing.assert_allclose(getattr(seen, name), np.float64(wanted), 1e-9, 1e-12)
    assert np.array_equal(np.ravel(seen.count), (values == values).sum(over).ravel())


def normalized(values, mean, std):
    dtype = np.float64 if values.dtype == np.float64 else np.float32
    return ((values.astype(np.float64) - mean) / std).astype(dtype)


def assert_close(seen, wanted):
    assert seen.dtype == wanted.dtype
    np.testing.assert_allclose(seen, wanted, 1e-5, 1e-5)


@pytest.fixture(scope="module")
def cubes(tmp_path_factory):
    values = np.random.default_rng(0).normal(5, 3, (700, 3, 20, 70)).astype("f4")
    values[::7, 1, 2] = values[0] = np.nan
    return write(tmp_path_factory.mktemp("cubes") / "x.h5", x=values, y=np.arange(700)), values


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("axes", [None, 0, 1, -1, (0, 2), (0, 1, 2)], ids=str)
def test_any_axes_are_kept(cubes, opened, axes):
    seen = opened(cubes[0]).statistics("x", per_axis=axes)
    check(seen, cubes[1], axes)
    assert np.sum(seen.nans) == np.isnan(cubes[1]).sum()


@pytest.mark.parametrize("dtype", ["u1", ">i2", "i4", "u8", "f2", "f8", "?"])
def test_any_real_type_has_statistics_and_is_normalized(tmp_path, opened, dtype):
    values = (
        np.random.default_rng(0).integers(0, 2 if dtype == "?" else 99, (50, 7, 3)).astype(dtype)
    )
    data = opened(write(tmp_path / "x.h5", x=values))
    check(seen := data.statistics("x", per_axis=1), values, 1)
    scaled = data.view(normalize={"x": seen})
    assert_close(scaled[:]["x"], normalized(values, seen.mean, seen.std))
    assert scaled.fields["x"].dtype == scaled[0]["x"].dtype


def test_data_far_from_zero_keeps_its_digits(tmp_path, opened):
    noise = np.random.default_rng(0).normal(size=(400_000, 2))
    values, times = 1e9 + 1e-2 * noise, (1.7e9 + 10 * noise).astype("i8")
    values[0] = np.nan
    data = opened(write(tmp_path / "x.h5", x=values, t=times))
    std = data.statistics("x", per_axis=0).std
    np.testing.assert_allclose(std, np.nanstd(values - 1e9, 0), 1e-6)
    scaled = data.view(normalize={"t": (seen := data.statistics("t"))})
    assert_close(scaled[:99]["t"], normalized(times[:99], seen.mean, seen.std))


def test_constants_infinities_and_empty_channels(tmp_path, opened):
    values = np.tile([0.1, np.nan, 1.0, 2.0], (999, 1))
    values[5, 2] = np.inf
    data = opened(write(tmp_path / "x.h5", x=values))
    seen = data.statistics("x", per_axis=0)
    np.testing.assert_array_equal(seen.mean, [0.1, np.nan, np.inf, 2])
    np.testing.assert_array_equal(seen.std, [0, np.nan, np.nan, 0])
    with pytest.raises(h5feed.ConfigError, match=r"normalize\.x\.mean: it holds inf"):
        data.view(normalize={"x": seen})
    finite = data.view(fields={"x": {"select": ":2"}})
    scaled = finite.view(normalize={"x": finite.statistics("x", per_axis=0)})
    np.testing.assert_array_equal(scaled[0]["x"], [0, np.nan])


@pytest.mark.slow
def test_the_result_is_the_same_at_any_number_of_workers(tmp_path):
    values = np.random.default_rng(0).lognormal(size=(150_000, 256)).astype("f4")
    path, results = write(tmp_path / "x.h5", x=values), []
    for workers in (1, 3):
        with h5feed.open(path, workers=workers, cache_dir=tmp_path / str(workers)) as data:
            results.append(pickle.dumps(seen := data.statistics("x", per_axis=0)))
    assert results[0] == results[1]
    np.testing.assert_allclose(seen.std, values.std(0, "f8"), 1e-9)
    ranks = [0.001, 0.25, 0.5, 0.99]
    found = (values[None] < seen.quantile(ranks)[:, None]).mean(axis=1)
    assert (abs(found - np.c_[ranks]) <= seen.quantile_error).all()
    assert 0 < seen.quantile_error.max() < 0.03


def test_the_quantiles_of_few_values_are_numpys(tmp_path, opened):
    values = np.random.default_rng(0).normal(size=(301, 2))
    seen = opened(write(tmp_path / "x.h5", x=values)).statistics("x", per_axis=0)
    ranks = [0, 0.123, 0.5, 1]
    np.testing.assert_allclose(seen.quantile(ranks), np.quantile(values, ranks, axis=0))
    assert not seen.quantile_error.any() and seen.quantile(0.5).shape == (2,)
    with pytest.raises(ValueError, match="q must lie from 0 to 1"):
        seen.quantile(50)


def test_long_samples_weigh_more_in_a_quantile(tmp_path, opened):
    lengths = np.repeat([1, 400], 3000)
    values = np.linspace(0, 1, lengths.sum(), dtype="f4")[:, None].repeat(4, 1)
    path = write(tmp_path / "x.h5", x=values, lengths=lengths)
    data = opened(path, fields={"x": {"path": "x", "ragged": {"lengths": "lengths"}}})
    seen, ranks = data.statistics("x", per_axis=1), np.array([0.001, 0.3, 0.9])
    assert (abs(seen.quantile(ranks)[:, 0] - ranks[:, None]) < seen.quantile_error).all()
    assert 0 < seen.quantile_error.max() < 0.01


def test_subsets_views_zips_and_estimates(cubes, opened, monkeypatch):
    monkeypatch.setattr("h5feed._dataset.statistics._RANGES_OF_A_PAGE", 16)
    data, values = opened(cubes[0]), cubes[1]
    chosen = np.random.default_rng(0).integers(700, size=200)
    check(data.subset(chosen).statistics("x", 0), values[chosen], 0)
    train = data.split([0.8, 0.2])[0]
    check(train.statistics("x"), values[train.column("y")])
    cropped = train.view(crop=[8, 8], normalize={"y": {"mean": 1}})
    loaded = np.concatenate([batch["x"] for batch in h5feed.Loader(cropped, 64)])
    check(cropped.statistics("x", 0), loaded, 0)
    assert cropped.statistics("y").mean == pytest.approx(train.column("y").mean())
    assert h5feed.zip({"a": data, "b": data}).statistics("b/y").max == 699
    estimate = data.statistics("y", samples=100)
    assert data.statistics("y").quantile(0.5) == pytest.approx(349.5)
    assert estimate.count == 100 and 280 < estimate.mean < 420


@pytest.fixture
def series(tmp_path):
    lengths = np.random.default_rng(0).integers(0, 30, 90)
    values = np.random.default_rng(1).normal(3, 2, (lengths.sum(), 4)).astype("f4")
    path = write(tmp_path / "s.h5", x=values, lengths=lengths)
    rows = np.split(values, np.cumsum(lengths)[:-1])
    with h5py.File(path, "a") as file:
        array = file.create_dataset("v", (90,), h5py.vlen_dtype("f4"))
        for at, row in enumerate(rows):
            array[at] = row[:, 0]
    return path, values, rows


def unchanged(sample, *_):
    return sample


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("padding", [{}, {"pad_value": -9}], ids=["listed", "padded"])
@pytest.mark.parametrize("layout", ["ragged", "segments", "vlen", "transform"])
def test_samples_that_differ_in_shape_leave_their_padding_alone(series, opened, layout, padding):
    path, values, rows = series
    field, keys, axis = {"path": "x", "ragged": {"lengths": "lengths"}}, {}, 1
    if layout == "segments":
        field, keys = {"path": "x"}, {"segments": field["ragged"], "sample": "item"}
    elif layout == "vlen":
        field, axis, values, rows = {"path": "v"}, None, values[:, :1], [row[:, 0] for row in rows]
    elif layout == "transform":
        keys = {"transform": unchanged}
    data = opened(path, fields={"x": field | padding}, **keys)
    check(seen := data.statistics("x", axis), values[:, None], axis)
    assert not np.any(seen.nans)
    batch = data.view(normalize={"x": seen})[:]
    for sample, row in zip(batch["x"], rows, strict=True):
        assert_close(sample[: len(row)], normalized(row, seen.mean, seen.std))
        assert (sample[len(row) :] == -9).all()
    with pytest.raises(h5feed.ConfigError, match="name only axes that do not vary"):
        data.statistics("x", per_axis=0)


@pytest.mark.filterwarnings("ignore:.*shorter than the window")
def test_the_padding_of_windows_and_crops_is_left_out(series, opened):
    path, values, rows = series
    keys = {"segments": {"lengths": "lengths"}, "fields": {"x": {"path": "x"}}}
    windows = opened(path, window=3, window_pad=[2, 0], **keys)
    batch = windows[:]
    real = np.where(batch["window_mask"][..., None], batch["x"], np.nan)
    check(seen := windows.statistics("x", (0, 1)), real, (0, 1))
    assert not seen.nans.any()
    check(windows.view(fields={"x": {"select": "0"}}).statistics("x"), real[:, 0])
    keys["fields"]["x"] |= {"pad_value": 0, "crop_axes": [0]}
    crops = opened(path, sample="item", crop=[32], **keys)
    check(seen := crops.statistics("x", 1), values[:, None], 1)
    sample = crops.view(normalize={"x": seen})[0]["x"]
    assert_close(sample[: len(rows[0])], normalized(rows[0], seen.mean, seen.std))
    assert sample.shape == (32, 4) and not sample[len(rows[0]) :].any()
    nested = opened(
        path, fields={"x": {"path": "x", "ragged": {"lengths": "lengths"}}}, window=2, stride=2
    )
    check(seen := nested.statistics("x", -1), values[:, None, None], 2)
    [_, second] = nested.view(normalize={"x": seen})[0]["x"]
    assert_close(second, normalized(rows[1], seen.mean[0], seen.std[0]))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_zeros_of_a_sparse_matrix_count(tmp_path, opened, sparse):
    matrix = scipy.sparse.random(200, 30, 0.2, "csr", "f4", np.random.default_rng(0))
    with h5py.File(path := tmp_path / "m.h5ad", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": matrix.shape})
        group.update({part: getattr(matrix, part) for part in ("data", "indices", "indptr")})
    data = opened(path, fields={"x": {"path": "X", "sparse": sparse}})
    check(seen := data.statistics("x", 0), matrix.toarray(), 0)
    if sparse:
        with pytest.raises(h5feed.ConfigError, match="would fill the sparse"):
            data.view(normalize={"x": seen})
    else:
        wanted = normalized(matrix.toarray(), seen.mean, seen.std)
        assert_close(data.view(normalize={"x": seen})[:]["x"], wanted)


def flipped(sample, rng):
    return {"obs": {"x": sample["x"][..., ::-1] + rng.integers(9)}, "y": sample["y"]}


@pytest.mark.slow
def test_normalize_follows_the_transform_and_statistics_lies_between(cubes, opened):
    data = opened(cubes[0], transform=flipped).subset(range(1, 200))
    loaded = np.concatenate([batch["obs"]["x"] for batch in h5feed.Loader(data, 50)])
    check(seen := data.statistics("obs/x", 0), loaded, 0)
    scaled = data.view(normalize={"obs/x": seen, "y": {"std": 2}})
    [batch] = h5feed.Loader(scaled, 199)
    assert_close(batch["obs"]["x"], normalized(loaded, seen.mean, seen.std))
    assert_close(batch["y"], np.arange(1, 200, dtype="f4") / 2)
    check(scaled.statistics("obs/x", 0), loaded, 0)


@pytest.mark.slow
def test_normalize_in_a_config_in_views_and_in_a_mix(tmp_path, serve):
    images = np.random.default_rng(0).integers(256, size=(40, 3, 16, 20), dtype="u1")
    table = np.array([(n, 2 * n) for n in range(40)], [("a", "i2"), ("b", "f4")])
    path = write(tmp_path / "x.h5", x=gzip(images, 4, 3, 8, 8), t=table, y=np.arange(40))
    mean = np.reshape([10.0, 20, 30], (3, 1, 1))
    fields = {"x": "x", "y": "y", "t": {"path": "t", "column": ["b", "a"]}}
    normalize = {"x": {"mean": mean.tolist(), "std": 2}, "t": {"mean": [1, 2], "std": [0, 4]}}
    daemon = serve({"d": {"files": path, "fields": fields, "normalize": normalize}}, workers=1)
    with daemon.connect("d") as data:
        assert_close(data[:]["x"], normalized(images, mean, 2))
        assert data[3]["t"].tolist() == [5, 0.25]
        assert np.array_equal(data.column("x"), images)
        assert np.array_equal(data.view(normalize=None)[:]["x"], images)
        for table in ({"select": "::-1"}, {"dtype": "float64"}):
            with pytest.raises(h5feed.ConfigError, match="take this view first"):
                data.view(fields={"x": table})
        both = data.view(fields=["x", "y"], normalize={"y": {"mean": 1}})
        assert_close(both[5]["x"], normalized(images[5], mean, 2))
        other = data.view(fields=["x", "y"], normalize={"y": {"mean": 100}})
        for batch in h5feed.Loader(h5feed.mix([both, other]), 8, shuffle=True, meta=True):
            assert np.array_equal(batch["y"], batch["_index"] - 1 - 99 * batch["_dataset"])


@pytest.mark.parametrize(
    ("normalize", "message"),
    [
        ({"x": {"mean": [1, 2, 3]}}, r"give them the shape \(3, 1, 1\)"),
        ({"xx": {"mean": 1}}, 'did you mean "x"'),
        ({"x": {"mean": 1, "sd": 2}}, 'did you mean "std"'),
        ({"x": {"std": -1}}, "no deviation"),
        ({"x": {"mean": [[1], [2, 3]]}}, "equally long"),
        ({"x": (0.5, 0.2)}, "expected a table"),
        ("x", "takes a dict by field"),
    ],
)
def test_a_bad_entry_of_normalize_is_named(cubes, opened, normalize, message):
    with pytest.raises(h5feed.ConfigError, match=message):
        opened(cubes[0], normalize=normalize)


@pytest.mark.parametrize(
    ("types", "message"),
    [
        (("float64", "uint16"), "as uint16, which normalize makes float32, .* sample float64"),
        (("uint16", "float64"), "as float64, which normalize makes float64, .* sample float32"),
    ],
)
def test_a_type_that_changes_is_named_as_the_transform_gave_it(cubes, opened, types, message):
    def cast(sample, rng):
        return {"x": np.ones(3, types[sample["_index"]])}

    data = opened(cubes[0], transform=cast, normalize={"x": {"mean": 1}})
    with pytest.raises(h5feed.DataError, match=message):
        data[1]


def test_what_has_no_statistics_is_named(tmp_path, opened):
    path = write(tmp_path / "x.h5", x=gzip(np.arange(999.0), 99), s=[b"a"] * 999)
    damage_chunk(path, "x", (198,))
    data = opened(path)
    with pytest.raises(h5feed.ConfigError, match="holds no real numbers"):
        data.statistics("s")
    with pytest.raises(h5feed.ConfigError, match="the batch's axis does not count"):
        data.statistics("x", per_axis=0)
    with pytest.raises(h5feed.DataError, match="sample 198 cannot be read"):
        data.statistics("x")
    assert data.subset(range(198)).statistics("x").max == 197


def logged(sample, rng, folder):
    with open(f"{folder}/calls", "a") as calls:
        calls.write("x")
    extra = float(np.loadtxt(f"{folder}/extra")) if sample["_index"] == 299 else 0
    return {"x": sample["x"] + extra}


@pytest.mark.slow
def test_a_result_is_saved_until_anything_that_it_follows_from_changes(tmp_path):
    path = write(tmp_path / "x.h5", x=np.arange(300.0))
    settings = {"workers": 1, "cache_dir": tmp_path / "cache"}

    def write_extra(text):
        (tmp_path / "extra").write_text(text)
        os.utime(tmp_path / "extra", (0, time.time() - 60))

    def job(ranks=1):
        keys = {"transform": logged, "transform_args": {"folder": str(tmp_path)}}
        with h5feed.open(path, **keys, **settings) as data:
            (tmp_path / "calls").write_text("")
            with concurrent.futures.ThreadPoolExecutor() as threads:
                [most] = set(threads.map(lambda _: data.statistics("x").max, range(ranks)))
        return most, len((tmp_path / "calls").read_text()) // 300

    write_extra("1")
    assert job(ranks=3) == (300, 1)
    assert job() == (300, 0)
    write_extra("2")
    assert job() == (301, 1)
    for saved in (tmp_path / "cache").glob("*/*.statistics"):
        saved.write_bytes(saved.read_bytes()[:-9] + b"123456789")
    assert job() == (301, 1)
    write(path, x=np.arange(300.0) * 2)
    assert job() == (600, 1)


def sleepy(sample, rng, log):
    time.sleep(0.02)
    with open(log, "a") as calls:
        calls.write("x")
    return sample


@pytest.mark.slow
def test_a_long_pass_shows_its_progress_and_ends_with_its_client(tmp_path, opened):
    class Interrupt(logging.Handler):
        def emit(self, record):
            raise KeyboardInterrupt

    path, log = write(tmp_path / "x.h5", x=np.arange(5000)), tmp_path / "calls"
    data = opened(path, transform=sleepy, transform_args={"log": log})
    logging.getLogger("h5feed").addHandler(handler := Interrupt())
    try:
        with pytest.raises(KeyboardInterrupt) as stopped:
            data.statistics("x")
    finally:
        logging.getLogger("h5feed").removeHandler(handler)
    record = stopped.traceback[-1].locals["record"]
    assert re.fullmatch(r'h5feed: x: statistics of "x": \d+%', record.getMessage())
    assert data.statistics("x", samples=200).count == 200
    calls = log.stat().st_size
    assert data[0]["x"] == 0 and log.stat().st_size <= calls + 2 and calls < 2000
