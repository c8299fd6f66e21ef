"""Each cloud's own client, against an emulator on a host that has nothing but loopback."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

from h5feed_protocol.errors import ConfigError, DataError
from tests.daemons import H5FEED
from tests.data.files import counting, epoch, gzip, write
from tests.namespaces import lone_host
from tests.storage.clouds import AzureStore, GoogleStore, Hub, environment
from tests.storage.servers import KEY, SECRET, HttpServer, s3_environment, skip_for

pytestmark = pytest.mark.slow

X = counting(1000, 500)
STORES = {"gs": (GoogleStore, "gcsfs"), "az": (AzureStore, "adlfs"), "hf": (Hub, "huggingface_hub")}


def needs(package):
    skip_for(not importlib.util.find_spec(package) and f"{package} is not installed")


@pytest.fixture
def host():
    with lone_host() as host:
        yield host


@pytest.fixture
def store(request, host, tmp_path_factory):
    kind, package = STORES[request.param]
    needs(package)
    with kind(host, tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture
def server(host, tmp_path):
    """To a client that only reads, this passes for S3. It also gives any client any fault."""
    (tmp_path / "bucket").mkdir()
    with host.entered():
        server = HttpServer(tmp_path)
    with server:
        yield server


def values(daemon, name):
    with daemon.connect(name) as dataset:
        return epoch(dataset, 100)["x"]


def datasets_of(**urls):
    return {name: {"files": url} for name, url in urls.items()}


@pytest.mark.parametrize("store", STORES, indirect=True)
def test_a_cloud_gives_h5pys_values_and_never_those_of_a_replaced_file(serve, store, tmp_path):
    def upload(name, x):
        store.upload(name, write(tmp_path / "upload.h5", x=x))

    def kept():
        return sorted(path.name for path in tmp_path.glob("cache/*/*.entries"))

    upload("part-2.h5", X)
    upload("part-10.h5", gzip(X + 1, 50, 500))
    upload("unread.h5", X)
    names = {"parts": "part-*.h5", "unread": "unread.h5", "missing": "no.h5", "unmatched": "no*"}
    datasets = datasets_of(**{name: f"{store.root}/{file}" for name, file in names.items()})
    options = {"prefix": store.prefix, "env": store.environment, "cache_dir": tmp_path / "cache"}
    daemon = serve(datasets, workers=1, **options)
    assert np.array_equal(values(daemon, "parts"), np.concatenate([X, X + 1]))
    for name, cause in {"missing": "no such object", "unmatched": "no file matches"}.items():
        with pytest.raises(ConfigError, match=cause):
            daemon.connect(name)

    before = kept()
    daemon.kill()
    assert np.array_equal(values(daemon.start(), "parts"), np.concatenate([X, X + 1]))
    assert kept() == before != []

    upload("unread.h5", -X)
    if isinstance(store, Hub):
        store.storage.change_token("renewed")  # Until then the old file is still to be had.
    with pytest.raises(DataError, match=r"unread\.h5: it was replaced"):
        values(daemon, "unread")

    upload("part-2.h5", -X)
    upload("part-11.h5", X + 2)
    daemon.reload()
    assert np.array_equal(values(daemon, "parts"), np.concatenate([-X, X + 1, X + 2]))


@pytest.mark.parametrize("store", ["hf"], indirect=True)
def test_the_hub_redirects_once_a_file_and_alone_gets_the_token(serve, store, tmp_path):
    store.upload("f.h5", write(tmp_path / "f.h5", x=X))
    urls = {"a": f"{store.root}@main/f.h5", "b": "hf://buckets/me/data/f.h5"}
    datasets = datasets_of(**urls, private="hf://datasets/you/data/f.h5")
    daemon = serve(datasets, prefix=store.prefix, env=store.environment, workers=2)
    for name in urls:
        assert np.array_equal(values(daemon, name), X)
    assert store.resolved == ["f.h5"] * len(urls)
    assert not any(request.authorization for request in store.storage.requests())
    with pytest.raises(ConfigError, match="or it is private; check the URL and HF_TOKEN"):
        daemon.connect("private")
    assert store.TOKEN not in daemon.log and store.storage.token not in daemon.log


@pytest.mark.parametrize("store", ["az"], indirect=True)
@pytest.mark.parametrize("settings", ["connection string", "name and key"])
def test_an_azure_url_is_read_from_the_account_that_it_names(serve, store, tmp_path, settings):
    for account, x in {"first": X, "second": -X}.items():
        for container in ("public", "box"):
            store.upload("f.h5", write(tmp_path / "f.h5", x=x), account, container)
    env = store.environment
    if settings == "name and key":
        env = store.without_credentials | {
            "AZURE_STORAGE_ACCOUNT_NAME": "first",
            "AZURE_STORAGE_ACCOUNT_KEY": store.keys["first"],
        }
    ours = {"plain": "az://box/f.h5", "named": "az://box@first.blob.core.windows.net/f.h5"}
    theirs = {
        "blob": "az://public@second.blob.core.windows.net/f.h5",
        "glob": "az://public@second.dfs.core.windows.net/*.h5",
        "short": "az://public@second/f.h5",
        "host": "az://second.dfs.core.windows.net/public/f.h5",
    }
    private = "az://box@second.blob.core.windows.net/f.h5"
    datasets = datasets_of(**ours, **theirs, private=private)
    daemon = serve(datasets, prefix=store.prefix, env=env, workers=1)
    for name in ours | theirs:
        assert np.array_equal(values(daemon, name), X if name in ours else -X), name
    with pytest.raises(ConfigError, match=f"{private}: it is not public, and no credentials"):
        daemon.connect("private")
    assert store.keys["first"] not in daemon.log


def test_a_public_s3_bucket_in_any_region_opens_without_credentials(serve, host, server):
    for name in ("public.h5", "private.h5"):
        write(server.folder / "bucket" / name, x=X)
    server.inject(403, times=None, path="private")
    server.inject(301, path="public", headers={"x-amz-bucket-region": "eu-west-1"})
    datasets = datasets_of(public="s3://bucket/public.h5", private="s3://bucket/private.h5")
    env = environment(server.folder, AWS_ENDPOINT_URL=server.address)
    daemon = serve(datasets, prefix=host.prefix, env=env, workers=1)
    assert np.array_equal(values(daemon, "public"), X)
    with pytest.raises(ConfigError, match="it is not public, and no credentials were found"):
        daemon.connect("private")


def test_an_s3_url_is_read_in_the_version_that_it_names(serve, host, server):
    for name, x in {"f.h5": X, "f.h5@v.1": -X, "f.h5@v.2": X}.items():
        write(server.folder / "bucket" / name, x=x)
    url, env = "s3://bucket/f.h5", s3_environment(server.address)
    datasets = datasets_of(latest=url, old=f"{url}?versionId=v.1")
    daemon = serve(datasets, prefix=host.prefix, env=env, workers=1)
    assert np.array_equal(values(daemon, "latest"), X)
    assert np.array_equal(values(daemon, "old"), -X)

    command = [*host.prefix, *H5FEED, "inspect", f"{url}?versionId=v.1"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert f'files = "{url}?versionId=v.1"' in done.stdout, done.stderr

    # A store that keeps no versions ignores the query.
    server.inject("headers", times=None, headers={"x-amz-version-id": None})
    daemon.reload(datasets_of(ignored=f"{url}?versionId=v.2"))
    assert "gives another version than the URL names" in daemon.log


def look_up(host, server, scheme):
    """What comes of looking up an object, where the client's requests go to this server."""
    needs({"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}[scheme])
    script = """
import sys
from h5feed_server.store import retries, services

retries.TIMEOUT, services._RETRY_OPENING_FOR = 1.0, 0
services.version_of(sys.argv[1])
"""
    env = environment(
        server.folder,
        AWS_ENDPOINT_URL=server.address,
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        STORAGE_EMULATOR_HOST=server.address,
        NO_GCE_CHECK="true",
        AZURE_STORAGE_CONNECTION_STRING=f"BlobEndpoint={server.address}/account",
    )
    command = [*host.prefix, sys.executable, "-c", script, f"{scheme}://bucket/f.h5"]
    return subprocess.run(command, env=env, capture_output=True, text=True).stderr


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_buckets_client_waits_out_a_pause_and_names_a_refusal(host, server, scheme):
    server.inject(503, path="f.h5", headers={"Retry-After": "2"})
    server.inject(401 if scheme == "gs" else 403, times=None)
    said = look_up(host, server, scheme)
    assert "asks for a pause of 2 s" in said and "f.h5: access is refused" in said
    asked, following, *_ = [request for request in server.requests() if "f.h5" in request.path]
    assert following.time - asked.time >= 2


def test_a_buckets_client_gives_up_on_a_server_that_drips_bytes(host, server):
    server.inject("drip-headers", times=None)
    assert "sends too slowly, in 3 tries" in look_up(host, server, "s3")
