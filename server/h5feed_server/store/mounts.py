"""Tells what kind of file system a file lies on."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from h5feed_server.store.versions import FileVersion

_REMOTE = re.compile(r"fuse(\..*)?|nfs.*|lustre|gpfs|beegfs|ceph|cifs|smb.*|wekafs|panfs|9p")


def any_on_a_mount(files: Iterable[FileVersion]) -> bool:
    """There each read is a request to a server or a program."""
    devices = {file.device for file in files if not file.url}
    return any(map(_REMOTE.fullmatch, _file_systems(devices)))


def is_in_memory(folder: str) -> bool:
    return not {"tmpfs", "ramfs"}.isdisjoint(_file_systems({os.stat(folder).st_dev}))


def _file_systems(devices: set[int]) -> list[str]:
    try:
        lines = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return []
    return [
        line.partition(" - ")[2].split()[0]
        for line in lines
        if os.makedev(*map(int, line.split()[2].split(":"))) in devices
    ]
