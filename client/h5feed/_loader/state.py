"""A loader's saved state. One format is written, and earlier ones are migrated when read."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from h5feed_protocol.errors import StateError
from h5feed_protocol.messages import Count, DataIdentity, Seed
from h5feed_protocol.order import Plan

FORMAT = 3
LAST_EPOCH = 2**60

_OTHER_CHOICE = (
    "the state was saved with other indices, weights or batch_sampler, or with another subset, "
    "mix, zip, balance, num_samples, bucket_by, max_size or partitions; pass the same again"
)


class State(msgspec.Struct, frozen=True):
    """What `Loader.state_dict` saves: a cursor, and all that decides the order of the samples."""

    format: Annotated[int, msgspec.Meta(ge=FORMAT)]
    epoch: Annotated[int, msgspec.Meta(ge=0, le=2 * LAST_EPOCH)]
    position: Count
    seed: Seed
    shuffle: bool
    plans: list[Plan]
    """One for each dataset."""
    choice: str
    """A digest of the arguments that choose the samples, or "batch_sampler"."""
    step_size: Count
    """Under `bucket_by` or `max_size`, the samples of all ranks in a step, and else 0."""
    world_size: Count
    """0 except under `max_size`."""
    data: list[DataIdentity] | None
    """One for each part of each dataset. The earlier formats did not know their data."""

    def saved(self) -> dict[str, Any]:
        plans = [
            msgspec.structs.asdict(plan) | {"groups": base64.b64encode(plan.groups).decode()}
            for plan in self.plans
        ]
        return msgspec.structs.asdict(self) | {
            "plans": plans,
            "data": msgspec.to_builtins(self.data),
        }


def restored(saved: Mapping[str, Any], own: State, length: int | None, strict: bool) -> State:
    """The saved state, if it suits the loader whose state is `own` and whose epoch has `length`."""
    state = _parsed(saved)
    if len(state.plans) != len(own.plans) or bool(state.step_size) != bool(own.step_size):
        raise StateError(_OTHER_CHOICE)
    for plan, own_plan in zip(state.plans, own.plans, strict=True):
        if plan.samples != own_plan.samples:
            raise StateError(
                f"the state is for {plan.samples} samples, and this dataset has "
                f"{own_plan.samples}; resume on the same data, or start an epoch with set_epoch"
            )
    if strict and state.data and own.data and not is_same_data(state.data, own.data):
        raise StateError(
            "the state was saved on other files, or on these in another order, so samples would "
            "repeat or be missed; resume on the same data, start an epoch with set_epoch, or pass "
            "strict=False if the samples are the same"
        )
    # Other data has other labels and lengths, which the digest covers.
    if state.choice != own.choice and (strict or _kind_of(state.choice) != _kind_of(own.choice)):
        raise StateError(_OTHER_CHOICE)
    if state.shuffle != own.shuffle:
        raise StateError(f"the state was saved with shuffle={state.shuffle}; pass the same again")
    if length is not None and state.position > length:
        raise StateError(f"the state's position lies past the epoch's {length} samples")
    return state


def check_cut(saved: tuple[int, int], own: tuple[int, int], epoch: int) -> None:
    """Takes a `step_size` and a `world_size`. An epoch must end with those that it was cut for."""
    if saved == own:
        return
    if saved[1]:
        what = f"max_size, the state's epoch was cut for world_size = {saved[1]}"
        remedy = "and for its batch_size; resume with both"
    else:
        what = f"bucket_by, the state's epoch was cut for batch_size * world_size = {saved[0]}"
        remedy = f"and this loader has {own[0]}; resume at {saved[0]}"
    raise StateError(
        f"under {what}, {remedy}, or leave the state out and begin the next epoch with "
        f"set_epoch({epoch + 1})"
    )


def _kind_of(choice: str) -> tuple[bool, bool, str]:
    """What no data can change: whether samples are chosen, by a sampler, and the partitions."""
    digest, _, partitions = choice.partition("/")
    return bool(digest), digest.startswith("batch_sampler"), partitions


def is_same_data(saved: list[DataIdentity], own: list[DataIdentity]) -> bool:
    """A service gives a copy another tag, so for a remote file its name and size must do."""
    return len(saved) == len(own) and all(
        old.layout == new.layout
        and (old.content == new.content or ((old.remote or new.remote) and old.names == new.names))
        for old, new in zip(saved, own, strict=True)
    )


def _migrated(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    format = saved.get("format")
    if type(format) is not int:
        return saved
    if format > FORMAT:
        raise StateError(
            f"the state has format {format}, and this h5feed reads up to {FORMAT}; upgrade it"
        )
    if format == 1:
        if "plan" not in saved:
            raise ValueError("it has no plan")
        saved = {**saved, "plans": [saved["plan"]], "step_size": 0}
    return {**saved, "format": 3, "world_size": 0, "data": None} if format in (1, 2) else saved


def _parsed(saved: Mapping[str, Any]) -> State:
    try:
        saved = _migrated(saved) if isinstance(saved, Mapping) else saved
        state = msgspec.convert(saved, State)
        for plan, given in zip(state.plans, saved["plans"], strict=True):
            if missing := set(Plan.__struct_fields__) - set(given):
                raise ValueError(f"its plan has no {min(missing)}")
            plan.sizes()
        if state.seed >> 64:
            raise ValueError("its seed is too large")
    except StateError:
        raise
    # msgspec takes whatever can be indexed for a mapping, and passes on what that raises.
    except (ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise StateError(
            f"this is not a loader's state: {str(error)[:200]}; pass what state_dict() gave"
        ) from None
    return state
