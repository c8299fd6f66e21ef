"""The workers see a user's code as the trainer has it, and draw anew for each sample."""

import importlib
import os
import sys
import textwrap

import h5py
import numpy as np
import pytest

import h5feed
from tests.daemons import wait_for
from tests.data.files import epoch, write

ROWS = 64


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "rows.h5", x=np.arange(ROWS, dtype=float))


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes one of the user's modules, and imports it unless told not to."""
    monkeypatch.syspath_prepend(tmp_path)
    names = []

    def make(name, text, load=True):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        names.append(name)
        importlib.invalidate_caches()
        return importlib.import_module(name) if load else None

    yield make
    for name in names:
        sys.modules.pop(name, None)


def values(dataset, name="x", **options):
    return epoch(dataset, 8, **options)[name].tolist()


AUG = """
import dataclasses, functools, threading
import settings

STRENGTH = 0
TABLE = {"step": 0}
GUARDED = {"lock": threading.Lock(), "step": 0}

@dataclasses.dataclass
class Noise:
    level: int = 0
    SCALE = 0

    @property
    def scale(self):
        return self.SCALE

def helper():
    return 0

@functools.cache
def cached():
    return CACHED
CACHED = 0

def augment(sample, rng):
    import late
    step = TABLE["step"], GUARDED["step"]
    own = STRENGTH, Noise().scale, helper(), cached()
    return {"x": [*own, *step, settings.VALUE, late.VALUE]}
"""


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("given", ["function", "name", "closure"])
def test_the_workers_see_the_modules_as_the_trainer_had_them(opened, module, path, given):
    settings, late = module("settings", "VALUE = 0"), module("late", "VALUE = 0")
    aug = module("aug", AUG)
    transforms = {"function": aug.augment, "name": "aug:augment"}
    transform = transforms.get(given, lambda sample, rng: aug.augment(sample, rng))
    before = opened(path, transform=transform)
    aug.STRENGTH, aug.Noise.SCALE, aug.helper, aug.CACHED = 1, 2, lambda: 3, 4
    aug.TABLE["step"], aug.GUARDED["step"], settings.VALUE, late.VALUE = 5, 6, 7, 8
    after = opened(path, transform=transform)
    aug.STRENGTH = 99
    for dataset, expected in [(after, [*range(1, 9)]), (before, [0] * 8)] * 2:
        assert values(dataset) == [expected] * ROWS


def test_a_module_that_only_the_workers_import_sees_the_trainers_others(opened, module, path):
    module("settings", "VALUE = 0").VALUE = 5
    module("aug", "import settings\ndef f(sample, rng): return {'x': settings.VALUE}", load=False)
    assert set(values(opened(path, transform="aug:f"))) == {5} and "aug" not in sys.modules


def test_code_that_was_edited_since_its_import_runs_as_the_trainer_has_it(opened, module, path):
    aug = module("aug", "K = 1\ndef f(sample, rng, plus=10): return {'x': K + plus + 100}")
    module("aug", "K = 2\n\ndef f(sample, rng, plus=20): return {'x': K + plus + 200}", load=False)
    assert set(values(opened(path, transform=aug.f))) == {111}


def test_a_value_that_is_too_large_to_send_must_be_what_the_import_gives(opened, module, path):
    aug = module("aug", "import numpy\nBIG = numpy.ones(5_000_000)\nf = lambda s, r: {'x': BIG[0]}")
    assert set(values(opened(path, transform="aug:f"))) == {1}
    aug.BIG[0] = 2
    with pytest.raises(h5feed.ConfigError, match=r'"aug\.BIG" is too large to send'):
        opened(path, transform="aug:f")


@pytest.mark.slow
def test_a_later_open_sees_the_environment_and_the_folder_of_its_time(opened, path, monkeypatch):
    def where(sample, rng):
        return {"x": f"{os.environ.get('FLAVOUR')} {os.getcwd()}"}

    assert opened(path, transform=where)[0]["x"] == f"None {os.getcwd()}"
    monkeypatch.setenv("FLAVOUR", "mint")
    monkeypatch.chdir(path.parent)
    assert opened(path, transform=where, workers=1)[0]["x"] == f"mint {path.parent}"


DRAWING = """
import functools, random
from random import random as bound
import numpy as np

GLOBAL, LEGACY, PYTHON = np.random.default_rng(), np.random.RandomState(), random.Random()
TWINS = np.random.default_rng(7), np.random.default_rng(7)
choice = np.random.default_rng(1).random

@functools.cache
def cached():
    return np.random.default_rng()

def closure():
    own = np.random.default_rng(0)
    return lambda: own.random()
enclosed = closure()

class Draw:
    def __init__(self):
        self.stages = [{"rng": random.Random(3)}]
        self.lazy = None

    def __call__(self, sample, rng=None, argument=GLOBAL):
        self.lazy = self.lazy or np.random.default_rng()
        owners = GLOBAL, LEGACY, PYTHON, cached(), self.stages[0]["rng"], self.lazy, argument
        drawn = [*(owner.random() for owner in owners), choice(), enclosed(), bound()]
        return {"x": drawn, "twins": TWINS[0].random() - TWINS[1].random()}

draw = Draw()
"""


@pytest.mark.slow
@pytest.mark.parametrize("role", ["transform", "prepare"])
def test_every_generator_in_reach_is_seeded_for_each_sample(opened, module, path, role):
    drawing = module("drawing", DRAWING)
    runs = []
    for workers in (2, 1):
        arguments = {f"{role}_args": {"argument": np.random.default_rng()}}
        dataset = opened(path, workers=workers, **{role: drawing.draw}, **arguments)
        runs.append(values(dataset))
    assert runs[0] == runs[1] and len(np.unique(runs[0])) == np.size(runs[0])
    assert set(values(dataset, "twins")) == {0}
    assert (values(dataset, fixed_epoch=1) == runs[0]) == (role == "prepare")


READERS = {
    "each call": "def mean(x): return np.load(PATH)",
    "at import": "MEAN = np.load(PATH)\ndef mean(x): return MEAN",
    "first use": "load = functools.cache(np.load)\ndef mean(x): return load(PATH)",
    "h5py": "with h5py.File(PATH + '.h5') as f: MEAN = f['x'][()]\ndef mean(x): return MEAN",
    "some samples": "def mean(x): return np.load(PATH) if x > 60 else 0",
    "unseen": "def mean(x): return float(subprocess.check_output(['cat', PATH + '.txt']))",
}


def save_mean(folder, mean):
    np.save(folder / "mean.npy", mean)
    (folder / "mean.npy.txt").write_text(str(mean))
    with h5py.File(folder / "draft", "w") as file:
        file["x"] = mean
    (folder / "draft").replace(folder / "mean.npy.h5")


def centring(folder, reader):
    header = f"import functools, subprocess, h5py, numpy as np\nPATH = '{folder}/mean.npy'\n"
    return f"{header}{READERS[reader]}\ndef centre(s): return {{'x': s['x'] - mean(s['x'])}}"


def centred(reader, mean):
    return [x - mean * (reader != "some samples" or x > 60) for x in range(ROWS)]


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("reader", READERS)
def test_kept_results_go_when_a_file_that_prepare_reads_changes(opened, module, path, reader):
    module("steps", centring(path.parent, reader), load=False)
    for mean in (1.0, 2.0, 1.0):
        save_mean(path.parent, mean)
        assert values(opened(path, prepare="steps:centre")) == centred(reader, mean)


@pytest.mark.parametrize("reader", ["at import", "some samples", "unseen"])
@pytest.mark.slow
def test_so_they_do_at_a_reload_and_in_cache_dir(serve, path, reader):
    datasets = {"a": {"files": path, "prepare": "steps:centre"}}
    daemon = serve(datasets, start=False, cache_dir=path.with_name("cache"))
    (daemon.folder / "steps.py").write_text(centring(path.parent, reader))
    for mean, step in enumerate(
        [daemon.start, daemon.reload, lambda: daemon.stop() or daemon.start()]
    ):
        save_mean(path.parent, float(mean))
        step()
        with daemon.connect("a") as dataset:
            assert values(dataset) == centred(reader, mean)


def test_a_file_that_changes_in_mid_run_is_an_error_unless_it_is_the_same(opened, module, path):
    module("steps", centring(path.parent, "each call"), load=False)
    save_mean(path.parent, 1.0)
    dataset = opened(path, prepare="steps:centre")
    save_mean(path.parent, 1.0)
    assert dataset[5]["x"] == 4
    save_mean(path.parent, 2.0)
    with pytest.raises(h5feed.DataError, match=r"mean\.npy, which was changed while"):
        wait_for(lambda: [dataset[row] for row in range(6, ROWS)] and False, 1)


@pytest.mark.slow
def test_another_version_of_an_imported_package_drops_kept_results(module, path, monkeypatch):
    site = path.with_name("site-packages")
    (site / "rare").mkdir(parents=True)
    (site / "rare/__init__.py").write_text("from rare.inner import PLUS")
    monkeypatch.syspath_prepend(site)
    text = "import rare\ndef f(s): return {'x': s['x'] + rare.PLUS * (s['x'] == 40)}"
    module("steps", text, load=False)
    for version in (1, 20):
        (site / "rare/inner.py").write_text(f"PLUS = {version}")
        (info := site / "rare.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: rare\nVersion: {version}")
        (info / "top_level.txt").write_text("rare")
        settings = {"workers": 1, "memory": f"{100 + version}M", "cache_dir": site.parent / "cache"}
        with h5feed.open(path, prepare="steps:f", **settings) as dataset:
            assert values(dataset)[40] == 40 + version


def test_fields_give_no_fixed_shape_for_what_comes_as_a_list(opened, tmp_path):
    path = write(tmp_path / "a.h5", a=np.ones((2, 3)), b=np.ones((4, 3)))
    keys = {"items": "/*", "sample": "item", "fields": {"x": "."}}
    dataset = opened(path, **keys, transform=lambda s, _: s | {"words": ["a"] * len(s["x"])})
    assert [field.shape for field in dataset.fields.values()] == [(None, None), (None,)]
    assert [len(value) for value in dataset[:]["x"] + dataset[:]["words"]] == [2, 4, 2, 4]
