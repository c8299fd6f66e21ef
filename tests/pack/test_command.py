import errno
import functools
import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest

from tests.daemons import H5FEED, has_ended, run, wait_for

# As on a network file system, where the unfinished file must have a name.
UNNAMEABLE = "import os; del os.O_TMPFILE; from h5feed_server.__main__ import main; main()"
NAMED = [sys.executable, "-c", UNNAMEABLE]


def unwritten(path, rows, **filters):
    """A source of 64 KiB a row that takes no room."""
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (rows, 1 << 16), "u1", chunks=(256, 1 << 12), **filters)


def test_an_existing_file_is_replaced_only_by_force(pack, refusal):
    unwritten("in.h5", 256)
    Path("out.h5").write_text("old")
    assert "--force" in refusal("in.h5", "out.h5")
    assert Path("out.h5").read_text() == "old"
    pack("in.h5", "out.h5", "--force")
    assert h5py.is_hdf5("out.h5")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.h5 in.h5 --force", "never overwritten"),
        ("in.h5 soft.h5 --force", "never overwritten"),
        ("in.h5 hard.h5 --force", "never overwritten"),
        ("absent.h5 out.h5", "no file or folder absent.h5"),
        ("in.h5 absent/out.h5", "no folder absent"),
        ("in.h5 . --force", "not a file"),
        ("notes.txt out.h5", "not an HDF5 file"),
        ("in.h5 hard.h5 out.h5", "through a config"),
        ("in.h5 out.h5 --resize 8", "need a folder"),
        ("in.h5 out.h5 --dataset a", "needs a .toml"),
        ("in.h5 out.h5 --memory lots", "lots"),
    ],
)
def test_a_wrong_command_line_is_explained(refusal, arguments, message):
    unwritten("in.h5", 256)
    os.symlink("in.h5", "soft.h5")
    os.link("in.h5", "hard.h5")
    Path("notes.txt").write_text("text")
    assert message in refusal(*arguments.split())


@pytest.mark.slow
def test_a_full_disk_is_one_line_and_keeps_the_old_file(tmp_path):
    unwritten(tmp_path / "in.h5", 256)
    (tmp_path / "out.h5").write_text("old")
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    done = run("pack", "in.h5", "out.h5", "--force", cwd=tmp_path, preexec_fn=limit)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert f"{os.strerror(errno.EFBIG)}, so the file was not written" in line
    assert "in.h5" not in line
    assert sorted(os.listdir(tmp_path)) == ["in.h5", "out.h5"]
    assert (tmp_path / "out.h5").read_text() == "old"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "number", "filters"),
    [
        (NAMED, signal.SIGINT, {"compression": 1}),
        (NAMED, signal.SIGTERM, {}),
        (H5FEED, signal.SIGKILL, {}),
    ],
    ids=["Ctrl-C with workers", "SIGTERM", "SIGKILL"],
)
def test_a_signal_leaves_no_file_and_no_process(tmp_path, command, number, filters):
    unwritten(tmp_path / "in.h5", 1 << 22, **filters)
    with subprocess.Popen(
        [*command, "pack", "in.h5", "out.h5", "--compression", "gzip"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            wait_for(lambda: job.poll() is not None or _written(job.pid, tmp_path) > 50_000, 100)
            assert job.poll() is None, job.stderr.read()
            children = psutil.Process(job.pid).children(recursive=True)
            os.killpg(job.pid, number)
            assert job.communicate(timeout=60)[1] == b""
        finally:
            job.kill()
    assert job.returncode in (128 + number, -number)
    assert os.listdir(tmp_path) == ["in.h5"]
    wait_for(lambda: all(map(has_ended, children)))


def _written(pid, folder):
    """The size of the unfinished file, which may have no name."""
    try:
        return sum(
            link.stat().st_size
            for link in Path(f"/proc/{pid}/fd").iterdir()
            if link.readlink().parent == folder
        )
    except FileNotFoundError:
        return 0


@pytest.mark.slow
def test_a_terminal_shows_the_progress(tmp_path):
    unwritten(tmp_path / "in.h5", 256)
    screen, terminal = pty.openpty()
    command = [*H5FEED, "pack", "in.h5", "out.h5"]
    subprocess.run(command, cwd=tmp_path, stderr=terminal, env={"TERM": "xterm"}, check=True)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"16.0/16.0 MiB" in shown


@pytest.mark.slow
@pytest.mark.parametrize("source", ["in.h5", "in.npy"])
def test_memory_stays_flat_at_ten_times_the_input(tmp_path, source):
    # Unlike ru_maxrss, this peak does not start from that of the test's own process.
    script = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    script += "; from h5feed_server.__main__ import main; main()"

    def peak(rows):
        unwritten(tmp_path / "in.h5", rows)
        np.lib.format.open_memmap(tmp_path / "in.npy", "w+", "u1", (rows, 1 << 16))
        command = [sys.executable, "-c", script, "pack", source, "out.h5", "--force"]
        status = subprocess.check_output([*command, "--compression", "gzip"], cwd=tmp_path)
        return int(status.partition(b"VmHWM:")[2].split()[0])

    assert peak(5120) < 1.2 * peak(512)


def test_a_missing_output_is_named(tmp_path):
    done = run("pack", "one.h5", cwd=tmp_path)
    assert done.returncode == 2 and "OUT.h5 is missing" in done.stderr


@pytest.mark.parametrize(("arrays", "hinted"), [(2, False), (20, True)])
def test_an_array_for_each_sample_gets_the_hint_to_pack_a_config(pack, arrays, hinted):
    with h5py.File("in.h5", "w") as file:
        file.update({f"images/{number}": np.zeros((2, 2)) for number in range(arrays)})
    assert ("packing a config stacks them" in pack("in.h5", "out.h5")) == hinted


@pytest.mark.slow
def test_a_tilde_that_names_no_user_and_letters_that_the_terminal_lacks_do_no_harm(tmp_path):
    with h5py.File(tmp_path / "~in.h5", "w") as file:
        file["caf\u00e9"] = np.arange(3)
    for arguments in ["pack", "~in.h5", "~out.h5"], ["inspect", "~out.h5"], ["token", "~caf\u00e9"]:
        done = run(*arguments, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "ascii"})
        assert (done.returncode, done.stderr) == (0, "")
        assert r"caf\xe9" in done.stdout
