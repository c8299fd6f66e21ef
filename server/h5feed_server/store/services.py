"""The objects behind URLs: their names, their versions, and bytes of exactly one version.

An object that has no version is never taken for one that was seen before. `web`, `hub` and
`buckets` speak to the services.
"""

import contextlib
import functools
import glob
import hashlib
import re
import secrets
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import TypeVar

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import listing, printable, quoted
from h5feed_protocol.urls import CHOSEN_VERSION, shown
from h5feed_server.names import natural
from h5feed_server.store.buckets import PACKAGES, BucketService
from h5feed_server.store.replies import SETTLED_AFTER, Reply, Service, library
from h5feed_server.store.retries import REPLACED, LastingFault, PassingFault, host_of, retried
from h5feed_server.store.versions import FileVersion
from h5feed_server.usage import meter

T = TypeVar("T")

_HTTP = ("http", "https")
_SCHEMES = (*_HTTP, *PACKAGES, "hf")
_SIGNATURE = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|signature|policy|key-pair-id"
    r"|(access_)?token|sig|s[eptrv]|spr|sk\w+",
    re.IGNORECASE,
)
"""The parameters of a query that sign a request, and say nothing of which object it is for."""
_PROBES, _PROBE_SIZE = 4, 4096
_RETRY_READS_FOR, _RETRY_OPENING_FOR = 120.0, 8.0

_making_service = threading.Lock()
_confirmed: dict[FileVersion, float] = {}
"""When the latest look began that found each version unchanged."""
_confirming: dict[FileVersion, threading.Lock] = {}


def matching(pattern: str) -> list[str]:
    """The URLs that a glob matches."""
    service = _service(pattern)
    if not glob.has_magic(pattern) or CHOSEN_VERSION.search(pattern):
        return [pattern]

    def find() -> list[str]:
        # A name such as "scan[1].h5" means itself, where there is such an object.
        if "?" not in pattern and _scheme(pattern) not in _HTTP:
            with contextlib.suppress(LastingFault):
                service.describe(service.locate(pattern))
                return [pattern]
        return service.matching(pattern)

    if not (names := _opening(pattern, find)):
        raise ConfigError(f"no file matches {quoted(shown(pattern))}; check the pattern")
    return sorted(names, key=natural)


def version_of(url: str) -> FileVersion:
    service, name = _service(url), shown(url)
    located = _opening(url, lambda: service.locate(url))
    found = _opening(url, lambda: service.describe(located))
    if found.recent:
        time.sleep(SETTLED_AFTER)
        found = _opening(url, lambda: service.describe(located))
    content = found.tag or _opening(url, lambda: _probed(service, located, found))
    # A date that is still recent is only the time of the answer, or lies in the future.
    mtime = 0 if found.tag or found.recent else found.modified
    nonce = "" if found.tag or mtime else secrets.token_hex(16)
    query = urllib.parse.parse_qsl(url.partition("?")[2], keep_blank_values=True)
    choice = [pair for pair in query if not _SIGNATURE.fullmatch(pair[0])]
    resolved = f"{name} {hashlib.sha256(ascii(choice).encode()).hexdigest()}"
    return FileVersion(name, resolved, found.size or 0, content, mtime, url=located, nonce=nonce)


def fetch(version: FileVersion, start: int, stop: int) -> bytes:
    """A range of exactly this version. Raises DataError."""
    service = _service(version.name)
    try:
        data, same = retried(lambda: _read(service, version, start, stop), _RETRY_READS_FOR)
        if not same:
            # Where the bytes are of something else, a look may find a better cause, as a login.
            arrived = time.monotonic()
            retried(lambda: _confirm(service, version, arrived), _RETRY_READS_FOR)
        if same is False:
            raise LastingFault(REPLACED)
    except LastingFault as fault:
        raise DataError(f"cannot read {printable(version.name)}: {fault}") from None
    meter.now.fetched += len(data)
    meter.now.requests += 1
    return data


def _read(
    service: Service, version: FileVersion, start: int, stop: int
) -> tuple[bytes, bool | None]:
    """The bytes, and whether they are of this version, or None where the service does not say."""
    try:
        replies = list(_replies(service, version.url, start, stop))
    except LastingFault as fault:
        if str(fault) != REPLACED:
            raise
        return b"", False
    verdicts = {_is_of(version, reply) for reply in replies}
    same = False if False in verdicts else None if None in verdicts else True
    return b"".join(reply.data for reply in replies), same


def _replies(service: Service, url: str, start: int, stop: int) -> Iterator[Reply]:
    while start < stop:
        yield (reply := service.read(url, start, stop))
        start += len(reply.data)


def _is_of(version: FileVersion, reply: Reply) -> bool | None:
    """Whether a reply is of this version, or None where it does not say."""
    if reply.size not in (None, version.size):
        return False
    if version.mtime:
        return reply.modified == version.mtime if reply.modified else None
    return reply.tag == version.content if reply.tag and not version.nonce else None


def _confirm(service: Service, version: FileVersion, arrived: float) -> None:
    """Looks at an object again, after bytes have arrived that do not say which version they are of.

    One look serves all the reads that had ended before it began.
    """
    with _confirming.setdefault(version, threading.Lock()):
        if _confirmed.get(version, 0.0) < arrived:
            began, found = time.monotonic(), service.describe(version.url)
            same = _is_of(version, found)
            if same is None and not (version.mtime or version.nonce):
                raise PassingFault("the server no longer gives its ETag")
            if same is None:
                same = _probed(service, version.url, found) == version.content
            if not same:
                raise LastingFault(REPLACED)
            _confirmed[version] = began


def _probed(service: Service, url: str, found: Reply) -> str:
    """A digest of places that are spread evenly over an object, which stands in for its tag."""
    digest, size = hashlib.sha256(), found.size or 0
    last = max(size - _PROBE_SIZE, 0)
    for start in sorted({last * number // (_PROBES - 1) for number in range(_PROBES)}):
        stop = min(start + _PROBE_SIZE, size)
        if not start and len(found.data) == stop:
            digest.update(found.data)
        else:
            digest.update(b"".join(reply.data for reply in _replies(service, url, start, stop)))
    return f"probes {digest.hexdigest()}"


def _opening(url: str, call: Callable[[], T]) -> T:
    try:
        return retried(call, _RETRY_OPENING_FOR)
    except LastingFault as fault:
        hint = ""
        if _scheme(url) in _HTTP and "*" in shown(url):
            hint = "; an HTTP server cannot list its files, so name each in place of a glob"
        raise ConfigError(f"cannot open {printable(shown(url))}: {fault}{hint}") from None


def _scheme(url: str) -> str:
    scheme = url.partition("://")[0].lower()
    if scheme not in _SCHEMES:
        raise ConfigError(
            f"cannot open {printable(shown(url))}: give a path, or a URL that begins with one of "
            f"{listing(_SCHEMES)}"
        )
    return scheme


def _service(url: str) -> Service:
    scheme, bucket = _scheme(url), f"{host_of(url)}/"
    with _making_service:
        if scheme in PACKAGES:
            return _bucket(bucket, bool(CHOSEN_VERSION.search(url)))
        return _web(is_hub=scheme == "hf")


_bucket = functools.cache(BucketService)


@functools.cache
def _web(is_hub: bool) -> Service:
    library("requests")
    from h5feed_server.store import hub, web  # These import requests, which is optional.

    return hub.HubService() if is_hub else web.HttpService()
