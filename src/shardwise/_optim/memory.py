"""Bytes that one rank holds, beside what it would hold unsharded."""

from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from shardwise._optim.engine import Engine
from shardwise._params import SIXTEEN_BIT

_ROWS = ("parameters", "gradients", "optimizer state", "master weights", "total")


@dataclass(frozen=True)
class MemoryUse:
    """Bytes, by what they hold."""

    parameters: int
    gradients: int
    state: int
    master_weights: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class MemoryReport:
    """Bytes on one rank, without activations and staging buffers. Prints as a table."""

    ranks: int
    stage: int | str
    sharded: MemoryUse
    unsharded: MemoryUse

    def __str__(self) -> str:
        title = f"{self.ranks} ranks, stage {self.stage}" if self.ranks > 1 else "1 rank"
        columns = [(*astuple(use), use.total) for use in (self.sharded, self.unsharded)]
        lines = [f"{title:<24}{'this rank':>12}{'unsharded':>12}"]
        lines += [
            f"{name:<24}{format_bytes(ours):>12}{format_bytes(plain):>12}"
            for name, ours, plain in zip(_ROWS, *columns, strict=True)
        ]
        return "\n".join(lines)


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def estimate_memory(
    parameters: int, ranks: int, dtype: torch.dtype = torch.float32, stage: int = 2
) -> MemoryReport:
    """What `memory_report()` would give for Adam on that many trainable parameters."""
    for name, count in (("parameters", parameters), ("ranks", ranks)):
        if isinstance(count, bool) or not isinstance(count, int) or count < 1:
            raise ValueError(f"{name} must be a positive whole number, not {count!r}.")
    if stage not in (1, 2):
        raise ValueError(f"stage must be 1 or 2, not {stage!r}.")
    has_masters = dtype in SIXTEEN_BIT
    weight, update = dtype.itemsize, 4 if has_masters else dtype.itemsize

    def use(owned: int, gradients: int) -> MemoryUse:
        masters = owned * update if has_masters else 0
        return MemoryUse(parameters * weight, gradients, 2 * owned * update, masters)

    shard = -(-parameters // ranks)
    gradients = shard * update if stage == 2 and ranks > 1 else parameters * weight
    return MemoryReport(ranks, stage, use(shard, gradients), use(parameters, parameters * weight))


def measure_memory(engine: Engine) -> MemoryReport:
    """Gradients count as at the end of a backward pass, whether or not they exist just now.

    Those that the script has made whole come on top.
    """
    parameters, buckets = engine.parameters, engine.parameters.buckets
    parameters.refresh()
    params = [parameters.params[index] for index in parameters.members]
    weights = sum(param.nbytes for param in params)
    full_gradients = gradients = sum(param.nbytes for param in params if param.requires_grad)
    masters = sum(bucket.master.nbytes for bucket in buckets if bucket.master is not None)
    full_masters = sum(
        slot.numel * bucket.update_dtype.itemsize
        for bucket in buckets
        for slot in bucket.slots
        if bucket.master is not None
    )
    if engine.group.size > 1 and engine.choice.stage != 1:
        shards = sum((b.stop - b.start) * b.update_dtype.itemsize for b in buckets)
        wholes = engine.member.local.wholes.nbytes
        gradients = shards + (full_gradients if engine.options.reduce_in_step else wholes)
    state, full_state = _state_bytes(engine)
    return MemoryReport(
        engine.group.size,
        engine.choice.stage,
        MemoryUse(weights, gradients, state, masters),
        MemoryUse(weights, full_gradients, full_state, full_masters),
    )


def _state_bytes(engine: Engine) -> tuple[int, int]:
    """This rank's, and all ranks' as projected from its own bytes an element."""
    bulk = scalars = owned = pieces = 0
    for slot, weight in engine.inner.pieces():
        values = engine.parameters.state.get(slot.param, {}).values()
        tensors = [value for value in values if isinstance(value, Tensor)]
        bulk += sum(tensor.nbytes for tensor in tensors if tensor.dim())
        scalars += sum(tensor.nbytes for tensor in tensors if not tensor.dim())
        owned, pieces = owned + weight.numel(), pieces + 1
    slots = engine.parameters.slots.values()
    elements = sum(slot.numel for slot in slots)
    return bulk + scalars, bulk * elements // max(owned, 1) + scalars * len(slots) // max(pieces, 1)
