"""Ranks split one global order, and find out by themselves which they are."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from h5feed import Loader
from tests.client.data import ROWS, labels, order, records
from tests.client.trainers import in_step, world


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", ["rows", "hostile", "crops", "noisy"])
def test_an_epoch_has_one_order_at_any_batch_size_and_world_size(connect, name, shuffle):
    dataset = connect(name)
    with world(dataset, 1, 50, shuffle=shuffle, seed=5) as alone:
        expected = [records(in_step(alone)) for _ in range(2)]
    assert sorted(record["_index"] for record in expected[0]) == list(range(len(dataset)))
    for size, batch_size in [(2, 33), (3, 17), (7, 11)]:
        with world(dataset, size, batch_size, shuffle=shuffle, seed=5) as loaders:
            assert [records(in_step(loaders)) for _ in range(2)] == expected


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(("size", "batch_size"), [(2, 25), (3, 11), (3, 8), (7, 9), (6, 40)])
def test_the_last_step_is_dropped_or_padded_and_split_evenly(rows, size, batch_size, drop_last):
    whole, rest = divmod(ROWS, size * batch_size)
    sizes = [batch_size] * whole + [-(-rest // size)] * (rest > 0 and not drop_last)
    with world(rows, size, batch_size, drop_last=drop_last) as loaders:
        assert {len(loader) for loader in loaders} == {len(sizes)}
        batches = in_step(loaders)
    assert [len(batch["y"]) for batch in batches] == np.repeat(sizes, size).tolist()
    valid = [flag for batch in batches for flag in batch["_valid"]]
    count = ROWS - rest * drop_last
    assert valid == [True] * count + [False] * (len(valid) - count)
    assert order(batches)[:count] == list(range(count))


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_dataset_smaller_than_the_world_gives_every_rank_a_step(connect, shuffle):
    with world(connect("tiny"), 8, 4, shuffle=shuffle) as loaders:
        for _ in range(2):
            batches = in_step(loaders)
            assert [batch["_valid"].tolist() for batch in batches] == [[True]] * 3 + [[False]] * 5
            assert sorted(order(batches)[:3]) == [0, 1, 2]


def test_a_repeat_is_a_draw_of_its_own(connect):
    with world(connect("noisy"), 5, indices=[7, 7]) as loaders:
        assert len({batch["noise"][0] for batch in in_step(loaders)}) == 5


def torch(rank, size, ready=True):
    return SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: ready,
        get_rank=lambda: rank,
        get_world_size=lambda: size,
    )


def jax(rank, size, ready=True):
    return SimpleNamespace(
        distributed=SimpleNamespace(is_initialized=lambda: ready),
        process_index=lambda: rank,
        process_count=lambda: size,
    )


@pytest.fixture
def launch(monkeypatch):
    """Sets variables, and stands in for frameworks. The examples' tests run the real ones."""

    def launch(torch=None, jax=None, **variables):
        monkeypatch.setitem(sys.modules, "torch.distributed", torch)
        monkeypatch.setitem(sys.modules, "jax", jax)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return launch


ONE_OF_TWO = {"RANK": "1", "WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("found", "given", "rank", "size"),
    [
        ({}, {}, 0, 1),
        (ONE_OF_TWO, {}, 1, 2),
        (ONE_OF_TWO, {"rank": 0}, 0, 2),
        (ONE_OF_TWO, {"world_size": 4}, 1, 4),
        (ONE_OF_TWO, {"world_size": 1}, 0, 1),
        (ONE_OF_TWO | {"torch": torch(3, 4), "jax": jax(2, 5)}, {}, 3, 4),
        (ONE_OF_TWO | {"torch": torch(3, 4, False), "jax": jax(2, 5)}, {}, 2, 5),
        (ONE_OF_TWO | {"jax": jax(2, 5, False)}, {}, 1, 2),
        (ONE_OF_TWO | {"jax": SimpleNamespace(distributed=None)}, {}, 1, 2),
        ({"torch": torch(3, 4)}, {"rank": 0, "world_size": 2}, 0, 2),
        ({"RANK": "3"}, {}, 0, 1),
        ({"RANK": "", "WORLD_SIZE": ""}, {}, 0, 1),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "4"}, {}, 0, 1),
    ],
)
def test_ranks_that_are_not_given_are_looked_up(rows, launch, found, given, rank, size):
    launch(**found)
    loader = Loader(rows, 1, **given)
    assert (labels(next(iter(loader))), len(loader)) == ([rank], ROWS // size)


def test_ranks_are_looked_up_again_for_each_epoch(rows, launch):
    loader = Loader(rows, 25)
    assert order(loader) == list(range(ROWS))
    batches = iter(loader)
    launch(torch=torch(1, 2))
    assert len(loader) == 2
    assert order(batches) == [*range(25, 50), *range(75, 100)]


@pytest.mark.parametrize(
    ("found", "given", "message"),
    [
        ({"WORLD_SIZE": "2"}, {}, "rank is unknown"),
        ({}, {"world_size": 2}, "rank is unknown"),
        ({}, {"rank": 1}, "rank 1 is outside a world of 1"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, {}, "rank 2 is outside a world of 2"),
        ({"RANK": "2", "WORLD_SIZE": "1"}, {}, "rank 2 is outside a world of 1"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, {}, 'RANK is "-1"'),
        ({"WORLD_SIZE": "0"}, {}, 'WORLD_SIZE is "0"'),
        ({"WORLD_SIZE": "two"}, {}, 'WORLD_SIZE is "two"'),
    ],
)
def test_a_doubtful_rank_is_an_error_that_uses_up_no_epoch(rows, launch, found, given, message):
    launch(**found)
    loader = Loader(rows, **given)
    with pytest.raises(ValueError, match=message):
        next(iter(loader))
    assert loader.epoch == 0


def test_len_needs_no_rank(rows, launch):
    launch(WORLD_SIZE="4")
    assert len(Loader(rows, 5)) == 5


def test_a_given_rank_outside_the_given_world_is_refused_at_once(rows):
    with pytest.raises(ValueError, match="rank 4 is outside a world of 4"):
        Loader(rows, rank=4, world_size=4)


def test_a_batch_sampler_among_ranks_needs_a_world_of_one(rows, launch):
    launch(**ONE_OF_TWO)
    with pytest.raises(ValueError, match="world_size=1"):
        list(Loader(rows, batch_sampler=[[1]]))
    with pytest.raises(ValueError, match="world_size=1"):
        Loader(rows, batch_sampler=[[1]], world_size=2)
    assert order(Loader(rows, batch_sampler=[[1], [0]], world_size=1)) == [1, 0]
