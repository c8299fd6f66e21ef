"""What is past a stated limit is refused at once, by an error that names the limit."""

import h5py
import pytest

import h5feed

ROOM = "the limit is this job's .* of memory"


def blank(folder, rows):
    with h5py.File(path := folder / f"{rows}.h5", "w") as file:
        file.create_dataset("x", (rows,), "i1")
    return path


@pytest.fixture(scope="module")
def huge(tmp_path_factory):
    with h5feed.open(blank(tmp_path_factory.mktemp("limits"), 1 << 48)) as dataset:
        yield dataset


@pytest.mark.parametrize(
    ("task", "call"),
    [
        ("split", lambda ds: ds.split([0.5, 0.5])),
        ("balance", lambda ds: h5feed.Loader(ds, 4, balance="x")),
        ("bucket_by", lambda ds: h5feed.Loader(ds, 4, shuffle=True, bucket_by="x")),
        ("a list", lambda ds: ds.subset(slice(None, None, 2))),
        ("a list", lambda ds: h5feed.Loader(ds, 4, indices=range(0, 1 << 47, 2))),
        ("a column", lambda ds: ds.column("x")),
    ],
)
def test_a_trainer_makes_no_array_that_cannot_fit(huge, task, call):
    with pytest.raises(h5feed.ConfigError, match=f"{task} .*{ROOM}"):
        call(huge)


def test_a_small_subset_of_a_huge_dataset_is_within_them(huge):
    assert list(map(len, huge.subset(range(10)).split([0.5, 0.5]))) == [5, 5]


@pytest.mark.parametrize(
    ("rows", "keys", "words"),
    [
        (2**56 + 1, {}, r"more than 2\*\*56 samples"),
        (2**48, {"where": {"x": 0}}, f"where on .*{ROOM}"),
        (
            2**48,
            {"fields": {"x": {"path": "x", "categorical": True}}},
            "the limit for that is 4 GiB",
        ),
    ],
)
def test_a_server_makes_none_either(tmp_path, rows, keys, words):
    with pytest.raises(h5feed.ConfigError, match=words):
        h5feed.open(blank(tmp_path, rows), **keys)


def test_a_view_takes_a_long_list_and_names_the_limit_of_a_longer_one(tmp_path):
    with h5feed.open(blank(tmp_path, 9)) as dataset:
        assert len(dataset.view(where={"x": list(range(65_000))})) == 9
        with pytest.raises(h5feed.ConfigError, match="the limits are 65,536 values"):
            dataset.view(where={"x": list(range(65_537))})


def test_the_limit_is_what_the_job_may_use_and_not_what_is_installed(huge, monkeypatch):
    part = huge.subset(range(1 << 20))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "50")
    with pytest.raises(h5feed.ConfigError, match="this job's 50 MiB"):
        part.split([0.5, 0.5])
