import os
import re
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

MANUAL = Path(__file__).parents[2] / "docs" / "writing.md"


def write_what_the_reader_has():
    with h5py.File("climate.h5", "w") as file:
        file.create_dataset("x", (200, 32, 32), "f4", chunks=(100, 4, 4), compression="gzip")
    with h5py.File("scans.h5", "w") as file:
        for index in range(20):
            file.create_dataset(f"scan_{index}", data=np.ones((16, 16))).attrs["label"] = index
    np.save("images", np.zeros((50, 8, 8)))
    np.save("labels", np.zeros(50))
    for name in "cat", "dog":
        os.makedirs(f"photos/{name}")
        for width in 70, 90:
            Image.new("RGB", (width, 80)).save(f"photos/{name}/{width}.jpg")
    Path("photos/README.txt").touch()


def test_the_examples_run_and_print_what_the_manual_shows(pack):
    write_what_the_reader_has()
    names, commands = {}, 0
    for language, text in re.findall(r"```(\w+)\n(.*?)```", MANUAL.read_text(), re.DOTALL):
        first, *rest = text.splitlines()
        if language == "python":
            exec(text, names)
        elif language == "toml":
            Path(first.removeprefix("# ")).write_text(text)
        else:
            printed = pack(*first.removeprefix("$ h5feed pack ").split())
            assert [line for line in rest if line.removesuffix("…") not in printed] == []
            commands += 1
    assert commands == 5
    with h5py.File("train.h5") as train, h5py.File("splits.h5") as splits:
        assert (len(train["image"]), len(splits["test/x"])) == (100, 32)
