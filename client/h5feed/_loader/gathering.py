"""Tells Accelerate how many samples of a padded last step are real, so that it drops the others.

`gather_for_metrics`, which Hugging Face's `Trainer` calls, asks the loader that is being iterated.
Accelerate has no public way to become that loader, so this does what its own loaders do.
"""

import sys
import weakref
from typing import Any


def accelerate_state() -> Any:
    """Its `GradientState`, if this process has made an `Accelerator`."""
    state = getattr(sys.modules.get("accelerate.state"), "GradientState", None)
    return state() if state and state._shared_state else None


class GatheredPass:
    """Stands for the loader from the first batch of a pass until `end`, or its owner's."""

    def __init__(self, owner: object) -> None:
        self.end_of_dataloader, self.remainder = False, 0
        state = accelerate_state()
        state._add_dataloader(self)
        self.end = weakref.finalize(owner, _remove, state, self)


def _remove(state: Any, gathered: GatheredPass) -> None:
    if state._shared_state:
        state._remove_dataloader(gathered)
