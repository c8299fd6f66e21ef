"""Makes encoded images, and says what Pillow reads from them."""

import io
import struct
import zlib

import h5py
import numpy as np
from PIL import Image, ImageOps

SIZES = [(20, 30), (33, 21), (24, 24), (40, 26), (22, 45), (25, 31)]


def encoded(height, width, seed=0, kind="JPEG", channels=3):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)
    return saved(Image.fromarray(pixels.squeeze()), kind)


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pillows(data, mode="RGB", size=None):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert(mode)
    return np.atleast_3d(image.resize(size, Image.Resampling.BILINEAR) if size else image)


def exif(orientation, order="<"):
    """The EXIF block of a camera that was held in this way."""
    entry = struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 274, 3, 1, orientation, 0, 0)
    return b"Exif\0\0" + (b"II" if order == "<" else b"MM") + entry


def deep(channels, bits=12, height=6, width=8):
    """16-bit values that use so many bits, up to the last."""
    values = np.random.default_rng(bits).integers(1 << bits, size=(height, width, channels))
    values[0, 0] = (1 << bits) - 1
    return values.astype("u2")


def png(values, bits=16):
    """A PNG of a depth that Pillow does not write."""
    height, width, channels = values.shape
    if bits == 16:
        rows = values.astype(">u2")
    else:
        rows = np.packbits(np.unpackbits(values, axis=2)[:, :, -bits:].reshape(height, -1), axis=1)
    header = struct.pack(">IIBB3x", width, height, bits, {1: 0, 2: 4, 3: 2, 4: 6}[channels])
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (b"IHDR" + header, b"IDAT" + pixels, b"IEND")
    )


def tiff(*pages, order="<", deflate=False):
    """A TIFF of any type. A page is its values, and the tags that it has beyond the usual."""
    data = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8)
    for number, (values, extra) in enumerate(pages):
        height, width, channels = values.shape
        strip = values.astype(values.dtype.newbyteorder(order)).tobytes()
        strip = zlib.compress(strip) if deflate else strip
        tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1}
        tags |= {262: 1 + (channels > 2), 273: 0, 277: channels, 278: height, 279: len(strip)}
        tags |= {339: " uif".index(values.dtype.kind), **extra}
        tags[273] = len(data) + 6 + 12 * len(tags)
        data += struct.pack(f"{order}H", len(tags))
        for tag, value in sorted(tags.items()):
            shorts = np.array(value, f"{order}u2")
            data += struct.pack(f"{order}HHI4s", tag, 3, shorts.size, shorts.tobytes())
        following = tags[273] + len(strip) if number + 1 < len(pages) else 0
        data += struct.pack(f"{order}I", following) + strip
    return data


def variable(images):
    """The arguments of `create_dataset` for a row of variable length for each image."""
    rows = np.empty(len(images), h5py.vlen_dtype(np.uint8))
    for at, data in enumerate(images):
        rows[at] = np.frombuffer(data, np.uint8)
    return {"data": rows}


def padded(images):
    longest = max(map(len, images))
    return np.array([np.frombuffer(data.ljust(longest, b"\0"), np.uint8) for data in images])
