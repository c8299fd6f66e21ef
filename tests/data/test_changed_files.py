"""A file that changes while it is served gives an error, and never old or mixed values."""

import contextlib
import errno
import fcntl
import os
import subprocess
import sys

import h5py
import psutil
import pytest

import h5feed
from h5feed_server.store.finding import version_of
from h5feed_server.store.hdf5_handles import Hdf5Handles
from h5feed_server.store.warmth import Warmth
from tests.data.files import counting, epoch, gzip, write, write_virtual
from tests.data.inprocess import InProcess
from tests.data.oracle import assert_same

VALUES = counting(64, 256)
STORAGES = {
    "contiguous": {},
    "chunked": {"chunks": (1, 256)},
    "cached": {"chunks": (16, 16), "compression": "gzip"},
    "through h5py": {"chunks": (16, 16), "compression": "lzf"},
}


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def changed(path):
    """In place, and later than the clock of any file system can miss."""
    written = path.stat().st_mtime_ns
    with h5py.File(path, "r+", locking=False) as file:
        file["x"][...] = -file["x"][...]
    os.utime(path, ns=(written, written + 2 * 10**9))


def replaced(path):
    """By a file of the same time, and of the same size where it is not compressed."""
    before, new = path.stat(), path.with_suffix(".new")
    new.write_bytes(path.read_bytes())
    changed(new)
    os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
    new.replace(path)


def deleted(path):
    path.unlink()


CHANGES = {
    cut_short: "was cut short",
    changed: "was (changed|cut short)",
    replaced: "was replaced",
    deleted: "can no longer be opened",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "served.h5"


@pytest.mark.quick_cases(7)
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("storage", STORAGES)
def test_the_file_is_named_and_the_others_go_on(opened, path, storage, change):
    array = {"data": VALUES, **STORAGES[storage]}
    dataset = opened([write(path.with_name("other.h5"), x=array), write(path, x=array)])
    epoch(dataset, 8)
    change(path)
    with pytest.raises(h5feed.DataError, match=rf'served\.h5 {CHANGES[change]}.*sample 70 of "/x"'):
        dataset[[3, 70]]
    assert_same(dataset[:64]["x"], VALUES)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("change", [cut_short, lambda path: os.utime(path, (0, 0))])
def test_a_change_in_the_middle_of_a_read_is_noticed(path, monkeypatch, storage, change):
    write(path, x={"data": VALUES, **STORAGES[storage]})
    observe = Warmth.observe  # It comes between the last copy and the second look at the files.
    with InProcess(path) as dataset:
        monkeypatch.setattr(Warmth, "observe", lambda *a: (observe(*a), change(path)))
        with pytest.raises(h5feed.DataError, match=r"served\.h5 was (changed|cut short)"):
            dataset.batch([0, 63], cached=slice(0))


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("change", [changed, replaced])
@pytest.mark.parametrize("storage", STORAGES)
def test_opening_again_gives_the_new_values_and_no_stale_block(opened, path, storage, change):
    old = opened(write(path, x={"data": VALUES, **STORAGES[storage]}))
    epoch(old, 8)
    change(path)
    assert_same(epoch(opened(path), 8)["x"], -VALUES)
    with pytest.raises(h5feed.DataError, match=r"served\.h5"):
        old[0]


@pytest.mark.slow
def test_opening_again_finds_rows_that_were_appended(opened, path):
    """HDF5 would answer from the handles that the workers still hold."""
    write(path, x={"data": VALUES[:32], "maxshape": (None, 256), **STORAGES["through h5py"]})
    old = opened(path, workers=1)
    assert_same(old[:]["x"], VALUES[:32])
    with h5py.File(path, "r+") as file:
        file["x"].resize(64, axis=0)
        file["x"][32:] = VALUES[32:]
    assert_same(epoch(opened(path, workers=1), 8)["x"], VALUES)


def through_link(path, target):
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink(target.name, "/x")


def through_virtual(path, target):
    write_virtual(path, [target], 64)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("change", [changed, replaced, deleted])
@pytest.mark.parametrize("refer", [through_link, through_virtual])
def test_a_file_behind_a_link_or_a_virtual_array_is_watched_too(opened, path, refer, change):
    front = path.with_name("front.h5")
    refer(front, write(path, x={"data": counting(64), "chunks": (1,), "fletcher32": True}))
    dataset = opened(front)
    epoch(dataset, 1)
    change(path)
    if path.exists():
        assert_same(epoch(opened(front), 1)["x"], -counting(64))
    with pytest.raises(h5feed.DataError, match=rf"served\.h5 {CHANGES[change]}"):
        dataset[0]


def test_a_virtual_source_that_only_links_onwards_is_watched(opened, path):
    front, middle = path.with_name("front.h5"), path.with_name("middle.h5")
    through_link(middle, write(path, x=counting(64)))
    through_virtual(front, middle)
    dataset = opened(front)
    assert_same(epoch(dataset, 1)["x"], counting(64))
    middle.unlink()
    with pytest.raises(h5feed.DataError, match=r"middle\.h5 can no longer be opened"):
        dataset[0]


def test_handles_do_not_outlast_a_virtual_arrays_source(path):
    """A worker that took no part in cataloguing the new files still holds the old ones."""
    front = write_virtual(path.with_name("front.h5"), [write(path, x=counting(64))], 64)
    with contextlib.closing(Hdf5Handles(0)) as library:
        for sign in (1, -1):
            files = tuple(version_of(str(one)) for one in (front, path))
            assert_same(library.array(files, "/x").box([0], [64], [1]), sign * counting(64))
            replaced(path)


def test_a_file_that_is_put_back_is_served_again(opened, path):
    dataset = opened(write(path, x=gzip(VALUES, 16, 16)))
    path.rename(path.with_suffix(".away"))
    with pytest.raises(h5feed.DataError, match=r"served\.h5 can no longer be opened"):
        dataset[0]
    path.with_suffix(".away").rename(path)
    assert_same(dataset[:]["x"], VALUES)


@contextlib.contextmanager
def held_open(path, libver, swmr=False):
    code = f"import h5py; f = h5py.File({str(path)!r}, 'r+', libver={libver!r}); "
    code += "f.swmr_mode = True; " * swmr + "f.flush(); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as writer:
        assert writer.stdout.readline()
        try:
            yield
        finally:
            writer.communicate(b"\n")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("libver", "swmr"), [("earliest", False), ("latest", False), ("latest", True)]
)
def test_a_file_is_refused_until_its_writer_has_closed_it(opened, path, libver, swmr):
    with h5py.File(path, "w", libver=libver) as file:
        file["x"] = VALUES
    refusal = r"served\.h5(: it is marked as being written| is open for writing).*close it"
    with held_open(path, libver, swmr), pytest.raises(h5feed.ConfigError, match=refusal):
        opened(path)
    assert_same(opened(path)[:]["x"], VALUES)


def test_a_linked_file_that_a_writer_holds_is_refused(opened, path):
    other = write(path.with_name("other.h5"), x=VALUES)
    with h5py.File(path, "w") as file:
        file["x"] = h5py.ExternalLink(str(other), "x")
    with h5py.File(other, "r+"), pytest.raises(h5feed.Error, match=r"other\.h5 is open for wri"):
        opened(path, fields=["x"])


def test_a_file_system_without_locks_still_serves(path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    write(path, x=VALUES)
    monkeypatch.setattr(fcntl, "flock", unsupported)
    with InProcess(path) as dataset:
        assert_same(dataset.batch([1])["x"], VALUES[1:2])


def test_files_are_only_read_and_nothing_is_put_beside_them(path):
    write(path, **{name: {"data": VALUES, **storage} for name, storage in STORAGES.items()})
    path.chmod(0o444)
    before = path.read_bytes(), path.stat().st_mtime_ns, path.parent.stat().st_mtime_ns
    with InProcess(path) as dataset:
        assert_same(dataset.batch(range(64))["through h5py"], VALUES)
        # Permissions do not bind root, so look at how the file is open.
        modes = {one.mode for one in psutil.Process().open_files() if one.path == str(path)}
    assert modes == {"r"}
    assert (path.read_bytes(), path.stat().st_mtime_ns, path.parent.stat().st_mtime_ns) == before
