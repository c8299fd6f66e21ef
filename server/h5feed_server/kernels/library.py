"""Loads the compiled kernels, and is their only caller.

Every array is passed with its length, and is held here until the call returns. The structures that
are packed here consist of eight-byte words only, in the order of their declarations in C.
"""

import array
import ctypes
import enum
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from h5feed_protocol import permutation
from h5feed_protocol.columns import Bytes
from h5feed_protocol.dtypes import DType
from h5feed_protocol.errors import Error
from h5feed_protocol.permutation import Indices
from h5feed_server.casts import OutOfRange
from h5feed_server.ints import Ints, Offsets
from h5feed_server.kernels.arithmetic import Alignment, Normalization
from h5feed_server.kernels.conversions import NUMBER_TYPES, as_number, conversion, number_type
from h5feed_server.kernels.copies import Arithmetic, CopyPlan

PIECE = 256
"""The bytes of an entry on disk that one checksum covers."""
DAMAGED_CHUNK = "a compressed chunk is damaged"
_CHUNK_FAULTS = {-1: DAMAGED_CHUNK, -2: "a chunk fails its Fletcher-32 checksum"}

_ADDRESS, _INT = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "has_avx2": (ctypes.c_bool,),
    "copy_boxes": (ctypes.c_int, _ADDRESS, _INT, _INT, _ADDRESS, _INT, _ADDRESS, _INT, _ADDRESS),
    "sum_pieces": (ctypes.c_int, _ADDRESS, _ADDRESS, _INT, _ADDRESS, _INT),
    "scatter_rows": (ctypes.c_int, _ADDRESS, _ADDRESS, _INT, _ADDRESS),
    "align_rows": (ctypes.c_int, _ADDRESS, _ADDRESS, _ADDRESS, _ADDRESS),
    "add_moments": (ctypes.c_int, _ADDRESS, _ADDRESS, _INT, _ADDRESS, _INT),
    "decode_chunks": (ctypes.c_int, _ADDRESS, _ADDRESS, _INT, _ADDRESS, _INT, _ADDRESS),
    "permute": (ctypes.c_int, _ADDRESS, _ADDRESS, _ADDRESS, _INT),
    "pin": (_INT, _ADDRESS, _INT, _INT, _INT),
    "retire": (ctypes.c_bool, _ADDRESS, _INT),
    "end_task": (None, _ADDRESS, _INT),
    "find_entries": (None, _ADDRESS, _INT, _INT, _ADDRESS, _ADDRESS, _INT, _INT),
    "publish_entries": (None, _ADDRESS, _INT, _INT, _ADDRESS, _ADDRESS, _INT),
    "replace_table": (None, _ADDRESS, _INT),
    "move_slots": (None, _ADDRESS, _INT, _INT),
}
_Fault = _INT * 3
_word_at = _INT.from_address
_ZERO = np.zeros(1, np.int64)


class _Status(enum.IntEnum):
    """How a kernel has ended."""

    DONE = 0
    OUT_OF_BOUNDS = 1
    OUT_OF_RANGE = 2
    NO_MEMORY = 3


class Shuffled(NamedTuple):
    """For each box, the chunk that it lies in, which HDF5's shuffle filter has rearranged."""

    width: int
    start: Ints
    size: Ints


class Checked(NamedTuple):
    """For each box, the entry on disk that it lies in, whose rows have checksums."""

    key: int
    entry: Ints
    start: Ints
    row_size: Ints
    pitch: Ints
    checksums: Ints


class Spans(NamedTuple):
    """Ranges of one buffer, such as chunks."""

    buffer: Bytes
    starts: Indices
    sizes: Indices

    @classmethod
    def packed(cls, buffer: Bytes, sizes: Indices) -> "Spans":
        return cls(buffer, sizes.cumsum() - sizes, sizes)

    def each(self) -> Iterator[memoryview]:
        slices = map(slice, self.starts.tolist(), (self.starts + self.sizes).tolist())
        return map(self.buffer.data.__getitem__, slices)


class Codec(NamedTuple):
    """A `Codec` of chunks.c, and the addresses of its functions. By default there is none."""

    kind: int = 0
    decode: int = 0
    create: int = 0
    destroy: int = 0


class SparseRows(NamedTuple):
    """The values and the indices of some rows of a matrix, and where their dense forms go."""

    values: NDArray[Any]
    indices: NDArray[Any]
    lengths: Indices
    columns: Ints
    """For each row, those of its matrix."""
    alignment: Alignment | None = None
    table: Ints = 0
    """For each row, its table in the alignment."""
    origin: Ints = 0
    """For each row, the first of the `width` places that it keeps."""
    width: int = 0
    target: Offsets | int = 0
    step: Ints = 0


class BadIndex(ValueError):
    """An index of a sparse matrix that is outside its columns. Its argument is the position."""


def load(path: Path) -> ctypes.CDLL:
    """Refuses a library that was built from other C sources than those beside it, if any are."""
    sources = b"".join(map(Path.read_bytes, sorted(path.parent.glob("*.[ch]"))))
    library = ctypes.CDLL(str(path)) if path.exists() else None
    stamp = f"built_from_{zlib.crc32(sources)}"
    if not library or (sources and not hasattr(library, stamp)):
        fault = "was built from other C sources" if library else "is missing"
        remedy = f"run `python hatch_build.py` in {path.parents[3]}"
        raise Error(f"{path} {fault}; {remedy if sources else 'install h5feed again, on Linux'}")
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def builds(folder: Path = Path(__file__).parent) -> list[Path]:
    """Those that this processor can run, with the quickest last."""
    baseline = folder / "kernels-baseline.so"
    return [baseline, *[folder / "kernels-avx2.so"] * load(baseline).has_avx2()]


_library = load(builds()[-1])


def copy(plan: CopyPlan, source: Bytes, destination: Bytes, frames: Shuffled | None = None) -> None:
    """Raises OutOfRange for a value that does not fit, and OSError for a box out of bounds."""
    copy_from(plan, [(source, 0, len(plan))], destination, frames)


def copy_checked(plan: CopyPlan, source: Bytes, destination: Bytes, entries: Checked) -> Any:
    """Returns, for each box, whether it was damaged. Such a box leaves no useful values."""
    damaged = np.zeros(len(plan), bool)
    copy_from(plan, [(source, 0, len(plan))], destination, entries, damaged)
    return damaged


def copy_from(
    plan: CopyPlan,
    sources: Iterable[tuple[Bytes, int, int]],
    destination: Bytes,
    frames: Shuffled | Checked | None = None,
    damaged: NDArray[np.bool_] | None = None,
) -> None:
    """Each buffer serves a range of the boxes."""
    converter, arithmetic = plan.conversion, plan.arithmetic
    words = [len(plan.count), int(plan.streamed)]
    if converter:
        words += _address(converter.table), len(converter.table), converter.old.itemsize
        words += (converter.new.itemsize,) * 2
    else:
        words += 0, 0, *[arithmetic.dtype.itemsize if arithmetic else 1] * 3
    rows: Sequence[int] = [0] * len(plan.count)
    if arithmetic:
        filler = _filler(arithmetic.alignment, arithmetic.dtype)
        words[-1:] = _arithmetic_words(plan, arithmetic, filler)
        rows = arithmetic.row_strides[:-1] or rows
    else:
        words += (0,) * 21
    columns: list[Ints | Offsets]
    if frames is None:
        words += (0,) * 18
        columns = []
    elif isinstance(frames, Shuffled):
        words += frames.width, 0, 0
        columns = [frames.start, frames.size, 0, 0, 0]
    else:
        assert damaged is not None
        words += 0, frames.key, _address(damaged)
        columns = [*frames[2:], frames.entry]
    columns += plan.origin, plan.target, plan.run
    columns += (arithmetic.row, arithmetic.table) if arithmetic else (0, 0)
    for axis in zip(plan.count, plan.source_strides, plan.target_strides, rows, strict=True):
        columns += axis
    request, fault, into = _Arguments(words, columns, len(plan)), _Fault(), _writable(destination)
    for source, start, stop in sources:
        assert 0 <= start <= stop <= len(plan)
        status = _library.copy_boxes(request.packed, start, stop, *_readable(source), *into, fault)
        if status == _Status.OUT_OF_RANGE and converter:
            if fault[0] == len(NUMBER_TYPES):
                time = np.frombuffer(bytes(fault), np.longdouble, 1, 8)[0]
                raise OutOfRange(f"it has the time {time}, which 64 bits cannot hold in its unit")
            value = np.frombuffer(bytes(fault), NUMBER_TYPES[fault[0]], 1, 8)[0]
            dtype = arithmetic.dtype if arithmetic else converter.new.base
            raise OutOfRange(f"it has the value {value}, which {dtype} cannot hold")
        _check(status)


def normalize(
    values: NDArray[Any], how: Normalization, into: Bytes, streamed: bool = False
) -> None:
    """Writes the results for one sample in memory, or for several that are stacked."""
    values, dtype = np.ascontiguousarray(values), values.dtype.newbyteorder("=")
    converter = conversion(values.dtype, dtype) or as_number(dtype)
    plan = CopyPlan(_ZERO, range(1), values.nbytes, (), (), (), converter, streamed)
    plan.arithmetic = Arithmetic(dtype, normalization=how)
    copy(plan, values, into)


def _arithmetic_words(plan: CopyPlan, arithmetic: Arithmetic, filler: Bytes | None) -> list[int]:
    """The part of `Copies` from `target_itemsize` to the end of `alignment`."""
    unpacking, how, alignment = arithmetic.unpacking, arithmetic.normalization, arithmetic.alignment
    converted = plan.conversion.new if plan.conversion else arithmetic.dtype
    assert plan.conversion or not (unpacking or how)
    assert unpacking or converted.base == arithmetic.dtype
    words = [arithmetic.result.itemsize * (converted.itemsize // converted.base.itemsize)]
    start = served = 0
    if unpacking:
        scale, offset, limits = unpacking.scale, unpacking.offset, unpacking.limits
        assert converted == unpacking.computed_in(converted) and scale.size
        assert scale.shape == offset.shape and len(scale) == len(limits)
        kind = number_type(np.dtype(np.int64) if unpacking.times else converted)[0]
        words += kind, *scale.shape, limits.shape[1] - 3
        words += (_readable(table)[0] for table in (scale, offset, limits))
    else:
        words += (0,) * 7
    if how:
        assert not alignment and how.mean.shape == how.std.shape
        # Bytes are widened in the very loop that normalises them.
        fused = arithmetic.dtype == np.uint8 and how.mean.dtype == np.float32
        words.append(number_type(arithmetic.dtype if fused else how.mean.dtype)[0])
        words += number_type(how.dtype)[0], how.repeat, how.period, len(how.mean)
        words += _readable(how.mean)[0], _readable(how.std)[0]
        cycle = how.repeat * how.period * how.dtype.itemsize
        start = arithmetic.start % cycle - cycle
    else:
        words += (0,) * 7
    if unpacking or how:
        served, parts = number_type(arithmetic.dtype)
        assert parts == 1
    words += served, arithmetic.row_strides[-1] if arithmetic.row_strides else 0, start
    if not alignment or filler is None:
        return [*words, 0, 0, 0, 0]
    assert plan.count and alignment.columns.size
    return [*words, _readable(alignment.columns)[0], *alignment.columns.shape, _address(filler)]


def _filler(alignment: Alignment | None, dtype: DType) -> Bytes | None:
    return np.full(1, alignment.default).astype(dtype).view(np.uint8) if alignment else None


def decode(codec: Codec, checked: bool, stored: Spans, into: Spans) -> None:
    """With `checked`, each stored chunk ends in a Fletcher-32 checksum. Raises OSError."""
    words, fault = [len(stored.starts), codec.kind, checked, *codec[1:]], _Fault()
    request = _Arguments(words, [*stored[1:], *into[1:]], len(stored.starts))
    buffers = *_readable(stored.buffer), *_writable(into.buffer)
    if (status := _library.decode_chunks(request.packed, *buffers, fault)) == _Status.OUT_OF_RANGE:
        wrong_size = f"a chunk holds {fault[0]} bytes in place of {fault[1]}"
        raise OSError(_CHUNK_FAULTS.get(fault[0], wrong_size))
    _check(status)


def checksums(
    source: Bytes, key: int, entry: Indices, start: Indices, rows: Ints, row_size: Indices
) -> NDArray[np.uint32]:
    """Those of every piece of these entries, whose rows lie in the source without gaps."""
    result = np.empty(int((-(-row_size // PIECE) * rows).sum()), np.uint32)
    request = _Arguments([len(entry), key], [start, row_size, rows, entry], len(entry))
    _check(_library.sum_pieces(request.packed, *_readable(source), _address(result), len(result)))
    return result


def scatter(rows: SparseRows, destination: Bytes, streamed: bool = False) -> None:
    """Writes dense rows, zeros included. Repeated indices add up."""
    defaults = rows.alignment if rows.alignment and rows.alignment.default else None
    filler, fault = _filler(defaults, rows.values.dtype), _Fault()
    request = _sparse_arguments(rows, filler, streamed)
    status = _library.scatter_rows(request.packed, *_writable(destination), fault)
    if status == _Status.OUT_OF_RANGE:
        raise BadIndex(fault[0])
    _check(status)


def aligned_csr(rows: SparseRows) -> list[NDArray[Any]]:
    """The values, indices and pointers that the alignment leaves. Each row's indices ascend."""
    assert rows.alignment
    values, indices = np.empty_like(rows.values), np.empty_like(rows.indices)
    pointers, request = np.zeros(len(rows.lengths) + 1, np.int64), _sparse_arguments(rows, None)
    _check(_library.align_rows(request.packed, *map(_address, (values, indices, pointers[1:]))))
    return [values[: pointers[-1]], indices[: pointers[-1]], pointers.astype(indices.dtype)]


def _sparse_arguments(
    rows: SparseRows, filler: Bytes | None, streamed: bool = False
) -> "_Arguments":
    values, indices, alignment = rows.values, rows.indices, rows.alignment
    assert values.dtype.isnative and len(values) == len(indices) and indices.flags.aligned
    assert indices.dtype in (np.int32, np.int64)
    words = [len(rows.lengths), *number_type(values.dtype)]
    words += _readable(values)[0], _readable(indices)[0], len(values), indices.itemsize
    if alignment:
        assert alignment.places is not None
        words += _readable(alignment.places)[0], *alignment.places.shape
        words += 0 if filler is None else _address(filler), _readable(alignment.columns)[0]
        words += alignment.columns.shape[1], rows.width
    else:
        words += 0, 1, 0, 0, 0, 0, rows.width
    columns = [rows.lengths, rows.columns, rows.table, rows.target, rows.step, rows.origin]
    return _Arguments([*words, streamed], columns, len(rows.lengths))


def moment_tables(groups: int, lanes: int) -> NDArray[np.float64]:
    """For each group, the rows that moments.c names, before any value is added."""
    return np.tile(np.array([np.nan, 0, 0, 0, np.inf, -np.inf])[:, None], (groups, 1, lanes))


def add_moments(values: NDArray[Any], length: int, tables: NDArray[np.float64]) -> None:
    """Adds runs of so many float32 or float64 values to the groups in turn."""
    assert values.dtype in (np.float32, np.float64) and values.flags.aligned
    runs = (_INT * 4)(values.itemsize == 8, len(tables), length, tables.shape[2])
    _check(_library.add_moments(runs, *_readable(values), *_writable(tables)))


def permute(positions: Indices, size: int, key: int) -> Indices:
    """Gives what the protocol's `permute` gives."""
    if size <= permutation.SORTED_UP_TO:
        return permutation.permute(positions, size, key)
    bits, rows, keys = permutation.network(size, key)
    positions, result = _words(positions), np.empty(len(positions), np.int64)
    network = array.array("q", [size, bits, int(rows), *map(int, keys)]).tobytes()
    _check(_library.permute(network, _address(positions), _address(result), len(result)))
    return result


class SharedTable:
    """The start of the arena, as table.c declares it. Only the server's own processes map it."""

    EXTENTS, GRAIN = 1 << 16, 64
    ABSENT, CLAIMED, CROWDED, BUSY = -1, -2, -3, -4
    LAST_GENERATION = (1 << 24) - 1
    _EXTENT = np.dtype(
        [(name, np.int64) for name in ["generation", "entries", "used", "start", "size"]]
    )
    _HEADER = 64
    _SEAT = 64 + 4 * EXTENTS

    def __init__(self, arena: Bytes, seats: int) -> None:
        """A seat is a worker's place among the pins."""
        assert len(arena) >= self.size(seats)
        self._arena, self._address = arena, _writable(arena)[0]
        self._header = arena[: self._HEADER].view(np.int64)
        self._header[3] = seats
        self.extents = np.ndarray(self.EXTENTS, self._EXTENT, arena, self._HEADER)
        self._tasks = np.ndarray(seats, np.uint32, arena, self.size(0), (self._SEAT,))

    @classmethod
    def size(cls, seats: int) -> int:
        return cls._HEADER + cls.EXTENTS * cls._EXTENT.itemsize + seats * cls._SEAT

    @staticmethod
    def reference(extent: int, generation: int) -> int:
        """Names an extent's first byte, for as long as the extent has this generation."""
        return (generation << 16 | extent) << 23

    @property
    def filled(self) -> int:
        """The slots that have an id."""
        return int(self._header[2])

    def seat_of(self, busy: int) -> int | None:
        """The worker behind an answer of `find`, unless the task that it was at has ended."""
        seat, task = divmod(self.BUSY - busy, 1 << 32)
        return seat if self._tasks[seat] == task else None

    def find(self, seat: int, now: int, ids: Indices, claims: int = 0) -> Indices:
        ids, found = _words(ids), np.empty(len(ids), np.int64)
        addresses = _address(ids), _address(found)
        _library.find_entries(self._address, seat, now, *addresses, len(ids), claims)
        return found

    def publish(self, seat: int, ids: Indices, reference: int, offsets: Indices) -> None:
        ids, offsets = _words([ids, offsets])
        addresses = _address(ids), _address(offsets)
        _library.publish_entries(self._address, seat, reference, *addresses, len(ids))

    def pin(self, seat: int, now: int, reference: int) -> int:
        address: int = _library.pin(self._address, seat, reference, now)
        return address

    def end_task(self, seat: int) -> None:
        _library.end_task(self._address, seat)

    def retire(self, extent: int) -> bool:
        pinned: bool = _library.retire(self._address, extent)
        return pinned

    def replace(self, reference: int) -> None:
        _library.replace_table(self._address, reference)

    def move_slots(self, start: int, stop: int) -> None:
        _library.move_slots(self._address, start, stop)

    def drop_previous(self) -> None:
        self._header[1] = 0


class _Arguments:
    """Some words, and then columns of `count` integers as `Ints`. It holds their arrays."""

    def __init__(self, words: list[int], columns: Sequence[Ints | Offsets], count: int) -> None:
        self._arrays = []
        for column in columns:
            if type(column) is int:
                words += 0, column, 0
            elif type(column) is range:
                words += 0, column.start, column.step
            else:
                self._arrays.append(values := _words(column))
                if values.shape != (count,):
                    raise ValueError(f"a column has the shape {values.shape}, for {count} boxes")
                words += _address(values), 0, 0
        self.packed = array.array("q", words).tobytes()


def _words(values: ArrayLike) -> Indices:
    """An array that C can index. One that lies in a received message may be misaligned."""
    words = np.ascontiguousarray(values, np.int64)
    return words if words.flags.aligned else words.copy()


def _address(values: NDArray[Any]) -> int:
    """As `values.ctypes.data`, in a tenth of the time. NumPy's C interface fixes its place."""
    assert isinstance(values, np.ndarray)
    return _word_at(id(values) + object.__basicsize__).value


def _readable(buffer: NDArray[Any]) -> tuple[int, int]:
    assert buffer.flags.c_contiguous
    return _address(buffer), buffer.nbytes


def _writable(buffer: NDArray[Any]) -> tuple[int, int]:
    assert buffer.flags.writeable
    return _readable(buffer)


def _check(status: int) -> None:
    if status == _Status.NO_MEMORY:
        raise MemoryError
    if status:
        raise OSError("its bytes would lie outside their file or chunk")
