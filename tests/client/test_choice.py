"""`indices`, `weights` and `batch_sampler`, on cheap samples and on hostile chunks."""

import contextlib
import itertools
import warnings

import numpy as np
import pytest

from h5feed import Loader
from tests.client.data import HOSTILE, ROWS, labels, order, records
from tests.client.trainers import in_step, world

pytestmark = pytest.mark.filterwarnings("ignore:.*(order of your own|poor shuffle)")


@pytest.fixture(params=["rows", "hostile", "cramped", "whole"])
def dataset(request, connect):
    return connect(request.param)


def some(dataset):
    return np.random.default_rng(0).integers(len(dataset), size=150)


def test_indices_are_followed_in_their_order(dataset):
    for indices in (some(dataset), np.sort(some(dataset))):
        loader = Loader(dataset, 16, indices=indices)
        assert len(loader) == 10
        assert order(loader) == order(loader) == indices.tolist()


def test_shuffled_indices_come_as_often_as_they_were_given(dataset):
    loader = Loader(dataset, 16, indices=some(dataset), shuffle=True)
    first, second = order(loader), order(loader)
    assert first != second
    assert sorted(first) == sorted(second) == sorted(some(dataset))


def test_indices_take_many_forms(rows):
    mask = np.isin(np.arange(ROWS), [97, 99])
    for indices in ((97, 99), [-3, -1], range(97, 100, 2), iter([97, 99]), mask):
        assert order(Loader(rows, 2, indices=indices)) == [97, 99]


def test_indices_and_weights_are_copied(rows):
    indices, weights = np.arange(5), np.eye(ROWS)[3]
    loader = Loader(rows, 5, indices=indices, weights=weights)
    indices[:], weights[:] = 9, 1
    assert order(loader) == [3] * 5


def test_weights_draw_an_epochs_worth_in_proportion(dataset):
    loader = Loader(dataset, 200, weights=np.resize([0, 1, 3, 0], len(dataset)))
    epochs = [order(loader) for _ in range(2000 // len(dataset))]
    assert {len(epoch) for epoch in epochs} == {len(dataset)}
    assert epochs[0] != epochs[1] != sorted(epochs[1])
    shares = np.bincount(np.ravel(epochs) % 4, minlength=4) / np.size(epochs)
    assert shares[0] == shares[3] == 0
    assert shares[2] == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("weight", [True, 5e-324, 1.7e308])
def test_weights_of_any_scale_reach_the_first_and_last_sample(rows, weight):
    weights = (weight * (at in (0, ROWS - 1)) for at in range(ROWS))
    assert set(order(Loader(rows, 50, weights=weights))) == {0, ROWS - 1}


@pytest.mark.quick_cases(2)
def test_ranks_split_indices_and_weights_as_they_split_a_dataset(dataset):
    indices, weights = some(dataset), np.arange(len(dataset))
    for options in (
        {"indices": np.sort(indices)},
        {"indices": indices, "shuffle": True},
        {"indices": indices, "weights": weights},
    ):
        expected = records(Loader(dataset, 64, meta=True, **options))
        with world(dataset, 4, 9, **options) as loaders:
            assert records(in_step(loaders)) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "indices": range(0, HOSTILE, 2)},
        {"weights": np.arange(HOSTILE) % 3},
    ],
)
def test_a_shuffle_of_hostile_chunks_keeps_to_its_windows(connect, options):
    blocks = [label // 10 for label in order(Loader(connect("hostile"), 100, **options))]
    last = {block: position for position, block in enumerate(blocks)}
    needed, most = set(), 0
    for position, block in enumerate(blocks):
        needed.add(block)
        most = max(most, len(needed))
        needed -= {block} if last[block] == position else set()
    assert 12 <= most <= 16


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4, "indices": [5] * 12},
        {"batch_size": 4, "indices": [5] * 12, "shuffle": True},
        {"batch_size": 4, "weights": np.eye(ROWS)[5]},
        {"batch_sampler": [[5, 5], [5], [5, 5, 5]]},
    ],
)
def test_repeated_draws_of_a_sample_differ(connect, options):
    noise = [record["noise"] for record in records(Loader(connect("noisy"), meta=True, **options))]
    assert len(set(noise)) == len(noise) > 5


def test_a_batch_sampler_is_followed_as_it_is(dataset):
    sampler = [[9, 2, 2], np.array([99]), range(40, 0, -1), (-1, 0)]
    loader = Loader(dataset, batch_sampler=sampler)
    expected = [np.arange(len(dataset))[list(batch)].tolist() for batch in sampler]
    assert (len(loader), loader.batch_size) == (4, None)
    assert list(map(labels, loader)) == list(map(labels, loader)) == expected
    assert loader.epoch == 2


def test_a_batch_sampler_is_asked_anew_for_each_pass(rows):
    sampler = [[0], [1], [2]]
    loader = Loader(rows, batch_sampler=sampler, fixed_epoch=0)
    next(iter(loader))
    sampler[:] = [[7], [8]]
    assert order(loader) == [7, 8]
    sampler.clear()
    assert order(loader) == []


def test_a_batch_sampler_may_be_endless_and_reuse_its_list(rows):
    def sampler():
        batch = [0]
        for batch[0] in itertools.cycle(range(ROWS)):
            yield batch

    loader = Loader(rows, batch_sampler=sampler())
    assert order(itertools.islice(loader, 150)) == [*range(100), *range(50)]


@pytest.mark.parametrize(
    ("name", "options", "warning"),
    [
        ("hostile", {"indices": [500, 3]}, "order of your own"),
        ("hostile", {"batch_sampler": [[500, 3]]}, "order of your own"),
        ("cramped", {"shuffle": True}, "poor shuffle.*shuffle_buffer"),
        ("cramped", {}, None),
        ("hostile", {"indices": [3, 500]}, None),
        ("hostile", {"indices": [500, 3], "shuffle": True}, None),
        ("whole", {"indices": [500, 3]}, None),
        ("rows", {"indices": [50, 3]}, None),
    ],
)
def test_only_a_costly_or_poor_order_gets_a_warning(connect, name, options, warning):
    warnings.simplefilter("error")
    with pytest.warns(match=warning) if warning else contextlib.nullcontext([]) as caught:
        next(iter(Loader(connect(name), **options)))
    assert [one.filename for one in caught] == [__file__] * bool(warning)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"indices": [0, 100]}, IndexError, "index 100 is outside"),
        ({"indices": [-101]}, IndexError, "index -101 is outside"),
        ({"indices": [0.5]}, IndexError, "integers"),
        ({"indices": 5}, IndexError, "flat list"),
        ({"indices": [], "num_samples": 3, "shuffle": True}, ValueError, "empty"),
        ({"weights": [1] * 99}, ValueError, "each of the 100 samples"),
        ({"weights": [1] * 99 + [-1]}, ValueError, "weight 99 is -1"),
        ({"weights": [np.nan] * 100}, ValueError, "weight 0 is nan"),
        ({"weights": [np.inf] * 100}, ValueError, "weight 0 is inf"),
        ({"weights": [0] * 100}, ValueError, "zero"),
        ({"weights": [0] * 99 + [1], "indices": [0]}, ValueError, "zero"),
        ({"weights": ["1"] * 100}, ValueError, "numbers"),
        ({"weights": [1j] * 100}, ValueError, "numbers"),
        ({"batch_sampler": 5}, ValueError, "iterable"),
        ({"batch_sampler": [[0]], "batch_size": 2}, ValueError, "leave out"),
        ({"batch_sampler": [[0]], "shuffle": True}, ValueError, "leave out"),
        ({"batch_sampler": [[0]], "drop_last": True}, ValueError, "leave out"),
        ({"batch_sampler": [[0]], "indices": [0]}, ValueError, "leave out"),
        ({"batch_sampler": [[0]], "weights": [1] * 100}, ValueError, "leave out"),
    ],
)
def test_a_bad_choice_is_refused_at_once(rows, options, error, message):
    with pytest.raises(error, match=message):
        Loader(rows, **options)


@pytest.mark.parametrize(
    ("sampler", "error", "message"),
    [
        ([[0], [100]], IndexError, "index 100 is outside"),
        ([0, 1], IndexError, "flat list"),
        ([[0], []], ValueError, "gave 0 indices"),
    ],
)
def test_a_bad_batch_of_a_sampler_is_refused(rows, sampler, error, message):
    with pytest.raises(error, match=message):
        list(Loader(rows, batch_sampler=sampler))


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True},
        {"meta": True, "shuffle": True, "partitions": 2},
        {"bucket_by": "y"},
        {"max_size": {"y": 200}},
    ],
)
def test_empty_indices_give_empty_passes(rows, options, world_size):
    world_size *= options.get("partitions", 1)
    with Loader(rows, 4, indices=[], rank=0, world_size=world_size, **options) as loader:
        assert (len(loader), list(loader), list(loader)) == (0, [], [])
        loader.load_state_dict(loader.state_dict())
        assert list(loader) == []
