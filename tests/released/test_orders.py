"""Today's plans and orders are the release's. If one differs, the code is wrong."""

import json

import pytest

from tests.released import recording
from tests.released.recording import DATASETS, HUGE, opened

RECORDED = json.loads(recording.RECORDED.read_text())

pytestmark = pytest.mark.filterwarnings("ignore:.*(shuffle|shorter than the window)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    recording.write_files(folder)
    with opened(folder, DATASETS["contiguous"]):  # It keeps one private server for all tests.
        yield folder


@pytest.mark.parametrize("name", DATASETS | HUGE)
def test_the_plan_is_the_releases(folder, name):
    with opened(folder, (DATASETS | HUGE)[name]) as dataset:
        assert recording.plan_of(dataset) == RECORDED[f"{name}: plan"]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", DATASETS)
def test_orders_are_the_releases_and_its_states_resume(folder, name):
    with opened(folder, DATASETS[name]) as dataset:
        for kind, options in recording.loaders(name, len(dataset)).items():
            released, today = RECORDED[f"{name}: {kind}"], recording.record(dataset, options)
            assert today | {"state": None} == released | {"state": None}, kind
            assert recording.resumed(dataset, options, released["state"]) == today["resumed"], kind
