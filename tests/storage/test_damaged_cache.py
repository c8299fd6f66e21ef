"""Whatever happens to `cache_dir` under a running daemon is noticed, and costs only time."""

import contextlib
import fcntl
import os
import random
import shutil

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_server.plan import blocks
from h5feed_server.store.cache_folder import CacheFolder
from h5feed_server.usage import meter
from tests.data.files import counting, gzip, write
from tests.data.inprocess import InProcess
from tests.storage.servers import HttpServer

X = counting(1200, 2048)
"""About 9 MiB."""
PREPARE = """
import pathlib

def scale(sample, factor, tally):
    with open(tally, "a") as file:
        file.write("x")
    return {"x": sample["x"] * int(pathlib.Path(factor).read_text())}
"""


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path, offsets, rng):
    content = path.read_bytes()
    for offset in (offset for offset in offsets if offset < len(content)):
        overwrite(path, offset, bytes([content[offset] ^ 1 << rng.randrange(8)]))


def rotate(paths):
    """Gives each file the content of another, which is intact in itself."""
    contents = [path.read_bytes() for path in paths]
    for path, content in zip(paths, contents[1:] + contents[:1], strict=True):
        overwrite(path, 0, content)


def size_of(path):
    return path.stat().st_size


HARMS = {
    "bits in the data": lambda path, rng: flip(path, range(40_000, size_of(path), 5003), rng),
    "bits in the index": lambda path, rng: flip(path, range(4096, 8192, 29), rng),
    "a bit in the header": lambda path, rng: flip(path, [rng.randrange(32)], rng),
    "zeros": lambda path, _: overwrite(path, 40_000, bytes(max(size_of(path) - 40_000, 0))),
    "noise": lambda path, rng: overwrite(path, 64, rng.randbytes(size_of(path))),
    "cut in half": lambda path, _: os.truncate(path, size_of(path) // 2),
    "emptied": lambda path, _: os.truncate(path, 0),
    "deleted": lambda path, _: path.unlink(),
}


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    return write(tmp_path_factory.mktemp("damaged") / "hostile.h5", x=gzip(X, 100, 256))


@pytest.mark.parametrize("banded", [False, True], ids=["blocks", "bands"])
@pytest.mark.parametrize("harm", HARMS)
def test_damaged_blocks_are_made_again_once(tmp_path, monkeypatch, harm, banded):
    x, rng = X[:400, :512], random.Random(0)
    path = write(tmp_path / "f.h5", x=gzip(x, 100, 128))
    if banded:
        monkeypatch.setattr(blocks, "_LARGEST_TILE", 64 << 10)
    with InProcess(path, memory=512 << 10, cache_dir=tmp_path) as dataset:
        assert bool(dataset.planned.blocks[0].pitch) == banded

        def decoded():
            meter.take()
            for indices in np.random.default_rng(0).permutation(400).reshape(4, -1):
                assert np.array_equal(dataset.batch(indices)["x"], x[indices])
            return meter.take().decoded

        assert [decoded(), decoded()] == [x.nbytes, 0]
        [file] = tmp_path.rglob("*.entries")
        HARMS[harm](file, rng)
        again = decoded()
        assert again or harm == "a bit in the header"
        assert again <= x.nbytes * (1 if harm == "cut in half" else 2) and not decoded()


class Served:
    """A daemon with each kind of thing that lies in `cache_dir`, and too little memory for them."""

    def __init__(self, serve, folder, hostile, web):
        self.folder, self.web, self.tally = folder, web, folder / "tally"
        (folder / "factor").write_text("3")
        os.utime(folder / "factor", (1, 1))
        with h5py.File(folder / "texts.h5", "w") as file:
            file["x"] = texts = [f"text {number} " * 40 for number in range(300)]
        plain = write(folder / "plain.h5", x=X)
        small = write(folder / "small.h5", x=gzip(X[:100], 50, 256))
        arguments = {"factor": folder / "factor", "tally": self.tally}
        datasets = {
            "blocks on disk": {"files": hostile},
            "blocks in memory": {"files": small},
            "records": {"files": plain, "prepare": "own:scale", "prepare_args": arguments},
            "pages": {"files": web.url("texts.h5")},
        }
        self.expected = dict(zip(datasets, [X, X[:100], 3 * X, np.array(texts)], strict=True))
        self.cache = CacheFolder(folder / "cache")
        self.daemon = serve(datasets, start=False, memory="8MiB", cache_dir=folder / "cache")
        (self.daemon.folder / "own.py").write_text(PREPARE)
        self.daemon.start()

    def files(self):
        return sorted(self.cache.path.iterdir())

    def check(self, midway=lambda: None):
        """An epoch of each dataset, side by side."""
        with contextlib.ExitStack() as stack:
            epochs = {}
            for name in self.expected:
                dataset = stack.enter_context(self.daemon.connect(name))
                options = {"shuffle": True, "meta": True, "prefetch": 2}
                epochs[name] = stack.enter_context(
                    h5feed.Loader(dataset, len(dataset) // 50, **options)
                )
            for step, batches in enumerate(zip(*epochs.values(), strict=True)):
                for expected, batch in zip(self.expected.values(), batches, strict=True):
                    assert np.array_equal(batch["x"], expected[batch["_index"]])
                if step == 10:
                    midway()

    def work(self):
        """The bytes that one more epoch decodes, and the samples that it prepares."""

        def totals():
            return np.array([self.daemon.status()["storage"]["decoded_bytes"], size_of(self.tally)])

        before = totals()
        self.check()
        return (totals() - before).tolist()


@pytest.fixture
def served(serve, tmp_path, hostile):
    with HttpServer(tmp_path, process=True) as web:
        served = Served(serve, tmp_path, hostile, web)
        served.check()
        yield served


@pytest.mark.slow
@pytest.mark.parametrize("harm", [*HARMS, "exchanged", "folder deleted"])
def test_no_damage_reaches_this_job_or_a_later_one_and_the_cache_recovers(served, harm):
    rng = random.Random(0)

    def strike():
        files = served.files()
        assert {".entries", ".index", ".ledger"} <= {path.suffix for path in files}
        if harm == "exchanged":
            rotate([path for path in files if path.suffix == ".entries"])
        elif harm == "folder deleted":
            shutil.rmtree(served.cache.path.parent, ignore_errors=True)
        for path in files if harm in HARMS else ():
            with contextlib.suppress(FileNotFoundError):
                HARMS[harm](path, rng)

    served.check(strike)
    # The damage to an entry that is in memory too is found only once that has been evicted.
    assert [0, 0] in (served.work() for _ in range(8))
    served.daemon.kill()
    served.daemon.start()
    served.check()


@pytest.mark.slow
def test_a_damaged_ledger_does_not_pass_for_a_changed_file(served):
    [ledger] = served.cache.path.glob("*.ledger")
    content = ledger.read_bytes()
    line = next(line for line in content.splitlines() if b"factor" in line)
    digit = content.index(line) + line.rindex(b'"') - 1
    overwrite(ledger, digit, b"1" if content[digit : digit + 1] == b"0" else b"0")
    for path in served.cache.path.glob("*.entries"):
        path.unlink()
    for worker in served.daemon.workers():
        worker.kill()
    served.check()


@pytest.mark.slow
@pytest.mark.timeout(40)
@pytest.mark.parametrize("locked", ["*.entries", "bytes-used"])
def test_a_server_that_is_suspended_with_a_lock_holds_up_no_other(served, locked):
    served.daemon.kill()
    if locked == "bytes-used":
        for path in (*served.cache.path.glob("*.entries"), *served.cache.path.glob("*.index")):
            path.unlink()
    with contextlib.ExitStack() as stack:
        for path in served.cache.path.glob(locked):
            fcntl.flock(stack.enter_context(path.open("rb")), fcntl.LOCK_EX)
        served.daemon.start()
        served.check()


@pytest.mark.slow
@pytest.mark.parametrize("count", ["intact", "zeroed"])
def test_two_daemons_never_overshoot_cache_size(serve, tmp_path, count):
    files = [write(tmp_path / f"{n}.h5", x=gzip(X[n:], 100, 256)) for n in range(3)]
    datasets = {str(n): {"files": path} for n, path in enumerate(files)}
    settings = {"memory": "8MiB", "cache_dir": tmp_path / "cache", "cache_size": "16MiB"}
    daemons, folder = [serve(datasets, **settings) for _ in range(2)], tmp_path / "cache"
    most = 0
    for number in range(3):
        if count == "zeroed":
            [path] = folder.rglob("bytes-used")
            overwrite(path, 0, bytes(size_of(path)))
        with contextlib.ExitStack() as stack:
            opened = [stack.enter_context(daemon.connect(str(number))) for daemon in daemons]
            loaders = [h5feed.Loader(dataset, 100, meta=True) for dataset in opened]
            for batches in zip(*loaders, strict=True):
                assert all(np.array_equal(b["x"], X[number + b["_index"]]) for b in batches)
                most = max(most, sum(file.size for file in CacheFolder(folder).entries()))
    # Lists of users, and the file system's own tables, take a few pages that nobody reserves.
    assert 12 << 20 < most <= (16 << 20) + (64 << 10)
