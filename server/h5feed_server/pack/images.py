"""An image file as a sample: either its pixels, upright as a viewer would show them, or its bytes.

Either way the file is decoded, so that a damaged one is found now and not during training.
"""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable
from h5feed_server.pack.target import Rows
from h5feed_server.workers.images import MODES, in_mode

SUFFIXES = {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff"}
SUFFIXES |= {".pbm", ".pgm", ".pnm", ".ppm", ".webp"}
Color = Literal["rgb", "gray", "rgba"]
# These are Pillow's names for what `decode` reads. An MPO file is a camera's JPEG with a preview.
_DECODABLE = {"JPEG", "MPO", "PNG", "WEBP"}


@dataclass(frozen=True)
class ImageFileReader:
    """Turns an image file into an array, at the size and with the channels that were asked for."""

    size: tuple[int, int] | None = None
    """Height and width. An image is scaled to cover them, and its middle is kept."""
    color: Color = "rgb"

    def __call__(self, path: Path) -> Rows:
        with _reading(path):
            from PIL import Image, ImageOps

            with Image.open(path) as opened:
                if self.size:
                    # JPEG decodes several times faster at a reduced scale. Twice the size is left,
                    # whichever way the image is turned, for the better filter to work on.
                    opened.draft(None, (2 * max(self.size),) * 2)
                ImageOps.exif_transpose(opened, in_place=True)
                image: Image.Image = opened
                # Outside TIFF, the mode "I" stands for unsigned 16-bit grey.
                if image.mode == "F" or (image.mode == "I" and opened.format == "TIFF"):
                    raise ValueError("its pixels are signed or of 32 bits, with no 8-bit scale")
                image = in_mode(image, MODES[self.color])
            if self.size:
                image = ImageOps.fit(image, self.size[::-1], Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(image.height, image.width, -1)


def encoded_image(path: Path) -> Rows:
    """The bytes of a file that a field with `decode = "image"` can read."""
    with _reading(path):
        from PIL import Image

        content = path.read_bytes()
        with Image.open(io.BytesIO(content)) as image:
            if image.format not in _DECODABLE:
                raise ValueError(f"it is {image.format}, and --encoded keeps JPEG, PNG and WebP")
            image.draft(None, (1, 1))  # The smallest scale still reads all of a JPEG's data.
            image.load()
    return np.frombuffer(content, np.uint8)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Checks that Pillow is there, and turns any failure into an error that names the file."""
    try:
        from PIL import UnidentifiedImageError
    except ImportError:
        raise ConfigError('images need Pillow; run: pip install "h5feed[images]"') from None
    try:
        yield
    except Exception as error:  # Pillow's decoders raise nearly every kind.
        unknown = isinstance(error, UnidentifiedImageError)
        reason = "it is damaged or no image" if unknown else printable(error)
        raise DataError(f"cannot read {printable(path)}: {reason}") from None
