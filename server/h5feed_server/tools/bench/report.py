"""The rates of both sides as a table. Where a side has no rate, the table says why."""

from collections.abc import Iterator

from h5feed_protocol.text import size
from h5feed_server.tools.bench.race import RaceResult, Rate


def comparison(
    fed: RaceResult, plain: RaceResult | None, epoch: int, sample_bytes: float
) -> Iterator[str]:
    """`epoch` is the samples that all of a side's processes read in one. `plain` may be missing."""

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

    sides = {"h5feed": fed} | ({"h5py": plain} if plain else {})
    rows = [("", "first epoch", "later epochs")]
    rows += [(name, cell(side.first), cell(side.later)) for name, side in sides.items()]
    if plain:
        rows.append(("ratio", ratio(fed.first, plain.first), ratio(fed.later, plain.later)))
    width = max(len(first) for _, first, _ in rows)
    yield from (f"  {name:<8}{first:<{width}}   {later}" for name, first, later in rows)
    for name, result in sides.items():
        if result.later is None:
            done = f"{result.first.samples:,} of the first epoch's {epoch:,} samples"
            yield f"  {name} read {done} in the time allowed; --seconds gives it more."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
