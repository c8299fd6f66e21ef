"""A file's version: what must stay the same for anything derived from the file to stay true."""

import hashlib
import re

import msgspec

CHOSEN_VERSION = re.compile(r"^[^?]*\?(?:versionId|versionid|generation)=([^&?]+)$")
"""How a URL of S3, of Azure and of Google's store names one version of an object."""

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_AZURE_CONTAINER = re.compile(r"az://[a-z0-9$-]+@[^/@]+(/|$)")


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

    def __repr__(self) -> str:
        return f"<version of {self.name!r}>"

    @property
    def key(self) -> str:
        parts = ascii((self.resolved, self.size, self.content, self.mtime, self.ctime)) + self.nonce
        return hashlib.sha256(parts.encode()).hexdigest()[:32]


def is_url(location: str) -> bool:
    return _SCHEME.match(location) is not None


def shown(location: str) -> str:
    """A path as it is, and a URL without its user, password and query.

    The version that a bucket's URL chooses is no secret, and stays.
    """
    if not is_url(location):
        return location
    scheme, _, rest = location.partition("://")
    if scheme.lower() in ("http", "https"):
        rest = re.split(r"[?#]", rest)[0]
    elif not CHOSEN_VERSION.search(rest):
        # Here "?" is a glob's wildcard, unless a parameter follows, as in a pasted signature.
        rest = re.split(r"\?[\w-]+=", rest)[0]
    if _AZURE_CONTAINER.match(location):  # What stands before its "@" is no user.
        return f"{scheme}://{rest}"
    # A secret key often holds a slash, which would otherwise seem to end the host.
    rest = re.sub(r"^[^/:@\[]*:(?![0-9]*/)[^@]*@", "", rest)
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"
