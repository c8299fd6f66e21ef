"""A small file for each recipe. A maker returns, by dataset, the samples that are expected.

For crops it returns the whole items, and under a batch_transform the batch of all samples.
A tuple holds values of which either one is right.
"""

import io

import h5py
import numpy as np
from PIL import Image

import h5feed

MAKERS = {}


def recipe(heading):
    return lambda maker: MAKERS.setdefault(heading, maker)


def noise(seed, shape, dtype="f4"):
    return np.random.default_rng(seed).integers(0, 200, shape).astype(dtype)


def write(path, arrays, attributes=None, file_options=None, **options):
    """`attributes` are by the path of their object."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w", **file_options or {}) as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options if np.ndim(values) else {})
        for name, own in (attributes or {}).items():
            file[name].attrs.update(own)
    return path


def rows(**fields):
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]


def encoded(pixels, kind="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@recipe("Images")
def images(folder):
    pictures, labels = noise(0, (12, 24, 24, 3), "u1"), noise(1, 12, "i8")
    write(folder / "images.h5", {"images": pictures, "labels": labels}, chunks=True)
    names = [f"images/img_{number}" for number in range(12)]
    attributes = {name: {"label": label} for name, label in zip(names, labels, strict=True)}
    write(folder / "separate.h5", dict(zip(names, pictures, strict=True)), attributes)
    return dict.fromkeys(["stacked", "separate"], rows(image=pictures, label=labels))


@recipe("JPEG files")
def photos(folder):
    """Red grows with the row and green with the column, and blue tells the pictures apart."""
    samples = []
    with h5feed.Writer(folder / "photos.h5") as writer:
        for number, size in enumerate([(300, 400), (512, 384), (200, 230), (256, 256)] * 2):
            red, green = np.meshgrid(*(np.linspace(0, 255, n) for n in size), indexing="ij")
            data = encoded(np.dstack([red, green, np.full(size, 30 * number)]).astype("u1"))
            writer.append({"image": data, "label": number})
            samples.append({"image": decoded(data), "label": number})
    return dict.fromkeys(["photos", "photos_zoomed"], samples)


@recipe("Preprocessing once")
def sounds(folder):
    """Pure tones, each with as many periods in a frame as its label says."""
    samples = [{"frames": 3 + number, "label": 10 + 7 * number} for number in range(9)]
    with h5py.File(folder / "sounds.h5", "w") as file:
        file["label"] = [sample["label"] for sample in samples]
        waveforms = file.create_dataset("waveform", len(samples), h5py.vlen_dtype("f4"))
        for number, sample in enumerate(samples):
            steps = np.arange(128 * (sample["frames"] + 1))
            waveforms[number] = np.sin(2 * np.pi * sample["label"] * steps / 256).astype("f4")
    return {"sounds": samples}


@recipe("Mixup")
def numbers(folder):
    labels = np.arange(20)
    write(folder / "train.h5", {"x": 4.0 * labels, "y": labels})
    return {"blended": rows(x=4.0 * labels, y=labels)}


@recipe("Masks or labels beside the images")
def cells(folder):
    pictures, masks = noise(18, (12, 24, 24, 3), "u1"), noise(19, (12, 24, 24), "u1")
    arrays = {"labels": noise(20, 12, "i8")}
    for number in range(12):
        arrays |= {f"images/{number}": pictures[number], f"masks/{number}": masks[number]}
    write(folder / "cells.h5", arrays)
    return {"masked": rows(image=pictures, mask=masks, label=arrays["labels"])}


@recipe("A group for each class")
def pets(folder):
    pictures, labels = noise(21, (24, 24, 24, 3), "u1"), np.arange(2).repeat(12)
    names = [f"{('cat', 'dog')[label]}/img{number}" for number, label in enumerate(labels)]
    write(folder / "pets.h5", dict(zip(names, pictures, strict=True)))
    return {"pets": rows(image=pictures, label=labels)}


@recipe("Labels in a CSV file")
def lesions(folder):
    files = {f"L{n:04}": encoded(noise(n, (224, 224, 3), "u1")) for n in range(8)}
    write(folder / "lesions.h5", {name: np.void(data) for name, data in files.items()})
    lines = [f"{name};{n % 3};{'train' if n % 4 else 'val'}" for n, name in enumerate(files)]
    (folder / "lesions.csv").write_text("\n".join(["id;target;split", *reversed(lines)]))
    every = rows(image=list(map(decoded, files.values())), target=np.arange(8) % 3)
    return {"lesions": [row | {"split": "train"} for n, row in enumerate(every) if n % 4]}


@recipe("Huge samples")
def grids(folder):
    values = noise(2, (3, 11, 2, 3, 3, 3, 3, 3))
    for run, own in zip((1, 2, 10), values, strict=True):
        write(folder / f"grids/run-{run}.h5", {f"grid_{n}": grid for n, grid in enumerate(own)})
    return {"grids": rows(data=np.concatenate(values))}


@recipe("Large gzip arrays")
def simulation(folder):
    lengths = {"train": 200, "val": 30, "test": 40}
    splits = {split: noise(length, (2, length, 2, 8, 8)) for split, length in lengths.items()}
    arrays = {}
    for split, (x, y) in splits.items():
        arrays |= {f"x_{split}": x, f"y_{split}": y}
    write(folder / "simulation.h5", arrays, chunks=(25, 1, 4, 4), compression=9)
    return {split: rows(x=x, y=y) for split, (x, y) in splits.items()}


@recipe("Crops from many volumes")
def volumes(folder):
    values = [noise(number, (33 + number, 40, 36)) for number in range(3)]
    for number, volume in enumerate(values):
        write(folder / f"volumes/scan{number}.h5", {"volume": volume})
    return {"crops": rows(volume=values)}


@recipe("Features by index")
def features(folder):
    values = noise(3, (20, 36, 64))
    write(folder / "features.h5", {"features": values})
    return {"features": rows(features=values)}


@recipe("PatchCamelyon")
def patch_camelyon(folder):
    for split, length in (("valid", 6), ("train", 14)):
        x, y = noise(4, (length, 24, 24, 3), "u1"), noise(5, (length, 1, 1, 1), "u1")
        write(folder / f"pcam/split_{split}_x.h5", {"x": x})
        write(folder / f"pcam/split_{split}_y.h5", {"y": y})
    return {"pcam": rows(image=x, label=y.ravel())}


@recipe("Galaxy10")
def galaxies(folder):
    pictures, labels = noise(6, (90, 23, 23, 3), "u1"), noise(7, 90, "u1")
    write(folder / "Galaxy10.h5", {"images": pictures, "ans": labels}, compression="gzip")
    either = [(picture, picture[:, ::-1]) for picture in pictures]
    return {"galaxies": rows(image=either, label=labels.astype("i8"))}


@recipe("RadioML")
def radio(folder):
    x, y, z = noise(8, (240, 32, 2)), np.eye(24, dtype="i8").repeat(10, 0), noise(9, (240, 1), "i8")
    write(folder / "radioml.hdf5", {"X": x, "Y": y, "Z": z}, compression="gzip")
    return {"radio": rows(signal=x, modulation=y.astype("f4"), snr=z[:, 0])}


@recipe("ModelNet40")
def shapes(folder):
    shards = {"train0": "u1", "train1": "i4", "train2": "u1", "test0": "u1", "test1": "u1"}
    expected = []
    for seed, (shard, dtype) in enumerate(shards.items()):
        data, label = noise(seed, (3 + seed, 2048, 3)), noise(seed, (3 + seed, 1), dtype)
        write(folder / f"modelnet40/ply_data_{shard}.h5", {"data": data, "label": label})
        if "train" in shard:
            expected += rows(points=data[:, :1024], label=label[:, 0].astype("i8"))
    return {"shapes": expected}


@recipe("robomimic")
def demos(folder):
    masks = {"train": [10, 0, 1, 2, 4, 5, 6, 8, 9], "valid": [3, 7]}
    arrays = {f"mask/{name}": np.array([b"demo_%d" % n for n in masks[name]]) for name in masks}
    attributes, expected = {}, []
    for number in range(11):
        length = 4 + 2 * number
        position, action = noise(number, (length, 3), "f8"), noise(number, (length, 7), "f8")
        arrays[f"data/demo_{number}/obs/robot0_eef_pos"] = position
        arrays[f"data/demo_{number}/actions"] = action
        attributes[f"data/demo_{number}"] = {"num_samples": length}
        if number in masks["valid"]:
            continue
        steps = np.arange(length)[:, None] + np.arange(-1, 9)
        held = steps.clip(0, length - 1)
        expected += rows(
            position=position[held[:, :2]],
            action=action[held].astype("f4"),
            window_mask=steps == held,
        )
    write(folder / "demos.hdf5", arrays, attributes)
    return {"demos": expected}


@recipe("Episodes end to end")
def pushes(folder):
    state, action, ends = noise(22, (39, 5)), noise(23, (39, 2)), [9, 21, 26, 39]
    success = np.array([True, False, True, True])
    arrays = {"data/state": state, "data/action": action}
    write(folder / "replay.h5", arrays | {"meta/episode_ends": ends, "meta/success": success})
    expected = [
        {"state": state[row : row + 4], "action": action[row : row + 4], "success": won}
        for start, end, won in zip([0, *ends], ends, success, strict=False)
        for row in range(start, end - 3)
    ]
    return {"pushes": expected}


@recipe("Offline RL")
def transitions(folder):
    def steps(seen, action, reward):
        return rows(observation=seen[:-1], next=seen[1:], action=action, reward=reward)

    seen, action, reward = noise(24, (40, 3)), noise(25, (40, 2)), noise(26, 40)
    flags = {"terminals": np.isin(range(40), [9, 29]), "timeouts": np.isin(range(40), [19])}
    arrays = {"observations": seen, "actions": action, "rewards": reward}
    write(folder / "hopper.hdf5", arrays | flags)
    d4rl = [row for n, row in enumerate(steps(seen, action[:-1], reward[:-1])) if n % 10 != 9]
    arrays, minari = {}, []
    for n in range(3):
        own = noise(n, (6 + n, 3)), noise(n, (5 + n, 2)), noise(n, 5 + n)
        for name, values in zip(["observations", "actions", "rewards"], own, strict=True):
            arrays[f"episode_{n}/{name}"] = values
        minari += steps(*own)
    write(folder / "main_data.hdf5", arrays)
    return {"d4rl": d4rl, "minari": minari}


@recipe("Sequences end to end")
def speech(folder):
    frames, lengths, speaker = noise(27, (30, 8)), [4, 9, 1, 7, 3, 6], noise(28, 6, "i8")
    write(folder / "utterances.h5", {"frames": frames, "lengths": lengths, "speaker": speaker})
    return {"speech": rows(frames=np.split(frames, np.cumsum(lengths)[:-1]), speaker=speaker)}


@recipe("Graphs")
def graphs(folder):
    nodes, edges = noise(40, (9, 4)), np.array([[0, 1], [1, 2], [3, 0], [2, 1], [1, 0]])
    counts = {"node_counts": [3, 1, 5], "edge_counts": [2, 0, 3]}
    write(folder / "graphs.h5", {"nodes": nodes, "edges": edges, "y": [7, 8, 9], **counts})
    joined = {
        "edge_index": [[0, 1, 7, 6, 5], [1, 2, 4, 5, 4]],
        "batch": [0, 0, 0, 1, 2, 2, 2, 2, 2],
    }
    return {"graphs": {"x": nodes, "y": [7, 8, 9], **joined}}


@recipe("Packed tokens")
def texts(folder):
    write(folder / "tokens.h5", {"tokens": np.array([5, 6, 7, 8, 9], "u2"), "ends": [2, 5]})
    packed = {"input_ids": [[5, 6, 7, 8, 9]], "position_ids": [[0, 1, 0, 1, 2]]}
    return {"texts": packed | {"labels": [[-100, 6, -100, 8, 9]]}}


@recipe("Events in a recording")
def events(folder):
    nights = {name: noise(seed, (90, 3)) for seed, name in enumerate(["ann", "bo"])}
    for name, signal in nights.items():
        write(folder / f"nights/{name}.h5", {"eeg": signal})
    lines = [("bo", 5, 20, "spindle"), ("ann", 40, 60, "arousal"), ("ann", 50, 55, "spindle")]
    table = [("night", "start", "stop", "label"), *lines]
    (folder / "events.csv").write_text("\n".join(",".join(map(str, line)) for line in table))
    cut = [{"signal": nights[name][a:b], "label": label} for name, a, b, label in sorted(lines)]
    return {"events": cut}


@recipe("Super-resolution")
def pairs(folder):
    low = [noise(seed, (3, 20 + seed, 30), "u1") for seed in range(2)]
    items = rows(low=low, high=[image.repeat(4, 1).repeat(4, 2) for image in low])
    arrays = {
        f"{at}/{name}": image for at, item in enumerate(items) for name, image in item.items()
    }
    write(folder / "pairs.h5", arrays)
    return {"pairs": items}


@recipe("The Well")
def well(folder):
    expected, varying = [], {"sample_varying": True, "time_varying": True}
    for seed, count in enumerate([3, 2]):
        density, velocity = noise(seed, (count, 8, 4, 6)), noise(seed, (count, 8, 4, 6, 2))
        fields = {"t0_fields/density": density, "t1_fields/velocity": velocity}
        axes = {f"dimensions/{name}": np.arange(n) for name, n in (("time", 8), ("x", 4), ("y", 6))}
        facts = {"dataset_name": "flow", "grid_type": "cartesian", "n_spatial_dims": 2}
        attributes = {
            "/": facts | {"n_trajectories": count},
            "dimensions": {"spatial_dims": ["x", "y"]},
            **{path: {"sample_varying": False} for path in axes},
            **{path: varying | {"dim_varying": [True, True]} for path in fields},
        }
        path = write(folder / f"well/train/flow_{seed}.hdf5", fields | axes, attributes)
        with h5py.File(path, "r+") as file:
            for name in ("t0_fields", "t1_fields", "t2_fields", "scalars", "boundary_conditions"):
                group = file.require_group(name)
                group.attrs["field_names"] = list(group)
        expected += [
            {"density": density[n, t : t + 5], "velocity": velocity[n, t : t + 5]}
            for n in range(count)
            for t in range(4)
        ]
    return {"well": expected}


def compressed_rows(path, dense):
    """The arrays of a CSR matrix at this path."""
    at, indices = dense.nonzero()
    indptr = np.searchsorted(at, np.arange(len(dense) + 1))
    arrays = {"data": dense[at, indices], "indices": indices, "indptr": indptr}
    return {f"{path}/{name}": values for name, values in arrays.items()}


def write_h5ad(path, counts, types, matrix="csr_matrix"):
    def text(values):
        return np.array(values, h5py.string_dtype())

    categories, codes = np.unique(types, return_inverse=True)
    arrays = compressed_rows("X", counts if matrix == "csr_matrix" else counts.T) | {
        "obs/_index": text([f"cell{n}" for n in range(len(counts))]),
        "obs/cell_type/categories": text(categories.tolist()),
        "obs/cell_type/codes": codes.astype("i1"),
        "var/_index": text([f"gene{n}" for n in range(counts.shape[1])]),
    }
    frame = {"encoding-type": "dataframe", "_index": "_index"}
    attributes = {
        "/": {"encoding-type": "anndata"},
        "X": {"encoding-type": matrix, "shape": counts.shape},
        "obs": frame,
        "var": frame,
        "obs/cell_type": {"encoding-type": "categorical", "ordered": False},
    }
    return write(path, arrays, attributes)


@recipe("Single-cell data")
def atlas(folder):
    counts = (noise(29, (24, 50)) - 170).clip(0)
    types = np.array(["B", "T"] * 6 + ["NK", "T", "T"] * 4)
    for number, part in enumerate([slice(12), slice(12, 24)]):
        write_h5ad(folder / f"atlas/donor{number}.h5ad", counts[part], types[part])
    arrays = compressed_rows("matrix", counts.astype("i4")) | {
        "matrix/shape": [50, 24],
        "matrix/barcodes": np.arange(24).astype("S"),
        "matrix/features/id": np.arange(50).astype("S"),
    }
    write(folder / "filtered_feature_bc_matrix.h5", arrays)
    codes = np.unique(types, return_inverse=True)[1]
    return {"atlas": rows(x=counts, cell_type=codes), "tenx": rows(x=counts.astype("i4"))}


@recipe("Columns of a table")
def jets(folder):
    values = noise(30, (20, 4, 3))
    tracks = np.ones((20, 4), [("d0", "f2"), ("valid", "?"), ("z0", "f4"), ("hits", "u1")])
    tracks["d0"], tracks["z0"], tracks["hits"] = np.moveaxis(values, -1, 0)
    write(folder / "jets.h5", {"tracks": tracks})
    return {"jets": rows(tracks=values)}


@recipe("pandas")
def frame(folder):
    table = np.zeros(40, [("index", "i8"), ("values_block_0", "f4", 3), ("label", "i8")])
    table["values_block_0"], table["label"] = noise(31, (40, 3)), noise(32, 40)
    arrays = {"df/table": table, "df/_i_table/label/sortedLR": noise(33, 4000, "i8")}
    attributes = {
        "df": {"CLASS": np.bytes_("GROUP"), "pandas_type": np.bytes_("frame_table")},
        "df/table": {"CLASS": np.bytes_("TABLE"), "label_kind": np.bytes_("(lp0\nVlabel\np1\na.")},
        "df/_i_table": {"CLASS": np.bytes_("TINDEX")},
    }
    attributes["df/table"]["values_block_0_kind"] = np.bytes_("(lVeta\naVmass\naVpt\na.")
    write(folder / "frame.h5", arrays, attributes)
    return {"frame": rows(x=table["values_block_0"], label=table["label"])}


@recipe("fastMRI")
def knees(folder):
    expected = []
    for number, kind in enumerate(["CORPD_FBK", "CORPDFS_FBK", "CORPD_FBK"]):
        slices = 3 + number
        kspace = noise(number, (slices, 2, 20, 12 + number), "c8") * (1 + 2j)
        target, facts = noise(number, (slices, 10, 10)), {"max": number / 3, "acquisition": kind}
        arrays = {"kspace": kspace, "reconstruction_rss": target, "ismrmrd_header": "<xml/>"}
        write(folder / f"fastmri/file100{number}.h5", arrays, {"/": facts})
        expected += [row | facts for row in rows(kspace=kspace, target=target)]
    return {"knees": expected, "knees_padded": [{"kspace": row["kspace"]} for row in expected]}


@recipe("FourCastNet and ERA5")
def weather(folder):
    orography, fields = noise(10, (9, 12)), noise(1979, (14, 8, 9, 12))
    write(folder / "orography.h5", {"orography": orography})
    for year, steps in zip((1979, 1980), np.split(fields, 2), strict=True):
        write(folder / f"era5/{year}.h5", {"fields": steps})
    state = (fields[:, [0, 1, 2, 7]] - 280) / 20
    inputs = [np.stack([*now, orography]) for now in state[:-1]]
    return {"weather": rows(input=inputs, target=state[1:])}


@recipe("3D U-Net")
def unet(folder):
    expected = {}
    for seed, (name, split) in enumerate({"patches": "train", "tiles": "val"}.items()):
        raw, label = noise(seed, (36, 70, 120), "u2"), noise(seed + 2, (36, 70, 120), "u1")
        write(folder / f"unet/{split}/cells.h5", {"raw": raw, "label": label}, compression=1)
        expected[name] = [{"raw": raw.astype("f4"), "label": label}]
    return expected


@recipe("STEAD")
def quakes(folder):
    arrays, attributes, expected = {}, {}, []
    for number in range(60):
        name = f"data/109C.TA_2006{number:04}_{'EV' if number % 4 else 'NO'}"
        arrays[name], attributes[name] = noise(number, (60, 3)), {"trace_category": "noise"}
        if number % 4:
            facts = {"p_arrival_sample": 100 + number, "source_magnitude": number / 8}
            attributes[name] = {"trace_category": "earthquake_local", **facts}
            labels = dict(
                zip(["p_arrival", "magnitude"], np.float32([*facts.values()]), strict=True)
            )
            expected.append({"trace": arrays[name], "category": "earthquake_local", **labels})
    write(folder / "stead.hdf5", arrays, attributes)
    return {"quakes": expected}


@recipe("MATLAB 7.3")
def matlab(folder):
    x, y, stack = noise(11, (15, 40), "f8"), noise(12, (15, 1), "f8"), noise(13, (6, 5, 15), "f8")
    arrays = {"X": x.T, "y": y.T, "images": stack.T}
    classes = {name: {"MATLAB_class": np.bytes_("double")} for name in arrays}
    path = write(folder / "experiment.mat", arrays, classes, {"userblock_size": 512}, compression=3)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    return {"matlab": rows(x=x, y=y[:, 0], image=stack.T)}


@recipe("netCDF-4")
def climate(folder):
    scales = {"time": np.arange(9), "lat": noise(14, 6), "lon": noise(15, 9), "level": np.arange(3)}
    t2m, wind = noise(16, (9, 6, 9), "i2"), noise(17, (3, 9, 6, 9))
    arrays = {"t2m": t2m, "wind": wind, **scales}
    path = write(folder / "climate.nc", arrays, {"t2m": {"scale_factor": 0.5}}, compression=1)
    with h5py.File(path, "r+") as file:
        for name in scales:
            file[name].make_scale(name)
        for name in ("t2m", "wind"):
            dimensions = ["level", "time", "lat", "lon"][-file[name].ndim :]
            for axis, scale in zip(file[name].dims, dimensions, strict=True):
                axis.attach_scale(file[scale])
    steps = rows(temperature=t2m / 2, wind=wind.swapaxes(0, 1), time=scales["time"])
    return {"climate": [step | {"lat": scales["lat"]} for step in steps]}
