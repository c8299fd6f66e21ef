import h5py
import numpy as np
import pytest

CONFIG = """
[datasets.items]
files = "parts/*.h5"
items = "/scan_*"
sample = "item"
fields = { x = ".", label = { attr = "label" }, name = { attr = "name" } }

[datasets.doubled]
files = "parts/*.h5"
items = "/scan_*"
window = 2
fields.x = { path = ".", select = ":, ::2", dtype = "float32" }
transform = "pack_scaling:scale"
transform_args = { by = 2 }

[datasets.ragged]
files = "ragged.h5"
items = "/*"
sample = "item"
"""
SCANS = np.random.default_rng(0).integers(99, size=(24, 3, 200))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """It lies outside the working directory."""
    folder = tmp_path_factory.mktemp("config [1]")
    (folder / "parts").mkdir()
    for index, scan in enumerate(SCANS):
        with h5py.File(folder / "parts" / f"{index // 12}.h5", "a") as file:
            file[f"scan_{index}"] = scan
            file[f"scan_{index}"].attrs.update(label=index, name=f"n\u00b0 {index}")
    with h5py.File(folder / "ragged.h5", "w") as file:
        file["a"], file["b"] = np.zeros(2), np.zeros(3)
    code = "def scale(sample, rng, by):\n    return {'x': by * sample['x']}\n"
    code += "def jitter(sample, rng):\n    return {'x': sample['x'] + rng.random()}\n"
    (folder / "pack_scaling.py").write_text(code)
    (folder / "feed.toml").write_text(CONFIG)
    return folder / "feed.toml"


@pytest.mark.slow
def test_an_array_per_sample_becomes_stacked_arrays_even_inside_a_launch(pack, config, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    summary = pack(config, "out.h5", "--dataset", "items", "--compression", "gzip")
    assert "from 24 items" in summary
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["x"][:], SCANS, strict=True)
        assert file["x"].chunks == (1, 3, 200)
        assert file["label"][:].tolist() == list(range(24))
        assert file["name"].asstr()[23] == "n\u00b0 23"


@pytest.mark.slow
def test_nested_results_become_groups(pack, tmp_path):
    with h5py.File(tmp_path / "rows.h5", "w") as file:
        file["x"] = SCANS
    code = "def nest(sample, rng):\n    return {'obs': {'x': sample['x']}, 'n': sample['_index']}\n"
    (tmp_path / "pack_nesting.py").write_text(code)
    table = '[datasets.rows]\nfiles = "rows.h5"\ntransform = "pack_nesting:nest"\n'
    (tmp_path / "feed.toml").write_text(table)
    pack("feed.toml", "out.h5")
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["obs"]["x"][:], SCANS, strict=True)
        assert file["n"][:].tolist() == list(range(len(SCANS)))


def test_windows_selections_and_transforms_are_applied(pack, config):
    pack(config, "out.h5", "--dataset", "doubled")
    windows = np.array([scan[row : row + 2, ::2] for scan in SCANS for row in (0, 1)], "f4")
    with h5py.File("out.h5") as file:
        np.testing.assert_array_equal(file["x"][:], 2 * windows, strict=True)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "pick one with --dataset"),
        (["--dataset", "item"], 'did you mean "items"?'),
        (["--dataset", "ragged"], "differ in shape"),
    ],
)
def test_what_cannot_be_stacked_is_refused(refusal, config, options, message):
    assert message in refusal(config, "out.h5", *options)


def test_a_file_of_the_dataset_is_never_the_output(refusal, config):
    part = config.parent / "parts" / "1.h5"
    assert "part of the source" in refusal(config, part, "--dataset", "items", "--force")


@pytest.mark.slow
def test_the_summary_gives_the_cost_of_the_datasets_own_samples(pack, tmp_path):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("x", data=np.ones((40, 32, 32), "f4"), chunks=(20, 8, 8), compression=1)
    (tmp_path / "feed.toml").write_text('[datasets.a]\nfiles = "in.h5"\n')
    assert "3.125 MiB for 160 KiB of samples (20x), from 1 item" in pack("feed.toml", "out.h5")


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["crop = [50]", "transform = 'pack_scaling:jitter'"])
def test_what_is_random_is_refused_until_the_user_freezes_it(pack, refusal, config, keys):
    table = "[datasets.a]\nfiles = 'parts/0.h5'\nfields.x = 'scan_0'\n"
    (other := config.with_name("other.toml")).write_text(table + keys)
    assert "--freeze" in refusal(other, "out.h5")
    pack(other, "out.h5", "--freeze")
    with h5py.File("out.h5") as file:
        assert len(file["x"]) == 3


@pytest.mark.parametrize(("count", "end"), [(13, "  /x12  "), (14, "  and 2 more")])
def test_the_summary_names_a_last_array_and_does_not_count_it(pack, count, end):
    with h5py.File("in.h5", "w") as file:
        file.update({f"x{number:02}": np.ones(3) for number in range(count)})
    assert pack("in.h5", "out.h5").splitlines()[13].startswith(end)


@pytest.mark.slow
def test_segments_and_categories_are_packed_as_they_are_served(pack, tmp_path):
    with h5py.File(tmp_path / "runs.h5", "w") as file:
        file["x"], file["ends"], file["task"] = np.arange(7), [3, 5, 7], ["push", "lift", "push"]
    (tmp_path / "runs.toml").write_text(
        """
        [datasets.runs]
        files = "runs.h5"
        segments = { ends = "ends" }
        window = 2
        where = { task = "push", x = { max = 6 } }
        fields = { x = "x", task = { path = "task", per_item = true, categorical = true } }
        """
    )
    assert '"lift", "push"' in pack("runs.toml", "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["x"][...].tolist() == [[0, 1], [1, 2], [5, 6]]
        assert file["task"][...].tolist() == [1, 1, 1]
