"""The arguments that choose, order and cut samples, drawn in any combination."""

import itertools
import json
import pickle
from collections import Counter

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import Loader, StateError
from h5feed._loader.pace import Pace
from tests.client.data import TRANSFORMS
from tests.client.trainers import world

pytestmark = pytest.mark.slow

SAMPLES = 240
CHUNKED = {"chunks": (8, 64), "compression": "gzip"}


def length_of(number):
    return 1 + number**2 % 37


@pytest.fixture(scope="module")
def daemons(serve_module, tmp_path_factory):
    """Two, which serve the same. A sample's `id` tells all its other values."""
    folder = tmp_path_factory.mktemp("combinations")
    for name, first, storage in ("a", 0, {}), ("b", 1000, {}), ("c", 2000, CHUNKED):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["id"] = ids = first + np.arange(SAMPLES)
            file["kind"], file["length"] = ids % 7 // 3, length_of(ids)
            file.create_dataset("x", data=ids[:, None] + np.zeros(256, "i4"), **storage)
    with h5py.File(folder / "partners.h5", "w") as file:
        file["id"] = ids = np.random.default_rng(0).permutation(3000)
        file["double"] = 2 * ids
    tables = {name: {"files": str(folder / f"{name}.h5")} for name in ("a", "b", "c", "partners")}
    tables["c"]["shuffle_buffer"] = "40KiB"
    tables |= {f"noisy {n}": tables[n] | {"transform": "transforms:noise"} for n in "abc"}
    for table in list(tables.values())[4:]:
        table["expose"] = ["id", "kind", "length"]
    pair = [serve_module({}, start=False) for _ in range(2)]
    for daemon in pair:
        (daemon.folder / "transforms.py").write_text(TRANSFORMS)
        daemon.configure({name.replace(" ", "_"): table for name, table in tables.items()})
        daemon.start()
    return pair


@pytest.fixture
def connect(daemons):
    opened = []

    def connect(name, spread=False):
        addresses = [daemon.ipc for daemon in daemons[: 1 + spread]]
        opened.append(h5feed.connect(name, addresses, spread=spread))
        return opened[-1]

    yield connect
    for dataset in opened:
        dataset.close()


def drawn_case(connect, rng):
    """The data, the loader's options, and the id of each sample that it may give."""

    def maybe(chance):
        return bool(rng.random() < chance)

    noisy, spread, zipped = "noisy_" * maybe(0.3), maybe(0.15), maybe(0.3)
    datasets = []
    for name in rng.permutation(list("abc"))[: rng.choice([1, 1, 2, 3])]:
        dataset = connect(noisy + name, spread)
        if maybe(0.4):
            chosen = rng.permutation(SAMPLES)[:150]
            dataset = dataset.subset(rng.choice([chosen, np.sort(chosen), np.arange(30, 180)]))
        datasets.append(h5feed.zip([dataset, connect("partners")], on="id") if zipped else dataset)
    ids = np.concatenate([dataset.column("id") for dataset in datasets])
    shares = rng.integers(1, 4, len(datasets)).tolist() if datasets[1:] and maybe(0.3) else None
    data = h5feed.mix(datasets, shares) if datasets[1:] else datasets[0]
    options, possible = {"shuffle": maybe(0.7), "drop_last": maybe(0.15)}, np.arange(len(ids))
    if maybe(0.3):
        options["indices"] = possible = rng.permutation(len(ids))[: len(ids) * 3 // 4]
    if maybe(0.2):
        options["weights"] = rng.integers(3, size=len(ids))
        possible = possible[options["weights"][possible] > 0]
    elif maybe(0.2):
        options["balance"] = rng.choice(["kind", "_file"]).item()
    if options["shuffle"] and maybe(0.3):
        options["num_samples"] = int(rng.integers(100, 700))
    if maybe(0.3):
        options["bucket_by"] = "length" if maybe(0.5) else length_of(ids)
    if maybe(0.3):
        options["max_size"] = {"length": int(rng.integers(100, 200))}
    if maybe(0.3):
        options["partitions"] = 2
    once = not (shares or options.keys() & {"weights", "balance", "num_samples"})
    return data, options, ids[possible], once


def samples_of(batch):
    assert (batch["x"] == batch["id"][:, None]).all()
    assert (batch.get("double", 2 * batch["id"]) == 2 * batch["id"]).all()
    noise = batch.get("noise", batch["id"])
    return [pair for *pair, valid in zip(batch["id"], noise, batch["_valid"], strict=True) if valid]


def steps_of(loaders, count=None):
    """Fails unless all ranks take equally many."""
    steps = itertools.islice(zip(*loaders, strict=True), count)
    return [list(map(samples_of, step)) for step in steps]


@pytest.mark.filterwarnings("ignore:.*(shuffle|order of your own)")
@pytest.mark.parametrize("seed", range(200))
def test_any_combination_covers_its_samples_in_equal_steps_and_resumes(connect, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    data, options, possible, once = drawn_case(connect, rng)
    ranks, size = (
        int(rng.choice([2, 4] if "partitions" in options else [1, 2, 3])),
        int(rng.integers(4, 12)),
    )
    with world(data, ranks, size, seed=seed, **options) as loaders:
        epochs = [steps_of(loaders) for _ in range(2)]
        assert len(epochs[0]) == len(epochs[1]) == len(loaders[0])
        for loader in loaders:
            loader.set_epoch(0)
        done = int(rng.integers(1, len(epochs[0]) + 1))
        assert steps_of(loaders, done) == epochs[0][:done]
        [state] = {json.dumps(loader.state_dict()) for loader in loaders}
    for epoch in epochs:
        batches = [[number for number, _ in batch] for step in epoch for batch in step]
        seen = Counter(itertools.chain(*batches))
        assert seen.keys() <= set(possible)
        assert max(map(len, batches)) <= size
        if "max_size" in options:
            assert (
                max(length_of(np.array(b)).sum() for b in batches) <= options["max_size"]["length"]
            )
        if "max_size" in options or not options["drop_last"]:
            assert not once or seen == Counter(possible)
            assert seen.total() == options.get("num_samples", seen.total())
    monkeypatch.setattr(Pace, "_suits", lambda *_: True)  # From here on, requests are bundled.
    with world(data, ranks, size, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(json.loads(state))
        copies = pickle.loads(pickle.dumps(loaders))
        if done < len(epochs[0]):
            assert steps_of(copies) == epochs[0][done:]
        assert steps_of(copies) == epochs[1]


def test_no_sample_repeats_under_num_samples_before_all_have_come(connect):
    loader = Loader(connect("a"), 16, shuffle=True, num_samples=90)
    ids = np.concatenate([batch["id"] for _ in range(8) for batch in loader]).reshape(3, SAMPLES)
    assert (np.sort(ids) == np.arange(SAMPLES)).all() and (ids[0] != ids[1]).any()


@pytest.mark.parametrize("place", ["_item", "_file"])
def test_each_item_or_file_is_drawn_equally_often(tmp_path, place):
    for number, lengths in enumerate([[2, 50], [9, 100, 7, 30]]):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            for item, length in enumerate(lengths):
                file[f"{item}/_file"] = np.full(length, number)
    with h5feed.open(tmp_path / "*.h5", items="/*", fields={"file": "_file"}) as dataset:
        [batch] = Loader(dataset, 600, balance=place, num_samples=600, meta=True)
    expected = [100] * 6 if place == "_item" else [300] * 2
    assert np.bincount(batch["_item" if place == "_item" else "file"]).tolist() == expected


def test_a_mix_numbers_its_samples_through_all_datasets(connect):
    both, wanted = h5feed.mix([connect("a"), connect("b")]), [241, 3, 479, 0]
    for options in {"batch_size": 4, "indices": wanted}, {"batch_sampler": [wanted]}:
        [batch] = Loader(both, meta=True, **options)
        assert batch["id"].tolist() == [1001, 3, 1239, 0] and samples_of(batch)
        assert batch["_dataset"].tolist() == [1, 0, 1, 0]


def test_a_mix_on_one_daemon_takes_one_connection_and_gives_what_two_would(connect, daemons):
    first = connect("a")
    with h5feed.connect("b", daemons[1].ipc) as elsewhere:
        together, apart = (
            Loader(h5feed.mix([first, second]), 7, shuffle=True, meta=True, rank=6, world_size=7)
            for second in (connect("b"), elsewhere)
        )
        assert [len(loader._prefetcher.queues) for loader in (together, apart)] == [1, 2]
        for ours, theirs in zip(together, apart, strict=True):
            np.testing.assert_equal(ours, theirs)
    assert not ours["_valid"].all()


def test_max_size_alone_fills_batches_with_any_number_of_samples(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 301, 3000)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = np.array([np.ones(length, "i2") for length in lengths], object)
        file.create_dataset("tokens", data=rows, dtype=h5py.vlen_dtype("i2"))
    with h5feed.open(tmp_path / "a.h5") as dataset:
        loader = Loader(dataset, shuffle=True, max_size={"tokens": 2000})
        sizes = [sum(map(len, batch["tokens"])) for batch in loader]
        assert (len(sizes), sum(sizes)) == (len(loader), lengths.sum())
        assert max(sizes) <= 2000 and np.mean(sizes) > 1700
        with pytest.raises(ValueError, match=r"has the length 300 .* raise it to 300"):
            Loader(dataset, max_size={"tokens": 299})
        next(iter(loader))
        other = Loader(dataset, shuffle=True, max_size={"tokens": 2000}, rank=0, world_size=2)
        with pytest.raises(StateError, match="cut for world_size = 1"):
            other.load_state_dict(loader.state_dict())


def test_max_size_counts_lengths_that_happen_to_be_equal(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = np.array([np.ones(length, "i2") for length in [1, 4] * 6], object)
        file.create_dataset("tokens", data=rows, dtype=h5py.vlen_dtype("i2"))

    def counted(sample, rng):
        return {"count": len(sample["tokens"])}

    with h5feed.open(tmp_path / "a.h5", transform=counted) as dataset:
        for first, limit, expected in (0, 3, [[1] * 3] * 2), (1, 8, [[4, 4]] * 3):
            loader = Loader(dataset.subset(slice(first, None, 2)), max_size={"tokens": limit})
            assert [batch["count"].tolist() for batch in loader] == expected


def test_an_epoch_that_cannot_be_filled_is_named(connect):
    first, second = connect("a"), connect("b")
    for data in first, h5feed.mix([first, second]):
        with pytest.raises(ValueError, match="2 samples cannot fill 4 partitions"):
            Loader(data, 4, shuffle=True, num_samples=2, partitions=4)
    with pytest.raises(ValueError, match="whose weight in the mix is 0"):
        Loader(h5feed.mix([first, second], [1, 0]), indices=[SAMPLES])
    with pytest.raises(ValueError, match=r"use fewer ranks or more samples$"):
        len(Loader(first.subset([0, 1]), max_size={"length": 99}, rank=0, world_size=3))


def test_a_state_of_other_data_still_needs_the_same_partitions(connect):
    saver = Loader(connect("a"), 4, balance="kind")
    next(iter(saver))
    other = Loader(connect("b"), 4, balance="kind")
    other.load_state_dict(saver.state_dict(), strict=False)
    assert len(list(other)) == len(other) - 1
    divided = Loader(connect("b"), 4, balance="kind", partitions=2)
    with pytest.raises(StateError, match="or partitions; pass the same again"):
        divided.load_state_dict(saver.state_dict(), strict=False)


def test_no_bundle_reaches_into_a_dataset_that_pads_by_its_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(Pace, "_suits", lambda *_: True)
    fields = {"x": {"path": ".", "pad_value": 0}}
    for name, lengths in {"even": [3] * 501, "uneven": range(1, 80)}.items():
        with h5py.File(tmp_path / name, "w") as file:
            file.update({f"{at:03}": np.ones(length) for at, length in enumerate(lengths)})
    keys = {"items": "/*", "sample": "item", "fields": fields}
    with h5feed.open(tmp_path / "even", **keys) as a, h5feed.open(tmp_path / "uneven", **keys) as b:
        for batch in Loader(h5feed.mix([a, b]), 2):
            assert batch["x"].shape[1] == batch["x_shape"].max()
