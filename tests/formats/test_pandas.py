"""The fixed and the table format of pandas, against pandas with PyTables."""

import numpy as np
import pandas as pd
import pytest

from h5feed import Error
from tests.formats.served import field, info, labels, same

pytest.importorskip("tables")
pytestmark = pytest.mark.slow
NAMES = ["pt", "eta", "mass", "φ", "E"]
BLOCKS = {"fixed": ("df/block0_values", {}), "table": ("df/table", {"column": "values_block_0"})}


def frame(seed, names=NAMES, **others):
    rng = np.random.default_rng(seed)
    columns = [names[at] for at in rng.permutation(len(names))]
    return pd.DataFrame(rng.random((8, len(names))), columns=columns).assign(**others)


def saved(folder, frames, form, **options):
    for number, one in enumerate(frames):
        one.to_hdf(folder / f"{number}.h5", key="df", format=form, **options)
    return sorted(folder.glob("*.h5"))


def read(files):
    return pd.concat(map(pd.read_hdf, files))


@pytest.mark.parametrize("form", BLOCKS)
@pytest.mark.parametrize("names", [NAMES, [3, 1, 20]])
@pytest.mark.parametrize("complevel", [0, 1])
def test_a_blocks_columns_are_aligned_and_listed(tmp_path, form, names, complevel):
    files = saved(tmp_path, [frame(seed, names) for seed in (1, 2, 3)], form, complevel=complevel)
    path, keys = BLOCKS[form]
    columns = list(info(files, path, **keys).columns)
    same(field(files, path, **keys), read(files).rename(columns=str)[columns].to_numpy())
    assert sorted(columns) == sorted(map(str, names))


@pytest.mark.parametrize("names", [["pt", "φ", "mass"], "eta"])
@pytest.mark.parametrize("form", BLOCKS)
def test_columns_are_picked_by_name(tmp_path, form, names):
    files = saved(tmp_path, [frame(1), frame(2)], form)
    same(field(files, BLOCKS[form][0], column=names), read(files)[names].to_numpy())


@pytest.mark.parametrize("data_columns", [None, ["eta", "n"], True])
def test_a_tables_columns_are_picked_across_its_blocks(tmp_path, data_columns):
    frames = [frame(seed, n=np.arange(8, dtype="i4") * seed) for seed in (1, 2)]
    frames[1] = frames[1][frames[1].columns[::-1]]
    files = saved(tmp_path, frames, "table", data_columns=data_columns)
    names = ["mass", "n", "eta", "pt"]
    same(field(files, "df/table", column=names), read(files)[names].to_numpy())
    same(field(files, "df/table", column="n"), read(files)["n"].to_numpy())


def test_a_whole_table_never_has_two_meanings(tmp_path):
    frames = [frame(1)[NAMES], frame(2)[NAMES].rename(columns={"pt": "zz"})]
    with pytest.raises(Error, match=r"1\.h5"):
        field(saved(tmp_path, frames, "table"), "df/table")


@pytest.mark.parametrize("form", BLOCKS)
def test_other_columns_are_refused_until_a_default_is_given(tmp_path, form):
    files = saved(tmp_path, [frame(1), frame(2, [*NAMES[1:], "new"])], form)
    path, keys = BLOCKS[form]
    with pytest.raises(Error, match=r"(?s)1\.h5.*column.*default"):
        field(files, path, **keys)
    names = ["new", "eta", "pt"]
    same(field(files, path, column=names, default=-1), read(files)[names].fillna(-1).to_numpy())


@pytest.mark.parametrize("data_columns", [None, ["kind"]])
@pytest.mark.parametrize("kinds", [["b", "τ", "c", "g"], [11, 13, 22, 211]])
def test_categories_mean_the_same_in_all_files(tmp_path, data_columns, kinds):
    frames = []
    for seed in (1, 2):
        rng = np.random.default_rng(seed)
        kind = pd.Categorical.from_codes(
            rng.integers(-1, 3, 8), rng.permutation(kinds)[:3].tolist()
        )
        frames.append(frame(seed, kind=kind))
    files = saved(tmp_path, frames, "table", data_columns=data_columns)
    wanted = [None if pd.isna(one) else one for file in files for one in pd.read_hdf(file)["kind"]]
    assert labels(files, "df/table", column="kind") == wanted


@pytest.mark.parametrize("form", BLOCKS)
def test_times_in_other_units_are_aligned_or_refused(tmp_path, form):
    times = pd.date_range("2020-01-01", periods=8)
    files = saved(
        tmp_path, [pd.DataFrame({"at": times.as_unit(unit)}) for unit in ("ns", "s")], form
    )
    try:
        got = field(files, BLOCKS[form][0], column="at")
    except Error as error:
        assert "1.h5" in str(error)
    else:
        same(got, np.tile(times.as_unit("ns").asi8, 2))


@pytest.mark.parametrize("form", BLOCKS)
def test_booleans_are_served(tmp_path, form):
    files = saved(tmp_path, [frame(seed)[NAMES] < 0.5 for seed in (1, 2)], form)
    got = field(files, "df", column=NAMES)
    np.testing.assert_array_equal(got, read(files)[NAMES].to_numpy())


def test_names_that_numpy_pickled_are_read(tmp_path):
    files = saved(tmp_path, [frame(seed, list(np.array(NAMES))) for seed in (1, 2)], "table")
    same(field(files, "df", column=NAMES), read(files)[NAMES].to_numpy())


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
def test_names_that_cannot_be_read_must_be_stored_alike(tmp_path):
    frames = [pd.DataFrame([[1.0, 2.0]], columns=names) for names in (["a", 3], ["a", 3], [3, "a"])]
    files = saved(tmp_path, frames, "fixed")
    same(field(files[:2], "df/block0_values"), read(files[:2]).to_numpy())
    with pytest.raises(Error, match=r"2\.h5"):
        field(files, "df/block0_values")
