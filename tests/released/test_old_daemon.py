"""Today's client against the released daemon, which has no views."""

import h5py
import numpy as np
import pytest

import h5feed
from tests.released.release import environment, extract


def test_what_needs_a_view_is_refused_and_the_rest_works(serve, tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["y"] = np.arange(10)
    datasets = {"data": {"files": tmp_path / "data.h5"}}
    with serve(datasets, workers=1, env=environment(extract(tmp_path))).connect("data") as data:
        for call in (
            lambda: data.view(where={"y": 1}),
            lambda: data.column("y"),
            lambda: data.shapes("y"),
            lambda: data.split([0.5, 0.5], by="item"),
        ):
            with pytest.raises(h5feed.ProtocolError, match="upgrade h5feed on the daemon's side"):
                call()
        assert data.subset([7, 2])[:]["y"].tolist() == [7, 2]
        assert [len(part[:]["y"]) for part in data.split([0.8, 0.2])] == [8, 2]
