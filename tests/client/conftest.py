import contextlib
import tempfile

import pytest

from tests.client.data import write_all
from tests.daemons import TRANSPORTS, Daemon


@pytest.fixture(scope="session")
def daemon(runtime_folder):
    """Serves the datasets of data.py to every test that leaves it as it was."""
    daemon = Daemon(tempfile.mkdtemp(dir=runtime_folder), {})
    daemon.configure(write_all(daemon.folder))
    try:
        yield daemon.start()
    finally:
        daemon.kill()


@pytest.fixture
def connect(daemon):
    """`daemon.connect`, with the datasets closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(
            daemon.connect(*arguments, **options)
        )


@pytest.fixture
def rows(connect):
    return connect("rows")


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
def gate(daemon):
    """While this file exists, the dataset "gated" holds back its sample 4."""
    path = daemon.folder / "gate"
    path.touch()
    yield path
    path.unlink(missing_ok=True)
