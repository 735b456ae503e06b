"""Converts each of DeepSpeed's optimizer layouts to groups of unsharded parameters.

Nothing is read here. A `Spread` only points into the mapped files.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, TypeGuard

import torch
from torch import Tensor

Shapes = Mapping[str, torch.Size]
File = Mapping[str, Any]


class Mismatch(Exception):
    """The saved optimizer's parameters cannot be paired with names."""


@dataclass
class Spread:
    """A tensor whose elements are those of `parts` in order, with padding at the end."""

    parts: list[Tensor]
    shape: torch.Size

    def __post_init__(self) -> None:
        if sum(part.numel() for part in self.parts) < self.shape.numel():
            raise ValueError(f"its shards are too short for a tensor of shape {list(self.shape)}")

    def read(self) -> Tensor:
        return torch.cat(_overlaps(self.parts, 0, self.shape.numel())).view(self.shape)


@dataclass
class SavedParameter:
    """One parameter's full master weight and optimizer state.

    `name` is None where the files have none. Per-element `state` is a `Spread`.
    """

    name: str | None
    master: Spread | None
    state: dict[str, Any]


@dataclass
class SavedGroup:
    """A parameter group's hyperparameters and its members."""

    options: dict[str, Any]
    parameters: list[SavedParameter] = field(default_factory=list)


def _overlaps(parts: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
    """Views of elements start:stop of the parts laid end to end."""
    offsets = accumulate((part.numel() for part in parts), initial=0)
    return [
        part.reshape(-1)[max(start - offset, 0) : max(stop - offset, 0)]
        for part, offset in zip(parts, offsets, strict=False)
    ]


def _is_per_element(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim > 0


def _groups_of(state_dict: File) -> Iterator[tuple[SavedGroup, list[int]]]:
    for options in state_dict["param_groups"]:
        kept = {k: v for k, v in options.items() if k not in ("params", "param_names")}
        yield SavedGroup(kept), options["params"]


def _cut(
    masters: list[Tensor], states: Sequence[File], shapes: Shapes, gaps: Sequence[int] | None = None
) -> list[SavedParameter]:
    """Cut a flat group into its parameters, which lie end to end across the ranks' slices."""
    parameters, start = [], 0
    for (name, shape), gap in zip(shapes.items(), gaps or [0] * len(shapes), strict=True):
        stop = start + shape.numel()
        state = dict(states[0])
        for key in [key for key, value in state.items() if _is_per_element(value)]:
            state[key] = Spread(_overlaps([each[key] for each in states], start, stop), shape)
        master = Spread(_overlaps(masters, start, stop), shape)
        parameters.append(SavedParameter(name, master, state))
        start = stop + gap
    return parameters


def _muon_momenta(
    buffers: list[Tensor | None], length: int, shapes: Shapes, gaps: Sequence[int] | None
) -> Iterator[Spread]:
    """Find each matrix's Muon momentum, which every rank that owns a part of it saved in full."""
    start, filled = 0, [0] * len(buffers)
    for shape, gap in zip(shapes.values(), gaps or [0] * len(shapes), strict=True):
        first, last = start // length, (start + shape.numel() - 1) // length
        buffer = buffers[first]
        yield Spread([] if buffer is None else [buffer[filled[first] :]], shape)
        for rank in range(first, last + 1):
            filled[rank] += shape.numel()
        start += shape.numel() + gap


def of_stage_1_or_2(ranks: Sequence[File], param_shapes: Sequence[Shapes]) -> list[SavedGroup]:
    bases = [rank["base_optimizer_state"] for rank in ranks]
    if isinstance(bases[0], list):  # "elastic_checkpoint", which keeps no hyperparameters
        step = ranks[0].get("base_optimizer_state_step")
        described = [
            (SavedGroup({} if step is None else {"step": step}), [index])
            for index in range(len(param_shapes))
        ]
        bases = [{"state": dict(enumerate(base))} for base in bases]
    else:
        described = list(_groups_of(bases[0]))
    for index, ((group, [key]), shapes) in enumerate(zip(described, param_shapes, strict=True)):
        masters = [rank["single_partition_of_fp32_groups"][index] for rank in ranks]
        states = [base["state"].get(key, {}) for base in bases]
        gaps = (ranks[0].get("param_alignment_paddings") or [None] * len(described))[index]
        buffers, length = [state.get("momentum_buffer") for state in states], masters[0].numel()
        is_whole = any(buffer is None or buffer.numel() != length for buffer in buffers)
        if group.options.get("use_muon") and buffers[0] is not None and is_whole:
            group.parameters = _cut(masters, [{}], shapes, gaps)
            momenta = _muon_momenta(buffers, length, shapes, gaps)
            for parameter, momentum in zip(group.parameters, momenta, strict=True):
                parameter.state["momentum_buffer"] = momentum
        else:
            group.parameters = _cut(masters, states, shapes, gaps)
    return [group for group, _ in described]


def of_stage_3(ranks: Sequence[File], param_shapes: Sequence[Shapes]) -> list[SavedGroup]:
    """Read stage 3's layout: each parameter is padded and split on its own, within sub-groups."""
    described = list(_groups_of(ranks[0]["optimizer_state_dict"]))
    sub_groups = [(group, key) for group, keys in described for key in keys]
    for index, ((group, key), shapes) in enumerate(zip(sub_groups, param_shapes, strict=True)):
        masters = [rank["fp32_flat_groups"][index] for rank in ranks]
        states = [rank["optimizer_state_dict"]["state"].get(key, {}) for rank in ranks]
        start = 0
        for name, shape in shapes.items():
            piece = slice(start, start + -(-shape.numel() // len(ranks)))
            cut = [{k: v[piece] if _is_per_element(v) else v for k, v in s.items()} for s in states]
            group.parameters += _cut([flat[piece] for flat in masters], cut, {name: shape})
            start = piece.stop
    return [group for group, _ in described]


def of_stage_0(
    saved: File, module: Mapping[str, Any], live: Sequence[Mapping[str, Tensor]] | None
) -> list[SavedGroup]:
    """Read stage 0's layout, whose files name no parameter.

    Names come from the `live` optimizer's groups if there are any, or else, for a 16-bit run, from
    the weights that the masters round to.
    """
    inner = saved.get("optimizer_state_dict", saved)
    masters = saved.get("fp32_groups_flat") or saved.get("fp32_groups")
    described = list(_groups_of(inner))
    if live is not None and len(live) != len(described):
        raise Mismatch(f"it has {len(described)} parameter groups, not {len(live)}")
    unclaimed = {name: value for name, value in module.items() if isinstance(value, Tensor)}
    for index, (group, keys) in enumerate(described):
        states = _with_steps([inner["state"].get(key, {}) for key in keys])
        shapes: Shapes | None = None
        if live is not None:
            shapes = {
                name: param.shape
                for name, param in live[index].items()
                if masters is None or (param.requires_grad and param.numel())
            }
        elif masters is not None:
            shapes = _match_weights(masters[index], unclaimed)
        if masters is not None and isinstance(masters[index], Tensor):
            assert shapes is not None
            if (count := sum(shape.numel() for shape in shapes.values())) != len(masters[index]):
                raise Mismatch(f"group {index} has {len(masters[index])} elements, not {count}")
            group.parameters = _cut([masters[index]], states, shapes)
            continue
        if shapes is not None and len(shapes) != len(states):
            raise Mismatch(f"group {index} has {len(states)} parameters, not {len(shapes)}")
        for position, name in enumerate(shapes or [None] * len(states)):
            master = None if masters is None else _whole(masters[index][position])
            state = {
                key: _whole(value) if _is_per_element(value) else value
                for key, value in states[position].items()
            }
            group.parameters.append(SavedParameter(name, master, state))
    return [group for group, _ in described]


def _with_steps(states: list[File]) -> list[File]:
    """Give all states the group's step count, which FusedAdam keeps on the last parameter only."""
    steps = [state.get("step") for state in states]
    latest = max((step for step in steps if isinstance(step, int)), default=0)
    return [
        {**state, "step": latest} if isinstance(step, int) and step == 0 else state
        for state, step in zip(states, steps, strict=True)
    ]


def _whole(tensor: Tensor) -> Spread:
    return Spread([tensor], tensor.shape)


def _match_weights(masters: Tensor | list[Tensor], unclaimed: dict[str, Tensor]) -> Shapes:
    """Name the masters by the 16-bit weights that they round to.

    Each matched name is removed from `unclaimed`. Of several equal weights, the model's first wins.
    """
    shapes = {}
    for tensor in masters if isinstance(masters, list) else [masters]:
        rest = tensor.reshape(-1)
        while len(rest):
            for name, weight in unclaimed.items():
                fits = weight.shape == tensor.shape if isinstance(masters, list) else weight.numel()
                if fits and weight.itemsize == 2 and _starts_with(rest, weight.reshape(-1)):
                    shapes[name], rest = unclaimed.pop(name).shape, rest[weight.numel() :]
                    break
            else:
                raise Mismatch("its master weights are not those of the model saved with them")
    return shapes


def _starts_with(masters: Tensor, weight: Tensor) -> bool:
    # A few elements rule out nearly every candidate without reading it.
    counts = (min(8, len(weight)), len(weight))
    return all(torch.equal(masters[:count].to(weight.dtype), weight[:count]) for count in counts)
