"""Delivery where Python or the system lacks a part of Linux's shared memory."""

import sys

import pytest

from h5feed import Loader
from h5feed._net.slots import mapping_of
from tests.client.data import ROWS, labels, write_rows

AS_IN_CONDA = "import os; vars(os).pop('memfd_create', 0)"
NO_MEMFD = "import h5feed_server.memory as memory; memory.SEALABLE = False"
SERVE = "import sys; del sys.argv[:3]; from h5feed_server.__main__ import main; main()"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("lack", "shared"), [(AS_IN_CONDA, True), (NO_MEMFD, False)])
def test_batches_are_shared_wherever_the_system_can(serve, tmp_path, lack, shared):
    datasets = {"rows": {"files": write_rows(tmp_path / "rows.h5")}}
    daemon = serve(datasets, workers=1, prefix=[sys.executable, "-c", f"{lack}; {SERVE}"])
    with daemon.connect("rows") as dataset:
        batches = list(Loader(dataset, 10))
    assert [label for batch in batches for label in labels(batch)] == list(range(ROWS))
    assert (mapping_of(batches[0]["x"]) is not None) == shared
