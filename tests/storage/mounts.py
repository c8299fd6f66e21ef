"""A slow shared file system on one machine: a read-only FUSE mount of a local folder.

The file system runs in a process of its own, which unmounts it if its parent dies.
"""

import contextlib
import ctypes.util
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.storage.servers import Counts, Subprocess, Throttle, answer_calls, skip_for


@functools.cache
def why_no_mount():
    """Why no `Mount` can be made here, or None."""
    if not (importlib.util.find_spec("fuse") and ctypes.util.find_library("fuse")):
        return "a FUSE mount needs fusepy and libfuse2"
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        return "a FUSE mount needs access to /dev/fuse"
    if os.geteuid() and not shutil.which("fusermount"):
        return "a FUSE mount needs root or fusermount"
    return None


class Mount(contextlib.AbstractContextManager):
    """`folder`, seen at the new folder `path`. The test is skipped where FUSE is missing.

    `latency` is in seconds for each stat, listing, open and read, and `bandwidth` in bytes a second
    over all reads. `direct_io` bypasses the page cache, and makes shared mappings fail. With
    `drifting`, every open gives all files new inode numbers. As by FUSE's default, an open drops
    the file's cached pages, unless `keep_cache` is set.
    """

    def __init__(
        self,
        folder,
        *,
        latency=0,
        bandwidth=None,
        direct_io=False,
        drifting=False,
        keep_cache=False,
    ):
        skip_for(why_no_mount())
        self.folder, self.path = Path(folder).resolve(), Path(tempfile.mkdtemp(prefix="h5mount-"))
        options = {"direct_io": direct_io, "kernel_cache": keep_cache}
        if drifting:
            options["attr_timeout"] = (
                0  # The kernel would otherwise hide a new number for a second.
            )
        arguments = self.folder, latency, bandwidth, drifting
        self._server = Subprocess(__name__, self.path, options, *arguments)
        deadline = time.monotonic() + 30
        while not os.path.ismount(self.path):
            if self._server.process.poll() is not None or time.monotonic() > deadline:
                self.close()
                raise RuntimeError(f"{self.folder} could not be mounted; the error is above")
            time.sleep(0.01)
        self.reset()

    def __exit__(self, *_):
        self.close()

    def close(self):
        _unmount(self.path)
        self._server.close()
        self.path.rmdir()

    def counts(self):
        return Counts(*self._server.call("counts"))

    def reset(self):
        """Forgets the counts so far."""
        self._server.call("reset")

    def drift(self):
        """Gives all files new inode numbers, which show at once only under `drifting`."""
        self._server.call("drift")


def _unmount(path):
    """Detaches the mount even if files are still open on it."""
    command = ["fusermount", "-uz"] if os.geteuid() else ["umount", "--lazy", "--no-canonicalize"]
    subprocess.run([*command, path], capture_output=True)


class _FileSystem:
    """The operations that fusepy calls, from many threads."""

    use_ns = True

    def __init__(self, folder, latency, bandwidth, drifting):
        self._folder, self._drifting = folder, drifting
        self._throttle = Throttle(latency, bandwidth)
        self.counts, self.reset = self._throttle.counts, self._throttle.reset
        self._generation = 0

    def __call__(self, operation, path, *arguments):
        return getattr(self, operation)(self._folder + (path or ""), *arguments)

    def drift(self):
        self._generation += 1

    def getattr(self, path, _):
        with self._throttle.request():
            stat = os.stat(path)
        kept = ("st_mode", "st_nlink", "st_uid", "st_gid", "st_size", "st_blocks")
        times = ("st_atime", "st_mtime", "st_ctime")
        return {
            "st_ino": stat.st_ino + (self._generation << 40),
            **{name: getattr(stat, name) for name in kept},
            **{name: getattr(stat, f"{name}_ns") for name in times},
        }

    def readdir(self, path, _):
        with self._throttle.request():
            return [".", "..", *os.listdir(path)]

    def open(self, path, _):
        if self._drifting:
            self.drift()
        with self._throttle.request():
            return os.open(path, os.O_RDONLY)

    def read(self, _, size, offset, descriptor):
        with self._throttle.request():
            data = os.pread(descriptor, size, offset)
            self._throttle.carry(len(data))
            return data

    def release(self, _, descriptor):
        os.close(descriptor)


def _main(path, options, *arguments):
    import fuse

    files = _FileSystem(*arguments)

    def obey():
        answer_calls(files)
        _unmount(path)
        os._exit(0)

    threading.Thread(target=obey, daemon=True).start()
    chosen = {name: value for name, value in options.items() if value is not False}
    fuse.FUSE(files, path, foreground=True, ro=True, use_ino=True, fsname="h5mount", **chosen)


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
