"""Runs under the released client: `old_trainer.py CHECK ADDRESS FILE`. h5py is the oracle.

It may touch that client's private names, since the release never changes.
"""

import itertools
import os
import sys

import h5py
import numpy as np

import h5feed
from h5feed import _pace


def assert_rows(batch, file, **paths):
    for name, path in paths.items():
        np.testing.assert_array_equal(batch[name], file[path][:][batch["_index"]], strict=True)


def raises(kind, words, call):
    try:
        call()
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def rows(connect, file):
    dataset = connect("rows")
    assert (len(dataset), dataset.fields["x"].shape) == (240, (4096,))
    np.testing.assert_array_equal(dataset[[9, 2, 2]]["x"], file["plain"][:][[9, 2, 2]])
    kept = []  # Kept batches pin their slots, so the daemon must hand out new ones.
    for rank in range(2):
        kept += h5feed.Loader(dataset, 12, shuffle=True, meta=True, rank=rank, world_size=2)
    for batch in kept:
        assert_rows(batch, file, x="plain", table="table")
    assert sorted(np.concatenate([batch["_index"] for batch in kept])) == list(range(240))


def bundles(connect, file):
    chosen, next_bundle = [], _pace.Pace.next_bundle
    _pace.Pace._suits = lambda *_: True  # Every trainer then counts as quick.
    _pace.Pace.next_bundle = lambda self: chosen.append(next_bundle(self)) or chosen[-1]
    loader = h5feed.Loader(connect("rows"), 2, shuffle=True, meta=True, fields=["table"])
    table = {"table": file["table"][:]}
    for _ in range(3):
        seen = []
        for batch in loader:
            assert_rows(batch, table, table="table")
            seen += batch["_index"].tolist()
        assert sorted(seen) == list(range(240))
    assert max(chosen) > 1


def text_and_ragged(connect, file):
    for batch in h5feed.Loader(connect("variable"), 50, shuffle=True, meta=True):
        assert batch["text"] == list(file["text"].asstr()[:][batch["_index"]])
        expected = file["ragged"][:][batch["_index"]]
        assert [one.tolist() for one in batch["ragged"]] == [one.tolist() for one in expected]
    dataset = connect("items")
    assert [item.path for item in dataset.items] == [f"/items/{number}" for number in range(5)]
    batch = dataset[:]
    assert batch["name"] == [f"item {number}" for number in range(5)]
    for number, values in enumerate(batch["x"]):
        np.testing.assert_array_equal(values, file[f"items/{number}"], strict=True)
        assert batch["padded"][number].tolist() == [*values, *[-1] * (4 - number)]


def leases(connect, file):
    """Shuffle windows are leased as the loader moves through them, also after a resume."""
    dataset, chunked = connect("windows"), {"chunked": file["chunked"][:]}
    loader = h5feed.Loader(dataset, 10, shuffle=True, meta=True)
    assert loader.state_dict()["plan"]["window"] == 4
    batches = list(itertools.islice(loader, 9))
    resumed = h5feed.Loader(dataset, 10, shuffle=True, meta=True)
    resumed.load_state_dict(loader.state_dict())
    loader.close()
    batches += [*resumed, *resumed, *h5feed.Loader(dataset, 10, meta=True)]
    for batch in batches:
        assert_rows(batch, chunked, x="chunked")
    assert np.bincount(np.concatenate([batch["_index"] for batch in batches])).tolist() == [3] * 240


def errors(connect, file):
    raises(h5feed.ConfigError, '"rows"', lambda: connect("rowz"))
    raises(h5feed.ConfigError, "absent", lambda: h5feed.Loader(connect("rows"), fields=["absent"]))
    batches = iter(h5feed.Loader(connect("failing"), 4, meta=True))
    assert next(batches)["_index"].tolist() == [0, 1, 2, 3]
    raises(h5feed.DataError, "the sixth sample", lambda: next(batches))
    assert next(batches)["_index"].tolist() == [8, 9, 10, 11]
    if sys.argv[2].startswith("tcp"):
        raises(h5feed.AuthError, "token", lambda: connect("rows", token="x" * 64))


if __name__ == "__main__":
    check, address, path = sys.argv[1:]
    assert h5feed.__file__.startswith(os.environ["PYTHONPATH"].split(os.pathsep)[0])
    with h5py.File(path, locking=False) as oracle:
        globals()[check](lambda name, **options: h5feed.connect(name, address, **options), oracle)
