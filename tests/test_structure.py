"""The rules of the architecture page that can be checked by reading or by counting."""

import ast
import collections
import functools
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest

from tests.data.inprocess import planned
from tests.schedule.simulation import World

ROOT = Path(__file__).resolve().parents[1]
SERVER = ROOT / "server" / "h5feed_server"
LAYERS = {
    "h5feed_server": "config kernels store index formats catalog plan cache read pipeline workers "
    "schedule daemon tools",
    "h5feed": "_net _order _dataset _loader",
}
"""From the lowest up."""
SERVING = LAYERS["h5feed_server"].split()[3:-1]
OPENERS = {"open", "os.open", "h5py.File", "h5py.h5f.open", "np.memmap", "np.fromfile", "np.load"}
OPEN_NO_DATA = {
    "cache/disk.py",
    "cache/files.py",
    "daemon/access.py",
    "daemon/claim.py",
    "index/saved.py",
    "pipeline/file_reads.py",
    "pipeline/ledger.py",
}
"""These open the cache's files, a token, a lock and the files that a user's function reads."""


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text())))


def nodes(kind, *folders):
    for path in sorted(path for folder in folders for path in folder.rglob("*.py")):
        for node in nodes_of(path):
            if isinstance(node, kind):
                yield path, node


@pytest.mark.parametrize("package", [SERVER, ROOT / "client" / "h5feed"], ids=LAYERS)
def test_no_folder_imports_a_higher_one(package):
    layers, upward = LAYERS[package.name].split(), []
    assert {path.parent.name for path in package.glob("*/__init__.py")} - {"_writer"} == {*layers}
    for path, node in nodes(ast.ImportFrom, *(package / layer for layer in layers)):
        own = layers.index(path.relative_to(package).parts[0])
        for name in node.names:
            root, folder, *_ = f"{node.module}.{name.name}".split(".")
            if root == package.name and folder in layers[own + 1 :]:
                upward.append((str(path.relative_to(package)), node.module))
    assert not upward


def test_only_the_store_opens_data_files_for_serving():
    calls = nodes(ast.Call, *(SERVER / name for name in SERVING))
    opening = {
        str(path.relative_to(SERVER)) for path, call in calls if ast.unparse(call.func) in OPENERS
    }
    assert opening and opening <= OPEN_NO_DATA


def test_every_class_has_a_docstring_and_a_name_of_its_own():
    classes = list(nodes(ast.ClassDef, ROOT / "client", ROOT / "protocol", ROOT / "server"))
    assert not [(path.name, one.name) for path, one in classes if not ast.get_docstring(one)]
    # The frameworks' loaders are public, and are named after the one that they stand in for.
    counts = collections.Counter(one.name for _, one in classes if one.name != "Loader")
    assert not [name for name, count in counts.items() if count > 1]


def dispatcher_work(path, items):
    """The calls that the server makes for some batches, and the largest array among them."""
    with h5py.File(path, "w") as file:
        for n in range(items):
            x = file.create_dataset(str(n), data=np.zeros(3 + n % 5), compression="gzip")
            x.attrs["label"] = "ab"[n % 2]
    fields = {"x": ".", "label": {"attr": "label"}}
    world = World(1 << 30)
    trainer = world.add(planned(path, items="/*", sample="item", fields=fields), 4, epochs=9)
    warm, calls, largest = trainer.left - 20, 0, 0
    world.run(lambda: trainer.left <= warm)
    scheduler, depth = type(world.scheduler).__module__, 0

    def count(frame, event, _):
        nonlocal calls, largest, depth, base
        entering = frame.f_globals["__name__"] == scheduler
        if event == "call" and entering:
            if not depth:
                tracemalloc.reset_peak()
                base = tracemalloc.get_traced_memory()[0]
            depth += 1
        elif event == "return" and entering:
            depth -= 1
            largest = max(largest, tracemalloc.get_traced_memory()[1] - base)
        calls += bool(depth)

    base = 0
    tracemalloc.start()
    sys.setprofile(count)
    try:
        world.run(lambda: trainer.left <= warm - 30)
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return calls, largest


@pytest.mark.slow
def test_the_dispatchers_work_for_a_request_does_not_grow_with_the_dataset(tmp_path):
    few, many = (dispatcher_work(tmp_path / f"{n}.h5", n) for n in (1000, 8000))
    assert 0 < many[0] < 1.5 * few[0]
    assert many[1] < few[1] + 8 * 7000 // 2
