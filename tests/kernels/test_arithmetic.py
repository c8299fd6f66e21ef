"""Unpacking, normalising and aligning, in memory and on every route, against NumPy."""

from fractions import Fraction

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

from h5feed_server.casts import OutOfRange
from h5feed_server.catalog.unpacking import unpacked
from h5feed_server.catalog.values import Values
from h5feed_server.kernels import library
from h5feed_server.kernels.arithmetic import Alignment, Normalization, Unpacking
from h5feed_server.kernels.conversions import NUMBER_TYPES, conversion
from h5feed_server.kernels.copies import Arithmetic, CopyPlan
from h5feed_server.plan.layout import BatchLayout
from h5feed_server.plan.spec import place_field
from h5feed_server.read.dataset import DatasetReader, FieldTarget
from h5feed_server.read.targets import Destination
from tests.data import inprocess
from tests.data.arrays import NUMBERS, one_of, random_storage, random_values
from tests.data.files import write
from tests.data.test_generated import vary_storage, vary_thresholds
from tests.kernels.boxes import EXTREMES, misaligned, noise, spoil

pytestmark = [pytest.mark.usefixtures("each_build"), pytest.mark.filterwarnings("ignore:.* in ")]
NAT = -(2**63)
SELECTS = {
    None: np.s_[...],
    "::-1": np.s_[:, ::-1],
    "1::2, 2:": np.s_[:, 1::2, 2:],
    "[2, 0], ::-3": np.s_[:, [2, 0], ::-3],
    ":, 1": np.s_[:, :, 1],
}


def assert_equal(got, wanted):
    """To the bit, but for the sign and the payload of NaN."""
    assert got.dtype == wanted.dtype
    np.testing.assert_array_equal(got, wanted)
    assert np.array_equal(np.signbit(got[got == 0]), np.signbit(wanted[wanted == 0]))


def random_unpacking(rng, arrays, axis):
    """Also gives the arrays' values."""
    single, rank, values = bool(rng.integers(2)), arrays[0].ndim, []
    keys = {name: [] for name in ["scale", "offset", "wrap", "valid", "missing"]}
    for stored in arrays:
        scale, offset = (
            rng.normal(size=stored.shape[axis] if axis is not None and rng.integers(3) else None)
            for _ in range(2)
        )
        wrap = 256.0**stored.itemsize * (stored.dtype.kind == "i" and rng.integers(2))
        value = stored.astype(np.result_type(stored.dtype, "f4" if single else "f8"))
        np.add(value, np.float64(wrap), out=value, where=stored < 0)
        fills = [float(one_of(rng, one_of(rng, [stored, value]).flat)) for _ in range(3)]
        fills = [*fills, 0.1][rng.integers(5) :]
        valid = sorted(map(float, rng.choice(value.ravel(), 2)))
        valid = np.array(one_of(rng, [valid, (valid[0], np.inf), *[(-np.inf, np.inf)] * 2]))
        missing = (value < valid[0]) | (value > valid[1])
        for fill in np.array(fills):
            missing |= (stored == fill) | (value == fill)
        along = (-1, *[1] * (rank - 1 - (axis or 0)))
        value *= np.reshape(scale, along).astype(value.dtype)
        value += np.reshape(offset, along).astype(value.dtype)
        values.append(np.where(missing, np.nan, value))
        for entries, entry in zip(keys.values(), [scale, offset, wrap, valid, fills], strict=True):
            entries.append(entry)
    length = 1 if axis is None else max(stored.shape[axis] for stored in arrays)
    return Unpacking.of(**keys, single=single, axis=axis, length=length), values


def random_moments(rng, shape):
    shape = [one_of(rng, [1, extent]) for extent in shape][rng.integers(len(shape) + 1) :]
    return rng.normal(size=shape), rng.uniform(0.5, 9, one_of(rng, [shape, ()]))


def normalized(values, mean, std):
    computed = np.dtype("f4" if np.can_cast(values.dtype, "f4") else "f8")
    results = (values.astype(computed) - mean.astype(computed)) / std.astype(computed)
    return results.astype(computed if values.dtype.kind == "f" else "f4")


def in_memory(stored, unpacking):
    return unpacked(Values(stored.ravel(), stored.shape, np.zeros(1, int)), unpacking, [None] * 3)


def write_arrays(rng, folder, shapes, dtype):
    """One file for each shape, of which some stack others' rows."""
    paths, arrays = [], []
    for number, shape in enumerate(shapes):
        values = random_values(rng, shape, dtype)
        if values.dtype.kind == "f":
            values[~(abs(values) < 1e4)] = 3
        storage = {"data": values, **random_storage(rng, shape, dtype)}
        path = write(folder / f"{number}.h5", x=storage)
        with h5py.File(path) as file:
            arrays.append(file["x"][...])
        if rng.random() < 0.25 and "scaleoffset" not in storage:
            layout = h5py.VirtualLayout(shape, dtype)
            source = h5py.VirtualSource(path.name, "x", shape)
            layout[:2], layout[2:] = source[-2:], source[:-2]
            with h5py.File(path := folder / f"{number}-virtual.h5", "w") as file:
                file.create_virtual_dataset("x", layout)
            arrays[-1] = np.roll(arrays[-1], 2, 0)
        paths.append(path)
    return paths, arrays


def served(patch, rng, paths, field, **changes):
    """All rows, with these changes to the catalog's field."""
    build = inprocess.build_catalog

    def changed(dataset):
        catalog = build(dataset)
        return replace(catalog, fields=(replace(catalog.fields[0], **changes),))

    with patch.context() as patch:
        patch.setattr(inprocess, "build_catalog", changed)
        vary_thresholds(rng, patch)
        keys = vary_storage(rng, paths[0].parent)
        with inprocess.InProcess(paths, fields={"x": {"path": "x", **field}}, **keys) as dataset:
            order = rng.permutation(len(dataset))
            cached = one_of(rng, [slice(None), slice(None, None, 2), slice(0)])
            batch = dataset.batch(order, *rng.integers(1, 3, 2).tolist(), cached)
    return batch["x"][order.argsort()]


@pytest.mark.parametrize("dtype", [*NUMBERS, "g"])
def test_unpacking_has_netcdfs_roundings(rng, dtype):
    for axis in [None, None, 0, 1, 2] * 4:
        shape = (3, 4, one_of(rng, [1, 7, 2500]))
        stored = random_values(rng, shape, dtype if dtype != "g" else "i4").astype(dtype)
        unpacking, [wanted] = random_unpacking(rng, [stored], axis)
        assert_equal(in_memory(misaligned(stored).reshape(shape), unpacking), wanted.ravel())


@pytest.mark.parametrize("dtype", ["i2", ">i4", "i8", "u8", "f4", "f8"])
def test_times_are_exact_or_an_error(rng, dtype):
    overflows = 0
    for _ in range(200):
        stored = random_values(rng, (1,), dtype)
        if stored.dtype.kind == "f":
            stored[:] = rng.integers(-(2**20), 2**20) / 7
        factor = one_of(rng, [1, -3, 10**9, 86400 * 10**9])
        shift = one_of(rng, [0, 1, -(10**18) - 1, 2**63 - 1])
        exact = Fraction(stored.item()) * factor
        wanted = int(exact + Fraction(1 if exact > 0 else -1, 2)) + shift
        unpacking = Unpacking.of([factor], [shift], times=True)
        if NAT < wanted < 2**63:
            assert in_memory(stored, unpacking).tolist() == [wanted]
        else:
            overflows += 1
            with pytest.raises(OutOfRange, match="64 bits cannot hold"):
                in_memory(stored, unpacking)
    assert 0 < overflows < 200


def test_a_missing_time_is_not_a_time():
    unpacking = Unpacking.of([60], [5], times=True, valid=(0, np.inf), missing=[[9e36, 7]])
    assert in_memory(np.array([np.nan, 9e36, 7, -1, 1.5]), unpacking).tolist() == [NAT] * 4 + [95]
    with pytest.raises(OutOfRange, match="the time inf"):
        in_memory(np.array([1, np.inf]), unpacking)


@pytest.mark.parametrize("dtype", [*map(str, NUMBER_TYPES), ">i2", ">f8"])
def test_an_array_in_memory_is_normalised(rng, dtype):
    for _ in range(40):
        shape = one_of(rng, [(), (5,), (3, 20, 30), (40, 30, 3), (2, 1, 300), (2, 3, 1100), (0, 3)])
        values = (rng.normal(size=(3, *shape)) * 10 ** rng.uniform(0, 9)).astype(dtype)
        wanted = normalized(values, *(moments := random_moments(rng, shape)))
        into = noise(rng, wanted.nbytes)
        how = Normalization.of(*moments, shape, values.dtype)
        library.normalize(values, how, into, streamed=bool(rng.integers(2)))
        assert_equal(into.view(how.dtype), wanted.ravel())


def test_means_must_broadcast_against_a_sample():
    for shape in [(3,), (2, 1, 4)]:
        with pytest.raises(ValueError, match=r"broadcast|dimensions"):
            Normalization.of(np.zeros(shape), 1, (3, 4), np.dtype("u1"))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("seed", range(25))
def test_each_route_unpacks_by_array_and_along_an_axis(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    paths, arrays = write_arrays(rng, tmp_path, [(5, 4, 6), (9, 4, 6)], one_of(rng, NUMBERS))
    for axis in [None, 0, 1, 2]:
        unpacking, values = random_unpacking(rng, arrays, axis)
        select, dtype = one_of(rng, list(SELECTS)), one_of(rng, ["float32", "float64"])
        field = {"dtype": dtype, **({"select": select} if select else {})}
        got = served(monkeypatch, rng, paths, field, unpacking=unpacking)
        assert_equal(got, np.concatenate(values)[SELECTS[select]].astype(dtype))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("seed", range(25))
def test_each_route_aligns_columns(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    shape, dtype = one_of(rng, [(7, 90), (7, 1), (7, 3, 40)]), one_of(rng, NUMBERS)
    paths, arrays = write_arrays(rng, tmp_path, [shape] * 3, dtype)
    for axis in [*range(1, len(shape))] * 2:
        tables = rng.integers(-1, shape[axis], (3, one_of(rng, [1, 5, 100])))
        tables[2] = tables[0]
        alignment, unpacking, values = Alignment.of(axis, tables, 9), None, arrays
        field = one_of(rng, [{}, {"dtype": "float64"}])
        if field and rng.integers(2):
            unpacking, values = random_unpacking(
                rng, arrays, one_of(rng, [None, 1, len(shape) - 1])
            )
        wanted = np.concatenate(
            [
                np.insert(array, shape[axis], 9, axis).take(table, axis)
                for array, table in zip(values, tables, strict=True)
            ]
        )
        changes = {"alignment": alignment, "unpacking": unpacking, "shape": wanted.shape[1:]}
        got = served(monkeypatch, rng, paths, field, **changes)
        assert_equal(got, wanted.astype(field.get("dtype", wanted.dtype.newbyteorder("="))))
        assert len(alignment.columns) < 3


@pytest.mark.quick_cases(13)
@pytest.mark.parametrize("seed", range(25))
def test_the_gather_normalises_what_it_would_have_served(seed, tmp_path):
    rng = np.random.default_rng(seed)
    paths, _ = write_arrays(rng, tmp_path, [(5, 4, 300)] * 2, one_of(rng, [*NUMBERS, *["u1"] * 5]))
    field = one_of(rng, [{}, {}, {"dtype": "float64"}, {"unpack": True}]) | {"path": "x"}
    keys = one_of(rng, [{}, {"crop": [2, 270]}, {"window": 2}, {"select": "[2, 0], ::-1"}])
    if seed % 5 == 0:
        table = random_values(rng, (9, 4, 300), [("a", "u1"), ("b", ">i2")])
        paths = [write(tmp_path / "table.h5", x=table)]
        field = {"path": "x", "column": one_of(rng, ["a", ["b", "a"]])}
        keys = {"crop": [270, 2]} if "crop" in keys and field["column"] != "a" else keys
    if "select" in keys:
        field, keys = field | keys, {}
    with inprocess.InProcess(paths, fields={"x": field}, **keys) as dataset:
        order, catalog = rng.permutation(len(dataset)), dataset.planned.catalog
        values, [field] = dataset.batch(order)["x"], catalog.fields
        samples = dataset.spec.samples(inprocess.Read(id=1, count=len(order), indices=order))
        wanted = normalized(values, *(moments := random_moments(rng, values.shape[1:])))
        how, layout = Normalization.of(*moments, field.shape, field.dtype), BatchLayout()
        layout.dense("before", np.dtype("u1"), (100,))
        place = place_field(layout, catalog, replace(field, dtype=how.dtype), samples)
        slot = np.zeros(layout.size, np.uint8)
        to = Destination(slot, field.dtype, field.column, bool(seed % 2), normalization=how)
        reader = DatasetReader(dataset.planned, dataset._handles)
        reader.gather(samples, [FieldTarget(field, place, to)], {})
    assert field.normalizes_in_gather
    assert_equal(layout.array("x", slot), wanted)


def test_wrong_rows_and_tables_never_leave_a_buffer(rng):
    dtype, refused = np.dtype("f4"), 0
    unpacking = Unpacking.of([np.ones(8)] * 2, [0, 0], single=True, axis=1, length=8)
    alignment = Alignment.of(1, [[7, 8, -1, 2**31 - 1, -(2**31)] * 4, range(20)])
    for _ in range(600):
        arithmetic = Arithmetic(dtype, unpacking, None, 0, alignment, 1, 8, [0, 1, 0])
        geometry = [3, 8], [16, 2], [80, 4], conversion(np.dtype("i2"), dtype), False, arithmetic
        plan, wrong = (
            CopyPlan(np.zeros(2, int), range(0, 480, 240), 2, *geometry),
            [*EXTREMES, 2, 9],
        )
        if name := one_of(rng, ["row", "table", "row_strides", None, None, None]):
            value = one_of(rng, wrong)
            plan.arithmetic = arithmetic._replace(**{name: [0, value, 0] if "_" in name else value})
        else:
            spoil(rng, plan)
        try:
            library.copy(plan, noise(rng, 48), noise(rng, 480))
            assert name is None or value in (0, -1)
        except OSError:
            refused += 1
    assert refused > 300
