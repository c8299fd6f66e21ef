"""docs/protocol.md is complete and true: a client that follows it reads what h5py reads."""

import re
import typing
import zlib
from pathlib import Path

import h5py
import msgspec
import numpy as np
import pytest

from h5feed_protocol import limits, messages
from tests.daemons import TRANSPORTS
from tests.protocol.tiny_client import Client, Failure, indices

PAGE = (Path(__file__).parents[2] / "docs" / "protocol.md").read_text()
TOKEN = "the token of the page's tests"
ROWS = 5000
RECORD = np.dtype([("flag", "u1"), ("box", "<f4", (2, 2))], align=True)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "data.h5"
    with h5py.File(path, "w") as file:
        x = np.arange(ROWS * 8, dtype="f4").reshape(ROWS, 8)
        file["plain"] = x
        file.create_dataset("chunked", data=x, chunks=(300, 8), compression=1)
        file["kinds/record"] = np.array([(n, np.full((2, 2), n)) for n in range(4)], RECORD)
        file["kinds/word"] = ["", "naïve", "c", "dd"]
        file["kinds/words"] = [["a", "bb"], ["", "é"], ["e", "f"], ["g", "h"]]
        ragged = file.create_dataset("kinds/ragged", 4, h5py.vlen_dtype("i2"))
        for row in range(4):
            ragged[row] = np.arange(20 * row + 1)
    return path


@pytest.fixture(scope="module")
def daemon(serve_module, path):
    path.with_name("token").write_text(TOKEN)
    datasets = {name: {"files": path, "items": name} for name in ("plain", "chunked", "kinds")}
    datasets["chunked"]["shuffle_buffer"] = "40KiB"
    return serve_module(datasets, workers=1, token_file=path.with_name("token"), encrypt=True)


@pytest.fixture(params=TRANSPORTS)
def client(request, daemon):
    with Client(daemon.address(request.param), TOKEN, encrypt=True) as client:
        yield client


def test_every_kind_of_column_can_be_read(client, path):
    opened = client.begin("kinds")
    batch = client.read(3, indices=indices([3, 0, 1]))
    assert bool(client.mappings) == bool(client.nonce)
    assert [field["name"] for field in opened["fields"]] == list(batch)
    with h5py.File(path) as file:
        assert np.array_equal(batch["record"], file["kinds/record"][()][[3, 0, 1]])
    assert batch["word"] == ["dd", "", "naïve"]
    assert batch["words"] == [["g", "h"], ["a", "bb"], ["", "é"]]
    assert [one.tolist() for one in batch["ragged"]] == [list(range(n)) for n in (61, 1, 21)]


@pytest.mark.parametrize("name", ["plain", "chunked"])
def test_the_pages_algorithm_gives_the_daemons_order(client, name):
    page = {}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], page)
    seed, epoch = 2**64 - 5, 3
    plan = client.begin(name, shuffle=True, seed=seed)["plan"]
    assert bool(plan["groups"]) == (name == "chunked")
    groups = plan["groups"]
    sizes = np.frombuffer(zlib.decompress(groups), "<i8").tolist() if groups else [plan["samples"]]
    position = 0
    for number, window in enumerate(page["shuffle_windows"](sizes, plan["window"], seed, epoch)):
        ranges, samples = window
        starts, stops = (sorted(getattr(one, end) for one in ranges) for end in ("start", "stop"))
        client.send(
            "lease", number=number, epoch=epoch, starts=indices(starts), stops=indices(stops)
        )
        count = len(samples)
        batch = client.read(count, epoch=epoch, start=position, cuts=[[0, number, count]])
        assert (batch["data"][:, 0] // 8).tolist() == samples
        position += count
    assert position == ROWS


def test_the_other_messages_do_what_the_page_says(client, path):
    assert client.ask("ping") == {"type": "unknown"}
    client.begin("plain", meta=True)
    items = {"type": "items", "files": [str(path)], "paths": ["/plain"], "bounds": [0, ROWS]}
    assert client.ask("listitems", start=0) == items
    assert client.ask("listitems", start=1)["files"] == []
    [rows] = client.ask("listsamples", indices=indices([ROWS - 1, 3]), fact="row")["columns"]
    assert rows[b"data"] == indices([ROWS - 1, 3])[b"data"]
    with pytest.raises(Failure, match="each below"):
        client.ask("listsamples", indices=indices([ROWS]), fact="file")
    trainer = {"launch": "a job", "rank": 0}
    assert client.ask("pass", trainer=trainer, samples="x") == {"type": "shares", "taken": False}
    assert client.ask("status")["status"]["workers"]["count"] == 1
    client.send("ping")
    assert client.receive(skip=()) == {"type": "pong"}
    with pytest.raises(Failure, match="IndexError"):
        client.read(2, start=ROWS - 1)
    client.send("cancel")
    assert client.read(3, start=7, repeats=1)["_valid"].tolist() == [True, True, False]
    client.send("bye")
    assert client.ask("ping") == {"type": "unknown"}


def test_the_page_lists_exactly_the_messages_and_their_keys():
    listed, tables = {}, PAGE[PAGE.index("### From the client") : PAGE.index("## Slots")]
    for message, key, default in re.findall(
        r"^\| (?:`(\w+)` )?\| (?:`(\w+)` )?\|.*?\|(.*?)\|", tables, re.M
    ):
        keys = listed.setdefault(message, {}) if message else listed[next(reversed(listed))]
        keys.update({key: not default.strip()} if key else {})
    assert listed == {
        kind.__name__.lower(): {one.name: one.required for one in msgspec.structs.fields(kind)}
        for kind in typing.get_args(messages.Request | messages.Reply)
    }
    assert PAGE.startswith(f"# The protocol, version {messages.VERSION}\n")


def test_the_page_states_the_limits():
    stated = re.findall(r"\| ([\d,]+) \|", PAGE[PAGE.index("## Limits") :])
    names = "MESSAGE ENTRIES BATCH BUNDLE PREFETCH PENDING_SAMPLES LEASES GROUPS ITEMS_LISTED"
    names += " SAMPLES_LISTED VIEW_DEPTH VIEW_BYTES DATASET_VIEWS"
    assert stated == [f"{getattr(limits, f'MAX_{name}'):,}" for name in names.split()]
