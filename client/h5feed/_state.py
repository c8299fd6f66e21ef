"""A loader's saved state. Every release must read every format that was ever written here.

A loader writes the first format unless its order is one that the first release did not have.
"""

import base64
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Count, Seed
from h5feed_protocol.order import Plan

NEWEST_FORMAT = 2
LAST_EPOCH = 2**60

_OTHER_CHOICE = (
    "the state was saved with other indices, weights or batch_sampler, or with another subset, "
    "mix, balance, num_samples, bucket_by or partitions; pass the same again"
)


class State(msgspec.Struct, frozen=True):
    """What `Loader.state_dict` saves: a cursor, and all that decides the order of the samples."""

    format: Annotated[int, msgspec.Meta(ge=1)]
    epoch: Annotated[int, msgspec.Meta(ge=0, le=2 * LAST_EPOCH)]
    position: Count
    seed: Seed
    shuffle: bool
    plans: list[Plan]
    """One for each dataset. The first format has only one, as "plan"."""
    choice: str
    """A digest of the arguments that choose the samples, or "batch_sampler"."""
    step_size: Count
    """Under `bucket_by`, the samples of all ranks in a step, and else 0."""

    def saved(self) -> dict[str, Any]:
        plans = [
            {
                "samples": p.samples,
                "groups": base64.b64encode(p.groups).decode(),
                "window": p.window,
            }
            for p in self.plans
        ]
        saved = msgspec.structs.asdict(self) | {"plans": plans}
        if self.format == 1:
            del saved["plans"], saved["choice"], saved["step_size"]
            saved |= {"plan": plans[0], "choice": self.choice}
        return saved


def restored(saved: Mapping[str, Any], own: State, length: int | None) -> State:
    """The saved state, if it suits the loader whose state is `own` and whose epoch has `length`."""
    state = _parsed(saved)
    if (state.format, len(state.plans)) != (own.format, len(own.plans)):
        raise StateError(_OTHER_CHOICE)
    for plan, own_plan in zip(state.plans, own.plans, strict=True):
        if plan.samples != own_plan.samples:
            raise StateError(
                f"the state is for {plan.samples} samples, and this dataset has "
                f"{own_plan.samples}; resume on the same data, or start an epoch with set_epoch"
            )
    if state.choice != own.choice or bool(state.step_size) != bool(own.step_size):
        raise StateError(_OTHER_CHOICE)
    if state.shuffle != own.shuffle:
        raise StateError(f"the state was saved with shuffle={state.shuffle}; pass the same again")
    if length is not None and state.position > length:
        raise StateError(f"the state's position lies past the epoch's {length} samples")
    return state


def check_step_size(saved: int, own: int, epoch: int) -> None:
    """Buckets are cut for one size of step, so an epoch must end at the size it began with."""
    if saved != own:
        raise StateError(
            f"under bucket_by, the state's epoch was cut for batch_size * world_size = {saved}, "
            f"and this loader has {own}; resume at {saved}, or leave the state out and begin the "
            f"next epoch with set_epoch({epoch + 1})"
        )


def _parsed(saved: Mapping[str, Any]) -> State:
    format = saved.get("format") if isinstance(saved, Mapping) else None
    if isinstance(format, int) and format > NEWEST_FORMAT:
        raise StateError(
            f"the state has format {format}, and this h5feed reads up to {NEWEST_FORMAT}; "
            "upgrade it"
        )
    try:
        if isinstance(format, int) and format == 1:
            if "plan" not in saved:
                raise ValueError("it has no plan")
            saved = {**saved, "plans": [saved["plan"]], "step_size": 0}
        state = msgspec.convert(saved, State)
        for plan, given in zip(state.plans, saved["plans"], strict=True):
            if missing := set(Plan.__struct_fields__) - set(given):
                raise ValueError(f"its plan has no {min(missing)}")
            plan.sizes()
        if state.seed >> 64:
            raise ValueError("its seed is too large")
    # msgspec takes whatever can be indexed for a mapping, and passes on what that raises.
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise StateError(
            f"this is not a loader's state: {str(error)[:200]}; pass what state_dict() gave"
        ) from None
    return state
