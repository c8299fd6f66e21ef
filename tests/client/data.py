"""Small datasets whose values tell which sample they belong to."""

import h5py
import numpy as np

ROWS, HOSTILE, CROPS = 100, 960, 60
BAD_SAMPLE = 13

TRANSFORMS = f"""
import contextlib, os, time

def noise(sample, rng):
    return sample | {{"noise": rng.integers(2**62)}}

def picky(sample, rng):
    if sample["_index"] == {BAD_SAMPLE}:
        raise RuntimeError("unlucky")
    return sample

def gated(sample, rng, gate):
    with contextlib.suppress(FileNotFoundError), open(gate) as file:
        while sample["_index"] == 4 and os.fstat(file.fileno()).st_nlink:
            time.sleep(0.01)
    return sample
"""


def values(index, width):
    return (np.asarray(index)[..., None] * width + np.arange(width)).astype("i4")


def write_rows(path, count=ROWS, width=4096, first=0, **storage):
    """At the default width, a batch of four or more is a view of shared memory."""
    with h5py.File(path, "w") as file:
        file["y"] = labels = first + np.arange(count)
        file.create_dataset("x", data=values(labels, width), **storage)
    return path


def write_hostile(path, width=1024):
    """Blocks of ten rows, each in eight chunks."""
    return write_rows(path, HOSTILE, width, chunks=(10, width // 8), compression="gzip")


def labels(batch):
    """The samples of a batch, once its values have been checked against them."""
    assert np.array_equal(batch["x"], values(batch["y"], batch["x"].shape[-1]))
    return batch["y"].tolist()


def order(batches):
    return [label for batch in batches for label in labels(batch)]


def records(batches):
    """The samples that are no repeats, for comparing runs. `x` is checked and left out."""
    return [
        {name: column[at].tolist() for name, column in batch.items() if name != "x"}
        for batch in batches
        if "x" not in batch or labels(batch)
        for at in np.flatnonzero(batch["_valid"])
    ]


def write_all(folder):
    """Returns the datasets' tables."""
    (folder / "transforms.py").write_text(TRANSFORMS)
    write_rows(folder / "rows.h5")
    write_rows(folder / "tiny.h5", 3)
    write_rows(folder / "narrow.h5", width=4)
    write_hostile(folder / "hostile.h5")
    write_hostile(folder / "copy.h5")
    with h5py.File(folder / "volumes.h5", "w") as file:
        for number in range(6):
            file[f"scan_{number}/v"] = 10_000 * number + np.arange(1600).reshape(40, 40)
    with h5py.File(folder / "kinds.h5", "w") as file:
        file["odd"] = np.arange(30 * 3001).reshape(30, 3001).astype("u1")
        file["big"] = np.arange(30 * 400).reshape(30, 20, 20).astype(">f8")
        file["pair"] = np.array([(at, at / 2) for at in range(30)], [("a", "u1"), ("b", "f4")])
        file["text"] = np.array([f"é{at}" for at in range(30)], h5py.string_dtype())
        ragged = file.create_dataset("ragged", (30,), h5py.vlen_dtype("i2"))
        for at in range(30):
            ragged[at] = np.arange(at)
    hostile = {"files": "hostile.h5", "shuffle_buffer": "640KiB"}
    gate = {"gate": str(folder / "gate")}
    return {
        "rows": {"files": "rows.h5"},
        "tiny": {"files": "tiny.h5"},
        "kinds": {"files": "kinds.h5"},
        "hostile": hostile,
        "copy": hostile | {"files": "copy.h5"},
        "wider": hostile | {"shuffle_buffer": "1280KiB"},
        "whole": {"files": "hostile.h5"},
        "cramped": hostile | {"shuffle_buffer": "80KiB"},
        "noisy": {"files": "narrow.h5", "transform": "transforms:noise"},
        "picky": {"files": "narrow.h5", "transform": "transforms:picky"},
        "gated": {"files": "narrow.h5", "transform": "transforms:gated", "transform_args": gate},
        "crops": {
            "files": "volumes.h5",
            "items": "/scan_*",
            "sample": "item",
            "crop": [4, 4],
            "crops_per_sample": 10,
        },
    }
