"""A saved state goes on at the next sample, whatever else has changed."""

import copy
import itertools
import json
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import Loader, StateError
from tests.client.data import HOSTILE, ROWS, order, records, write_rows
from tests.client.trainers import in_step, world

SAVED = json.loads(Path(__file__).with_name("saved_states.json").read_text())


def state_after(loader, batches):
    list(itertools.islice(loader, batches))
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("rows", {}),
        ("rows", {"shuffle": True}),
        ("hostile", {}),
        ("hostile", {"shuffle": True}),
        ("hostile", {"shuffle": True, "indices": [*range(0, 900, 7), 7, 7]}),
        ("hostile", {"weights": np.arange(HOSTILE)}),
        ("crops", {"shuffle": True}),
        ("crops", {"indices": [3, 4, 3] * 20}),
        ("noisy", {"shuffle": True}),
        ("noisy", {"weights": np.arange(ROWS) % 7 == 0}),
    ],
)
def test_a_job_resumes_at_other_world_and_batch_sizes(connect, name, options):
    dataset = connect(name)
    with Loader(dataset, 64, meta=True, seed=7, **options) as loader:
        loader.set_epoch(3)
        expected = records([*loader, *loader])
        loader.set_epoch(3)
        state, seen = loader.state_dict(), []
    for size, batch_size, steps in [(2, 5, 2), (3, 7, 1), (4, 23, None), (1, 50, None)]:
        with world(dataset, size, batch_size, **options) as loaders:
            for loader in loaders:
                loader.load_state_dict(state)
            seen += records(in_step(loaders, steps))
            [text] = {json.dumps(loader.state_dict()) for loader in loaders}
            state = json.loads(text)
    assert seen == expected
    assert (state["epoch"], state["position"]) == (5, 0)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("saved_on", "resumed_on"),
    [("hostile", "copy"), ("hostile", "wider"), ("hostile", "whole"), ("whole", "hostile")],
)
def test_the_saved_plan_holds_on_copies_and_under_another_buffer(connect, saved_on, resumed_on):
    loader = Loader(connect(saved_on), 100, shuffle=True)
    expected = order([*loader, *loader])
    loader.set_epoch(0)
    state = state_after(loader, 3)
    loader = Loader(connect(resumed_on), 64, shuffle=True)
    assert (order(loader) == expected[:HOSTILE]) == (resumed_on == "copy")
    loader.load_state_dict(state)
    assert loader.state_dict() | {"data": None} == state | {"data": None}
    assert order([*loader, *loader]) == expected[300:]


@pytest.mark.parametrize("case", SAVED)
def test_states_of_earlier_releases_go_on_as_they_did(connect, case):
    """The file is a record. Add to it, and never write it anew."""
    saved = SAVED[case]
    loader = Loader(connect(saved["dataset"]), 32, meta=True, **saved["options"])
    loader.load_state_dict(saved["state"])
    loader.load_state_dict(loader.state_dict())
    found = records([*loader, *loader])
    for key, expected in saved["following"].items():
        assert [record[key] for record in found[: len(expected)]] == expected


def test_a_state_counts_what_was_handed_out(rows):
    state = state_after(Loader(rows, 10, prefetch=8, rank=1, world_size=2), 2)
    assert (state["format"], state["epoch"], state["position"]) == (3, 0, 40)


def test_resuming_reads_nothing_of_what_came_before(serve, tmp_path):
    with h5py.File(tmp_path / "vast.h5", "w") as file:
        file.create_dataset("x", (10**12,), "u1", fillvalue=7)
    with serve({"vast": {"files": tmp_path / "vast.h5"}}, workers=1).connect("vast") as vast:
        loader = Loader(vast, 4, shuffle=True)
        state = loader.state_dict() | {"position": 10**12 - 6}
        assert len(json.dumps(state)) < 400
        loader.load_state_dict(state)
        assert [batch["x"].tolist() for batch in loader] == [[7] * 4, [7] * 2]


def test_a_state_with_no_step_left_resumes_with_the_next_epoch(rows):
    expected = order(Loader(rows, 20, shuffle=True, fixed_epoch=1))
    for steps in (9, 10):
        loader = Loader(rows, 20, shuffle=True, drop_last=True)
        loader.load_state_dict(state_after(Loader(rows, 10, shuffle=True), steps))
        assert loader.epoch == 1
        assert (order(loader), loader.epoch) == (expected, 2)


@pytest.mark.parametrize(("epoch", "first"), [(0, 30), (1, 0)])
def test_set_epoch_keeps_the_position_only_of_the_epoch_being_resumed(rows, epoch, first):
    loader = Loader(rows, 10)
    loader.load_state_dict(state_after(Loader(rows, 10), 3))
    iter(loader)
    loader.set_epoch(epoch)
    assert len(loader) == 10
    assert order(loader) == list(range(first, ROWS))


def test_a_pass_that_is_under_way_follows_a_loaded_state(rows):
    loader = Loader(rows, 10)
    state = state_after(loader, 7)
    next(batches := iter(loader))
    loader.load_state_dict(state | {"seed": 9})
    assert (order(batches), loader.epoch) == (list(range(70, ROWS)), 1)


def test_a_fixed_epoch_resumes_once_and_then_starts_over(rows):
    loader = Loader(rows, 10, fixed_epoch=4)
    loader.load_state_dict(state_after(Loader(rows, 10, fixed_epoch=4), 8))
    assert order([*loader, *loader]) == [*range(80, ROWS), *range(ROWS)]


def test_a_batch_sampler_resumes_by_replay(connect):
    noisy, sampler = connect("noisy"), [[1, 2], [2], [3, 2, 1], [2, 9]]
    expected = records(Loader(noisy, batch_sampler=sampler, meta=True))
    state = state_after(Loader(noisy, batch_sampler=sampler), 2)
    loader = Loader(noisy, batch_sampler=iter(sampler), meta=True)
    loader.load_state_dict(state)
    assert records(loader) == expected[3:]
    for other in ([[1, 2], [3, 4]], [[1]], sampler[:2]):
        loader = Loader(noisy, batch_sampler=other)
        loader.load_state_dict(state)
        with pytest.raises(StateError, match="does not repeat"):
            list(loader)


@pytest.mark.parametrize(
    ("saved", "own", "message"),
    [
        ({"indices": [1, 2]}, {"indices": [2, 1]}, "other indices"),
        ({"indices": [1, 2]}, {}, "other indices"),
        ({"weights": range(ROWS)}, {"weights": range(1, ROWS + 1)}, "weights"),
        ({"shuffle": True}, {"weights": range(ROWS)}, "weights"),
        ({}, {"batch_sampler": [[1]]}, "batch_sampler"),
        ({"shuffle": True}, {}, "shuffle=True"),
        ({}, {"fixed_epoch": 2}, "fixed_epoch is 2"),
    ],
)
def test_the_state_of_another_loader_is_refused(rows, saved, own, message):
    with pytest.raises(StateError, match=message):
        Loader(rows, **own).load_state_dict(Loader(rows, **saved).state_dict())


def test_a_state_of_other_data_or_a_newer_format_is_refused(connect, rows):
    loader = Loader(rows, 50)
    for state, message in [
        (Loader(connect("tiny")).state_dict(), "3 samples, and this dataset has 100"),
        ({"format": 4}, "format 4.*upgrade"),
        (loader.state_dict() | {"position": ROWS + 1}, "past the epoch"),
        *((state, "not a loader's state") for state in ({}, None, "{}", [1], {"loader": {}})),
    ]:
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state)
    assert order(loader) == list(range(ROWS))


def test_a_damaged_state_is_refused_or_else_resumes_to_right_samples(connect):
    rng, loader = random.Random(0), Loader(connect("hostile"), 8, shuffle=True)
    good = state_after(loader, 5)
    junk = [None, True, -1, 0, 1, 7, HOSTILE, 2**31, 2**61, 2**63, 2**64, 10**30, 0.5, np.nan]
    junk += ["", "x", "eJwDAAAAAAE=", "\udc80", b"\0", [], {}, {1: 2}, np.arange(2), object()]
    refused = 0
    for _ in range(400):
        state = copy.deepcopy(good)
        table = rng.choice([state, state["plans"][0], state["data"][0]])
        key, change = rng.choice(list(table)), rng.random()
        if change < 0.1:
            del table[key]
        elif change < 0.3:
            letters = list(state["plans"][0]["groups"])
            letters[rng.randrange(len(letters))] = rng.choice("AZ09+/=é")
            state["plans"][0]["groups"] = "".join(letters)
        else:
            table[key] = rng.choice(junk)
        before = loader.state_dict()
        try:
            loader.load_state_dict(state)
        except StateError:
            refused += 1
            assert loader.state_dict() == before
        else:
            assert loader.state_dict() | {"data": None} == state | {"data": None}
            assert len(set(order(itertools.islice(loader, 1)))) == 8
    assert 200 < refused < 400


@pytest.mark.slow
def test_a_state_knows_its_data_and_survives_a_move(tmp_path):
    def loader_of(*names):
        return Loader(h5feed.open([tmp_path / name for name in names]), 4, shuffle=True)

    for number, name in enumerate("abc"):
        write_rows(tmp_path / name, 20, 4, first=20 * number)
    expected, state = order(loader_of("a", "b")), state_after(loader_of("a", "b"), 3)
    for names in ("b", "a"), ("a", "c"):
        with pytest.raises(StateError, match=r"other files.*strict=False"):
            loader_of(*names).load_state_dict(state)
    (loader := loader_of("a", "c")).load_state_dict(state, strict=False)
    assert order(loader) == [label + 20 * (label >= 20) for label in expected[12:]]
    (tmp_path / "moved").mkdir()
    shutil.copyfile(tmp_path / "a", tmp_path / "moved" / "first")
    (tmp_path / "b").rename(tmp_path / "moved" / "second")
    (loader := loader_of("moved/first", "moved/second")).load_state_dict(state)
    assert order(loader) == expected[12:]
