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
