"""A file's version: what must stay the same for anything derived from the file to stay true."""

import hashlib

import msgspec


class FileVersion(msgspec.Struct, frozen=True):
    """One data file, as it was when it was looked at. Saved indexes and blocks are keyed by it."""

    name: str
    """The path, or the URL without credentials and query. Only this may be shown or sent."""
    resolved: str
    """The same for every way of naming the file. It holds no secret."""
    size: int
    content: str
    """The ETag of a URL that has one, and otherwise a digest of probes."""
    mtime: int = 0
    """Of a URL, it is the Last-Modified, and is set only where there is no ETag."""
    ctime: int = 0
    inode: int = 0
    """Only a hint to look again, since some mounts give an untouched file a new one."""
    device: int = 0
    url: str = ""
    """The URL to read from, secrets included. It is empty for a local file."""
    nonce: str = ""
    """Random, where a service gives no version, so that no later look shares this one's key."""
    fault: str = ""
    """Why there is no version of the file, where a dataset may do without it."""

    def __repr__(self) -> str:
        return f"<version of {self.name!r}>"

    @property
    def key(self) -> str:
        parts = ascii((self.resolved, self.size, self.content, self.mtime, self.ctime)) + self.nonce
        return hashlib.sha256(parts.encode()).hexdigest()[:32]
