"""A loader's saved state. Every release must read every format that was ever written here."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Count, Seed
from h5feed_protocol.order import Plan

FORMAT = 1
LAST_EPOCH = 2**60


class State(msgspec.Struct, frozen=True):
    """What `Loader.state_dict` saves: a cursor, and all that decides the order of the samples."""

    format: Annotated[int, msgspec.Meta(ge=1)]
    epoch: Annotated[int, msgspec.Meta(ge=0, le=2 * LAST_EPOCH)]
    position: Count
    seed: Seed
    shuffle: bool
    plan: Plan
    choice: str
    """A digest of `indices` and `weights`, or "batch_sampler"."""

    def saved(self) -> dict[str, Any]:
        groups = base64.b64encode(self.plan.groups).decode()
        plan = {"samples": self.plan.samples, "groups": groups, "window": self.plan.window}
        return msgspec.structs.asdict(self) | {"plan": plan}


def restored(saved: Mapping[str, Any], own: State, length: int | None) -> State:
    """The saved state, if it suits the loader whose state is `own` and whose epoch has `length`."""
    format = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(format, int) and format > FORMAT:
        raise StateError(
            f"the state has format {format}, and this h5feed reads up to {FORMAT}; upgrade it"
        )
    try:
        state = msgspec.convert(saved, State)
        if missing := set(Plan.__struct_fields__) - set(saved["plan"]):
            raise ValueError(f"its plan has no {min(missing)}")
        state.plan.sizes()
        if state.seed >> 64:
            raise ValueError("its seed is too large")
    # msgspec takes whatever can be indexed for a mapping, and passes on what that raises.
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise StateError(
            f"this is not a loader's state: {str(error)[:200]}; pass what state_dict() gave"
        ) from None
    if state.plan.samples != own.plan.samples:
        raise StateError(
            f"the state is for {state.plan.samples} samples, and this dataset has "
            f"{own.plan.samples}; resume on the same data, or start an epoch with set_epoch"
        )
    if state.choice != own.choice:
        raise StateError(
            "the state was saved with other indices, weights or batch_sampler; pass the same again"
        )
    if state.shuffle != own.shuffle:
        raise StateError(f"the state was saved with shuffle={state.shuffle}; pass the same again")
    if length is not None and state.position > length:
        raise StateError(f"the state's position lies past the epoch's {length} samples")
    return state
