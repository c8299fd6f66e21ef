"""A folder as the source: each image or .npy file is a sample, labelled by its first subfolder.

The order and the labels follow from the names alone, so every host packs a folder alike. Splits
that lie side by side number their classes by one list.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import h5py
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.host import usable_cores
from h5feed_protocol.text import counted, listing, printable, quoted
from h5feed_server.names import encode, natural
from h5feed_server.tools.inspection.words import is_training, split_of
from h5feed_server.tools.pack import images
from h5feed_server.tools.pack.npy_files import is_npy, map_npy
from h5feed_server.tools.pack.target import PackOutput, Rows, SourceSummary, write_categories

_NO_LABEL = -1
_ENCODED_COST = "reads one file, and decodes the images that the cache does not hold"
_ENCODED_HINT = (
    'For pixels, serve it with fields.image = { path = "image", decode = "image", resize = 256 }\n'
    "and crop = [224, 224]."
)


@dataclass
class _FolderListing:
    """The files below a folder, by kind. Paths are plain text, as there may be millions."""

    images: list[str] = field(default_factory=list)
    arrays: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)

    @property
    def has_images(self) -> bool:
        """Whether the samples are images. A few previews beside many arrays are not."""
        return len(self.images) >= max(len(self.arrays), 1)

    @property
    def classes(self) -> list[str]:
        # Plain sorting gives the numbers that torchvision and Keras give the same folder.
        paths = self.images if self.has_images else self.arrays
        return sorted({path.partition("/")[0] for path in paths if "/" in path})

    def add(self, folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Self:
        real = os.path.realpath(folder)
        if real in above:  # A link leads back up.
            return self
        with os.scandir(folder) as scan:
            is_folder = {entry.name: entry.is_dir() for entry in scan}
        for name in sorted(is_folder, key=natural):
            path = prefix + name
            # Hidden files include the "._photo.jpg" that macOS leaves beside each photo.
            if name.startswith(".") or name == "__MACOSX":
                self.others.append(path)
            elif is_folder[name]:
                self.add(os.path.join(folder, name), f"{path}/", (*above, real))
            elif os.path.splitext(name)[1].lower() in images.SUFFIXES:
                self.images.append(path)
            else:
                (self.arrays if is_npy(name) else self.others).append(path)
        return self


def pack_folder(
    folder: Path,
    target: PackOutput,
    decoder: images.ImageFileReader,
    listed: Sequence[str] | None,
    *,
    encoded: bool,
    skip_unreadable: bool,
) -> SourceSummary:
    found = _FolderListing().add(str(folder))
    read: Callable[[Path], list[Rows]]
    if found.has_images:
        name, paths, skipped = "image", found.images, found.arrays + found.others
        read = images.encoded_image if encoded else decoder
        remedy = "give all one size with --resize, as in --resize 256, or pass --encoded"
        if decoder.color == "raw":
            remedy = "give all one size with --resize, and convert those with other channels"
        if not encoded:
            decoder.refuse_masks_as_colors(folder, paths)
    elif found.arrays:
        if encoded or decoder != images.ImageFileReader():
            flags = "--encoded is" if encoded else f"{images.IMAGE_OPTIONS} are"
            raise ConfigError(f"{flags} for images; {printable(folder)} holds .npy files")
        name, paths, skipped, read = "data", found.arrays, found.images + found.others, _array
        remedy = "if each file is a whole array and not a sample, name the files themselves"
    else:
        raise ConfigError(
            f"{printable(folder)} holds no images and no .npy files; check the path, or describe "
            "a folder of HDF5 files in a config"
        )
    target.protect(folder / path for path in paths)
    classes = _all_classes(folder, found.classes, listed)
    if encoded:
        target.expect(_stored_size(folder, paths), compressible=False)
    labels = {f"{subfolder}/": label for label, subfolder in enumerate(classes)}
    unreadable: list[str] = []
    shape: tuple[int, ...] | None = None
    all_pages = decoder.pages == "all"
    # A file of many pages may take gigabytes once it is decoded.
    ahead = 1 if all_pages else 4 * usable_cores()
    with (
        target.writer(None if skip_unreadable or all_pages else len(paths)) as writer,
        contextlib.closing(_read_ahead(read, folder, paths, ahead)) as results,
    ):
        for path, result in zip(paths, results, strict=True):
            try:
                pages = result.result()
            except DataError as error:
                if not skip_unreadable:
                    raise DataError(f"{error}; replace it, or pass --skip-unreadable") from None
                unreadable.append(path)
                continue
            size = sum(values.nbytes for values in pages)
            if shape is None:
                shape = pages[0].shape
                if not encoded:
                    target.expect((len(paths) - len(unreadable) - 1) * pages[0].nbytes + size)
            for page, values in enumerate(pages):
                if values.shape != shape and not encoded:
                    raise DataError(
                        f"{quoted(path)} has the shape {values.shape} but the samples before it "
                        f"have {shape}; {remedy}"
                    )
                stored = values.tobytes() if encoded else values
                sample: dict[str, object] = {name: stored, "file": path}
                if all_pages:
                    sample["page"] = page
                if classes:
                    sample["label"] = labels.get(path[: path.find("/") + 1], _NO_LABEL)
                try:
                    writer.append(sample)
                except ValueError as error:
                    raise DataError(f"cannot pack {quoted(path)}: {error}") from None
            target.advance(size)
        if shape is None:
            raise DataError(
                f"no file in {printable(folder)} can be read; see why without --skip-unreadable"
            )
        if classes:
            write_categories(writer, "label", classes)
            writer.file.attrs["classes"] = np.array(list(map(encode, classes)), h5py.string_dtype())
    loose = [path for path in paths if "/" not in path] if classes else []
    verb = "opens and decodes" if found.has_images else "opens"
    notes = list(_notes(classes, loose, skipped, unreadable))
    before = f"{verb} {counted(len(paths), 'file')}"
    if encoded:
        return SourceSummary(before, notes, _ENCODED_HINT, after=_ENCODED_COST)
    return SourceSummary(before, notes)


def _all_classes(folder: Path, present: list[str], listed: Sequence[str] | None) -> list[str]:
    """The classes by label. The training split's come first, so no other split can shift them."""
    if listed:
        if unlisted := sorted(set(present).difference(listed)):
            raise ConfigError(
                f"--classes lacks {listing(unlisted)} of {printable(folder)}; name every "
                "subfolder, as in --classes cat,dog, or give a file with a name on each line"
            )
        return list(listed)
    if len(present) > 1 and all(map(split_of, present)) and any(map(is_training, present)):
        raise ConfigError(
            f"the subfolders {listing(present)} of {printable(folder)} look like splits, and would "
            "become the labels; pack each by itself, or if they are classes, pass --classes "
            + printable(",".join(present))
        )
    classes: list[str] = []
    for split in _splits_beside(Path(os.path.abspath(folder))) if present else ():
        try:
            classes += (
                present if split.samefile(folder) else _FolderListing().add(str(split)).classes
            )
        except OSError as error:
            raise ConfigError(
                f"cannot list the classes of {printable(split)}, which all splits share: "
                f"{error.strerror}; name the classes with --classes"
            ) from None
    return list(dict.fromkeys(classes + present))


def _splits_beside(folder: Path) -> list[Path]:
    """The folders whose paths differ from this one's only by the split. Training comes first."""

    def rest(name: str) -> str:
        return name.lower().replace(split_of(name), "", 1)

    for split in filter(lambda path: split_of(path.name), (folder, folder.parent)):
        names = [path.name for path in split.parent.glob("*") if split_of(path.name)]
        names.sort(key=lambda name: (not is_training(name), name))
        paths = [
            split.with_name(name) / folder.relative_to(split)
            for name in names
            if rest(name) == rest(split.name)
        ]
        if len(found := list(filter(Path.is_dir, paths))) > 1:
            return found
    return []


def _stored_size(folder: Path, paths: Sequence[str]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):  # Reading the file will say what is wrong with it.
            total += (folder / path).stat().st_size
    return total


def _array(path: Path) -> list[Rows]:
    images.check_plain_file(path)
    return [map_npy(path)]


def _read_ahead(
    read: Callable[[Path], list[Rows]], folder: Path, paths: Sequence[str], ahead: int
) -> Generator[Future[list[Rows]], None, None]:
    """The files in order, with the next few being read meanwhile. Pillow releases the GIL."""
    pool = ThreadPoolExecutor(usable_cores(), "h5feed-decode")
    started: deque[Future[list[Rows]]] = deque()
    try:
        for path in paths:
            started.append(pool.submit(read, folder / path))
            if len(started) > ahead:
                yield started.popleft()
        yield from started
    finally:
        pool.shutdown(cancel_futures=True)


def _notes(
    classes: list[str], loose: list[str], skipped: list[str], unreadable: list[str]
) -> Iterator[str]:
    if classes:
        yield f"{counted(len(classes), 'label')}, from 0: {listing(classes, 5)}"
    if loose:
        yield f"Label -1 for {counted(len(loose), 'file')} in no subfolder: {listing(loose, 3)}"
    if skipped:
        yield f"Skipped {counted(len(skipped), 'hidden or other file')}: {listing(skipped, 3)}"
    if unreadable:
        yield f"Skipped {counted(len(unreadable), 'unreadable file')}: {listing(unreadable, 3)}"
