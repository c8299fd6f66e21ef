"""`h5feed inspect` as users meet it: its text, its JSON and its exit status."""

import json
import os
import re
import tomllib
from pathlib import Path

import h5py
import numpy as np
import pytest

from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.load import load
from h5feed_server.tools.inspection.as_text import as_text
from h5feed_server.tools.inspection.report import as_json, report_on
from tests.daemons import CORPUS, run
from tests.docs.layouts import noise, write

PAGE = (Path(__file__).parents[2] / "docs/inspect.md").read_text(encoding="utf-8")


@pytest.fixture
def data(tmp_path):
    arrays = {"x": noise(0, (40, 6)), "labels/y": noise(1, 40, "i8")}
    return write(tmp_path / "train.h5", arrays, chunks=True, compression=4, shuffle=True)


def config_for(data, text):
    (data.parent / "feed.toml").write_text(f"[datasets.a]\nfiles = 'train.h5'\n{text}")
    return data.parent / "feed.toml"


def pasted(text, folder):
    (folder / "feed.toml").write_text(text[text.index("\n# Save this") :], encoding="utf-8")
    return [build_catalog(one) for one in load([folder / "feed.toml"]).datasets.values()]


def keys_in(value):
    if isinstance(value, dict):
        return set(value) | keys_in(list(value.values()))
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


@pytest.mark.slow
def test_the_text_shows_the_storage_and_ends_with_a_config_for_any_folder(data, tmp_path_factory):
    done = run("inspect", "train.h5", cwd=data.parent)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"x +\(40, 6\) +float32 +chunks \(40, 6\), shuffle, gzip 4", done.stdout)
    assert "decodes 40x its bytes" in done.stdout
    [catalog] = pasted(done.stdout, tmp_path_factory.mktemp("elsewhere"))
    assert (catalog.samples, {field.name for field in catalog.fields}) == (40, {"x", "y"})


def test_the_json_has_just_the_documented_keys_whatever_a_transform_prints(data):
    code = (
        "print('loud')\ndef f(sample, rng):\n    print('loud')\n    return {'z': sample['x'][:2]}"
    )
    (data.parent / "noisy.py").write_text(code)
    done = run("inspect", config_for(data, "transform = 'noisy:f'"), "--json")
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["datasets"][0]["transformed"] == [{"name": "z", "shape": [2], "dtype": "float32"}]
    first_cells = re.findall(r"^\| (`.*?) \|", PAGE.partition("## JSON")[2], re.MULTILINE)
    assert keys_in(report) == set(re.findall(r"\w+", " ".join(first_cells)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("windw = 3", 'did you mean "window"?'),
        ("fields = ['xx']", 'did you mean "x"?'),
        ("window = 41", "there are no samples"),
        ("[datasets.b]\nfiles = 'absent-*.h5'", "no file matches"),
        ("[server]\ntoken_file = 'absent'", "cannot read the token_file"),
        ("[server]\nlisten = 'tcp://0.0.0.0:7555'", "there is no token"),
        ("transform = 'absent:f'", "cannot be loaded"),
        ("transform = 'operator:truediv'", "the transform raised"),
    ],
)
def test_a_config_that_serve_would_refuse_is_an_error(data, text, cause):
    [error] = report_on([config_for(data, text)]).errors
    assert cause in error


@pytest.mark.slow
def test_errors_end_in_a_failure_and_the_rest_is_still_explained(data):
    done = run("inspect", config_for(data, "[datasets.b]\nfiles = 'absent.h5'"), "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, [one["name"] for one in report["datasets"]]) == (1, ["a"])
    assert done.stderr == f"h5feed: {report['errors'][0]}\n"


def test_what_is_no_readable_file_is_named(data, tmp_path):
    (tmp_path / "notes.h5").write_text("no HDF5")
    (tmp_path / "short.h5").write_bytes(data.read_bytes()[:3000])
    os.mkfifo(tmp_path / "pipe.h5")
    for name in ("absent.h5", "notes.h5", "short.h5", "pipe.h5", ""):
        [error] = report_on([data, tmp_path / name]).errors
        assert str(tmp_path / name) in error


def test_odd_links_and_objects_are_shown_and_the_rest_is_proposed(data):
    with h5py.File(data, "r+") as file:
        file["labels/up"], file["labels/soft_up"] = file["/"], h5py.SoftLink("/labels")
        file["self"], file["gone"] = h5py.SoftLink("/self"), h5py.ExternalLink("gone.h5", "/x")
        file["alias"], file["type"], file["void"] = (
            h5py.SoftLink("/x"),
            np.dtype("f4"),
            h5py.Empty("f"),
        )
        file["references"] = np.array([file.ref] * 40, h5py.ref_dtype)
        file["labels/own_kind"] = h5py.ExternalLink("f", "/x")
    # The byte before an external link's name length is its class. From 65 on they are users' own.
    data.write_bytes(data.read_bytes().replace(b"\x40\x08own_kind", b"\xbb\x08own_kind"))
    text = as_text(report_on([data]))
    assert text.count("leads back to a group above it") == text.count("is a broken link") == 2
    for problem in ("user-defined link", "named type", "no data at all", "to a group"):
        assert problem in text
    [catalog] = pasted(text, data.parent)
    assert {field.name for field in catalog.fields} == {"x", "y"}


@pytest.mark.slow
def test_links_that_multiply_the_paths_do_not_multiply_the_work(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        below = file.create_group(None)
        below["x"] = noise(0, (4, 2))
        for _ in range(14):
            group = file.create_group(None)
            group["left"], group["right"], below = below, below, group
        file["top"] = below
    assert "more lines" in as_text(report_on([tmp_path / "a.h5"]))


def test_names_stay_text_in_the_terminal_and_in_the_config(tmp_path):
    names = ["\x1b[2Jx", "[bold]a[", 'q"\\\n[server]', "é 日本\u202e", "\x7f\U000e0001", "*", "a.b"]
    arrays = {f"g[0]*\n/{name}": noise(0, (5, 2)) for name in [*names, "\udcff"]}
    arrays = {name.encode(errors="surrogateescape"): values for name, values in arrays.items()}
    report = report_on([write(tmp_path / '\x1b]0;"\n#.h5', arrays | {b"g0\n/x": 1})])
    text = as_text(report)
    assert text.replace("\n", "").isprintable()
    assert tomllib.loads(json.loads(as_json(report))["config"]).keys() == {"datasets"}
    [catalog] = pasted(text, tmp_path)
    assert (catalog.samples, {field.name for field in catalog.fields}) == (5, set(names))


def test_alike_members_are_summarised(tmp_path):
    arrays = {f"images/{number}": noise(0, (2 + number % 2, 2)) for number in range(700)}
    text = as_text(report_on([write(tmp_path / "a.h5", arrays)]))
    assert "... and 699 more like it, of differing shapes" in text
    assert len(text.splitlines()) < 30


def test_a_damaged_file_gives_a_report_or_an_error(data, tmp_path):
    rng, intact, outcomes = np.random.default_rng(0), np.fromfile(data, np.uint8), set()
    for _ in range(60):
        damaged = intact.copy()
        damaged[rng.choice(np.flatnonzero(intact[:4000]), 2)] = 0
        damaged.tofile(tmp_path / "damaged.h5")
        report = report_on([tmp_path / "damaged.h5"])
        assert report.errors or as_text(report)
        outcomes.add(bool(report.config))
    assert outcomes == {True, False}


@pytest.mark.slow
@pytest.mark.skipif(not CORPUS.exists(), reason="the corpus of real files is absent")
def test_every_odd_real_file_is_explained_and_any_proposal_works(tmp_path):
    for path in filter(h5py.is_hdf5, CORPUS.glob("format/*/*")):
        report = report_on([path])
        assert json.loads(as_json(report))["errors"] == []
        if report.config:
            samples = [catalog.samples for catalog in pasted(as_text(report), tmp_path)]
            assert samples == [one.figures.samples for one in report.datasets]
        else:
            assert report.remarks


def test_a_quoted_glob_stands_for_its_files(tmp_path):
    files = [write(tmp_path / f"vols/{n}.h5", {"x": noise(n, (5, 2))}) for n in range(3)]
    assert as_text(report_on([tmp_path / "vols/*.h5"])) == as_text(report_on(files))
    assert "no file matches" in report_on([tmp_path / "absent/*.h5"]).errors[0]


@pytest.mark.parametrize("count", [17, 18])
def test_no_list_ends_in_one_more(tmp_path, count):
    arrays = {name: noise(0, (5, 2)) for name in "abcdefghijklmnopqr"[:count]}
    files = [write(tmp_path / f"part{number}.h5", arrays) for number in range(2)]
    text = as_text(report_on(files))
    assert " 1 more" not in text and "part1.h5" in text.splitlines()[0]
    assert text.count("... and 2 more") == (2 if count == 18 else 0)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("kind", ["arrays", "text", "attributes"])
def test_variable_length_values_count_at_their_size(tmp_path, kind):
    lengths = np.random.default_rng(0).integers(1000, 5000, 300)
    with h5py.File(tmp_path / "train.h5", "w") as file:
        if kind == "arrays":
            rows = file.create_dataset("x", (300,), h5py.vlen_dtype("f4"))
            for row, length in enumerate(lengths):
                rows[row] = np.ones(length, "f4")
        elif kind == "text":
            file["x"] = np.array(["four" * length for length in lengths], h5py.string_dtype())
        else:
            for row, length in enumerate(lengths):
                file.create_group(f"g{row}").attrs["x"] = "four" * length
    keys = "items = '*'\nsample = 'item'\nfields.x.attr = 'x'" if kind == "attributes" else ""
    report = report_on([config_for(tmp_path / "train.h5", keys)])
    [dataset] = json.loads(as_json(report))["datasets"]
    assert dataset["epoch_bytes"] == pytest.approx(4 * lengths.sum(), rel=0.1)
    text = as_text(report)
    assert re.search(r"about 3\.\d+ MiB an epoch", text)
    assert re.search(r"A batch of 64 takes about [78]\d\d(\.\d)? KiB\.", text)
    assert ("read once at the start" in text) == (kind == "attributes")
