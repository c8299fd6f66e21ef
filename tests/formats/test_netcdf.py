"""netCDF-4 and the CF conventions, against netCDF4 and xarray."""

import h5py
import numpy as np
import pytest

from h5feed import Error
from tests.formats.served import field, same, served

netCDF4 = pytest.importorskip("netCDF4")
xarray = pytest.importorskip("xarray")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:variable 'v' has multiple")]
GRID = {"lat": [10.0, 20.0, 30.0], "lon": [0.0, 5.0, 7.0]}


def write(path, stored, attributes=(), fill=None, steps=None, **options):
    """One variable, "v", whose stored numbers are just these."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("time", None)
        file.createDimension("x", stored.shape[1])
        file.createVariable("time", "i4", ["time"])[:] = np.arange(steps or len(stored))
        endian = "big" if stored.dtype.byteorder == ">" else "native"
        variable = file.createVariable(
            "v", stored.dtype, ["time", "x"], fill_value=fill, endian=endian, **options
        )
        variable.setncatts(dict(attributes))
        variable.set_auto_maskandscale(False)
        variable[: len(stored)] = stored
    return path


def numbers(seed, dtype, *specials):
    rng = np.random.default_rng(seed)
    values = (
        rng.uniform(-120, 120, (6 + seed, 11)) if dtype[-2] != "u" else rng.uniform(0, 250, (6, 11))
    )
    values = values.astype(dtype)
    for special in specials:
        values.flat[rng.permutation(values.size)[:4]] = special
    return values


def by_xarray(files, name="v", **options):
    return np.concatenate([xarray.load_dataset(file, **options)[name].values for file in files])


def by_netcdf4(files, name="v"):
    parts = []
    for path in files:
        with netCDF4.Dataset(path) as file:
            parts.append(np.ma.filled(file[name][:].astype(float), np.nan))
    return np.concatenate(parts)


f4, f8 = np.float32, np.float64
# For each: the stored type, the fill value, and the attributes of the file with this number.
PACKINGS = {
    "single": ("i2", -99, lambda n: {"scale_factor": f4(0.01 * n), "add_offset": f4(270 + n)}),
    "double": ("i2", -99, lambda n: {"scale_factor": f8(0.01 * n), "add_offset": f8(270 + n)}),
    "big-endian": (">i2", -99, lambda n: {"scale_factor": f4(0.3 * n), "add_offset": f4(n)}),
    "wide": ("i4", None, lambda n: {"scale_factor": f4(0.1 * n), "add_offset": f4(n)}),
    "a scale": ("u1", None, lambda n: {"scale_factor": f4(0.1 * n)}),
    "an offset": ("i1", None, lambda n: {"add_offset": f8(0.1 * n)}),
    "scaled floats": ("f4", -99, lambda n: {"scale_factor": f4(0.1 * n)}),
    "unsigned": ("i1", None, lambda n: {"_Unsigned": "true"}),
    "unsigned and scaled": ("i2", -99, lambda n: {"_Unsigned": "true", "scale_factor": f4(n / 3)}),
    "filled shorts": ("i2", -99, lambda n: {}),
    "filled ints": ("i4", -99, lambda n: {}),
    "filled floats": ("f4", -99, lambda n: {}),
    "filled doubles": ("f8", -99, lambda n: {}),
    "a fill of NaN": ("f4", np.nan, lambda n: {}),
    "missing_value": ("f4", None, lambda n: {"missing_value": f4(-99)}),
    "missing values and a fill": ("i2", -99, lambda n: {"missing_value": np.int16([7, n])}),
    "packed in one file": ("f4", None, lambda n: {"scale_factor": f4(0.5)} if n == 2 else {}),
    "plain integers": ("i4", None, lambda n: {"units": "m"}),
}


@pytest.mark.parametrize("zlib", [False, True])
@pytest.mark.parametrize("case", PACKINGS)
def test_values_and_types_are_those_of_xarray(tmp_path, case, zlib):
    dtype, fill, attributes = PACKINGS[case]
    specials = () if dtype == "u1" else (-99 if fill is None else fill, 7)
    stored = {n: numbers(n, dtype, *specials) for n in (1, 2)}
    files = [write(tmp_path / f"{n}.nc", stored[n], attributes(n), fill, zlib=zlib) for n in stored]
    same(field(files, "v"), by_xarray(files))
    same(field(files, "v", unpack=True).astype(float), by_xarray(files).astype(float))
    np.testing.assert_array_equal(
        field(files, "v", unpack=False), np.concatenate([*stored.values()])
    )


MASKS = {
    "valid_range": ("f4", {"valid_range": f4([-50, 50])}),
    "valid_min": ("f8", {"valid_min": -50.0}),
    "valid_max of packed numbers": ("i2", {"valid_max": np.int16(50), "scale_factor": 0.5}),
    "valid_range of unsigned": (
        "i1",
        {"_Unsigned": "true", "valid_range": np.int8([3, -56]), "scale_factor": 0.5},
    ),
    "a valid_range of another type": ("i2", {"valid_range": [0.5, 9.5], "scale_factor": 0.25}),
    "the default fill of floats": ("f4", {}),
    "the default fill of doubles": ("f8", {}),
    "the default fill of packed numbers": ("i2", {"scale_factor": 0.5}),
}


@pytest.mark.filterwarnings("ignore:WARNING. valid_range not used")
@pytest.mark.parametrize("case", MASKS)
def test_what_netcdf4_masks_is_nan(tmp_path, case):
    dtype, attributes = MASKS[case]
    fill = netCDF4.default_fillvals[dtype]
    files = [write(tmp_path / f"{n}.nc", numbers(n, dtype, fill), attributes) for n in (1, 2)]
    assert np.isnan(by_netcdf4(files)).any()
    np.testing.assert_array_equal(field(files, "v"), by_netcdf4(files))


def test_a_missing_value_may_be_text(tmp_path):
    stored = numbers(1, "f4", -99.9)
    path = write(tmp_path / "a.nc", stored)
    with h5py.File(path, "r+") as file:
        file["v"].attrs["missing_value"] = np.bytes_("-99.9")
    same(field(path, "v"), np.where(stored == f4(-99.9), np.nan, stored))


@pytest.mark.parametrize(("dtype", "fill"), [("f4", None), ("f4", -99), ("i2", -99)])
def test_a_variable_is_as_long_as_its_unlimited_dimension(tmp_path, dtype, fill):
    files = [write(tmp_path / f"{n}.nc", numbers(n, dtype), fill=fill, steps=12) for n in (1, 2)]
    with h5py.File(files[0]) as file:
        assert len(file["v"]) < 12
    np.testing.assert_array_equal(served(files, fields=["time", "v"])["v"], by_netcdf4(files))


def test_unpacked_values_go_with_select_crops_and_a_dtype(tmp_path):
    dtype, fill, attributes = PACKINGS["double"]
    files = [
        write(tmp_path / f"{n}.nc", numbers(n, dtype, fill), attributes(n), fill) for n in (1, 2)
    ]
    wanted = by_xarray(files)
    same(field(files, "v", select="[7, 2]", dtype="float32"), wanted[:, [7, 2]].astype("f4"))
    tiles = served(files, fields=["v"], crop=[1], crop_stride=[1])["v"]
    same(tiles, wanted.reshape(-1, 1))


def write_times(path, values, units, calendar=None):
    attributes = {"units": units} | ({"calendar": calendar} if calendar else {})
    xarray.Dataset(coords={"time": ("time", values, attributes)}).to_netcdf(path)
    return path


CALENDARS = [None, "gregorian", "proleptic_gregorian", "julian", "noleap", "all_leap", "360_day"]


@pytest.mark.parametrize("calendar", CALENDARS)
@pytest.mark.parametrize(
    ("dtype", "first", "others"),
    [
        ("i4", "days since 2001-01-01", ["days since 2002-01-01", "days since 1896-2-28 00:00:00"]),
        (
            "i8",
            "seconds since 1970-01-01",
            ["hours since 2020-03-01T06:30:00Z", "days since 1-1-1"],
        ),
        ("i4", "hours since 1500-01-01", ["hours since 1900-01-01 00:00:00.0"]),
        ("f8", "days since 2001-01-01", ["minutes since 2004-03-01 12:00:00 -06:00"]),
        ("i4", "days since 2001-01-01", ["hours since 2001-01-01"]),
        ("f4", "hours since 1900-01-01", ["minutes since 2020-01-01"]),
    ],
)
def test_times_count_in_the_first_files_units(tmp_path, calendar, dtype, first, others):
    files, wanted = [], []
    for seed, units in enumerate([first, *others]):
        values = np.sort(np.random.default_rng(seed).permutation(900)[:5]).astype(dtype)
        files.append(write_times(tmp_path / f"{seed}.nc", values, units, calendar))
        dates = netCDF4.num2date(values, units, calendar or "standard")
        wanted += list(netCDF4.date2num(dates, first, calendar or "standard"))
    np.testing.assert_allclose(field(files, "time"), wanted, rtol=1e-14)


def test_times_that_xarray_wrote_stay_exact_integers(tmp_path):
    rng, files = np.random.default_rng(0), [tmp_path / "1.nc", tmp_path / "2.nc"]
    for year, path in enumerate(files, 2001):
        steps = np.sort(rng.integers(0, 10**16, 5)) | 1
        xarray.Dataset(coords={"time": np.datetime64(f"{year}", "ns") + steps}).to_netcdf(path)
    wanted = by_xarray(files, "time")
    same(field(files, "time"), (wanted - wanted[0]).astype("i8"))


@pytest.mark.parametrize("calendars", [("lunar", "lunar"), ("noleap", "360_day")])
def test_an_unknown_or_another_calendar_is_refused(tmp_path, calendars):
    files = [
        write_times(tmp_path / f"{n}.nc", np.arange(3), f"days since 200{n}-01-01", calendar)
        for n, calendar in enumerate(calendars)
    ]
    with pytest.raises(Error, match=rf"(?s)(?=.*\.nc)(?=.*{calendars[1]})"):
        field(files, "time")


def maps(seed, **coords):
    values = np.random.default_rng(seed).random((4, 3, 3), "f4")
    coords = GRID | {"time": np.arange(4) + 4 * seed} | coords
    return xarray.DataArray(values, coords, ["time", "lat", "lon"], name="v")


def saved(folder, *arrays):
    for number, array in enumerate(arrays):
        array.to_netcdf(folder / f"{number}.nc")
    return sorted(folder.glob("*.nc"))


@pytest.mark.parametrize(
    ("turn", "axis"),
    [
        (lambda array: array.isel(lat=slice(None, None, -1)), "lat"),
        (lambda array: array.isel(lon=slice(None, None, -1)), "lon"),
        (lambda array: array.roll(lon=1, roll_coords=True), "lon"),
        (lambda array: array.transpose("time", "lon", "lat"), "lon"),
        (lambda array: array.transpose("lat", "time", "lon"), "lat"),
    ],
)
def test_a_turned_axis_is_aligned_or_named(tmp_path, turn, axis):
    try:
        got = field(saved(tmp_path, maps(0), turn(maps(1))), "v")
    except Error as error:
        assert "1.nc" in str(error) and axis in str(error)
    else:
        same(got, np.concatenate([maps(0), maps(1)]))


def test_files_of_other_places_open(tmp_path):
    arrays = maps(0), maps(1, lat=[40.0, 50.0, 60.0]), maps(2, lon=[5.0, 7.0, 9.0])
    same(field(saved(tmp_path, *arrays), "v"), np.concatenate(arrays))


def test_the_order_of_the_samples_own_axis_is_free(tmp_path):
    arrays = maps(0), maps(1, time=[3, 2, 1, 0])
    same(field(saved(tmp_path, *arrays), "v"), np.concatenate(arrays))


@pytest.mark.parametrize("kind", ["U", "S"])
def test_channels_with_names_are_aligned(tmp_path, kind):
    array = maps(0, lon=np.array(["uu", "v", "www"], kind))
    got = field(saved(tmp_path, array, array.isel(lon=[2, 0, 1])), "v")
    same(got, np.concatenate([array, array]))


def test_a_fields_own_files_are_aligned_with_the_datasets(tmp_path):
    inputs, targets = saved(tmp_path, maps(0), maps(1).isel(lat=slice(None, None, -1)))
    got = served(inputs, fields={"x": "v", "y": {"path": "v", "files": [str(targets)]}})
    same(got["y"], maps(1).values)


def test_flags_and_enums_with_other_meanings_are_refused(tmp_path):
    files = []
    for names in (["land", "sea"], ["sea", "land"]):
        flags = {"flag_values": np.int8([0, 1]), "flag_meanings": " ".join(names)}
        files.append(write(tmp_path / f"{names[0]}.nc", np.int8([[0, 1]]), flags))
        with netCDF4.Dataset(files[-1], "a") as file:
            kind = file.createEnumType("u1", "kind", {name: n for n, name in enumerate(names)})
            file.createVariable("e", kind, ["x"])[:] = np.uint8([0, 1])
    for name in ("v", "e"):
        with pytest.raises(Error, match=r"sea\.nc"):
            field(files, name)
