"""What happens when ranks differ at a sync point: a late rank catches up, or all ranks raise.

A steady step never comes here, so this code may gather Python objects and wait for the device.
"""

from collections.abc import Mapping, Sequence

import torch

from shardwise._comm.group import Group, OutOfStepError
from shardwise._comm.replicated import average_tensors_
from shardwise._comm.sync import different_calls, gather_objects
from shardwise._grads.calls import Call, Operation
from shardwise._grads.consistency import EDIT_ALIKE, NOT_AVERAGED, OWN_NORMS, read_hyperparameters
from shardwise._grads.full_grad import Access
from shardwise._grads.reducer import Reducer
from shardwise._grads.shards import ABSENT, WRITTEN, ZERO, PendingOps, outline, scale_of

READ_TOO_EARLY = (
    "This rank skipped a backward pass that other ranks made, and called full_grad before it took "
    "part in their reduction. What it got lacks that pass. Call optimizer.clip_grad_norm(None) on "
    "every rank first, which brings all up to date."
)
READ_WHILE_ACCUMULATING = (
    "Some rank called full_grad on a gradient that no_sync had left unaveraged, while another went "
    "on to its next backward pass. Call it on every rank, or read p.grad, which shows the rank's "
    "own sum as under DDP."
)
DROPPED = "This optimizer was dropped or closed on another rank. Every rank must keep it."
LAYOUTS = (
    "The ranks' optimizers no longer hold the same parameters. Every rank must make the same "
    "calls to add_param_group, load_state_dict and model.to(...)."
)


def call_mismatch(group: Group, own: Call | None) -> OutOfStepError:
    """Return the error for ranks that made different calls. Collective."""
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
    return different_calls((first_rank, first.operation.value), (rank, theirs))


def hyperparameter_mismatch(group: Group, reducer: Reducer, joined: bool) -> OutOfStepError:
    """Return the error that names the first hyperparameter which differs. Collective."""
    own = None if joined else read_hyperparameters(reducer.parameters)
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
    return OutOfStepError(f"In step, {first_difference}, {EDIT_ALIKE}")


def reconcile_pending_ops(
    group: Group, reducers: Mapping[int, Reducer], lateness: int, joined: bool
) -> None:
    """Have ranks that came late to a reduction copy the others' pending ops. Collective.

    The least late rank leads. Ranks that are as punctual as it must have the same ops, or all
    raise.
    """
    own = {optimizer_id: reducer.shards.ops_on_host() for optimizer_id, reducer in reducers.items()}
    everyone = gather_objects(group, (lateness, joined, own))
    leader = min(range(group.size), key=lambda rank: everyone[rank][0])
    least, _, agreed = everyone[leader]
    for rank, (late, has_joined, pending_ops) in enumerate(everyone):
        if has_joined:
            continue
        for optimizer_id, reducer in reducers.items():
            ranks = f"Ranks {leader} and {rank}"
            _require_equal(
                reducer,
                agreed[optimizer_id],
                pending_ops[optimizer_id],
                ranks,
                with_edits=late == least,
            )
    for optimizer_id, reducer in reducers.items():
        reducer.copy_pending_ops(agreed[optimizer_id])
        for index in (index for index, ops in enumerate(agreed[optimizer_id]) if ops is WRITTEN):
            have_written = [
                pending_ops[optimizer_id][index] is WRITTEN for _, _, pending_ops in everyone
            ]
            if not all(have_written):
                _share_write(group, reducer, index, have_written)


def _share_write(group: Group, reducer: Reducer, index: int, have_written: list[bool]) -> None:
    """Give the ranks that missed a write the mean of what the others wrote. Collective.

    The average over all ranks, which follows, is then the average over those that wrote.
    """
    if id(reducer.parameters.params[index]) in reducer.parameters.distributions:
        raise OutOfStepError(
            f"Only some ranks have written to the gradient of {reducer.parameters.label(index)}, "
            "which is a DTensor. Every rank must make the write."
        )
    full, has_written = torch.zeros_like(reducer.parameters.params[index]), have_written[group.rank]
    if has_written:
        full.copy_(reducer.full_grads.access(index, Access.READ))
    average_tensors_(group, [full], sum(have_written))
    if not has_written:
        reducer.full_grads.keep(index, full)


def _require_equal(
    reducer: Reducer,
    ours: Sequence[PendingOps],
    theirs: Sequence[PendingOps],
    ranks: str,
    with_edits: bool,
) -> None:
    """Raise if two ranks' gradients differ in a way that lateness does not explain."""
    for index, (one, other) in enumerate(zip(ours, theirs, strict=True)):
        have_data = one not in (ABSENT, ZERO) and other not in (ABSENT, ZERO)
        if (have_data and not with_edits) or outline(one) == outline(other):
            continue
        gradient = f"the gradient of {reducer.parameters.label(index)}"
        if WRITTEN in (one, other):
            raise OutOfStepError(
                f"{ranks} have not both written to {gradient}. What the ranks write is averaged, "
                "so every rank must make a write; a rank may read alone."
            )
        if not have_data:
            raise OutOfStepError(
                f"{ranks} have not both cleared {gradient}. Every rank must run the same number of "
                "backward passes outside no_sync, and the same calls to zero_grad. For uneven "
                "inputs, use torch.distributed.algorithms.Join."
            )
        if str(scale_of(one)) != str(scale_of(other)):
            raise OutOfStepError(
                f"{ranks} have scaled {gradient} by different factors. {OWN_NORMS}"
            )
        raise OutOfStepError(
            f"{ranks} have clamped {gradient} differently. Clip alike on every rank."
        )
