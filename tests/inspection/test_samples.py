"""A proposal gives the right samples as pasted, and says what it guessed and what it left out."""

import pickle
import tomllib

import h5py
import numpy as np
import pytest

from h5feed_server.tools.inspection.report import report_on
from tests.docs.layouts import MAKERS, noise, rows, write, write_h5ad

# By recipe: the dataset proposed, the recipe's, the keys that a comment suggests, and field names.
SAME_AS_RECIPE = {
    "Masks or labels beside the images": (
        "cells",
        "masked",
        {},
        "data=image masks=mask",
    ),
    "A group for each class": ("pets", "pets", {}, "data=image label=label"),
    "robomimic": (
        "train",
        "demos",
        {"window": 10, "window_pad": [1, 8]},
        "window_mask=window_mask",
    ),
    "Episodes end to end": ("replay", "pushes", {"window": 4}, "action=action success=success"),
    "Offline RL": ("main_data", "minari", {}, "observations=observation next_observations=next"),
    "Sequences end to end": ("utterances", "speech", {}, "frames=frames speaker=speaker"),
    "The Well": ("flow", "well", {"window": 5}, "density=density velocity=velocity"),
    "Single-cell data": ("donor", "atlas", {}, "X=x cell_type=cell_type"),
    "pandas": ("frame", "frame", {}, "values_block_0=x label=label"),
    "netCDF-4": ("climate", "climate", {}, "t2m=temperature wind=wind"),
}


def proposal(folder):
    """The proposed tables by name, and all comments and remarks as one line."""
    report = report_on(list(folder.rglob("*.*")))
    assert not report.errors
    config = report.config or ""
    comments = [line[2:] for line in config.splitlines() if line.startswith("# ")]
    return tomllib.loads(config).get("datasets", {}), " ".join(comments + report.remarks)


def graphs(folder):
    nodes, edges = noise(0, (12, 5)), noise(1, (20, 2), "i4")
    arrays = {"nodes": nodes, "edges": edges, "node_ptr": [0, 3, 8, 12], "n_edges": [4, 10, 6]}
    write(folder / "a.h5", arrays | {"y": [7, 8, 9]})
    return rows(nodes=np.split(nodes, [3, 8]), edges=np.split(edges, [4, 14]), y=[7, 8, 9]), {}


def spikes(folder):
    times = noise(0, 30)
    arrays = {"spike_times": times, "spike_times_index": [9, 10, 30], "id": [0, 1, 2]}
    write(folder / "a.h5", {f"units/{name}": values for name, values in arrays.items()})
    return rows(spike_times=np.split(times, [9, 10]), id=range(3)), {}


def starts(folder):
    write(folder / "a.h5", {"action": np.arange(7), "episode_starts": [0, 3]})
    return rows(action=[[0, 1], [1, 2], [3, 4], [4, 5], [5, 6]]), {"window": 2}


def flags(folder):
    last = {"terminals": np.arange(7) == 1, "timeouts": np.arange(7) == 4}
    write(folder / "a.h5", {"actions": np.arange(7), **last})
    return rows(actions=[[0, 1], [2, 3], [3, 4], [5, 6]]), {"window": 2}


def counts_of_classes(folder):
    write(folder / "a.h5", {"x": noise(0, (9, 2)), "class_counts": [4, 5]})
    return rows(x=noise(0, (9, 2))), {}


def masks_of_the_same_rank(folder):
    images, masks = noise(0, (11, 6, 6)), noise(1, (11, 6, 6)) > 99
    pairs = {"images": images, "masks": masks}
    write(folder / "a.h5", {f"{k}/{n}": v[n] for k, v in pairs.items() for n in range(11)})
    return rows(data=images, masks=masks), {}


def small_classes(folder):
    images = noise(0, (6, 4, 4))
    write(folder / "a.h5", {f"{'cat' if n < 3 else 'dog'}/img{n % 3}": images[n] for n in range(6)})
    return rows(data=images, label=[0, 0, 0, 1, 1, 1]), {}


def years_and_a_map(folder):
    fields, height = noise(0, (6, 2, 4, 8)), noise(1, (4, 8))
    write(folder / "map.h5", {"height": height})
    for year in range(2):
        write(folder / f"year-{year}.h5", {"fields": fields[3 * year : 3 * year + 3]})
    expected = [{"fields": fields[n : n + 2], "height": height} for n in range(5)]
    return expected, {"window": 2, "window_across": True}


def netcdf(folder):
    arrays = {"t": np.int16([2, -1, 4]), "u": np.int8([-56, 0, 1]), "_nc4_non_coord_lev": [1, 2, 3]}
    attributes = {
        "t": {"scale_factor": [0.5], "add_offset": [270.0], "_FillValue": np.int16([-1])},
        "u": {"_Unsigned": np.bytes_("true")},
    }
    with h5py.File(write(folder / "a.nc", arrays, attributes), "r+") as file:
        for name in ("time", "lev"):
            file.create_dataset(name, (3,), ">f4").make_scale(
                "This is a netCDF dimension but not a netCDF variable.         3"
            )
        for name in arrays:
            file[name].dims[0].attach_scale(file["time"])
    return rows(t=[271, np.nan, 272], u=[200, 0, 1], lev=[1, 2, 3]), {}


def labels_beside_names(folder):
    order = [3, 0, 4, 2, 1]
    images = {f"images/{n}": noise(n, (6, 6)) for n in range(5)}
    write(folder / "a.h5", images | {"ids": order, "labels": 10 * np.array(order)})
    return rows(data=images.values(), labels=range(0, 50, 10)), {}


def a_table_with_names(folder):
    table = np.array([(b"s%d" % n, 10 * n) for n in (3, 9, 0, 2, 1)], "S2,i4")
    images = {f"images/s{n}": noise(n, (6, 6)) for n in range(4)}
    write(folder / "a.h5", images | {"info": table})
    return rows(data=images.values(), info=table[[2, 4, 3, 0]]), {}


def a_field_that_differs_between_files(folder):
    write(folder / "1.h5", {"a": [b"x", b"y"], "x": noise(1, (2, 9)), "y": [0, 1], "z": [0, 0]})
    write(folder / "2.h5", {"a": [0.5, 1.5], "x": noise(2, (2, 9)), "y": [2, 3], "z": [0, 0, 0]})
    return rows(x=[*noise(1, (2, 9)), *noise(2, (2, 9))], y=range(4)), {}


def a_group_for_each_column(folder):
    columns = {name: noise(n, 9) for n, name in enumerate(["x", "y", "mass", "energy", "spin"])}
    write(folder / "a.h5", {f"table/columns/{name}/data": v for name, v in columns.items()})
    return rows(**{f"{name}_data": values for name, values in columns.items()}), {}


def a_column_for_each_sample(folder):
    write(folder / "a.h5", {"x": noise(0, (4, 9)), "labels": np.arange(9)})
    return rows(x=noise(0, (4, 9)).T, labels=range(9)), {}


def packed_without_a_format(folder):
    write(folder / "a.h5", {"t": np.int16([2, 4])}, {"t": {"scale_factor": 0.5}})
    return rows(t=[1, 2]), {}


def signal(folder):
    write(folder / "a.h5", {"data": noise(0, (3, 5000))})


def patches(folder):
    write(folder / "a.h5", {"features": noise(0, (30, 8)), "coords": noise(0, (30, 2))})


OTHERS = [graphs, spikes, starts, flags, counts_of_classes, masks_of_the_same_rank, small_classes]
OTHERS += [years_and_a_map, netcdf, labels_beside_names, a_table_with_names]
OTHERS += [a_field_that_differs_between_files, a_group_for_each_column, a_column_for_each_sample]
OTHERS += [packed_without_a_format]


@pytest.fixture(scope="module")
def served(serve_module, tmp_path_factory):
    """One daemon for all proposals, and the samples that each should give."""
    tables, expected = {}, {}
    for heading, (name, recipe, keys, names) in SAME_AS_RECIPE.items():
        folder = tmp_path_factory.mktemp("recipe")
        samples, pairs = MAKERS[heading](folder)[recipe], [one.split("=") for one in names.split()]
        expected[heading] = [{ours: one[theirs] for ours, theirs in pairs} for one in samples]
        tables[heading] = proposal(folder)[0][name] | keys
    for make in OTHERS:
        folder = tmp_path_factory.mktemp("other")
        expected[make.__name__], keys = make(folder)
        [table] = proposal(folder)[0].values()
        tables[make.__name__] = table | keys
    return serve_module(tables), expected


@pytest.mark.parametrize("name", [*SAME_AS_RECIPE, *(make.__name__ for make in OTHERS)])
def test_a_proposal_gives_the_right_samples(served, name):
    daemon, expected = served
    with daemon.connect(name) as dataset:
        assert len(dataset) == len(expected[name])
        for index, wanted in enumerate(expected[name]):
            sample = dataset[index]
            for key, value in wanted.items():
                np.testing.assert_array_equal(sample[key], value, err_msg=f"{key} of {index}")


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (counts_of_classes, 'add segments = { lengths = "/class_counts" }'),
        (counts_of_classes, '"class_counts", which has 2 rows, unlike the fields'),
        (flags, "if they do not, remove segments"),
        (spikes, "use that table as segments"),
        (masks_of_the_same_rank, 'add "/masks/*" to items'),
        (years_and_a_map, "add window_across = true"),
        (years_and_a_map, "add item_axis = 0"),
        (netcdf, '"/time", which is a netCDF dimension without values'),
        (a_field_that_differs_between_files, 'Left out: "a", which cannot be served: '),
        (a_field_that_differs_between_files, 'Left out: "z", which cannot be served: '),
        (signal, "add window = 256 and stride = 128, and give its field axis = 1"),
        (patches, 'a bag of patches, add sample = "item"'),
        (MAKERS["Masks or labels beside the images"], '{ path = "/labels", per_item = true, order'),
        (MAKERS["Labels in a CSV file"], "holds JPEG files"),
        (MAKERS["Labels in a CSV file"], 'lesions.csv", key = '),
        (MAKERS["Labels in a CSV file"], 'lesions.csv" was not read'),
        (MAKERS["Single-cell data"], '"/var", which describes genes'),
        (MAKERS["The Well"], "does not vary by both trajectory and step"),
        (MAKERS["pandas"], '"/df/_i_table", which is an index of PyTables'),
    ],
)
def test_guesses_and_omissions_are_explained(tmp_path, make, said):
    make(tmp_path)
    assert said in proposal(tmp_path)[1]


def test_a_missing_mask_is_named_and_the_labels_are_kept(tmp_path):
    arrays = {f"{kind}/{n}": noise(n, (6, 6)) for kind in ("images", "masks") for n in range(9)}
    del arrays["masks/7"]
    write(tmp_path / "a.h5", arrays | {"labels": np.arange(9), "ids": np.arange(9)})
    tables, said = proposal(tmp_path)
    assert tables["a"]["fields"].keys() == {"data", "labels"}
    assert "/masks/7" in said
    assert "is paired" not in said


def test_rows_are_not_paired_with_items_by_position(tmp_path):
    names = [f"{number:03}" for number in range(8)]
    arrays = {f"images/{name}": noise(0, (6, 6)) for name in names}
    write(tmp_path / "a.h5", arrays | {"labels": np.arange(8)})
    tables, said = proposal(tmp_path)
    assert (tables["a"]["items"], tables["a"].get("fields")) == ("/images/*", None)
    assert 'Left out: "/labels"' in said


def test_keys_that_name_the_items_are_proposed_also_for_too_many_to_check(tmp_path):
    names = [b"%d" % number for number in range(12_000)]
    arrays = {"images/0": noise(0, (6, 6)), "labels": np.arange(12_000), "mask/train": names[::2]}
    arrays["names"] = names[::-1]
    with h5py.File(write(tmp_path / "a.h5", arrays), "r+") as file:
        group = file["images"].id
        for name in names[1:]:
            group.links.create_hard(name, group, b"0")
    report = report_on([tmp_path / "a.h5"])
    table = tomllib.loads(report.config)["datasets"]["train"]
    assert (table["items_from"], table["fields"]["labels"]["key"]) == ("/mask/train", "/names")
    assert (report.datasets[0].figures.samples, report.datasets[0].figures.estimated) == (
        6000,
        True,
    )


def test_a_matrix_by_column_is_left_out_with_the_remedy(tmp_path):
    write_h5ad(tmp_path / "a.h5ad", noise(0, (4, 6)), ["a", "b"] * 2, "csc_matrix")
    tables, said = proposal(tmp_path)
    assert tables["a"]["fields"] == ["cell_type"]
    assert '"/X", which is a CSC matrix' in said and ".tocsr()" in said


def test_a_matrix_with_a_shape_and_no_barcodes_is_not_taken_for_10x(tmp_path):
    parts = {"data": [1.0, 2.0], "indices": [0, 1], "indptr": [0, 1, 2], "shape": [2, 2]}
    arrays = {f"m/{name}": np.array(values) for name, values in parts.items()}
    write(tmp_path / "a.h5", arrays | {"x": noise(0, (2, 6))})
    tables, said = proposal(tmp_path)
    assert "m" not in tables["a"]["fields"]
    assert "in no known format" in said


class PickleTrap:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_of_a_fixed_pandas_frame_only_numbers_are_proposed_and_nothing_unpickled(tmp_path):
    pickled = pickle.dumps(PickleTrap(tmp_path / "unpickled"), protocol=0)
    labels = {"axis0": [b"a", b"b"], "axis1": np.arange(9), "block0_items": [b"a"]}
    blocks = {"block0_values": noise(0, (9, 1)), "block1_values": np.frombuffer(pickled, "u1")}
    attributes = {
        "df": {"pandas_type": np.bytes_("frame"), "_index": np.bytes_(pickled)},
        "df/block0_values": {"transposed": True},
        "df/block1_values": {"PSEUDOATOM": np.bytes_("object"), "name": np.bytes_(pickled)},
    }
    write(tmp_path / "a.h5", {f"df/{k}": v for k, v in (labels | blocks).items()}, attributes)
    tables, said = proposal(tmp_path)
    assert tables["a"]["fields"] == ["block0_values"]
    assert "holds pickled objects" in said
    assert not (tmp_path / "unpickled").exists()
