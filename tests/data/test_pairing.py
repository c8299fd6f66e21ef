"""Labels meet the samples that they belong to, and nothing is served twice."""

import h5py
import numpy as np
import pytest

import h5feed
from h5feed import ConfigError
from tests.daemons import run
from tests.data.files import write
from tests.data.inprocess import InProcess, planned


def served(files, **keys):
    with InProcess(files, **keys) as dataset:
        return {name: list(values) for name, values in dataset.batch(range(len(dataset))).items()}


def write_pairs(folder, images, labels):
    for kind, names in (("x", images), ("y", labels)):
        for number, name in enumerate(names):
            (folder / kind / name).parent.mkdir(parents=True, exist_ok=True)
            write(folder / kind / f"{name}.h5", value=[number])
    return {"x": "value", "y": {"path": "value", "files": f"{folder}/y/**/*.h5"}}


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        (["case1", "case1_flip", "case2"], ["case1_seg", "case1_flip_seg", "case2_seg"]),
        (["case1", "case1_flip"], ["seg_case1", "seg_case1_flip"]),
        (["img9", "img10", "img11"], ["mask-009", "mask-010", "mask-011"]),
        (["scanA", "scanAB", "scanB"], ["scanAx", "scanABx", "scanBx"]),
        (["s1/t1/s1_a", "s2/t1/s2_a", "s5/t1/s5_a"], ["mask1", "mask2", "mask5"]),
        (["a/1", "a/2", "b/1"], ["a_seg/1", "a_seg/2", "b_seg/1"]),
    ],
)
def test_files_from_a_glob_pair_by_what_varies_in_their_names(tmp_path, images, labels):
    batch = served(tmp_path / "x/**/*.h5", fields=write_pairs(tmp_path, images, labels))
    assert batch["x"] == batch["y"] and sorted(batch["x"]) == list(range(len(images)))


@pytest.mark.parametrize(
    ("images", "labels", "lonely"),
    [
        (["c1", "c2", "c3"], ["c1_seg", "c3_seg", "c4_seg"], "c2.h5"),
        (["c1", "c2"], ["c1_seg", "c2_seg", "c3_seg"], "c3_seg.h5"),
        (["c11", "c21"], ["c12_seg", "c22_seg"], "c11.h5"),
    ],
)
def test_names_that_contradict_each_other_are_an_error(tmp_path, images, labels, lonely):
    fields = write_pairs(tmp_path, images, labels)
    with pytest.raises(ConfigError, match=f'{lonely}" has no partner'):
        planned(tmp_path / "x/*.h5", fields=fields)


def test_two_lists_pair_as_given_and_a_list_with_a_glob_by_name(tmp_path):
    fields = write_pairs(tmp_path, ["a1", "a2"], ["b1", "b2"])
    backwards = [tmp_path / "x/a2.h5", tmp_path / "x/a1.h5"]
    assert served(backwards, fields=fields) == {"x": [1, 0], "y": [1, 0]}
    fields["y"]["files"] = [f"{tmp_path}/y/b1.h5", f"{tmp_path}/y/b2.h5"]
    assert served(backwards, fields=fields) == {"x": [1, 0], "y": [0, 1]}


def test_a_glob_gives_each_file_once_by_its_own_name(tmp_path):
    fields = write_pairs(tmp_path, ["run1/a", "run2/a"], ["run1/a", "run2/a"])
    for kind in "xy":
        (tmp_path / kind / "latest").symlink_to("run2")
    (tmp_path / "x/best.h5").symlink_to("run1/a.h5")
    patterns = [tmp_path / "x/**/*.h5", tmp_path / "x/run1/*.h5"]
    assert served(patterns, fields=fields) == {"x": [0, 1], "y": [0, 1]}
    assert served([tmp_path / "x/run1/a.h5"] * 2)["value"] == [0, 0]


@pytest.mark.parametrize("items", ["/**", "/*/x", ["/run*/x", "/*/x"]])
def test_a_glob_gives_each_array_once_by_its_own_name(tmp_path, items):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["run1/x"], file["run2/x"] = [1], [2]
        file["latest"], file["same/x"] = h5py.SoftLink("/run2"), file["run1/x"]
    batch = served(tmp_path / "a.h5", items=items, fields={"x": ".", "run": {"name": "parent"}})
    assert batch == {"x": [1, 2], "run": ["run1", "run2"]}


@pytest.mark.parametrize("track_order", [False, True])
@pytest.mark.parametrize("table", ["per_item", "csv of items", "csv of rows"])
def test_rows_follow_the_items_in_the_order_that_the_field_names(tmp_path, table, track_order):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("images", track_order=track_order)
        for number in np.random.default_rng(0).permutation(12):
            group[f"img{number}"] = [number] * (1 + number % 2)
        listed = {"stored": [int(name[3:]) for name in group], "natural": list(range(12))}
        file.update(listed)
    for order, numbers in listed.items():
        lines = [n for n in numbers for _ in range(1 + n % 2 * (table == "csv of rows"))]
        (tmp_path / "a.csv").write_text("\n".join(map(str, ["label", *lines])))
        label = {"csv": str(tmp_path / "a.csv"), "column": "label"}
        label = {"path": f"/{order}"} if table == "per_item" else label
        label["per_item"] = table != "csv of rows"
        keys = {"items": "/images/*", "fields": {"x": ".", "label": label}}
        with pytest.raises(ConfigError, match=r'two orders.*order = "stored"'):
            planned(tmp_path / "a.h5", **keys)
        label["order"] = order
        batch = served(tmp_path / "a.h5", **keys)
        assert batch["label"] == batch["x"]


def test_a_csv_over_files_that_sort_in_two_ways_needs_an_order(tmp_path):
    for number in (2, 10):
        write(tmp_path / f"{number}.h5", x=[number])
    (tmp_path / "a.csv").write_text("label\n10\n2")
    fields = {"x": "x", "label": {"csv": str(tmp_path / "a.csv"), "column": "label"}}
    with pytest.raises(ConfigError, match="two orders"):
        planned(tmp_path / "*.h5", fields=fields)
    fields["label"]["order"] = "stored"
    assert served(tmp_path / "*.h5", fields=fields) == {"x": [2, 10], "label": [2, 10]}


def test_items_from_names_what_is_absent(tmp_path):
    path = write(tmp_path / "a.h5", **{"data/a": [1], "data/b": [2], "train": [b"a", b"c"]})
    with pytest.raises(ConfigError, match='names "c", but items matches no such item'):
        planned(path, items="/data/*", items_from="train")


@pytest.mark.parametrize("units", ["-,kg,,-", "(name),[kg],count,(word)", ",kg,,word"])
def test_a_row_of_units_changes_no_column_of_a_keyed_csv(tmp_path, units):
    path = write(tmp_path / "a.h5", a=[0], b=[0])
    (tmp_path / "a.csv").write_text(
        f"id,mass,legs,kind\n{units}\nb,2.5,4,dog\na,1.5,2,hen\nc,1,0,eel"
    )
    table = {"csv": str(tmp_path / "a.csv"), "key": "id"}
    fields = {name: table | {"column": name} for name in ("mass", "legs")}
    fields["kind"] = table | {"column": "kind", "categorical": True}
    batch = served(path, items="/*", sample="item", fields=fields)
    assert batch == {"mass": [1.5, 2.5], "legs": [2, 4], "kind": [2, 0]}
    assert batch["legs"][0].dtype == np.int64


@pytest.fixture
def splits(tmp_path):
    labels = {"train": [b"ant", b"cat", b"dog"], "val": [b"ant", b"dog"]}
    fields = {"pet": {"path": "pet", "categorical": True}}
    return {
        name: {"files": write(tmp_path / f"{name}.h5", pet=own), "fields": fields}
        for name, own in labels.items()
    }


ADVICE = r'"dog" in the field "pet" has the code . in .*categorical = \["ant", "cat", "dog"\]'


def test_a_split_that_lacks_a_class_is_refused_in_one_process_with_the_list_to_set(opened, splits):
    train = opened(**splits["train"])
    with pytest.raises(ConfigError, match=ADVICE):
        opened(**splits["val"])
    listed = {"pet": {"path": "pet", "categorical": ["ant", "cat", "dog"]}}
    with opened(splits["val"]["files"], fields=listed) as val:
        assert val[1]["pet"] == train[2]["pet"]
    train.close()
    assert opened(**splits["val"]).fields["pet"].categories == ["ant", "dog"]


@pytest.mark.slow
def test_a_split_that_lacks_a_class_is_refused_in_one_config(serve, splits):
    daemon = serve(splits, workers=1)
    with pytest.raises(ConfigError, match=ADVICE):
        daemon.connect("val")
    with daemon.connect("train") as train:
        assert isinstance(train, h5feed.Dataset) and "not served" in daemon.log
    inspected = run("inspect", daemon.config)
    assert inspected.returncode and '"ant", "cat", "dog"]' in inspected.stdout + inspected.stderr
