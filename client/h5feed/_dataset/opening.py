"""The two ways to a dataset: `connect` and `open`."""

import contextlib
import gc
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from h5feed._dataset.dataset import Dataset
from h5feed._dataset.keys import SentKeys
from h5feed._dataset.parts import whole_part
from h5feed._dataset.statistics import check_fit
from h5feed._net.connector import Connector
from h5feed._net.private import private_target
from h5feed._net.target import target_of
from h5feed._values import as_text, plain
from h5feed_protocol import codec
from h5feed_protocol.errors import ConfigError
from h5feed_protocol.messages import Definition, Open
from h5feed_protocol.urls import is_url

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def connect(
    name: str | bytes,
    address: str | bytes | Iterable[str | bytes] | None = None,
    *,
    token: str | bytes | None = None,
    encrypt: bool | None = None,
    timeout: float = 60,
    spread: bool = False,
) -> Dataset:
    """A dataset of a daemon that `h5feed serve` runs.

    Args:
        name: That of a dataset in the daemon's config.
        address: "ipc://PATH" or "tcp://HOST:PORT", or a list of them for failover. The default is
            `H5FEED_ADDRESS`, and then the per-user socket.
        token: The daemon's secret, for TCP. The default is `H5FEED_TOKEN`.
        encrypt: As the daemon has it. The default is `H5FEED_ENCRYPT`, and then True.
        timeout: Seconds for which a daemon may be absent or silent.
        spread: Whether a loader divides its requests among all the daemons of the list.
    """
    name = as_text(name)
    if not isinstance(name, str) or len(name) > 1024:
        raise ValueError("name must be that of one of the daemon's datasets; for a file, use open")
    target = target_of(address, token, encrypt, timeout, spread)
    with _opening(connector := Connector(target, Open(name))) as dataset:
        if target.spread:  # A daemon with other data is refused now, and not when a loader is made.
            with contextlib.closing(connector.new_queue(spread=True)) as queue:
                queue.connect()
    return dataset


def open(
    source: Path | Iterable[Path] | None = None,
    /,
    dataset: str | bytes | None = None,
    *,
    files: Path | Iterable[Path] | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    cache_dir: Path | None = None,
    cache_size: int | str | None = None,
    **dataset_keys: Any,
) -> Dataset:
    """A dataset of HDF5 files or of a config, from a private server that ends with its last client.

        h5feed.open("train-*.h5", fields={"x": "images", "y": "labels"})
        h5feed.open("demos.h5", items="/data/demo_*", window=10, fields=["states", "actions"])
        h5feed.open("feed.toml", "train", transform=augment)

    `h5feed inspect FILE` proposes the keys for a file, and docs/config.md has all of them.

    Args:
        source: A path, a URL, a glob, a list of those, or a config whose name ends in .toml.
        dataset: The name of one of a config's several datasets.
        files: In place of `source`. Beside a config, they replace its files.
        workers: Reader processes. The default is the usable cores.
        memory: For the cache and batches, such as "8GiB". The default is half of the host's.
        cache_dir: A local folder that keeps what was fetched, decoded or prepared.
        cache_size: The most that it holds. The default is four fifths of the free space.
        dataset_keys: They replace a config's, and None removes one. The usual ones are:

            fields: A list of paths, or name → path, or name → a dict with keys such as `path`,
                `attr`, `select`, `dtype`, `pad_value` and `decode`.
            items: A glob of the groups or arrays that hold the samples. The default is the root.
            sample: "row" for each row of an item, or "item" for the whole of it.
            window: Makes a sample of so many consecutive rows.
            crop: The shape of a random box to cut, such as [32, 32].
            where: Field → the value, list or {"min": …, "max": …} that a sample must have.
            prepare: `function(sample) -> dict`, whose result is kept.
            transform: `function(sample, rng) -> dict`, run on every read.
            normalize: Field → {"mean": …, "std": …}, or what `Dataset.statistics` gave.
            batch_transform: `function(batch, rng) -> dict`, run on each batch.
    """
    config, files = _config_and_files(source, dataset, files)
    if isinstance(files, set | frozenset):
        raise ValueError("the order of files numbers the samples, and a set has none; sort it")
    if isinstance(files, Mapping) or hasattr(files, "read"):
        raise ValueError("files takes paths, and not an open file; for h5py's, pass its .filename")
    keys = {key: value for key, value in dataset_keys.items() if value is not None}
    removed = dict.fromkeys(dataset_keys.keys() - keys if config else ())
    try:
        files = {} if files is None else {"files": files}
        sent = SentKeys.of(dict(sorted(removed.items())) | files | keys)
        settings = plain({"workers": workers, "memory": memory, "cache_size": cache_size})
        default_folder = os.environ.get("H5FEED_CACHE_DIR", "").strip()
        if config:
            # The server needs only the path. The rest tells it from one with other settings.
            settings["config"] = [config, _time_of_change(config), default_folder]
        if folder := cache_dir or ("" if config else default_folder):
            folder = os.fsdecode(folder)
            # The server may have been started from another folder.
            absolute = os.path.abspath(os.path.expanduser(folder))
            settings["cache_dir"] = folder if "://" in folder else absolute
        where = os.getcwd(), config, as_text(dataset), sent.search_path
        definition = codec.pack(Definition(sent.keys, *where, sent.functions))
    except (TypeError, OverflowError, RecursionError) as error:
        raise ConfigError(f"an argument of open is not valid: {error}") from None
    target = private_target(variables=sent.variables, **settings)
    with _opening(Connector(target, Open(definition=definition))) as result:
        check_fit(keys.get("normalize"), result._parts[0].served.opened)
    return result


def _config_and_files(source: Any, dataset: object, files: Any) -> tuple[str, Any]:
    """The absolute path of the config or "", and the files that the call names or None."""
    if source is None:
        source, files = files, None
    if source is None:
        raise ConfigError('open needs HDF5 files or a config, as in h5feed.open("train.h5")')
    path = os.fsdecode(source) if isinstance(source, str | bytes | os.PathLike) else ""
    if path.lower().endswith(".toml") and not is_url(path):
        if not isinstance(dataset, str | bytes | None):
            raise ValueError(f"dataset must be a name from the config, not {dataset!r:.80}")
        return os.path.join(os.getcwd(), os.path.expanduser(path)), files
    if dataset is not None or files is not None:
        raise ValueError(
            "only a config, whose name ends in .toml, goes with dataset or with files beside it; "
            "give several HDF5 files as one list, and choose their arrays with fields="
        )
    return "", source


def _time_of_change(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except (OSError, ValueError):  # The server says why it cannot read the config.
        return None


@contextlib.contextmanager
def _opening(connector: Connector) -> Iterator[Dataset]:
    """The dataset, unless its codes contradict those of another that this process has open.

    The block may check it further, and an error there closes it.
    """
    with whole_part(connector) as part:
        dataset = Dataset([part])
        if dataset._contradiction():
            gc.collect()  # The other may be unreachable already.
            if contradiction := dataset._contradiction():
                raise ConfigError(f"{contradiction}, or close it before you open the other")
        yield dataset
