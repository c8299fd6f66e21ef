"""Reads from HTTP servers through requests, and checks that each answer is the range asked for.

Where a URL redirects, all processes of a server go straight to the target for as long as that
answers. The URL's credentials go only to its own scheme, host and port.
"""

import contextlib
import functools
import http.client
import io
import re
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import requests
import urllib3

from h5feed_server.store import notes, retries
from h5feed_server.store.overlap import IN_FLIGHT
from h5feed_server.store.replies import SETTLED_AFTER, Reply, check_encoding
from h5feed_server.store.retries import LastingFault, PassingFault

_CONTENT_RANGE = re.compile(r"bytes +([0-9]+)-([0-9]+)/(?:([0-9]+)|\*)\s*", re.IGNORECASE)
_LINKED_TAGS = ("X-Linked-Etag", "X-Xet-Hash")
"""The headers in which a redirect of the Hugging Face Hub gives the version of its target."""
_FIRST_BYTES = 4096
_FEWEST_BYTES = 4096
"""An answer that brings fewer within `TIMEOUT` counts as silent."""
_MOST_SKIPPED = 4 << 20
"""The bytes by which an answer may begin before the range that was asked for."""
_EMPTY = "it is empty; check the URL"


class _Redirect(NamedTuple):
    """Where a URL has led. It is kept as a note."""

    target: str
    target_tag: str
    tag: str
    """The object's version, for as long as the target gives `target_tag`."""


class HttpService:
    """All threads of a process share one."""

    def __init__(self) -> None:
        self._session = requests.Session()
        for prefix in ("http://", "https://"):
            self._session.mount(prefix, _WatchingAdapter(pool_maxsize=2 * IN_FLIGHT))
        self._locks: dict[str, threading.Lock] = {}

    def matching(self, pattern: str) -> list[str]:
        """HTTP cannot list, so a URL stands for itself."""
        return [pattern]

    def locate(self, url: str) -> str:
        """Where a URL leads is asked anew, since that may have changed."""
        _forget_target(url)
        return url

    def describe(self, url: str) -> Reply:
        """It asks by GET, since a signature is valid for one method only."""
        reply = self.read(url, 0, _FIRST_BYTES)
        if reply.size is not None:
            return reply
        # A server may leave the size out, as in "bytes 0-9/*". The last byte's place gives it.
        with self._get(url, url, "-1") as answer:
            if answer.status_code == 200 and (length := _length(answer)):
                return reply._replace(size=length)
            return reply._replace(size=_content_range(answer)[1])

    def read(self, url: str, start: int, stop: int) -> Reply:
        if note := notes.get(url):
            if reply := self._read_target(url, note, start, stop):
                return reply
            # The target has expired. One thread asks for another, and the rest then use that.
            with self._locks.setdefault(url, threading.Lock()):
                if notes.get(url) == note:
                    try:
                        return self._read_origin(url, start, stop)
                    except (LastingFault, PassingFault):
                        _forget_target(url)  # The other threads need not fail one by one.
                        raise
            if (note := notes.get(url)) and (reply := self._read_target(url, note, start, stop)):
                return reply
        return self._read_origin(url, start, stop)

    def _read_origin(self, url: str, start: int, stop: int) -> Reply:
        with self._get(url, url, f"{start}-{stop - 1}") as answer:
            reply = _reply(answer, start, stop)
        if not answer.history:
            _forget_target(url)
            return reply
        linked = (step.headers.get(name) for step in answer.history for name in _LINKED_TAGS)
        tag = next(filter(None, linked), reply.tag)
        notes.put(url, _Redirect(answer.url, reply.tag, tag))
        return reply._replace(tag=tag)

    def _read_target(self, url: str, note: list[str], start: int, stop: int) -> Reply | None:
        """Services say in many ways that a target has expired, so any fault counts as that."""
        redirect = _Redirect(*note)
        with (
            contextlib.suppress(LastingFault, PassingFault),
            self._get(url, redirect.target, f"{start}-{stop - 1}") as answer,
        ):
            reply = _reply(answer, start, stop)
            if reply.tag == redirect.target_tag:
                return reply._replace(tag=redirect.tag)
        return None

    def _credentials(self, url: str) -> Any:
        """What requests takes as `auth`. Under None it looks in ~/.netrc for each host."""
        user_and_password = requests.utils.get_auth_from_url(url)
        return user_and_password if any(user_and_password) else None

    @contextlib.contextmanager
    def _get(self, url: str, target: str, wanted: str) -> Iterator[requests.Response]:
        """A successful answer from a URL or from its target, with the body yet to be read."""
        retries.check_pause(url)
        headers = {"Range": f"bytes={wanted}", "Accept-Encoding": "identity"}
        try:
            # This is the rule by which requests itself drops credentials at a redirect.
            auth = None if self._session.should_strip_auth(url, target) else self._credentials(url)
            with self._session.get(
                target, headers=headers, auth=auth, stream=True, timeout=retries.TIMEOUT
            ) as answer:
                if answer.status_code == 416 and wanted.startswith("0-"):
                    raise LastingFault(_EMPTY)
                if answer.status_code not in (200, 206):
                    raise retries.fault_of(url, answer.status_code, answer.headers)
                yield answer
        except requests.TooManyRedirects:
            raise LastingFault(
                "the server redirects in a loop; check the URL, and whether it needs a login"
            ) from None
        except requests.exceptions.SSLError as error:
            if "certificate" not in str(error).lower():  # A handshake can be cut like any answer.
                raise PassingFault("the TLS handshake fails") from None
            raise LastingFault(
                "its certificate cannot be verified; name the authority's in REQUESTS_CA_BUNDLE"
            ) from None
        except ValueError:
            raise LastingFault("it, or a redirect from it, is not a valid URL; check it") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            if "timed out" in str(error):
                raise PassingFault("the server is silent, or sends too slowly") from None
            raise PassingFault(f"the connection fails ({type(error).__name__})") from None


def _forget_target(url: str) -> None:
    if notes.get(url):  # Even an empty note takes a page of memory.
        notes.put(url, None)


def _reply(answer: requests.Response, start: int, stop: int) -> Reply:
    headers = answer.headers
    whole = answer.status_code == 200
    first, end, size = (0, _length(answer), _length(answer)) if whole else _content_range(answer)
    # Servers call a file of an unknown type HTML too, so the first bytes have to look like it.
    head = b""
    if "html" in headers.get("Content-Type", "").lower() and not first:
        head = answer.raw.read(1)
        if head in b"<\xef\r\n\t " or "Content-Encoding" in headers:
            raise LastingFault(
                "the server answers with a web page, as for a login or a preview; give the file's "
                "direct URL, and credentials if it needs any"
            )
    check_encoding(headers.get("Content-Encoding", ""))
    if whole and headers.get("Content-Length") == "0":
        raise LastingFault(_EMPTY)
    # Where the range covers the whole file, a server that supports ranges may still answer 200.
    if whole and (start or not 0 < end <= stop):
        raise LastingFault(retries.NO_RANGES)
    if not start - _MOST_SKIPPED <= first <= start < end:
        raise LastingFault("the server answers with another range than was asked for; download it")
    length = min(end, stop) - first
    data = head + answer.raw.read(length - len(head))
    if len(data) != length:
        raise PassingFault("the server's answers are cut short")
    # A server or a proxy may mark the same tag as weak in only some of its answers.
    tag = headers.get("ETag", "")
    modified = retries.timestamp(headers.get("Last-Modified", ""))
    recent = not tag.startswith('"') and retries.server_time(headers) - modified < SETTLED_AFTER
    return Reply(data[start - first :], size, tag.removeprefix("W/"), modified * 10**9, recent)


def _length(answer: requests.Response) -> int:
    length = answer.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else 0


def _content_range(answer: requests.Response) -> tuple[int, int, int | None]:
    """Where an answer's bytes start and stop, and the file's size if the server knows it."""
    if not (found := _CONTENT_RANGE.fullmatch(answer.headers.get("Content-Range", ""))):
        raise LastingFault("the server's answer has no valid Content-Range; download the file")
    return int(found[1]), int(found[2]) + 1, int(found[3]) if found[3] else None


class _WatchedStream(io.RawIOBase):
    """The bytes of one answer. A socket's own timeout begins anew with every byte that arrives."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._since, self._arrived = stream, time.monotonic(), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self._arrived += count
        if self._arrived >= _FEWEST_BYTES:
            self._since, self._arrived = time.monotonic(), 0
        elif time.monotonic() - self._since > retries.TIMEOUT:
            raise TimeoutError("timed out")
        return count

    def close(self) -> None:
        self._stream.close()
        super().close()


class _WatchedResponse(http.client.HTTPResponse):
    """An answer that times out where its headers or its body only trickle in."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.fp = io.BufferedReader(_WatchedStream(self.fp.detach()))


@functools.cache
def _watched(connection: type) -> type:
    return type(connection.__name__, (connection,), {"response_class": _WatchedResponse})


class _WatchingAdapter(requests.adapters.HTTPAdapter):
    """Has every connection, also one through a proxy, give a `_WatchedResponse`."""

    def get_connection_with_tls_context(self, *arguments: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*arguments, **options)
        pool.ConnectionCls = _watched(type(pool).ConnectionCls)
        return pool
