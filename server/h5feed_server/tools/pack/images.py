"""An image file as samples: either the pixels of its pages, as `decode` gives them, or its bytes.

Either way the file is decoded, so that a damaged one is found now and not during training.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable
from h5feed_server.catalog.model import ImageForm
from h5feed_server.config.model import Color
from h5feed_server.pipeline.pixels import AS_ARRAY, LossyImage, PillowImage, page_numbers, pixels_of
from h5feed_server.tools.inspection.tree import some_of
from h5feed_server.tools.inspection.values import look_like_masks
from h5feed_server.tools.inspection.words import split_of
from h5feed_server.tools.pack.target import Rows

SUFFIXES = {".apng", ".avif", ".bmp", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
SUFFIXES |= {".mpo", ".pbm", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff"}
SUFFIXES |= {".webp"}
# Pillow reads none of these. They count as unreadable, so that no picture is left out unasked.
SUFFIXES |= {".dcm", ".exr", ".heic", ".heif", ".jxl"}
# These are Pillow's names for what `decode` reads. An MPO file is a camera's JPEG with a preview.
_DECODABLE = {"JPEG", "MPO", "PNG", "WEBP"}
_MOST_LOOKED_AT = 16
IMAGE_OPTIONS = "--resize, --color, --bits, --no-upright and --pages"


@dataclass(frozen=True)
class ImageFileReader:
    """Turns an image file into arrays, at the size and with the channels that were asked for."""

    size: tuple[int, int] | None = None
    """Height and width. An image is scaled to cover them, and its middle is kept."""
    color: Color | None = None
    """None is "rgb", which the user has not chosen."""
    bits: int | None = None
    upright: bool = True
    pages: Literal["first", "all"] | None = None

    def __call__(self, path: Path) -> list[Rows]:
        """The pixels of each page that is wanted."""
        with _opened(path) as file:
            from PIL import Image

            numbers = page_numbers(Image.open(file))
            if len(numbers) > 1 and not self.pages:
                raise LossyImage(
                    f"has {len(numbers)} pages or frames; use --pages all to make each a sample, "
                    "or --pages first to leave the others out"
                )
            image = Image.open(file)
            wanted = numbers if self.pages == "all" else numbers[:1]
            return [self._page(image, file, number) for number in wanted]

    def refuse_masks_as_colors(self, folder: Path, paths: Sequence[str]) -> None:
        """Nothing in a file says that it is a mask, so where all look like one, the user says."""
        if self.color:
            return
        modes = set()
        for path in some_of(paths, _MOST_LOOKED_AT):
            # Packing that file will say what is wrong with it.
            with contextlib.suppress(DataError), _opened(folder / path) as file:
                from PIL import Image

                image = Image.open(file)
                modes.add("RGB" if image.format == "GIF" else image.mode)  # Any GIF has a palette.
        named = folder.absolute().parent if split_of(folder.name) else folder.absolute()
        if modes and look_like_masks(f"{named.name} {folder.name}", modes):
            raise ConfigError(
                f"the images in {printable(folder)} look like masks; use --color raw to keep their "
                "class numbers, or --color rgb if they are pictures"
            )

    def _page(self, image: PillowImage, file: IO[bytes], number: int) -> Rows:
        from PIL import Image, ImageOps

        raw, (height, width) = self.color == "raw", self.size or (0, 0)
        try:
            image.seek(number)
        except EOFError:
            raise LossyImage(f"has pages that Pillow cannot find; {AS_ARRAY}") from None
        if self.size and not raw:
            # JPEG decodes several times faster at a reduced scale. Twice the size is left,
            # whichever way the image is turned, for the better filter to work on.
            image.draft(None, (2 * max(self.size),) * 2)
        form = ImageForm(self.color or "rgb", self.size, self.upright and not raw, self.bits)
        method = Image.Resampling.NEAREST if raw else Image.Resampling.BICUBIC
        return pixels_of(
            image, file, form, lambda picture: ImageOps.fit(picture, (width, height), method)
        )


def encoded_image(path: Path) -> list[Rows]:
    """The bytes of a file that a field with `decode = "image"` can read."""
    with _opened(path) as file:
        from PIL import Image

        image = Image.open(file)
        if image.format not in _DECODABLE:
            raise ValueError(f"it is {image.format}, and --encoded keeps JPEG, PNG and WebP")
        if len(page_numbers(image)) > 1:
            raise ValueError("it is an animation, which only --pages without --encoded reads")
        image.draft(None, (1, 1))  # The smallest scale still reads all of a JPEG's data.
        image.load()
        file.seek(0)
        return [np.frombuffer(file.read(), np.uint8)]


def check_plain_file(path: Path) -> None:
    if not path.is_file():  # Opening a named pipe would wait for ever.
        raise DataError(f"cannot read {printable(path)}: it is a broken link or no plain file")


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    """Checks that Pillow is there, and turns any failure into an error that names the file.

    Only a `DataError` may be skipped. An image that awaits the user's choice is not damaged.
    """
    try:
        from PIL import UnidentifiedImageError
    except ImportError:
        raise ConfigError('images need Pillow; run: pip install "h5feed[images]"') from None
    check_plain_file(path)
    try:
        with path.open("rb") as file:
            yield file
    except LossyImage as error:
        with_options = re.sub(r'(\w+) = "?(\w+)"?', r"--\1 \2", str(error))
        raise ConfigError(f"{printable(path)} {with_options}") from None
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is damaged, or no image that Pillow reads" if unknown else printable(error)
        raise DataError(f"cannot read {printable(path)}: {reason}") from None
