"""Averages the gradients that no sharded optimizer holds, and broadcasts the buffers that changed.

Each rank lists what is due, and a checksum of the list rides on an exchange that takes place
anyway: a reduction's summary, or the meeting of a step. So if nothing is due, nothing is sent. If
the lists are equal, the values follow at once. Otherwise the ranks first agree on the union.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.replicated import average_sparse, average_tensors_, broadcast_tensors
from shardwise._comm.sync import fingerprint, gather_objects, sync_ranks
from shardwise._grads import stock_hooks
from shardwise._grads.buffers import mark_equal
from shardwise._grads.member import Reducer, live_ddp
from shardwise._grads.replica import Fact, Replica
from shardwise._params.validation import can_be_copied
from shardwise._utils import torch_private
from shardwise._utils.modules import IGNORE_LIST, Ignored, holders_of

# An optimizer's serial number, and a tensor's name.
Key = tuple[int, str]
_FIX = (
    "To give every rank rank 0's, as DistributedDataParallel does, pass module=model to the "
    f"optimizer. If it is each rank's own, list it in model.{IGNORE_LIST} before you build the "
    "optimizer."
)


class ReplicaSync:
    """What is due on this rank, for all the optimizers of a process group."""

    def __init__(self, group: Group, reducers: Mapping[int, Reducer], after_backward: bool) -> None:
        self._group, self._reducers, self._after_backward = group, reducers, after_backward
        self._list()

    def _list(self) -> None:
        self._new: list[int] = []
        self._params: dict[Key, Tensor] = {}
        self._buffers: dict[Key, Tensor] = {}
        # Several optimizers may share a model.
        seen: set[int] = set()
        for optimizer_id, reducer in self._reducers.items():
            replica = reducer.replica
            if not reducer.stands_in_for_ddp or replica.refusal:
                continue
            if self._after_backward and not reducer.is_syncing:
                continue
            self._new += [optimizer_id] * replica.is_new
            due = replica.unaveraged(), replica.buffers.due(self._after_backward)
            for found, tensors in zip((self._params, self._buffers), due, strict=True):
                for name, tensor in tensors.items():
                    if id(tensor) not in seen:
                        seen.add(id(tensor))
                        found[optimizer_id, name] = tensor

    @property
    def checksum(self) -> int:
        """0 if nothing is due. It fits a signed 32-bit number."""
        if not (self._new or self._params or self._buffers):
            return 0
        grads = [(key, _kind(param.grad)) for key, param in self._params.items()]
        buffers = [(key, _kind(buffer)) for key, buffer in self._buffers.items()]
        return 1 + fingerprint([self._new, grads, buffers]) % (2**31 - 1)

    @torch.no_grad()
    @torch.inference_mode(False)
    def run(
        self, is_agreed: bool, ranks: int, source: int, is_joined: bool, idle: Collection[int] = ()
    ) -> None:
        """Collective, if any rank's checksum is not 0.

        Args:
            is_agreed: Whether all checksums are equal.
            ranks: Divides the sum of the gradients.
            source: The rank whose buffers all take.
            is_joined: This rank has run out of inputs in Join, and adds nothing.
            idle: Optimizers that the pass did not reach. Their models may yet need their buffers
                for a backward pass.
        """
        if self._params and not self._after_backward:
            stock_hooks.require_clips_seen()
        if self._new or not is_agreed:
            is_agreed = self._compare_new(is_agreed)
        is_sparse = {key: _kind(param.grad)[-1] for key, param in self._params.items()}
        if not is_agreed:
            is_sparse = self._take_union(is_joined)
        self._average(is_sparse, ranks, is_joined)
        idle = set(idle) - {optimizer_id for optimizer_id, _ in self._params}
        buffers = [
            buffer
            for (optimizer_id, _), buffer in self._buffers.items()
            if optimizer_id not in idle
        ]
        broadcast_tensors(self._group, buffers, source)
        for buffer in buffers:
            mark_equal(buffer)

    def _compare_new(self, is_agreed: bool) -> bool:
        """Gives whether the ranks' lists are equal afterwards."""
        new = self._new if is_agreed else _union(gather_objects(self._group, self._new))
        if not new:
            return False
        for optimizer_id in new:
            self._reducers[optimizer_id].choice.decide()
            _compare(self._group, self._reducers[optimizer_id])
        self._list()
        return not sync_ranks(self._group, "replicas", due=self.checksum).differs("due")

    def _take_union(self, is_joined: bool) -> dict[Key, bool]:
        """Of what all ranks have, in one shape. Gives whether each gradient is sparse on all."""
        everyone = gather_objects(self._group, (list(self._params), list(self._buffers)))
        params: dict[Key, Tensor] = {}
        buffers: dict[Key, Tensor] = {}
        for optimizer_id, reducer in self._reducers.items():
            params |= {(optimizer_id, name): param for name, param in reducer.replica.parameters()}
            buffers |= {(optimizer_id, name): buffer for name, buffer in reducer.replica.buffers}
        param_keys, buffer_keys = (_union(lists) for lists in zip(*everyone, strict=True))
        grads = {key: None if is_joined else params[key].grad for key in params.keys() & param_keys}
        own = (
            {key: _kind(params[key])[:2] for key in grads}
            | {key: _kind(buffers[key]) for key in buffers.keys() & buffer_keys},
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
        for reducer in self._reducers.values() if averaged else ():
            for name, param in reducer.replica.parameters():
                if id(param) in averaged and param.grad is not None:
                    reducer.replica.mark_averaged(name, param.grad)


def copy_parameters(group: Group, replica: Replica, source: int) -> None:
    """Collective. At the end of Join, since ranks that ran out of inputs stepped none of these."""
    params = [param for param in replica.trainable().values() if can_be_copied(param)]
    broadcast_tensors(group, params, source)


def _kind(tensor: Any) -> tuple[Any, ...]:
    with torch_private.without_torch_function():
        return tuple(tensor.shape), tensor.dtype, tensor.is_sparse


def _union(lists: Any) -> list[Any]:
    return sorted({item for each in lists for item in each})


def _compare(group: Group, reducer: Reducer) -> None:
    """Collective. The optimizer turns out to stand in for DDP, so the models must be equal."""
    replica, parameters = reducer.replica, reducer.parameters
    holders = [module for module, _ in holders_of(parameters.params, with_frozen=False)]
    ignored = Ignored([*holders, *replica.modules().values()])
    replica.follow(ignored, live_ddp())
    late = [name for name in replica.copied if replica.is_ignored(name)]
    for index, param in enumerate(parameters.params):
        late += [parameters.label(index)] * (param in ignored and index not in parameters.ignored)
    facts = replica.facts()
    everyone = [(late, facts)]
    if sync_ranks(group, "a new replica", facts=fingerprint([late, facts])).differs("facts"):
        everyone = gather_objects(group, (late, facts))
    for name in _union(each for each, _ in everyone)[:1]:
        replica.refusal = (
            f"{IGNORE_LIST} was set after the optimizer was built, which has given every rank rank "
            f"0's values of {name}. Set that list first."
        )
    for name in _union(each for _, each in everyone):
        theirs = [each.get(name) for _, each in everyone]
        replica.refusal = replica.refusal or _difference(replica, name, theirs)
    replica.end_comparison()


def _difference(replica: Replica, name: str, facts: list[Fact | None]) -> str | None:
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
