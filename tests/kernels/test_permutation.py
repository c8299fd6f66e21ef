"""The server's permutation is the protocol's, on which saved states depend."""

import numpy as np
import pytest

from h5feed_protocol import permutation
from h5feed_server.kernels import library
from tests.kernels.boxes import misaligned

pytestmark = pytest.mark.usefixtures("each_build")


def test_every_magnitude_of_size_gives_the_protocols_positions(rng):
    for bits in range(12, 60):
        for size in (2**bits, 2**bits + 1, int(rng.integers(2**bits, 2 << bits)), (2 << bits) - 1):
            positions = np.append(rng.integers(0, size, rng.integers(1100)), [0, size - 1])
            key = int(rng.integers(2**64, dtype=np.uint64))
            wanted = permutation.permute(positions, size, key)
            assert np.array_equal(library.permute(positions, size, key), wanted)


def test_a_quotient_that_a_double_rounds_down_changes_nothing():
    """The network then has 49 * 4 rows, and 49 * (1 / 49) is less than one."""
    positions = np.arange(size := 196 << 7)
    wanted = permutation.permute(positions, size, 3)
    assert np.array_equal(library.permute(positions, size, 3), wanted)


def test_positions_may_be_misaligned_strided_or_none():
    every = np.arange(5000)
    for positions in (misaligned(every), every[::-3], every.astype(np.int32), every[:0]):
        wanted = permutation.permute(positions, 5000, 3)
        assert np.array_equal(library.permute(positions, 5000, 3), wanted)


@pytest.mark.parametrize(("position", "size"), [(-1, 5000), (5000, 5000), (0, 2**61 - 1)])
def test_a_position_or_a_size_out_of_range_is_refused(position, size):
    with pytest.raises(OSError, match="outside"):
        library.permute(np.append(np.arange(600), position), size, 3)
