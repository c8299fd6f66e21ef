"""Turns a field's encoded bytes into Pillow's pixels.

Pillow spends a quarter of a JPEG's time on moving its pixels into an array. So the usual JPEG goes
through simplejpeg, which has the same decoder, libjpeg-turbo, write straight into one.
"""

import contextlib
import io
import math
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.text import printable
from h5feed_server.catalog.model import ImageForm, ResolvedField

MAX_PIXELS = 80_000_000
MODES = {"rgb": "RGB", "gray": "L", "rgba": "RGBA"}
"""Pillow's mode for each `color`."""

_FORMATS = ("JPEG", "PNG", "WEBP")
_JPEG_START = b"\xff\xd8\xff"
_RAW_TYPES = {"1": np.uint8, "I": np.uint16}
_LEAVE_OUT = "or leave the sample out with the loader's indices"


class BadImage(Exception):
    """What is wrong with an image and what to do, worded to follow its field's name."""


class ImageDecoder:
    """Decodes one field in one worker."""

    def __init__(self, field: ResolvedField) -> None:
        assert field.image
        self._dtype, self._form = field.dtype, field.image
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

    def pixels(self, value: Any) -> NDArray[Any]:
        """Of one sample's value. Several frames are stacked along the axes that they had."""
        if not isinstance(value, list):
            # A fixed string that stands alone has lost its last zeros, which this gives back.
            value = np.asarray(value, self._dtype)
            if value.ndim == (self._dtype.kind not in "SV"):
                return self._decoded(value.tobytes())
        return stacked_frames([self.pixels(one) for one in value])

    def _decoded(self, data: bytes) -> NDArray[Any]:
        if not data.startswith((b"RIFF", b"\x89PNG")):
            # Padding would pass for the rest of a JPEG that is cut short.
            data = data.rstrip(b"\0")
        if not data:
            raise BadImage(f"is empty; restore the file, {_LEAVE_OUT}")
        if (pixels := self._usual_jpeg(data)) is not None:
            return pixels
        # A user's module may have told Pillow to fill in what is missing.
        lenient, self._settings.LOAD_TRUNCATED_IMAGES = self._settings.LOAD_TRUNCATED_IMAGES, False
        try:
            return self._converted(self._pillow.open(io.BytesIO(data), formats=_FORMATS))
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
        """None for what needs Pillow: other formats and colours, `resize`, and any irregularity."""
        if self._form.color != "rgb" or self._form.resize or not data.startswith(_JPEG_START):
            return None
        with contextlib.suppress(ValueError, KeyError):
            height, width, colors, _ = self._simplejpeg.decode_jpeg_header(data)
            if colors in ("YCbCr", "Gray") and height * width <= MAX_PIXELS:
                pixels: NDArray[Any] = self._simplejpeg.decode_jpeg(data)
                return pixels
        return None

    def _converted(self, image: Any) -> NDArray[Any]:
        size, mode = _resized(self._form, *image.size), MODES.get(self._form.color)
        if max(math.prod(image.size), math.prod(size)) > MAX_PIXELS:
            raise _too_large()
        image.load()
        if mode and image.mode != mode:
            image = in_mode(image, mode)
        if size != image.size:
            filters = self._pillow.Resampling
            image = image.resize(size, filters.BILINEAR if mode else filters.NEAREST)
        pixels = np.asarray(image)
        pixels = pixels.astype(_RAW_TYPES.get(image.mode, pixels.dtype), copy=False)
        return pixels if pixels.ndim == 3 else pixels[:, :, None]


def in_mode(image: Any, mode: str) -> Any:
    """A Pillow image in one of `MODES`. Of 16-bit gray, the high byte is kept."""
    from PIL import Image

    if image.mode.startswith("I"):
        # Pillow would clip at 255, and make nearly all of the image white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if mode != "RGBA" and "transparency" in image.info:
        image = image.convert("RGBA")  # Pillow warns where a palette's alpha is dropped directly.
    return image.convert(mode)


def stacked_frames(frames: list[NDArray[Any]]) -> NDArray[Any]:
    if not frames:
        raise BadImage(f"has no frames; restore the file, {_LEAVE_OUT}")
    if len({(one.shape, one.dtype) for one in frames}) > 1:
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
