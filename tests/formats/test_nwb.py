"""Neurodata Without Borders, against pynwb."""

import datetime

import h5py
import numpy as np
import pytest

from h5feed import Error
from tests.formats.served import field, same, served

pynwb = pytest.importorskip("pynwb")
pytestmark = pytest.mark.slow
DATA = "acquisition/lfp/data"


def write(folder, seed, dtype="i2", shape=(20, 3), **gains):
    rng = np.random.default_rng(seed)
    file = pynwb.NWBFile("test", str(seed), datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    group = file.create_electrode_group("g", "shank", "CA1", file.create_device("probe"))
    for _ in range(3):
        file.add_electrode(group=group, location="CA1")
    channels = file.create_electrode_table_region([0, 1, 2][: (*shape, 1)[1]], "all")
    data = rng.uniform(-3000, 3000, shape).astype(dtype)
    file.add_acquisition(pynwb.ecephys.ElectricalSeries("lfp", data, channels, rate=1e3, **gains))
    with pynwb.NWBHDF5IO(folder / f"{seed}.nwb", "w") as io:
        io.write(file)
    return folder / f"{seed}.nwb"


def read(files, how=lambda series: series.get_data_in_units()):
    parts = []
    for path in files:
        with pynwb.NWBHDF5IO(path) as io:
            parts.append(how(io.read().acquisition["lfp"]))
    return np.concatenate(parts)


GAINS = {
    "conversion": lambda n: {"conversion": 1.95e-7 * n},
    "offset": lambda n: {"conversion": 0.3 * n, "offset": -0.1 * n},
    "channels": lambda n: {"conversion": 1e-6, "offset": 1e-3, "channel_conversion": [n, 0.3, 7.0]},
    "in one file": lambda n: {"channel_conversion": [2.0, 0.3, 7.0]} if n == 2 else {},
}


@pytest.mark.parametrize("dtype", ["i2", "f4"])
@pytest.mark.parametrize("case", GAINS)
def test_counts_come_in_their_units(tmp_path, case, dtype):
    files = [write(tmp_path, n, dtype, **GAINS[case](n)) for n in (1, 2)]
    wanted = read(files)
    np.testing.assert_allclose(field(files, DATA), wanted, rtol=1e-12, strict=True)
    np.testing.assert_allclose(field(files, DATA, select="[2, 0]"), wanted[:, [2, 0]], rtol=1e-12)
    windows = served(files, fields=[DATA], window=5, stride=5)["data"]
    np.testing.assert_allclose(windows, wanted.reshape(-1, 5, 3), rtol=1e-12)
    same(field(files, DATA, unpack=False), read(files, lambda series: series.data[:]))


def test_a_gain_belongs_to_the_second_axis_also_of_three(tmp_path):
    path = write(tmp_path, 1, shape=(4, 3, 3), channel_conversion=[2.0, 0.5, 8.0])
    # The schema fixes the axis at 1, and pynwb's own method multiplies along the last.
    wanted = read([path], lambda series: series.data[:] * series.channel_conversion[:][:, None])
    np.testing.assert_array_equal(field(path, DATA), wanted)


def test_data_without_a_gain_keeps_its_values(tmp_path):
    files = [write(tmp_path, n, shape=(20,)) for n in (1, 2)]
    np.testing.assert_array_equal(field(files, DATA), read(files))


def test_gains_for_other_channels_are_refused(tmp_path):
    path = write(tmp_path, 1, channel_conversion=[2.0, 0.5, 8.0])
    with h5py.File(path, "r+") as file:
        del file["acquisition/lfp/channel_conversion"]
        file["acquisition/lfp/channel_conversion"] = [2.0, 0.5]
    with pytest.raises(Error, match=r"(?s)(?=.*1\.nwb)(?=.*channel_conversion)"):
        field(path, DATA)
