"""A config's dataset as the source: the samples that a trainer would get, stacked field by field.

Crops and transforms are those of epoch 0 under seed 0.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import h5feed
from h5feed._nesting import flattened
from h5feed_protocol.errors import ConfigError, DataError
from h5feed_protocol.text import counted, listing, printable, quoted, suggestion
from h5feed_server.catalog.build import describe_dataset
from h5feed_server.config.load import load, server_settings
from h5feed_server.config.model import DatasetDefinition
from h5feed_server.opening import open_privately, sample_bytes
from h5feed_server.pack.report import IN_PLACE, SourceSummary, decoding
from h5feed_server.pack.rows import budget
from h5feed_server.pack.target import PackOutput, batch_rows
from h5feed_server.plan.dataset import plan_dataset

# Each item, record or transformed sample is work in Python, so batches of them are kept short
# enough for all workers to get one and for the progress to move.
_MOST_ITEMS = 256


def pack_dataset(config: Path, name: str | None, target: PackOutput) -> SourceSummary:
    chosen = _choose(load([config], serving=False).datasets, name, config)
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
        notes = list(_frozen(chosen))
        for field, info in dataset.fields.items():
            notes += [_codes_note(field, info.categories)] if info.categories else []
        target.expect(len(dataset) * width)
        size = min(batch_rows(max(read, width)), most)
        for batch in h5feed.Loader(dataset, size, rank=0, world_size=1):
            written = len(writer)
            try:
                writer.extend(flattened(batch))
            except ValueError as error:
                raise DataError(f"{chosen.name}: {error}") from None
            target.advance((len(writer) - written) * width)
    before = IN_PLACE
    if wanted and any(cost.total for cost in planned.costs):
        before = decoding(sum(cost.alone for cost in planned.costs), wanted)
    return SourceSummary(f"{before}, from {counted(len(planned.catalog.items), 'item')}", notes)


def _frozen(dataset: DatasetDefinition) -> Iterator[str]:
    """Notes on what a trainer would get anew in each epoch, and the output holds only once."""
    if dataset.config.crop and not dataset.config.crop_stride:
        yield (
            "The random crops are frozen: every epoch of the output has those of seed 0, epoch 0.\n"
            "For new ones, pack without crop, and set it in the config that you train from."
        )
    if dataset.transform:
        yield (
            "The transform is frozen: it ran once a sample, with the rng of seed 0, epoch 0.\n"
            "If it draws from rng, pack without it, and set it in the config that you train from."
        )


def _codes_note(name: str, categories: Iterable[object]) -> str:
    return (
        f"{quoted(name)} is written as codes, without their meanings. From 0 on, they stand for\n"
        f"{listing(categories)}."
    )


def _choose(
    datasets: dict[str, DatasetDefinition], name: str | None, config: Path
) -> DatasetDefinition:
    if name is None and len(datasets) > 1:
        raise ConfigError(
            f"{printable(config)} has the datasets {listing(datasets)}; pick one with --dataset"
        )
    if name is not None and name not in datasets:
        raise ConfigError(
            f"{printable(config)} has no dataset {quoted(name)}; {suggestion(name, datasets)}"
        )
    return datasets[next(iter(datasets)) if name is None else name]
