"""A view that reads a CSV file again must find the lines that its dataset was made from."""

import pytest

from h5feed import DataError
from h5feed_protocol.messages import Definition, View
from h5feed_server.catalog.build import build_with_basis
from h5feed_server.catalog.finder import files_of
from h5feed_server.catalog.view import ViewBuilder
from h5feed_server.config.load import defined
from h5feed_server.index.indexer import Indexer
from tests.data.files import write


def test_a_view_never_casts_the_labels_of_a_changed_file(tmp_path):
    write(tmp_path / "a.h5", x=[1, 2])
    (tmp_path / "t.csv").write_text("y\n1\n2\n")
    fields = {"x": "x", "y": {"csv": "t.csv", "column": "y"}}
    dataset = defined(Definition({"files": "a.h5", "fields": fields}, str(tmp_path)))
    built = build_with_basis(dataset, Indexer(), files_of(dataset))
    (tmp_path / "t.csv").write_text("y\n30\n40\n")
    view = View(changes=({"fields": {"y": {"dtype": "float32"}}},))
    with pytest.raises(DataError, match="since it was loaded"):
        ViewBuilder(dataset, *built, 1 << 30).build(view, trusted=True)
