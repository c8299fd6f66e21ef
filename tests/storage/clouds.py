"""Emulators of Google's and Azure's object stores and of the Hugging Face Hub.

Each runs on a host that has nothing but loopback, and so must its clients: without credentials
they ask the cloud's metadata address.
"""

import base64
import contextlib
import hashlib
import http.client
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.daemons import wait_for
from tests.storage.servers import LOOPBACK, HttpServer, skip_for

_FOREIGN = re.compile(r"(AWS|AZURE|GOOGLE|GCSFS|STORAGE|HF|HUGGING|FSSPEC).*|.*_PROXY", re.I)


def environment(home, **variables):
    """A whole environment that has none of the user's credentials, endpoints or proxies."""
    own = {name: value for name, value in os.environ.items() if not _FOREIGN.fullmatch(name)}
    return own | {"HOME": str(home), "XDG_CONFIG_HOME": str(home)} | variables


@contextlib.contextmanager
def _running(host, command, port, folder, **variables):
    skip_for(not shutil.which(command[0]) and f"{command[0]} is not on the PATH")

    def listens():
        assert process.poll() is None, f"{command[0]} has ended"
        with host.entered(), socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    command, env = [*host.prefix, *map(str, command)], environment(folder, **variables)
    with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(listens, 60)
            yield
        finally:
            process.kill()


class GoogleStore(contextlib.ExitStack):
    """gcp-storage-emulator, with the bucket `bucket`."""

    PORT = 9023

    def __init__(self, host, folder):
        super().__init__()
        self._host, self.prefix, self.root = host, host.prefix, "gs://bucket"
        command = ["gcp-storage-emulator", "start", "--in-memory", "--quiet", "--host", LOOPBACK]
        command += ["--port", self.PORT, "--default-bucket", "bucket"]
        self.enter_context(_running(host, command, self.PORT, folder))
        self.environment = environment(
            folder, STORAGE_EMULATOR_HOST=f"http://{LOOPBACK}:{self.PORT}", NO_GCE_CHECK="true"
        )

    def upload(self, name, path):
        link = http.client.HTTPConnection(LOOPBACK, self.PORT)
        with self._host.entered(), contextlib.closing(link):
            target = f"/upload/storage/v1/b/bucket/o?uploadType=media&name={name}"
            link.request("POST", target, path.read_bytes(), {"Content-Type": "application/x-hdf5"})
            assert link.getresponse().status == 200


class AzureStore(contextlib.ExitStack):
    """Azurite, with two accounts under Azure's own host names, which here mean loopback."""

    _UPLOAD = """
import contextlib, sys
from azure.core.exceptions import ResourceExistsError
from azure.storage.blob import ContainerClient

connection, container, name, path = sys.argv[1:]
client = ContainerClient.from_connection_string(connection, container)
with contextlib.suppress(ResourceExistsError):
    client.create_container(public_access="container" if container == "public" else None)
client.upload_blob(name, open(path, "rb"), overwrite=True)
"""

    def __init__(self, host, folder):
        super().__init__()
        self.keys = {
            name: base64.b64encode(name.encode() * 8).decode() for name in ("first", "second")
        }
        skip_for(not shutil.which("openssl") and "Azurite's certificate needs openssl")
        names = [f"{account}.blob.core.windows.net" for account in self.keys]
        (folder / "hosts").write_text(f"{LOOPBACK} localhost {' '.join(names)}\n")
        mount = f'mount --bind {folder}/hosts /etc/hosts && exec "$@"'
        self.prefix = [*host.prefix, "unshare", "--mount", "sh", "-c", mount, "sh"]
        self.root, certificate = "az://box", str(folder / "certificate.pem")
        command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=azurite -keyout key.pem"
        command += f" -out {certificate} -addext subjectAltName=DNS:*.blob.core.windows.net"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
        command = ["azurite-blob", "--blobHost", LOOPBACK, "--blobPort", 443, "--silent"]
        command += ["--cert", certificate, "--key", "key.pem", "--inMemoryPersistence"]
        command += ["--disableTelemetry", "--skipApiVersionCheck"]
        accounts = ";".join(f"{name}:{key}" for name, key in self.keys.items())
        self.enter_context(_running(host, command, 443, folder, AZURITE_ACCOUNTS=accounts))
        trust = dict.fromkeys(("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), certificate)
        self.without_credentials = environment(folder, **trust)
        self.environment = self.without_credentials | {
            "AZURE_STORAGE_CONNECTION_STRING": self._connection("first")
        }

    def upload(self, name, path, account="first", container="box"):
        script = [sys.executable, "-c", self._UPLOAD, self._connection(account), container]
        subprocess.run([*self.prefix, *script, name, path], env=self.environment, check=True)

    def _connection(self, account):
        key = self.keys[account]
        return f"AccountName={account};AccountKey={key};EndpointSuffix=core.windows.net"


class Hub(contextlib.ExitStack):
    """A private dataset and a private bucket with the same files, as huggingface_hub expects them.

    Files lie on a second server under their hashes, and the first redirects to signed URLs there.
    """

    TOKEN = "hf_dummy71c3"

    def __init__(self, host, folder):
        super().__init__()
        self.prefix, self.root = host.prefix, "hf://datasets/me/data"
        self.files, self.resolved = {}, []
        with host.entered():
            self.storage = self.enter_context(HttpServer(folder, token="signature-2b8e"))
            server = self.enter_context(ThreadingHTTPServer((LOOPBACK, 0), _HubHandler))
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)
        endpoint = f"http://{LOOPBACK}:{server.server_port}"
        self.environment = environment(folder, HF_ENDPOINT=endpoint, HF_TOKEN=self.TOKEN)

    def upload(self, name, path):
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        shutil.copy(path, self.storage.folder / digest)
        self.files[name] = {"type": "file", "path": name, "size": path.stat().st_size}
        self.files[name] |= {"oid": digest[:40], "xetHash": digest}


class _HubHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server.hub, urllib.parse.unquote(self.path.partition("?")[0])
        route = re.fullmatch(r"(/api)?/(datasets|buckets)/me/data(?:/(\w+)(?:/main)?/?(.*))?", path)
        if not route or self.headers["Authorization"] != f"Bearer {hub.TOKEN}":
            self._answer(401, {"X-Error-Code": "RepoNotFound"})
        elif route[3] in (None, "revision"):
            facts = {"id": "me/data", "private": True, "createdAt": "2020-01-01T00:00:00.000Z"}
            self._answer(200, body=facts | {"size": 0, "totalFiles": 0})
        elif route[3] == "tree" and not route[4]:
            self._answer(200, body=list(hub.files.values()))
        elif route[3] == "resolve" and (file := hub.files.get(route[4])):
            hub.resolved.append(route[4])
            location = hub.storage.url(file["xetHash"])
            self._answer(302, {"Location": location, "X-Linked-Etag": f'"{file["xetHash"]}"'})
        else:
            self._answer(404, {"X-Error-Code": "EntryNotFound"})

    def _answer(self, status, headers=(), body=None):
        data = json.dumps(body or {}).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
