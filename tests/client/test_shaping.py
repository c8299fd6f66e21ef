"""Subsets, mixes, `balance`, `bucket_by` and `map`, alone and among ranks, and their states."""

import collections
import hashlib
import itertools
import json
import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

import h5feed
from h5feed import ConfigError, DataError, Loader, StateError, mix
from h5feed._loader.look_ahead import LookAhead
from h5feed._loader.pace import Pace
from tests.client.data import BAD_SAMPLE, HOSTILE, ROWS, TRANSFORMS, labels, order, write_hostile
from tests.client.data import write_rows as write
from tests.client.test_interrupts import interrupted
from tests.client.trainers import in_step, world

PINNED = Path(__file__).with_name("shaped_orders.json")
TEXTS = 2000
LENGTHS = 1 + np.arange(TEXTS) ** 2 % 1009 % 300
KINDS = np.searchsorted([20, 200], np.arange(TEXTS), "right")
MATRIX = np.arange(30 * 7).reshape(30, 7) % 5 // 3 * np.arange(1, 31)[:, None]


@pytest.fixture(scope="module")
def data(serve_module):
    daemon = serve_module({}, start=False)
    folder = daemon.folder
    (folder / "transforms.py").write_text(TRANSFORMS)
    write(folder / "a.h5", ROWS, 4)
    write(folder / "b.h5", 7, 4, first=1000)
    write_hostile(folder / "hostile.h5")
    with h5py.File(folder / "texts.h5", "w") as file:
        file["y"], file["kind"], file["score"] = np.arange(TEXTS), KINDS, LENGTHS / 7
        tokens = np.array([np.full(n, at, "i4") for at, n in enumerate(LENGTHS)], object)
        file.create_dataset("tokens", data=tokens, dtype=h5py.vlen_dtype("i4"))
    with h5py.File(folder / "sparse.h5", "w") as file:
        matrix, group = scipy.sparse.csr_matrix(MATRIX), file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": MATRIX.shape})
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)

    def padded(value):
        return {"files": "texts.h5", "fields": {"tokens": {"path": "tokens", "pad_value": value}}}

    tables = {
        "a": {"files": "a.h5"},
        "b": {"files": "b.h5"},
        "noisy_a": {"files": "a.h5", "transform": "transforms:noise"},
        "noisy_b": {"files": "b.h5", "transform": "transforms:noise"},
        "picky": {"files": "a.h5", "transform": "transforms:picky"},
        "floats": {"files": "a.h5", "fields": {"x": "x", "y": {"path": "y", "dtype": "f4"}}},
        "hostile": {"files": "hostile.h5", "shuffle_buffer": "640KiB"},
        "texts": {"files": "texts.h5"},
        "noisy_texts": {
            "files": "texts.h5",
            "transform": "transforms:noise",
            "expose": ["kind", "tokens"],
        },
        "padded": padded(-1),
        "zeroed": padded(0),
        "sparse": {"files": "sparse.h5", "fields": {"x": {"path": "X", "sparse": True}}},
    }
    daemon.configure(tables)
    daemon.start()
    datasets = {name: daemon.connect(name) for name in tables}
    yield datasets
    for dataset in datasets.values():
        dataset.close()


@pytest.fixture
def cases(data):
    noisy, hostile = [data["noisy_a"], data["noisy_b"]], data["hostile"]
    texts = data["noisy_texts"].subset(range(0, TEXTS, 9))
    halves = [texts.subset(range(0, 223, 2)), texts.subset(range(1, 223, 2))]
    return {
        "joined": (mix(noisy), {}),
        "mixed": (mix(noisy), {"shuffle": True}),
        "shares": (mix(noisy, [2, 1]), {"num_samples": 77}),
        "chunked mix": (mix([hostile, hostile.subset(range(300))], [1, 1]), {"num_samples": 401}),
        "balanced mix": (mix(halves), {"balance": "kind"}),
        "balance": (texts, {"balance": "kind", "num_samples": 101}),
        "drawn": (noisy[0], {"weights": range(ROWS), "num_samples": 131}),
        "buckets": (texts, {"bucket_by": "tokens", "shuffle": True}),
        "buckets in order": (texts, {"bucket_by": "tokens"}),
        "balanced buckets": (texts, {"bucket_by": "tokens", "balance": "kind"}),
        "chunked balance": (hostile, {"balance": "y", "num_samples": 401}),
    }


def drawn(batches):
    """The samples that are no repeats, each with its dataset and with what its `rng` drew."""
    return [
        tuple(int(batch[name][at]) for name in ("_dataset", "y", "noise") if name in batch)
        for batch in batches
        for at in np.flatnonzero(batch["_valid"])
    ]


def column(batches, name):
    return np.concatenate([batch[name] for batch in batches])


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", json.loads(PINNED.read_text()))
def test_orders_never_change_and_states_of_the_second_format_go_on(cases, name):
    """The file is a record. Add to it, and never write it anew."""
    (dataset, options), pinned = cases[name], json.loads(PINNED.read_text())[name]
    options = options | {"prefetch": 4}
    loader = Loader(dataset, 12, seed=5, meta=True, **options)
    samples = np.concatenate([column(loader, "y") for _ in range(3)])
    assert hashlib.sha256(samples.astype("<i8")).hexdigest()[:16] == pinned["order"]
    expected = drawn(loader)[12:]
    with Loader(dataset, 12, meta=True, **options) as resumed:
        resumed.load_state_dict(pinned["state"])
        assert drawn(resumed) == expected


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", json.loads(PINNED.read_text()))
def test_ranks_and_a_resumed_loader_give_what_one_loader_does(cases, name, monkeypatch):
    dataset, options = cases[name]
    alone = Loader(dataset, 12, seed=5, meta=True, prefetch=4, **options)
    expected = [drawn(alone) for _ in range(3)]
    monkeypatch.setattr(Pace, "_suits", lambda *_: True)  # From here on, requests are bundled.
    with world(dataset, 3, 4, seed=5, **options) as loaders:
        assert drawn(in_step(loaders)) == expected[0]
        assert drawn(in_step(loaders, 2)) == expected[1][:24]
        [state] = {json.dumps(loader.state_dict()) for loader in loaders}
    size = 6 if "bucket_by" in options else 5
    with world(pickle.loads(pickle.dumps(dataset)), 2, size, **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(json.loads(state))
        assert drawn(in_step(loaders)) == expected[1][24:]
        assert drawn(in_step(pickle.loads(pickle.dumps(loaders)))) == expected[2]


def test_a_state_fits_only_its_own_loader(cases, data):
    others = [(data["noisy_a"], {"weights": range(ROWS), **n}) for n in ({}, {"num_samples": 9})]
    others += [(data["a"].subset(range(n)), {}) for n in (5, 6)]
    loaders = [Loader(one, 12, **options) for one, options in [*cases.values(), *others]]
    for saver, loader in itertools.permutations(loaders, 2):
        with pytest.raises(StateError):
            loader.load_state_dict(saver.state_dict())


def test_buckets_resume_within_an_epoch_only_at_their_step_size(data, monkeypatch):
    saver, other = (Loader(data["texts"], size, bucket_by="tokens") for size in (16, 8))
    other.load_state_dict(saver.state_dict())
    next(iter(saver))
    with pytest.raises(StateError, match="resume at 16"):
        other.load_state_dict(saver.state_dict())
    saver.load_state_dict(saver.state_dict())
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(StateError, match="this loader has 32"):
        next(iter(saver))


def test_a_subset_is_its_parent_under_indices(data):
    parent, chosen = data["noisy_a"], np.arange(90, 10, -3)
    subset, weights = parent.subset(chosen), np.arange(ROWS)
    for own, parents in [
        ({"shuffle": True}, {"indices": chosen, "shuffle": True}),
        ({"indices": [3, 0]}, {"indices": chosen[[3, 0]]}),
        ({"weights": weights[chosen]}, {"indices": chosen, "weights": weights}),
        ({"batch_sampler": [[1, 1], [-1]]}, {"batch_sampler": [chosen[[1, 1]], chosen[-1:]]}),
    ]:
        expected = drawn(Loader(parent, meta=True, **parents))
        assert drawn(Loader(subset, meta=True, **own)) == expected


def test_a_mix_without_weights_gives_each_sample_once(data):
    both, every = mix([data["a"], data["b"]]), [*range(ROWS), *range(1000, 1007)]
    assert order(Loader(both, 8)) == every
    batches = list(Loader(both, 8, shuffle=True, meta=True))
    assert sorted(order(batches)) == every != order(batches)
    assert (column(batches, "_index") + 1000 * column(batches, "_dataset") == order(batches)).all()


def test_a_field_named_like_a_mixs_own_entry_keeps_its_values(tmp_path):
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["_dataset"] = np.arange(10, 16)
    with h5feed.open(tmp_path / "own.h5", workers=1) as own:
        batches = list(Loader(mix([own, own]), 4, meta=True))
    assert column(batches, "_dataset").tolist() == [*range(10, 16)] * 2


def test_a_dataset_gives_its_share_and_repeats_nothing_before_all_has_come(data):
    loader = Loader(mix([data["noisy_a"], data["noisy_b"]], [3, 1]), 8, num_samples=80, meta=True)
    epochs = [drawn(loader) for _ in range(7)]
    assert [sum(sample[0] for sample in epoch) for epoch in epochs] == [20] * 7
    assert len({noise for epoch in epochs for *_, noise in epoch}) == 560
    for number, length in enumerate([ROWS, 7]):
        own = [y for epoch in epochs for dataset, y, _ in epoch if dataset == number]
        starts = range(0, len(own) - length + 1, length)
        assert {len(set(own[at : at + length])) for at in starts} == {length}


@pytest.mark.slow
def test_a_rare_dataset_comes_also_after_a_long_gap(data):
    loader = Loader(mix([data["a"], data["b"]], [999, 1]), num_samples=2000, fixed_epoch=1)
    assert sum(label >= 1000 for label in order(loader)) == 2


def test_a_mix_keeps_the_shuffle_that_follows_the_chunks(data):
    batches = list(Loader(mix([data["hostile"]] * 2), 16, shuffle=True, meta=True))
    first = np.array(order(batches))[column(batches, "_dataset") == 0]
    assert len(set(first[: HOSTILE // 6] // 10)) == 16


def test_lists_padding_and_sparse_rows_are_joined(data, monkeypatch):
    monkeypatch.setattr(Pace, "_suits", lambda *_: True)
    for name in ("texts", "padded"):
        parts = [data[name].subset(range(start, start + n)) for start, n in ((0, 9), (500, 70))]
        for batch in Loader(mix(parts), 6, shuffle=True, meta=True):
            lengths = LENGTHS[batch["_index"]]
            for row, index, length in zip(batch["tokens"], batch["_index"], lengths, strict=True):
                padding = [-1] * (lengths.max() - length) * (name == "padded")
                assert row.tolist() == [index] * length + padding
    for batch in Loader(mix([data["sparse"]] * 2, [2, 1]), 5, meta=True, num_samples=300):
        parts = batch["x_data"], batch["x_indices"], batch["x_indptr"]
        assert (scipy.sparse.csr_matrix(parts, (5, 7)).toarray() == MATRIX[batch["_index"]]).all()


def test_a_bad_sample_costs_a_mix_one_step(data):
    expected = list(map(labels, Loader(mix([data["a"], data["b"]]), 10, shuffle=True)))
    batches = iter(Loader(mix([data["picky"], data["b"]]), 10, shuffle=True))
    for batch in expected:
        if BAD_SAMPLE in batch:
            with pytest.raises(DataError, match="unlucky"):
                next(batches)
        else:
            assert labels(next(batches)) == batch


def test_balance_draws_each_value_equally_often_and_goes_through_a_large_class(data):
    loader = Loader(data["texts"], 100, balance="kind", num_samples=900, fields=["y", "kind"])
    epochs = [column(loader, "y") for _ in range(6)]
    assert [np.bincount(KINDS[epoch]).tolist() for epoch in epochs] == [[300] * 3] * 6
    assert len(set(KINDS[epochs[0][:20]])) == 3
    counts = collections.Counter(np.concatenate(epochs).tolist())
    assert {counts[at] for at in range(200, TEXTS)} == {1}


@pytest.mark.parametrize("shuffle", [False, True])
def test_buckets_pad_little_and_follow_no_trend(data, shuffle):
    loader = Loader(data["padded"], 16, bucket_by="tokens", shuffle=shuffle, meta=True)
    batches = list(loader)
    assert sorted(column(batches, "_index")) == list(range(TEXTS))
    assert LENGTHS.sum() > 0.95 * sum(batch["tokens"].size for batch in batches)
    widths = [batch["tokens"].shape[1] for batch in batches]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.25
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.25
    assert (column(loader, "_index") != column(batches, "_index")).any() == shuffle


def test_map_changes_only_what_is_yielded(data):
    plain, mapped = Loader(data["a"], 30), Loader(data["a"], 30, map=labels)
    assert list(mapped) == list(map(labels, plain))
    assert mapped.state_dict() == plain.state_dict()
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(data["a"], map=lambda _: next(iter(()))))


def looking_ahead(loader, begun):
    """Stands the loader on the feed that it would have for a GPU."""

    def transfer(batch):
        begun.append(labels(batch))
        return lambda: batch

    loader._feed = LookAhead(loader._prefetcher, transfer)
    return loader


def test_the_next_batch_is_on_its_way_but_is_not_counted(data):
    begun, ahead = [], 0
    loader = looking_ahead(Loader(data["a"], 10), begun)
    for step, batch in enumerate(loader, 1):
        assert labels(batch) == begun[step - 1] == list(range(10 * step - 10, 10 * step))
        assert loader.state_dict()["position"] == 10 * step % ROWS
        ahead += len(begun) - step
        data["a"][range(ROWS)]  # The daemon has time to answer the loader meanwhile.
    assert ahead
    batches, state = iter(loader), loader.state_dict()
    assert order(itertools.islice(batches, 3)) == list(range(30))
    loader.load_state_dict(state)
    assert order(itertools.islice(batches, 3)) == list(range(30))
    loader.close()
    with pytest.raises(ValueError, match="closed"):
        next(batches)


@pytest.mark.slow
def test_an_interrupt_anywhere_mixes_up_no_batch_of_a_mix_that_looks_ahead(data):
    both = mix([data["a"], data["b"]], [1, 1])
    loader = looking_ahead(Loader(both, 8, fixed_epoch=0, prefetch=1), [])
    expected = order(loader)
    for after in itertools.count():
        next(batches := iter(loader))
        if not interrupted(batches.__next__, after):
            break
        position = loader.state_dict()["position"]
        assert order(itertools.islice(batches, 2)) == expected[position : position + 16], after
    assert after > 20


@pytest.mark.parametrize(
    ("names", "weights", "message"),
    [
        ([], None, "empty"),
        (["a", "noisy_a"], None, r'only dataset 1 \("noisy_a"\) has "noise"'),
        (["a", "floats"], None, '"y" differs in its type: int64 in dataset 0'),
        (["a", "hostile"], None, '"x" differs in its shape'),
        (["padded", "zeroed"], None, "pad_value"),
        *((["a", "b"], bad, "2 numbers") for bad in ([1], [0, 0], [1, -1], [1, np.nan], "12", 1)),
    ],
)
def test_a_bad_mix_is_refused_at_once(data, names, weights, message):
    with pytest.raises(ValueError, match=message):
        mix([data[name] for name in names], weights)


def test_bad_arguments_are_refused_at_once(data):
    texts = data["texts"]
    both = mix([texts, texts.subset(range(100))])
    for dataset, options, error, message in [
        (texts, {"balance": "kinds"}, ConfigError, 'did you mean "kind"'),
        (texts, {"balance": "tokens"}, ValueError, "one label for each sample"),
        (texts, {"balance": "score"}, ValueError, "no whole number"),
        (texts, {"balance": True}, ValueError, "name of a field"),
        (texts, {"balance": "kind", "weights": KINDS}, ValueError, "only one"),
        (texts, {"balance": "kind", "num_samples": 0}, ValueError, "num_samples must"),
        (texts, {"balance": "kind", "batch_sampler": [[0]]}, ValueError, "leave out balance"),
        (texts, {"num_samples": 5}, ValueError, "pass shuffle=True"),
        (texts, {"bucket_by": "token"}, ConfigError, 'did you mean "tokens"'),
        (texts, {"bucket_by": [1, 2]}, ValueError, "a length for each"),
        (texts, {"map": "mixup"}, ValueError, "function"),
        (texts, {"collate_fn": list}, TypeError, "map="),
        (texts, {"num_workers": 4}, TypeError, "workers= in h5feed.open"),
        (texts, {"sampler": [0]}, TypeError, "batch_sampler="),
        (texts, {"transform": abs}, TypeError, "transform= to h5feed.open"),
        (both, {"balance": "kind"}, ValueError, 'dataset 1 has no sample of "2"'),
        (mix([texts] * 2, [9, 1]), {"batch_sampler": [[0]]}, ValueError, "leave out weights"),
        (mix([texts] * 2, [99, 1]), {"num_samples": 9}, ValueError, "num_samples=100"),
    ]:
        with pytest.raises(error, match=message):
            Loader(dataset, **options)
