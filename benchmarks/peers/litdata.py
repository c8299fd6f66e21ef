"""LitData: the file is converted to its format, and the copy is streamed from the HTTP server.

LitData reads no `http` URLs, so it fetches with its S3 client, whose plain requests that server
answers. It has code that calls its makers' services and looks for updates. So both steps run in a
network namespace that has nothing but loopback, with a server of their own.
"""

import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from benchmarks.daemon import WORKERS
from benchmarks.harness import Bench, timed
from benchmarks.trainer import early_rate
from tests.storage.servers import HttpServer, s3_environment

ISOLATED = [
    "unshare",
    "--map-root-user",
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
BUCKET = "bucket"
PIECE = 8 << 20
SECONDS = "seconds.json"


def why_not() -> str | None:
    """Why this peer cannot run here, or None."""
    if not all(map(importlib.util.find_spec, ["litdata", "zstd"])):
        return "LitData and zstd are not installed"
    if not shutil.which("unshare") or subprocess.call([*ISOLATED, "true"]):
        return "LitData is run only in a network namespace, which needs unshare and iproute2"
    return None


def converted(bench: Bench, path: Path, compressed: bool) -> tuple[Path, float]:
    """The folder of the copy, and the seconds that it took to make when it was made."""

    def make(folder: Path) -> None:
        seconds = _isolated(bench, "convert", path, folder / BUCKET / "copy", compressed)
        (folder / SECONDS).write_text(json.dumps(seconds))

    folder = bench.made(f"litdata-{path.stem}", make)
    return folder, json.loads((folder / SECONDS).read_text())


def rate(
    bench: Bench,
    folder: Path,
    link: dict[str, float],
    batch_size: int,
    workers: int,
    seconds: float,
) -> float:
    """Samples a second in a first, shuffled epoch, for at most `seconds`, start-up included."""
    return _isolated(bench, "stream", folder, link, batch_size, workers, seconds)


def _isolated(bench: Bench, step: str, *arguments: object) -> float:
    with tempfile.TemporaryDirectory(dir=bench.data) as scratch:
        command = [sys.executable, "-m", __name__, step, json.dumps(arguments, default=str)]
        env = os.environ | {"HOME": scratch, "LITDATA_DISABLE_VERSION_CHECK": "1"}
        env["DATA_OPTIMIZER_CACHE_FOLDER"] = f"{scratch}/chunks"
        env["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = f"{scratch}/data"
        root = Path(__file__).parents[2]
        done = subprocess.run(
            [*ISOLATED, *command], cwd=root, env=env, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"LitData failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(scratch, "result").read_text())


def _samples(path: str, rows: tuple[int, int]) -> Iterator[dict[str, Any]]:
    with h5py.File(path) as file:
        for x, y in zip(file["x"][slice(*rows)], file["y"][slice(*rows)].tolist(), strict=True):
            yield {"x": x, "y": y}


def _convert(path: str, target: str, compressed: bool) -> float:
    import litdata

    with h5py.File(path) as file:
        rows, step = len(file["x"]), max(1, PIECE // file["x"][0].nbytes)
    return timed(
        lambda: litdata.optimize(
            functools.partial(_samples, path),
            [(start, start + step) for start in range(0, rows, step)],
            target,
            chunk_bytes="16MB",
            compression="zstd" if compressed else None,
            num_workers=WORKERS,
            start_method="fork",
        )
    )


def _stream(
    folder: str, link: dict[str, float], batch_size: int, workers: int, seconds: float
) -> float:
    with HttpServer(folder, process=True, **link) as server:
        environment = s3_environment(server.address)
        os.environ.clear()
        os.environ.update(environment)
        import litdata
        from litdata.streaming import downloader

        # Its client takes a plain HTTP endpoint only with this option, for which it has no setting.
        downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
        cache = Path.home() / "cache"
        # By default it decodes 256 rows at a time, which some workers repeat for every other row.
        dataset = litdata.StreamingDataset(
            f"s3://{BUCKET}/copy", str(cache), shuffle=True, max_pre_download=4, batch_decode="all"
        )
        loader = litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=workers)
        # A clock that began at the first batch would miss the chunks that were fetched ahead.
        return early_rate(loader, seconds, workers)


if __name__ == "__main__":
    result = {"convert": _convert, "stream": _stream}[sys.argv[1]](*json.loads(sys.argv[2]))
    (Path.home() / "result").write_text(json.dumps(result))
