"""A host's name reaches its daemon, whichever families of address the name and the daemon have."""

import socket
import subprocess

import pytest

from tests.client.data import write_rows
from tests.client.trainers import run_script
from tests.daemons import free_port

HOSTS = "::1 six both\n127.0.0.1 four both\n"
TOKEN = "the token of the addresses' tests"
READ = f"""
    for name in sys.argv[2:]:
        for token in ({TOKEN!r}, "a wrong token"):
            try:
                with h5feed.connect("rows", f"tcp://{{name}}:{{sys.argv[1]}}", token=token) as rows:
                    print(name, labels(next(iter(h5feed.Loader(rows, 2)))))
            except h5feed.AuthError:
                print(name, "refused")
"""


def with_own_hosts(folder, *options):
    """Runs the command that follows in a mount namespace, where only `HOSTS` resolves names."""
    (folder / "hosts").write_text(HOSTS)
    (folder / "nsswitch.conf").write_text("hosts: files\n")
    mounts = [f"mount --bind {folder / name} /etc/{name}" for name in ("hosts", "nsswitch.conf")]
    prefix = ["unshare", "--mount", *options, "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"]
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"this needs IPv6 on loopback, and namespaces: {error}")
    return prefix


@pytest.mark.slow
@pytest.mark.parametrize(("host", "name"), [("[::1]", "six"), ("127.0.0.1", "four")])
def test_a_name_reaches_a_daemon_on_either_family(serve, tmp_path, host, name):
    prefix, port = with_own_hosts(tmp_path), str(free_port())
    (tmp_path / "token").write_text(TOKEN)
    datasets = {"rows": {"files": write_rows(tmp_path / "rows.h5", 4)}}
    serve(datasets, workers=1, listen=[f"tcp://{host}:{port}"], token_file=tmp_path / "token")
    assert run_script(READ, port, name, "both", prefix=prefix).splitlines() == [
        f"{one} {result}" for one in (name, "both") for result in ([0, 1], "refused")
    ]


def test_a_name_that_does_not_resolve_is_named_as_the_cause(tmp_path):
    code = """
        try:
            h5feed.connect("rows", "tcp://absent:5000", timeout=0.2)
        except h5feed.ServerUnavailable as error:
            print(error)
    """
    output = run_script(code, prefix=with_own_hosts(tmp_path, "--net"))
    assert "tcp://absent:5000 (its name does not resolve" in output
