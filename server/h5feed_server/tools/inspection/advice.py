"""Says in plain words what the figures mean, and what to change."""

from collections.abc import Iterator

from h5feed_protocol import host
from h5feed_protocol.text import listing, size
from h5feed_server.config.sizes import setting
from h5feed_server.index.model import Route
from h5feed_server.plan.cost import CHEAP
from h5feed_server.plan.dataset import DatasetPlan
from h5feed_server.plan.shuffle import GOOD_MIX, disk_for, memory_for, remedy
from h5feed_server.store.mounts import any_on_a_mount
from h5feed_server.tools.inspection.figures import DatasetFigures, PlanningLimits, times

_BATCH, _BATCHES = 32, 4
_LOOSE = 1.1
"""Needs are multiplied by this, since HDF5's own caches take a little of `memory` too."""
_MANY_ITEMS, _SMALL_SAMPLE = 100_000, 1 << 20
_WORTH_PACKING = 1 << 30
_SMALL_READ, _SOON_READ = 32 << 10, 64 << 20
"""Reads below the first size are small, and data below the second is soon in the page cache."""


def advice_on(planned: DatasetPlan, figures: DatasetFigures, limits: PlanningLimits) -> list[str]:
    said = [
        *limits.warnings,
        *planned.catalog.warnings,
        *_on_mixing(planned, figures),
        *_on_memory(planned, figures, limits),
        *_on_small_reads(planned, figures, limits),
        *_on_remote_values(planned, figures, limits),
        *_on_storage(figures),
    ]
    return [f"{advice[0].upper()}{advice[1:]}." for advice in said]


def _on_mixing(planned: DatasetPlan, figures: DatasetFigures) -> Iterator[str]:
    plan, needs = figures.plan, figures.memory
    if planned.mixing and not figures.estimated:
        yield planned.mixing.removeprefix(f"{planned.catalog.name}: ")
    elif plan.kind == "windows" and plan.groups_per_window < min(GOOD_MIX, plan.groups):
        group = (needs.window + needs.window_on_disk) // plan.groups_per_window
        enough = group * min(GOOD_MIX, plan.groups)
        yield (
            "the chunks allow only a poor shuffle, which harms training if the data is sorted; "
            + remedy(enough, needs.whole_sample, needs.cache)
        )
    elif plan.kind == "windows" and figures.decoded_per_byte > CHEAP:
        yield (
            f"read one by one, samples would decode {times(figures.decoded_per_byte)} their bytes, "
            "so h5feed mixes them within windows and decodes each chunk once an epoch; "
            f'for a full shuffle in no memory, set shuffle_plan = "full" and a cache_dir '
            f"with {disk_for(needs.cache)} free, or rewrite the data with `h5feed pack`"
        )
    elif plan.decoded_per_byte > CHEAP and figures.decoded_bytes > _WORTH_PACKING:
        yield (
            f"the chunks hold {times(plan.decoded_per_byte)} the bytes that are wanted, and all "
            "of them must be decoded; `h5feed pack` would store the data in better ones"
        )


def _on_memory(
    planned: DatasetPlan, figures: DatasetFigures, limits: PlanningLimits
) -> Iterator[str]:
    needs, memory = figures.memory, limits.budget.total
    remote = planned.catalog.items.is_remote
    work = "fetches" if remote else "decodes" if figures.decoded_bytes else "reads"
    enough = int((needs.window + _BATCHES * needs.whole_sample * _batch(figures)) * _LOOSE)
    if figures.plan.kind == "cached" and needs.window * _LOOSE > memory:
        yield (
            f"a full shuffle takes {size(needs.window)}, but memory is {size(memory)}, so each "
            f"server first {work} all of it into a temporary file; to do that only once, set "
            f"{_room_on_disk(needs.window, limits)}, or to do without, memory = {setting(enough)}"
        )
    elif (needs.window + needs.whole_sample) * _LOOSE > memory:
        what = f"a shuffle window takes {size(needs.window)} and " if needs.window else ""
        others = f", or {_room_on_disk(needs.window, limits)}, or lower shuffle_buffer"
        yield (
            f"{what}a sample takes {size(needs.whole_sample)}, but memory is {size(memory)}, "
            f"which is too little for a loader; set memory = {setting(enough)}"
            + (others if needs.window else "")
        )
    elif needs.whole_sample * _BATCH * _BATCHES > memory:
        most = max(memory // (needs.whole_sample * _BATCHES), 1)
        yield f"samples are large: with {size(memory)} of memory, keep batches to about {most}"
    elif needs.cache * _LOOSE <= memory:
        return
    elif limits.disk and needs.disk > limits.disk.size:
        yield (
            f"the data, {size(needs.disk)}, does not fit in the {size(limits.disk.size)} of "
            f"cache_dir, so every epoch {work} the rest; set {_room_on_disk(needs.disk, limits)}"
        )
    elif not limits.disk and (remote or figures.decoded_bytes):
        yield (
            f"the {'decoded ' if figures.decoded_bytes else ''}data, {size(needs.cache)}, does not "
            f"fit in {size(memory)} of memory, so every epoch {work} it; with memory = "
            f"{memory_for(needs.cache, needs.whole_sample)}, or "
            f"{_room_on_disk(needs.cache, limits)}, only the first would"
        )


def _room_on_disk(blocks: int, limits: PlanningLimits) -> str:
    if limits.disk:
        return f"cache_size = {setting(int(blocks * _LOOSE))} on a disk that has the room"
    return f"a cache_dir with {disk_for(blocks)} free"


def _on_small_reads(
    planned: DatasetPlan, figures: DatasetFigures, limits: PlanningLimits
) -> Iterator[str]:
    """A full permutation of small samples is quick only from a cache: the kernel's, or h5feed's."""
    catalog, needs, memory = planned.catalog, figures.memory, limits.budget.total
    read = needs.whole_sample * figures.plan.decoded_per_byte
    if figures.plan.kind != "full" or read >= _SMALL_READ:
        return
    files = catalog.items.versions
    scale = figures.files / len(files) if figures.estimated else 1
    stored = min(sum(file.size for file in files) * scale, figures.epoch_bytes)
    room = max(memory / _LOOSE, limits.disk.size if limits.disk else 0)
    kept = 0 < needs.cache <= room
    if stored > host.usable_memory() and not 0 < needs.cache <= memory / _LOOSE:
        where = "files that are larger than this host's memory"
    elif stored > _SOON_READ and not kept and catalog.items.is_remote:
        where = "a URL"
    elif stored > _SOON_READ and not kept and any_on_a_mount(files):
        where = "a mount"
    else:
        return
    window = min(catalog.config.buffer_size, figures.epoch_bytes)
    smaller = f" and shuffle_buffer = {setting(memory // 4)}" if 2 * window > memory else ""
    yield (
        f"samples of {size(needs.whole_sample)} are read one by one from {where}, so small random "
        f'reads will limit the rate; set shuffle_plan = "blocks"{smaller}, so that storage sees '
        "only large ones"
    )


def _on_remote_values(
    planned: DatasetPlan, figures: DatasetFigures, limits: PlanningLimits
) -> Iterator[str]:
    """Variable-length values, such as JPEG files, have no blocks for `memory` to keep."""
    stored = figures.memory.variable * figures.samples
    if planned.catalog.items.is_remote and stored > _SOON_READ and not limits.disk:
        yield (
            f"the variable-length values, about {size(stored)}, are fetched from the URL whenever "
            f"they are read; to fetch them once, set a cache_dir with {disk_for(stored)} free"
        )


def _batch(figures: DatasetFigures) -> int:
    return max(min(_BATCH, (1 << 30) // max(figures.memory.whole_sample, 1)), 1)


def _on_storage(figures: DatasetFigures) -> Iterator[str]:
    slow = [field.name for field in figures.fields if Route.LIBRARY.value in field.read_paths]
    slow = [name for name in slow if name not in figures.images]  # Decoding costs far more.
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
