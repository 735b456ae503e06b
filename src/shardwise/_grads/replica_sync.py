"""Averages the gradients that no sharded optimizer holds, and broadcasts the buffers that changed.

Each rank lists what is due, and a checksum of the list rides on an exchange that takes place
anyway: a reduction's summary, or the sync point of a step. So all ranks learn together whether
anything is due, and if not, nothing is sent. If the lists are equal, the values follow at once.
Otherwise the ranks first agree on the union.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.replicated import average_sparse, average_tensors_, broadcast_tensors
from shardwise._comm.sync import fingerprint, gather_objects, sync_ranks
from shardwise._grads import stock_hooks
from shardwise._grads.calls import Participants
from shardwise._grads.reducer import Reducer, due_in_replicas
from shardwise._grads.replica import Due, Fact, Key, Replica, form_of, mark_equal
from shardwise._grads.stage_choice import live_ddp
from shardwise._params.validation import can_be_copied
from shardwise._utils.modules import IGNORE_LIST, Ignored, holders_of

_FIX = (
    "To give every rank rank 0's, as DistributedDataParallel does, pass module=model to the "
    f"optimizer. If it is each rank's own, list it in model.{IGNORE_LIST} before you build the "
    "optimizer."
)


class ReplicaSync:
    """One sync of the replicas of all the optimizers on a process group."""

    def __init__(
        self, group: Group, reducers: Mapping[int, Reducer], due: Due, after_backward: bool
    ) -> None:
        self._group, self._reducers, self._after_backward = group, reducers, after_backward
        self._new, self._params, self._buffers = due.new, due.params, due.buffers

    @torch.no_grad()
    @torch.inference_mode(False)
    def run(self, is_agreed: bool, participants: Participants, idle: Collection[int] = ()) -> None:
        """Average the gradients and broadcast the buffers that are due on any rank. Collective.

        Args:
            is_agreed: Whether the checksums of all ranks' lists are equal.
            participants: The ranks that contribute.
            idle: Optimizers that the pass did not reach. Their models may yet need their buffers
                for a backward pass.
        """
        if self._params and not self._after_backward:
            stock_hooks.require_clips_seen()
        is_agreed = is_agreed and not participants.is_any_joined
        if self._new or not is_agreed:
            is_agreed = self._compare_new(is_agreed)
        is_sparse = {key: form_of(param.grad)[-1] for key, param in self._params.items()}
        if not is_agreed:
            is_sparse = self._take_union(participants.is_joined)
        self._average(is_sparse, participants.divisor, participants.is_joined)
        idle = set(idle) - {optimizer_id for optimizer_id, _ in self._params}
        buffers = [buffer for key, buffer in self._buffers.items() if key[0] not in idle]
        broadcast_tensors(self._group, buffers, participants.buffer_source)
        for buffer in buffers:
            mark_equal(buffer)

    def _compare_new(self, is_agreed: bool) -> bool:
        """Compare the replicas that are new, and tell whether the ranks' lists are then equal."""
        new = self._new if is_agreed else _union(gather_objects(self._group, self._new))
        if not new:
            return False
        for optimizer_id in new:
            self._reducers[optimizer_id].choice.decide()
            _compare(self._group, self._reducers[optimizer_id])
        due = due_in_replicas(self._reducers, self._after_backward)
        self._params, self._buffers = due.params, due.buffers
        return not sync_ranks(self._group, "replicas", due=due.checksum).differs("due")

    def _take_union(self, is_joined: bool) -> dict[Key, bool]:
        """Extend this rank's list to what is due on any rank, and has one shape on all.

        Returns, for each gradient, whether it is sparse on all ranks.
        """
        everyone = gather_objects(self._group, (list(self._params), list(self._buffers)))
        params: dict[Key, Tensor] = {}
        buffers: dict[Key, Tensor] = {}
        for optimizer_id, reducer in self._reducers.items():
            params |= {(optimizer_id, name): param for name, param in reducer.replica.parameters()}
            buffers |= {(optimizer_id, name): buffer for name, buffer in reducer.replica.buffers}
        param_keys, buffer_keys = (_union(lists) for lists in zip(*everyone, strict=True))
        grads = {key: None if is_joined else params[key].grad for key in params.keys() & param_keys}
        own = (
            {key: form_of(params[key])[:2] for key in grads}
            | {key: form_of(buffers[key]) for key in buffers.keys() & buffer_keys},
            {key: grad.is_sparse for key, grad in grads.items() if grad is not None},
        )
        kinds, layouts = zip(*gather_objects(self._group, own), strict=True)
        # The others are left alone, such as a cache that has the length of each rank's batch.
        common = {key for key in own[0] if all(each.get(key) == own[0][key] for each in kinds)}
        for key in self._buffers.keys() - common:
            mark_equal(self._buffers[key])
        have_grads = {key for each in layouts for key in each}
        self._params = {key: params[key] for key in param_keys if key in common & have_grads}
        self._buffers = {key: buffers[key] for key in buffer_keys if key in common}
        return {key: all(each.get(key, True) for each in layouts) for key in self._params}

    def _average(self, is_sparse: Mapping[Key, bool], ranks: int, is_joined: bool) -> None:
        dense = []
        for key, param in self._params.items():
            grad = None if is_joined else param.grad
            if is_sparse[key]:
                param.grad = average_sparse(self._group, grad, param, ranks)
            elif grad is None or grad.is_sparse:
                dense.append(torch.zeros_like(param) if grad is None else grad.to_dense())
                param.grad = dense[-1]
            else:
                dense.append(grad.detach())
        average_tensors_(self._group, dense, ranks)
        averaged = set(map(id, self._params.values()))
        if not averaged:
            return
        for reducer in self._reducers.values():
            for name, param in reducer.replica.parameters():
                if id(param) in averaged and param.grad is not None:
                    reducer.replica.mark_averaged(name, param.grad)


def copy_parameters(group: Group, replica: Replica, source: int) -> None:
    """Broadcast the trainable parameters at the end of Join, as joined ranks stepped none."""
    params = [param for param in replica.trainable().values() if can_be_copied(param)]
    broadcast_tensors(group, params, source)


def _union(lists: Any) -> list[Any]:
    return sorted({item for each in lists for item in each})


def _compare(group: Group, reducer: Reducer) -> None:
    """Check that the ranks' models are equal, once DDP is known to be absent. Collective."""
    replica, parameters = reducer.replica, reducer.parameters
    holders = [module for module, _ in holders_of(parameters.params, with_frozen=False)]
    ignored = Ignored([*holders, *replica.modules().values()])
    replica.follow(ignored, live_ddp())
    late = [name for name in replica.copied if replica.is_ignored(name)]
    for index, param in enumerate(parameters.params):
        if param in ignored and index not in parameters.ignored:
            late.append(parameters.label(index))
    facts = replica.facts()
    everyone = [(late, facts)]
    if sync_ranks(group, "a new replica", facts=fingerprint([late, facts])).differs("facts"):
        everyone = gather_objects(group, (late, facts))
    if late := _union(each for each, _ in everyone):
        replica.refusal = (
            f"{IGNORE_LIST} was set after the optimizer was built, which has given every rank rank "
            f"0's values of {late[0]}. Set that list first."
        )
    for name in _union(each for _, each in everyone):
        theirs = [each.get(name) for _, each in everyone]
        replica.refusal = replica.refusal or _difference(replica, name, theirs)
    replica.end_comparison()


def _difference(replica: Replica, name: str, facts: list[Fact | None]) -> str | None:
    """Return the error for a tensor that differs between the ranks, or None if it may."""
    present = [fact for fact in facts if fact is not None]
    first = present[0]
    if len(present) < len(facts):
        is_required = any(fact.is_required for fact in present)
        return f"Only some ranks have {name}. {_FIX}" if is_required else None
    if name.rpartition(".")[0] in replica.ambiguous:
        return (
            f"Several modules of one form hold the optimizer's parameters, and the ranks cannot "
            f"tell whose {name} is whose. Pass module=model, or an nn.ModuleList of them all."
        )
    if all(fact[:2] == first[:2] for fact in present):
        return None
    if first.is_buffer and all(fact.first_checksum == first.first_checksum for fact in present):
        if all(fact.kind == first.kind for fact in present):
            replica.buffers.always_due.add(name)
        return None
    return (
        f"The ranks have different values of {name}, which the optimizer does not hold, so they "
        f"would train different models. {_FIX}"
    )
