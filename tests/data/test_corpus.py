"""Real files from other programs, with h5py as the oracle."""

import contextlib

import h5py
import numpy as np
import pytest

import h5feed
from h5feed_server.index.model import Route
from tests.daemons import CORPUS
from tests.data.inprocess import planned
from tests.data.oracle import Oracle, assert_same, read

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not CORPUS.is_dir(), reason=f"there is no corpus in {CORPUS}"),
]

FILES = {path.name: path for path in sorted(CORPUS.glob("*/*/*")) if h5py.is_hdf5(path)}
REFUSED = {
    ("tfilters.h5", "/external"): "ext1.bin, which is missing",
    ("tfilters.h5", "/myfilter"): "needs HDF5 filter 405",
    ("10x_pbmc68k_reduced.h5ad", "/uns/rank_genes_groups/names"): "variable-length members",
}


def arrays_with_rows(path):
    found = {}

    def visit(name, array):
        if isinstance(array, h5py.Dataset) and array.shape and array.shape[0]:
            found[f"/{name}"] = len(array)

    with h5py.File(path) as file:
        file.visititems(visit)
    return found


def whole(path, name):
    with contextlib.chdir(path.parent), h5py.File(path) as file:  # For external storage.
        return read(file[name])


def children(name, group):
    with h5py.File(FILES[name]) as file:
        return [f"{group}/{child}" for child in file[group]]


def assert_served(opened, names, batches=3, **keys):
    keys["files"] = [str(FILES[name]) for name in names]
    oracle, dataset = Oracle(keys), opened(**keys)
    assert len(dataset) == len(oracle.samples)
    loader = h5feed.Loader(dataset, 16, shuffle=True, meta=True)
    for _, batch in zip(range(batches), loader, strict=False):
        oracle.check(batch)
    return dataset


@pytest.mark.parametrize("name", FILES)
def test_every_array_with_rows_equals_h5py(opened, name):
    by_length = {}
    for array, rows in arrays_with_rows(FILES[name]).items():
        if (name, array) in REFUSED:
            with pytest.raises(h5feed.Error, match=f"{array}.*{name}.*{REFUSED[name, array]}"):
                opened(FILES[name], fields=[array])
        else:
            by_length.setdefault(rows, []).append(array)
    for rows, arrays in by_length.items():
        order = np.random.default_rng(0).permutation(rows)
        with opened(FILES[name], fields={array: array for array in arrays}) as dataset:
            batch = dataset[order]
        for array in arrays:
            assert_same(batch[array], whole(FILES[name], array)[order], array)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("sample_data.h5", {}),
        ("sample_data_2_gzip.h5", {}),
        ("our_data.h5", {}),
        ("sample_patch.h5", {}),
        ("sample_cells.h5", {}),
        ("waveforms.hdf5", {"items": "/earthquake/local/*", "sample": "item"}),
        ("variants.hdf5", {"items": "/*", "sample": "item", "fields": ["node_features/pssm"]}),
        ("demo.hdf5", {"items": "/data/*", "fields": ["states", "joint_velocities"]}),
        ("gamma.hdf5", {"fields": ["events/size", "events/width"]}),
        ("10x_pbmc68k_reduced.h5ad", {"fields": ["X", "obs/bulk_labels/codes"]}),
        ("10x_pbmc68k_reduced_legacy.h5ad", {"fields": ["X", "obs", "obsm"]}),
    ],
)
def test_training_files_are_read_without_h5py(name, keys):
    sources = planned(FILES[name], **keys).catalog.sources
    routes = {encoding.route for source in sources for encoding in source.encodings}
    assert routes <= {Route.CONTIGUOUS, Route.CHUNKS, Route.INFLATED, Route.ATTRIBUTE}


def test_traces_come_with_the_labels_in_their_attributes(opened):
    traces = children("waveforms.hdf5", "/earthquake/local")
    fields = {"trace": {}, "category": {"attr": "trace_category"}}
    fields["arrival"] = {"attr": "p_arrival_sample", "dtype": "float32"}
    assert_served(opened, ["waveforms.hdf5"], items=traces, sample="item", fields=fields)


def test_episodes_give_windows_also_of_a_field_without_width(opened):
    fields = {name: {"path": name} for name in ("states", "joint_velocities", "left_dpos")}
    keys = {"items": children("demo.hdf5", "/data"), "window": 10, "window_pad": [1, 7]}
    dataset = assert_served(opened, ["demo.hdf5"], fields=fields, **keys)
    assert dataset.fields["left_dpos"].shape == (10, 0)


@pytest.mark.parametrize("placing", [{"crops_per_sample": 40}, {"crop_stride": [32, 64, 64]}])
def test_patches_of_volumes_that_are_chunked_differently_line_up(opened, placing):
    fields = {"raw": {"path": "raw"}, "label": {"path": "label", "dtype": "int32"}}
    keys = {"sample": "item", "crop": [32, 64, 64], **placing}
    assert_served(opened, ["sample_patch.h5"], batches=1, fields=fields, **keys)


def test_a_volume_that_is_one_chunk_gives_crops(opened):
    keys = {"sample": "item", "crop": [4, 32, 32], "crops_per_sample": 100}
    assert_served(opened, ["sample_cells.h5"], fields={"label": {"path": "label"}}, **keys)


def test_graphs_come_as_lists_or_padded(opened):
    fields = {
        "position": {"path": "node_features/_position", "pad_value": 0},
        "edges": {"path": "edge_features/_index"},
        "target": {"path": "target_values/binary"},
    }
    graphs = children("variants.hdf5", "/")
    assert_served(opened, ["variants.hdf5"], items=graphs, sample="item", fields=fields)


def test_shards_whose_label_types_differ_need_a_dtype(opened):
    shards = ["sample_data.h5", "sample_data_2_gzip.h5"]
    with pytest.raises(h5feed.ConfigError, match=r"2_gzip\.h5 is uint8 but .* is float32.*dtype"):
        opened([FILES[name] for name in shards], fields=["data", "label"])
    fields = {"data": {"path": "data"}, "label": {"path": "label", "dtype": "float32"}}
    assert_served(opened, shards, fields=fields)


def test_labels_come_from_a_paired_file(opened):
    fields = {"image": {}, "label": {"files": [str(FILES["fixed_labels.h5"])]}}
    fields["label"]["crop_axes"] = [0, 1, 2]
    keys = {"items": ["/case000025.nii.gz"], "sample": "item", "crop": [8, 8, 8]}
    assert_served(opened, ["fixed_images.h5"], fields=fields, **keys)


def test_labels_come_from_the_columns_of_tables(opened):
    fields = {"x": {"path": "X"}, "y": {"path": "obs", "column": "bulk_labels", "dtype": "int8"}}
    fields["pca"] = {"path": "obsm", "column": "X_pca", "select": ":10"}
    dataset = assert_served(opened, [name := "10x_pbmc68k_reduced_legacy.h5ad"], fields=fields)
    with h5py.File(FILES[name]) as file:
        labels = file["uns/bulk_labels_categories"].asstr()[:].tolist()
    assert list(dataset.fields["y"].categories) == labels
