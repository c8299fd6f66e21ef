"""The results file: JSON that maps each case to its latest figures and where they were taken."""

import dataclasses
import datetime
import importlib.metadata
import json
import os
import platform
from pathlib import Path
from typing import Any

import h5py
import psutil

from benchmarks.harness import Bench, Figure

PACKAGES = (
    "h5feed",
    "h5py",
    "numpy",
    "pyzmq",
    "imagecodecs",
    "annbatch",
    "h5coro-hidefix",
    "torch",
    "grain",
    "spdl",
    "tensorsocket",
    "fsspec",
    "litdata",
    "anndata",
    "scdataset",
    "pillow",
    "opencv-python-headless",
    "simplejpeg",
)


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return (
        f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB of memory, "
        f"Linux {platform.release().partition('-')[0]}"
    )


def versions() -> dict[str, str]:
    installed = {found.name.lower(): found.version for found in importlib.metadata.distributions()}
    packages = {name: installed[name] for name in PACKAGES if name in installed}
    return {"Python": platform.python_version(), "HDF5": h5py.version.hdf5_version} | packages


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def record(path: Path, name: str, title: str, bench: Bench, figures: list[Figure]) -> None:
    """Replace this case's entry, or the figures of the rows that ran, and keep the others."""
    entries, earlier = load(path), []
    if bench.rows and name in entries and entries[name]["scale"] == bench.scale:
        earlier = entries[name]["figures"]
    latest = {figure["name"]: figure for figure in [*earlier, *map(dataclasses.asdict, figures)]}
    entry = {
        "title": title,
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(),
        "versions": versions(),
        "scale": bench.scale,
        "runs": bench.runs,
        "figures": list(latest.values()),
    }
    path.write_text(json.dumps(entries | {name: entry}, indent=1, ensure_ascii=False) + "\n")
