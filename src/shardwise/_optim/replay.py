"""Replaying a load or an edit on a parameter's full state, or on its outline. See changes.py."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from shardwise._optim.changes import Edit
from shardwise._optim.inner import InnerOptimizer
from shardwise._optim.pieces import MASTER_KEY, Entries, Entry, copy_to_host, outline_entry
from shardwise._optim.state_tensor import Result, evaluate, map_operands
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.subclasses import Outline, plain_parts


def without_values(entries: Entries) -> Entries:
    """Return a loaded state with meta tensors for all but its scalars."""
    return _map_bulk(_on_meta, entries)


def samples(entries: Entries) -> Entries:
    """Return a loaded state with only two elements of each tensor."""
    return _map_bulk(_ends, entries)


def _map_bulk(function: Callable[[Tensor], Tensor], entries: Entries) -> Entries:
    def one(tensor: Tensor) -> Tensor:
        return function(tensor) if tensor.dim() else copy_to_host(tensor)

    mapped: Entries = torch_private.map_tensors(one, entries)
    return mapped


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _ends(tensor: Tensor) -> Tensor:
    """Return a tensor's first and last element."""
    if not (part := plain_parts(tensor)[0]).numel():
        return part
    return torch.stack([part[(end,) * part.dim()] for end in (0, -1)])


def after_load(
    inner: InnerOptimizer,
    kept: Entries,
    saved: Mapping[str, Any],
    has_values: bool,
    index: int,
    is_outline: bool,
) -> Entry | None:
    """Return a parameter's state as the load of `kept` left it. This is a `Loaded`."""
    if not (has_values or is_outline):
        return None
    entry = copy.deepcopy(kept.get(index, {}))
    master = {key: entry.pop(key) for key in entry.keys() & {MASTER_KEY}}
    entry = (inner.as_loaded(index, entry, saved) if entry else {}) | master
    return outline_entry(entry) if is_outline else entry


def master_edit(value: Tensor) -> Edit:
    kept = copy_to_host(value)

    def edit(entry: Entry, is_outline: bool) -> None:
        if not is_outline:
            entry[MASTER_KEY] = kept.clone()

    return edit


def replay_call(key: str, call: Result, entry: Entry, is_outline: bool) -> None:
    if isinstance(entry.get(key), Tensor):
        evaluate(map_operands(lambda x: x.to(CPU) if torch.is_tensor(x) else x, call), entry)


def replay_assignment(
    key: str, value: Any, dtype: Any, outline: Outline | None, entry: Entry, is_outline: bool
) -> None:
    if is_outline and outline is not None:
        entry[key] = outline
    else:
        result = copy.deepcopy(evaluate(value, entry))
        entry[key] = result.to(dtype) if isinstance(result, Tensor) else result


def replay_removal(keys: Collection[str] | None, entry: Entry, is_outline: bool) -> None:
    for key in entry.keys() - {MASTER_KEY} if keys is None else keys:
        entry.pop(key, None)
