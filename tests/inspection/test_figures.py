"""The cost, plan, memory and advice. Arrays that are never written let files be any size."""

import re

import h5py
import pytest

from h5feed_server.tools.inspection.report import report_on

ROW = 2 * 128 * 128 * 4
BLOCK = 6563 * ROW


@pytest.fixture
def inspected(tmp_path):
    """The report on 50 GB in two arrays with these chunks."""

    def inspected(chunks, compression="gzip", server="memory = '64GiB'", keys="", rows=210_000):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            for name in "xy":
                shape = (rows, 2, 128, 128)
                file.create_dataset(name, shape, "f4", chunks=chunks, compression=compression)
        config = tmp_path / "feed.toml"
        config.write_text(f"[server]\n{server}\n[datasets.a]\nfiles = 'a.h5'\n{keys}")
        [dataset] = report_on([config]).datasets
        return dataset.figures, " ".join(dataset.advice)

    return inspected


def suggested(key, advice):
    return re.search(rf'{key} = "\w+"', advice)[0]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_chunk_per_row_is_fully_shuffled_at_no_cost(inspected, compression):
    figures, advice = inspected((1, 2, 128, 128), compression)
    assert (figures.decoded_per_byte, figures.plan.kind, advice) == (1, "full", "")
    assert (figures.memory.sample, figures.memory.window) == (2 * ROW, 0)
    assert figures.epoch_bytes == 210_000 * 2 * ROW


def test_hostile_chunks_give_their_cost_and_a_buffer_that_mends_the_mix(inspected):
    figures, advice = inspected((6563, 1, 4, 4), server="memory = '8GiB'")
    assert figures.plan.kind == "cached" and "temporary file" in advice

    figures, advice = inspected((6563, 1, 4, 4), keys='shuffle_plan = "auto"')
    assert (figures.decoded_per_byte, figures.plan.decoded_per_byte) == (6563, 1)
    plan = figures.plan
    assert (plan.kind, plan.groups, plan.groups_per_window) == ("windows", 32, 2)
    assert 4 * BLOCK <= figures.memory.window <= 4.5 * BLOCK
    assert "poor shuffle" in advice

    figures, advice = inspected((6563, 1, 4, 4), keys=suggested("shuffle_buffer", advice))
    assert figures.plan.groups_per_window >= 16
    assert "poor shuffle" not in advice


def test_data_that_fits_the_buffer_is_fully_shuffled_from_the_cache(inspected):
    figures, advice = inspected((100, 1, 4, 4), rows=1000)
    assert (figures.plan.kind, figures.plan.samples_per_window, advice) == ("cached", 1000, "")
    assert figures.memory.cache == 1000 * 2 * ROW


def test_too_little_memory_is_told_with_a_value_that_is_enough(inspected):
    _, advice = inspected((6563, 1, 4, 4), server="memory = '1GiB'")
    assert "temporary file" in advice
    assert "temporary file" not in inspected((6563, 1, 4, 4), server=suggested("memory", advice))[1]


@pytest.mark.slow
def test_figures_from_some_items_agree_with_those_from_all(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in ("actions", "states"):
            file.create_dataset(f"demo_0/{name}", (400, 4096), "f4", chunks=(400, 8), compression=1)
        for number in range(1, 1200):
            file.copy("demo_0", f"demo_{number}")
    report = report_on([tmp_path / "a.h5"])
    (tmp_path / "feed.toml").write_text(report.config + "[server]\nworkers = 1")
    some, whole = (one.datasets[0].figures for one in (report, report_on([tmp_path / "feed.toml"])))
    assert (some.estimated, whole.estimated, whole.plan.kind) == (True, False, "windows")
    assert (some.samples, some.plan, some.epoch_bytes) == (
        whole.samples,
        whole.plan,
        whole.epoch_bytes,
    )
    assert some.memory.window == pytest.approx(whole.memory.window, rel=0.01)
