"""Tells which files lie on a mount, where each read is a request to a server or a program."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from h5feed_server.store.versions import FileVersion

_REMOTE = re.compile(r"fuse(\..*)?|nfs.*|lustre|gpfs|beegfs|ceph|cifs|smb.*|wekafs|panfs|9p")


def any_on_a_mount(files: Iterable[FileVersion]) -> bool:
    devices = {file.device for file in files if not file.url}
    try:
        lines = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    return any(
        os.makedev(*map(int, line.split()[2].split(":"))) in devices
        for line in lines
        if _REMOTE.fullmatch(line.partition(" - ")[2].split()[0])
    )
