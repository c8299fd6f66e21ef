"""Speaks to the services behind URLs: HTTP servers through requests, buckets through fsspec.

Faults that may pass are retried with back-off. No message here holds a credential or a query: a
library's own text, which may quote the URL, is never passed on whole.
"""

import contextlib
import functools
import glob
import hashlib
import importlib
import random
import re
import threading
import time
import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import listing, printable, quoted
from h5feed_server.names import natural
from h5feed_server.store.overlap import IN_FLIGHT
from h5feed_server.store.versions import FileVersion, shown
from h5feed_server.usage import meter

T = TypeVar("T")

_HTTP = ("http", "https")
_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs", "hf": "huggingface_hub"}
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|signature|policy|key-pair-id"
    r"|(access_)?token|sig|s[eptrv]|spr|sk\w+",
    re.IGNORECASE,
)
"""The parameters of a query that sign a request, and say nothing of which object it is for."""
_CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-([0-9]+)/([0-9]+)")
_PASSING_STATUSES = (408, 425, 429)
_FIRST_BYTES = 4096

TIMEOUT = 10.0
"""Seconds of silence after which a request is made again."""
_RETRY_READS_FOR, _RETRY_OPENING_FOR = 120.0, 8.0
_FEWEST_TRIES = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 8.0

_MISSING = "there is no such object; check the URL"
_REFUSED = "access is refused; check the credentials, and whether a signature has expired"
_NO_RANGES = (
    "the server ignores ranges and would send the whole file for each read; download the file, or "
    "use a server that supports Range"
)
_REPLACED = (
    "it was replaced while it was served; restore it, or load it anew by sending the daemon SIGHUP "
    "or by calling h5feed.open again"
)


class _LastingFault(Exception):
    """A fault that asking again would not mend. Its text gives the cause and the remedy."""


class _PassingFault(Exception):
    """A fault that may pass. Its text gives the cause."""


def matching(pattern: str) -> list[str]:
    """The URLs that a glob matches. HTTP cannot list, so such a URL stands for itself."""
    scheme = _scheme(pattern)
    if scheme in _HTTP or not glob.has_magic(pattern):
        return [pattern]
    names = _opening(pattern, lambda: _bucket(scheme).matching(pattern))
    if not names:
        raise ConfigError(f"no file matches {quoted(shown(pattern))}; check the pattern")
    return sorted(names, key=natural)


def version_of(url: str) -> FileVersion:
    size, tag = _opening(url, lambda: _service(url).describe(url))
    name = shown(url)
    query = urllib.parse.parse_qsl(url.partition("?")[2], keep_blank_values=True)
    choice = [pair for pair in query if not _SIGNATURE.fullmatch(pair[0])]
    resolved = f"{name} {hashlib.sha256(ascii(choice).encode()).hexdigest()}"
    return FileVersion(name, resolved, size, tag, url=url)


def fetch(version: FileVersion, start: int, stop: int) -> bytes:
    """A range of exactly this version. Raises DataError."""
    service = _service(version.url)
    try:
        data = _retried(lambda: service.fetch(version, start, stop), _RETRY_READS_FOR)
    except _LastingFault as fault:
        raise DataError(f"cannot read {printable(version.name)}: {fault}") from None
    meter.now.fetched += len(data)
    meter.now.requests += 1
    return data


def _opening(url: str, call: Callable[[], T]) -> T:
    try:
        return _retried(call, _RETRY_OPENING_FOR)
    except _LastingFault as fault:
        hint = ""
        if _scheme(url) in _HTTP and "*" in shown(url):
            hint = "; an HTTP server cannot list its files, so name each in place of a glob"
        raise ConfigError(f"cannot open {printable(shown(url))}: {fault}{hint}") from None


def _retried(call: Callable[[], T], seconds: float) -> T:
    deadline, pause, tries = time.monotonic() + seconds, _FIRST_PAUSE, 0
    while True:
        try:
            return call()
        except _PassingFault as fault:
            tries += 1
            if tries >= _FEWEST_TRIES and time.monotonic() > deadline:
                raise _LastingFault(
                    f"{fault}, in {tries} tries; check the address, the network and the server"
                ) from None
        time.sleep(pause * random.uniform(0.5, 1))
        pause = min(2 * pause, _LONGEST_PAUSE, seconds / 4)


class _HttpService:
    """Reads from HTTP servers, and checks that each answer is the range that was asked for."""

    def __init__(self) -> None:
        self._requests = _library("requests")
        self._faults = self._requests.RequestException, _library("urllib3").exceptions.HTTPError
        self._session = self._requests.Session()
        for scheme in _HTTP:
            adapter = self._requests.adapters.HTTPAdapter(pool_maxsize=2 * IN_FLIGHT)
            self._session.mount(f"{scheme}://", adapter)

    def describe(self, url: str) -> tuple[int, str]:
        """The size and the tag. It asks by GET, since a signature is valid for one method only."""
        data, size, tag = self._get(url, 0, _FIRST_BYTES)
        return size, tag or f"untagged {hashlib.sha256(data).hexdigest()}"

    def fetch(self, version: FileVersion, start: int, stop: int) -> bytes:
        parts = []
        while start < stop:
            data, size, tag = self._get(version.url, start, stop)
            if size != version.size or (tag and tag != version.content):
                raise _LastingFault(_REPLACED)
            parts.append(data)
            start += len(data)
        return b"".join(parts)

    def _get(self, url: str, start: int, stop: int) -> tuple[bytes, int, str]:
        """The bytes, the file's size and its tag. HTTP lets a server send only the first bytes."""
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            with self._session.get(url, headers=headers, stream=True, timeout=TIMEOUT) as answer:
                length, size = _extent(answer.status_code, answer.headers, start, stop)
                data = answer.raw.read(length)
                tag = answer.headers.get("ETag") or answer.headers.get("Last-Modified", "")
        except self._requests.exceptions.SSLError as error:
            if "certificate" not in str(error).lower():  # A handshake can be cut like any answer.
                raise _PassingFault("the TLS handshake fails") from None
            raise _LastingFault(
                "its certificate cannot be verified; name the authority's in REQUESTS_CA_BUNDLE"
            ) from None
        except ValueError:
            raise _LastingFault("that is not a valid URL; check it") from None
        except self._faults as error:
            raise _PassingFault(f"the connection fails ({type(error).__name__})") from None
        if len(data) != length:
            raise _PassingFault("the server's answers are cut short")
        return data, size, tag


def _extent(status: int, headers: Mapping[str, str], start: int, stop: int) -> tuple[int, int]:
    """How many bytes of the range an answer holds, and the size of the whole file."""
    if status == 206:
        found = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
        first, last, size = map(int, found.groups()) if found else (-1, -1, 0)
        if not start == first <= last < min(stop, size):
            raise _LastingFault("the server answers with another range than was asked for")
        return last + 1 - first, size
    # Where the range covers the whole file, a server that supports ranges may still answer 200.
    length = headers.get("Content-Length", "")
    if status == 200 and not start and length.isdecimal() and 0 < int(length) <= stop:
        return int(length), int(length)
    if status in _PASSING_STATUSES or status >= 500:
        raise _PassingFault(f"the server answers {status}")
    reasons = {
        200: _NO_RANGES,
        401: _REFUSED,
        403: _REFUSED,
        404: _MISSING,
        410: _MISSING,
        416: _REPLACED if start else "it is empty; check the URL",
    }
    raise _LastingFault(reasons.get(status, f"the server answers {status}; check the URL"))


class _BucketService:
    """Reads from one kind of object store, with the credentials that its library finds."""

    def __init__(self, scheme: str) -> None:
        _library(_PACKAGES[scheme])
        self._scheme = scheme
        fsspec = _library("fsspec")
        options: dict[str, Any] = {}
        if scheme == "s3":
            timeouts = {"read_timeout": TIMEOUT, "connect_timeout": TIMEOUT}
            # An argument replaces the whole table of that name in the user's config for fsspec.
            users = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
            options["config_kwargs"] = {"max_pool_connections": 2 * IN_FLIGHT, **timeouts, **users}
        # The Hub's library reads a range through an open file, which would fetch 5 MiB beyond it.
        self._read_options = {"cache_type": "none"} if scheme == "hf" else {}
        self._system = self._call(fsspec.filesystem, scheme, use_listings_cache=False, **options)
        self._confirmed: dict[FileVersion, float] = {}
        self._locks: dict[FileVersion, threading.Lock] = {}

    def matching(self, pattern: str) -> list[str]:
        """A name such as "scan[1].h5" means itself, where there is such an object."""
        if "?" not in pattern:  # s3fs drops "?versionId=…", and would find the latest version.
            with contextlib.suppress(_LastingFault):
                self.describe(pattern)
                return [pattern]
        found = self._call(self._system.glob, pattern, detail=True)
        return [f"{self._scheme}://{name}" for name in found if found[name]["type"] == "file"]

    def describe(self, url: str) -> tuple[int, str]:
        info = self._call(self._system.info, url, refresh=True)
        if info["type"] != "file":
            raise _LastingFault('it is not a file; name the files themselves, as in "folder/*.h5"')
        tags = (info.get(name) for name in ("ETag", "etag", "blob_id", "LastModified"))
        return int(info["size"]), str(next(filter(None, tags), ""))

    def fetch(self, version: FileVersion, start: int, stop: int) -> bytes:
        try:
            data: bytes = self._call(
                self._system.cat_file, version.url, start=start, end=stop, **self._read_options
            )
        except _PassingFault:
            self._confirm(version)  # A range past the end of a replacement fails too.
            raise
        self._confirm(version)
        if len(data) == version.size > stop - start:
            raise _LastingFault(_NO_RANGES)
        if len(data) != stop - start:
            raise _PassingFault("the server's answers are not of the length that was asked for")
        return data

    def _confirm(self, version: FileVersion) -> None:
        """fsspec gives no tag with the bytes, so the object is looked at again after they came.

        One look serves all the reads that had ended before it began.
        """
        arrived = time.monotonic()
        with self._locks.setdefault(version, threading.Lock()):
            if self._confirmed.get(version, 0.0) < arrived:
                began = time.monotonic()
                if self.describe(version.url) != (version.size, version.content):
                    raise _LastingFault(_REPLACED)
                self._confirmed[version] = began

    def _call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return function(*arguments, **options)
        except FileNotFoundError:
            raise _LastingFault(_MISSING) from None
        except Exception as error:
            if _is_refusal(error):
                raise _LastingFault(_REFUSED) from None
            # The libraries have no common errors, but name theirs alike.
            kind = type(error).__name__
            if re.search("Credential|Auth|Profile|Gated", kind):
                raise _LastingFault(
                    f"there are no valid credentials ({kind}); set the service's usual variables"
                ) from None
            if isinstance(error, ValueError) or "Validation" in kind:
                raise _LastingFault(
                    f"the URL or a setting is not valid ({kind}); check them"
                ) from None
            raise _PassingFault(f"the request fails ({kind})") from None


def _is_refusal(error: Exception) -> bool:
    """Only s3fs raises PermissionError. The others give the status, each in its own way."""
    statuses = (
        getattr(error, "code", None),
        getattr(error, "status_code", None),
        getattr(getattr(error, "response", None), "status_code", None),
    )
    return (
        isinstance(error, PermissionError)
        or (isinstance(error, OSError) and str(error).startswith("Forbidden"))
        or any(status in (401, 403) for status in statuses)
    )


def _scheme(url: str) -> str:
    scheme = url.partition("://")[0].lower()
    if scheme not in (*_HTTP, *_PACKAGES):
        raise ConfigError(
            f"cannot open {printable(shown(url))}: give a path, or a URL that begins with one of "
            f"{listing([*_HTTP, *_PACKAGES])}"
        )
    return scheme


def _service(url: str) -> _HttpService | _BucketService:
    scheme = _scheme(url)
    return _http() if scheme in _HTTP else _bucket(scheme)


_http = functools.cache(_HttpService)
_bucket = functools.cache(_BucketService)


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        further = f" {name}" if name in _PACKAGES.values() and name != "s3fs" else ""
        raise ConfigError(
            f"reading this URL needs {name}; run `pip install 'h5feed[remote]'{further}`"
        ) from None
