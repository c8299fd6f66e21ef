"""Seeded HDF5 arrays of every type and every way of storing them."""

import h5py
import hdf5plugin
import numpy as np

NUMBERS = ["u1", "i1", "<i2", ">u2", "<i4", ">i4", "<u8", ">i8", "<f2", ">f2", "<f4", ">f4", "<f8"]
GAPPED = np.dtype(
    {"names": ["a", "b"], "formats": ["u1", "<f8"], "offsets": [1, 8], "itemsize": 20}
)
TYPES = [
    *NUMBERS,
    *[">f8", "?", "<c8", ">c16", "S1", "S7", "V5", GAPPED],
    h5py.enum_dtype({"low": 0, "high": 1}, ">i2"),
    h5py.string_dtype("utf-8", 6),
    [("a", ">i2"), ("b", "<f4", (2, 3)), ("c", "S3"), ("d", [("e", "?"), ("f", ">f8")])],
    [("a", "<i4"), ("b", "<f8")],
    ("<f4", (3,)),
    (">i2", (2, 2)),
    (GAPPED, (2,)),
    h5py.string_dtype("utf-8"),
    h5py.string_dtype("ascii"),
    h5py.vlen_dtype("<i4"),
    h5py.vlen_dtype("<f8"),
    h5py.vlen_dtype("u1"),
]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"shuffle": True},
    {"compression": "lzf"},
    {"fletcher32": True},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"scaleoffset": 0},
    dict(hdf5plugin.Blosc()),
    dict(hdf5plugin.Zstd()),
    dict(hdf5plugin.LZ4()),
]
_TEXTS = [b"", b"a", "größe".encode(), "日本語".encode(), b"\xff\xfe", b"long " * 40]


def one_of(rng, choices):
    return choices[rng.integers(len(choices))]


def random_values(rng, shape, dtype):
    """Any bit pattern that the type can hold, with few enough of them to be compressible."""
    dtype = np.dtype(dtype)
    values = np.zeros(shape, dtype)
    if values.dtype.names:
        for name in values.dtype.names:
            values[name] = random_values(rng, values.shape, values.dtype[name])
    elif dtype.hasobject:
        for at in np.ndindex(values.shape):
            values[at] = (
                one_of(rng, _TEXTS)
                if h5py.check_string_dtype(dtype)
                else random_values(rng, (rng.integers(4),), h5py.check_vlen_dtype(dtype))
            )
    elif values.dtype.kind == "b" or h5py.check_enum_dtype(dtype):
        values[...] = rng.integers(2, size=values.shape)
    else:
        pool = np.frombuffer(rng.bytes(50 * values.itemsize), values.dtype)
        values[...] = pool[rng.integers(50, size=values.shape)]
    return values


def random_storage(rng, shape, dtype, filters=FILTERS):
    """Arguments for `create_dataset`."""
    dtype = np.dtype(dtype)
    if not shape or rng.random() < 0.2:
        return {}
    chunks = tuple(int(one_of(rng, [1, n or 1, rng.integers(1, n + 3)])) for n in shape)
    limits = tuple(
        None if chunk > n or rng.random() < 0.15 else n
        for n, chunk in zip(shape, chunks, strict=True)
    )
    chosen = one_of(rng, filters)
    unsuited = "scaleoffset" in chosen and dtype.str not in ("<i2", "<i4", "|u1", "<f4", "<f8")
    if unsuited or (dtype.hasobject and chosen.get("compression") not in ("gzip", "lzf")):
        chosen = {"compression": "gzip"}
    if dtype.hasobject:
        chosen = {"compression": chosen["compression"]} if rng.random() < 0.5 else {}
    return {"chunks": chunks, "maxshape": limits, **chosen}


def write_random_array(rng, group, name, dtype):
    """With or without a fill value, and written in whole, in part or not at all."""
    dtype = np.dtype(dtype)
    rank = one_of(rng, [1, 1, 2, 2, 3, 4])
    shape = (int(rng.integers(1, 40)), *rng.integers(1, 14 - 2 * rank, rank - 1).tolist())
    options = random_storage(rng, shape, dtype)
    if dtype.kind in "iufS" and rng.random() < 0.5:
        options["fillvalue"] = b"x" if dtype.kind == "S" else 1
    if not dtype.hasobject and rng.random() < 0.2:
        options["fill_time"] = one_of(rng, ["never", "alloc"])
    array = group.create_dataset(name, shape, dtype, **options)
    values = random_values(rng, shape, dtype)
    if "scaleoffset" in options:
        values = rng.integers(100, size=shape).astype(dtype)
    corners = [sorted(rng.integers(extent + 1, size=2).tolist()) for extent in shape]
    part = tuple(slice(*ends) if rng.random() < 0.3 else slice(None) for ends in corners)
    if not values[part].size:
        return
    space = array.id.get_space()
    count = values[part].shape[:rank]
    space.select_hyperslab(tuple(axis.start or 0 for axis in part), count)
    written = np.ascontiguousarray(values[part])
    array.id.write(h5py.h5s.create_simple(count), space, written, h5py.h5t.py_create(dtype))
