"""Transforms as people write them: varying shapes, nested results and global generators."""

import pickle
import random
from typing import Any, NamedTuple

import numpy as np
import pytest

import h5feed
from h5feed_server.pipeline.generators import ReachedGenerators
from h5feed_server.pipeline.seeding import SampleSeeds
from tests.data.files import counting, epoch, write
from tests.data.oracle import assert_same

VALUES = counting(12, 3)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "rows.h5", x=VALUES)


@pytest.fixture
def grow():
    return lambda sample, _: {"new": np.arange(sample["_index"] + 1), "x": sample["x"]}


def test_varying_gives_a_list_or_pads(opened, path, grow):
    listed = opened(path, transform=grow, varying=["new"])
    assert listed.fields["new"].shape == (None,)
    assert_same(listed[[2, 0]]["new"], [np.arange(3), np.arange(1)])
    batch = opened(path, transform=grow, varying={"new": -1})[[2, 0]]
    assert list(batch) == ["new", "new_shape", "x"]
    assert batch["new"].tolist() == [[0, 1, 2], [0, -1, -1]]
    assert batch["new_shape"].tolist() == [[3], [1]]
    assert_same(batch["x"], VALUES[[2, 0]])


def test_a_shape_that_varies_unannounced_or_a_wrong_name_says_what_to_do(opened, path, grow):
    with pytest.raises(h5feed.DataError, match=r'sample 1.*"new" in the shape.*name it in varying'):
        opened(path, transform=grow)[1]
    with pytest.raises(h5feed.DataError, match=r'no "old"; in varying, name some of "new"'):
        opened(path, transform=grow, varying="old")


def test_varying_is_complete_where_it_is_given(opened, tmp_path):
    path = write(tmp_path / "ragged.h5", **{f"item{n}": counting(n, 2) for n in (1, 2, 3)})
    keys = {"items": "/*", "sample": "item", "transform": lambda one, _: {"data": one["data"][0]}}
    assert isinstance(opened(path, **keys)[:]["data"], list)
    assert opened(path, **keys, varying=[])[:]["data"].shape == (3, 2)


def test_nested_dicts_and_named_tuples_are_nested_in_the_batch(opened, path):
    class Box(NamedTuple):
        low: Any
        high: Any

    class Sample(NamedTuple):
        obs: Any
        box: Any
        name: str

    def nest(sample, _):
        x = sample["x"]
        obs = {"x": x, "parts": Box(x[0], x[: 1 + sample["_index"] % 2])}
        return Sample(obs, Box(x[0], x[2]), f"row {sample['_row']}")

    dataset = opened(path, transform=nest, varying={"obs/parts/high": 0})
    assert list(dataset.fields)[:2] == ["obs/x", "obs/parts/low"]
    for batch in (dataset[:2], next(iter(h5feed.Loader(dataset, 2)))):
        assert list(batch) == ["obs", "box", "name"]
        assert_same(batch["obs"]["x"], VALUES[:2])
        parts = {name: values.tolist() for name, values in batch["obs"]["parts"].items()}
        assert parts == {"low": [0, 3], "high": [[0, 0], [3, 4]], "high_shape": [[1], [2]]}
        assert (batch["box"].tolist(), batch["name"]) == ([[0, 2], [3, 5]], ["row 0", "row 1"])
    assert dataset[1]["obs"]["parts"]["low"] == 3
    [chosen] = h5feed.Loader(dataset, 12, fields=["obs/parts"])
    assert list(chosen) == ["obs"] and list(chosen["obs"]) == ["parts"]


def test_global_generators_follow_from_the_seed_the_epoch_and_the_sample(opened, path):
    def draw(sample, _):
        return {"drawn": [random.random(), np.random.rand()], "epoch": sample["_epoch"]}

    dataset = opened(path, transform=draw)
    first, later = (epoch(dataset, 5, fixed_epoch=number) for number in (3, 4))
    assert set(first["epoch"]) == {3} and set(later["epoch"]) == {4}
    backwards = epoch(dataset, 1, fixed_epoch=3, indices=range(11, -1, -1))
    assert np.array_equal(backwards["drawn"][::-1], first["drawn"])
    assert len(np.unique([first["drawn"], later["drawn"]])) == 48


@pytest.mark.slow
def test_torch_is_seeded_even_where_the_transform_imports_it_and_gets_nested_tensors(path):
    torch = pytest.importorskip("torch")
    from h5feed.torch import Loader

    def draw(sample, _):
        import torch

        return {"inner": {"drawn": torch.rand(2)}}

    with h5feed.open(path, transform=draw, workers=2, memory="64MiB") as dataset:
        runs = [[batch["inner"]["drawn"] for batch in Loader(dataset, size)] for size in (1, 5)]
    assert torch.equal(*map(torch.cat, runs)) and len(torch.cat(runs[0]).unique()) == 24


@pytest.mark.slow
def test_opencv_runs_with_one_thread(opened, path):
    pytest.importorskip("cv2")
    dataset = opened(path, transform=lambda *_: {"threads": __import__("cv2").getNumThreads()})
    assert dataset[0]["threads"] == 1


def test_an_rng_that_was_hashed_with_others_is_numpys_own():
    keys = np.array([0, 1, 2**32 - 1, 2**32, 2**63 + 12345, 2**64 - 1, 987654321987], np.uint64)
    seeds = SampleSeeds(keys)
    for at, key in enumerate(keys.tolist()):
        ours, numpys = seeds.begin(at, ReachedGenerators(print)), np.random.default_rng(key)
        assert ours.bit_generator.state == numpys.bit_generator.state
        assert ours.spawn(2)[1].random() == numpys.spawn(2)[1].random()
        assert pickle.loads(pickle.dumps(ours)).spawn(1)[0].random() == numpys.spawn(1)[0].random()
