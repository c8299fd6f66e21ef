"""A worker's open files. Their number is capped, and each is what the catalog saw."""

import os
from collections import OrderedDict

from h5feed_protocol.columns import Bytes
from h5feed_server import memory
from h5feed_server.catalog.files import Stamp, handle_allowance, stamp_of

_MOST_HANDLES = 4096


class OpenFile:
    def __init__(self, path: str, stamp: Stamp) -> None:
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._size = stamp[1]
        self._mapping: Bytes | None = None
        if stamp_of(os.fstat(self.descriptor)) != stamp:
            os.close(self.descriptor)
            raise OSError("the file was changed")

    def mapping(self, keep: bool) -> Bytes:
        """A mapping that is not kept takes its page tables with it."""
        mapping = self._mapping
        if mapping is None:
            mapping = memory.view(self.descriptor, self._size, writable=False)
        self._mapping = mapping if keep else None
        return mapping

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            count = os.preadv(self.descriptor, [buffer], offset)
            if not count:
                raise OSError("the file ends too early")
            buffer, offset = buffer[count:], offset + count


class OpenFiles:
    def __init__(self) -> None:
        self.allowance = min(handle_allowance(), _MOST_HANDLES)
        self._open: OrderedDict[tuple[str, Stamp], OpenFile] = OrderedDict()

    def get(self, path: str, stamp: Stamp) -> OpenFile:
        """The file stays open until the next call."""
        key = path, stamp
        if key in self._open:
            self._open.move_to_end(key)
            return self._open[key]
        if len(self._open) >= self.allowance:
            os.close(self._open.popitem(last=False)[1].descriptor)
        self._open[key] = file = OpenFile(path, stamp)
        return file

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1].descriptor)
