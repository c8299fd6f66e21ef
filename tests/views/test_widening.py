"""The daemon itself refuses a view that would reach more than the dataset serves."""

import pytest

from h5feed_protocol import limits
from tests.protocol.tiny_client import Client, Failure, indices
from tests.views.data import LABEL, X


@pytest.fixture
def client(daemon):
    with Client(daemon.tcp) as client:
        client.ask("hello", version=2)
        yield client


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("rows", [{"files": "episodes-0.h5"}], "cannot set files"),
        ("rows", [{"items": "/odd"}], "cannot set items"),
        ("rows", [{"transform": "redacting:redact"}], "cannot set transform"),
        ("rows", [{"fields": {"x": {"path": "odd"}}}], "cannot set path"),
        ("rows", [{"fields": {"x": {"csv": "table.csv"}}}], "cannot set csv"),
        ("rows", [{"fields": {"x": "odd"}}], "by name"),
        ("rows", [{"fields": ["odd"]}], "no field"),
        ("rows", [{"fields": ["*"]}], "no field"),
        ("rows", [{"fields": ["x"]}, {"fields": ["label"]}], "no field"),
        ("rows", [{"window": 2, "window_pad": [2**40, 0]}], "shorter than its window"),
        ("rows", [{"window": 2**40, "window_pad": [2**40 - 1] * 2, "where": {"label": 1}}], "test"),
        ("rows", [{}] * (limits.MAX_VIEW_DEPTH + 1), "may have 16 changes"),
        ("filtered", [{"where": None}], "own where stays"),
        ("filtered", [{"where": {"donor": "donor 3"}}], "keeps no sample"),
        ("filtered", [{"sample": "item"}], "one value for each sample"),
        ("narrow", [{"window": 4}], "would take other values"),
        ("narrow", [{"sample": "item"}], "would take other values"),
        ("narrow", [{"fields": {"x": {"select": "3"}}}], "reaches past an axis of length 3"),
        ("narrow", [{"fields": {"x": {"select": None}}}], "cannot be removed"),
        ("narrow", [{"fields": {"x": {"dtype": "float64"}}}], "already cast"),
        ("strided", [{"stride": 1}], "leaves rows out"),
        ("strided", [{"stride": None}], "leaves rows out"),
        ("strided", [{"window": 2}], "leaves rows out"),
        ("strided", [{"sample": "item", "stride": None}], "leaves rows out"),
        ("redacted", [{"transform": None}], "cannot set transform"),
        ("redacted", [{"expose": ["x"]}], "cannot set expose"),
        ("redacted", [{"where": {"donor": "donor 1"}}], "not among the exposed"),
        ("redacted", [{"fields": ["x"]}], "not among the exposed"),
        ("redacted", [{"crop_focus": {"field": "x"}}], "not among the exposed"),
        ("redacted", [{"crop": [2, 2]}], "may redact"),
        ("redacted", [{"window": 2}], "may redact"),
        ("exposed", [{"window": 2**30, "window_pad": [2**30 - 1, 0]}], "a sample of this view"),
    ],
)
def test_a_refused_view_leaves_nothing_to_read(client, name, changes, message):
    plan = client.ask("open", name=name)["plan"]
    client.send("view", changes=changes)
    with pytest.raises(Failure, match=message):
        client.receive()
    with pytest.raises(Failure, match="in the order"):
        client.ask("start", plan=plan)


def test_a_view_of_one_field_has_no_other(client):
    client.ask("open", name="redacted")
    plan = client.ask("view", field="label")["plan"]
    with pytest.raises(Failure, match="no field"):
        client.ask("start", plan=plan, fields=["x"])
    with pytest.raises(Failure, match="no field"):
        client.ask("listsamples", indices=indices([0]), fact="shape", field="x")
    with pytest.raises(Failure, match="each once"):
        client.ask("view", field="x")
    client.ask("start", plan=plan)
    assert {name: one.tolist() for name, one in client.read(9).items()} == {"label": [*LABEL[:9]]}


def test_a_hidden_field_has_no_column_and_no_shapes(client):
    client.ask("open", name="redacted")
    with pytest.raises(Failure, match="in a view of one field"):
        client.ask("listsamples", indices=indices([0]), fact="shape", field="x")
    with pytest.raises(Failure, match=r'not among the exposed.*expose = \["x"\]'):
        client.ask("view", field="x")


def test_the_datasets_where_keeps_its_meaning_beside_a_views_select(client):
    client.ask("open", name="filtered")
    changes = [{"where": {"label": 0}}, {"where": None, "fields": {"x": {"select": "0, 0"}}}]
    plan = client.ask("view", changes=changes)["plan"]
    client.ask("start", plan=plan)
    assert client.read(plan["samples"])["x"].tolist() == X[10:30, 0, 0].tolist()


@pytest.mark.parametrize("wanted", ["donor 3", "nobody", 3])
def test_an_error_tells_nothing_of_rows_that_are_not_served(client, wanted):
    client.ask("open", name="filtered")
    with pytest.raises(Failure) as caught:
        client.ask("view", changes=[{"where": {"donor": wanted}}])
    advice = caught.value.args[1].replace(f'is "{wanted}"', "")
    named = {number for number in range(12) if f'"donor {number}"' in advice}
    assert named and named <= {1, 2}
