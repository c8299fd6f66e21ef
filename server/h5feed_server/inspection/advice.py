"""Says in plain words what the figures mean, and what to change."""

from collections.abc import Iterator

from h5feed_protocol.text import listing, size
from h5feed_server.config.sizes import setting
from h5feed_server.index.model import Route
from h5feed_server.inspection.figures import DatasetFigures, times
from h5feed_server.plan.cost import CHEAP
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.shuffle import GOOD_MIX, memory_for, remedy

_BATCH, _BATCHES = 32, 4
_LOOSE = 1.1
"""Needs are multiplied by this, since HDF5's own caches take a little of `memory` too."""
_MANY_ITEMS, _SMALL_SAMPLE = 100_000, 1 << 20
_WORTH_PACKING = 1 << 30


def advice_on(planned: DatasetPlan, figures: DatasetFigures, memory: int) -> list[str]:
    said = [
        *planned.catalog.warnings,
        *_on_mixing(planned, figures),
        *_on_memory(figures, memory),
        *_on_storage(figures),
    ]
    return [f"{one[0].upper()}{one[1:]}." for one in said]


def _on_mixing(planned: DatasetPlan, figures: DatasetFigures) -> Iterator[str]:
    plan = figures.plan
    if planned.mixing and not figures.estimated:
        yield planned.mixing.removeprefix(f"{planned.catalog.name}: ")
    elif plan.kind == "windows" and plan.groups_per_window < min(GOOD_MIX, plan.groups):
        enough = figures.memory.window // plan.groups_per_window * min(GOOD_MIX, plan.groups)
        yield (
            "the chunks allow only a poor shuffle, which harms training if the data is sorted; "
            + remedy(enough, figures.memory.whole_sample, figures.memory.cache)
        )
    elif plan.kind == "windows":
        yield (
            f"read one by one, samples would decode {times(figures.decoded_per_byte)} their bytes, "
            "so h5feed mixes them within windows and decodes each chunk once an epoch, on every "
            "host; `h5feed pack` would allow a full shuffle in no memory"
        )
    elif plan.decoded_per_byte > CHEAP and figures.memory.cache > _WORTH_PACKING:
        yield (
            f"the chunks hold {times(plan.decoded_per_byte)} the bytes that are wanted, and all "
            "of them must be decoded; `h5feed pack` would store the data in better ones"
        )


def _on_memory(figures: DatasetFigures, memory: int) -> Iterator[str]:
    needs = figures.memory
    if (needs.window + needs.whole_sample) * _LOOSE > memory:
        what = f"a shuffle window takes {size(needs.window)} and " if needs.window else ""
        enough = int((needs.window + _BATCHES * needs.whole_sample * _batch(figures)) * _LOOSE)
        yield (
            f"{what}a sample takes {size(needs.whole_sample)}, but memory is {size(memory)}, "
            f"which is too little for a loader; set memory = {setting(enough)}"
            + (", or lower shuffle_buffer" if needs.window else "")
        )
    elif needs.whole_sample * _BATCH * _BATCHES > memory:
        most = max(memory // (needs.whole_sample * _BATCHES), 1)
        yield f"samples are large: with {size(memory)} of memory, keep batches to about {most}"
    elif needs.cache * _LOOSE > memory:
        yield (
            f"the decoded data, {size(needs.cache)}, does not fit in {size(memory)} of memory, so "
            f"every epoch decodes; with memory = {memory_for(needs.cache, needs.whole_sample)} "
            "only the first would"
        )


def _batch(figures: DatasetFigures) -> int:
    return max(min(_BATCH, (1 << 30) // max(figures.memory.whole_sample, 1)), 1)


def _on_storage(figures: DatasetFigures) -> Iterator[str]:
    slow = [field.name for field in figures.fields if Route.LIBRARY.value in field.read_paths]
    if slow and figures.samples > 10_000:
        yield (
            f"h5py reads {listing(slow, 4)}, which is slower than a direct read; leave out what "
            "training does not need"
        )
    many = figures.items >= _MANY_ITEMS and figures.epoch_bytes < figures.items * _SMALL_SAMPLE
    if many:
        yield (
            f"the daemon looks at each of the {figures.items:,} items when it starts; "
            "`h5feed pack` on the config stacks them into arrays, which open at once"
        )
