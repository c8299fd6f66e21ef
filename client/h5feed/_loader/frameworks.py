"""Stand-ins for a DataLoader's samplers, for code that looks for them on `h5feed.torch.Loader`.

To resume within an epoch, Accelerate's `skip_first_batches`, and so Hugging Face's `Trainer`,
builds a DataLoader from the loader's `dataset`, `batch_sampler` and `collate_fn`. That would read
by direct access, with other crops, no `map` and no prefetch. So the batch sampler names no samples
and only moves the loader from step to step, and `collate_fn` gives the loader's batch there.
"""

import sys
import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from h5feed._loader.loader import Loader
from h5feed._order.stepper import Cursor
from h5feed._ranks import world_size_of


class SamplerStandIn:
    """`loader.sampler`. Whoever asked for it owns it."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """This rank's samples in an epoch, as for a `DistributedSampler`."""
        return -(-self._loader._selection.length // world_size_of(self._loader._world_size))

    def set_epoch(self, epoch: int) -> None:
        _restore_lightning_state()
        self._loader.set_epoch(epoch)


class BatchSamplerStandIn:
    """`loader.batch_sampler`, where none was passed. Whoever asked for it owns it."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[list[int]]:
        loader = self._loader
        epoch = loader._next_pass.epoch
        for step in loader._counting().steps(Cursor(epoch)):
            loader._go_to(step.at)
            yield []
        loader._go_to(loader._batching.following(Cursor(epoch)))

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


def collate(loader: Loader, samples: Sequence[object]) -> Any:
    """The batch at the step to which a `BatchSamplerStandIn` has moved the loader."""
    if samples:
        raise ValueError(
            "this loader's collate_fn serves only skip_first_batches, and not under a "
            "batch_sampler; resume with load_state_dict, and give a Trainer ignore_data_skip=True"
        )
    return next(iter(loader))


def _restore_lightning_state() -> None:
    """Where Lightning is the caller, has it hand over any saved state that it still holds.

    It does that only when it first sets its loaders up, which `estimated_stepping_batches` makes it
    do before the checkpoint is read. Its call of `set_epoch` is the next that a loader hears of it.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "on_advance_start":
            getattr(frame.f_locals.get("self"), "_load_combined_loader_states", lambda: None)()
