import errno
import gc
import os
import subprocess
import sys
import textwrap

import h5py
import numpy as np
import pytest

import h5feed

LAYOUTS = [{}, {"length": 150}, {"compression": "gzip"}, {"compression": "gzip", "length": 150}]


def run(script, folder):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.h5"


@pytest.fixture(params=["nameless", "named"])
def any_file_system(request, monkeypatch):
    """On network file systems the unfinished file must have a name."""
    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE")


@pytest.fixture(scope="module")
def fields():
    rng = np.random.default_rng(0)
    return {
        "large": rng.integers(0, 9, (150, 160, 160, 3), "u1"),
        "obs/medium": rng.random((150, 30, 50), "f4").transpose(0, 2, 1),
        "swapped": rng.integers(0, 999, (150, 700)).astype(">i2"),
        "label": np.arange(150),
        "flag": rng.random(150) < 0.5,
        "complex": rng.random((150, 2)) * 1j,
        "code": np.array([b"ab", b"c", b""] * 50),
        "record": np.array([(i, i / 2) for i in range(150)], np.dtype("u1,f8", align=True)),
    }


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_any_mix_of_samples_and_batches_reads_back_exactly(path, fields, options):
    with h5feed.Writer(path, **options) as writer:
        for start, stop in [(0, 0), (0, 1), (1, 2), (2, 40), (40, 41), (41, 149), (149, 150)]:
            if stop - start == 1:
                writer.append({name: values[start] for name, values in fields.items()})
            else:
                writer.extend({name: values[start:stop] for name, values in fields.items()})
            assert len(writer) == stop
    with h5py.File(path) as file:
        for name, values in fields.items():
            np.testing.assert_array_equal(file[name][:], values, strict=True)
        contiguous = options == {"length": 150}
        assert file["large"].chunks == (None if contiguous else (1, 160, 160, 3))
        assert file["large"].compression == options.get("compression")
        assert file["label"].compression is None


@pytest.mark.parametrize("options", [{}, {"length": 20}, {"compression": "gzip"}], ids=str)
def test_the_caller_may_reuse_its_buffer(path, options):
    buffer = np.empty(600_000, "u1")
    with h5feed.Writer(path, **options) as writer:
        for index in range(20):
            buffer[:] = index
            writer.append({"x": buffer})
    with h5py.File(path) as file:
        assert (file["x"][:] == np.arange(20)[:, None]).all()


@pytest.mark.parametrize("count", [1, 255, 256, 257, 258, 700])
def test_the_file_holds_as_many_samples_as_came_and_little_spare_room(path, count):
    with h5feed.Writer(path) as writer:
        for index in range(count):
            writer.append({"x": np.full(10_000, index)})
    with h5py.File(path) as file:
        assert (file["x"][:] == np.arange(count)[:, None]).all()
    assert path.stat().st_size < count * 80_000 * 1.25 + 20_000


def test_chunks_never_overlap_among_other_fields_and_in_freed_space(path):
    widths = {"a": 9000, "b": 4100, "c": 1000}
    with h5feed.Writer(path) as writer:
        for index in range(900):
            if index % 100 == 50:
                for count in 1, 3, 2:
                    writer.file[f"{count}"] = np.ones(count * 9000)
                    writer.file[f"kept {index} {count}"] = np.ones(999)
                del writer.file["1"], writer.file["2"], writer.file["3"]
            writer.append({name: np.full(width, index) for name, width in widths.items()})
    with h5py.File(path) as file:
        for name, array in file.items():
            assert (array[:] == (np.arange(900)[:, None] if name in widths else 1)).all()


def test_text_bytes_and_attributes_are_kept(path):
    texts, blobs = ["", "caf\u00e9", "bad \udcff"] * 30, [b"", b"ab\0\0", b"\xff"] * 30
    with h5feed.Writer(path, compression="gzip") as writer:
        writer.file.attrs["classes"] = ["cat", "dog"]
        writer.append({"text": texts[0], "blob": blobs[0]})
        writer.extend({"text": texts[1:], "blob": blobs[1:]})
    with h5py.File(path) as file:
        assert list(file["text"].asstr(errors="surrogateescape")) == texts
        assert [blob.tobytes() for blob in file["blob"]] == blobs
        assert list(file.attrs["classes"]) == ["cat", "dog"]


def test_bytes_in_a_list_keep_their_trailing_zeros(path):
    with h5feed.Writer(path) as writer:
        writer.append({"blobs": [b"a\0", b"b"]})
    with h5py.File(path) as file:
        assert [blob.tobytes() for blob in file["blobs"][0]] == [b"a\0", b"b"]


@pytest.mark.parametrize("first", [0.5, 0.5j])
def test_an_integer_is_never_rounded_to_fit_a_field_of_floats(path, first):
    with h5feed.Writer(path) as writer:
        writer.extend({"x": [first, 2**60, np.inf]})
        with pytest.raises(ValueError, match="do not fit"):
            writer.append({"x": 2**53 + 1})
        writer.append({"x": 2**53})
    with h5py.File(path) as file:
        assert file["x"][:].tolist() == [first, 2**60, np.inf, 2**53]


def test_a_later_sample_loses_no_mask(path):
    with h5feed.Writer(path) as writer:
        writer.append({"x": np.ma.masked_equal([1, 2], 3)})
        with pytest.raises(ValueError, match="masked"):
            writer.append({"x": np.ma.masked_equal([1, 2], 2)})
    with h5py.File(path) as file:
        assert file["x"][:].tolist() == [[1, 2]]


def test_a_path_and_names_may_be_bytes(path):
    with h5feed.Writer(os.fsencode(path)) as writer:
        writer.append({b"obs/x": 1, b"caf\xe9": 2})
        writer.append({"obs/x": 3, "caf\udce9": 4})
        writer.extend({np.bytes_(b"obs/x"): [5], b"caf\xe9": [6]})
        with pytest.raises(ValueError, match="named twice"):
            writer.append({b"obs/x": 7, "obs/x": 8, b"caf\xe9": 9})
        writer.add_array("größe".encode(), [[7, 8]])
    with h5py.File(path) as file:
        found = [file[name][:].tolist() for name in ("obs/x", b"caf\xe9", "größe")]
    assert found == [[1, 3, 5], [2, 4, 6], [7, 8]]


def test_blobs_of_equal_length_stay_blobs(path):
    with h5feed.Writer(path) as writer:
        writer.extend({"blob": [b"ab", b"cd"]})
    with h5py.File(path) as file:
        assert [blob.tobytes() for blob in file["blob"]] == [b"ab", b"cd"]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"x": [1, 2], "y": 1}, "shape"),
        ({"x": [1, 2, 300], "y": 1}, "do not fit uint8"),
        ({"x": [1, 2, 3], "y": 0.5}, "do not fit int64"),
        ({"x": [1, 2, 3], "y": "one"}, "is str"),
        ({"x": [1, 2, 3], "y": None}, "NoneType"),
        ({"x": [1, 2, 3]}, "same fields"),
        ({"x": [1, 2, 3], "z": 1}, "same fields"),
        ({"x": [[1], 2, 3], "y": 1}, "differ in shape"),
        (([1, 2, 3], 1), "expected a dict"),
    ],
)
def test_a_refused_sample_leaves_the_writer_as_it_was(path, sample, message):
    with h5feed.Writer(path) as writer:
        writer.append({"x": np.zeros(3, "u1"), "y": 0})
        with pytest.raises(ValueError, match=message):
            writer.append(sample)
        writer.append({"y": 1.0, "x": [4, 5, 6]})
    with h5py.File(path) as file:
        assert file["x"][:].tolist() == [[0, 0, 0], [4, 5, 6]]
        assert file["y"][:].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({}, "at least one"),
        ({"": [1]}, "cannot name"),
        ({3: [1]}, "cannot name"),
        ({"a": [1], "a/b": [1]}, "both a field and a group"),
        ({"a": [1], "b": [1, 2]}, "equally many"),
        ({"a": 1}, "single value"),
        ({"a": np.zeros((1, 0))}, "holds nothing"),
        ({"a": np.zeros(1, "M8[s]")}, "no type"),
        ({"a": ["nul\0"]}, "NUL"),
        ({"a": [["nul\0"]]}, "NUL"),
        ({"a": np.ma.masked_equal([1, 2], 2)}, "masked"),
        ({"a": [np.ma.masked_equal([1, 2], 2)]}, "masked"),
        ({"a": [1, "one"]}, "int and str"),
        ({"a": [[0.5, b"half"]]}, "bytes and float"),
        ({"a": [2**63 + 1, -1]}, "would round"),
        ({"a": [np.array([2**53 + 1]), np.array([0.5])]}, "would round"),
    ],
)
def test_a_refused_first_batch_sets_no_fields(path, batch, message):
    with h5feed.Writer(path) as writer:
        with pytest.raises(ValueError, match=message):
            writer.extend(batch)
        writer.append({"x": 1})
    with h5py.File(path) as file:
        assert list(file) == ["x"]


@pytest.mark.parametrize(
    "options",
    [{"compression": "zip"}, {"level": 3}, {"compression": "gzip", "level": 0}, {"length": -1}],
)
def test_bad_options_are_refused_before_a_file_is_made(path, options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        h5feed.Writer(path, **options)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize("count", [1, 3])
def test_a_wrong_length_makes_no_file(path, count):
    with pytest.raises(ValueError, match="length is 2"), h5feed.Writer(path, length=2) as writer:
        for index in range(count):
            writer.append({"x": index})
    assert not os.listdir(path.parent)


def test_the_file_appears_only_at_close(path, any_file_system):
    writer = h5feed.Writer(path)
    writer.append({"x": 1})
    assert not path.exists()
    writer.close()
    writer.close()
    writer.discard()
    assert os.listdir(path.parent) == [path.name]
    with pytest.raises(ValueError, match="closed"):
        writer.append({"x": 1})


def test_an_existing_file_is_replaced_only_on_request_and_by_a_whole_one(path, any_file_system):
    path.write_text("old")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        h5feed.Writer(path)
    with pytest.raises(KeyboardInterrupt), h5feed.Writer(path, overwrite=True) as writer:
        writer.append({"x": 1})
        raise KeyboardInterrupt
    assert (os.listdir(path.parent), path.read_text()) == ([path.name], "old")
    with h5feed.Writer(path, overwrite=True) as writer:
        writer.append({"x": 1})
    assert h5py.is_hdf5(path)


def test_a_file_that_appeared_meanwhile_is_not_replaced(path):
    with pytest.raises(FileExistsError), h5feed.Writer(path):
        path.write_text("theirs")
    assert (os.listdir(path.parent), path.read_text()) == ([path.name], "theirs")


def test_a_forgotten_writer_warns_and_leaves_nothing(path, any_file_system):
    with pytest.warns(UserWarning, match="never closed"):
        h5feed.Writer(path, compression="gzip").append({"x": np.zeros(1 << 20)})
        gc.collect()
    assert not os.listdir(path.parent)


@pytest.mark.slow
def test_a_full_disk_is_an_error_wherever_it_strikes_and_leaves_nothing(tmp_path):
    script = """
        import os, resource, numpy as np, h5feed
        x = np.random.default_rng(0).integers(0, 256, 70_000, "u1")
        for options in {}, {"length": 40}, {"compression": "gzip"}:
            for limit in 0, 3000, 1_000_000, 2_800_000:
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
                try:
                    with h5feed.Writer("out.h5", **options) as writer:
                        for index in range(40):
                            writer.append({"x": x, "y": index, "name": "a"})
                except OSError as error:
                    print(error.errno, os.path.basename(error.filename), os.listdir())
    """
    result = run(script, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines() == [f"{errno.EFBIG} out.h5 []"] * 12


@pytest.mark.slow
def test_ctrl_c_inside_any_of_hdf5s_writes_neither_crashes_nor_leaves_a_file(tmp_path):
    script = """
        import itertools, os, signal, sys, numpy as np, h5feed
        signal.signal(signal.SIGINT, signal.default_int_handler)
        del os.O_TMPFILE

        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_name in ("seek", "write", "truncate"):
                if next(calls) == moment:
                    signal.raise_signal(signal.SIGINT)

        for length in None, 2:
            for moment in itertools.count():
                calls = itertools.count()
                sys.setprofile(interrupt)
                try:
                    with h5feed.Writer(f"{length}.h5", length=length) as writer:
                        writer.extend({"x": np.ones((2, 9999)), "name": ["a", "b"]})
                except KeyboardInterrupt:
                    assert set(os.listdir()) <= {"None.h5"}
                else:
                    assert 10 < next(calls) <= moment
                    break
    """
    result = run(script, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_forked_child_and_an_exit_without_close_do_no_harm(tmp_path):
    script = """
        import os, sys, h5feed
        del os.O_TMPFILE
        writer = h5feed.Writer("out.h5")
        writer.append({"x": 1})
        if not os.fork():
            sys.exit()
        assert os.wait()[1] == 0
        writer.append({"x": 2})
        writer.close()
        unfinished = h5feed.Writer("other.h5")
        unfinished.append({"x": 1})
    """
    result = run(script, tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("never closed") == 1
    assert os.listdir(tmp_path) == ["out.h5"]
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["x"][:].tolist() == [1, 2]


def test_h5py_is_loaded_only_with_the_writer(tmp_path):
    script = """
        import sys, h5feed
        assert "h5py" not in sys.modules
        h5feed.Writer
        assert "h5py" in sys.modules and "h5feed_server" not in sys.modules
    """
    assert run(script, tmp_path).returncode == 0


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_an_array_apart_from_the_fields_has_its_own_length(path, fields, options):
    values, compression = fields["swapped"], options.get("compression")
    with h5feed.Writer(path, compression=compression) as writer:
        writer.append({"y": 1})
        batches = np.split(values, [0, 1, 100])
        writer.add_array("test/x", iter(batches), length=options.get("length"))
        writer.append({"y": 2})
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["test/x"][:], values, strict=True)
        assert file["test/x"].compression == compression
        assert file["y"][:].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "batches", "length", "message"),
    [
        ("x", [[1, 2]], 3, "length is 3"),
        ("x", [[1, 2], [3, 4]], 3, "length is 3"),
        ("x", [[1, 2], [0.5]], None, "do not fit"),
        ("y", [[1]], None, "already exists"),
    ],
)
def test_half_an_array_is_never_published(path, name, batches, length, message):
    writer = h5feed.Writer(path)
    writer.append({"y": 1})
    with pytest.raises(ValueError, match=message):
        writer.add_array(name, batches, length=length)
    with pytest.raises(ValueError, match="an earlier error discarded"):
        writer.close()
    assert not os.listdir(path.parent)


def test_a_datatype_takes_the_bytes_as_they_are(path):
    swapped = h5py.Datatype(h5py.h5t.STD_U16BE)
    with h5feed.Writer(path) as writer:
        with pytest.raises(ValueError, match="elements of 2 bytes"):
            writer.add_array("x", [np.ones(1, "u1")], datatype=swapped)
        writer.add_array("x", [np.ones(1, "<u2")], datatype=swapped)
    with h5py.File(path) as file:
        assert file["x"][:].tolist() == [256]


@pytest.mark.parametrize("size", [3, 512, 513])
def test_a_user_block_of_any_size_leads_the_file(path, size):
    with h5feed.Writer(path, user_block=b"u" * size) as writer:
        writer.extend({"x": np.arange(99_999)})
    assert path.read_bytes().startswith(b"u" * size)
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["x"][:], np.arange(99_999))


@pytest.mark.parametrize("buffer", [bytearray, memoryview, lambda data: np.frombuffer(data, "u1")])
def test_the_advice_on_an_encoder_s_buffers_works(tmp_path, buffer):
    files = [b"\xff\xd8\xff\0", b"\xff\xd8\xff\0\0\0"]
    buffers = list(map(buffer, files))
    with h5feed.Writer(tmp_path / "refused.h5") as writer:
        with pytest.raises(ValueError, match=r"bytes\(value\)"):
            writer.extend({"jpeg": buffers})
        writer.append({"jpeg": buffers[0]})
        with pytest.raises(ValueError, match=r"bytes\(value\)"):
            writer.append({"jpeg": buffers[1]})
    with h5feed.Writer(tmp_path / "kept.h5") as writer:
        for value in buffers:
            writer.append({"jpeg": bytes(value)})
    with h5py.File(tmp_path / "kept.h5") as file:
        assert [row.tobytes() for row in file["jpeg"]] == files
