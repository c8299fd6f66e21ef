"""`h5feed bench`: its options, and the dataset that they choose."""

import contextlib
import math
from typing import Annotated

import typer

from h5feed_protocol.errors import ConfigError
from h5feed_protocol.limits import MAX_BATCH
from h5feed_protocol.text import listing, quoted, suggestion
from h5feed_server.tools.commands.signals import exit_on_signals


@exit_on_signals()
def bench(
    paths: Annotated[list[str], typer.Argument(metavar="FILE.h5... | URL... | CONFIG.toml")],
    dataset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Which dataset.", show_default="the first"),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, max=MAX_BATCH, metavar="N", help="Samples in a batch.", show_default="up to 64"
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0.1, metavar="S", help="The most time for each of the four rates.")
    ] = 20,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Processes on each side.", show_default="as for serve"),
    ] = None,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="h5feed's budget.", show_default="as for serve"),
    ] = None,
) -> None:
    """Time shuffled batches of your own data, beside plain h5py."""
    from h5feed_server.config.load import is_config, load, server_settings
    from h5feed_server.tools.bench.dataset import bench_dataset
    from h5feed_server.tools.inspection.proposals import proposed_datasets

    if math.isnan(seconds):
        raise typer.BadParameter("it is not a number", param_hint="--seconds")
    # The private server holds these against the host's limits, and says so once.
    flags = {"workers": workers, "memory": memory}
    if any(map(is_config, paths)):
        config = load(paths, flags, serving=False)
        server, datasets = config.server, config.datasets
    else:
        server = server_settings(flags, serving=False)
        datasets = {one.name: one for one in proposed_datasets(paths)}
    name = next(iter(datasets)) if dataset is None else dataset
    if name not in datasets:
        raise ConfigError(f"there is no dataset {quoted(name)}; {suggestion(name, datasets)}")
    with contextlib.closing(
        bench_dataset(datasets.pop(name), server, batch_size, seconds)
    ) as lines:
        for line in lines:
            print(line, flush=True)
    if datasets and dataset is None:
        print(f"With --dataset, this also times {listing(datasets)}.")
