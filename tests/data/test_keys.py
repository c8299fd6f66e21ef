"""Rows that are joined to the items by a list of their names."""

import numpy as np
import pytest

from h5feed_protocol.errors import ConfigError
from tests.data.files import write
from tests.data.inprocess import InProcess, planned

ITEMS = {"items": "/images/*", "sample": "item"}


def labelled(path, names, **arrays):
    images = {f"images/{n}": np.full(2, n) for n in (1, 2, 10)}
    numbers = np.array([int(name.rpartition("/")[2]) for name in names])
    table = np.rec.fromarrays([numbers, 100 * numbers], names="id,label")
    lists = {"names": np.array(names, "S"), "labels": 100 * numbers, "table": table}
    return write(path, **images | lists | {"across": 100 * numbers[None]} | arrays)


@pytest.mark.parametrize(
    "field",
    [
        {"path": "/labels", "key": "/names"},
        {"path": "/table", "column": "label", "key": "id"},
        {"path": "/across", "axis": 1, "select": "0", "key": "/names"},
    ],
)
def test_each_item_gets_the_row_that_bears_its_name_in_its_own_file(tmp_path, field):
    lists = ["10", "7", "1", "2"], ["/images/2", "/images/10", "/images/1"]
    files = [labelled(tmp_path / f"{n}.h5", names) for n, names in enumerate(lists)]
    with InProcess(files, **ITEMS, fields={"x": ".", "y": field}) as dataset:
        assert dataset.batch(range(6))["y"].tolist() == [100, 200, 1000] * 2


@pytest.mark.parametrize(
    ("names", "arrays", "key", "said"),
    [
        (["1", "2"], {}, "/names", 'the key "10" of .*a.h5.* is not in "/names"'),
        (["1", "2", "10", "2"], {}, "/names", 'a.h5.* has the key "2" in the rows 1 and 3'),
        (["1", "2", "10"], {"labels": [1, 2]}, "/names", "no list with a name for each row"),
        (["1", "2", "10"], {}, "names", 'has no column "names"'),
    ],
)
def test_a_list_that_does_not_fit_is_refused(tmp_path, names, arrays, key, said):
    path = labelled(tmp_path / "a.h5", names, **arrays)
    with pytest.raises(ConfigError, match=said):
        planned(path, **ITEMS, fields={"x": ".", "y": {"path": "/labels", "key": key}})
