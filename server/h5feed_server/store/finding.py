"""Turns the paths, URLs and globs of a config into files, and those into their versions."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable, quoted
from h5feed_server.names import natural
from h5feed_server.store import local, services
from h5feed_server.store.overlap import overlapped
from h5feed_server.store.versions import FileVersion, is_url


def find_files(patterns: Sequence[str], folder: Path) -> list[str]:
    """The paths and URLs that the patterns stand for. A URL may hold a secret."""
    found: list[str] = []
    for pattern in patterns:
        found += services.matching(pattern) if is_url(pattern) else _matching(pattern, folder)
    return found


def version_of(location: str) -> FileVersion:
    """Raises ConfigError where there is no such file."""
    return services.version_of(location) if is_url(location) else local.version_of(location)


def versions_of(locations: Sequence[str]) -> list[FileVersion]:
    return overlapped(version_of, locations)


def absolute(name: str) -> str:
    """As `abspath`, except that after a symbolic link to a folder ".." is its target's parent."""
    path = str(Path(name).absolute())
    short = os.path.normpath(path)
    if short == path:
        return path
    folder, given = os.path.dirname(short), os.path.dirname(path)
    return short if os.path.realpath(folder) == os.path.realpath(given) else path


def _matching(pattern: str, folder: Path) -> list[str]:
    expanded = os.path.expanduser(pattern)
    # A name such as "scan[1].h5" means itself, where there is such a file.
    if os.path.lexists(folder / expanded) or not glob.has_magic(expanded):
        return [str(folder / expanded)]
    names = glob.glob(expanded, root_dir=folder, recursive=True)
    paths = [str(folder / name) for name in sorted(set(names), key=natural)]
    if not (paths := [path for path in paths if not os.path.isdir(path)]):
        raise ConfigError(
            f"no file matches {quoted(pattern)} from {printable(folder)}; check the pattern"
        )
    return paths
