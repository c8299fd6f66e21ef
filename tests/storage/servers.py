"""Servers of a local folder, for tests and benchmarks: plain HTTP with faults, and real S3.

Both listen on loopback only, and neither opens a connection of its own.
"""

import collections
import contextlib
import email.utils
import functools
import html
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import urllib.parse
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

LOOPBACK = "127.0.0.1"
FAULTS = (
    *("stall", "stall-body", "drip-headers", "drip-body", "reset", "short", "ignore-range"),
    *("first-half", "whole-as-200", "aligned", "unknown-size", "capital-unit", "weak", "headers"),
)

_PIECE = 256 << 10
_CATCH_UP = 0.01
"""The seconds of unused bandwidth that a sender may make up for, since sleeps overshoot."""


class Counts(NamedTuple):
    """The traffic since the start or the last `reset`. Bytes are those of files, not of headers."""

    requests: int
    bytes: int
    most_in_flight: int


class Request(NamedTuple):
    """One HTTP request as it arrived, and the fault that it met, if any."""

    method: str
    path: str
    range: str | None
    fault: str | int | None
    authorization: str | None
    time: float
    """By `time.monotonic`."""


class Throttle:
    """The latency, the bandwidth and the counters that all threads of a server or a mount share."""

    def __init__(self, latency, bandwidth):
        self._latency, self._bandwidth = latency, bandwidth
        self._lock = threading.Lock()
        self._free_at = 0.0
        self._in_flight = 0
        self.reset()

    def reset(self):
        with self._lock:
            self._requests = self._bytes = 0
            self._most_in_flight = self._in_flight

    def counts(self):
        with self._lock:
            return Counts(self._requests, self._bytes, self._most_in_flight)

    @contextlib.contextmanager
    def request(self):
        with self._lock:
            self._requests += 1
            self._in_flight += 1
            self._most_in_flight = max(self._most_in_flight, self._in_flight)
        try:
            if self._latency:
                time.sleep(self._latency)
            yield
        finally:
            with self._lock:
                self._in_flight -= 1

    def carry(self, size):
        """Counts these bytes, and waits for as long as the link needs to carry them."""
        with self._lock:
            self._bytes += size
            if not self._bandwidth:
                return
            now = time.monotonic()
            self._free_at = max(self._free_at, now - _CATCH_UP) + size / self._bandwidth
            delay = self._free_at - now
        if delay > 0:
            time.sleep(delay)


class Subprocess:
    """A module that runs `answer_calls` in a process of its own, which ends with this one."""

    def __init__(self, module, *arguments):
        self._lock = threading.Lock()
        self.process = subprocess.Popen(
            [sys.executable, "-m", module, json.dumps(arguments, default=str)],
            cwd=Path(__file__).resolve().parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def call(self, method, *arguments):
        with self._lock:
            print(json.dumps([method, arguments]), file=self.process.stdin, flush=True)
            if not (answer := self.process.stdout.readline()):
                raise RuntimeError(f"{self.process.args[2]} has ended; its error is above")
        return json.loads(answer)

    def close(self):
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


def answer_calls(target):
    """The other end of `Subprocess`. Returns when the parent has gone."""
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(target, method)(*arguments)), flush=True)


@dataclass
class _Injection:
    """A fault that waits for its requests. The arguments of `HttpServer.inject` explain it."""

    fault: str | int
    times: int | None
    every: int
    path: str
    method: str | None
    seconds: float
    headers: dict[str, str | None]
    seen: int = 0

    def strikes(self, method, path):
        if self.times == 0 or self.path not in path or self.method not in (None, method):
            return False
        self.seen += 1
        if self.seen % self.every:
            return False
        if self.times is not None:
            self.times -= 1
        return True


class _Listener(ThreadingHTTPServer):
    """The HTTP server itself, with a thread for each connection. An `HttpServer` owns it."""

    request_queue_size = 1024

    def __init__(self, folder, latency, bandwidth, token, validators):
        super().__init__((LOOPBACK, 0), _Handler)
        self.folder, self.token, self.validators = Path(folder), token, validators
        self.throttle = Throttle(latency, bandwidth)
        self.closing = threading.Event()
        self._lock = threading.Lock()
        self._injections, self._connections = [], set()
        self._log = collections.deque(maxlen=100_000)
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def server_bind(self):
        # The base class would also look up this host's name, which may ask a name server.
        self.socket.bind(self.server_address)

    def process_request(self, request, client_address):
        with self._lock:
            self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        with self._lock:
            self._connections.discard(request)
        request.close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)

    def admit(self, method, path, headers):
        """Logs a request, and gives the injection that strikes it, if any."""
        with self._lock:
            struck = next(
                (injection for injection in self._injections if injection.strikes(method, path)),
                None,
            )
            facts = struck and struck.fault, headers["Authorization"], time.monotonic()
            self._log.append(Request(method, path, headers["Range"], *facts))
        return struck

    def call(self, method, *arguments):
        return getattr(self, method)(*arguments)

    def port(self):
        return self.socket.getsockname()[1]

    def counts(self):
        return self.throttle.counts()

    def requests(self):
        with self._lock:
            return list(self._log)

    def reset(self):
        self.throttle.reset()
        with self._lock:
            self._log.clear()

    def inject(self, *arguments):
        with self._lock:
            self._injections.append(_Injection(*arguments))

    def set_token(self, token):
        self.token = token

    def heal(self):
        with self._lock:
            self._injections.clear()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()
        with self._lock:
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    """Answers the requests of one connection."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        path = urllib.parse.unquote(path)
        struck = self.server.admit(self.command, path, self.headers)
        fault, query = struck and struck.fault, dict(urllib.parse.parse_qsl(query))
        self._changed_headers = struck.headers if struck else {}
        if version := query.get("versionId"):  # As in S3. That version is the file "name@version".
            path, self._changed_headers = (
                f"{path}@{version}",
                {"x-amz-version-id": version} | self._changed_headers,
            )
        target = self.server.folder / path.lstrip("/")
        with self.server.throttle.request():
            if fault == "stall":
                self._stall(struck.seconds)
            elif fault == "drip-headers":
                self.wfile.write(b"HTTP/1.1 206 Partial Content\r\nX-Slow: ")
                self._drip()
            elif fault == "reset":
                # Closing without lingering sends a reset.
                self.request.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.close_connection = True
            elif isinstance(fault, int):
                self._begin(fault, 0)
            elif self.server.token and query.get("token") != self.server.token:
                self._begin(403, 0)
            elif ".." in target.parts[len(self.server.folder.parts) :] or not target.exists():
                self._begin(404, 0)
            elif target.is_dir():
                self._send_listing(target, path)
            else:
                with target.open("rb") as file:
                    self._send_file(file, struck)

    do_HEAD = do_GET

    def _stall(self, seconds):
        self.server.closing.wait(seconds)
        self.close_connection = True

    def _drip(self):
        while not self.server.closing.wait(0.05):
            self.wfile.write(b"x")
        self.close_connection = True

    def _begin(self, status, length, headers=()):
        self.send_response_only(status)
        usual = {"Date": self.date_time_string(), "Content-Length": length, **dict(headers)}
        for name, value in (usual | self._changed_headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()

    def _send_listing(self, folder, path):
        links = []
        for entry in sorted(folder.iterdir()):
            name = entry.name + "/" * entry.is_dir()
            address = urllib.parse.quote(f"{path.rstrip('/')}/{name}")
            links.append(f'<a href="{address}">{html.escape(name)}</a><br>\n')
        page = f"<html><body>\n{''.join(links)}</body></html>\n".encode()
        self._begin(200, len(page), {"Content-Type": "text/html; charset=utf-8"})
        if self.command == "GET":
            self.wfile.write(page)

    def _send_file(self, file, struck):
        stat, fault = os.fstat(file.fileno()), struck and struck.fault
        size, etag = stat.st_size, f'"{stat.st_ino:x}-{stat.st_size:x}-{stat.st_mtime_ns:x}"'
        is_page = file.name.endswith(".html")
        headers = {
            "Accept-Ranges": "bytes",
            "Content-Type": "text/html" if is_page else "application/octet-stream",
        }
        if "Last-Modified" in self.server.validators:
            headers["Last-Modified"] = email.utils.formatdate(stat.st_mtime, usegmt=True)
        if "ETag" in self.server.validators:
            headers["ETag"] = "W/" * (fault == "weak") + etag
            if not {"*", etag} & set(re.split(r"\s*,\s*", self.headers.get("If-Match", "*"))):
                self._begin(412, 0)
                return

        # Like S3, this server answers a request for several ranges with the whole file.
        wanted = re.fullmatch(r"bytes=(?:(\d+)-(\d*)|-(\d+))", self.headers.get("Range", ""))
        status, start, stop = 200, 0, size
        if wanted and fault != "ignore-range":
            first, last, suffix = wanted.groups()
            start = max(size - int(suffix), 0) if suffix else int(first)
            stop = min(int(last) + 1, size) if last else size
            if start >= stop:
                self._begin(416, 0, {"Content-Range": f"bytes */{size}"})
                return
            if fault == "first-half":
                stop = (start + stop + 1) // 2
            if fault == "aligned":
                start, stop = start - start % 5000, min(stop + -stop % 5000, size)
            if fault != "whole-as-200" or stop - start < size:
                unit = "Bytes" if fault == "capital-unit" else "bytes"
                total = "*" if fault == "unknown-size" else size
                status, headers["Content-Range"] = 206, f"{unit} {start}-{stop - 1}/{total}"
        self._begin(status, stop - start, headers)
        if self.command == "HEAD":
            return
        if fault == "drip-body":
            self._drip()
            return

        if fault in ("short", "stall-body"):
            stop, self.close_connection = (start + stop) // 2, True
        for offset in range(start, stop, _PIECE):
            count = min(_PIECE, stop - offset)
            self.server.throttle.carry(count)
            if self.request.sendfile(file, offset, count) < count:
                self.close_connection = True  # The file has shrunk.
                return
        if fault == "stall-body":
            self._stall(struck.seconds)


class HttpServer(contextlib.AbstractContextManager):
    """An HTTP/1.1 server of `folder`, with ranges, ETags, keep-alive and listings.

    `latency` is in seconds a request, and `bandwidth` in bytes a second over all connections. With
    a `token`, requests without `?token=…` get 403. With `process`, the server has an interpreter of
    its own, which suits timings and callers that fork or that hold h5py's lock. `validators` are
    the headers in which it gives a file's version.
    """

    def __init__(
        self,
        folder,
        *,
        latency=0,
        bandwidth=None,
        token=None,
        validators=("ETag", "Last-Modified"),
        process=False,
    ):
        self.folder, self.token = Path(folder).resolve(), token
        arguments = self.folder, latency, bandwidth, token, validators
        self._server = Subprocess(__name__, *arguments) if process else _Listener(*arguments)
        self.address = f"http://{LOOPBACK}:{self._server.call('port')}"

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._server.close()

    def url(self, name=""):
        """The URL of a file or glob in the folder, with the token."""
        query = "?" + urllib.parse.urlencode({"token": self.token}) if self.token else ""
        return f"{self.address}/{urllib.parse.quote(str(name), safe='/*')}{query}"

    def counts(self):
        return Counts(*self._server.call("counts"))

    def requests(self):
        return [Request(*values) for values in self._server.call("requests")]

    def reset(self):
        """Forgets the counts and the requests so far."""
        self._server.call("reset")

    def change_token(self, token):
        """Lets the URLs with the earlier token expire."""
        self.token = token
        self._server.call("set_token", token)

    def inject(self, fault, *, times=1, every=1, path="", method=None, seconds=3600, headers=()):
        """Spoils every `every`-th request, `times` times, or with None until `heal`.

        Only requests whose path contains `path`, and that use `method`, count. `fault` is a status,
        such as 403, 429 or 503, or one of these:

        - "stall": no answer for `seconds`, and then the connection closes.
        - "stall-body": the same after half of the body.
        - "drip-headers", "drip-body": that part comes one byte at a time, and never ends.
        - "reset": the connection is reset in place of an answer.
        - "short": the connection closes after half of the body.
        - "ignore-range": the answer is 200, with the whole file.
        - "first-half": the answer holds half of the range, and says so.
        - "whole-as-200": a range that covers the whole file is answered with 200.
        - "aligned": the answer holds more than the range at both ends, and says so.
        - "unknown-size", "capital-unit": Content-Range has "*" for the size, or says "Bytes".
        - "weak": the ETag is marked as weak.
        - "headers": nothing but `headers` differs.

        `headers` are set in the answer, or with None left out.
        """
        if not isinstance(fault, int) and fault not in FAULTS:
            raise ValueError(f"{fault!r} is neither a status nor one of {FAULTS}")
        self._server.call("inject", fault, times, every, path, method, seconds, dict(headers))

    def heal(self):
        """Withdraws every fault that is still to come."""
        self._server.call("heal")


KEY, SECRET = "dummy-key-id", "dummy-secret-4f1d9c"


def s3_environment(endpoint, secret=SECRET):
    """A whole environment in which an S3 client knows only this endpoint and dummy keys.

    A client that lacked keys would ask the cloud's metadata address for them.
    """
    if urllib.parse.urlsplit(endpoint).hostname != LOOPBACK or not secret:
        raise ValueError("an S3 client must be given a loopback endpoint and a secret")
    foreign = re.compile(r"AWS_.*|FSSPEC_.*|S3_.*|.*_PROXY", re.IGNORECASE)
    return {name: value for name, value in os.environ.items() if not foreign.fullmatch(name)} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


@functools.cache
def why_no_s3():
    """Why no `S3Server` can start here, or None."""
    if shutil.which("rclone"):
        command = ["rclone", "serve", "s3", "--help", "--config", os.devnull]
        if "--auth-key" in subprocess.run(command, capture_output=True, text=True).stdout:
            return None
    return "an S3 server needs rclone 1.65 or later on the PATH"


def skip_for(reason):
    """Skips the running test, if there is a reason. Benchmarks ask first, and need no pytest."""
    if reason:
        import pytest

        pytest.skip(reason)


class S3Server(contextlib.AbstractContextManager):
    """`rclone serve s3`, which checks signatures, with `folder` as the read-only bucket `bucket`.

    Changes to the folder show at once. The test is skipped where rclone is missing.
    """

    def __init__(self, folder, bucket="bucket"):
        skip_for(why_no_s3())
        self.folder, self.bucket = Path(folder).resolve(), bucket
        with contextlib.ExitStack() as stack:
            home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (home / "buckets").mkdir()
            (home / "buckets" / bucket).symlink_to(self.folder)
            command = [shutil.which("rclone"), "serve", "s3", home / "buckets", "--copy-links"]
            command += ["--addr", f"{LOOPBACK}:0", "--auth-key", f"{KEY},{SECRET}", "--read-only"]
            command += ["--dir-cache-time", "0s", "--config", os.devnull]
            # Without the user's environment and config, rclone knows of no remote or proxy.
            with (home / "log").open("w") as log:
                process = subprocess.Popen(command, stdout=log, stderr=log, env={"HOME": str(home)})
            stack.enter_context(process)
            stack.callback(process.kill)
            deadline = time.monotonic() + 30
            while not (found := re.search(r"(http://[\d.:]+)/", (home / "log").read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"rclone did not start:\n{(home / 'log').read_text()}")
                time.sleep(0.01)
            self.endpoint = found[1]
            self._running = stack.pop_all()

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._running.close()

    def url(self, name=""):
        return f"s3://{self.bucket}/{name}"

    def environment(self, secret=SECRET):
        """The whole environment for a client's process. Any other `secret` is refused."""
        return s3_environment(self.endpoint, secret)

    def patch(self, monkeypatch, secret=SECRET):
        """Gives that environment to this process, and so to the servers of `h5feed.open`."""
        environment = self.environment(secret)
        for name in os.environ.keys() - environment.keys():
            monkeypatch.delenv(name)
        for name, value in environment.items() - os.environ.items():
            monkeypatch.setenv(name, value)


if __name__ == "__main__":
    answer_calls(_Listener(*json.loads(sys.argv[1])))
