"""Files on a disk or a mount: their versions, their changes and their bytes."""

import contextlib
import fcntl
import os
import resource
import stat
import weakref
import zlib
from collections.abc import Iterable

from h5feed_protocol.columns import Bytes
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.permutation import Indices
from h5feed_protocol.text import printable
from h5feed_server import memory
from h5feed_server.store.versions import FileVersion

PROBE_SIZE = 4096

_PROBED_WHOLE_UP_TO = 64 << 10
_FEWEST_PROBES, _MOST_PROBES, _BYTES_PER_PROBE = 4, 32, 4 << 20
_LONGEST_ANNOUNCEMENT = 512 << 10
"""The kernel cuts a longer announcement to about its read-ahead size."""


class LocalFile:
    """An open descriptor. It is closed when the last reference to this object goes."""

    def __init__(self, descriptor: int, size: int) -> None:
        weakref.finalize(self, os.close, descriptor).atexit = False
        self.descriptor, self.size = descriptor, size
        self._mapping: Bytes | None = None
        self._mappable = True

    def announce(self, starts: Indices, stops: Indices) -> None:
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            for offset in range(start, stop, _LONGEST_ANNOUNCEMENT):
                size = min(stop - offset, _LONGEST_ANNOUNCEMENT)
                os.posix_fadvise(self.descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            count = os.preadv(self.descriptor, [buffer], offset)
            if not count:
                raise OSError("the file ends too early")
            buffer, offset = buffer[count:], offset + count

    def read(self, offset: int, size: int) -> bytes | bytearray:
        data = os.pread(self.descriptor, size, offset)
        if len(data) == size:
            return data
        whole = bytearray(size)  # A mount may answer with a part.
        self.read_into(memoryview(whole), offset)
        return whole

    def mapping(self, keep: bool) -> Bytes | None:
        """A mapping that is not kept takes its page tables with it."""
        mapping = self._mapping
        if mapping is None and self._mappable:
            try:
                mapping = memory.view(self.descriptor, self.size, writable=False)
            except OSError:  # A mount with direct_io refuses, and so does `ulimit -v`.
                self._mappable = False
        self._mapping = mapping if keep else None
        return mapping


def open_version(version: FileVersion) -> LocalFile:
    """Whether the content is still that of the version is for `change` to say."""
    file = LocalFile(os.open(version.name, os.O_RDONLY | os.O_NONBLOCK), version.size)
    status = os.fstat(file.descriptor)
    if (status.st_size, status.st_mtime_ns) != (version.size, version.mtime):
        raise OSError("the file was changed")
    return file


def version_of(path: str) -> FileVersion:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise ConfigError(
                f'{printable(path)} is not a file; name the files themselves, as in "folder/*.h5"'
            )
        refuse_if_held(path)
        content = _content(path, status.st_size)
    except OSError as error:
        hint = "separate folders with /" if "\\" in path else "check the path and its permissions"
        raise ConfigError(f"cannot open {printable(path)}: {error.strerror}; {hint}") from None
    times = status.st_mtime_ns, status.st_ctime_ns
    resolved = os.path.realpath(path)
    return FileVersion(
        path, resolved, status.st_size, content, *times, status.st_ino, status.st_dev
    )


def refuse_if_held(path: str) -> None:
    """Raises ConfigError while HDF5 has the file locked for writing, as h5py would.

    What the writer has yet to write reads as zeros. Where locks do not work, nothing can be told.
    """
    # A worker never lets HDF5 lock, and keeps what the user had set in a variable of its own.
    setting = os.environ.get("H5FEED_FILE_LOCKING", os.environ.get("HDF5_USE_FILE_LOCKING"))
    if setting in ("FALSE", "0"):
        return
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                f"{printable(path)} is open for writing, so it may not be whole; close it in the "
                "program that writes it, also where that is your own"
            ) from None


def probe(path: str, offsets: Iterable[int], size: int = PROBE_SIZE) -> list[int]:
    """A checksum of the bytes at each offset."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
        return [zlib.crc32(os.pread(descriptor, size, offset)) for offset in offsets]
    finally:
        os.close(descriptor)


class ChangeDetector:
    """Says whether local files still hold what their versions describe.

    Another size or mtime is a change. Another ctime or inode is only a reason to compare probes of
    the content, since `chmod`, a new link and some mounts cause those too.
    """

    def __init__(self) -> None:
        self._cleared: dict[FileVersion, tuple[int, int]] = {}
        """The ctime and inode at which a file's probes were last found unchanged."""

    def change(self, version: FileVersion, probes: dict[int, int] | None = None) -> str | None:
        """What has happened to the file, if anything. `probes` has further checksums by offset."""
        if version.url:  # Each answer from a URL is checked as it arrives.
            return None
        try:
            status = os.stat(version.name)
            if (status.st_size, status.st_mtime_ns) == (version.size, version.mtime):
                hints = status.st_ctime_ns, status.st_ino
                if hints == (version.ctime, version.inode) or hints == self._cleared.get(version):
                    return None
                same = _content(version.name, version.size) == version.content
                if same and (not probes or probe(version.name, probes) == list(probes.values())):
                    self._cleared[version] = hints
                    return None
        except OSError as error:
            return f"can no longer be opened ({error.strerror})"
        if status.st_ino != version.inode:
            return "was replaced"
        return "was cut short" if status.st_size < version.size else "was changed"


def handle_allowance() -> int:
    """The files that one kind of handle may keep open. Transforms need some too."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def _content(path: str, size: int) -> str:
    if size <= _PROBED_WHOLE_UP_TO:
        checksums = probe(path, [0], size)
    else:
        count = min(_FEWEST_PROBES + size // _BYTES_PER_PROBE, _MOST_PROBES)
        checksums = probe(path, (n * (size - PROBE_SIZE) // (count - 1) for n in range(count)))
    return f"{zlib.crc32(repr(checksums).encode()):08x}"
