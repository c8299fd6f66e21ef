"""Data that is not one stack of rows: many datasets, many files, episodes. Made on first use."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.data import fill_deflated, values
from benchmarks.harness import Bench

GROUP = "items"
GRID = (2, 32, 32, 32, 32, 32)
ROWS_PER_SHARD = 4
EPISODE_FIELDS = {"x": (32,), "action": (7,), "reward": (), "done": ()}
TRACK = np.dtype([(f"c{n}", ("f4", "f2", "u1", "i4")[n % 4]) for n in range(24)])


def _file(bench: Bench, name: str, count: int, fill: Callable[[h5py.Group, int], None]) -> Path:
    """A file whose group `GROUP` holds `count` items."""

    def make(path: Path) -> None:
        with h5py.File(path, "w") as file:
            group = file.create_group(GROUP)
            for number in range(count):
                fill(group, number)

    return bench.made(f"{name}-{count}.h5", make)


def _folder(bench: Bench, name: str, count: int, fill: Callable[[h5py.File, int], None]) -> Path:
    def make(path: Path) -> None:
        path.mkdir()
        for number in range(count):
            with h5py.File(path / f"{number:05}.h5", "w") as file:
                fill(file, number)

    return bench.made(f"{name}-{count}", make)


def image_items(bench: Bench, count: int) -> Path:
    def fill(group: h5py.Group, number: int) -> None:
        group[str(number)] = values(number, (256, 256, 3), "u1")

    return _file(bench, "image-items", count, fill)


def traces(bench: Bench, count: int) -> Path:
    trace = values(0, (16,), "f4")
    space = h5py.h5s.create_simple(trace.shape)

    def fill(group: h5py.Group, number: int) -> None:
        # The low-level calls are several times quicker, which tells at a million datasets.
        array = h5py.h5d.create(group.id, b"%d" % number, h5py.h5t.NATIVE_FLOAT, space)
        array.write(space, space, trace)

    return _file(bench, "traces", count, fill)


def episodes(bench: Bench, count: int) -> Path:
    def fill(group: h5py.Group, number: int) -> None:
        steps = 100 + number * 37 % 200
        for field, shape in EPISODE_FIELDS.items():
            group[f"{number}/{field}"] = values(number, (steps, *shape), "f4")

    return _file(bench, "episodes", count, fill)


def joined_episodes(bench: Bench, count: int) -> Path:
    """The steps of `episodes`, with one array for each field and the episodes' `ends`."""

    def make(path: Path) -> None:
        with h5py.File(episodes(bench, count)) as source, h5py.File(path, "w") as file:
            groups = [source[f"{GROUP}/{number}"] for number in range(count)]
            for field in EPISODE_FIELDS:
                file[field] = np.concatenate([group[field][()] for group in groups])
            file["ends"] = np.cumsum([len(group["x"]) for group in groups])

    return bench.made(f"joined-episodes-{count}.h5", make)


def short_segments(bench: Bench, count: int) -> Path:
    def make(path: Path) -> None:
        with h5py.File(path, "w") as file:
            file["ends"] = ends = np.cumsum(5 + np.arange(count) % 7)
            file["x"] = values(0, (ends[-1], 4), "u1")

    return bench.made(f"short-segments-{count}.h5", make)


def masked_images(bench: Bench, count: int) -> Path:
    """Each image and its mask, by two paths: in a group together, and in `images` and `masks`."""

    def fill(group: h5py.Group, number: int) -> None:
        for name, folder, shape in (("x", "images", (128, 128, 3)), ("mask", "masks", (128, 128))):
            group[f"{number}/{name}"] = values(number, shape, "u1")
            group.file[f"{folder}/{number}"] = group[f"{number}/{name}"]

    return _file(bench, "masked-images", count, fill)


def tracks(bench: Bench, count: int) -> Path:
    """Jets of 40 tracks each, as compounds of 24 columns in mixed types."""

    def make(path: Path) -> None:
        table = np.empty((count, 40), TRACK)
        for number, name in enumerate(TRACK.names):
            table[name] = values(number, table.shape, "u1")
        with h5py.File(path, "w") as file:
            file["tracks"] = table

    return bench.made(f"tracks-{count}.h5", make)


def labels_csv(bench: Bench, count: int) -> Path:
    """A line for each of the `traces`, in another order."""

    def make(path: Path) -> None:
        order = np.random.default_rng(0).permutation(count)
        path.write_text("id,label\n" + "".join(f"{one},{one % 10}\n" for one in order))

    return bench.made(f"labels-{count}.csv", make)


def grids(bench: Bench, count: int) -> Path:
    def fill(file: h5py.File, number: int) -> None:
        grid = values(number, GRID, "f4")
        for item in range(4):
            file[f"{GROUP}/{item}"] = grid

    return _folder(bench, "grids", count, fill)


def volumes(bench: Bench, count: int, gzip: bool) -> Path:
    shape = (128, 128, 128)

    def fill(file: h5py.File, number: int) -> None:
        if gzip:
            fill_deflated(file.create_dataset("x", shape, "f4", chunks=(32,) * 3, compression=4))
        else:
            file["x"] = values(number, shape, "f4")

    return _folder(bench, "gzip-volumes" if gzip else "volumes", count, fill)


def shards(bench: Bench, count: int) -> Path:
    def fill(file: h5py.File, number: int) -> None:
        file["x"] = values(number, (ROWS_PER_SHARD, 256), "f4")
        file["y"] = number * ROWS_PER_SHARD + np.arange(ROWS_PER_SHARD)

    return _folder(bench, "shards", count, fill)


def files(path: Path) -> Path:
    """What a config's `files` says for this file or folder."""
    return path / "*.h5" if path.is_dir() else path


def item_config(path: Path) -> dict[str, Any]:
    """Serve each dataset in `GROUP` as one sample."""
    return {"files": files(path), "items": f"/{GROUP}/*", "sample": "item", "fields": {"x": "."}}
