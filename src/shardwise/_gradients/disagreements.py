"""What to do, or say, when a roll call shows that the ranks differ. All ranks come together."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from shardwise._gradients.ledger import SCALE, STATUS
from shardwise._gradients.roll_call import Call, Operation, OutOfStepError
from shardwise._transport.group import Group, Numbers

if TYPE_CHECKING:
    from shardwise._gradients.sharded import ShardedGradients

NOT_AVERAGED = (
    "At stage 1 the optimizer expects gradients that are already averaged. Use stage=2 without "
    "DistributedDataParallel to let it average them; or run every trainable parameter under "
    "DistributedDataParallel, wrapped after the last change to requires_grad."
)


def dropped() -> OutOfStepError:
    return OutOfStepError(
        "This optimizer was dropped or closed on another rank. Every rank must keep it."
    )


def of_layouts() -> OutOfStepError:
    return OutOfStepError(
        "The ranks' optimizers no longer hold the same parameters. Every rank must make the same "
        "calls to add_param_group, load_state_dict and model.to(...)."
    )


def of_calls(group: Group, own: Call | None) -> OutOfStepError:
    calls = [pair for pair in enumerate(group.gather_objects(own)) if pair[1] is not None]
    if any(call.operation is Operation.NORM for _, call in calls):
        calls = [pair for pair in calls if pair[1].operation is Operation.NORM]
    first_rank, first = calls[0]
    rank, other = next(pair for pair in calls if pair[1] != first)
    if (
        (other.operation, other.serial)
        == (Operation.STEP, first.serial)
        == (
            first.operation,
            other.serial,
        )
    ):
        return OutOfStepError(
            f"In step, ranks {first_rank} and {rank} have gradients for different parameters, or "
            f"train different ones. {NOT_AVERAGED}"
        )
    theirs = other.operation.value
    if other.operation is first.operation:
        theirs += (
            " with other arguments" if other.serial == first.serial else " of another optimizer"
        )
    return OutOfStepError(
        f"The ranks are out of step: rank {first_rank} called {first.operation.value}, but rank "
        f"{rank} called {theirs}. Every rank must make the same collective calls in the same order."
    )


def of_hyperparameters(group: Group, member: "ShardedGradients", joined: bool) -> OutOfStepError:
    own = None if joined else member.parameters.hyperparameters()
    (first_rank, first), *others = (
        pair for pair in enumerate(group.gather_objects(own)) if pair[1] is not None
    )
    differences = (
        f"{name} of group {number} is {value} on rank {first_rank} and {theirs.get(name)} on "
        f"rank {rank}"
        for rank, groups in others
        for number, (ours, theirs) in enumerate(zip(first, groups, strict=False))
        for name, value in ours.items()
        if str(value) != str(theirs.get(name))
    )
    return OutOfStepError(
        f"In step, {next(differences, 'the ranks have different parameter groups')}, so each shard "
        "would get another update. Edit param_groups and step schedulers alike on every rank; give "
        "ReduceLROnPlateau a metric that is averaged over the ranks."
    )


def settle_edits(
    group: Group, members: Mapping[int, "ShardedGradients"], lateness: int, joined: bool
) -> None:
    """Ranks that came late to a reduction copy the others' edits. Any other difference raises."""
    own = {serial: member.local.ledger.edits for serial, member in members.items()}
    everyone = group.gather_objects((lateness, joined, own))
    leader = min(range(group.size), key=lambda rank: everyone[rank][0])
    least, _, agreed = everyone[leader]
    for rank, (late, has_joined, edits) in enumerate(everyone):
        for serial, member in () if has_joined else members.items():
            rows = slice(None) if late == least else slice(STATUS, STATUS + 1)
            _require_equal(member, agreed[serial][rows], edits[serial][rows], leader, rank)
    for serial, member in members.items():
        member.copy_edits(agreed[serial])


def _require_equal(
    member: "ShardedGradients", ours: Numbers, theirs: Numbers, leader: int, rank: int
) -> None:
    differences = np.argwhere((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
    if not len(differences):
        return
    row, index = differences[0]
    start = f"Ranks {leader} and {rank} have"
    gradient = f"the gradient of {member.parameters.label(index)}"
    if row == STATUS:
        raise OutOfStepError(
            f"{start} not both cleared {gradient}. Every rank must run the same number of backward "
            "passes outside no_sync, and the same calls to zero_grad. For uneven inputs, use "
            "torch.distributed.algorithms.Join."
        )
    if row == SCALE:
        raise OutOfStepError(
            f"{start} scaled {gradient} by different factors. If clip_grad_norm_ did this, it was "
            "given a trainable parameter that no sharded optimizer holds, whose gradient nobody "
            "averages. Give that parameter to the optimizer, or freeze it."
        )
    raise OutOfStepError(f"{start} clamped {gradient} differently. Clip alike on every rank.")
