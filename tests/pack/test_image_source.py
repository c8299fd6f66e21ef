import os
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 4), dtype="u1")
RGB, GRAY = PIXELS[..., :3], PIXELS[..., 0]


def save(path, pixels=RGB, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def packed(name):
    with h5py.File("out.h5") as file:
        return file[name].asstr(errors="surrogateescape")[:] if name == "file" else file[name][:]


def test_a_folder_as_people_keep_it_is_packed_and_the_strays_are_counted(pack):
    palette = Image.fromarray(RGB).quantize()
    images = {
        "cat/2.PNG": (RGB, RGB),
        "cat/10 caf\u00e9.png": (PIXELS, RGB),
        "cat/more/\udce9.bmp": (GRAY, np.dstack([GRAY] * 3)),
        "dog/deep.png": (GRAY.astype("u2") * 257, np.dstack([GRAY] * 3)),
        "dog/deep.tif": (GRAY.astype("u2") * 257, np.dstack([GRAY] * 3)),
        "dog/deeper.pgm": (GRAY.astype("i4") * 257, np.dstack([GRAY] * 3)),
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
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    save("in/b.JPG", np.rot90(wide), exif=exif)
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


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_pixels_without_a_scale_are_not_packed_as_black(refusal, dtype):
    save("in/a.tif", GRAY.astype(dtype))
    assert "no 8-bit scale" in refusal("in", "out.h5")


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
    assert "has none" in refusal("arrays", "out.h5", "--encoded")
    assert "needs a folder" in refusal("arrays/a.npy", "out.h5", "--encoded")


def test_a_name_cannot_drive_the_terminal(pack):
    save("in/\x1b[2J[bold]/a.png")
    assert r'"\x1b[2J[bold]"' in pack("in", "out.h5")
