"""`batch_transform`, the functions of views, `debug`, and `on_error="replace"`."""

import importlib
import os
import pickle
import random
import sys
import warnings

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.files import counting, damage_chunk, epoch, gzip, write


@pytest.fixture
def rows(tmp_path):
    return write(tmp_path / "rows.h5", x=counting(100, 3), y=np.arange(100))


def blend(batch, rng, scale=1):
    batch["x"] *= scale
    made = {"noise": rng.random(2), "sum": {"y": batch["y"].sum()}, "_own": [1]}
    return {"x": batch["x"], "_index": batch["_index"], **made}


def sorted_and_cut(batch, rng):
    order = np.argsort(-batch["y"])
    order = order[batch["y"][order] % 10 != 1]
    return {key: values[order] for key, values in batch.items() if key != "_epoch"}


def jitter(sample, rng, scale=1):
    return {"x": sample["x"] + scale * rng.random(), "y": sample["y"]}


def test_a_batch_transform_gives_any_shapes_and_resumes_exactly(rows, opened):
    data = opened(rows, batch_transform=blend, batch_transform_args={"scale": 2})
    loader = h5feed.Loader(data, 8, shuffle=True, meta=True)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    for batch in batches:
        assert np.array_equal(batch["x"], 2 * counting(100, 3)[batch["_index"]])
        assert batch["sum"]["y"].shape == () and batch["sum"]["y"] == batch["_index"].sum()
        assert batch["_own"].tolist() == [1] and batch["_valid"].all()
    noises = [batch["noise"].tolist() for batch in (*batches, *loader)]
    assert len(set(map(tuple, noises))) == 26
    resumed = h5feed.Loader(data, 8, shuffle=True, fields=["noise"])
    resumed.load_state_dict(states[4])
    assert [batch["noise"].tolist() for batch in resumed] == noises[5:13]
    assert data[[1, 2]].keys() == {"x", "noise", "sum", "_own"}
    assert data[1]["x"].tolist() == [3, 4, 5] and list(data.fields) == ["x", "y"]
    assert data.statistics("y").max == 99 and data.column("y")[7] == 7
    with pytest.raises(ValueError, match="sees only its own dataset"):
        h5feed.mix([data, data])


@pytest.mark.slow
def test_the_meta_follows_a_batch_transform_that_sorts_and_drops(damaged, opened, tmp_path):
    data, path = opened(damaged, batch_transform=sorted_and_cut), tmp_path / "out.h5"
    with pytest.warns(UserWarning, match="a sample is replaced"):
        batches = list(replacing(data, shuffle=True))
    valid = np.concatenate([batch["y"][batch["_valid"]] for batch in batches])
    wanted = [n for n in range(1000) if n % 10 != 1 and n not in (0, 17, 18, 600)]
    assert sorted(valid) == wanted
    with h5feed.Results(path, data) as results:
        for batch in batches:
            results.write(batch, y=batch["y"])
        results.write(results.missing, y=np.full(len(results.missing), -1))
    with h5py.File(path) as file:
        assert file["y"][:].tolist() == [n if n in wanted else -1 for n in range(1000)]


@pytest.mark.parametrize(
    ("keys", "message"), [(["y"], 'no "_index", which meta'), (["y", "_index"], "the same change")]
)
def test_a_batch_transform_must_say_which_samples_it_gives(rows, opened, keys, message):
    data = opened(rows, batch_transform=lambda batch, rng: {key: batch[key][::-1] for key in keys})
    assert next(iter(h5feed.Loader(data, 3)))["y"].tolist() == [2, 1, 0]
    with pytest.raises(h5feed.DataError, match=message):
        next(iter(h5feed.Loader(data, 3, meta=True)))


def test_lists_strings_and_large_results_pass_through(tmp_path, opened):
    def function(batch, rng):
        return batch | {
            "large": np.ones((len(batch["s"]), 1 << 18)),
            "none": [],
            "words": [["a"], []],
        }

    text = np.array(["a", "é", ""], h5py.string_dtype())
    path = write(tmp_path / "x.h5", x=counting(6), ends=[1, 1, 6], s=text)
    fields = {"x": {"path": "x", "ragged": {"ends": "ends"}}, "s": "s"}
    data = opened(path, fields=fields, batch_transform=function, normalize={"x": {"mean": 1}})
    [batch] = h5feed.Loader(data, 3)
    assert [x.tolist() for x in batch["x"]] == [[-1], [], [0, 1, 2, 3, 4]]
    assert (batch["s"], batch["none"], batch["words"]) == (["a", "é", ""], [], [["a"], []])
    assert batch["large"].sum() == 3 << 18 and len(batch) == 5


def test_a_batch_that_the_function_keeps_is_never_rewritten(rows, opened):
    kept = []

    def function(batch, rng):
        kept.append((batch["x"], batch["y"].copy()))
        return {"right": np.array([(x[:, 0] == 3 * y).all() for x, y in kept])}

    assert all(b["right"].all() for b in h5feed.Loader(opened(rows, batch_transform=function), 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda batch, rng: 1 / 0, "batch of 4 that begins with sample 0, .*\n(.|\n)*ZeroDivision"),
        (lambda batch, rng: (1, 2), "returned a tuple"),
        (lambda batch, rng: {}, "at least one field"),
        (lambda batch, rng: {"x": None}, '"x" as objects'),
        (lambda batch, rng: {"x": "text"}, "a list of strings"),
        (lambda batch, rng: {"x": [np.ones(2), np.ones(2, int)]}, "unlike things"),
        (lambda batch: batch, r"must take \(batch, rng\)"),
    ],
)
def test_a_bad_batch_transform_is_named(rows, opened, function, message):
    with pytest.raises(h5feed.Error, match=message):
        next(iter(h5feed.Loader(opened(rows, batch_transform=function), 4)))


@pytest.mark.slow
def test_a_daemon_runs_no_clients_code_and_shows_no_hidden_input(rows, serve):
    keys = {"files": rows, "batch_transform": "redact:without_y"}
    daemon = serve({"hidden": keys, "partly": keys | {"expose": ["x"]}}, start=False, workers=1)
    (daemon.folder / "redact.py").write_text("def without_y(b, rng):\n    return {'x': b['x']}\n")
    with daemon.start().connect("hidden") as data, daemon.connect("partly") as partly:
        assert data[[0]].keys() == {"x"} and not data.fields and list(partly.fields) == ["x"]
        assert partly.statistics("x").max == 299
        for dataset in (data, partly):
            for reveal in (lambda d: d[0], lambda d: d.statistics("y"), lambda d: d.column("y")):
                with pytest.raises(h5feed.ConfigError, match="expose"):
                    reveal(dataset)
        for keys in ({"transform": jitter}, {"batch_transform": None}):
            with pytest.raises(h5feed.ConfigError, match="a daemon runs no client's code"):
                data.view(**keys)
        with pytest.raises(ValueError, match="open its config"):
            data.debug(0)


def test_views_of_one_split_have_their_own_functions(rows, opened):
    train, val = opened(rows).split([0.8, 0.2])
    noisy = train.view(transform=jitter, transform_args={"scale": 0.5})
    same = opened(rows, transform=jitter, transform_args={"scale": 0.5}).split([0.8, 0.2])[0]
    assert np.array_equal(epoch(noisy, 8, shuffle=True)["x"], epoch(same, 8, shuffle=True)["x"])
    assert np.array_equal(noisy.view(transform=None)[:]["x"], train[:]["x"])
    assert val.fields["x"].dtype == "i4" and noisy.column("x").dtype == "i4"
    assert "noise" in pickle.loads(pickle.dumps(noisy.view(batch_transform=blend)))[[0]]
    ragged = val.view(transform=lambda s, rng: {"n": np.ones(s["y"] + 1)}, varying={"n": 0})
    assert np.array_equal(ragged[:]["n"].sum(1), val.column("y") + 1)
    assert ragged.view(transform=None).fields == val.fields
    with pytest.raises(h5feed.ConfigError, match="give transform as well"):
        noisy.view(transform_args={"scale": 2})


def test_a_views_function_keeps_its_code_until_the_next_view(rows, opened, tmp_path, monkeypatch):
    def save(number):
        text = f"def add(sample, rng):\n    return {{'y': sample['y'] + {number}}}\n"
        (tmp_path / "edited_view.py").write_text(text)

    save(1)
    monkeypatch.syspath_prepend(tmp_path)
    module, data = importlib.import_module("edited_view"), opened(rows)
    monkeypatch.setitem(sys.modules, "edited_view", module)
    first = data.view(transform=module.add)
    save(200)
    second = data.view(transform=importlib.reload(module).add)
    assert [epoch(view, 50)["y"][0] for view in (first, second, first)] == [1, 200, 1]


def test_a_variable_that_the_workers_cannot_see_is_refused(rows, opened, monkeypatch):
    data = opened(rows)
    monkeypatch.setenv("STRENGTH_OF_A_VIEW", "2")
    with pytest.raises(h5feed.ConfigError, match="STRENGTH_OF_A_VIEW"):
        data.view(transform=lambda sample, rng: {"x": os.environ.get("STRENGTH_OF_A_VIEW", "")})


def doubled(sample):
    return sample | {"x": 2 * sample["x"], "prepared_by": os.getpid()}


def stopped(sample, rng):
    breakpoint()
    if sample["y"] == 50:
        raise KeyError("fifty")
    return jitter(sample, rng) | {"by": np.array([sample["prepared_by"], os.getpid()])}


@pytest.mark.slow
def test_debug_runs_the_functions_here_and_gives_the_loaders_sample(rows, opened, monkeypatch):
    stops = []
    monkeypatch.setattr("h5feed_server.store.hdf5.locking", False)  # `debug` changes it for good.
    monkeypatch.setattr(sys, "breakpointhook", lambda: stops.append(1))
    data = opened(rows, prepare=doubled, crop=[2]).subset(range(40, 60))
    data = data.view(transform=stopped, normalize={"x": {"std": 2}}, batch_transform=blend)
    state = random.getstate()
    with h5py.File(rows):
        sample = data.debug(3, seed=5, epoch=2)
    assert len(stops) == 1 and random.getstate() == state
    assert sample["by"].tolist() == [os.getpid()] * 2 and sample["y"] == 43
    loader = h5feed.Loader(data, 4, seed=5, fixed_epoch=2)
    batch, here = next(iter(loader)), data.debug(range(4), seed=5, epoch=2)
    assert np.array_equal(batch["x"][3], sample["x"]) and np.array_equal(
        batch["noise"], here["noise"]
    )
    with pytest.raises(KeyError, match="fifty") as raised:
        data.debug(10)
    assert raised.traceback[-1].name == "stopped"
    twice = h5feed.zip(dict.fromkeys("ab", opened(rows, transform=jitter)))
    assert np.array_equal(
        twice.debug(1)["b"]["x"], next(iter(h5feed.Loader(twice, 2)))["b"]["x"][1]
    )


@pytest.fixture
def damaged(tmp_path):
    path = write(tmp_path / "d.h5", x=gzip(counting(1000, 64), 1, 64), y=np.arange(1000))
    for row in (0, 17, 18, 600):
        damage_chunk(path, "x", (row, 0))
    return path


def replacing(data, size=16, **options):
    return h5feed.Loader(data, size, meta=True, on_error="replace", **options)


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 3}], ids=str)
def test_a_bad_sample_is_replaced_by_the_same_other_and_reported_once(damaged, opened, options):
    loader, substitutes = replacing(opened(damaged), **options), []
    with pytest.warns(UserWarning, match="a sample is replaced .* cannot be read") as reports:
        for _ in range(3):
            batches = list(loader)
            index, valid, x = (
                np.concatenate([b[k] for b in batches]) for k in ("_index", "_valid", "x")
            )
            assert np.array_equal(x, counting(1000, 64)[index]) and len(index) == 1000
            assert set(range(1000)) - set(index[valid]) == {0, 17, 18, 600}
            substitutes.append(sorted(index[~valid]))
    assert len(reports) == loader.stats["replaced"] == 4
    assert substitutes[0] == substitutes[1] == substitutes[2]


def unlucky(sample, rng):
    if sample["y"] % 100 == 7 and rng.random() < 0.5:
        raise ValueError("unlucky")
    return sample


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a sample is replaced")
def test_replacing_resumes_exactly_under_a_transform_that_fails_by_chance(damaged, opened):
    data = opened(damaged, transform=unlucky).view(where={"y": {"not": [17, 18, 600]}})
    loader = replacing(data, shuffle=True)
    list(loader)
    resumed = replacing(data, shuffle=True, seed=9)
    resumed.load_state_dict(loader.state_dict())
    for one, other in zip(loader, pickle.loads(pickle.dumps(resumed)), strict=True):
        assert np.array_equal(one["x"], other["x"])
    assert loader.stats["replaced"] > 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a sample is replaced")
def test_a_substitute_is_one_that_the_loader_may_take(damaged, opened):
    data = opened(damaged)
    even = np.arange(1000) % 2 == 0
    assert not (epoch(data.subset(even), 16, on_error="replace")["y"] % 2).any()
    assert not (epoch(data, 16, on_error="replace", indices=even)["y"] % 2).any()
    drawn = epoch(data, 16, on_error="replace", weights=even, num_samples=3000)
    assert not (drawn["y"] % 2).any() and not drawn["_valid"].all()
    mixed = epoch(
        h5feed.mix([data.subset(even), data.subset(~even)]), 16, shuffle=True, on_error="replace"
    )
    assert np.array_equal(mixed["y"] % 2, mixed["_dataset"]) and (~mixed["_valid"]).sum() == 4
    backwards = data.view(fields=["x"]).subset(range(999, -1, -1))
    zipped = epoch(h5feed.zip([data.view(fields=["y"]), backwards]), 16, on_error="replace")
    assert (
        np.array_equal(zipped["x"][:, 0], 64 * (999 - zipped["y"]))
        and (~zipped["_valid"]).sum() == 4
    )
    ranks = [list(replacing(data, rank=rank, world_size=4, shuffle=True)) for rank in range(4)]
    assert len({tuple(len(batch["y"]) for batch in batches) for batches in ranks}) == 1


def test_too_many_bad_samples_and_changed_files_are_still_errors(damaged, opened):
    data = opened(damaged)
    with warnings.catch_warnings(action="ignore"):
        assert len(list(replacing(data.subset(range(300)), 100))) == 3
        with pytest.raises(h5feed.DataError, match=r"more than 1% .* 299 samples .* sample 18"):
            list(replacing(data.subset(range(299))))
    damage_chunk(damaged, "x", (5, 0))
    with pytest.raises(h5feed.DataError, match=r"changed|modified"):
        list(replacing(data))
    with pytest.raises(ValueError, match="leave out on_error"):
        h5feed.Loader(data, batch_sampler=[[1]], on_error="replace")


def crashing(sample, rng):
    if sample["y"] == 0:
        raise ValueError("the first sample is bad")
    if sample["y"] == 150:
        os._exit(1)
    return sample


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:a sample is replaced")
def test_a_bad_first_sample_and_one_that_ends_workers_are_replaced(tmp_path):
    path = write(tmp_path / "y.h5", y=np.arange(300))
    with h5feed.open(path, workers=2, transform=crashing) as data:
        batch = epoch(data, 50, on_error="replace")
    assert set(range(300)) - set(batch["y"]) == {0, 150} and len(batch["y"]) == 300
