""".npy files as the source: each becomes an array, named by its file. Nothing is ever unpickled."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError

import h5py
import numpy as np

from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import printable, quoted
from h5feed_server.names import encode
from h5feed_server.tools.pack.target import IN_PLACE, PackOutput, Rows, SourceSummary, batch_rows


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


def pack_npy(paths: Sequence[Path], target: PackOutput) -> SourceSummary:
    target.watch(paths)
    named: dict[str, Path] = {}
    for path in paths:
        if path.stem in named:
            raise ConfigError(
                f"two files would both be the array {quoted(path.stem)}; rename one, or give "
                "their folder if each file is a sample"
            )
        named[path.stem] = path
    target.expect(sum(map_npy(path).nbytes for path in paths))
    with target.writer() as writer:
        for name, path in named.items():
            whole = map_npy(path)
            try:
                if whole.ndim and whole.size:
                    writer.add_array(name, target.tracked(_batches(path)), length=len(whole))
                else:
                    text = whole.dtype.kind == "U"
                    writer.file[encode(name)] = whole.astype(h5py.string_dtype()) if text else whole
            except (TypeError, ValueError) as error:
                raise DataError(f"cannot pack {printable(path)}: {printable(error)}") from None
    return SourceSummary(IN_PLACE)


def _batches(path: Path) -> Iterator[Rows]:
    whole = map_npy(path)
    step = batch_rows(whole[:1].nbytes)
    for start in range(0, len(whole), step):
        # Mapped anew each time, or every page that was read would stay resident.
        yield map_npy(path)[start : start + step]
