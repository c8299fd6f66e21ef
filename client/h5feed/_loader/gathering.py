"""Tells Accelerate where an unshuffled pass ends, and how many samples of its last step are real.

`gather_for_metrics`, `accumulate` and Hugging Face's `Trainer` ask the loader that is being
iterated. Accelerate has no public way to become that loader, so this does what its own loaders do.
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
        self.end = weakref.finalize(owner, accelerate_state()._remove_dataloader, self)


def announce(gathered: GatheredPass | None) -> None:
    """Has a batch's pass take over from earlier ones, which may have been left before their end."""
    if (state := accelerate_state()) and gathered:
        state._remove_dataloader(gathered)
        state._add_dataloader(gathered)
    elif state:
        loaders = state.dataloader_references
        state.dataloader_references = [own for own in loaders if not isinstance(own, GatheredPass)]
