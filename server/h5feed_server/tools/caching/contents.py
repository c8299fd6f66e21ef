"""Says what a cache folder holds, by data file. Looking changes nothing, not even a time of use."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from h5feed_protocol.text import printable, size
from h5feed_server.cache import files
from h5feed_server.index import saved
from h5feed_server.store.cache_folder import CacheFile, CacheFolder

_NAME_READERS = {".entries": files.name_in, ".index": saved.name_in}
_UNKNOWN = "(unfinished, damaged or outdated)"


def contents(folder: CacheFolder) -> Iterator[str]:
    """A line for the folder, and one for each data file, with the one used last on top."""
    by_file: dict[str, list[CacheFile]] = defaultdict(list)
    for entry in sorted(folder.entries(), key=lambda entry: -entry.used):
        if entry.path.suffix != ".users":
            read_name = _NAME_READERS.get(entry.path.suffix)
            by_file[(read_name and read_name(entry.path)) or _UNKNOWN].append(entry)
    total = sum(entry.size for entries in by_file.values() for entry in entries)
    yield f"{printable(folder.path)}: {size(total) if by_file else 'empty'}"
    if by_file:
        yield _line("blocks", "index", "last used", "file")
    for name, entries in by_file.items():
        indexes = [entry for entry in entries if entry.path.suffix == ".index"]
        blocks = [entry for entry in entries if entry.path.suffix != ".index"]
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entries[0].used))
        yield _line(_total(blocks), _total(indexes), used, printable(name))


def _total(entries: Sequence[CacheFile]) -> str:
    return size(sum(entry.size for entry in entries)) if entries else "-"


def _line(blocks: str, index: str, used: str, name: str) -> str:
    return f"  {blocks:>10}  {index:>10}  {used:16}  {name}"
