"""The order of an epoch. Saved states rely on the pinned values, so they must never change."""

import hashlib
import itertools
import tracemalloc
import zlib
from collections import Counter

import numpy as np
import pytest

from h5feed_protocol.order import PlainOrder, Plan, Shuffle
from h5feed_protocol.permutation import hashed, key_of, uniform


def epoch(plan, seed=0, number=0):
    return PlainOrder(plan, seed, True).samples(number, np.arange(0, plan.samples))


def is_even(counts):
    """Whether chi-square lies within five standard deviations of what chance gives."""
    counts, freedom = np.asarray(counts), len(counts) - 1
    chi_square = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    return abs(chi_square - freedom) < 5 * np.sqrt(2 * freedom)


def test_the_hashes_are_pinned():
    assert key_of(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from a seed of 0.
    assert key_of(1, 2, 3) == 15020427595393229491
    assert hashed(np.arange(2), 7).tolist() == [7191089600892374487, 13647215125184110592]
    assert uniform(2, 7).tolist() == [0.3898297483912715, 0.7398170143550824]


@pytest.mark.parametrize(
    ("size", "first", "last"),
    [
        (10, [3, 8, 9, 7], [7, 9]),
        (4096, [807, 3525, 3279, 2843], [2371, 455]),
        (4097, [966, 1793, 2779, 2878], [2796, 1270]),
        (10**6, [921674, 821947, 9622, 158622], [36121, 502742]),
        (2**56, [48114550053357465, 12385859925941258], [55043139003727654, 1549916246632125]),
    ],
)
def test_the_full_permutation_is_pinned(size, first, last):
    assert PlainOrder(Plan(size), 0, True).samples(0, np.arange(0, len(first))).tolist() == first
    assert (
        PlainOrder(Plan(size), 2**64 - 1, True).samples(7, np.arange(size - 2, size)).tolist()
        == last
    )


def test_the_order_of_groups_is_pinned():
    plan = Plan.of_groups(np.array([3, 1, 4, 2, 5]), 2)
    assert epoch(plan, 1, 2).tolist() == [0, 2, 1, 4, 9, 7, 8, 6, 5, 11, 3, 10, 13, 12, 14]


@pytest.mark.parametrize(
    ("plan", "digest"),
    [
        (Plan(100_003), "1cbe0e7f68bc03f6"),
        (Plan.of_groups(np.arange(1, 500), 40), "afecc21c3f0ca76f"),
    ],
)
def test_whole_epochs_are_pinned(plan, digest):
    assert hashlib.sha256(epoch(plan, 3, 4).astype("<i8")).hexdigest()[:16] == digest


@pytest.mark.parametrize("size", [1, 2, 4096, 4097, 8191, 8192, 8193, 16384, 65537])
def test_an_epoch_holds_every_sample_once(size):
    assert np.array_equal(np.sort(epoch(Plan(size))), np.arange(size))


@pytest.mark.parametrize("plan", [Plan(30_000), Plan.of_groups(np.arange(1, 250), 30)])
def test_a_position_has_its_sample_however_it_is_reached(plan):
    rng, order = np.random.default_rng(0), PlainOrder(plan, 0, True)
    expected = [epoch(plan, 0, number) for number in range(3)]
    for number in np.repeat(rng.integers(3, size=20), 10).tolist():
        start = int(rng.integers(plan.samples))
        stop = min(start + int(rng.choice([1, 64, 2048, 2049, 9000])), plan.samples)
        assert np.array_equal(
            order.samples(number, np.arange(start, stop)), expected[number][start:stop]
        )


@pytest.mark.parametrize("window", [1, 7, 49, 50, 1000])
def test_windows_hold_whole_groups_and_are_dealt_evenly(window):
    sizes = np.random.default_rng(window).integers(1, 30, 50)
    shuffle, group_of = Shuffle(sizes, window, 0, 0), np.repeat(np.arange(50), sizes)
    dealt = [shuffle.groups(at) for at in range(len(shuffle.bounds) - 1)]
    for groups, bounds in zip(dealt, itertools.pairwise(shuffle.bounds.tolist()), strict=True):
        assert sorted(shuffle.take(np.arange(*bounds))) == list(
            np.flatnonzero(np.isin(group_of, groups))
        )
    assert sorted(np.concatenate(dealt)) == list(range(50))
    assert max(map(len, dealt)) <= min(window, min(map(len, dealt)) + 1)


def test_seed_and_epoch_are_mixed_and_not_added():
    orders = {epoch(Plan(50), *pair).tobytes() for pair in itertools.product(range(8), repeat=2)}
    assert len(orders) == 64


def test_every_order_of_a_few_samples_is_as_likely():
    counts = Counter(tuple(epoch(Plan(4), seed % 40, seed // 40)) for seed in range(1200))
    assert len(counts) == 24 and is_even(list(counts.values()))


@pytest.mark.parametrize("size", [4096, 4097, 8192, 100_000])
def test_a_sample_says_nothing_of_its_position_or_its_neighbours(size):
    orders = np.array([epoch(Plan(size), 0, number) for number in range(400_000 // size)])
    coarse, fine, positions = orders * 16 // size, orders % 16, np.arange(size)
    pairs = [(coarse, positions * 16 // size), (fine, positions % 16)]
    for lag in (1, 2, 64, 256):  # The last two are rows of the Feistel network's tables.
        pairs += [(part[:, lag:], part[:, :-lag]) for part in (coarse, fine)]
    for one, other in pairs:
        assert is_even(np.bincount((16 * one + other).ravel(), minlength=256))


def test_memory_does_not_grow_with_the_samples():
    tracemalloc.start()
    try:
        PlainOrder(Plan(10**8), 0, True).samples(0, np.arange(10**8 // 2, 10**8 // 2 + 64))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def packed(*sizes):
    return zlib.compress(np.array(sizes, "<i8").tobytes())


@pytest.mark.parametrize(
    "groups",
    [
        b"junk",
        packed(),
        packed(4, 5),
        packed(10, 0),
        packed(11, -1),
        packed(2**63 - 1, 2**63 - 1, 12),
        packed(5, 5)[:-4],
        zlib.compress(b"odd"),
        zlib.compress(bytes(9 << 20)),
    ],
    ids=range(9),
)
def test_groups_that_are_not_the_samples_are_refused(groups):
    with pytest.raises(ValueError):
        Plan(10, groups).sizes()


@pytest.mark.parametrize("largest", [3, 50, 20_000])
def test_many_positions_at_once_give_what_they_give_a_few_at_a_time(largest):
    rng = np.random.default_rng(largest)
    sizes = rng.integers(1, largest, 120_000 // largest * 2)
    shuffle, length = Shuffle(sizes, -(-len(sizes) // 3), 7, 0), int(sizes.sum())
    few = [shuffle.take(np.arange(at, min(at + 3000, length))) for at in range(0, length, 3000)]
    assert np.array_equal(shuffle.take(np.arange(length)), np.concatenate(few))
