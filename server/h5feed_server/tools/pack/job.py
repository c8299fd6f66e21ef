"""Picks the kind of source from its paths, and refuses at once what does not go together."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import abridged, printable, size
from h5feed_protocol.urls import is_url
from h5feed_server.config.load import is_config
from h5feed_server.tools.pack.dataset import pack_dataset
from h5feed_server.tools.pack.folder import pack_folder
from h5feed_server.tools.pack.hdf5_file import pack_hdf5, pack_url
from h5feed_server.tools.pack.images import IMAGE_OPTIONS, ImageFileReader
from h5feed_server.tools.pack.npy_files import is_npy, pack_npy
from h5feed_server.tools.pack.objects import LinkTree, RowStorage, row_cost
from h5feed_server.tools.pack.target import PackOutput, SourceSummary

_MOST_ARRAYS = 12


def run(
    locations: Sequence[str | Path],
    target: PackOutput,
    *,
    dataset: str | None,
    decoder: ImageFileReader,
    encoded: bool,
    skip_unreadable: bool,
    classes: Sequence[str] | None,
    freeze: bool,
) -> list[str]:
    """Pack the sources, and return the lines of the summary."""
    urls = [str(location) for location in locations if is_url(str(location))]
    sources = [Path(location) for location in locations if not is_url(str(location))]
    _check_paths(sources, target)
    began = time.perf_counter()
    is_folder = not urls and sources[0].is_dir()
    if not is_folder and (decoder != ImageFileReader() or skip_unreadable or classes):
        raise ConfigError(
            f"--classes, --skip-unreadable, {IMAGE_OPTIONS} need a folder as the source"
        )
    if encoded and not is_folder:
        raise ConfigError("--encoded needs a folder of images as the source")
    if encoded and decoder != ImageFileReader():
        raise ConfigError(
            f"--encoded keeps each file as it is; leave out {IMAGE_OPTIONS}, and set resize, "
            "color, bits and upright on the field in the config that you train from"
        )
    if (dataset is not None or freeze) and not is_config(locations[0]):
        raise ConfigError(
            f"{'--freeze' if freeze else '--dataset'} needs a .toml config as the source"
        )
    if not urls and all(is_npy(path) and not path.is_dir() for path in sources):
        report = pack_npy(sources, target)
    elif len(locations) > 1:
        raise ConfigError(
            "only local .npy files can be given several at once; join HDF5 files through a "
            "config, and give images as their folder"
        )
    elif urls:
        report = pack_url(urls[0], target)
    elif (source := sources[0]).is_dir():
        report = pack_folder(
            source, target, decoder, classes, encoded=encoded, skip_unreadable=skip_unreadable
        )
    elif is_config(source):
        report = pack_dataset(source, dataset, target, freeze)
    elif h5py.is_hdf5(source):
        report = pack_hdf5(source, target)
    else:
        raise ConfigError(
            f"{printable(source)} is not an HDF5 file; the source may also be a .toml config, .npy "
            "files or a folder of images"
        )
    seconds = time.perf_counter() - began
    return list(summary(report, target.path, seconds, compressed=bool(target.compression)))


def _check_paths(sources: Sequence[Path], target: PackOutput) -> None:
    output = printable(target.path)
    for source in sources:
        if not (source.is_file() or source.is_dir()):
            raise ConfigError(f"there is no file or folder {printable(source)}; check the path")
    target.protect(sources)
    # The output was forgotten, most likely, and the last source is about to be taken for it.
    if is_npy(target.path) or is_config(target.path):
        raise ConfigError(f"{output} is no name for HDF5; put the output last, as in OUT.h5")
    if not target.path.parent.is_dir():
        raise ConfigError(f"there is no folder {printable(target.path.parent)}; make it first")
    if target.path.exists() and not target.path.is_file():
        raise ConfigError(f"{output} is not a file; name the output itself, as in OUT.h5")
    if target.path.exists() and not target.force:
        raise ConfigError(f"{output} exists; pass --force to replace it")


def summary(report: SourceSummary, path: Path, seconds: float, compressed: bool) -> Iterator[str]:
    """What a finished job tells its user. The output's figures are read back from the file."""
    yield f"Wrote {printable(path)}: {size(path.stat().st_size)} in {seconds:.1f} s"
    with h5py.File(path, "r", locking=False) as file:
        tree = LinkTree(file)
        shown = [(name, tree.array(name)) for name in abridged(tree.arrays, _MOST_ARRAYS)]
        for name, array in shown:
            yield f"  {printable(name)}  {array.shape}  {_layout(array)}"
        if more := len(tree.arrays) - len(shown):
            yield f"  and {more:,} more"
        if compressed and any(not array.compression for _, array in shown):
            yield "Arrays of small or variable-length samples are left uncompressed."
        yield from report.notes
        yield "A shuffled epoch, one sample at a time:"
        yield f"  before  {report.before}"
        layouts = [RowStorage.of(array) for array in map(tree.array, tree.arrays) if array.shape]
        yield f"  after   {report.after or row_cost(layouts)}"
    if report.hint:
        yield report.hint


def _layout(array: h5py.Dataset) -> str:
    if not array.chunks:
        return "contiguous"
    chunks = "a chunk for each sample" if array.chunks[0] == 1 else f"chunks of {array.chunks}"
    return f"{chunks}, {array.compression}" if array.compression else chunks
