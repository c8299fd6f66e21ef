"""Turns a field's encoded bytes into Pillow's pixels.

Pillow spends a quarter of a JPEG's time on moving its pixels into an array. So the usual JPEG goes
through simplejpeg, which has the same decoder, libjpeg-turbo, write straight into one.
"""

import contextlib
import io
import math
import re
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable
from h5feed_server.catalog.model import ImageForm, ResolvedField
from h5feed_server.pipeline.pixels import (
    SIDEWAYS,
    LossyImage,
    orientation_of,
    page_numbers,
    pixels_of,
)

MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "WEBP")
_JPEG_START = b"\xff\xd8\xff"
_JPEG_SCAN, _JPEG_METADATA = 0xDA, 0xE1
_ORIENTATIONS = (
    re.compile(rb"\x01\x12\x00(?!\x03\0\0\0\x01\0\x01)"),
    re.compile(rb"\x12\x01(?!\x03\0\x01\0\0\0\x01\0)[\x01-\x0d]\0"),
    re.compile(rb'tiff:Orientation(?!="1|>[^0-9]|>1)'),
)
"""What may be an orientation other than upright: in EXIF of either byte order, and in XMP."""
_LEAVE_OUT = "or leave the sample out with the loader's indices"


class BadImage(Exception):
    """What is wrong with an image and what to do, worded to follow its field's name."""


class ImageDecoder:
    """Decodes one field in one worker."""

    def __init__(self, field: ResolvedField) -> None:
        assert field.image
        self._dtype, self._form = field.dtype, field.image
        self.is_raw = field.image.color == "raw"
        try:
            import simplejpeg
            from PIL import Image, ImageFile
        except ImportError:
            raise ConfigError(
                "decode needs Pillow and simplejpeg; install them for the server with "
                'pip install "h5feed[images]"'
            ) from None
        self._pillow: ModuleType = Image
        self._simplejpeg: ModuleType = simplejpeg
        self._settings: Any = ImageFile
        self.as_stored: tuple[int, int] | None = None
        """The latest image's stored size, if it is raw or has been turned on its side."""

    def pixels(self, value: Any) -> NDArray[Any]:
        """Of one sample's value. Several frames are stacked along the axes that they had."""
        if not isinstance(value, list):
            # A fixed string that stands alone has lost its last zeros, which this gives back.
            value = np.asarray(value, self._dtype)
            if value.ndim == (self._dtype.kind not in "SV"):
                return self._decoded(value.tobytes())
        return stacked_frames([self.pixels(frame) for frame in value])

    def _decoded(self, data: bytes) -> NDArray[Any]:
        if not data.startswith((b"RIFF", b"\x89PNG")):
            # Padding would pass for the rest of a JPEG that is cut short.
            data = data.rstrip(b"\0")
        self.as_stored = None
        if not data:
            raise BadImage(f"is empty; restore the file, {_LEAVE_OUT}")
        if (pixels := self._usual_jpeg(data)) is not None:
            return pixels
        # A user's module may have told Pillow to fill in what is missing.
        lenient, self._settings.LOAD_TRUNCATED_IMAGES = self._settings.LOAD_TRUNCATED_IMAGES, False
        try:
            return self._through_pillow(io.BytesIO(data))
        except LossyImage as error:
            raise BadImage(str(error)) from None
        except (BadImage, MemoryError):
            raise
        except self._pillow.DecompressionBombError:
            raise _too_large() from None
        except self._pillow.UnidentifiedImageError:
            raise BadImage(f"is no JPEG, PNG or WebP file; restore it, {_LEAVE_OUT}") from None
        except Exception as error:  # Pillow has no one class for damaged files.
            raise BadImage(f"is damaged: {printable(error)}; restore it, {_LEAVE_OUT}") from None
        finally:
            self._settings.LOAD_TRUNCATED_IMAGES = lenient

    def _usual_jpeg(self, data: bytes) -> NDArray[Any] | None:
        """None for what needs Pillow: other formats and colours, resizing, turning and damage."""
        if self._form.color != "rgb" or self._form.resize or not data.startswith(_JPEG_START):
            return None
        if self._form.upright and _may_need_turning(data):
            return None
        with contextlib.suppress(ValueError, KeyError):
            height, width, colors, _ = self._simplejpeg.decode_jpeg_header(data)
            if colors in ("YCbCr", "Gray") and height * width <= MAX_PIXELS:
                pixels: NDArray[Any] = self._simplejpeg.decode_jpeg(data)
                return pixels
        return None

    def _through_pillow(self, file: io.BytesIO) -> NDArray[Any]:
        image, form = self._pillow.open(file, formats=_FORMATS), self._form
        if max(math.prod(image.size), math.prod(_resized(form, *image.size))) > MAX_PIXELS:
            raise _too_large()
        if (frames := len(page_numbers(image))) > 1:
            raise BadImage(
                f"is an animation of {frames} frames, and decode gives one image; remove decode "
                f"and read the frames that you want in prepare, {_LEAVE_OUT}"
            )
        filters = self._pillow.Resampling
        method = filters.NEAREST if form.color == "raw" else filters.BILINEAR
        stored = image.size
        pixels = pixels_of(
            image, file, form, lambda picture: picture.resize(_resized(form, *picture.size), method)
        )
        if form.color == "raw" or (form.upright and orientation_of(image) >= SIDEWAYS):
            self.as_stored = stored
        return pixels


def check_aligned(decoders: Iterable[ImageDecoder]) -> None:
    """Refuses a mask that has the shape of its photo as stored, where that has been turned."""
    sizes = {(decoder.is_raw, decoder.as_stored) for decoder in decoders}
    if any(size and size[0] != size[1] and (not raw, size) in sizes for raw, size in sizes):
        raise BadImage(
            "and the sample's other images no longer line up, since a photo was turned upright and "
            "a raw image has its stored shape; give the photo's field upright = false"
        )


def _may_need_turning(jpeg: bytes) -> bool:
    """Looks for an orientation in a JPEG's header, in far less time than Pillow takes to parse."""
    start = 2
    while len(head := jpeg[start : start + 4]) == 4 and head[0] == 0xFF != head[1]:
        if head[1] == _JPEG_SCAN:
            return False
        stop = start + 2 + int.from_bytes(head[2:])
        if head[1] == _JPEG_METADATA and any(
            tag.search(jpeg, start, stop) for tag in _ORIENTATIONS
        ):
            return True
        start = stop
    return True


def stacked_frames(frames: list[NDArray[Any]]) -> NDArray[Any]:
    if not frames:
        raise BadImage(f"has no frames; restore the file, {_LEAVE_OUT}")
    if len({(frame.shape, frame.dtype) for frame in frames}) > 1:
        raise BadImage(
            "has frames that differ in size or type; give it resize = [height, width], and a "
            'color other than "raw"'
        )
    return np.stack(frames)


def _resized(form: ImageForm, width: int, height: int) -> tuple[int, int]:
    """The width and the height, in Pillow's order. The longer side is rounded down."""
    if isinstance(form.resize, tuple):
        return form.resize[1], form.resize[0]
    shorter = min(width, height)
    side = form.resize or shorter
    return width * side // shorter, height * side // shorter


def _too_large() -> BadImage:
    return BadImage(
        f"has more than {MAX_PIXELS:,} pixels, as stored or once resized; store it smaller or as "
        f"an array, {_LEAVE_OUT}"
    )
