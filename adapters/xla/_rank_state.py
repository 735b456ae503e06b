"""torch_xla's state dict: one for each rank, with that rank's pieces.

Ours adds `shard_info`, which says where each piece belongs. A dict without it is torch_xla's own,
whose pieces are equal blocks of rows, padded with zeros.
"""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from shardwise._engine import Engine
from shardwise._state import MASTER_KEY, Region
from shardwise._sync import fingerprint, require_same

# By the parameter's number in the groups.
Pieces = dict[int, tuple[Region, dict[str, Any]]]


def listed(engine: Engine) -> list[Tensor]:
    return [param for group in engine.parameters.groups for param in group["params"]]


def save(engine: Engine, with_masters: bool) -> dict[str, Any]:
    local, params = engine.state.local(), listed(engine)
    number_of = {param: number for number, param in enumerate(params)}
    weights = {slot.param: weight.detach() for slot, weight in engine.parameters.local.pieces()}
    regions = {param: region for param, (region, _) in local.items()}
    if with_masters:
        regions = engine.state.regions(weights)
    state = {number_of[param]: _without_master(entry) for param, (_, entry) in local.items()}
    saved = {
        "state": {},
        "param_groups": [
            {**group, "params": [number_of[param] for param in group["params"]]}
            for group in engine.parameters.groups
        ],
        "base_state": {
            **{n: entry for n, entry in state.items() if entry},
            **engine.state.shared(),
        },
        "shape_info": {number: param.shape for number, param in enumerate(params)},
        "shard_info": {
            "rank": engine.group.rank,
            "ranks": engine.group.size,
            "layout": _layout(engine),
            "regions": {number_of[param]: asdict(region) for param, region in regions.items()},
            "extra": engine.parameters.local.extra_state(),
        },
    }
    if with_masters:
        saved["sharded_master_weights"] = {number_of[p]: weight for p, weight in weights.items()}
    return saved


def load(engine: Engine, saved: Mapping[str, Any]) -> None:
    """Collective if `saved` has master weights, or pieces that are not cut like the present ones.

    Every rank knows the whole layout, so all choose alike.
    """
    info = saved.get("shard_info", {})
    if info.get("layout") == _layout(engine) and "sharded_master_weights" not in saved:
        _check(engine, saved)
        params = listed(engine)
        own = {params[n]: copy.deepcopy(entry) for n, (_, entry) in _pieces(engine, saved).items()}
        _install(engine, saved, own)
        return
    with engine.rare_collective("load_state_dict"):
        problem = None
        try:
            _check(engine, saved)
            pieces = _pieces(engine, saved)
        except ValueError as error:
            problem = error
        require_same(engine.group, [], "states", problem)
        _load_recut(engine, saved, pieces)


def _load_recut(engine: Engine, saved: Mapping[str, Any], pieces: Pieces) -> None:
    params, own = listed(engine), {}
    outlines = engine.group.gather_objects({n: sorted(entry) for n, (_, entry) in pieces.items()})
    keys = {number: names for outline in outlines for number, names in outline.items()}
    # torch_xla also saves a master for a frozen parameter, which needs no shard here.
    regions = engine.state.regions(
        params[n] for n in sorted(keys) if keys[n] != [MASTER_KEY] or params[n].requires_grad
    )
    for number, entry in _whole_entries(engine, pieces, sorted(keys)):
        param = params[number]
        if MASTER_KEY in entry:
            param.detach().copy_(entry[MASTER_KEY])
        if param in regions:
            own[param] = {key: _cut(value, regions[param]) for key, value in entry.items()}
    _install(engine, saved, own)


def _install(engine: Engine, saved: Mapping[str, Any], own: dict[Tensor, dict[str, Any]]) -> None:
    shared = {key: value for key, value in saved["base_state"].items() if not isinstance(key, int)}
    extra = saved.get("shard_info", {}).get("extra", {})
    engine.state.install(own, *copy.deepcopy((saved["param_groups"], shared, extra)))
    engine.state.mark_stepped()  # other ranks may hold state, even if this one has none


def _whole_entries(
    engine: Engine, pieces: Pieces, numbers: list[int]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Collective. One parameter's state at a time, on the CPU."""
    for number in numbers:
        own = None
        if number in pieces:
            region, entry = pieces[number]
            own = region, {key: _on_cpu(value) for key, value in entry.items()}
        whole: dict[str, Any] = {}
        for region, entry in filter(None, engine.group.gather_objects(own)):
            for key, value in entry.items():
                if region.whole or not _is_bulk(value):
                    whole.setdefault(key, value)
                    continue
                if key not in whole:
                    whole[key] = torch.empty_permuted(region.shape, region.order, dtype=value.dtype)
                whole[key].permute(region.order).view(-1)[region.start : region.stop] = value
        yield number, whole


def _cut(value: Any, region: Region) -> Any:
    if not _is_bulk(value) or value.shape != region.shape:
        return value
    if region.whole:
        return torch.empty_permuted(region.shape, region.order, dtype=value.dtype).copy_(value)
    return value.permute(region.order).reshape(-1)[region.start : region.stop].clone()


def _pieces(engine: Engine, saved: Mapping[str, Any]) -> Pieces:
    entries = {n: dict(entry) for n, entry in saved["base_state"].items() if isinstance(n, int)}
    for number, master in saved.get("sharded_master_weights", {}).items():
        entries.setdefault(number, {})[MASTER_KEY] = master
    entries = {number: entry for number, entry in entries.items() if entry}
    if "shard_info" in saved:
        regions = saved["shard_info"]["regions"]
        return {number: (Region(**regions[number]), entry) for number, entry in entries.items()}
    params = listed(engine)
    return {n: _from_row_block(engine, params[n], entry) for n, entry in entries.items()}


def _from_row_block(
    engine: Engine, param: Tensor, entry: dict[str, Any]
) -> tuple[Region, dict[str, Any]]:
    shape, group = tuple(param.shape), engine.group
    block = (-(-shape[0] // group.size), *shape[1:]) if shape else ()
    start, stop = (min(math.prod(block) * (group.rank + end), param.numel()) for end in (0, 1))
    for key, value in entry.items():
        if _is_bulk(value):
            if value.shape != block:
                raise ValueError(
                    f"The state {key!r} has shape {tuple(value.shape)}, but on {group.size} ranks "
                    f"torch_xla cuts a parameter of shape {shape} into blocks of shape {block}. "
                    "Load it with the same model, on as many ranks as saved it."
                )
            entry[key] = value.reshape(-1)[: stop - start]
    return Region(shape, tuple(range(len(shape))), start, stop, not shape), entry


def _check(engine: Engine, saved: Mapping[str, Any]) -> None:
    group, info = engine.group, saved.get("shard_info")
    if info and (info["rank"], info["ranks"]) != (group.rank, group.size):
        raise ValueError(
            f"This state was saved by rank {info['rank']} of {info['ranks']}, but this is rank "
            f"{group.rank} of {group.size}. Each rank saves and loads its own. To resume on "
            "another number of ranks, use consolidate_state_dict or shardwise.save_checkpoint."
        )
    theirs, ours = (
        [len(each["params"]) for each in groups]
        for groups in (saved["param_groups"], engine.parameters.groups)
    )
    if theirs != ours:
        raise ValueError(
            f"The loaded state has parameter groups of sizes {theirs}, but this optimizer's have "
            f"sizes {ours}."
        )
    params = listed(engine)
    for number, shape in saved.get("shape_info", {}).items():
        if tuple(shape) != params[number].shape:
            raise ValueError(
                f"Parameter {number} was saved with shape {tuple(shape)}, but has shape "
                f"{tuple(params[number].shape)}. The state belongs to another model."
            )


def _layout(engine: Engine) -> int:
    """Equal for two optimizers only if each rank holds the same pieces in both."""
    engine.parameters.refresh()
    buffers = engine.buffers
    positions = engine.sharded.route.positions if engine.sharded else [0]
    facts = [
        (list(bucket.layout.bounds), [(s.index, s.offset, s.order, s.whole) for s in bucket.slots])
        for bucket in buffers.buckets
    ]
    return fingerprint(str([positions, engine.parameters.membership, facts]))


def _without_master(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if key != MASTER_KEY}


def _is_bulk(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _on_cpu(value: Any) -> Any:
    # A copy, since pickling a view would send its whole storage.
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value
