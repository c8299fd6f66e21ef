"""Turns an opened image file into an array, for `decode` and for `h5feed pack` alike.

Pillow drops bits, channels and pages without a word. Here they are kept, or the image is refused
until the user has chosen what to lose. Pillow is optional, so the functions import it themselves.
"""

import contextlib
import itertools
import re
import sys
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from h5feed_server.catalog.model import ImageForm

PillowImage = Any

_MODES = {"rgb": "RGB", "gray": "L", "rgba": "RGBA"}
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
"""For each EXIF orientation, Pillow's name for what makes the image upright."""

# These are the numbers of TIFF's tags, which EXIF shares.
_SUBFILE_TYPE, _OLD_SUBFILE_TYPE, _BITS, _DESCRIPTION, _ORIENTATION = 254, 255, 258, 270, 274
_CHANNELS, _PLANAR, _SUB_IMAGES, _SAMPLE_FORMAT = 277, 284, 330, 339
_REDUCED_OR_MASK, _OLD_REDUCED = 0b101, 2

# A raw mode is Pillow's name for a layout of bytes. Its last letter is the byte order.
_OPPOSITE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_MODES = {"LA;16B": "RGBA"} | {
    f"{channels};16{order}": f"{channels};16{opposite}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, opposite in _OPPOSITE_ORDER.items()
}
"""For each raw mode of which Pillow keeps the high bytes, one that gives the low bytes."""
_NATIVE_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}
"""libtiff puts these values in native order, and Pillow would swap their bytes once more."""

SIDEWAYS = 5
"""From this EXIF orientation on, width and height change places."""
AS_ARRAY = "read it with a library for its format, and save it as a 16-bit PNG or an array"


class LossyImage(Exception):
    """What an image would lose and what to choose, worded to follow its name."""


class PixelType(NamedTuple):
    """How a file stores one channel of one pixel."""

    bits: int
    kind: str = "u"
    """NumPy's letter for unsigned, signed or floating-point numbers."""

    @property
    def is_deep(self) -> bool:
        return self.bits > 8 or self.kind != "u"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"{self.kind}{(self.bits + 7) // 8}")


def page_numbers(image: PillowImage) -> list[int]:
    """The pages or frames that are pictures of their own, unlike previews and transparency masks.

    It may leave the image at any page.
    """
    if image.format != "TIFF":
        return list(range(1 if image.format == "MPO" else getattr(image, "n_frames", 1)))
    tags, pages = image.tag_v2, []
    # Beyond 4 GiB, ImageJ lists only the first page, and counts the others in its description.
    stack = re.match(r"ImageJ=.*?\nimages=(\d+)", str(tags.get(_DESCRIPTION)), re.DOTALL)
    has_sub_images = _SUB_IMAGES in tags
    with contextlib.suppress(EOFError):
        for number in itertools.count():
            with contextlib.suppress(SyntaxError):  # Of a mask, Pillow can read only the tags.
                image.seek(number)
            is_extra = tags.get(_SUBFILE_TYPE, 0) & _REDUCED_OR_MASK
            if not is_extra and tags.get(_OLD_SUBFILE_TYPE) != _OLD_REDUCED:
                pages.append(number)
    if has_sub_images and not pages:
        raise LossyImage(f"has a thumbnail where Pillow looks for the picture; {AS_ARRAY}")
    return list(range(int(stack[1]))) if stack and len(pages) == 1 else pages or [0]


def pixel_type(image: PillowImage, file: IO[bytes]) -> PixelType:
    """What the file's header says, which Pillow's mode does not tell. Ask before loading."""
    file.seek(0)
    match image.format:
        case "PNG":
            return PixelType(file.read(25)[24])
        case "TIFF":
            kind = {2: "i", 3: "f"}.get(image.tag_v2.get(_SAMPLE_FORMAT, [1])[0], "u")
            return PixelType(max(image.tag_v2.get(_BITS, [1])), kind)
        case "PPM" if image.mode == "F":
            return PixelType(32, "f")
        case "PPM" if image.mode != "1":
            decoder, _, _, arguments = image.tile[0]
            usual = 16 if image.mode == "I" else 8
            return PixelType(usual if decoder == "raw" else arguments[-1].bit_length())
        case "JPEG2000":
            # The SIZ segment has a byte with the first channel's sign and its bits less one.
            data = file.read()
            signed, bits = divmod(data[data.index(b"\xff\x4f\xff\x51") + 42], 0x80)
            return PixelType(bits + 1, "i" if signed else "u")
        case "AVIF":
            # Each av1C box has the flags high_bitdepth and twelve_bit in its third byte.
            flags = max(box[0] & 0x60 for box in re.findall(rb"(?s)av1C\x81.(.)", file.read()))
            return PixelType({0x40: 10, 0x60: 12}.get(flags, 8))
    return PixelType(8)


def orientation_of(image: PillowImage) -> int:
    """EXIF's number, from 1 for upright to 8."""
    if image.format == "PNG":
        image.load()  # The tag may follow the pixels, and damage to those must not be passed over.
    with contextlib.suppress(Exception):  # A viewer shows an image with broken EXIF as it lies.
        if (orientation := image.getexif().get(_ORIENTATION)) in _TURNS:
            return int(orientation)
    return 1


def pixels_of(
    image: PillowImage, file: IO[bytes], form: ImageForm, resize: Callable[[PillowImage], Any]
) -> NDArray[Any]:
    """The page that the image is at, as height x width x channels. It must not be loaded yet."""
    from PIL import Image

    stored = pixel_type(image, file)
    if image.format == "TIFF":
        _prepare_tiff(image, form)
        # Pillow turns a TIFF as it loads it, so one that is wanted as it lies is turned back.
        orientation = 1 if form.upright else orientation_of(image)
        orientation = {6: 8, 8: 6}.get(orientation, orientation)
    else:
        orientation = orientation_of(image) if form.upright else 1

    def placed(picture: PillowImage) -> NDArray[Any]:
        if orientation in _TURNS:
            picture = picture.transpose(Image.Transpose[_TURNS[orientation]])
        return np.asarray(resize(picture) if form.resize else picture)

    if form.color == "raw":
        values = _stored_values(image, file, stored, form)
        if orientation == 1 and not form.resize:
            return values
        # Pillow can hold deep values only in images of one channel.
        channels = [placed(Image.fromarray(channel)) for channel in np.moveaxis(values, 2, 0)]
        return np.dstack(channels).astype(values.dtype, copy=False)
    if stored.is_deep:
        values = _highest_bits(_stored_values(image, file, stored, form), stored, form)
        image = Image.fromarray(values[:, :, 0] if values.shape[2] == 1 else values)
    return np.atleast_3d(placed(_in_mode(image, _MODES[form.color])))


def _prepare_tiff(image: PillowImage, form: ImageForm) -> None:
    if image.tile[0][0] == "libtiff":
        _replace_raw_mode(image, _NATIVE_MODES)
    stored, read = image.tag_v2.get(_CHANNELS, 1), len(image.getbands())
    # What lies beside red, green and blue is no part of the colours that were asked for.
    if stored > read and (form.color == "raw" or read == 1):
        raise LossyImage(f"has {stored} channels, of which Pillow reads {read}; {AS_ARRAY}")


def _stored_values(
    image: PillowImage, file: IO[bytes], stored: PixelType, form: ImageForm
) -> NDArray[Any]:
    """The numbers that the file holds, where Pillow would scale them or cut them to 8 bits."""
    held = 32 if image.mode in ("I", "F") else 16 if image.mode.startswith("I;16") else 8
    if image.format == "PPM" and image.mode not in ("1", "F"):
        values = _netpbm_values(image, file, stored)
    elif image.format == "AVIF" and 8 < stored.bits <= (form.bits or 0):
        values = np.asarray(image, np.uint16) << stored.bits - 8  # The lost bits are not wanted.
    elif stored.bits > held:
        values = _both_bytes(image, file, stored)
    else:
        values = np.asarray(image)
        if image.format == "JPEG2000" or image.mode == "L":
            values = values >> held - stored.bits  # Pillow has stretched them over all its bits.
        if image.format == "JPEG2000" and stored.kind == "i":
            values = values.astype(np.int32) - (1 << stored.bits - 1)
    return np.atleast_3d(values.astype(stored.dtype, copy=False))


def _netpbm_values(image: PillowImage, file: IO[bytes], stored: PixelType) -> NDArray[Any]:
    decoder, _, offset, _ = image.tile[0]
    file.seek(offset)
    count = image.height * image.width * len(image.getbands())
    if decoder == "ppm_plain":
        values = np.array(re.sub(rb"#[^\r\n]*", b"", file.read()).split()[:count], stored.dtype)
    else:
        values = np.frombuffer(file.read(), stored.dtype.newbyteorder(">"), count)
    return values.reshape(image.height, image.width, len(image.getbands()))


def _both_bytes(image: PillowImage, file: IO[bytes], stored: PixelType) -> NDArray[Any]:
    """Pillow keeps the high bytes of 16-bit colours, so a second reading gets the low ones."""
    from PIL import Image

    again = Image.open(file)
    if image.format == "TIFF":
        again.seek(image.tell())
        is_plain = image.tag_v2.get(_PLANAR, 1) == 1
    else:  # A later frame of an animation is drawn over the earlier ones.
        is_plain = image.format == "PNG" and not image.tell()
    raw_mode = _replace_raw_mode(again, _LOW_BYTE_MODES) if is_plain else None
    if raw_mode not in _LOW_BYTE_MODES:
        other = (
            f"use bits = {stored.bits} for the highest eight, or " if image.format == "AVIF" else ""
        )
        raise LossyImage(
            f"has {stored.bits}-bit pixels, which Pillow cuts short; {other}{AS_ARRAY}"
        )
    values: NDArray[Any] = np.asarray(image, np.uint16) << 8 | np.asarray(again)
    return values[:, :, 1::2] if raw_mode == "LA;16B" else values


def _replace_raw_mode(image: PillowImage, replacements: dict[str, str]) -> str:
    """Has Pillow unpack the file's bytes in another way. Gives the raw mode that it had chosen."""
    for number, tile in enumerate(image.tile):
        raw_mode, *rest = [tile[3]] if isinstance(tile[3], str) else tile[3]
        arguments = replacements.get(raw_mode, raw_mode), *rest
        # A tile is a plain tuple in older versions of Pillow, and a named one in later ones.
        image.tile[number] = getattr(tile, "_make", tuple)((*tile[:3], arguments))
    return str(raw_mode)


def _highest_bits(values: NDArray[Any], stored: PixelType, form: ImageForm) -> NDArray[np.uint8]:
    keep = 'use color = "raw" to keep the values as they are'
    has_alpha = values.shape[2] in (2, 4)
    colors = values[:, :, :-1] if has_alpha else values
    low, high = colors.min().item(), colors.max().item()
    if stored.kind == "f" or low < 0 or high >> 16:
        raise LossyImage(f"has {values.dtype} values from {low} to {high}, with no scale; {keep}")
    if not form.bits or high >> form.bits:
        beyond = f", which is more than {form.bits} bits hold" if form.bits else ""
        raise LossyImage(
            f"has {stored.bits}-bit pixels, with values of up to {high}{beyond}; {keep}, or say "
            f"how many bits the images use, as in bits = {max(high.bit_length(), 8)}, to keep "
            "the highest eight of those"
        )
    # Opacity always spans all the bits that the file has.
    used = [min(form.bits, stored.bits)] * colors.shape[2] + [stored.bits] * has_alpha
    return np.asarray(values >> np.array([max(bits - 8, 0) for bits in used], np.uint8), np.uint8)


def _in_mode(image: PillowImage, mode: str) -> PillowImage:
    if mode != "RGBA" and ("transparency" in image.info or image.mode in ("RGBA", "LA", "PA")):
        image = image.convert("RGBA")
        *colors, alpha = (low < high for low, high in image.getextrema())
        if alpha and not any(colors):
            raise LossyImage('is blank without its transparency; use color = "rgba" to keep that')
    return image if image.mode == mode else image.convert(mode)
