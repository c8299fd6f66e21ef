"""What `h5feed inspect` proposes for each layout, and that a daemon serves it as pasted."""

import shutil
import tomllib

import h5py
import numpy as np
import pytest

from h5feed_protocol.errors import ConfigError
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.load import load
from h5feed_server.tools.inspection.proposals import proposed_datasets
from h5feed_server.tools.inspection.report import report_on
from tests.daemons import CORPUS
from tests.docs.layouts import MAKERS, noise, write

ITEM = "a dataset per sample"
ATTRIBUTES, PAIRED = ", with labels in attributes", ", with labels in other files"
SHARDS, VOLUMES = "rows in several files", "volumes to crop"

RECIPES = {
    "Images": [("rows", 12, "images labels"), (ITEM + ATTRIBUTES, 12, "data label")],
    "JPEG files": [("rows", 8, "image label")],
    "Preprocessing once": [("rows", 9, "label waveform")],
    "Mixup": [("rows", 20, "x y")],
    "Masks or labels beside the images": [(ITEM, 12, "data masks")],
    "A group for each class": [(ITEM, 24, "data label")],
    "Labels in a CSV file": [(ITEM, 8, "data")],
    "Huge samples": [(ITEM, 33, "data")],
    "Large gzip arrays": [("rows", 200, "x y"), ("rows", 40, "x y"), ("rows", 30, "x y")],
    "Crops from many volumes": [(VOLUMES, 33, "volume")],
    "Features by index": [("rows", 20, "features")],
    "PatchCamelyon": [("rows" + PAIRED, 14, "x y"), ("rows" + PAIRED, 6, "x y")],
    "Galaxy10": [("rows", 90, "ans images")],
    "RadioML": [("rows", 240, "X Y Z")],
    "ModelNet40": [(SHARDS, 12, "data label"), (SHARDS, 13, "data label")],
    "robomimic": [("episodes", steps, "actions robot0_eef_pos") for steps in (126, 28)],
    "Episodes end to end": [("episodes end to end", 39, "action state success")],
    "Offline RL": [
        ("episodes end to end", 40, "actions observations rewards terminals timeouts"),
        ("episodes", 18, "actions rewards observations next_observations"),
    ],
    "Sequences end to end": [("sequences end to end", 6, "frames speaker")],
    "Graphs": [("sequences end to end", 3, "edges nodes y")],
    "Packed tokens": [("sequences end to end", 2, "tokens")],
    "Events in a recording": [(SHARDS, 180, "eeg")],
    "Super-resolution": [("a group per sample", 2, "high low")],
    "The Well": [("trajectories", 40, "density velocity")],
    "Single-cell data": [(SHARDS, 24, "X cell_type"), ("rows", 24, "matrix")],
    "Columns of a table": [("rows", 20, "tracks")],
    "pandas": [("rows", 40, "values_block_0 label")],
    "fastMRI": [(SHARDS + ATTRIBUTES, 12, "kspace reconstruction_rss max")],
    "FourCastNet and ERA5": [(SHARDS, 14, "fields orography")],
    "3D U-Net": [(VOLUMES, 18, "label raw")] * 2,
    "STEAD": [(ITEM + ATTRIBUTES, 60, "data trace_category")],
    "MATLAB 7.3": [("MATLAB arrays", 15, "X y images")],
    "netCDF-4": [("rows along a dimension scale", 9, "t2m time wind")],
}

REAL = {
    "BVLC+caffe/*": [(SHARDS, 20, "data label label2"), ("rows", 8, "data targets")],
    "DeepRank*/*": [("a group per sample", 5, "index _position pssm binary")],
    "DeepReg*/*": [(ITEM + PAIRED, 1, "data labels")],
    "abdullahozer*/*": [("rows", 32, "data label")],
    "fact*/gamma*": [("rows", 1000, "size runtype")],
    "fact*/cta*": [
        ("rows of several tables", 4421, "hillas_intensity peak_time_max"),
        ("rows of several tables", 4421, "data"),
        ("rows", 1110, "trigger shower"),
    ],
    "hartikainen*/*": [("episodes", 1895, "states joint_velocities")],
    "scverse*/*.h5ad": [("rows", 700, "X bulk_labels X_pca"), ("rows", 700, "X bulk_labels obsm")],
    "scverse*/*.h5": [("rows", 1107, "matrix")],
    "smousavi*/*": [(ITEM + ATTRIBUTES, 50, "data p_arrival_sample source_magnitude")],
    "wolny*/*": [(VOLUMES, 106, "label"), (VOLUMES, 19, "raw label")],
}

needs_corpus = pytest.mark.skipif(not CORPUS.exists(), reason="the corpus of real files is absent")


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def summary(report):
    assert not report.errors
    return [
        (one.layout, one.figures.samples, " ".join(field.name for field in one.figures.fields))
        for one in report.datasets
    ]


def catalogs(report, folder):
    """Of the printed config, as `h5feed serve` reads it."""
    (folder / "feed.toml").write_text(report.config, encoding="utf-8")
    return [build_catalog(one) for one in load([folder / "feed.toml"]).datasets.values()]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folders = {heading: tmp_path_factory.mktemp("layout") for heading in MAKERS}
    for heading, folder in folders.items():
        MAKERS[heading](folder)
    made = {heading: report_on([folder]) for heading, folder in folders.items()}
    real = {pattern: list(CORPUS.glob(f"ml/{pattern}")) for pattern in REAL}
    return made | {pattern: report_on(files) for pattern, files in real.items() if files}


@pytest.mark.parametrize("heading", MAKERS)
def test_the_layout_of_each_recipe_is_recognised(reports, heading):
    assert summary(reports[heading]) == RECIPES[heading]


@needs_corpus
@pytest.mark.parametrize("pattern", REAL)
def test_real_files_get_the_right_proposal(reports, pattern):
    for found, (layout, samples, fields) in zip(
        summary(reports[pattern]), REAL[pattern], strict=True
    ):
        assert found[:2] == (layout, samples)
        assert set(fields.split()) <= set(found[2].split())


@pytest.mark.slow
def test_a_daemon_serves_each_proposal_as_it_was_described(reports, serve):
    tables, described = {}, {}
    for number, report in enumerate(reports.values()):
        for one in report.datasets:
            tables[f"{number}-{one.name}"] = tomllib.loads(report.config)["datasets"][one.name]
            described[f"{number}-{one.name}"] = one.figures
    daemon = serve(tables)
    for name, figures in described.items():
        with daemon.connect(name) as dataset:
            assert len(dataset) == figures.samples
            shapes = {key: field.shape for key, field in dataset.fields.items()}
            assert shapes == {field.name: field.shape for field in figures.fields}
            assert dataset[-1].keys() == shapes.keys()


def picture(side):
    return noise(side, (side, side, 3), "u1")


OTHERS = {
    "splits in groups": (
        {
            "a.h5": {
                f"{s}/{k}": noise(0, (n, 4)) for s, n in (("val", 2), ("train", 90)) for k in "xy"
            }
        },
        [("rows", 90, "x y"), ("rows", 2, "x y")],
    ),
    "splits in camel case": (
        {"a.h5": {"Xtrain": noise(0, (9, 4)), "trainY": noise(0, 9), "Xtest": noise(0, (5, 4))}},
        [("rows", 9, "X Y"), ("rows", 5, "X")],
    ),
    "a column that sounds like a split": (
        {"a.h5": {"p_val": noise(0, 9), "size": noise(0, 9)}},
        [("rows", 9, "p_val size")],
    ),
    "columns that sound like bounds": (
        {"a.h5": {"length": noise(0, 9), "mean": noise(0, 2)}},
        [("rows", 9, "length")],
    ),
    "numbered columns": (
        {"a.h5": {"label": noise(0, 9), **{f"f{n}": noise(n, 9) for n in range(3)}}},
        [("rows", 9, "f0 f1 f2 label")],
    ),
    "a group per sample": (
        {"a.h5": {f"s{n}/{k}": v for n in (5, 6, 7) for k, v in (("im", picture(n)), ("y", n))}},
        [("a group per sample", 3, "im y")],
    ),
    "images and masks of differing size": (
        {"a.h5": {f"s{n}/{k}": picture(n) for n in (5, 6, 7) for k in ("image", "mask")}},
        [("a group per sample", 3, "image mask")],
    ),
    "a file per sample": (
        {f"{n}.h5": {"image": picture(8), "label": n} for n in range(5)},
        [("a file per sample", 5, "image label")],
    ),
    "a group per class": (
        {"a.h5": {f"{c}/{c}{n}.png": picture(4) for c in ("cat", "dog") for n in range(9)}},
        [(ITEM, 18, "data label")],
    ),
    "samples beside other arrays": (
        {
            "a.h5": {
                "mean": picture(4),
                "labels": noise(0, 70),
                **dict.fromkeys(map("{:02}".format, range(70)), picture(4)),
            }
        },
        [(ITEM, 70, "data")],
    ),
    "a distant array that happens to be as long": (
        {
            "a.h5": {
                "setup/optics/lens/radii": noise(0, 5),
                **{f"s/{n}": picture(9) for n in range(5)},
            }
        },
        [(ITEM, 5, "data")],
    ),
    "cameras of one episode": (
        {
            "a.h5": {
                "action": noise(0, (9, 2)),
                **{f"obs/cam{n}": noise(n, (9, 4, 4)) for n in range(3)},
            }
        },
        [("rows", 9, "action cam0 cam1 cam2")],
    ),
    "a stack of square pictures": (
        {"a.h5": {"data": noise(0, (50, 28, 28))}},
        [("rows", 50, "data")],
    ),
    "vectors under keys": (
        {"a.h5": {f"{number * 7919:x}0": noise(0, 6) for number in range(70)}},
        [(ITEM, 70, "data")],
    ),
    "an empty episode": (
        {"a.h5": {f"demo_{n}/{k}": noise(0, (n, 2)) for n in (0, 5, 6) for k in ("s", "a")}},
        [("episodes", 11, "a s")],
    ),
    "folders of images and labels": (
        {
            f"{role}/{n}.h5": {"v": noise(n, (n, 4))}
            for role in ("images", "labels")
            for n in (2, 10)
        },
        [(SHARDS + PAIRED, 12, "v labels")],
    ),
    "label files that do not fit": (
        {"a_x.h5": {"x": noise(0, (9, 4))}, "a_y.h5": {"y": noise(0, 8)}},
        [("rows", 9, "x")],
    ),
}


@pytest.mark.parametrize("case", OTHERS)
def test_other_layouts_are_told_apart(case, tmp_path):
    files, expected = OTHERS[case]
    report = report_on([write(tmp_path / name, arrays) for name, arrays in files.items()])
    assert summary(report) == expected
    assert [one.samples for one in catalogs(report, tmp_path)] == [one[1] for one in expected]


def test_a_glob_takes_in_no_file_that_was_not_given(tmp_path):
    files = [write(tmp_path / f"[a] {n}.h5", {"x": noise(n, (n, 2))}) for n in (1, 2, 3, 10)]
    for given in (files, files[1:]):
        [catalog] = catalogs(report_on(given[::-1]), tmp_path)
        assert [file.name for file in catalog.items.versions] == list(map(str, given))


def test_many_files_are_sampled_and_all_proposed(tmp_path):
    first = write(tmp_path / "part0.h5", {"x": noise(0, (3, 2))})
    for number in range(1, 300):
        shutil.copy(first, tmp_path / f"part{number}.h5")
    report = report_on(files_in(tmp_path))
    assert summary(report) == [(SHARDS, 900, "x")]
    assert report.datasets[0].figures.estimated
    assert tomllib.loads(report.config)["datasets"]["part"]["files"] == f"{tmp_path}/part*.h5"


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_a_huge_group_is_sampled_and_counted(tmp_path, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver) as file:
        group = file.create_group("data")
        group["t0"] = noise(0, (5, 3))
        for number in range(1, 9000):
            group.id.links.create_hard(b"t%d" % number, group.id, b"t0")
    report = report_on([tmp_path / "a.h5"])
    assert summary(report) == [(ITEM, 9000, "data")]
    [group] = report.files[0].tree.members
    assert (group.count, report.datasets[0].figures.estimated) == (9000, True)
    assert len(group.members) < 100


def test_an_attribute_that_fails_beyond_the_sample_is_left_out_with_the_reason(tmp_path):
    names = [f"t{number}" for number in range(100)]
    attributes = {name: {"label": "None" if name == "t2" else 1} for name in names}
    report = report_on([write(tmp_path / "a.h5", dict.fromkeys(names, picture(2)), attributes)])
    assert summary(report) == [(ITEM, 100, "data")]
    assert '"/t2"' in report.config


def test_other_commands_get_the_main_dataset_first(tmp_path):
    MAKERS["Large gzip arrays"](tmp_path)
    datasets = proposed_datasets(files_in(tmp_path))
    assert [build_catalog(one).samples for one in datasets] == [200, 40, 30]
    sparse = {f"X/{name}": np.arange(4) for name in ("data", "indices", "indptr")}
    with pytest.raises(ConfigError, match="sparse"):
        proposed_datasets([write(tmp_path / "sparse.h5", sparse)])


def test_a_folder_gives_its_hdf5_files_and_no_others(tmp_path):
    (tmp_path / "notes.txt").write_text("about")
    assert "holds no HDF5 file" in report_on([tmp_path]).errors[0]
    for name in ("a/1.dat", "b/2.dat", ".trash/3.dat"):
        write(tmp_path / name, {"x": noise(0, (3, 2))})
    assert summary(report_on([tmp_path])) == [(SHARDS, 6, "x")]
    (tmp_path / "b/4.dat").write_text("damaged")
    assert "4.dat" in report_on([tmp_path]).errors[0]
