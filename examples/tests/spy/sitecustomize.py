"""On PYTHONPATH, this notes in the folder $SPY_NOTES what an unchanged example gets, and whence."""

import json
import os
import zlib
from pathlib import Path

import psutil

import h5feed

plain_iter = h5feed.Loader.__iter__


def noting_iter(loader):
    folder = Path(os.environ["SPY_NOTES"])
    rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))
    commands = [" ".join(one.info["cmdline"] or []) for one in psutil.process_iter(["cmdline"])]
    servers = sum(os.environ["H5FEED_RUNTIME_DIR"] in command for command in commands)
    (folder / f"{rank}.servers").write_text(str(servers))

    def note(batch):
        # The example for Hugging Face's Trainer has renamed and scaled its images.
        images = batch["images"] if "images" in batch else ((batch["pixel_values"] + 1) * 128).int()
        images = [zlib.crc32(bytes(image.flatten().tolist())) for image in images]
        with (folder / f"{rank}.batches").open("a") as notes:
            print(json.dumps(images), file=notes)
        if batches._attendance and batches._attendance._taken:
            (folder / f"{rank}.met").touch()
        return batch

    batches = plain_iter(loader)
    return map(note, batches)


h5feed.Loader.__iter__ = noting_iter
