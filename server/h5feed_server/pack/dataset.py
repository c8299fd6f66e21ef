"""A config's dataset as the source: the samples that a trainer would get, stacked field by field.

Crops and transforms are those of epoch 0 under seed 0.
"""

import math
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import h5feed
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import listing, printable, quoted, suggestion
from h5feed_server.catalog.build import build_catalog
from h5feed_server.config.load import load
from h5feed_server.config.model import Dataset
from h5feed_server.pack.report import IN_PLACE, Report, counted, decoding
from h5feed_server.pack.rows import budget
from h5feed_server.pack.target import Target, batch_rows
from h5feed_server.plan.dataset import Planned, plan_dataset

# Each item or transformed sample is work in Python, so batches of them are kept short enough for
# all workers to get one and for the progress to move.
_MOST_ITEMS = 256


def pack_dataset(config: Path, name: str | None, target: Target) -> Report:
    chosen = _choose(load([config]).datasets, name, config)
    planned = plan_dataset(build_catalog(chosen, index_chunks=False), target.memory)
    catalog = planned.catalog
    target.protect([config, *catalog.items.files])
    wanted = sum(cost.wanted for cost in planned.costs)
    size = batch_rows(math.ceil(wanted / catalog.samples))
    if chosen.transform or chosen.config.sample == "item":
        size = min(size, _MOST_ITEMS)
    block = sum(blocks.largest for blocks in planned.blocks.values())
    memory = budget(block, math.ceil(wanted / catalog.samples) * size, target.memory)
    with _open(chosen, memory) as dataset, target.writer(len(dataset)) as writer:
        for field, info in dataset.fields.items():
            if None in info.shape:
                raise ConfigError(
                    f"{chosen.name}: the samples of {quoted(field)} differ in shape, so they "
                    "cannot be stacked; give them one shape with crop or select, or leave it out"
                )
        shapes = dataset.fields.values()
        width = sum(math.prod(info.shape) * np.dtype(info.dtype).itemsize for info in shapes)
        for batch in h5feed.Loader(dataset, size, rank=0, world_size=1):
            try:
                writer.extend(batch)
            except ValueError as error:
                raise DataError(f"{chosen.name}: {error}") from None
            target.progress(len(writer) * width, len(dataset) * width)
    return Report(_cost(planned))


def _choose(datasets: dict[str, Dataset], name: str | None, config: Path) -> Dataset:
    if name is None and len(datasets) > 1:
        raise ConfigError(
            f"{printable(config)} has the datasets {listing(datasets)}; pick one with --dataset"
        )
    if name is not None and name not in datasets:
        raise ConfigError(
            f"{printable(config)} has no dataset {quoted(name)}; {suggestion(name, datasets)}"
        )
    return datasets[next(iter(datasets)) if name is None else name]


def _open(dataset: Dataset, memory: int) -> h5feed.Dataset:
    keys: dict[str, Any] = msgspec.to_builtins(dataset.config)
    return h5feed.open(**keys, memory=memory)


def _cost(planned: Planned) -> str:
    catalog, costs = planned.catalog, planned.costs
    cost = IN_PLACE
    if any(one.total for one in costs):
        cost = decoding(sum(one.wanted for one in costs), sum(one.alone for one in costs))
    return f"{cost}, from {counted(sum(source.size for source in catalog.sources), 'array')}"
