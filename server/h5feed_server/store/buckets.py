"""Reads from S3, Google's and Azure's object stores through fsspec.

Each library finds its own credentials, and goes without where there are none. Its own retries are
turned off, since they would not wait where the service asks for a pause.
"""

import contextlib
import functools
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

from h5feed_protocol.urls import CHOSEN_VERSION
from h5feed_server.store import retries
from h5feed_server.store.overlap import IN_FLIGHT
from h5feed_server.store.replies import Reply, check_encoding, library
from h5feed_server.store.retries import LastingFault, PassingFault, Paused

PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
LISTING_TIMEOUT = 600.0

_SLOWEST = 4096
"""Bytes a second. fsspec shows no progress, so a read is given the time that it takes at this."""
_AZURE_URL = re.compile(r"az://(?:([^/@:]+)@([^/]+)|([^/@]+\.[^/@]+)/([^/]*))(.*)", re.IGNORECASE)
"""Has the container and the account's host, in either order, and then the blob's name."""


class BucketService:
    """One bucket, or one container of an account. All threads of a process share it."""

    def __init__(self, bucket: str, versioned: bool) -> None:
        """`bucket` is the start of a URL. `versioned` says that each URL chooses a version."""
        self._bucket, self._versioned = bucket, versioned
        self._scheme = bucket.partition("://")[0].lower()
        library(PACKAGES[self._scheme])
        self._anonymous = False
        self._system = functools.cache(self._connect)
        self._connecting = threading.Lock()

    def matching(self, pattern: str) -> list[str]:
        found = self._call("glob", pattern, detail=True, timeout=LISTING_TIMEOUT)
        names = [name for name in found if found[name]["type"] == "file"]
        if account := _split(pattern)[0]:
            names = [name.replace("/", f"@{account}/", 1) for name in names]
        return [f"{self._scheme}://{name}" for name in names]

    def locate(self, url: str) -> str:
        return url

    def describe(self, url: str) -> Reply:
        # Finding the credentials counts towards this time.
        info = self._call("info", url, refresh=True, timeout=3 * retries.TIMEOUT)
        if info["type"] != "file":
            raise LastingFault('it is not a file; name the files themselves, as in "folder/*.h5"')
        version = info.get("VersionId") or info.get("version_id") or info.get("generation")
        if (chosen := CHOSEN_VERSION.search(url)) and chosen[1] != str(version or "null"):
            raise LastingFault("the service gives another version than the URL names; check it")
        settings = info.get("content_settings") or {}
        check_encoding(info.get("contentEncoding") or settings.get("content_encoding") or "")
        tag = info.get("ETag") or info.get("etag") or version
        return Reply(b"", int(info["size"]), str(tag or ""))

    def read(self, url: str, start: int, stop: int) -> Reply:
        """fsspec gives neither a size nor a tag with the bytes."""
        timeout = 3 * retries.TIMEOUT + (stop - start) / _SLOWEST
        data = self._call("cat_file", url, start=start, end=stop, timeout=timeout)
        if not 0 < len(data) <= stop - start:
            raise LastingFault(retries.NO_RANGES if data else retries.REPLACED)
        return Reply(data)

    def _call(self, method: str, url: str, **options: Any) -> Any:
        anonymous = self._anonymous
        try:
            with library_faults(url):
                with self._connecting:
                    system = self._system(anonymous)
                return getattr(system, method)(_split(url)[1], **options)
        except _NoCredentials:
            self._anonymous = True
            if anonymous:
                raise
            return self._call(method, url, **options)
        except LastingFault as fault:
            if not anonymous or str(fault) != retries.REFUSED:
                raise
            # The next request looks for credentials again, since their source may have been down.
            self._anonymous = False
            self._system.cache_clear()
            raise LastingFault(
                "it is not public, and no credentials were found; set the service's usual variables"
            ) from None

    def _connect(self, anonymous: bool) -> Any:
        # An argument replaces the whole table of that name in the user's config for fsspec.
        fsspec = library("fsspec")
        kind = fsspec.get_filesystem_class(self._scheme)
        users = fsspec.config.apply_config(kind, {})
        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        options |= {"version_aware": True} if self._versioned else {}
        options |= {"anon": True} if anonymous else {}
        connect = {"s3": _connect_s3, "gs": _connect_google, "az": _connect_azure}[self._scheme]
        return connect(kind, self._bucket, users | options)


def _connect_s3(kind: Any, bucket: str, options: dict[str, Any]) -> Any:
    config = {
        "max_pool_connections": 2 * IN_FLIGHT,
        "read_timeout": retries.TIMEOUT,
        "connect_timeout": retries.TIMEOUT,
        "retries": {"total_max_attempts": 1},
    }
    system = kind(**options | {"config_kwargs": config | options.get("config_kwargs", {})})
    system.retries = 1
    return system


def _connect_google(kind: Any, bucket: str, options: dict[str, Any]) -> Any:
    """gcsfs always retries, and its errors have no headers. So answers are looked at before it."""

    async def inspect(session: Any, context: Any, request: Any) -> None:
        answer = request.response
        if answer.status == 429 or answer.status >= 500:
            answer.close()
            raise retries.fault_of(bucket, answer.status, answer.headers)

    trace = library("aiohttp").TraceConfig()
    trace.on_request_end.append(inspect)
    session = {"trace_configs": [trace]} | options.get("session_kwargs", {})
    return kind(**options | {"session_kwargs": session})


def _connect_azure(kind: Any, bucket: str, options: dict[str, Any]) -> Any:
    if host := _split(bucket)[0]:
        account = host.partition(".")[0].lower()
        if _configured_account(options) not in ("", account):
            # adlfs takes these from the environment whatever it is told, and they are another
            # account's. In this subclass they stay unset.
            unset = property(lambda system: None, lambda system, value: None)
            secrets = dict.fromkeys(("connection_string", "account_key", "sas_token"), unset)
            kind = type(kind.__name__, (kind,), secrets)
            options |= {"account_host": None}
        options |= {"account_name": account}
        if "." in host:
            options |= {"account_host": host.replace(".dfs.", ".blob.", 1)}
    system = kind(**options)
    system.service_client._config.retry_policy.total_retries = 0
    return system


def _configured_account(options: dict[str, Any]) -> str:
    """The Azure account that the user's settings are for, or "" where they name none."""
    connection = options.get("connection_string") or os.getenv("AZURE_STORAGE_CONNECTION_STRING")
    if not connection:
        return str(options.get("account_name") or os.getenv("AZURE_STORAGE_ACCOUNT_NAME") or "")
    named = re.search(r"AccountName=([^;]+)", connection, re.IGNORECASE)
    named = named or re.search(r"BlobEndpoint=\w+://([^.;/]+)", connection, re.IGNORECASE)
    return named[1] if named else "unnamed account"


def _split(url: str) -> tuple[str, str]:
    """The host of the Azure account that a URL names, if any, and the URL without it."""
    if not (found := _AZURE_URL.fullmatch(url)):
        return "", url
    return found[2] or found[3], f"az://{found[1] or found[4]}{found[5]}"


class _NoCredentials(LastingFault):
    """The library has looked for credentials in all of its places, and found none."""


@contextlib.contextmanager
def library_faults(url: str) -> Iterator[None]:
    """Surrounds a request that a library makes, and turns its errors into faults."""
    retries.check_pause(url)
    try:
        yield
    except (PassingFault, Paused):
        raise
    except Exception as error:
        raise _fault_of(url, error) from None


def _fault_of(url: str, error: Exception) -> Exception:
    """The libraries have no common errors, but name theirs alike."""
    kind = type(error).__name__
    # Only s3fs raises PermissionError. The others give the status, each in its own way.
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return LastingFault(retries.REFUSED)
    for cause in (error, error.__cause__):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            facts = response.get("ResponseMetadata", {})
            status, headers = facts.get("HTTPStatusCode"), facts.get("HTTPHeaders", {})
        else:
            status, headers = (
                getattr(response, "status_code", None),
                getattr(response, "headers", {}),
            )
        status = status or (kind == "HttpError" and getattr(error, "code", None))
        if isinstance(status, int) and status >= 400:
            return retries.fault_of(url, status, headers)
    if isinstance(error, FileNotFoundError):
        return LastingFault(retries.MISSING)
    if re.search("Credential|Auth|Profile", kind):
        absent = kind in ("NoCredentialsError", "ClientAuthenticationError")
        return (_NoCredentials if absent else LastingFault)(
            f"there are no valid credentials ({kind}); set the service's usual variables"
        )
    if isinstance(error, ValueError) or "Validation" in kind:
        return LastingFault(f"the URL or a setting is not valid ({kind}); check them")
    if isinstance(error, TimeoutError):
        return PassingFault("the server is silent, or sends too slowly")
    return PassingFault(f"the request fails ({kind})")
