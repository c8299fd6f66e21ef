"""Sizes as people type them."""

import re

from h5feed_protocol.text import quoted

_SIZE = re.compile(
    r"([0-9]{1,20}(?:\.[0-9]{0,9})?|\.[0-9]{1,9})\s*(?:([kmgt])i?)?b?", re.IGNORECASE
)
_SMALLEST, _LARGEST = 1 << 10, 1 << 50


def parse_size(value: object) -> int:
    """Bytes. G, GB and GiB all mean 2**30, as they do for RAM. Raises ValueError."""
    found = _SIZE.fullmatch(str(value).strip())
    if not found:
        raise ValueError(f'{quoted(value)} is not a size; write for example "8GiB" or "1.5 GB"')
    size = int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))
    if not _SMALLEST <= size <= _LARGEST:
        raise ValueError(
            f"{quoted(value)} means {size} bytes, which is outside 1 KiB to 1 PiB; "
            'give a unit, as in "8GiB"'
        )
    return size


def setting(size: int) -> str:
    """A round value, as the config takes it, that is at least this size."""
    if size > 10 << 30:
        return f'"{-(-size >> 30)}GiB"'
    return f'"{-(-size >> 20)}MiB"'
