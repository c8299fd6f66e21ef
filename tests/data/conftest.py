import contextlib

import pytest

import h5feed
from tests.data.files import write

SERVER = {"workers": 2, "memory": "256MiB"}


@pytest.fixture(scope="package")
def private_server(tmp_path_factory):
    """An open dataset keeps the server from ending between tests."""
    with h5feed.open(write(tmp_path_factory.mktemp("keep") / "keep.h5", x=[0]), **SERVER):
        yield


@pytest.fixture
def opened(private_server):
    """`h5feed.open` on the shared server. Its datasets are closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda files, **keys: stack.enter_context(h5feed.open(files, **SERVER | keys))
