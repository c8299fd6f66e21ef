"""`decode` gives Pillow's pixels, however the bytes are stored and whether or not they are kept."""

import io
import itertools
import struct
import zlib

import h5py
import numpy as np
import pytest
from PIL import Image

import h5feed
from tests.daemons import importing_from
from tests.data.files import counting, epoch, write
from tests.data.oracle import assert_same
from tests.data.pictures import SIZES, deep, encoded, exif, padded, pillows, png, saved, variable

KINDS = ["JPEG", "PNG", "WEBP"]
IMAGES = [encoded(*size, at, KINDS[at % 3]) for at, size in enumerate(SIZES)]
PIXELS = list(map(pillows, IMAGES))


def image(path="jpeg", **keys):
    return {"image": {"path": path, "decode": "image", **keys}}


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "photos.h5", jpeg=variable(IMAGES), label=counting(6))


@pytest.mark.parametrize("form", ["variable", "padded", "string", "opaque", "ragged", "items"])
def test_every_way_of_storing_the_bytes_gives_pillows_pixels(opened, tmp_path, form):
    rows, keys = padded(IMAGES), {"fields": image()}
    arrays = {"jpeg": rows}
    if form == "variable":
        arrays = {"jpeg": variable(IMAGES)}
    elif form in ("string", "opaque"):
        arrays = {"jpeg": rows.view(f"{'S' if form == 'string' else 'V'}{rows.shape[1]}")[:, 0]}
    elif form == "ragged":
        arrays = {"jpeg": np.frombuffer(b"".join(IMAGES), np.uint8), "n": list(map(len, IMAGES))}
        keys = {"fields": image(ragged={"lengths": "n"})}
    elif form == "items":
        arrays = {f"image{at}": np.void(data) for at, data in enumerate(IMAGES)}
        keys = {"fields": image("."), "items": "/*", "sample": "item"}
    dataset = opened(write(tmp_path / "photos.h5", **arrays), **keys)
    assert dataset.fields["image"] == ((None, None, 3), np.uint8)
    for _ in range(2):
        assert_same(
            dataset[[5, 0, 2, 2, 1, 3, 4]]["image"], [PIXELS[n] for n in (5, 0, 2, 2, 1, 3, 4)]
        )


def test_every_kind_of_jpeg_gives_pillows_pixels(opened, tmp_path):
    rng, images = np.random.default_rng(0), []
    for mode, subsampling, progressive in itertools.product(
        ["RGB", "L", "CMYK"], range(3), [False, True]
    ):
        for height, width in [(1, 1), (2, 3), *rng.integers(4, 70, (4, 2))]:
            picture = Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))
            file, options = io.BytesIO(), {"subsampling": subsampling, "progressive": progressive}
            picture.convert(mode).save(file, "JPEG", quality=int(rng.integers(1, 101)), **options)
            # Some cameras leave bytes after the image's end.
            images.append(file.getvalue() + b"more" * int(rng.integers(2)))
    dataset = opened(write(tmp_path / "kinds.h5", jpeg=variable(images)), fields=image())
    assert_same(dataset[:]["image"], list(map(pillows, images)))


@pytest.mark.parametrize(("color", "mode"), [("gray", "L"), ("rgba", "RGBA")])
def test_color_and_an_exact_size_give_one_array(opened, path, color, mode):
    dataset = opened(path, fields=image(color=color, resize=[8, 12]) | {"y": "label"})
    assert_same(dataset[:]["image"], np.stack([pillows(one, mode, (12, 8)) for one in IMAGES]))
    assert_same(dataset[:]["y"], counting(6))


def test_a_number_scales_the_shorter_side_with_antialiasing(opened, tmp_path):
    stripes = np.tile(np.array([0, 0, 255], np.uint8), (45, 30))
    images = [saved(Image.fromarray(one), "PNG") for one in (stripes, stripes.T)]
    path = write(tmp_path / "stripes.h5", jpeg=variable(images))
    wide, tall = opened(path, fields=image(color="gray", resize=5))[:]["image"]
    assert (wide.shape, tall.shape) == ((5, 10, 1), (10, 5, 1))
    assert abs(wide.astype(int) - 85).max() < 8


def test_raw_keeps_palette_indices_and_sixteen_bits(opened, tmp_path):
    classes, depth = counting(4, 6, dtype="u1") % 5, counting(4, 6, dtype="u2") * 2000
    mask = Image.fromarray(classes)
    mask.putpalette(range(255, 0, -1))
    arrays = {"mask": saved(mask, "PNG"), "depth": saved(Image.fromarray(depth), "PNG")}
    path = write(tmp_path / "raw.h5", **{name: variable([one]) for name, one in arrays.items()})
    table = {"decode": "image", "color": "raw", "resize": 8}
    sample = opened(path, fields={name: {"path": name, **table} for name in arrays})[0]
    for name, values in (("mask", classes), ("depth", depth)):
        assert_same(sample[name], values.repeat(2, 0).repeat(2, 1)[:, :, None])


PHOTO = Image.fromarray(PIXELS[0])


def test_every_orientation_is_turned_upright_before_the_resize(opened, tmp_path):
    images = [
        saved(PHOTO, kind, exif=exif(orientation, order))
        for kind, orientation, order in itertools.product(KINDS, range(10), "<>")
    ]
    xmp = b'http://ns.adobe.com/xap/1.0/\0<x tiff:Orientation="6"/>'
    jpeg, sideways = IMAGES[0], saved(PHOTO, "JPEG", exif=exif(6))
    images.append(jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(xmp) + 2) + xmp + jpeg[2:])
    images.append(sideways[:2] + b"\xff" + sideways[2:])  # A marker may follow a fill byte.
    path = write(tmp_path / "turned.h5", jpeg=variable(images))
    assert {pillows(data).shape for data in images} == {(20, 30, 3), (30, 20, 3)}
    assert_same(opened(path, fields=image())[:]["image"], list(map(pillows, images)))
    resized = opened(path, fields=image(resize=[8, 12]))[:]["image"]
    assert_same(resized, np.stack([pillows(data, size=(12, 8)) for data in images]))
    stored = [np.asarray(Image.open(io.BytesIO(data))) for data in images]
    for keys in {"upright": False}, {"color": "raw"}:
        assert_same(opened(path, fields=image(**keys))[:]["image"], stored)


def test_broken_exif_and_a_phones_preview_do_not_cost_the_photo(opened, tmp_path):
    images = [saved(PHOTO, kind, exif=b"Exif\0\0nonsense\x01\x12\0") for kind in KINDS]
    expected = [np.asarray(Image.open(io.BytesIO(data))) for data in images]
    images.append(saved(PHOTO, "MPO", save_all=True, append_images=[PHOTO], exif=exif(8)))
    dataset = opened(write(tmp_path / "odd.h5", jpeg=variable(images)), fields=image())
    assert_same(dataset[:]["image"], [*expected, pillows(images[-1])])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_deep_image_is_refused_with_advice_that_works(opened, tmp_path, channels):
    values, colors = deep(channels), 1 if channels < 3 else 3
    values[:, :, colors:] *= 16  # Opacity spans all 16 bits.
    path = write(tmp_path / "deep.h5", jpeg=variable([png(values), IMAGES[1]]))
    for keys in {}, {"color": "gray"}, {"bits": 11}:
        with pytest.raises(h5feed.DataError, match=r'up to 4095.*color = "raw".*bits = 12'):
            opened(path, fields=image(**keys))[0]
    assert_same(opened(path, fields=image(color="raw"))[0]["image"], values)
    doubled = opened(path, fields=image(color="raw", resize=12))[0]["image"]
    assert_same(doubled, values.repeat(2, 0).repeat(2, 1))
    expected = np.full((6, 8, 4), 255, "u1")
    expected[:, :, :3] = values[:, :, :colors] >> 4
    if channels > colors:
        expected[:, :, 3] = values[:, :, -1] >> 8
    batch = opened(path, fields=image(color="rgba", bits=12))[:]["image"]
    assert_same(batch, [expected, pillows(IMAGES[1], "RGBA")])


def test_raw_keeps_the_classes_of_a_mask_of_few_bits(opened, tmp_path):
    masks = {bits: counting(4, 8, 1, dtype="u1") % (1 << bits) for bits in (1, 2, 4)}
    path = write(tmp_path / "masks.h5", jpeg=variable(list(map(png, masks.values(), masks))))
    assert_same(opened(path, fields=image(color="raw"))[:]["image"], list(masks.values()))


def test_an_animation_and_a_picture_in_the_transparency_alone_are_refused(opened, tmp_path):
    frames = {"save_all": True, "append_images": [PHOTO.rotate(180)]}
    glyph = PIXELS[0][:, :, :1] * np.array([0, 0, 0, 1], "u1")
    images = [saved(PHOTO, kind, **frames) for kind in ("PNG", "WEBP")]
    path = write(tmp_path / "a.h5", jpeg=variable([*images, saved(Image.fromarray(glyph), "PNG")]))
    dataset = opened(path, fields=image())
    for index, cause in enumerate(["of 2 frames", "of 2 frames", 'color = "rgba"']):
        with pytest.raises(h5feed.DataError, match=cause):
            dataset[index]
    assert_same(opened(path, fields=image(color="rgba"))[2]["image"], glyph)


def test_images_of_differing_size_are_padded_with_a_pad_value(opened, path):
    batch = opened(path, fields=image(pad_value=7))[:2]
    assert batch["image_shape"].tolist() == [[20, 30, 3], [33, 21, 3]]
    assert np.array_equal(batch["image"][1, :, :21], PIXELS[1])
    assert (batch["image"][1, :, 21:] == 7).all()


def test_other_fields_are_served_as_they_are_without_decode(opened, tmp_path):
    words = np.array(["a", "", "ccc", "é", "e", "f"], h5py.string_dtype())
    table = np.array([(at, at / 2) for at in range(6)], [("n", "i1"), ("half", ">f8")])
    path = write(
        tmp_path / "kinds.h5",
        jpeg=variable([IMAGES[0]] * 6),
        word=words,
        fixed=np.array([b"a", b"", b"ccc", b"dddd", b"e", b"f"]),
        table=table,
        values=counting(9, 2),
        lengths=[0, 2, 1, 3, 0, 3],
    )
    fields = {name: name for name in ("word", "fixed", "table")}
    fields |= {"runs": {"path": "values", "ragged": {"lengths": "lengths"}}, "of": {"name": "file"}}
    for keys in ({}, {"window": 2, "window_pad": [1, 0]}):
        plain = opened(path, fields=fields, **keys)
        decoded = opened(path, fields=fields | image(), **keys)
        for name, values in plain[:3].items():
            assert decoded.fields[name] == plain.fields[name]
            assert_same(decoded[:3][name], values, name)
            assert getattr(values, "dtype", None) == getattr(decoded[:3][name], "dtype", None)


def test_a_random_crop_cuts_the_image_and_its_mask_at_one_origin(opened, tmp_path):
    arrays = {}
    for at, data in enumerate(IMAGES):
        arrays |= {f"{at}/jpeg": np.void(data), f"{at}/mask": counting(*SIZES[at])}
    keys = {"items": "/*", "sample": "item", "crop": [16, 18], "crops_per_sample": 5}
    dataset = opened(write(tmp_path / "masks.h5", **arrays), fields=image() | {"m": "mask"}, **keys)
    first = epoch(dataset, 4, shuffle=True)
    assert first["image"].shape == (30, 16, 18, 3)
    assert len(np.unique(first["_origin"], axis=0)) > 15
    for at, (item, (top, left)) in enumerate(zip(first["_item"], first["_origin"], strict=True)):
        box = np.s_[top : top + 16, left : left + 18]
        assert_same(first["image"][at], PIXELS[item][box])
        assert_same(first["m"][at], counting(*SIZES[item])[box])
    assert_same(epoch(dataset, 7, shuffle=True)["image"], first["image"])


@pytest.mark.parametrize("keys", [{}, {"crop_stride": [6, 8]}], ids=["random", "tiles"])
def test_crops_are_those_of_the_same_pixels_stored_as_an_array(opened, path, tmp_path, keys):
    stored = write(tmp_path / "pixels.h5", x=[pillows(one, size=(20, 16)) for one in IMAGES])
    plain = opened(
        stored, fields={"image": {"path": "x", "crop_axes": [0, 1]}}, crop=[8, 8], **keys
    )
    decoded = opened(path, fields=image(resize=[16, 20]), crop=[8, 8], **keys)
    for name, values in epoch(plain, 4, shuffle=True).items():
        assert_same(epoch(decoded, 4, shuffle=True)[name], values)


@pytest.mark.parametrize("store", [variable, padded])
def test_a_window_stacks_its_frames(opened, tmp_path, store):
    frames = [encoded(12, 14, seed) for seed in range(5)]
    path = write(tmp_path / "video.h5", jpeg=store(frames))
    batch = epoch(opened(path, fields=image(), window=3, window_pad=[1, 0], crop=[12, 14]), 3)
    rows = np.maximum(np.arange(-1, 3)[:, None] + np.arange(3), 0)
    assert_same(batch["image"], np.stack(list(map(pillows, frames)))[rows])
    assert batch["window_mask"].sum(axis=1).tolist() == [2, 3, 3, 3]


@pytest.mark.parametrize(("select", "rows"), [("::-2", [2, 0]), ("[1, -1]", [1, 2]), ("-1", 2)])
def test_select_picks_the_frames_of_a_window_across_files(opened, tmp_path, select, rows):
    frames = [encoded(12, 14, seed) for seed in range(7)]
    files = [
        write(tmp_path / f"{a}.h5", jpeg=variable(frames[a:b]), action=counting(7)[a:b])
        for a, b in [(0, 3), (3, 7)]
    ]
    fields = image(select=select, resize=[12, 14]) | {"action": "action"}
    dataset = opened(files, fields=fields, window=3, stride=2, window_across=True)
    windows = np.arange(0, 5, 2)[:, None] + np.arange(3)
    for _ in range(2):
        batch = epoch(dataset, 2)
        assert np.array_equal(
            batch["image"], np.stack(list(map(pillows, frames)))[windows[:, rows]]
        )
        assert np.array_equal(batch["action"], windows)


@pytest.mark.slow
def test_overlapping_windows_keep_each_frame_once(opened, tmp_path):
    path = write(tmp_path / "video.h5", jpeg=variable([encoded(64, 64, at) for at in range(40)]))
    epoch(opened(path, fields=image(resize=[64, 64]), window=8, cache_dir=tmp_path / "cache"), 4)
    [file] = tmp_path.glob("cache/*/*.entries")
    # The file grows by a sixteenth at a time. A record for each window would take 264 frames.
    assert 40 < file.stat().st_size / (64 * 64 * 3) < 45


@pytest.mark.slow
def test_a_transform_gets_the_cropped_image_as_its_own_copy(opened, path):
    def invert(sample, _):
        sample["image"] ^= 255
        return {"image": sample["image"], "at": sample["_origin"]}

    dataset = opened(path, fields=image(), crop=[20, 21], transform=invert)
    for _ in range(2):
        batch = epoch(dataset, 3, indices=[1, 1, 0, 4])
        assert_same(batch["at"], batch["_origin"])
        for index, (top, left), pixels in zip(
            *map(batch.get, ("_index", "at", "image")), strict=True
        ):
            assert_same(pixels, 255 - PIXELS[index][top : top + 20, left : left + 21])


def claiming_to_measure(width, height):
    data = encoded(4, 4, kind="PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def test_a_bad_image_is_named_each_time_and_costs_only_its_batch(opened, tmp_path):
    bad = {
        "is empty": b"",
        "is damaged": encoded(60, 60)[:-900],
        "is no JPEG, PNG or WebP": saved(Image.new("RGB", (4, 4)), "BMP"),
        "more than 80,000,000 pixels": claiming_to_measure(9000, 9000),
        "more than 80,000,000 pixels, as": claiming_to_measure(60000, 60000),
        "less than the crop": encoded(9, 30),
    }
    path = write(tmp_path / "bad.h5", jpeg=padded([*bad.values(), IMAGES[0]]))
    dataset = opened(path, fields=image(), crop=[20, 30])
    for index, cause in [*enumerate(bad)] * 2:
        with pytest.raises(h5feed.DataError, match=rf'sample {index}, .*bad\.h5.*"image".*{cause}'):
            dataset[[6, index]]
        assert_same(dataset[6]["image"], PIXELS[0])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"fields": image("label")}, "is int32, but decode takes"),
        ({"fields": {"x": {"path": "jpeg", "resize": 8}}}, 'add decode = "image"'),
        ({"fields": image(color="bgr")}, '"gray", "rgba" or "raw"'),
        ({"fields": image(dtype="float32")}, "remove dtype"),
        ({"fields": image(resize=16), "crop": [8, 8], "crop_stride": [8, 8]}, "one resize ="),
        ({"fields": image(), "varying": ["image"]}, "varying names results"),
    ],
)
def test_keys_that_do_not_fit_are_refused(opened, path, keys, cause):
    with pytest.raises(h5feed.ConfigError, match=cause):
        opened(path, **keys)


@pytest.mark.slow
def test_a_missing_pillow_says_how_to_install_it(serve, path, tmp_path):
    (tmp_path / "PIL.py").write_text("raise ImportError")
    datasets = {"photos": {"files": path, "fields": image()}, "other": {"files": path}}
    daemon = serve(datasets, env=importing_from(tmp_path), workers=1)
    with pytest.raises(h5feed.ConfigError, match=r'pip install "h5feed\[images\]"'):
        daemon.connect("photos")


def test_a_mask_that_was_drawn_on_the_photo_as_stored_is_refused(opened, tmp_path):
    photo, mask, exif = io.BytesIO(), io.BytesIO(), Image.Exif()
    exif[274] = 6
    Image.new("RGB", (16, 8)).save(photo, "JPEG", exif=exif)
    Image.new("L", (16, 8)).save(mask, "PNG")
    arrays = {name: [list(file.getvalue())] for name, file in {"x": photo, "y": mask}.items()}
    path = write(tmp_path / "a.h5", **{name: np.array(rows, "u1") for name, rows in arrays.items()})
    fields = {name: {"path": name, "decode": "image", "resize": [4, 4]} for name in arrays}
    fields["y"]["color"] = "raw"
    with pytest.raises(h5feed.DataError, match="upright = false"):
        opened(path, fields=fields)[0]
    fields["x"]["upright"] = False
    assert opened(path, fields=fields)[0]["x"].shape == (4, 4, 3)
