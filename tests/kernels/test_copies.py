"""Boxes of bytes: as they are, un-shuffled, and compared with their checksums."""

import numpy as np
import pytest

from h5feed_server.kernels import library
from h5feed_server.kernels.conversions import conversion
from h5feed_server.kernels.copies import CopyPlan
from tests.kernels.boxes import EXTREMES, boxes_of, copied, misaligned, noise, random_plan, spoil

pytestmark = pytest.mark.usefixtures("each_build")
ZERO = np.zeros(1, np.int64)
SWAP = conversion(np.dtype(">u4"), np.dtype("<u4"))
CONVERSIONS = pytest.mark.parametrize("converter", [None, SWAP], ids=["bytes", "swapped"])


def oracle(plan, source, destination):
    if plan.conversion:
        return copied(plan, source, destination, lambda data: data.reshape(-1, 4)[:, ::-1].ravel())
    return copied(plan, source, destination)


@CONVERSIONS
def test_boxes_are_copied_and_nothing_else_is_written(rng, converter):
    for _ in range(80):
        plan, *sizes = random_plan(rng, converter)
        source, destination = (noise(rng, size) for size in sizes)
        wanted = oracle(plan, source, destination)
        library.copy(plan, source, destination)
        assert np.array_equal(destination, wanted)


def test_spoiled_boxes_are_refused_just_where_they_leave_a_buffer(rng):
    refused = 0
    for _ in range(400):
        plan, *sizes = random_plan(rng, runs=[1, 8, 70])
        spoil(rng, plan)
        source, destination = (noise(rng, size) for size in sizes)
        if all(box.fits(*sizes) for box in boxes_of(plan).values()):
            wanted = oracle(plan, source, destination)
            library.copy(plan, source, destination)
            assert np.array_equal(destination, wanted)
        else:
            refused += 1
            with pytest.raises(OSError, match="outside"):
                library.copy(plan, source, destination)
    assert 100 < refused < 300


@CONVERSIONS
@pytest.mark.parametrize("axes", [0, 1])
@pytest.mark.parametrize("starts", [(1, 0), (0, 1), (-1, 0), (0, -1)])
def test_one_byte_beyond_a_buffer_is_refused(converter, axes, starts):
    geometry = ([2], [8], [8]) if axes else ((), (), ())
    plan = CopyPlan(ZERO + starts[0], ZERO + starts[1], 16 >> axes, *geometry, converter)
    destination = np.zeros(16, np.uint8)
    with pytest.raises(OSError, match="outside"):
        library.copy(plan, np.ones(16, np.uint8), destination)
    assert not destination.any()


@CONVERSIONS
def test_a_box_that_would_write_one_place_for_years_is_refused(converter):
    plan = CopyPlan(ZERO, ZERO, 4, [2**55], [0], [0], converter)
    with pytest.raises(OSError, match="outside"):
        library.copy(plan, np.ones(4, np.uint8), np.zeros(4, np.uint8))


@pytest.mark.timeout(method="thread")  # No signal handler runs while a kernel does.
def test_any_number_of_runs_without_a_whole_element_is_an_empty_box():
    plan, destination = CopyPlan(ZERO, ZERO, 3, [2**62], [0], [0], SWAP), np.zeros(4, np.uint8)
    library.copy(plan, np.ones(4, np.uint8), destination)
    assert not destination.any()


def test_more_axes_than_the_kernel_has_room_for_are_refused():
    plan = CopyPlan(ZERO, ZERO, 1, [2] * 73, [0] * 73, [0] * 73)
    with pytest.raises(OSError, match="outside"):
        library.copy(plan, np.ones(1, np.uint8), np.zeros(1, np.uint8))


def test_offsets_beyond_four_gibibytes_keep_their_high_bits():
    source, destination = np.zeros((2, 2**32 + 8), np.uint8)  # Only two pages get memory.
    source[-8:] = range(8)
    library.copy(CopyPlan(ZERO + 2**32, ZERO + 4, 4, [2], [4], [2**32]), source, destination)
    assert [*destination[4:8], *destination[-4:]] == list(range(8))


def test_each_source_serves_its_own_boxes_from_columns_of_any_form(rng):
    sources, destination = rng.integers(0, 256, (2, 9), np.uint8), np.zeros(6, np.uint8)
    plan = CopyPlan(misaligned(np.array([7, 0, 3])), range(4, -1, -2), np.full(6, 2, "i4")[::2])
    library.copy_from(plan, [(sources[0], 0, 1), (sources[1], 1, 3)], destination)
    assert destination.tolist() == [*sources[1, 3:5], *sources[1, :2], *sources[0, 7:]]
    with pytest.raises(ValueError, match="for 3 boxes"):
        library.copy(CopyPlan(plan.origin, ZERO, 1), sources[0], destination)


@CONVERSIONS
@pytest.mark.parametrize("width", [1, 2, 3, 4, 8, 20])
def test_boxes_are_taken_from_a_shuffled_chunk(rng, converter, width):
    for _ in range(12):
        plan, size, destination_size = random_plan(rng, converter)
        plan.origin -= plan.origin % width * rng.integers(2) * (not plan.count)
        chunk, destination = noise(rng, size), noise(rng, destination_size)
        wanted, whole = oracle(plan, chunk, destination), size - size % width
        planes = chunk[:whole].reshape(-1, width).T.ravel()
        source = np.concatenate([noise(rng, 5), planes, chunk[whole:]])
        plan.origin += 5
        library.copy(plan, source, destination, library.Shuffled(width, 5, size))
        assert np.array_equal(destination, wanted)


def test_a_box_must_lie_in_its_chunk_and_that_in_the_source():
    frames = [(4, 9, 16), (4, 8, 15), (4, 8, 25), (-4, 8, 16)]
    frames += [frame for number in EXTREMES for frame in [(4, number, 16), (4, 8, number)]]
    for frame in frames:
        with pytest.raises(OSError, match="outside"):
            buffers = np.zeros((2, 32), np.uint8)
            library.copy(CopyPlan(ZERO + 8, ZERO, 16), *buffers, library.Shuffled(*frame))


def scramble(values):
    values = (values ^ values >> 30) * 0xBF58476D1CE4E5B9
    values = (values ^ values >> 27) * 0x94D049BB133111EB
    return values ^ values >> 31


def checksums(rows, key, entry):
    """Files in a `cache_dir` hold these, and outlive the build that wrote them."""
    words = np.pad(rows, [(0, 0), (0, -rows.shape[1] % library.PIECE)]).view("u4").reshape(-1, 64)
    words = (words + scramble(np.arange(1, 65, dtype="u8")).astype("u4")).astype("u8")
    salt = scramble(np.array([(key + entry + (rows.shape[1] << 32)) % 2**64], "u8"))
    salts = (salt + np.arange(len(words), dtype="u8")) * 0x9E3779B97F4A7C15
    return scramble((words[:, ::2] * words[:, 1::2]).sum(axis=1) + salts).astype("u4")


def saved_entry(rng, rows, row_size, pitch):
    """The bytes of a file that holds one entry, and where that lies."""
    body = noise(rng, rows * pitch)
    sums = checksums(body.reshape(rows, pitch)[:, :row_size], -77, 5)
    file = np.concatenate([noise(rng, 3), body, sums.view(np.uint8)])
    return file, library.Checked(-77, 5, 3, row_size, pitch, 3 + len(body))


def test_checksums_are_those_of_each_rows_pieces(rng):
    sizes, rows = np.array([1, 255, 256, 0, 257, 1500]), rng.integers(1, 4, 6)
    entries = [noise(rng, n * size).reshape(n, size) for n, size in zip(rows, sizes, strict=True)]
    source = np.concatenate([entry.ravel() for entry in entries])
    columns = np.arange(6), np.cumsum(rows * sizes) - rows * sizes, rows, sizes
    wanted = [checksums(entry, -9, number) for number, entry in enumerate(entries)]
    assert np.array_equal(library.checksums(source, -9, *columns), np.concatenate(wanted))
    with pytest.raises(OSError, match="outside"):
        library.checksums(source[:-1], -9, *columns)


@CONVERSIONS
def test_a_changed_byte_damages_just_the_boxes_that_touch_its_piece(rng, converter):
    for _ in range(25):
        row_size = int(rng.choice([4, 256, 300, 3000]))
        file, entry = saved_entry(rng, 3, row_size, pitch := row_size + int(rng.integers(70)))
        run = 4 * rng.integers(1, row_size // 4 + 1, 20)
        row, start = rng.integers(2, size=20), rng.integers(row_size - run + 1)
        origin, target = 3 + row * pitch + start, 2 * (np.cumsum(run) - run)
        plan = CopyPlan(origin, target, run, [2], [pitch], [run], converter, rng.random() < 0.5)
        destination = noise(rng, 2 * run.sum())
        wanted = oracle(plan, file, destination)
        file[3 + 2 * pitch + (changed := rng.integers(row_size))] ^= 1 << rng.integers(
            8, dtype="u1"
        )
        piece = changed // library.PIECE * library.PIECE
        touched = (row == 1) & (start < piece + library.PIECE) & (start + run > piece)
        assert np.array_equal(library.copy_checked(plan, file, destination, entry), touched)
        intact = np.repeat(~touched, 2 * run)
        assert np.array_equal(destination[intact], wanted[intact])


def test_a_wrong_description_of_an_entry_counts_as_damage(rng):
    file, entry = saved_entry(rng, 2, 600, 640)
    plan, destination = CopyPlan(ZERO + 3, ZERO, 600, [2], [640], [600]), noise(rng, 1200)
    assert not library.copy_checked(plan, file, destination, entry)[0]
    assert library.copy_checked(plan, file[:-1], destination, entry)[0]
    assert library.copy_checked(plan, file[:1000], destination, entry)[0]
    for name, right in entry._asdict().items():
        for wrong in [right - 1, right + 1, *EXTREMES]:
            assert library.copy_checked(plan, file, destination, entry._replace(**{name: wrong}))[0]
