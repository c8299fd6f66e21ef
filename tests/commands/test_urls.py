"""`h5feed pack` and `h5feed bench` on URLs."""

import h5py
import pytest

from tests.daemons import run
from tests.docs.layouts import noise, write
from tests.storage.servers import HttpServer, S3Server

TOKEN = "s3cr3t"
X = noise(0, (2000, 1024))


@pytest.fixture
def served(tmp_path):
    (tmp_path / "out").mkdir()
    write(tmp_path / "a.h5", {"x": X}, chunks=(1, 1024))
    with HttpServer(tmp_path, token=TOKEN, process=True) as http:
        yield http


@pytest.mark.slow
def test_a_whole_file_is_packed_from_a_few_large_ranges(served, tmp_path):
    done = run("pack", served.url("a.h5"), tmp_path / "out/b.h5")
    assert (done.returncode, done.stderr, TOKEN in done.stdout) == (0, "", False)
    assert served.counts().requests < 12
    assert served.counts().bytes < 1.05 * (tmp_path / "a.h5").stat().st_size
    assert [one.name for one in (tmp_path / "out").iterdir()] == ["b.h5"]
    with h5py.File(tmp_path / "out/b.h5") as file:
        assert (file["x"][:] == X).all()


@pytest.mark.slow
def test_a_pack_that_fails_names_the_url_and_leaves_nothing(served, tmp_path):
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file.create_dataset("y", (4,), "f4", compression=1).id.write_direct_chunk((0,), b"bad")
    done = run("pack", served.url("a.h5"), tmp_path / "out/b.h5")
    assert (done.returncode, TOKEN in done.stderr) == (1, False)
    assert f"{served.address}/a.h5" in done.stderr
    assert not any((tmp_path / "out").iterdir())

    (tmp_path / "x.npy").write_bytes(bytes(1000))
    assert "download" in run("pack", served.url("x.npy"), tmp_path / "out/b.h5").stderr

    done = run("pack", tmp_path / "a.h5", served.url("b.h5"))
    assert (done.returncode, TOKEN in done.stderr) == (2, False)


@pytest.mark.slow
def test_a_config_of_a_bucket_is_packed(tmp_path):
    for number in range(2):
        write(tmp_path / f"part-{number}.h5", {"x": X[number * 50 :][:50]})
    with S3Server(tmp_path) as bucket:
        (tmp_path / "feed.toml").write_text(f"datasets.a.files = '{bucket.url('part-*.h5')}'")
        done = run("pack", "feed.toml", "b.h5", cwd=tmp_path, env=bucket.environment())
    assert done.returncode == 0, done.stderr
    with h5py.File(tmp_path / "b.h5") as file:
        assert (file["x"][:] == X[:100]).all()


@pytest.mark.slow
def test_bench_times_both_sides_on_a_url(served):
    done = run("bench", served.url("a.h5"), "--workers", 1, "--seconds", 3)
    assert (done.returncode, done.stderr, TOKEN in done.stdout) == (0, "", False)
    assert "a: 2,000 samples" in done.stdout
    assert done.stdout.count("samples/s") >= 2
