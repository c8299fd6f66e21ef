"""What h5feed gives for some files, in a form to compare with a format's own reader."""

import numpy as np

from h5feed_server.plan.outputs import field_infos
from tests.data.inprocess import InProcess, planned


def served(files, **keys):
    """All samples in order. They are read shuffled, so that a batch crosses the files."""
    with InProcess(files, **keys) as dataset:
        order = np.random.default_rng(0).permutation(len(dataset))
        batch, back = dataset.batch(order), np.argsort(order)
    return {
        name: [values[at] for at in back] if isinstance(values, list) else values[back]
        for name, values in batch.items()
    }


def field(files, path, **keys):
    return served(files, fields={"x": {"path": path, **keys}})["x"]


def info(files, path, **keys):
    return field_infos(planned(files, fields={"x": {"path": path, **keys}}).catalog)[0]


def labels(files, path, **keys):
    """What each sample's code stands for, or None."""
    names = [*info(files, path, **keys).categories, None]
    return [names[code] for code in field(files, path, **keys)]


def same(got, wanted):
    np.testing.assert_array_equal(got, wanted, strict=True)
