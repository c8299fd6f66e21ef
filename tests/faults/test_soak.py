import tempfile
from pathlib import Path

import pytest

from benchmarks import soaking


@pytest.mark.slow
def test_no_sample_is_wrong_missing_or_repeated_while_processes_are_killed(runtime_folder):
    folder = Path(tempfile.mkdtemp(dir=runtime_folder))
    outcome = soaking.soak(folder, seconds=5, pause=0.25, seed=0)
    assert not outcome.faults, "\n".join(outcome.faults)
    assert set(outcome.kills) == {"worker", "trainer", "daemon"}
    assert min(outcome.epochs) >= 1


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_nor_while_the_cache_folder_is_damaged_and_http_answers_are_spoiled(runtime_folder):
    folder = Path(tempfile.mkdtemp(dir=runtime_folder))
    outcome = soaking.soak(folder, seconds=5, pause=0.25, seed=0, cache=True, urls=True)
    assert not outcome.faults, "\n".join(outcome.faults)
    assert {"deleted", "truncated", "bits flipped", "writer killed"} <= set(outcome.damages)
    assert outcome.damages["bits flipped in use"] and outcome.damaged_entries
    assert {"reset", "short", "429", "503"} <= set(outcome.spoiled)
    assert min(outcome.epochs) >= 1
