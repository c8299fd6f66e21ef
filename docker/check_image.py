"""What check-image runs in its containers: `write` makes the data, `cold` and `warm` read it."""

import importlib
import io
import json
import subprocess
import sys
import time
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

import h5feed

SAMPLES = 512
VALUES = np.arange(SAMPLES * 4096, dtype=np.int32).reshape(SAMPLES, 4096)
PIXELS = np.random.default_rng(0).integers(256, size=(SAMPLES, 8, 8, 3), dtype=np.uint8)
CONFIG = """
server = { workers = 2, memory = "512MiB" }

[datasets.train]
files = "train.h5"
fields = { x = "x", image = { path = "png", decode = "image" } }
"""


def write():
    with h5py.File("/data/train.h5", "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(64, 4096), compression="gzip")
        encoded = file.create_dataset("png", (SAMPLES,), h5py.vlen_dtype(np.uint8))
        for index, pixels in enumerate(PIXELS):
            Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
            encoded[index] = np.frombuffer(png.getvalue(), np.uint8)
    Path("/data/feed.toml").write_text(CONFIG)
    for path in Path("/data").iterdir():
        path.chmod(0o644)  # The daemon is another user.


def wait_for(condition, failure):
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(failure)
        time.sleep(0.2)


def status():
    """The daemon's status, which is empty until the daemon answers."""
    done = subprocess.run(["h5feed", "status", "--json"], capture_output=True, text=True)
    return json.loads(done.stdout or "{}")


def read(warm):
    wait_for(lambda: status().get("ready"), "The daemon did not get ready.")
    seen = []
    with h5feed.connect("train") as dataset:
        for batch in h5feed.Loader(dataset, 32, shuffle=True, meta=True):
            np.testing.assert_array_equal(batch["x"], VALUES[batch["_index"]])
            np.testing.assert_array_equal(batch["image"], PIXELS[batch["_index"]])
            seen += batch["_index"].tolist()
    np.testing.assert_array_equal(sorted(seen), range(SAMPLES))
    print(f"Each of {len(seen)} samples came once, with the right values and pixels.")
    if warm:
        wait_for(lambda: status()["cache"]["disk_hits"], "No block came from the cache volume.")
        print("The new daemon found its blocks in the cache volume.")


if sys.argv[1] == "write":
    # The containers have no network, so the `remote` extra can only be imported.
    for module in ("requests", "s3fs"):
        importlib.import_module(module)
    write()
else:
    read(warm=sys.argv[1] == "warm")
