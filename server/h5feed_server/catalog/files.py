"""Finds a dataset's files, and notices when one is no longer what was catalogued."""

import glob
import os
import resource
import stat
from collections.abc import Sequence
from pathlib import Path

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable, quoted
from h5feed_server.catalog.names import natural

Stamp = tuple[int, int, int]
"""Inode, size and time of the last write."""


def find_files(patterns: Sequence[str], folder: Path) -> list[str]:
    found: list[str] = []
    for pattern in patterns:
        expanded = os.path.expanduser(pattern)
        # A name such as "scan[1].h5" means itself, where there is such a file.
        if os.path.lexists(folder / expanded) or not glob.has_magic(expanded):
            found.append(str(folder / expanded))
            continue
        names = glob.glob(expanded, root_dir=folder, recursive=True)
        paths = [str(folder / name) for name in sorted(set(names), key=natural)]
        if not (paths := [path for path in paths if not os.path.isdir(path)]):
            raise ConfigError(
                f"no file matches {quoted(pattern)} from {printable(folder)}; check the pattern"
            )
        found += paths
    return found


def absolute(name: str) -> str:
    """As `abspath`, except that after a symbolic link to a folder ".." is its target's parent."""
    path = str(Path(name).absolute())
    short = os.path.normpath(path)
    if short == path:
        return path
    folder, given = os.path.dirname(short), os.path.dirname(path)
    return short if os.path.realpath(folder) == os.path.realpath(given) else path


def handle_allowance() -> int:
    """The files that one kind of handle may keep open. Transforms need some too."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_ino, status.st_size, status.st_mtime_ns


def first_stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError as error:
        hint = "separate folders with /" if "\\" in path else "check the path"
        raise ConfigError(f"cannot open {printable(path)}: {error.strerror}; {hint}") from None
    if not stat.S_ISREG(status.st_mode):
        raise ConfigError(
            f'{printable(path)} is not a file; name the files themselves, as in "folder/*.h5"'
        )
    return stamp_of(status)


def change(path: str, stamp: Stamp) -> str | None:
    """What has happened to the file since the stamp was taken, if anything."""
    try:
        now = stamp_of(os.stat(path))
    except OSError as error:
        return f"can no longer be opened ({error.strerror})"
    if now == stamp:
        return None
    if now[0] != stamp[0]:
        return "was replaced"
    return "was cut short" if now[1] < stamp[1] else "was changed"
