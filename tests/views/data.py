"""The files and the datasets that the tests of views, columns and splits share."""

import h5py
import numpy as np

ROWS = 120
X = np.arange(ROWS * 24).reshape(ROWS, 4, 6) + 0.123456789
LABEL = np.arange(ROWS) % 5
DONOR = [f"donor {row // 10}" for row in range(ROWS)]
LENGTHS = [3 + item % 4 for item in range(12)]
"""The rows of each episode. The first half lies in one file, and the second in another."""
HOSTILE = "<script>alert('$x$')</script>"

REDACT = """
def redact(sample, rng):
    return {"x": sample["x"] * 0 + 1, "row": sample["_row"]}
"""


def episode(item):
    return 100 * item + np.arange(LENGTHS[item] * 2).reshape(-1, 2)


def write_all(folder):
    """Returns the datasets' tables."""
    with h5py.File(folder / "rows.h5", "w") as file:
        file.create_dataset("x", data=X, chunks=(10, 4, 6), compression=1)
        file["label"], file["donor"] = LABEL, DONOR
        file["odd"] = [HOSTILE] * ROWS
        file["lengths"] = lengths = np.arange(ROWS) % 7 + 1
        file["flat"] = np.arange(2 * lengths.sum()).reshape(-1, 2)
        tokens = file.create_dataset("tokens", ROWS, h5py.vlen_dtype("i2"))
        for row in range(ROWS):
            tokens[row] = np.arange(lengths[row])
    for number in range(2):
        with h5py.File(folder / f"episodes-{number}.h5", "w") as file:
            for item in range(6 * number, 6 * number + 6):
                group = file.create_group(f"episode_{item}")
                group["state"] = episode(item)
                group.attrs.update(task=f"task {item % 3}", score=item / 2)
                group.attrs["site"] = np.bytes_(b"ab"[item % 2 :])
    (folder / "redacting.py").write_text(REDACT)
    rows = {"files": "rows.h5", "fields": ["x", "label", "donor"]}
    redacted = rows | {"transform": "redacting:redact"}
    attributes = {name: {"attr": name} for name in ("task", "score", "site")}
    episodes = {"files": "episodes-*.h5", "items": "/*", "fields": {"state": "state"} | attributes}
    narrow = {"x": {"path": "x", "select": "1:, [5, 0, 2]", "dtype": "float32"}, "label": "label"}
    uneven = {
        "tokens": "tokens",
        "padded": {"path": "tokens", "pad_value": -1},
        "points": {"path": "flat", "ragged": {"lengths": "lengths"}},
        "donor": {"path": "donor", "categorical": True},
    }
    return {
        "rows": rows,
        "episodes": episodes,
        "filtered": rows | {"where": {"donor": ["donor 1", "donor 2"]}},
        "narrow": rows | {"fields": narrow},
        "strided": rows | {"stride": 4},
        "redacted": redacted | {"expose": ["label"]},
        "exposed": redacted | {"expose": ["x", "label", "donor"]},
        "uneven": rows | {"fields": uneven},
        HOSTILE: rows | {"fields": {HOSTILE: {"path": "odd", "categorical": True}}},
    }
