""".npy files as the source: each becomes an array, named by its file. Nothing is ever unpickled."""

from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError

import numpy as np

from h5feed._writer.arrays import Rows, create_array
from h5feed._writer.values import as_rows, file_type
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable, quoted
from h5feed_server.catalog.names import encode
from h5feed_server.pack.report import IN_PLACE, Report
from h5feed_server.pack.target import Target, batch_rows


def is_npy(path: str | Path) -> bool:
    return str(path).lower().endswith(".npy")


def map_npy(path: Path) -> Rows:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except (OSError, ValueError, SyntaxError, TokenError) as error:
        raise DataError(
            f"cannot read {printable(path)}: {printable(error)}; it must be a whole .npy file "
            "without Python objects"
        ) from None


def pack_npy(paths: Sequence[Path], target: Target) -> Report:
    target.protect(paths)
    named: dict[str, Path] = {}
    for path in paths:
        if path.stem in named:
            raise ConfigError(
                f"two files would both be the array {quoted(path.stem)}; rename one, or give "
                "their folder if each file is a sample"
            )
        named[path.stem] = path
    total, done = sum(map_npy(path).nbytes for path in paths), 0
    with target.draft() as (draft, gzip):
        for name, path in named.items():
            whole = map_npy(path)
            try:
                if not (whole.ndim and whole.size):
                    draft.file[encode(name)] = as_rows(name, whole[None])[0]
                    continue
                first = as_rows(name, whole[:1])
                array = create_array(
                    draft,
                    encode(name),
                    file_type(name, first),
                    first.shape[1:],
                    first.dtype,
                    length=len(whole),
                    gzip=gzip,
                )
                step = batch_rows(whole[:1].nbytes)
                for start in range(0, len(whole), step):
                    # Mapped anew each time, or every page that was read would stay resident.
                    rows = map_npy(path)[start : start + step]
                    array.extend(as_rows(name, rows))
                    draft.check()
                    done += rows.nbytes
                    target.progress(done, total)
                array.finish()
            except (TypeError, ValueError) as error:
                raise DataError(f"cannot pack {printable(path)}: {printable(error)}") from None
    return Report(IN_PLACE)
