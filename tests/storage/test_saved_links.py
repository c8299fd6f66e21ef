"""A saved index is found by one file's version, so nothing in it may rest on another file."""

import h5py
import pytest

from h5feed_protocol.messages import Definition
from h5feed_server.catalog.build import build_catalog
from h5feed_server.catalog.identity import identify
from h5feed_server.config.load import defined
from h5feed_server.index.indexer import Indexer, IndexStorage
from h5feed_server.store.cache_folder import CacheFolder

ITEMS = {"items": ["/own", "/linked/a"], "sample": "item"}
CHANGES = {
    "an attribute": (
        ITEMS | {"fields": {"n": {"attr": "n"}}},
        lambda f: f["a"].attrs.create("n", 9),
    ),
    "an item": ({"items": "/linked/*", "fields": ["x"]}, lambda f: f.copy("a", "b")),
    "an inferred field": ({"items": "/linked/a"}, lambda f: f.copy("a/x", "a/y")),
    "an array with a default": (
        ITEMS | {"fields": {"y": {"path": "y", "default": 0}}},
        lambda f: f.copy("a/x", "a/y"),
    ),
    "an array whose item was skipped": (
        ITEMS | {"fields": ["y"], "missing": "skip"},
        lambda f: f.copy("a/x", "a/y"),
    ),
}


@pytest.mark.parametrize(("keys", "change"), CHANGES.values(), ids=CHANGES)
def test_what_changes_behind_an_external_link_is_seen(tmp_path, keys, change):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["a/x"] = [1, 2]
        file["a"].attrs["n"] = 1
    with h5py.File(tmp_path / "main.h5", "w") as file:
        file["own/y"], file["linked"] = [3, 4], h5py.ExternalLink("other.h5", "/")
        file["own"].attrs["n"] = 0
    dataset = defined(Definition({"files": "main.h5", **keys}, str(tmp_path)))
    storage = IndexStorage(CacheFolder(tmp_path / "cache"))
    before = build_catalog(dataset, Indexer(storage=storage))
    with h5py.File(tmp_path / "other.h5", "a") as file:
        change(file)
    after = build_catalog(dataset, Indexer(storage=storage))
    assert identify(after) == identify(build_catalog(dataset)) != identify(before)
