"""Reporting the bytes that one rank holds, beside what it would hold without sharding."""

from dataclasses import astuple, dataclass, replace
from operator import sub
from typing import cast

import torch
from torch import Tensor

from shardwise._optim.engine import Engine
from shardwise._params.options import SIXTEEN_BIT, Options, Stage
from shardwise._stage3.api import is_worth_sharding
from shardwise._stage3.parameter import is_sharded
from shardwise._stage3.store import store_of
from shardwise._stage3.weight import weight_of
from shardwise._utils.dtensors import local_of
from shardwise._utils.messages import format_bytes
from shardwise._utils.subclasses import bytes_of

_ROWS = ("parameters", "gradients", "optimizer state", "master weights", "total")


@dataclass(frozen=True)
class MemoryUse:
    """Memory in bytes, split by what it holds."""

    parameters: int
    gradients: int
    state: int
    master_weights: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class MemoryReport:
    """The bytes that one rank holds, with and without sharding. Prints as a table.

    Activations and staging buffers are not counted; nor are gathered blocks, unless they are all
    kept for backward. `sharded` is what is on the device, and `host` is what is offloaded.
    `unshardable` is the part of `sharded.parameters` that stage 3 has to leave unsharded, such as
    quantised weights.
    """

    ranks: int
    stage: int | str
    sharded: MemoryUse
    unsharded: MemoryUse
    host: MemoryUse
    unshardable: int = 0

    def __str__(self) -> str:
        title = f"{self.ranks} ranks, stage {self.stage}" if self.ranks > 1 else "1 rank"
        uses = {"this rank": self.sharded, "unsharded": self.unsharded}
        if self.host.total:
            uses = {"device": self.sharded, "host": self.host, "unsharded": self.unsharded}
        columns = [map(format_bytes, (*astuple(use), use.total)) for use in uses.values()]
        rows = [(title, *uses), *zip(_ROWS, *columns, strict=True)]
        lines = [f"{n:<24}" + "".join(f"{cell:>12}" for cell in row) for n, *row in rows]
        if self.unshardable:
            lines.append(
                f"{format_bytes(self.unshardable)} of the parameters cannot be sharded, and stay "
                "whole on every rank: those that are quantized, of a subclass, or share memory."
            )
        return "\n".join(lines)


def _report(
    ranks: int,
    stage: int | str,
    options: Options,
    own: MemoryUse,
    plain: MemoryUse,
    shards: MemoryUse,
) -> MemoryReport:
    """Build a report, dividing this rank's use `own` between the device and the host.

    `plain` is the use without sharding. `shards` is the part of `own` that is sharded.
    """
    state = (own.state, own.master_weights) if options.offload_optimizer else (0, 0)
    weights = shards.parameters if options.offload_parameters else 0
    host = MemoryUse(weights, shards.gradients if options.offload_gradients else 0, *state)
    device = MemoryUse(*map(sub, astuple(own), astuple(host)))
    return MemoryReport(ranks, stage, device, plain, host)


def estimate_memory(
    parameters: int,
    ranks: int,
    dtype: torch.dtype = torch.float32,
    stage: int = 2,
    *,
    offload_optimizer: bool = False,
    offload_parameters: bool = False,
    shard_group_size: int | None = None,
    offload_gradients: bool = False,
    reshard_after_forward: bool = True,
) -> MemoryReport:
    """Estimate what `memory_report()` would give for Adam on that many trainable parameters."""
    for name, count in (("parameters", parameters), ("ranks", ranks)):
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive whole number, not {count!r}.")
    if stage not in (1, 2, 3):
        raise ValueError(f"stage must be 1, 2 or 3, not {stage!r}.")
    options = Options(
        cast(Stage, stage),
        offload_optimizer=offload_optimizer,
        offload_parameters=offload_parameters,
        shard_group_size=shard_group_size,
        offload_gradients=offload_gradients,
        reshard_after_forward=reshard_after_forward,
    )
    if ranks % (shard_group_size or 1):
        raise ValueError(f"shard_group_size={shard_group_size} does not divide the {ranks} ranks.")
    has_masters = dtype in SIXTEEN_BIT
    weight, update = dtype.itemsize, 4 if has_masters else dtype.itemsize

    def use(weights: int, owned: int, gradients: int) -> MemoryUse:
        masters = owned * update if has_masters else 0
        return MemoryUse(weights * weight, gradients, 2 * owned * update, masters)

    shard = -(-parameters // (shard_group_size or ranks))
    gradients = shard * update if stage > 1 and ranks > 1 else parameters * weight
    is_stage_3 = stage == 3 and (ranks > 1 or offload_parameters)
    # At stage 3 the masters serve as the shards of the weights, unless either is offloaded.
    shards = use(shard if is_stage_3 and (options.is_offloaded or not has_masters) else 0, shard, 0)
    shards = replace(shards, gradients=gradients if stage > 1 and ranks > 1 else 0)
    full = 0 if is_stage_3 and reshard_after_forward else parameters * weight
    own = replace(shards, parameters=shards.parameters + full, gradients=gradients)
    plain = use(parameters, parameters, parameters * weight)
    return _report(ranks, stage, options, own, plain, shards)


def measure_memory(engine: Engine) -> MemoryReport:
    """Measure the memory that an optimizer and its parameters take on this rank.

    Gradients are counted as at the end of a backward pass, whether or not they exist now. Full
    gradients and weights that the script has caused to be kept are added. At stage 3 all of the
    model's weights count, whether or not the optimizer has them.
    """
    parameters, buckets = engine.parameters, engine.parameters.buckets
    parameters.refresh()
    params = [parameters.params[index] for index in parameters.members]
    full_gradients = gradients = sum(local_of(p).nbytes for p in params if p.requires_grad)
    params = list({*params, *(param for model in engine.models() for param in model.parameters())})
    sharded = [weight_of(param) for param in params if is_sharded(param)]
    as_masters = {b.shard for b in buckets if b.shard and b.shard.flat is b.master}
    apart = {weight.shard for weight in sharded if weight.shard and weight.shard not in as_masters}
    shards = sum(shard.flat.nbytes for shard in apart)
    replicated = [param for param in params if not is_sharded(param)]
    replicated_bytes = sum(map(bytes_of, replicated))
    weights = shards + replicated_bytes
    weights += sum(
        w.meta.nbytes
        for w in sharded
        if (w.full_copy is not None and (w.writes or w.is_viewed))
        or store_of(w.param).blocks.keeps_for_backward
    )
    masters = sum(bucket.master.nbytes for bucket in buckets if bucket.master is not None)
    full_masters = sum(
        slot.numel * bucket.update_dtype.itemsize
        for bucket in buckets
        for slot in bucket.slots
        if bucket.master is not None
    )
    gradient_shards = 0
    if engine.group.size > 1 and engine.choice.stage != 1:
        gradients = sum((b.stop - b.start) * b.update_dtype.itemsize for b in buckets)
        gradient_shards = sum(
            (b.stop - b.start) * b.update_dtype.itemsize for b in buckets if not b.is_ignored
        )
        gradients += (
            full_gradients if engine.options.reduce_in_step else engine.reducer.full_grads.nbytes
        )
    state, full_state = _state_bytes(engine)
    own = MemoryUse(weights, gradients, state, masters)
    all_weights = sum(w.meta.nbytes for w in sharded) + replicated_bytes
    plain = MemoryUse(all_weights, full_gradients, full_state, full_masters)
    in_shards = replace(own, parameters=shards, gradients=gradient_shards)
    report = _report(engine.group.size, engine.choice.shown, engine.options, own, plain, in_shards)
    if engine.choice.shown != 3 or engine.group.size == 1:
        return report
    left = (param for param in replicated if is_worth_sharding(param))
    return replace(report, unshardable=sum(map(bytes_of, left)))


def _state_bytes(engine: Engine) -> tuple[int, int]:
    """Return the bytes of this rank's optimizer state, and an estimate for the unsharded state.

    The estimate scales up this rank's bytes per element, and its scalar bytes per piece.
    """
    bulk = scalars = owned = pieces = 0
    for slot, weight in engine.inner.pieces():
        values = engine.parameters.state.get(slot.param, {}).values()
        tensors = [value for value in values if isinstance(value, Tensor)]
        bulk += sum(bytes_of(tensor) for tensor in tensors if tensor.dim())
        scalars += sum(tensor.nbytes for tensor in tensors if not tensor.dim())
        owned, pieces = owned + weight.numel(), pieces + 1
    slots = engine.parameters.slots.values()
    elements = sum(slot.numel for slot in slots)
    return bulk + scalars, bulk * elements // max(owned, 1) + scalars * len(slots) // max(pieces, 1)
