"""A config's dataset as the source: the samples that a trainer would get, stacked field by field.

What is random is refused, unless the user accepts that of epoch 0 under seed 0.
"""

import math
import sys
from pathlib import Path

import numpy as np

import h5feed
from h5feed._dataset.fields import flattened
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import counted, listing, printable, quoted
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.config.load import load, server_settings
from h5feed_server.plan.dataset import plan_dataset
from h5feed_server.tools.inspection.tree import some_of
from h5feed_server.tools.opening import dataset_named, open_privately, sample_bytes
from h5feed_server.tools.pack.rows import budget
from h5feed_server.tools.pack.target import (
    IN_PLACE,
    PackOutput,
    SourceSummary,
    batch_rows,
    decoding,
    write_categories,
)

# Each item, record or transformed sample is work in Python, so batches of them are kept short
# enough for all workers to get one and for the progress to move.
_MOST_ITEMS = 256
_MOST_COMPARED = 64


def pack_dataset(config: Path, name: str | None, target: PackOutput, freeze: bool) -> SourceSummary:
    datasets = load([config], serving=False).datasets
    if name is None and len(datasets) > 1:
        raise ConfigError(
            f"{printable(config)} has the datasets {listing(datasets)}; pick one with --dataset"
        )
    chosen = dataset_named(datasets, name)
    if chosen.batch_transform:
        raise ConfigError(
            f"{chosen.name}: the results of a batch_transform are no samples; remove it"
        )
    planned = plan_dataset(describe_dataset(chosen), target.memory)
    target.protect(file.name for file in planned.catalog.items.versions)
    wanted = sum(cost.wanted for cost in planned.costs)
    read = math.ceil(wanted / planned.catalog.samples)
    one_by_one = chosen.transform or chosen.config.has_records or chosen.config.sample == "item"
    most = _MOST_ITEMS if one_by_one else sys.maxsize
    block = sum(blocks.largest for blocks in planned.blocks.values())
    memory = budget(block, read * min(batch_rows(read), most), target.memory)
    with (
        open_privately(chosen, server_settings({"memory": memory}, serving=False)) as dataset,
        target.writer(len(dataset)) as writer,
    ):
        for field, info in dataset.fields.items():
            if info.width is not None:
                raise ConfigError(
                    f"{chosen.name}: {quoted(field)} is part of a batch's CSR arrays, which cannot "
                    "be stacked; remove sparse to pack dense rows"
                )
            if None in info.shape:
                raise ConfigError(
                    f"{chosen.name}: the samples of {quoted(field)} differ in shape, so they "
                    "cannot be stacked; give them one shape with crop or select, or leave it out"
                )
        width = sample_bytes(dataset)
        coded = {
            field: info.categories for field, info in dataset.fields.items() if info.categories
        }
        target.expect(len(dataset) * width)
        size = min(batch_rows(max(read, width)), most)
        if (chosen.transform or chosen.config.crop) and not freeze:
            _refuse_random(chosen.name, dataset, size)
        for batch in h5feed.Loader(dataset, size, rank=0, world_size=1):
            written, columns = len(writer), flattened(batch)
            for field, categories in coded.items():
                if ((columns[field] < -1) | (columns[field] >= len(categories))).any():
                    raise DataError(
                        f"{chosen.name}: {quoted(field)} has values that are no codes of its "
                        f"{len(categories)} categories; have your function give it another name"
                    )
            try:
                writer.extend(columns)
            except ValueError as error:
                raise DataError(f"{chosen.name}: {error}") from None
            target.advance((len(writer) - written) * width)
        for field, categories in coded.items():
            write_categories(writer, field, categories)
    notes = [f"{quoted(field)} has codes, from 0: {listing(coded[field], 5)}" for field in coded]
    before = IN_PLACE
    if wanted and any(cost.total for cost in planned.costs):
        before = decoding(sum(cost.alone for cost in planned.costs), wanted)
    return SourceSummary(f"{before}, from {counted(len(planned.catalog.items), 'item')}", notes)


def _refuse_random(name: str, dataset: h5feed.Dataset, batch_size: int) -> None:
    """Compares some samples of two epochs, since only running a transform shows if it is random."""
    indices = some_of(range(len(dataset)), _MOST_COMPARED)
    first, second = (
        h5feed.Loader(dataset, batch_size, indices=indices, fixed_epoch=epoch, rank=0, world_size=1)
        for epoch in (0, 1)
    )
    with first, second:
        for batch, other in zip(map(flattened, first), map(flattened, second), strict=True):
            for field in batch:
                values, others = np.asarray(batch[field]), np.asarray(other[field])
                if not np.array_equal(values, others, equal_nan=values.dtype.kind in "fc"):
                    raise ConfigError(
                        f"{name}: {quoted(field)} differs from epoch to epoch, and the output "
                        "would hold only the first; move random crops and transforms to the "
                        "config that you train from, or pass --freeze"
                    )
