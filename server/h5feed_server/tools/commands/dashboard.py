"""Draws a daemon's status. All text goes through `_text`, so a name cannot drive the terminal."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from h5feed_protocol.errors import Error, ProtocolError
from h5feed_protocol.text import printable, size
from h5feed_server.daemon.status import DaemonStatus

_LOG_WIDTH = 200
"""The width where the output is no terminal, so that lines stay whole for grep."""


def show(reports: Iterable[dict[str, Any] | Error], live: bool) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    if live and console.is_interactive:
        with Live(console=console, auto_refresh=False) as screen:
            for report in reports:
                screen.update(_draw(report), refresh=True)
        return
    for report in reports:
        console.print(_draw(report), *[""] * live)


def _draw(report: dict[str, Any] | Error) -> RenderableType:
    if isinstance(report, Error):
        return _text(report, "red")
    try:
        return Group(*_sections(msgspec.convert(report, DaemonStatus)))
    except (msgspec.ValidationError, OverflowError, ValueError) as error:
        raise ProtocolError(
            f"the daemon's status is of another version of h5feed ({error}); use --json"
        ) from None


def _sections(status: DaemonStatus) -> Iterator[RenderableType]:
    """The trainers come last, since they are what may not fit the screen."""
    uptime = datetime.timedelta(seconds=round(status.uptime))
    yield _text(f"h5feed at {', '.join(status.addresses)}, pid {status.pid}, up {uptime}")
    yield _text(status.limit.advice if status.ready else "Loading the datasets.", "bold")
    yield ""
    yield from map(_text, _resources(status))
    served = [
        (row.name, row.plan, f"{row.length:,}", size(row.bytes), f"{row.errors:,}")
        for row in status.datasets
        if row.state == "served" and not row.error
    ]
    if served:
        yield ""
        yield _table(["dataset", "plan"], ["length", "served", "errors"], served)
    for dataset in status.datasets:
        if dataset.error is not None:
            yield _text(f"{dataset.name} is not served: {dataset.error}", "red")
        elif dataset.reload_error is not None:
            yield _text(f"{dataset.name} is served as it was: {dataset.reload_error}", "red")
        elif dataset.state == "loading":
            yield _text(f"{dataset.name} is being loaded.")
    trainers = [
        (
            *(row.name, row.dataset, row.transport, row.rank, row.epoch, row.batch_size or "-"),
            *(f"{row.rate:,.{row.rate < 100:d}f}", f"{row.waiting:.0%}"),
        )
        for row in sorted(status.trainers, key=lambda trainer: (trainer.dataset, trainer.rank))
    ]
    if trainers:
        figures = ["rank", "epoch", "batch", "samples/s", "waiting"]
        yield ""
        yield _table(["trainer", "dataset", "via"], figures, trainers)


def _resources(status: DaemonStatus) -> Iterator[str]:
    workers, memory, hit_rate = status.workers, status.memory, status.cache.hit_rate
    yield (
        f"workers  {workers.count}, {workers.busy:.0%} busy (disk {workers.disk:.0%}, "
        f"decoding {workers.decoding:.0%}, transform {workers.transform:.0%})"
        + (f", {workers.restarts} replaced" if workers.restarts else "")
    )
    yield f"memory   {size(memory.used)} of {size(memory.budget)}, {size(memory.slots)} in batches"
    yield f"cache    {size(memory.blocks)}" + ("" if hit_rate is None else f", {hit_rate:.0%} hits")
    cache, storage = status.cache, status.storage
    if cache.disk_hits or cache.disk_misses:
        yield f"disk     {cache.disk_hits:,} hits and {cache.disk_misses:,} misses in cache_dir"
    if storage.requests:
        yield (
            f"fetched  {size(storage.fetched_bytes)} in {storage.requests:,} requests, "
            f"{size(storage.rate)}/s"
        )


def _table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in names:
        table.add_column(heading, overflow="fold")
    for heading in figures:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(_text, row))
    return table


def _text(value: object, style: str = "") -> Text:
    return Text(printable(value), style)
