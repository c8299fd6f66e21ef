import contextlib
import tempfile

import pytest

from tests.daemons import Daemon
from tests.views.data import write_all


@pytest.fixture(scope="session")
def daemon(runtime_folder):
    """Serves the datasets of data.py to every test that leaves it as it was."""
    daemon = Daemon(tempfile.mkdtemp(dir=runtime_folder), {}, workers=1)
    daemon.configure(write_all(daemon.folder))
    try:
        yield daemon.start()
    finally:
        daemon.kill()


@pytest.fixture
def connect(daemon):
    """`daemon.connect`, with the datasets closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(daemon.connect(*arguments))
