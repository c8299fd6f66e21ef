"""A small file for each recipe. A maker returns, by dataset, the samples that are expected.

For crops it returns the whole items. A tuple holds values of which either one is right.
"""

import h5py
import numpy as np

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


@recipe("Images")
def images(folder):
    pictures, labels = noise(0, (12, 24, 24, 3), "u1"), noise(1, 12, "i8")
    write(folder / "images.h5", {"images": pictures, "labels": labels}, chunks=True)
    names = [f"images/img_{number}" for number in range(12)]
    attributes = {name: {"label": label} for name, label in zip(names, labels, strict=True)}
    write(folder / "separate.h5", dict(zip(names, pictures, strict=True)), attributes)
    return dict.fromkeys(["stacked", "separate"], rows(image=pictures, label=labels))


@recipe("Masks or labels beside the images")
def cells(folder):
    pictures, masks = noise(18, (12, 24, 24, 3), "u1"), noise(19, (12, 24, 24), "u1")
    arrays = {"labels": noise(20, 12, "i8")}
    for number in range(12):
        arrays |= {f"images/{number}": pictures[number], f"masks/{number}": masks[number]}
    write(folder / "cells.h5", arrays)
    return {
        "masked": rows(image=pictures, mask=masks),
        "labelled": rows(image=pictures, label=arrays["labels"]),
    }


@recipe("A group for each class")
def pets(folder):
    pictures, labels = noise(21, (24, 24, 24, 3), "u1"), np.arange(2).repeat(12)
    names = [f"{('cat', 'dog')[label]}/img{number}" for number, label in enumerate(labels)]
    write(folder / "pets.h5", dict(zip(names, pictures, strict=True)))
    return {"pets": rows(image=pictures, label=labels)}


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
    arrays, expected = {"mask/train": np.array([b"demo_0", b"demo_1"])}, []
    for number in range(11):
        length = 4 + 2 * number
        position, action = noise(number, (length, 3), "f8"), noise(number, (length, 7), "f8")
        arrays[f"data/demo_{number}/obs/robot0_eef_pos"] = position
        arrays[f"data/demo_{number}/actions"] = action
        steps = np.arange(length)[:, None] + np.arange(-1, 9)
        held = steps.clip(0, length - 1)
        expected += rows(
            position=position[held[:, :2]],
            action=action[held].astype("f4"),
            window_mask=steps == held,
        )
    write(folder / "demos.hdf5", arrays)
    return {"demos": expected}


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
    orography, expected = noise(10, (9, 12)), []
    for year in (1979, 1980):
        fields = noise(year, (7, 8, 9, 12))
        write(folder / f"era5/{year}.h5", {"fields": fields, "orography": orography})
        state = (fields[:, [0, 1, 2, 7]] - 280) / 20
        expected += rows(
            input=[np.stack([*now, orography]) for now in state[:-1]], target=state[1:]
        )
    return {"weather": expected}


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
    path = write(folder / "climate.nc", arrays, {"t2m": {"scale_factor": 0.1}}, compression=1)
    with h5py.File(path, "r+") as file:
        for name in scales:
            file[name].make_scale(name)
        for name in ("t2m", "wind"):
            dimensions = ["level", "time", "lat", "lon"][-file[name].ndim :]
            for axis, scale in zip(file[name].dims, dimensions, strict=True):
                axis.attach_scale(file[scale])
    steps = rows(temperature=t2m, wind=wind.swapaxes(0, 1), time=scales["time"])
    return {"climate": [step | {"lat": scales["lat"]} for step in steps]}
