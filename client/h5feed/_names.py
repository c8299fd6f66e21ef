"""Takes names as text or as bytes, since h5py returns them as either."""

from typing import Any


def as_text(name: Any) -> Any:
    """Decodes bytes as the server decodes the names in a file. Other values stay as they are."""
    return name.decode("utf-8", "surrogateescape") if isinstance(name, bytes | bytearray) else name
