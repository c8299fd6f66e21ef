import os
import re
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from tests.data.pictures import deep, exif, pillows, png, saved, tiff

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 4), dtype="u1")
RGB, GRAY = PIXELS[..., :3], PIXELS[..., 0]


def save(path, pixels=RGB, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def packed(name):
    with h5py.File("out.h5") as file:
        return file[name].asstr(errors="surrogateescape")[:] if name == "file" else file[name][:]


def test_a_folder_as_people_keep_it_is_packed_and_the_strays_are_counted(pack):
    palette = Image.fromarray(RGB).quantize()
    images = {
        "cat/2.PNG": (RGB, RGB),
        "cat/10 caf\u00e9.png": (PIXELS, RGB),
        "cat/more/\udce9.bmp": (GRAY, np.dstack([GRAY] * 3)),
        "dog/gray.pgm": (GRAY, np.dstack([GRAY] * 3)),
        "dog/gray.png": (GRAY, np.dstack([GRAY] * 3)),
        "dog/gray.tif": (GRAY, np.dstack([GRAY] * 3)),
        "dog/palette.gif": (palette, palette.convert("RGB")),
        "loose.TIFF": (RGB, RGB),
    }
    for name, (pixels, _) in images.items():
        save(f"in/{name}", pixels)
    for name in "README.txt", "cat/._2.PNG", "dog/Thumbs.db":
        Path("in", name).write_text("no image")
    os.symlink("..", "in/dog/up")
    summary = pack("in", "out.h5")
    assert packed("file").tolist() == list(images)
    assert packed("label").tolist() == [0, 0, 0, 1, 1, 1, 1, -1]
    expected = np.array([result for _, result in images.values()])
    np.testing.assert_array_equal(packed("image"), expected, strict=True)
    with h5py.File("out.h5") as file:
        assert list(file.attrs["classes"]) == ["cat", "dog"]
    assert "Skipped 3 hidden or other files" in summary
    assert "Label -1 for 1 file" in summary


@pytest.mark.parametrize(("color", "channels"), [("gray", 1), ("rgba", 4)])
def test_color_sets_the_channels(pack, color, channels):
    save("in/a.png", PIXELS)
    pack("in", "out.h5", "--color", color)
    expected = Image.fromarray(PIXELS).convert("L" if color == "gray" else "RGBA")
    np.testing.assert_array_equal(packed("image"), np.reshape(expected, (1, 6, 8, channels)))
    with h5py.File("out.h5") as file:
        assert "label" not in file


def test_resize_keeps_the_middle_of_the_upright_image(pack, refusal):
    wide = np.zeros((80, 600, 3), "u1")
    wide[:40, 180:420] = 255
    save("in/a.png", wide)
    save("in/b.JPG", np.rot90(wide), exif=exif(6))  # The camera was held on its side.
    save("in/c.png", wide[::2, ::2])
    assert "--resize" in refusal("in", "out.h5")
    pack("in", "out.h5", "--resize", "10x20")
    images = packed("image")
    assert images.shape == (3, 10, 20, 3)
    assert images[:, :3].min() > 240
    assert images[:, -3:].max() < 15


@pytest.mark.parametrize("flags", [[], ["--encoded"]])
@pytest.mark.parametrize("damage", ["cut", "text", "link", "pipe"])
def test_an_unreadable_image_is_named_or_on_request_skipped(pack, refusal, damage, flags):
    for index in range(30):
        save(f"in/a/{index}.png")
    bad = Path("in/a/17.png")
    whole = bad.read_bytes()
    bad.unlink()
    {
        "cut": lambda: bad.write_bytes(whole[:100]),
        "text": lambda: bad.write_text("<html>"),
        "link": lambda: bad.symlink_to("nowhere"),
        "pipe": lambda: os.mkfifo(bad),
    }[damage]()
    assert "in/a/17.png" in refusal("in", "out.h5", *flags)
    summary = pack("in", "out.h5", "--skip-unreadable", *flags)
    assert 'Skipped 1 unreadable file: "a/17.png"' in summary
    assert packed("file").tolist() == [f"a/{index}.png" for index in range(30) if index != 17]


def assert_packed(pack, expected, *flags):
    pack("in", "out.h5", "--force", *flags)
    np.testing.assert_array_equal(packed("image"), np.array(expected), strict=True)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_photos_are_turned_upright_unless_that_is_declined(pack, orientation):
    photo = saved(Image.fromarray(RGB), "PNG", exif=exif(orientation))
    put("in/a.png", photo)
    put("in/b.tif", tiff((RGB, {274: orientation})))
    put("in/c.tif", tiff((RGB, {274: orientation}), deflate=True))
    assert_packed(pack, [pillows(photo)] * 3)
    assert_packed(pack, [RGB] * 3, "--no-upright")
    assert_packed(pack, [RGB] * 3, "--color", "raw")


def netpbm(values, plain):
    magic = {1: 5, 3: 6}[values.shape[2]] - 3 * plain
    text = " # a comment\n".join(map(str, values.flat)).encode()
    return b"P%d 8 6 4095\n" % magic + (text if plain else values.astype(">u2").tobytes())


DEEP_FILES = {
    "a.png": png,
    "little.tif": lambda values: tiff((values, {})),
    "big.tif": lambda values: tiff((values, {}), order=">"),
    "deflated.tif": lambda values: tiff((values, {}), order=">", deflate=True),
    "binary.pnm": lambda values: netpbm(values, plain=False),
    "plain.pnm": lambda values: netpbm(values, plain=True),
}


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", DEEP_FILES)
def test_depth_is_kept_or_refused_until_the_user_chooses(pack, refusal, name, channels):
    values = deep(channels)
    put(f"in/{name}", DEEP_FILES[name](values))
    for flags in [], ["--skip-unreadable"], ["--bits", 11]:
        assert re.search(f"{name} .*--color raw.*--bits 12", refusal("in", "out.h5", *flags))
    assert_packed(pack, [values], "--color", "raw")
    assert_packed(pack, [values[:, 1:7]], "--color", "raw", "--resize", 6)
    assert_packed(pack, [np.broadcast_to(values >> 4, (6, 8, 3)).astype("u1")], "--bits", 12)


@pytest.mark.parametrize("options", [{}, {"order": ">", "deflate": True}])
@pytest.mark.parametrize("dtype", ["i2", "i4", "f4"])
def test_pixels_without_a_scale_are_packed_only_as_they_are(pack, refusal, dtype, options):
    values = deep(1).astype(dtype) - 2000
    put("in/a.tif", tiff((values, {}), **options))
    assert "no scale; use --color raw" in refusal("in", "out.h5", "--bits", 16)
    assert_packed(pack, [values], "--color", "raw")


def test_jpeg_2000_and_avif_are_read_at_their_depth_or_refused(pack, refusal):
    """Pillow cannot write these files, so other encoders made them."""
    made = Path(__file__).with_name("deep")
    ramp = np.tile(np.linspace(0, 4095, 8).astype("u2")[:, None], (6, 1, 1))
    put("in/a.jp2", (made / "gray12.jp2").read_bytes())
    assert "--bits 12" in refusal("in", "out.h5")
    assert_packed(pack, [ramp], "--color", "raw")
    put("in/a.jp2", (made / "rgb12.jp2").read_bytes())
    for flags in [], ["--color", "raw"], ["--bits", 12]:
        assert "save it as a 16-bit PNG" in refusal("in", "other.h5", *flags)
    if ".avif" in Image.registered_extensions():
        put("video/a.avif", (made / "rgb12.avif").read_bytes())
        for flags in [], ["--color", "raw"], ["--bits", 10]:
            assert "--bits 12" in refusal("video", "other.h5", *flags)
        pack("video", "out.h5", "--force", "--bits", 12)
        assert abs(packed("image")[0] - ramp / 16).max() <= 1


@pytest.mark.parametrize(
    ("page", "said"),
    [
        ((np.dstack([PIXELS, GRAY]), {338: (0, 0)}), "has 5 channels"),
        ((deep(3), {284: 2}), "16-bit pixels"),
        ((RGB, {254: 1, 330: 8}), "thumbnail"),
    ],
    ids=["infrared", "planes", "sub-images"],
)
def test_a_tiff_that_pillow_would_read_in_part_is_refused(refusal, page, said):
    put("in/a.tif", tiff(page))
    assert said in refusal("in", "out.h5", "--color", "raw")


def test_masks_are_not_turned_into_colours_or_blended_unasked(pack, refusal):
    classes = GRAY % 3 * 7
    mask = Image.fromarray(classes)
    save("masks/train/a.png", mask)
    assert "--color raw" in refusal("masks/train", "out.h5", "--resize", 4)
    mask.putpalette(range(255, 0, -1))
    save("in/a.png", mask)
    assert "--color raw" in refusal("in", "out.h5")
    doubled = classes.repeat(2, 0).repeat(2, 1)[:, :, None]
    assert_packed(pack, [doubled], "--color", "raw", "--resize", "12x16")
    assert_packed(pack, [mask.convert("RGB")], "--color", "rgb")


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_pages_are_kept_or_refused_until_the_user_chooses(pack, refusal, suffix):
    pages = [np.roll(RGB, shift, 0) for shift in range(3)]
    rest = list(map(Image.fromarray, pages[1:]))
    save(f"in/cat/a.{suffix}", pages[0], save_all=True, append_images=rest, lossless=True)
    save("in/dog/b.bmp")
    assert "has 3 pages or frames" in refusal("in", "out.h5", "--skip-unreadable")
    assert f"a.{suffix}" in refusal("in", "out.h5", "--encoded")
    assert_packed(pack, [pages[0], RGB], "--pages", "first")
    assert_packed(pack, [*pages, RGB], "--pages", "all")
    assert packed("page").tolist() == [0, 1, 2, 0]
    assert packed("label").tolist() == [0, 0, 0, 1]


def test_each_page_of_a_stack_keeps_its_depth(pack):
    pages = [deep(3, bits) for bits in (10, 12, 16)]
    put("in/a.tif", tiff(*((values, {}) for values in pages)))
    assert_packed(pack, pages, "--pages", "all", "--color", "raw")


def test_a_stack_whose_pages_only_imagej_counts_is_not_taken_for_one_image(refusal):
    save("in/a.tif", description="ImageJ=1.54f\nimages=900\nslices=900\n")
    assert "has 900 pages" in refusal("in", "out.h5")
    assert "cannot find" in refusal("in", "out.h5", "--pages", "all", "--skip-unreadable")


def test_previews_and_transparency_masks_are_no_pages(pack):
    small, mask = (RGB[::2, ::2], {254: 1}), (RGB[:, :1, :1], {254: 4, 258: 1, 262: 4})
    put("in/a.tif", tiff((RGB, {}), mask, small))
    put("in/b.tif", tiff(small, (RGB, {})))
    put("in/c.tif", tiff((RGB, {}), (RGB[::2, ::2], {255: 2})))
    save("in/d.jpg", format="MPO", save_all=True, append_images=[Image.fromarray(small[0])])
    for flags in [], ["--pages", "all"]:
        assert_packed(pack, [RGB, RGB, RGB, Image.open("in/d.jpg").convert("RGB")], *flags)


def test_pictures_and_arrays_are_not_left_out_as_strays(pack, refusal):
    save("in/a.png")
    put("in/b.HEIC", b"\0\0\0\x18ftypheic")
    assert "b.HEIC" in refusal("in", "out.h5")
    for number in range(3):
        np.save(f"in/{number}", GRAY)
    pack("in", "out.h5")
    assert packed("data").shape == (3, 6, 8)


def test_a_folder_without_a_readable_image_is_refused(refusal):
    os.mkdir("in")
    assert "holds no images" in refusal("in", "out.h5")
    Path("in/a.jpg").touch()
    assert "can be read" in refusal("in", "out.h5", "--skip-unreadable")


def test_without_pillow_the_extra_is_named(refusal, monkeypatch):
    save("in/a.png")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "h5feed[images]" in refusal("in", "out.h5", "--skip-unreadable")


@pytest.mark.parametrize("flags", [[], ["--skip-unreadable"], ["--compression", "gzip"]])
def test_encoded_images_keep_their_bytes_whatever_their_sizes(pack, flags):
    names = [f"cat/{index}.{('jpg', 'png', 'webp')[index % 3]}" for index in range(70)]
    for index, name in enumerate(names):
        save(f"in/{name}", np.tile(RGB, (1 + index % 4, 1 + index % 5, 1)))
    save("in/dog/misnamed.jpg", format="PNG")
    assert 'decode = "image"' in pack("in", "out.h5", "--encoded", *flags)
    assert packed("file").tolist() == [*names, "dog/misnamed.jpg"]
    assert packed("label").tolist() == [0] * 70 + [1]
    for name, row in zip(packed("file"), packed("image"), strict=True):
        assert row.tobytes() == Path("in", name).read_bytes()


def test_encoded_refuses_a_file_that_could_not_be_decoded_later(refusal):
    save("cut/a.jpg", np.tile(RGB, (20, 20, 1)))
    os.truncate("cut/a.jpg", os.path.getsize("cut/a.jpg") // 2)
    assert "cut/a.jpg" in refusal("cut", "out.h5", "--encoded")
    save("other/a.bmp")
    assert "it is BMP" in refusal("other", "out.h5", "--encoded")


def test_encoded_is_refused_where_it_cannot_apply(refusal):
    save("in/a.png")
    os.mkdir("arrays")
    np.save("arrays/a", RGB)
    assert "set resize" in refusal("in", "out.h5", "--encoded", "--resize", "4")
    assert "holds .npy files" in refusal("arrays", "out.h5", "--encoded")
    assert "needs a folder" in refusal("arrays/a.npy", "out.h5", "--encoded")


def test_a_name_cannot_drive_the_terminal(pack):
    save("in/\x1b[2J[bold]/a.png")
    assert r'"\x1b[2J[bold]"' in pack("in", "out.h5")
