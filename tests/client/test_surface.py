"""What is public, which is a promise, and which package may import which."""

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

import h5feed
from h5feed_server.config.model import DatasetConfig, FieldConfig, ServerConfig
from tests.client.trainers import run_script

ROOT = Path(__file__).parents[2]
ERRORS = ["AuthError", "ConfigError", "DataError", "ServerUnavailable", "StateError"]
ERRORS += ["ProtocolError"]


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def signature(function):
    found = inspect.signature(function)
    parameters = [one.replace(annotation=one.empty) for one in found.parameters.values()]
    return str(inspect.Signature(parameters))


def imports(folder):
    """Each module under the folder, with a name that it imports, however late."""
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    yield path.relative_to(ROOT / folder), prefix + alias.name


def importers(folder, packages):
    return {path for path, name in imports(folder) if name.partition(".")[0] in packages.split()}


def test_the_public_names():
    names = {"Dataset", "Error", "Loader", "Results", "Writer", "connect", "mix", "open", "zip"}
    names |= {*ERRORS}
    assert set(h5feed.__all__) == names
    assert all(hasattr(h5feed, name) for name in h5feed.__all__)
    assert all(issubclass(getattr(h5feed, name), h5feed.Error) for name in ERRORS)
    modules = {module.name for module in pkgutil.iter_modules(h5feed.__path__)}
    assert {name for name in modules if not name.startswith("_")} == {"keras", "torch"}


def test_the_public_members(rows):
    loader = h5feed.Loader(rows)
    assert (
        " ".join(sorted(public(rows)))
        == "close column debug fields folds items shapes show split statistics subset view"
    )
    assert rows.fields["x"]._fields == ("shape", "dtype")
    assert rows.items[0]._fields == ("file", "path", "samples")
    members = "batch_size close dataset epoch load_state_dict set_epoch state_dict stats"
    assert sorted(public(loader)) == members.split()
    figures = "batches samples seconds waited rate waiting reconnects replaced"
    assert " ".join(loader.stats) == figures
    keys = "format epoch position seed shuffle plans choice step_size world_size data"
    assert " ".join(loader.state_dict()) == keys


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (
            h5feed.connect,
            "(name, address=None, *, token=None, encrypt=None, timeout=60, spread=False)",
        ),
        (
            h5feed.open,
            "(source=None, /, dataset=None, *, files=None, workers=None, memory=None, "
            "cache_dir=None, cache_size=None, **dataset_keys)",
        ),
        (
            h5feed.Loader,
            "(dataset, batch_size=None, *, shuffle=False, seed=0, drop_last=False, fields=None, "
            "meta=False, indices=None, weights=None, balance=None, num_samples=None, "
            "bucket_by=None, max_size=None, partitions=None, map=None, batch_sampler=None, "
            "on_error='raise', fixed_epoch=None, rank=None, world_size=None, prefetch=None)",
        ),
        (h5feed.Results, "(path, dataset, *, rank=None, world_size=None)"),
        (h5feed.Results.write, "(self, batch, /, **arrays)"),
        (h5feed.zip, "(datasets, on=None, missing='error')"),
        (h5feed.mix, "(datasets, weights=None)"),
        (h5feed.Loader.set_epoch, "(self, epoch)"),
        (h5feed.Loader.load_state_dict, "(self, state_dict, strict=True)"),
    ],
)
def test_the_public_signatures(function, expected):
    assert signature(function) == expected


@pytest.mark.parametrize(
    ("table", "keys"),
    [
        (
            ServerConfig,
            "listen socket_mode workers memory token_file encrypt insecure metrics max_clients "
            "task_timeout cache_dir cache_size",
        ),
        (
            DatasetConfig,
            "files items sample fields window stride window_pad crop crops_per_sample crop_stride "
            "transform transform_args shuffle_buffer shuffle_plan segments item_axis window_across "
            "items_from where crop_focus prepare prepare_args varying expose normalize "
            "batch_transform batch_transform_args missing",
        ),
        (
            FieldConfig,
            "path attr static column files axis select crop_axes dtype pad_value sparse ragged "
            "per_item rows name csv key on categorical unpack decode color resize upright "
            "bits order crop_scale units default",
        ),
    ],
)
def test_the_configs_keys(table, keys):
    assert set(table.__struct_fields__) == set(keys.split())


def test_a_trainer_loads_neither_h5py_nor_the_server_nor_a_framework(daemon):
    code = """
        list(h5feed.Loader(h5feed.connect("tiny", sys.argv[1])))
        print(*sys.modules)
    """
    loaded = set(run_script(code, daemon.ipc).split())
    assert "h5feed" in loaded
    assert not loaded & {"h5py", "h5feed_server", "torch", "jax", "keras", "tensorflow", "rich"}


def test_the_protocol_imports_neither_side_and_no_transport():
    assert not importers("protocol", "h5feed h5feed_server h5py socket subprocess mmap")


def test_of_the_client_only_debug_imports_the_server():
    assert importers("client", "h5feed_server") == {Path("h5feed/_dataset/debugging.py")}


@pytest.mark.slow
def test_of_the_server_only_the_commands_use_the_client():
    users = {path.parts[0] for path in importers("server/h5feed_server", "h5feed")}
    assert users == {"tools"}
