"""Proposes `decode` for a field of image files, from the headers of a few of them."""

import io
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from h5feed_protocol.text import quoted
from h5feed_server.inspection import words

_SIGNATURES = {b"\xff\xd8\xff": "JPEG", b"\x89PNG\r\n": "PNG"}
_COMMON_SIZE = [224, 224]
# These are Pillow's names for 16-bit grey, and for the other images of one channel.
_DEEP_MODES = {"I", "I;16", "I;16B"}
_FLAT_MODES = {"1", "L", "P"}


class ImageHeader(NamedTuple):
    """What the start of an image file says."""

    size: tuple[int, int]
    mode: str


class ProposedDecoding(NamedTuple):
    """The keys to add to a field of image files, and the note that explains them."""

    keys: dict[str, Any]
    note: str


def image_format(data: bytes) -> str | None:
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return "WebP"
    return next((name for start, name in _SIGNATURES.items() if data.startswith(start)), None)


def propose_decoding(name: str, files: Sequence[bytes]) -> ProposedDecoding:
    """`files` are some of the field's values, of which the first looks like an image file."""
    holds = f"{quoted(name)} holds {image_format(files[0])} files"
    try:
        headers = list(filter(None, map(_header, files)))
    except ImportError:
        remedy = 'For pixels, run pip install "h5feed[images]", and add decode = "image".'
        return ProposedDecoding({}, f"{holds}, which come as their bytes. {remedy}")
    if not headers:
        return ProposedDecoding({}, f"{holds}, which seem damaged, and come as their bytes.")
    keys: dict[str, Any] = {"decode": "image"}
    sentences = [f"{holds}; for their bytes, remove decode."]
    modes = {header.mode for header in headers}
    if modes <= _DEEP_MODES or (modes <= _FLAT_MODES and words.says(name, words.LABELS)):
        keys["color"] = "raw"
        sentences.append('They are taken for masks or depth, whose values color = "raw" keeps.')
    elif modes == {"L"}:
        keys["color"] = "gray"
    [(width, height), *others] = {header.size for header in headers}
    if others:
        keys["resize"] = _COMMON_SIZE
        sentences.append(
            "Their sizes differ, so resize stretches them to one. To keep their proportions, set "
            "resize = 256 and give the dataset crop = [224, 224]."
        )
    else:
        keys["resize"] = [height, width]
        sentences.append("Those that were looked at have the size in resize, which all then get.")
    return ProposedDecoding(keys, " ".join(sentences))


def _header(data: bytes) -> ImageHeader | None:
    from PIL import Image

    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP")) as image,
        ):
            return ImageHeader(image.size, image.mode)
    except Exception:  # Pillow's parsers raise nearly every kind.
        return None
