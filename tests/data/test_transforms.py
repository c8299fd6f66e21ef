"""Transforms run in the workers, and give the same batch wherever and whenever they run."""

import subprocess
import sys

import h5py
import numpy as np
import pytest

import h5feed
from tests.data.arrays import GAPPED
from tests.data.files import counting, epoch, gzip, write
from tests.data.oracle import assert_same

VALUES = counting(20, 3)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "rows.h5", x=gzip(VALUES, 5, 3), y=counting(20))


@pytest.fixture
def ragged(tmp_path):
    path = write(tmp_path / "ragged.h5", **{f"item{n}": counting(n, 2) for n in (1, 2, 3)})
    return {"files": path, "items": "/item*", "sample": "item"}


@pytest.fixture
def variable(tmp_path):
    words = np.array(["a", "bb", "", "dddd"], h5py.string_dtype())
    numbers = np.array([counting(n) for n in (1, 2, 0, 4)], h5py.vlen_dtype("<i4"))
    return write(tmp_path / "variable.h5", word=words, numbers=numbers)


def test_draws_never_change_since_saved_states_rely_on_them(opened, path):
    dataset = opened(path, transform=lambda _, rng: {"bits": rng.bit_generator.random_raw() >> 32})
    drawn = epoch(dataset, 2, seed=7, fixed_epoch=2, indices=[0, 19, 0])["bits"]
    assert drawn.tolist() == [647869735, 4217628038, 3662371090]


@pytest.mark.slow
def test_a_configs_transform_gives_the_same_at_any_worker_count_and_batch_size(serve, opened, path):
    source = "def noisy(sample, rng, scale):\n    return {'x': sample['x'] + scale * rng.random(3)}"
    keys = {"transform": "noise:noisy", "transform_args": {"scale": 0.5}}
    daemon = serve({"rows": {"files": path, **keys}}, workers=1, start=False)
    (daemon.folder / "noise.py").write_text(source)
    with daemon.start().connect("rows", "tcp") as dataset:
        alone = epoch(dataset, 3, shuffle=True, seed=1)
        later = epoch(dataset, 3, indices=alone["_index"], seed=1, fixed_epoch=1)

    def noisy(sample, rng, scale):
        return {"x": sample["x"] + scale * rng.random(3)}

    shared = epoch(opened(path, **keys | {"transform": noisy}), 7, shuffle=True, seed=1)
    assert_same(shared["x"], alone["x"])
    noise = np.concatenate([one["x"] - VALUES[one["_index"]] for one in (alone, later)])
    assert len(np.unique(noise)) == noise.size and noise.min() >= 0 and noise.max() < 0.5


@pytest.mark.slow
def test_a_function_of_the_training_script_needs_no_main_guard(path, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import h5feed\n"
        "SCALE = 3\n"
        "def scaled(sample, rng):\n"
        "    return {'y': sample['y'] * SCALE}\n"
        f"print(h5feed.open({str(path)!r}, transform=scaled, workers=1)[[2, 5]]['y'])\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=100)
    assert done.stdout == "[ 6 15]\n", done.stderr


def test_a_module_is_imported_anew_from_another_folder_or_after_an_edit(opened, path, monkeypatch):
    def constant_in(folder, others=tuple(sys.path)):
        monkeypatch.setattr(sys, "path", [str(folder), *others])
        return opened(path, transform="constant:give")

    first, second = path.parent / "first", path.parent / "second"
    for value, folder in enumerate([first, second]):
        folder.mkdir()
        (folder / "setting.py").write_text(f"VALUE = {value}")
        (folder / "constant.py").write_text(
            "from setting import VALUE\ndef give(sample, rng):\n    return {'v': VALUE}"
        )
    for value, folder in [(0, first), (1, second), (0, first)]:
        assert set(epoch(constant_in(folder), 1)["v"]) == {value}
    (first / "setting.py").write_text("VALUE = 100")
    assert set(epoch(constant_in(first), 1)["v"]) == {100}


def test_a_sample_says_where_it_is_from_and_those_keys_are_dropped(opened, ragged):
    def where(sample, _):
        numbers = [sample[key] for key in ("_index", "_item", "_row")]
        return sample | {"numbers": numbers, "place": f"{sample['_file']}:{sample['_path']}"}

    dataset = opened(**ragged | {"sample": "row"}, transform=where)
    batch = dataset[[4]]
    assert set(batch) == set(dataset.fields) == {"data", "numbers", "place"}
    assert batch["numbers"].tolist() == [[4, 2, 1]]
    assert batch["place"] == [f"{ragged['files']}:/item3"]


def test_a_transform_changes_only_its_own_copy(opened, path):
    def in_place(sample, _):
        sample["x"] += 1
        sample["all"] += 1
        return sample

    fields = {"x": "x", "all": {"path": "y", "static": True}}
    dataset = opened(path, fields=fields, transform=in_place)
    for _ in range(2):
        batch = dataset[[3, 3]]
        assert_same(batch["x"], VALUES[[3, 3]] + 1)
        assert_same(batch["all"], np.stack([counting(20) + 1] * 2))


def test_a_transform_may_return_the_same_array_every_time(opened, path):
    def refill(sample, _, into):
        into[:] = sample["x"]
        return {"x": into}

    dataset = opened(path, transform=refill, transform_args={"into": np.zeros(3, ">i4")})
    assert_same(dataset[:]["x"], VALUES)


def test_a_transform_may_open_the_file_that_is_being_served(opened, tmp_path):
    def again(sample, _):
        with h5py.File(sample["_file"]) as file:
            return {"x": sample["x"], "again": file["x"][sample["_row"]]}

    path = write(tmp_path / "lzf.h5", x={"data": VALUES, "compression": "lzf"})
    assert_same(opened(path, transform=again)[:]["again"], VALUES)


def test_a_loaders_fields_choose_among_the_results(opened, path):
    dataset = opened(path, transform=lambda one, _: {"sum": one["x"].sum() + one["y"], "z": 0})
    [batch] = h5feed.Loader(dataset, 20, fields=["sum"])
    assert list(batch) == ["sum"]
    assert batch["sum"].tolist() == (VALUES.sum(axis=1) + counting(20)).tolist()


@pytest.mark.parametrize("length", [1, 5000], ids=["small", "larger than what was read"])
def test_results_of_any_size_and_memory_order_arrive_in_c_order(opened, path, length):
    dataset = opened(path, transform=lambda one, _: {"x": np.tile(one["x"], (length, 1)).T})
    assert dataset.fields["x"].shape == (3, length)
    assert_same(epoch(dataset, 8)["x"], np.repeat(VALUES[:, :, None], length, axis=2))


def test_compounds_pass_through_with_nothing_in_their_gaps(opened, tmp_path):
    values = np.zeros((9, 4), GAPPED)
    values["b"] = counting(9, 4)
    batch = opened(write(tmp_path / "table.h5", x=values), transform=lambda one, _: one)[:]
    assert batch["x"].dtype == GAPPED and batch["x"].view("u1").tobytes() == values.data.tobytes()


def test_results_of_a_field_that_varies_are_a_list(opened, ragged):
    batch = opened(**ragged, transform=lambda one, _: {"data": one["data"].T * 0.5})[[2, 0]]
    assert_same(batch["data"], [counting(3, 2).T * 0.5, counting(1, 2).T * 0.5])


def test_results_of_a_field_with_a_pad_value_are_padded(opened, path):
    fields = {"x": {"path": "x", "pad_value": -1}}
    dataset = opened(path, fields=fields, transform=lambda one, _: {"x": one["x"][: one["_row"]]})
    batch = dataset[[2, 0, 1]]
    assert batch["x"].tolist() == [[6, 7], [-1, -1], [3, -1]]
    assert batch["x_shape"].tolist() == [[2], [0], [1]]


@pytest.mark.parametrize("window", [None, 2])
def test_variable_length_values_pass_through(opened, variable, window):
    plain = opened(variable, window=window)[:]
    batch = opened(variable, window=window, transform=lambda one, _: one)[:]
    assert batch["word"] == plain["word"]
    assert_same(batch["numbers"], plain["numbers"])


def test_variable_length_values_may_become_numbers_under_their_own_names(opened, variable):
    def lengths(sample, _):
        return {name: [len(one) for one in sample[name]] for name in ("word", "numbers")}

    batch = opened(variable, window=2, transform=lengths)[:]
    for name in ("word", "numbers"):
        assert [one.tolist() for one in batch[name]] == [[1, 2], [2, 0], [0, 4]]


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("1 / 0", r"raised:\nTraceback(.|\n)*in misbehave(.|\n)*ZeroDivisionError"),
        ("__import__('sys').exit(3)", r"raised:(.|\n)*SystemExit: 3"),
        ("None", "returned a NoneType; it must return a dict"),
        ("{}", 'returned no "x"'),
        ("{'x': x[:2]}", r"in the shape \(2,\), but in \(3,\).*pad_value"),
        ("{'x': x / 2}", "as float64, but as int32"),
        ("{'x': 'text'}", "as text, but as int32"),
        ("{'x': [None] * 3}", "as objects"),
    ],
)
def test_a_bad_result_names_its_sample_and_the_next_batch_goes_on(opened, path, result, cause):
    def misbehave(sample, _):
        return eval(result, {"x": sample["x"]}) if sample["_index"] == 6 else {"x": sample["x"]}

    batches = iter(h5feed.Loader(opened(path, transform=misbehave), 5))
    assert_same(next(batches)["x"], VALUES[:5])
    with pytest.raises(h5feed.DataError, match=rf'sample 6, from "/" in .*rows\.h5.*{cause}'):
        next(batches)
    assert_same(next(batches)["x"], VALUES[10:15])


def test_a_transform_that_fails_on_the_first_sample_is_named_at_the_start(opened, path):
    with pytest.raises(h5feed.DataError, match=r"(?s)sample 0.*rows\.h5.*KeyError: 'z'"):
        opened(path, transform=lambda sample, _: sample["z"])


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent:f", "No module named 'absent'"),
        ("json:absent", "no attribute"),
        ("aug.py:flip", r'drop the \.py: "aug:flip"'),
        ("copy:copy", r"takes \(x\), but must take \(sample, rng\)"),
    ],
)
def test_a_transform_that_cannot_be_imported_is_named_at_the_start(opened, path, target, cause):
    with pytest.raises(h5feed.ConfigError, match=f'"{target}" cannot be loaded.*{cause}'):
        opened(path, transform=target)
