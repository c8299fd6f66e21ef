"""What the server takes beyond its idle size follows `memory`, and neither data nor requests."""

import itertools

import h5py
import numpy as np
import pytest

import h5feed
from benchmarks.usage import PeakMemory, family, memory_bytes
from tests.data.files import gzip, write

MIB = 1 << 20
MEMORY = 64 * MIB
CODE = "def same(sample, *_):\n    return {'x': sample['x']}\n"
FORMS = {
    "arrays": {"fields": {"x": "numbers"}},
    "text": {"fields": {"x": "text"}},
    "padded": {"fields": {"x": {"path": "numbers", "pad_value": 0}}},
    "transform": {"fields": {"x": "numbers"}, "transform": "stages:same"},
    "prepare": {"fields": {"x": "numbers"}, "prepare": "stages:same", "varying": ["x"]},
}

pytestmark = pytest.mark.slow


class Growth(PeakMemory):
    """The most that a daemon and its workers take, over what they took at first."""

    def __init__(self, daemon):
        super().__init__(daemon.process.pid, interval=0.01)
        self._idle = memory_bytes(*family(daemon.process.pid))

    @property
    def peak(self):
        return self.bytes - self._idle


@pytest.fixture
def served(serve):
    def start(path, **keys):
        daemon = serve({"a": {"files": path} | keys}, start=False, memory=MEMORY)
        (daemon.folder / "stages.py").write_text(CODE)
        return daemon.start()

    return start


@pytest.fixture(scope="module")
def varying(tmp_path_factory):
    """As numbers and as text, a tiny first row and then 200 MB in rows of 200 kB."""
    path = tmp_path_factory.mktemp("varying") / "rows.h5"
    with h5py.File(path, "w") as file:
        numbers = file.create_dataset("numbers", (1000,), h5py.vlen_dtype("u1"))
        text = file.create_dataset("text", (1000,), h5py.string_dtype())
        for row in range(1000):
            length = 200_000 if row else 10
            numbers[row], text[row] = np.full(length, row % 251, "u1"), "a" * length
    yield path
    path.unlink()


def test_prepare_takes_nothing_for_samples_that_are_never_read(served, tmp_path):
    unwritten = {"shape": (500_000_000,), "dtype": "u1", "chunks": (MIB,), "fillvalue": 7}
    daemon = served(write(tmp_path / "huge.h5", x=unwritten), prepare="stages:same")
    assert memory_bytes(*family(daemon.process.pid)) < 300 * MIB
    with Growth(daemon) as growth:
        for edition in range(2):
            with daemon.connect("a") as dataset, h5feed.Loader(dataset, 64, shuffle=True) as loader:
                assert all((batch["x"] == 7).all() for batch in itertools.islice(loader, 20))
            (daemon.folder / "stages.py").write_text(f"{CODE}\nEDITION = {edition}\n")
            daemon.reload()
    assert growth.peak < MEMORY


@pytest.mark.parametrize("keys", [{}, {"prepare": "stages:same"}], ids=["plain", "prepare"])
def test_a_batch_of_known_size_is_refused_before_any_of_it_is_read(served, tmp_path, keys):
    unwritten = {"shape": (1000, MIB), "dtype": "u1", "chunks": (1, MIB)}
    daemon = served(write(tmp_path / "wide.h5", x=unwritten), **keys)
    with daemon.connect("a") as dataset, Growth(daemon) as growth:
        with pytest.raises(h5feed.ConfigError, match="a batch of 1000 takes 1000 MiB"):
            dataset[list(range(1000))]
        assert dataset[[0, 1]]["x"].shape == (2, MIB)
    assert growth.peak < MEMORY / 2


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_of_unknown_size_is_refused_before_it_is_built(served, varying, form):
    daemon = served(varying, **FORMS[form])
    with daemon.connect("a") as dataset, Growth(daemon) as growth:
        with pytest.raises(h5feed.ConfigError, match="a batch of 5000 takes"):
            dataset[list(range(1000)) * 5]
        assert len(dataset[1]["x"]) == 200_000
    assert growth.peak < 1.6 * MEMORY


@pytest.mark.parametrize("form", FORMS)
def test_variable_length_rows_stay_near_the_budget(served, varying, form):
    daemon = served(varying, **FORMS[form])
    with daemon.connect("a") as dataset, Growth(daemon) as growth:
        assert sum(len(batch["x"]) for batch in h5feed.Loader(dataset, 32, shuffle=True)) == 1000
    assert growth.peak < 1.75 * MEMORY


@pytest.mark.filterwarnings("ignore:.*poor shuffle")
@pytest.mark.parametrize("axis", [0, 1], ids=["stacked", "side by side"])
def test_virtual_arrays_stay_near_the_budget(served, tmp_path, axis):
    shape = [1200, 32768]
    layout = h5py.VirtualLayout(tuple(shape), "<i4")
    shape[axis] //= 4
    for number in range(4):
        source = write(tmp_path / f"{number}.h5", x=gzip(np.full(shape, number, "<i4"), 8, 8192))
        part = slice(number * shape[axis], (number + 1) * shape[axis])
        layout[(slice(None),) * axis + (part,)] = h5py.VirtualSource(source.name, "x", shape)
    with h5py.File(tmp_path / "virtual.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    daemon = served(tmp_path / "virtual.h5", shuffle_buffer="16MiB")
    with daemon.connect("a") as dataset, Growth(daemon) as growth:
        total = sum(int(batch["x"].sum()) for batch in h5feed.Loader(dataset, 32, shuffle=True))
    assert total == 6 * np.prod(shape)
    assert growth.peak < 1.4 * MEMORY
