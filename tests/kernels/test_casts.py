"""The kernels' casts give NumPy's values, and refuse what `casts.misfits` refuses."""

import itertools

import numpy as np
import pytest

from h5feed_server.casts import OutOfRange, misfits
from h5feed_server.kernels import library
from h5feed_server.kernels.conversions import NUMBER_TYPES, Conversion, Member, conversion, stacking
from h5feed_server.kernels.copies import CopyPlan
from tests.kernels.boxes import copied, misaligned, noise, random_plan

pytestmark = [
    pytest.mark.usefixtures("each_build"),
    pytest.mark.filterwarnings("ignore:.*encountered in cast"),
]
ZERO = np.zeros(1, np.int64)


def converted(values, converter):
    result = np.full(len(values) * converter.new.itemsize + 1, 0xA5, np.uint8)[1:]
    plan = CopyPlan(ZERO, ZERO, values.nbytes, conversion=converter)
    library.copy(plan, misaligned(values).view(np.uint8), result)
    return np.frombuffer(result, converter.new)


def assert_equal(got, wanted):
    """Bit for bit, apart from a NaN's payload and a long double's padding."""
    assert got.dtype == wanted.dtype and np.array_equal(got, wanted, equal_nan=True)
    assert got.dtype.kind != "f" or np.array_equal(np.signbit(got), np.signbit(wanted))


def edges(dtype):
    """Values at and around the limits of every type."""
    if dtype.kind == "b":
        return np.array([False, True])
    powers = [sign * 2**bits for sign in (1, -1) for bits in (0, 7, 8, 15, 16, 24, 31, 32, 63, 64)]
    near = [number + step for number in [*powers, 65520] for step in (-1, 0, 1)]
    if dtype.kind != "f":
        return np.array([n for n in near if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max], dtype)
    floats = [0.5, -0.5, -0.0, 255.5, -128.5, 2.0**-25, 1e-40, 2.0**128 - 2.0**103, 1e308, np.inf]
    values = np.array([*near, *floats, -np.inf, np.nan], "g").astype(dtype)
    with np.errstate(all="ignore"):
        return np.concatenate([values, *(np.nextafter(values, to) for to in (np.inf, -np.inf))])


@pytest.mark.parametrize("old", NUMBER_TYPES, ids=str)
def test_every_pair_of_types_in_either_byte_order(rng, old):
    for stored, new in itertools.product({old, old.newbyteorder()}, NUMBER_TYPES):
        if not (converter := conversion(stored, new)):
            continue
        values = np.concatenate([edges(old), (rng.normal(size=2100) * 90).astype(old)])
        if (old.char, new.char) == ("g", "e"):  # NumPy rounds twice here, by way of a float.
            values = values.astype("f4").astype(old)
        wrong = misfits(values.view("u1") if old.kind == "b" else values, new)
        right = values[~wrong]
        assert_equal(converted(right.astype(stored), converter), right.astype(new))
        for value in values[: len(edges(old))][wrong[: len(edges(old))]]:
            among = right[:70].astype(stored)
            among[rng.integers(70)] = value
            with pytest.raises(OutOfRange) as error:
                converted(among, converter)
            assert str(error.value) == f"it has the value {value}, which {new} cannot hold"


def test_every_half_and_every_tie_between_two_is_as_in_numpy():
    halves = np.arange(2**16, dtype="u2").view("f2")
    for wide in map(np.dtype, ["f4", "f8"]):
        assert_equal(converted(halves, conversion(halves.dtype, wide)), halves.astype(wide))
        finite = halves[:0x7C00].astype(wide)
        ties = (finite[1:] + finite[:-1]) / 2
        values = np.concatenate(
            [finite, ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9)]
        )
        assert_equal(converted(values, conversion(wide, halves.dtype)), values.astype("f2"))


@pytest.mark.parametrize("new", ["u1", "i1", "f2", "f4"])
def test_a_true_that_is_stored_as_any_byte_becomes_one(new):
    values = np.array([0, 1, 2, 255], np.uint8).view(bool)
    assert converted(values, conversion(values.dtype, np.dtype(new))).tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("old", "new"), [(">c8", "c8"), (">c16", "c8"), ("c8", "c16"), (">i2", "c8"), ("f8", "c16")]
)
def test_complex_numbers_are_cast_part_by_part(rng, old, new):
    values = rng.normal(size=(3000, 2)).view("c16")[:, 0] * 99
    values = (values if "c" in old else values.real).astype(old)
    assert_equal(converted(values, conversion(values.dtype, np.dtype(new))), values.astype(new))


@pytest.mark.parametrize(("old", "new"), [("u1", "f4"), (">i2", "i8"), (">u8", "f4")])
def test_strided_boxes_are_cast_on_their_way(rng, old, new):
    for _ in range(20):
        plan, *sizes = random_plan(rng, conversion(np.dtype(old), np.dtype(new)))
        source, destination = (noise(rng, size) for size in sizes)
        wanted = copied(plan, source, destination, lambda x: x.view(old).astype(new).view("u1"))
        library.copy(plan, source, destination)
        assert np.array_equal(destination, wanted)


@pytest.mark.parametrize("length", [3, 5000], ids=["small", "larger than the kernel's buffer"])
def test_a_compound_is_rearranged_and_its_gaps_become_zeros(rng, length):
    old = np.dtype([("a", "u1"), ("b", ">i4", length), ("c", "S5"), ("d", [("e", ">u2")])])
    new = np.dtype(
        [("a", "f8"), ("b", "i8", length), ("c", "S7"), ("d", [("e", "u2")])], align=True
    )
    values = noise(rng, 9000 // length * 3 * old.itemsize).view(old)
    wanted = np.zeros(len(values), new)
    for name in old.names:
        wanted[name] = values[name]
    assert converted(values, conversion(old, new)).tobytes() == wanted.tobytes()


@pytest.mark.parametrize("shape", [(), (3,)])
def test_columns_are_stacked_in_the_order_given(rng, shape):
    old = np.dtype([("a", "u1", shape), ("b", ">i4", shape), ("c", "i2", shape), ("d", "S3")])
    values, names = noise(rng, 2500 * old.itemsize).view(old), ("c", "a", "b", "b")
    wanted = np.stack([values[name].astype("f4") for name in names], axis=-1).reshape(2500, -1)
    assert_equal(converted(values, stacking(old, names, np.dtype("f4"))), wanted)
    values["b"][:-1], values["b"][-1] = 0, -40000
    with pytest.raises(OutOfRange, match="-40000, which int16"):
        converted(values, stacking(old, names, np.dtype("i2")))


@pytest.mark.parametrize(
    "change",
    [
        {"source_offset": 1},
        {"target_offset": 1},
        {"source_offset": -1},
        {"values": 2},
        {"values": -1},
        {"values": 2**62},
        {"old": 99},
        {"new": -1},
        {"new": len(NUMBER_TYPES)},
    ],
    ids=str,
)
def test_a_member_that_is_not_within_its_element_is_refused(change):
    values, member = np.zeros(4, "u4"), Member(0, 0, 1, 2, 2)._replace(**change)
    with pytest.raises(OSError, match="outside"):
        converted(values, Conversion(values.dtype, values.dtype, [member]))
