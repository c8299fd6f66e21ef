import json
import pickle
import subprocess
import sys

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import h5feed
from h5feed._net.slots import mapping_of
from tests.daemons import free_port

PROCESS = """
import pickle, sys, jax
_, loader, address, rank = sys.argv
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
with open(loader, "rb") as file:
    print([index for batch in pickle.load(file) for index in batch["index"].tolist()])
"""


@pytest.mark.parametrize("put", [jax.device_put, jnp.asarray, jnp.from_dlpack])
def test_arrays_that_jax_keeps_are_never_overwritten(numbered, put):
    loader = h5feed.Loader(numbered, 2)
    kept = [put(batch["wide"]) for _ in range(2) for batch in loader]
    loader.close()
    assert (np.concatenate(kept) == np.tile(np.arange(50), 2)[:, None]).all()


def test_jax_does_view_a_slot_in_place(numbered):
    """Without this, the other tests here would show nothing."""
    wide = next(iter(h5feed.Loader(numbered, 2)))["wide"]
    assert mapping_of(wide) is not None
    assert jax.device_put(wide).unsafe_buffer_pointer() == wide.ctypes.data


def test_steps_that_run_behind_the_loader_see_their_own_batches(numbered):
    @jax.jit
    def step(square, batch):
        square = jnp.tanh(square @ square)
        return square, batch["wide"].max(axis=1) + 0 * square[0, 0]

    square, seen = jnp.ones((600, 600)), []
    for batch in h5feed.Loader(numbered, 2):
        square, largest = step(square, batch)
        seen.append(largest)
    assert np.concatenate(seen).tolist() == list(range(50))


def test_the_processes_of_a_distributed_run_each_get_their_share(numbered, order, tmp_path):
    (tmp_path / "loader").write_bytes(pickle.dumps(h5feed.Loader(numbered, shuffle=True)))
    command = [sys.executable, "-c", PROCESS, tmp_path / "loader", f"127.0.0.1:{free_port()}"]
    processes = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE) for rank in "01"]
    try:
        shares = [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert shares == [order(0)[::2], order(0)[1::2]]


def test_results_take_bfloat16(numbered, tmp_path):
    with h5feed.Results(tmp_path / "out.h5", numbered) as results:
        for batch in h5feed.Loader(numbered, 8, fields=["x"], meta=True):
            results.write(batch, score=jax.numpy.asarray(batch["x"], "bfloat16"))
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file["score"].dtype, file["score"][:, 0].tolist()) == ("float32", list(range(50)))
