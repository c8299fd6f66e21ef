import h5py
import pytest

from tests.access.setting import TOKEN, VALUES


@pytest.fixture(scope="session")
def datasets(tmp_path_factory):
    path = tmp_path_factory.mktemp("access") / "data.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=VALUES, chunks=(20, 1024), compression=1)
    return {"data": {"files": path, "shuffle_buffer": "256KiB"}}


@pytest.fixture(scope="session")
def token_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("access") / "token"
    path.write_text(f"\ufeff{TOKEN}\r\n")  # As Notepad would save it.
    return path
