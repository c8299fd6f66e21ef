"""`h5feed.zip`: how samples are paired, what is refused, and that a zip is a dataset."""

import pickle

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import ConfigError, Loader
from tests.client.data import HOSTILE, ROWS, labels, order

NAMES = ["ant", "bee", "cat", "dog"]


@pytest.fixture
def table(tmp_path):
    """Opens a file of these arrays."""
    opened = []

    def table(arrays, **keys):
        with h5py.File(path := tmp_path / f"{len(opened)}.h5", "w") as file:
            file.update(arrays)
        opened.append(h5feed.open(path, **keys))
        return opened[-1]

    yield table
    for dataset in opened:
        dataset.close()


def test_a_list_merges_fields_and_a_dict_nests_them(rows, table):
    scores = table({"score": np.arange(ROWS) / 2})
    merged, nested = h5feed.zip([rows, scores]), h5feed.zip({"in": rows, "out": scores})
    assert list(merged.fields) == ["x", "y", "score"]
    assert list(nested.fields) == ["in/x", "in/y", "out/score"]
    assert merged[7]["score"] == nested[7]["out"]["score"] == 3.5
    assert labels(nested[[5, 2]]["in"]) == [5, 2]
    assert nested.column("out/score").tolist() == merged.column("score").tolist()
    for batch in Loader(pickle.loads(pickle.dumps(nested)), 32, shuffle=True, meta=True):
        assert labels(batch["in"]) == list(2 * batch["out"]["score"]) == list(batch["_index"])


def test_fields_choose_among_all_parts(rows, table):
    nested = h5feed.zip({"in": rows, "out": table({"score": np.arange(ROWS)})})
    [batch] = Loader(nested, ROWS, fields=["out"], meta=True, shuffle=True)
    assert "in" not in batch and (batch["out"]["score"] == batch["_index"]).all()
    [batch] = Loader(nested, ROWS, fields=["in/y"])
    assert list(batch) == ["in"] and list(batch["in"]) == ["y"]
    with pytest.raises(ConfigError, match='did you mean "out/score"'):
        Loader(nested, fields=["out/scores"])


@pytest.mark.parametrize("name", ["m", "m_data", "m_indptr"])
def test_any_name_of_a_sparse_field_chooses_its_three_arrays(rows, tmp_path, name):
    with h5py.File(tmp_path / "sparse.h5", "w") as file:
        file.update({"m/data": np.arange(ROWS), "m/indices": np.zeros(ROWS, "i4")})
        file["m/indptr"] = np.arange(ROWS + 1)
        file["m"].attrs.update({"encoding-type": "csr_matrix", "shape": (ROWS, 2)})
    with h5feed.open(tmp_path / "sparse.h5", fields={"m": {"path": "m", "sparse": True}}) as cells:
        [batch] = Loader(h5feed.zip([rows, cells]), 2, indices=[7, 3], fields=[name])
    np.testing.assert_equal(batch, {"m_data": [7, 3], "m_indices": [0, 0], "m_indptr": [0, 1, 2]})


def test_meta_overwrites_no_field_of_a_partner(rows, table):
    names = table({"name": -np.arange(ROWS)}, fields={"_index": "name"})
    with pytest.raises(ConfigError, match='"_index", which meta=True would overwrite'):
        Loader(h5feed.zip([rows, names]), meta=True)
    [batch] = Loader(h5feed.zip({"a": rows, "b": names}), ROWS, meta=True)
    assert (batch["b"]["_index"] == -batch["_index"]).all()


def test_a_partners_crops_in_a_mix_do_not_depend_on_the_fields(table):
    crops = table({"key": [3], "t": np.arange(900)[None]}, crop=[4])
    zipped = h5feed.zip([table({"key": [3] * 20}), crops], on="key")
    [whole], [alone] = (Loader(h5feed.mix([zipped] * 2), 40, fields=f) for f in (None, ["t"]))
    assert (whole["t"] == alone["t"]).all() and len(set(alone["t"][:, 0])) > 30


def test_one_dataset_given_twice_gives_two_augmentations(connect):
    noisy = connect("noisy")
    twice = h5feed.zip({"a": noisy, "b": noisy})
    [batch], [alone] = (Loader(data, ROWS, shuffle=True) for data in (twice, noisy))
    assert labels(batch["a"]) == labels(batch["b"]) == labels(alone)
    assert (batch["a"]["noise"] == alone["noise"]).all()
    assert len({*batch["a"]["noise"], *batch["b"]["noise"]}) == 2 * ROWS


def test_a_partner_of_several_samples_gets_an_rng_beside_each(connect, table):
    partners = connect("noisy").subset([3])
    partners = h5feed.zip([partners, table({"key": [3]})])
    [batch] = Loader(h5feed.zip([table({"key": [3] * 20}), partners], on="key"), 20)
    assert labels(batch) == [3] * 20 and len(set(batch["noise"])) == 20


def test_badly_chunked_parts_follow_the_order_of_the_first(connect):
    hostile = connect("hostile")
    backwards = connect("copy").subset(range(HOSTILE)[::-1])
    zipped = h5feed.zip({"a": hostile, "b": connect("copy"), "c": backwards})
    batches = list(Loader(zipped, 32, shuffle=True))
    first, second, third = (order(batch[key] for batch in batches) for key in "abc")
    assert first == second == order(Loader(hostile, 32, shuffle=True))
    assert third == [HOSTILE - 1 - label for label in first]


@pytest.mark.slow
def test_keys_pair_as_text_whether_they_are_strings_bytes_or_categories(table):
    first = table({"name": ["dog", "ant", "dog"], "n": [0, 1, 2]})
    fixed = table({"name": np.array(NAMES, "S"), "legs": [6, 6, 4, 4]})
    fields = {"name": {"path": "name", "categorical": NAMES[::-1]}, "at": "at"}
    coded = table({"name": NAMES, "at": np.arange(4)}, fields=fields)
    batch = h5feed.zip([first, fixed, coded], on="name")[:]
    assert batch["name"] == ["dog", "ant", "dog"]
    assert (batch["legs"].tolist(), batch["at"].tolist()) == ([4, 6, 4], [3, 0, 3])


def test_large_ids_of_other_types_are_not_rounded(table):
    ids = 2**60 + np.arange(3)
    other = table({"id": ids[::-1].astype("u8"), "at": np.arange(3)})
    assert h5feed.zip([table({"id": ids}), other], on="id").column("at").tolist() == [2, 1, 0]


def test_what_has_no_partner_is_an_error_or_is_skipped(table):
    first, other = table({"id": np.arange(6)}), table({"id": [4, 9, 1], "at": np.arange(3)})
    with pytest.raises(ValueError, match=r'no sample whose "id" is "0", "2".*missing="skip"'):
        h5feed.zip([first, other], on="id")
    batch = h5feed.zip([first, other], on="id", missing="skip")[:]
    assert (batch["id"].tolist(), batch["at"].tolist()) == ([1, 4], [2, 0])


def test_bad_input_is_named_at_once(rows, table):
    twice, text = table({"y": [1, 1], "z": [0, 0]}), table({"y": ["1", "2"]})
    compound = table({"y": np.zeros(1, "i4,i4")}, fields={"y": "y"})
    slashed = table({"y": np.arange(ROWS)}, fields={"a/y": "y"})
    for arguments, words in [
        (([rows, twice], "y"), 'repeats "1"'),
        (([rows, text], "y"), "is text in only one"),
        (({"a": rows, "b": twice},), '"a" has 100 samples and "b" has 2'),
        (([rows, rows],), "both have .* give zip a dict"),
        (([rows, table({"y": [-1]})], "y", "skip"), "no sample of .* has a partner"),
        (([rows, twice], "y", "drop"), "missing must be"),
        (({"a/b": rows},), "keys of a zip"),
        (([],), "is empty"),
        ((rows,), "a list or a dict"),
        (({rows, twice},), "a list or a dict"),
        (([rows, h5feed.mix([rows])],), "only a loader takes a mix"),
        (([rows, compound], "y"), "is a compound in only one"),
        (([h5feed.zip({"a": rows}), slashed],), 'both have "a/y"'),
    ]:
        with pytest.raises(ValueError, match=words):
            h5feed.zip(*arguments)
    with pytest.raises(ConfigError, match='no field "w"'):
        h5feed.zip({"a": rows, "b": twice}, on="w")
    with pytest.raises(ValueError, match="take the views first"):
        h5feed.zip({"a": rows}).view(window=2)


def test_a_split_keeps_the_windows_of_any_part_apart(table):
    windows = table({"t": np.arange(500)}, window=5)
    training, held = h5feed.zip([table({"y": np.arange(496)}), windows]).split([0.8, 0.2])
    assert not {*training.column("t").ravel()} & {*held.column("t").ravel()}
    assert (held.column("y") == held.column("t")[:, 0]).all() and len(held) > 80


def test_closing_a_zip_leaves_its_datasets_open(rows):
    with h5feed.zip({"a": rows}) as zipped:
        loader = Loader(zipped)
    with pytest.raises(ValueError, match="closed"):
        next(iter(loader))
    assert labels(rows[[3]]) == [3]
