"""What a rank comes to a meeting for, which call goes first, and what to do if they differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

import torch

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.replicated import broadcast_tensors
from shardwise._comm.sync import SyncPoint, gather_objects, out_of_step
from shardwise._grads import edits
from shardwise._grads.edits import ABSENT, WRITTEN, ZERO, PendingOps
from shardwise._grads.full_grad import Access
from shardwise._grads.member import Reducer
from shardwise._params import hyperparameters

NOT_AVERAGED = (
    "At stage 1 the optimizer expects gradients that are already averaged. Use stage=2 without "
    "DistributedDataParallel to let it average them; or run every trainable parameter under "
    "DistributedDataParallel, wrapped after the last change to requires_grad."
)
_OWN_NORMS = (
    "If a clip did this, its norm counted a gradient that differs between the ranks: one that was "
    "assigned or written and not yet averaged, one of a parameter in "
    "_ddp_params_and_buffers_to_ignore, or one from outside the optimizer's model. Clip with "
    "optimizer.clip_grad_norm, or give the optimizer a module= that holds all that you clip."
)
_EDIT_ALIKE = (
    "so each shard would get another update. Edit param_groups and step schedulers alike on every "
    "rank; give ReduceLROnPlateau a metric that is averaged over the ranks."
)
SCALED_DIFFERENTLY = f"The ranks have scaled gradients by different factors. {_OWN_NORMS}"
DEVICE_HYPERPARAMETERS = f"In step, a tensor in param_groups differs between ranks, {_EDIT_ALIKE}"
READ_TOO_EARLY = (
    "This rank skipped a backward pass that other ranks made, and called full_grad before it took "
    "part in their reduction. What it got lacks that pass. Call optimizer.clip_grad_norm(None) on "
    "every rank first, which brings all up to date."
)
DROPPED = "This optimizer was dropped or closed on another rank. Every rank must keep it."
LAYOUTS = (
    "The ranks' optimizers no longer hold the same parameters. Every rank must make the same "
    "calls to add_param_group, load_state_dict and model.to(...)."
)


class Operation(Enum):
    """A collective operation of the training loop, and its name in errors."""

    NORM = "a gradient norm"
    BACKWARD = "backward"
    STEP = "step"
    PLAIN_STEP = "the step of a plain optimizer on the same model"
    OWN_NORM = "a norm that counts each rank's own parameters"
    CLIP = "clip_grad_norm"
    FULL_GRAD = "full_grad"
    SET_GRAD = "set_full_grad"
    EXPOSE = "_reduce_gradients"
    SCHEME = "step with a new sharding_scheme"
    GATHER = "gathering the weights"
    ADD_GROUP = "add_param_group"
    IDLE = "a forward pass in Join"
    END_JOIN = "the end of Join"


# The argument of a reduction, of which the ranks' highest counts.
WITHOUT_BACKWARD, SCHEDULED, WIDENED = -1, 0, 1
_OPERATIONS = list(Operation)
_FIELDS = [f"{kind}_{part}" for kind in ("backward", "other") for part in ("id", "argument")]


@dataclass(frozen=True)
class Call:
    """An operation of the optimizer with that `optimizer_id` number."""

    operation: Operation
    optimizer_id: int
    argument: float = 0.0


def fields_of(call: Call | None, rank: int) -> dict[str, float | None]:
    """None is a rank that has run out of inputs in Join."""
    fields: dict[str, float | None] = dict.fromkeys([*_FIELDS, "other_operation"])
    fields |= {"joined": None if call else rank, "active_rank": rank if call else None}
    if call is not None:
        kind = "backward" if call.operation is Operation.BACKWARD else "other"
        fields |= {f"{kind}_id": call.optimizer_id, f"{kind}_argument": call.argument}
        if kind == "other":
            fields["other_operation"] = _OPERATIONS.index(call.operation)
    return fields


def first_to_serve(sync_point: SyncPoint) -> Call | None:
    """None if the ranks' calls cannot be reconciled.

    A reduction goes first, and a rank that came for something else takes part in it. That serves a
    rank whose backward pass reached no parameter.
    """
    if sync_point.has("backward_id"):
        operation, kind = Operation.BACKWARD, "backward"
    elif sync_point.differs("other_operation", "other_id", "other_argument"):
        return None
    else:
        operation, kind = _OPERATIONS[int(sync_point.lowest("other_operation"))], "other"
    return Call(
        operation, int(sync_point.lowest(f"{kind}_id")), sync_point.highest(f"{kind}_argument")
    )


def sparse_message(label: str) -> str:
    return (
        f"The gradient of {label} is sparse, and sparse gradients cannot be sharded. Build the "
        "embedding with sparse=False, or give it a plain optimizer of its own."
    )


def mismatch(group: Group, own: Call | None) -> OutOfStepError:
    calls = [pair for pair in enumerate(gather_objects(group, own)) if pair[1] is not None]
    first_rank, first = calls[0]
    rank, other = next(pair for pair in calls if pair[1] != first)
    theirs = other.operation.value
    if other.operation is first.operation and other.optimizer_id != first.optimizer_id:
        theirs += " of another optimizer"
    elif other.operation is first.operation is Operation.STEP:
        return OutOfStepError(
            f"In step, ranks {first_rank} and {rank} have gradients for different parameters, or "
            f"train different ones. {NOT_AVERAGED}"
        )
    elif other.operation is first.operation:
        theirs += " with other arguments"
    return out_of_step((first_rank, first.operation.value), (rank, theirs))


def hyperparameter_mismatch(group: Group, reducer: Reducer, joined: bool) -> OutOfStepError:
    own = None if joined else hyperparameters.read(reducer.parameters)
    (first_rank, first), *others = (
        pair for pair in enumerate(gather_objects(group, own)) if pair[1] is not None
    )
    differences = (
        f"{name} of group {number} is {value} on rank {first_rank} and {theirs.get(name)} on "
        f"rank {rank}"
        for rank, groups in others
        for number, (ours, theirs) in enumerate(zip(first, groups, strict=False))
        for name, value in ours.items()
        if str(value) != str(theirs.get(name))
    )
    first_difference = next(differences, "the ranks have different parameter groups")
    return OutOfStepError(f"In step, {first_difference}, {_EDIT_ALIKE}")


def reconcile_pending_ops(
    group: Group, reducers: Mapping[int, Reducer], lateness: int, joined: bool
) -> None:
    """Ranks that came late to a reduction copy the others' edits. Any other difference raises.

    This waits for the device, and so is for steps that are out of the ordinary.
    """
    own = {
        optimizer_id: reducer.local.shards.ops_on_host()
        for optimizer_id, reducer in reducers.items()
    }
    everyone = gather_objects(group, (lateness, joined, own))
    leader = min(range(group.size), key=lambda rank: everyone[rank][0])
    least, _, agreed = everyone[leader]
    for rank, (late, has_joined, pending_ops) in enumerate(everyone):
        for optimizer_id, reducer in () if has_joined else reducers.items():
            ranks = f"Ranks {leader} and {rank}"
            _require_equal(
                reducer,
                agreed[optimizer_id],
                pending_ops[optimizer_id],
                ranks,
                with_edits=late == least,
            )
    for optimizer_id, reducer in reducers.items():
        reducer.local.copy_pending_ops(agreed[optimizer_id], reducer.has_grad_tensors)
        for index in (index for index, ops in enumerate(agreed[optimizer_id]) if ops is WRITTEN):
            have_written = [
                pending_ops[optimizer_id][index] is WRITTEN for _, _, pending_ops in everyone
            ]
            if not all(have_written):
                _copy_full_grad(group, reducer, index, leader, not have_written[group.rank])


def _copy_full_grad(group: Group, reducer: Reducer, index: int, leader: int, is_late: bool) -> None:
    """Collective. A write cannot be noted, so a rank that missed it takes the result."""
    full_grads, full = reducer.local.full_grads, torch.empty_like(reducer.parameters.params[index])
    if group.rank == leader:
        full.copy_(full_grads.access(index, Access.READ))
    broadcast_tensors(group, [full], leader)
    if is_late:
        full_grads.keep(index, full)


def _require_equal(
    reducer: Reducer,
    ours: Sequence[PendingOps],
    theirs: Sequence[PendingOps],
    ranks: str,
    with_edits: bool,
) -> None:
    for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        have_data = one not in (ABSENT, ZERO) and other not in (ABSENT, ZERO)
        if (have_data and not with_edits) or edits.outline(one) == edits.outline(other):
            continue
        gradient = f"the gradient of {reducer.parameters.label(index)}"
        if WRITTEN in (one, other):
            raise OutOfStepError(
                f"{ranks} have not both written to {gradient}. What the ranks write is averaged, "
                "so every rank must make a write; reads need no company."
            )
        if not have_data:
            raise OutOfStepError(
                f"{ranks} have not both cleared {gradient}. Every rank must run the same number of "
                "backward passes outside no_sync, and the same calls to zero_grad. For uneven "
                "inputs, use torch.distributed.algorithms.Join."
            )
        if str(edits.scale_of(one)) != str(edits.scale_of(other)):
            raise OutOfStepError(
                f"{ranks} have scaled {gradient} by different factors. {_OWN_NORMS}"
            )
        raise OutOfStepError(
            f"{ranks} have clamped {gradient} differently. Clip alike on every rank."
        )
