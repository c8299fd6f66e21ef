"""Turns the paths, URLs and globs of a config into files, and those into their versions."""

import contextlib
import glob
import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable, quoted
from h5feed_protocol.urls import is_url
from h5feed_server.names import natural
from h5feed_server.store import local, services
from h5feed_server.store.overlap import overlapped
from h5feed_server.store.versions import FileVersion


class Matches(NamedTuple):
    """The paths or URLs that one entry of `files` stands for. A URL may hold a secret."""

    locations: list[str]
    globbed: bool


def find_files(patterns: Sequence[str], folder: Path) -> list[str]:
    return joined(each_once([matches_of(pattern, folder) for pattern in patterns]))


def joined(entries: Sequence[Matches]) -> list[str]:
    return [location for entry in entries for location in entry.locations]


def matches_of(pattern: str, folder: Path) -> Matches:
    if is_url(pattern):
        urls = services.matching(pattern)
        return Matches(urls, urls != [pattern])
    expanded = os.path.expanduser(pattern)
    # A name such as "scan[1].h5" means itself, where there is such a file.
    if os.path.lexists(folder / expanded) or not glob.has_magic(expanded):
        return Matches([str(folder / expanded)], False)
    names = glob.glob(expanded, root_dir=folder, recursive=True)
    paths = [str(folder / name) for name in sorted(set(names), key=natural)]
    if not (paths := [path for path in paths if not os.path.isdir(path)]):
        raise ConfigError(
            f"no file matches {quoted(pattern)} from {printable(folder)}; check the pattern"
        )
    return Matches(paths, True)


def each_once(entries: Sequence[Matches]) -> list[Matches]:
    """Drops a glob's further names for a file. The name with the fewest links stays."""
    if not any(entry.globbed for entry in entries):
        return list(entries)
    identities = [overlapped(_identity, entry.locations) for entry in entries]
    names: dict[Hashable, list[str]] = {}
    listed: set[Hashable] = set()
    for entry, files in zip(entries, identities, strict=True):
        listed.update(() if entry.globbed else files)
        for location, file in zip(entry.locations, files, strict=True):
            names.setdefault(file, []).append(location)
    wanted = {
        min(aliases, key=_links_in) if aliases[1:] else aliases[0]
        for file, aliases in names.items()
        if file not in listed
    }
    result = []
    for locations, globbed in entries:
        kept = [location for location in locations if not globbed or location in wanted]
        wanted.difference_update(kept)
        result.append(Matches(kept, globbed))
    return result


def _identity(location: str) -> Hashable:
    """Equal for all names of a file. Some mounts make inode numbers up, so few files go by one."""
    with contextlib.suppress(OSError):  # Opening the file says what is wrong with it.
        if not is_url(location):
            status = os.stat(location)
            linked = status.st_nlink > 1
            return (status.st_dev, status.st_ino) if linked else os.path.realpath(location)
    return location


def _links_in(path: str) -> int:
    return sum(step.is_symlink() for step in (Path(path), *Path(path).parents))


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
