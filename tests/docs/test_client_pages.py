"""Runs the Python of docs/client.md and docs/distributed.md, and holds their tables to the code."""

import inspect
import json
import re
from pathlib import Path

import pytest

import h5feed
from h5feed_protocol import limits
from tests.client.data import write_rows

DOCS = Path(__file__).parents[2] / "docs"
CLIENT, DISTRIBUTED = (
    (DOCS / name).read_text(encoding="utf-8") for name in ("client.md", "distributed.md")
)


@pytest.fixture(scope="module")
def daemon(serve_module):
    daemon = serve_module({"train": {"files": "train.h5"}}, start=False, workers=1)
    write_rows(daemon.folder / "train.h5", 1000, 4)
    (daemon.folder / "scans").mkdir()
    for number in range(6):
        write_rows(daemon.folder / f"scans/{number}.h5", 3, 4, first=3 * number)
    return daemon.start()


@pytest.fixture
def run(daemon, monkeypatch):
    """Runs a page's examples one after another, and gives the names that they have made."""
    monkeypatch.chdir(daemon.folder)
    monkeypatch.setenv("H5FEED_ADDRESS", daemon.ipc)
    seen = []
    names = {"__name__": "__main__", "seen": seen, "step": lambda x, y: seen.extend(y.tolist())}

    def run(page):
        for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
            exec(code, names)
        return names

    yield run
    for value in names.values():
        if isinstance(value, h5feed.Dataset):
            value.close()


@pytest.mark.slow
def test_the_clients_examples_run(run):
    names = run(CLIENT)
    assert sorted(names["seen"]) == list(range(1000))
    assert names["sample"]["y"] == 7
    assert len(names["even"]) == 500
    assert names["noisy"].fields["x"].dtype == float
    [held_out] = (batch["y"] for batch in names["validation"])
    assert len(held_out) == 6 and len(set(held_out // 3)) == 2


def test_the_resumed_example_sees_every_sample_once_an_epoch(run):
    names = run(DISTRIBUTED)
    assert sorted(names["seen"]) == sorted(10 * list(range(1000)))
    [shown] = re.findall(r"```json\n(.*?)```", DISTRIBUTED, re.DOTALL)
    assert json.loads(shown) == json.loads(re.sub(r"[0-9a-f]{32}", "…", names["saved"]))


def test_the_reference_has_every_argument_figure_and_limit(daemon):
    in_tables = " ".join(re.findall(r"^\| (.*?) \|", CLIENT, re.MULTILINE))
    with daemon.connect("train") as train:
        names = list(h5feed.Loader(train).stats)
    for function in (h5feed.connect, h5feed.open, h5feed.Loader, h5feed.Dataset.split):
        names += inspect.signature(function).parameters
    assert [name for name in names if f"`{name}`" not in in_tables] == ["self", "fractions"]
    for limit in (limits.MAX_BATCH, limits.MAX_PREFETCH, limits.MAX_VIEWS):
        assert f"| {limit:,} |" in CLIENT
    assert f"| {limits.MAX_MESSAGE >> 20} MiB |" in CLIENT
