"""What a finished job tells its user. The figures for the output are read back from the file."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import h5py

from h5feed_protocol.text import abridged, printable, size
from h5feed_server.tools.inspection.figures import times
from h5feed_server.tools.pack.objects import LinkTree, RowStorage

IN_PLACE = "reads each sample in place, with nothing to decode"
_MOST_ARRAYS = 12


@dataclass(frozen=True)
class SourceSummary:
    """The part of `pack`'s final summary that depends on the kind of source."""

    before: str
    """What a shuffled read of the source costs."""
    notes: Sequence[str] = ()
    hint: str = ""
    """A closing advice, such as another kind of source that would pack this data better."""
    after: str = ""
    """What a shuffled read of the output costs, where its layout does not tell."""


def decoding(decoded: float, wanted: float) -> str:
    return f"decodes {size(decoded)} for {size(wanted)} of samples ({times(decoded / wanted)})"


def row_cost(layouts: Collection[RowStorage]) -> str:
    """The cost of reading every row of these arrays by itself."""
    if not any(layout.filtered and layout.nbytes for layout in layouts):
        return IN_PLACE
    decoded = sum(
        layout.nbytes * (layout.block_rows if layout.filtered else 1) for layout in layouts
    )
    return decoding(decoded, sum(layout.nbytes for layout in layouts))


def summary(report: SourceSummary, path: Path, seconds: float, compressed: bool) -> Iterator[str]:
    yield f"Wrote {printable(path)}: {size(path.stat().st_size)} in {seconds:.1f} s"
    with h5py.File(path, "r", locking=False) as file:
        tree = LinkTree(file)
        shown = [(name, tree.array(name)) for name in abridged(tree.arrays, _MOST_ARRAYS)]
        for name, array in shown:
            yield f"  {printable(name)}  {array.shape}  {_layout(array)}"
        if more := len(tree.arrays) - len(shown):
            yield f"  and {more:,} more"
        if compressed and any(not array.compression for _, array in shown):
            yield "Arrays of small or variable-length samples are left uncompressed."
        yield from report.notes
        yield "A shuffled epoch, one sample at a time:"
        yield f"  before  {report.before}"
        layouts = [RowStorage.of(array) for array in map(tree.array, tree.arrays) if array.shape]
        yield f"  after   {report.after or row_cost(layouts)}"
    if report.hint:
        yield report.hint


def _layout(array: h5py.Dataset) -> str:
    if not array.chunks:
        return "contiguous"
    chunks = "a chunk for each sample" if array.chunks[0] == 1 else f"chunks of {array.chunks}"
    return f"{chunks}, {array.compression}" if array.compression else chunks
