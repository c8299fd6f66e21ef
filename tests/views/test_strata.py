"""`stratify`, `stable` and `folds`."""

import h5py
import numpy as np
import pytest

import h5feed


def write(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """Each has samples of several labels, and the rarest label is that of one sample in 50."""
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(120), rng.integers(5, 30, 120))
    label = np.searchsorted([0.02, 0.2], rng.random(len(patient)) ** (1 + patient % 3 / 4))
    path = tmp_path_factory.mktemp("strata") / "a.h5"
    arrays = {"patient": patient, "label": label, "few": np.arange(len(label)) // 5}
    with h5feed.open(write(path, **arrays, id=np.arange(len(label)))) as dataset:
        yield dataset


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("by", "slack"), [(None, 1), ("patient", 3)])
def test_each_part_has_each_values_share(patients, by, slack, seed):
    totals, fractions = np.bincount(patients.column("label")), [0.7, 0.2, 0.1]
    parts = patients.split(fractions, by=by, stratify="label", seed=seed)
    for part, fraction in zip(parts, fractions, strict=True):
        miss = abs(np.bincount(part.column("label")) - fraction * totals)
        assert (miss <= slack + 0.01 * totals * bool(by)).all()
    groups = [set(part.column(by or "id")) for part in parts]
    assert sum(map(len, groups)) == len(set.union(*groups)) == len(set(patients.column(by or "id")))


def test_many_small_strata_keep_the_sizes_of_the_parts(patients):
    _, held = patients.subset(range(2000)).split([0.9, 0.1], stratify="few")
    assert len(held) == 200 == len(set(held.column("few")))


def test_what_cannot_be_stratified_is_named(patients):
    with pytest.raises(ValueError, match=r'"0" of "few" comes in only 5 samples, and there are 6'):
        patients.subset(range(2000)).folds(6, stratify="few")
    with pytest.raises(ValueError, match="only one of them"):
        patients.split([0.5, 0.5], stratify="label", stable=True)


@pytest.mark.parametrize("options", [{}, {"by": "patient", "stratify": "label"}, {"stable": True}])
def test_folds_hold_each_sample_out_once(patients, options):
    held, everything = [], list(range(len(patients)))
    for training, validation in patients.folds(5, **options):
        assert sorted([*training.column("id"), *validation.column("id")]) == everything
        assert abs(len(validation) / len(patients) - 0.2) < 0.03
        held += list(validation.column("id"))
    assert sorted(held) == everything


def test_the_windows_of_a_fold_share_no_row_with_its_training_set(patients):
    for pair in patients.view(window=8).folds(3):
        training, validation = ({*part.column("id").ravel()} for part in pair)
        assert not training & validation and len(validation) > 0.3 * len(patients)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("by", "pinned"), [(None, 116012), ("item", 100356), ("file", 136410), ("donor", 64350)]
)
def test_a_stable_part_keeps_its_groups_when_data_is_added_dropped_or_moved(tmp_path, by, pinned):
    def held(folder, numbers):
        for n in numbers:
            ids = 100 * n + np.arange(6).reshape(2, 3)
            arrays = {f"{item}/id": ids[item] for item in range(2)}
            arrays |= {f"{item}/donor": [f"d{n}"] * 3 for item in range(2)}
            write(tmp_path / folder / f"{n}.h5", **arrays)
        fields = {"id": "id", "donor": {"path": "donor", "categorical": True}}
        with h5feed.open(tmp_path / folder / "*.h5", items="/*", fields=fields) as dataset:
            return set(dataset.split([0.6, 0.4], by=by, stable=True, seed=1)[1].column("id"))

    before, after = held("old", range(30)), held("new", range(10, 45))
    common = set(range(1000, 3000))
    assert before & common == after & common and 20 < len(before & common) < 80
    assert sum(before) == pinned, "a stable split never changes"


@pytest.mark.parametrize("by", ["file", "item"])
def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path, by):
    for number in range(20):
        write(tmp_path / f"scan {number}" / "data.h5", id=[number])
    with h5feed.open(tmp_path / "*" / "data.h5") as dataset:
        assert min(map(len, dataset.split([0.5, 0.5], by=by, stable=True))) > 4


def test_a_stable_group_keeps_its_part_when_a_fraction_joins_whole_numbers(tmp_path):
    with h5feed.open(write(tmp_path / "a.h5", dose=[*range(40), 0.5, np.inf])) as dataset:
        before, after = (
            set(data.split([0.5, 0.5], by="dose", stable=True)[0].column("dose"))
            for data in (dataset.subset(range(40)), dataset)
        )
    assert before == after - {0.5, np.inf}


def test_as_many_folds_as_groups_hold_out_one_each(patients):
    held = [validation for _, validation in patients.folds(120, by="patient")]
    assert [len(set(fold.column("patient"))) for fold in held[::40]] == [1] * 3
    assert sum(map(len, held)) == len(patients)
    with pytest.raises(ValueError, match="form 120 groups"):
        patients.folds(60_000, by="patient")
