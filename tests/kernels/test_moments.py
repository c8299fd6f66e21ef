import numpy as np
import pytest

from h5feed_server.kernels import library


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_lane_has_the_sums_of_its_values(each_build, rng, dtype):
    for _ in range(60):
        groups, lanes, length, turns = rng.integers(1, [4, 20, 300, 4]).tolist()
        values = rng.normal(100, 5, (turns, groups, length)).astype(dtype)
        values[rng.random(values.shape) < 0.2] = np.nan
        library.add_moments(values, length, tables := library.moment_tables(groups, lanes))
        for group, lane in np.ndindex(groups, lanes):
            own = values[:, group, lane::lanes].ravel().astype("f8")
            own = own[own == own]
            shift = own[0] if len(own) else np.nan
            ends = own.min(initial=np.inf), own.max(initial=-np.inf)
            wanted = shift, len(own), (own - shift).sum(), ((own - shift) ** 2).sum(), *ends
            np.testing.assert_allclose(tables[group, :, lane], wanted, 1e-12, 1e-9)


@pytest.mark.parametrize(("length", "lanes"), [(0, 4), (-1, 4), (4, 0)])
def test_impossible_runs_are_refused(each_build, length, lanes):
    with pytest.raises(OSError):
        library.add_moments(np.ones(8), length, library.moment_tables(1, lanes))
