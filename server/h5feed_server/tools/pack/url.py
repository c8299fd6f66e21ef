"""An HDF5 file behind a URL as the source.

Packing reads all of a file, in HDF5's order and in small pieces. So the file is first fetched from
end to end, in large ranges, into a folder beside the output that is removed afterwards.
"""

import tempfile
from pathlib import Path

from h5feed_protocol.errors import ConfigError, Error
from h5feed_protocol.text import printable, size
from h5feed_protocol.urls import shown
from h5feed_server.store import hdf5, remote
from h5feed_server.store.finding import find_files, version_of
from h5feed_server.store.versions import FileVersion
from h5feed_server.tools.pack.hdf5_file import pack_hdf5
from h5feed_server.tools.pack.report import SourceSummary
from h5feed_server.tools.pack.target import PackOutput


def pack_url(url: str, target: PackOutput) -> SourceSummary:
    first, *others = find_files([url], Path())
    if others:
        raise ConfigError(f"{printable(shown(url))} matches several files; join them in a config")
    version, folder = version_of(first), target.path.resolve().parent
    _check_hdf5(version)
    if (free := target.free_if_short(version.size)) is not None:
        raise ConfigError(
            f"a copy of {printable(version.name)} needs {size(version.size)} beside the output, "
            f"but that disk has {size(free)} free; choose another, or pack through a config"
        )
    with tempfile.TemporaryDirectory(prefix=".h5feed-fetched-", dir=folder) as own:
        copy = Path(own, "source.h5")
        _fetch(version, copy, target)
        try:
            return pack_hdf5(copy, target)
        except Error as error:
            raise type(error)(str(error).replace(str(copy), printable(version.name))) from None


def _check_hdf5(version: FileVersion) -> None:
    """Refuses what cannot be packed before it is fetched."""
    try:
        hdf5.open_file(version).close()
    except ConfigError as error:
        if "not an HDF5 file" not in str(error):
            raise
        raise ConfigError(
            f"{printable(version.name)} is not an HDF5 file; download any other source first"
        ) from None


def _fetch(version: FileVersion, copy: Path, target: PackOutput) -> None:
    source = remote.open_version(version)
    with copy.open("wb") as file:
        for start in range(0, version.size, remote.AHEAD):
            source.prefetch([(start, start + 2 * remote.AHEAD)])
            file.write(source.read(start, min(remote.AHEAD, version.size - start)))
            target.fetching(file.tell(), version.size)
