"""Records plans, orders and saved states through the public API alone.

Run as a script under the released code, it wrote `recorded.json`. A new case is recorded the same
way, and those that are there must come out unchanged:

    python -m tests.released.recording
"""

import hashlib
import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import h5feed
from tests.released.release import environment, extract

RECORDED = Path(__file__).with_name("recorded.json")
SEED, BATCH, WIDTH = 20261226, 16, 1024


def write_files(folder):
    def array(group, name, shape, chunks=None, compression="gzip"):
        values = (np.arange(np.prod(shape)) % 32749).astype("i4").reshape(shape)
        compression = compression if chunks else None
        return group.create_dataset(name, data=values, chunks=chunks, compression=compression)

    with h5py.File(folder / "rows.h5", "w") as file:
        array(file, "plain", (203, WIDTH))
        array(file, "by_row", (203, WIDTH), (1, WIDTH))
        array(file, "by_two", (203, WIDTH), (2, WIDTH))
        array(file, "by_three", (203, WIDTH), (3, WIDTH))
        array(file, "by_eight", (203, WIDTH), (8, WIDTH))
        array(file, "tiles", (203, WIDTH), (25, 128))
        array(file, "lzf", (203, WIDTH), (10, WIDTH), "lzf")
        array(file, "unfiltered", (203, WIDTH), (25, 512), None)
        array(file, "scattered", (203, WIDTH), (25, 4), None)
        array(file, "columns", (WIDTH, 203), (WIDTH, 7))
        array(file, "label", (203,), (100,))
        file["text"] = np.array([f"row {row}" for row in range(203)], h5py.string_dtype())
        layout = h5py.VirtualLayout((203, WIDTH), "i4")
        layout[:] = h5py.VirtualSource(".", "by_eight", (203, WIDTH))
        file.create_virtual_dataset("virtual", layout)
    for number, (rows, height) in zip((1, 2, 10), ((70, 8), (33, 5), (90, 16)), strict=True):
        with h5py.File(folder / f"shard-{number}.h5", "w") as file:
            array(file, "x", (rows, WIDTH), (height, WIDTH))
    with h5py.File(folder / "episodes.h5", "w") as file:
        for number in range(12):
            steps = (2, 19, 31, 8)[number % 4] + number
            array(file, f"demo_{number}/state", (steps, WIDTH), (min(steps, 12), WIDTH))
            array(file, f"demo_{number}/action", (steps, 2))
    with h5py.File(folder / "volumes.h5", "w") as file:
        for number in range(6):
            array(file, f"plain/{number}", (16 + number, 20, 24))
            array(file, f"chunked/{number}", (16 + number, 20, 24), (8, 10, 12))
    with h5py.File(folder / "huge.h5", "w") as file:  # Never written, so it takes no space.
        for name, chunks in {"tall": (6563, 1, 16, 16), "flat": (64, 2, 128, 128)}.items():
            file.create_dataset(name, (210_000, 2, 128, 128), "f4", chunks=chunks, compression=1)


def rows(*fields, **keys):
    return {"files": "rows.h5", "fields": list(fields)} | keys


def volumes(group, **keys):
    return {"files": "volumes.h5", "items": f"/{group}/*", "sample": "item"} | keys


SMALL = {"shuffle_buffer": "256KiB"}
EPISODES = {"files": "episodes.h5", "items": "/demo_*"}
DATASETS = {
    "contiguous": rows("plain"),
    "a chunk a row": rows("by_row", **SMALL),
    "two rows a chunk": rows("by_two", **SMALL),
    "three rows a chunk": rows("by_three", **SMALL),
    "cached": rows("by_eight"),
    "shuffle windows": rows("by_eight", **SMALL),
    "one block a window": rows("by_eight", shuffle_buffer="1KiB"),
    "tiles": rows("tiles", **SMALL),
    "lzf": rows("lzf", **SMALL),
    "unfiltered chunks": rows("unfiltered", **SMALL),
    "scattered chunks": rows("scattered", **SMALL),
    "virtual": rows("virtual", **SMALL),
    "unlike chunks": rows("by_eight", "tiles", shuffle_buffer="512KiB"),
    "small chunked labels": rows("plain", "label", "text", shuffle_buffer="1KiB"),
    "rows last": rows(**SMALL) | {"fields": {"x": {"path": "columns", "axis": 1}}},
    "selected": rows(shuffle_buffer="64KiB") | {"fields": {"x": {"path": "tiles", "select": ":9"}}},
    "strided": rows("tiles", stride=3, **SMALL),
    "shards": {"files": "shard-*.h5", **SMALL},
    "episodes": EPISODES | SMALL,
    "windows": EPISODES | SMALL | {"window": 4, "stride": 2},
    "padded windows": EPISODES | SMALL | {"window": 3, "window_pad": [2, 1]},
    "items": EPISODES | {"sample": "item"},
    "crops of rows": rows("tiles", crop=[8], crops_per_sample=2, shuffle_buffer="256KiB"),
    "crops": volumes("plain", crop=[4, 5, 6], crops_per_sample=9),
    "cached crops": volumes("chunked", crop=[4, 4, 4], crops_per_sample=30),
    "crops in shuffle windows": volumes(
        "chunked", crop=[4, 4, 4], crops_per_sample=30, shuffle_buffer="100KiB"
    ),
    "crops of items above the buffer": volumes(
        "chunked", crop=[4, 4, 4], crops_per_sample=30, shuffle_buffer="16KiB"
    ),
    "a grid of crops": volumes("chunked", crop=[8, 8, 8], crop_stride=[8, 7, 8]),
    "transform": rows("plain", transform=lambda _, rng: {"x": rng.bit_generator.random_raw(2)}),
}
HUGE = {
    "tall chunks": {"files": "huge.h5", "fields": ["tall"], "shuffle_plan": "auto"},
    "flat chunks": {"files": "huge.h5", "fields": ["flat"]},
    "both chunks": {"files": "huge.h5", "shuffle_buffer": "8GiB"},
}
"""Only their plans are recorded, since reading would fill gigabytes."""

_EVERY_LOADER = {"contiguous", "cached", "shuffle windows", "padded windows", "cached crops"}


def loaders(name, length):
    """By name, the options of the loaders that are recorded for a dataset."""
    indices = [number * number % length for number in range(90)]
    weights = [number % 4 for number in range(length)]
    every = {
        "shuffled": {"shuffle": True},
        "in order": {},
        "rank 1 of 3": {"shuffle": True, "rank": 1, "world_size": 3},
        "rank 2 of 3, dropping": {"shuffle": True, "rank": 2, "world_size": 3, "drop_last": True},
        "indices": {"shuffle": True, "indices": indices},
        "weights": {"weights": weights},
        "weighted indices, rank 1 of 2": {
            "weights": weights,
            "indices": indices,
            "rank": 1,
            "world_size": 2,
        },
        "fixed epoch": {"shuffle": True, "fixed_epoch": 7},
    }
    return every if name in _EVERY_LOADER else {"shuffled": every["shuffled"]}


def opened(folder, keys):
    files = str(folder / keys["files"])
    return h5feed.open(**keys | {"files": files}, workers=1, memory="16GiB")


def loader_of(dataset, options):
    return h5feed.Loader(dataset, BATCH, seed=SEED, meta=True, **options)


def _as_bytes(values):
    if isinstance(values, list):
        return b",".join(map(_as_bytes, values))
    return values.encode() if isinstance(values, str) else values.tobytes()


def summary(batches):
    """The start of the order in the clear, and a digest of each column of all the batches."""
    batches, digests = list(batches), {}
    for name in sorted(batches[0]):
        column = b"|".join(_as_bytes(batch[name]) for batch in batches)
        digests[name] = hashlib.sha256(column).hexdigest()[:12]
    clear = {key: batches[0][key][:4].tolist() for key in ("_index", "_origin") if key in digests}
    return {"batches": len(batches), "first": clear, "digests": digests}


def two_passes(loader):
    return summary([*loader, *loader])


def record(dataset, options):
    """Two epochs from the start, a state from within epoch 3, and what follows that state."""
    with loader_of(dataset, options) as loader:
        epochs = two_passes(loader)
        loader.set_epoch(3)
        list(itertools.islice(loader, len(loader) // 2))
        state = loader.state_dict()
    state = json.loads(json.dumps(state))  # It is resumed as a checkpoint's file would hold it.
    return {"epochs": epochs, "state": state, "resumed": resumed(dataset, options, state)}


def resumed(dataset, options, state):
    with loader_of(dataset, options) as loader:
        loader.load_state_dict(state)
        return two_passes(loader)


def plan_of(dataset):
    with h5feed.Loader(dataset, shuffle=True) as loader:
        state = loader.state_dict()
    return state.get("plan") or state["plans"][0]


def _record_all(folder):
    write_files(folder)
    for name, keys in (DATASETS | HUGE).items():
        with opened(folder, keys) as dataset:
            yield f"{name}: plan", plan_of(dataset)
            for kind, options in loaders(name, len(dataset)).items() if name in DATASETS else ():
                yield f"{name}: {kind}", record(dataset, options)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", __spec__.name, scratch]
            subprocess.run(command, env=environment(extract(Path(scratch))), check=True)
    else:
        assert h5feed.__file__.startswith(sys.argv[1])
        entries = _record_all(Path(sys.argv[1]))
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
        RECORDED.write_text(f"{{\n{lines}\n}}\n")
