"""The rates of both sides as a table. Where a side has no rate, the table says why."""

from collections.abc import Iterator

from h5feed_protocol.text import size
from h5feed_server.bench.race import RaceResult, Rate


def comparison(
    fed: RaceResult, plain: RaceResult, epoch: int, sample_bytes: float
) -> Iterator[str]:
    """`epoch` is the samples that all of a side's processes read in one."""

    def cell(rate: Rate | None) -> str:
        if rate is None:
            return "not reached"
        if not rate.samples:
            return "nothing in time"
        text = f"{_figure(rate.per_second)} samples/s"
        return f"{text}, {size(rate.per_second * sample_bytes)}/s" if sample_bytes else text

    def ratio(ours: Rate | None, theirs: Rate | None) -> str:
        if not (ours and theirs and ours.samples and theirs.samples):
            return "-"
        return f"{_figure(ours.per_second / theirs.per_second)}x"

    rows = [
        ("", "first epoch", "later epochs"),
        ("h5feed", *map(cell, fed)),
        ("h5py", *map(cell, plain)),
        ("ratio", *map(ratio, fed, plain)),
    ]
    width = max(len(first) for _, first, _ in rows)
    yield from (f"  {name:<8}{first:<{width}}   {later}" for name, first, later in rows)
    for name, result in (("h5feed", fed), ("h5py", plain)):
        if result.later is None:
            done = f"{result.first.samples:,} of the first epoch's {epoch:,} samples"
            yield f"  {name} read {done} in the time allowed; --seconds gives it more."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
