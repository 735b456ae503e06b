"""A state dict of one rank's own pieces, for libraries in which every rank saves its own."""

import copy
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from shardwise._comm.group import Group
from shardwise._comm.sync import comparing, fingerprint, gather_objects
from shardwise._optim.engine import Engine
from shardwise._optim.pieces import MASTER_KEY, Region, region_of
from shardwise._utils.subclasses import is_bulk

# This rank's region of each parameter and its state, keyed by the parameter's position in the
# groups.
Pieces = dict[int, tuple[Region, dict[str, Any]]]


def save(engine: Engine, with_weights: bool) -> dict[str, Any]:
    """Return this rank's state dict, with a description of its pieces under `shard_info`.

    The state tensors are not copied, and master weights are left out of `state`. With
    `with_weights`, `weights` holds the pieces that the optimizer updates, which are the masters
    where those exist.
    """
    engine.full_state.require_fully_updated()
    local, params = engine.state.local(), _listed(engine)
    number_of = {param: number for number, param in enumerate(params)}
    pieces = [(s, piece) for s, piece in engine.inner.pieces() if with_weights or s.param in local]
    state = {
        number_of[param]: {key: value for key, value in entry.items() if key != MASTER_KEY}
        for param, (_, entry) in local.items()
    }
    saved = {
        "state": {**{n: entry for n, entry in state.items() if entry}, **engine.state.shared()},
        "param_groups": [
            {**group, "params": [number_of[param] for param in group["params"]]}
            for group in engine.parameters.param_groups
        ],
        "shapes": {number: param.shape for number, param in enumerate(params)},
        "shard_info": {
            "rank": engine.group.rank,
            "ranks": engine.group.size,
            "layout": _layout(engine),
            "regions": {number_of[slot.param]: asdict(region_of(slot)) for slot, _ in pieces},
            "extra": engine.inner.extra_state(),
        },
    }
    if with_weights:
        saved["weights"] = {number_of[slot.param]: piece.detach() for slot, piece in pieces}
    return saved


def load(engine: Engine, saved: Mapping[str, Any]) -> None:
    """Load the state dict that this rank saved, resharding it if the layout has changed.

    This is collective unless the saved layout equals the live one and no weights were saved. The
    layout's fingerprint covers all ranks' pieces, so ranks that load the dicts of one save all make
    the same choice.
    """
    info, params = saved.get("shard_info", {}), _listed(engine)
    if info.get("layout") == _layout(engine) and "weights" not in saved:
        pieces = _checked_pieces(engine, saved)
        own = {params[number]: copy.deepcopy(entry) for number, (_, entry) in pieces.items()}
    else:
        with engine.rare_collective("load_state_dict"):
            with comparing(engine.group, "states"):
                pieces = _checked_pieces(engine, saved)
            own = _reshard(engine, pieces)
    shared = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    rest = copy.deepcopy((saved["param_groups"], shared, info.get("extra")))
    with engine.state.loading(), engine.state.partly_updated_until_done("load"):
        engine.state.install(own, *rest)
        engine.state.mark_stepped()  # other ranks may hold state, even if this one has none


def _reshard(engine: Engine, pieces: Pieces) -> dict[Tensor, dict[str, Any]]:
    """Reshard the saved pieces into the live layout, and load any saved weights. Collective.

    Only one parameter's full state is assembled at a time, on the CPU.
    """
    params, own = _listed(engine), {}
    outlines = gather_objects(engine.group, {n: list(entry) for n, (_, entry) in pieces.items()})
    keys = dict(sorted(pair for outline in outlines for pair in outline.items()))
    # A frozen parameter may come with its weight alone, and needs no slot for that.
    regions = engine.state.regions(
        params[n] for n in keys if keys[n] != [MASTER_KEY] or params[n].requires_grad
    )
    for number in keys:
        is_own = engine.parameters.index(param := params[number]) in engine.parameters.ignored
        full = _full_entry(Group(None) if is_own else engine.group, pieces.get(number))
        if MASTER_KEY in full:
            param.detach().copy_(full[MASTER_KEY])
        if param in regions and full:
            own[param] = engine.state.own_copy(param, full)
    return own


def _full_entry(group: Group, piece: tuple[Region, dict[str, Any]] | None) -> dict[str, Any]:
    """Gather all ranks' pieces of one parameter's state into full CPU tensors. Collective."""
    if piece is not None:  # copies, since pickling a view would send its entire storage
        on_cpu = {k: v.to("cpu", copy=True) for k, v in piece[1].items() if torch.is_tensor(v)}
        piece = piece[0], {**piece[1], **on_cpu}
    full: dict[str, Any] = {}
    for region, entry in filter(None, gather_objects(group, piece)):
        for key, value in entry.items():
            if region.whole or not is_bulk(value):
                full.setdefault(key, value)
            else:
                region.within(full, key, value.dtype).copy_(value)
    return full


def _checked_pieces(engine: Engine, saved: Mapping[str, Any]) -> Pieces:
    """Return the saved pieces, or raise if they belong to another rank, world size or model.

    A state dict without `shard_info` is taken to hold blocks of rows; see `_from_row_block`.
    """
    group, info, params = engine.group, saved.get("shard_info"), _listed(engine)
    if info and (info["rank"], info["ranks"]) != (group.rank, group.size):
        raise ValueError(
            f"This state was saved by rank {info['rank']} of {info['ranks']}, but this is rank "
            f"{group.rank} of {group.size}. Each rank saves and loads its own. To resume on "
            "another number of ranks, use consolidate_state_dict or shardwise.save_checkpoint."
        )
    engine.state.require_same_sizes(saved["param_groups"])
    for number, shape in saved.get("shapes", {}).items():
        if tuple(shape) != params[number].shape:
            raise ValueError(
                f"Parameter {number} was saved with shape {tuple(shape)}, but has shape "
                f"{tuple(params[number].shape)}. The state belongs to another model."
            )
    entries = {
        n: dict(entry) for n, entry in saved["state"].items() if isinstance(n, int) and entry
    }
    for number, weight in saved.get("weights", {}).items():
        entries.setdefault(number, {})[MASTER_KEY] = weight
    if info:
        return {n: (Region(**info["regions"][n]), entry) for n, entry in entries.items()}
    return {n: _from_row_block(group, params[n], entry) for n, entry in entries.items()}


def _from_row_block(
    group: Group, param: Tensor, entry: dict[str, Any]
) -> tuple[Region, dict[str, Any]]:
    """Convert state that was sharded along dimension 0 into a region and its flat pieces.

    Every rank's block has the same number of rows, so the last blocks may hold padding, which is
    dropped.
    """
    shape = tuple(param.shape)
    block = (-(-shape[0] // group.size), *shape[1:]) if shape else ()
    start, stop = (min(math.prod(block) * (group.rank + end), param.numel()) for end in (0, 1))
    for key, value in entry.items():
        if is_bulk(value):
            if value.shape != block:
                raise ValueError(
                    f"The state {key!r} has shape {tuple(value.shape)}, but on {group.size} ranks "
                    f"a parameter of shape {shape} is cut into blocks of shape {block}. Load it "
                    "with the same model, on as many ranks as saved it."
                )
            entry[key] = value.reshape(-1)[: stop - start]
    return Region(shape, tuple(range(len(shape))), start, stop, not shape), entry


def _layout(engine: Engine) -> int:
    """Return a fingerprint that two optimizers share only if every rank's pieces are the same."""
    facts = [
        (list(bucket.bounds), [(s.index, s.offset, s.order, s.whole) for s in bucket.slots])
        for bucket in engine.parameters.buckets
        if not bucket.is_ignored
    ]
    return fingerprint([engine.router.positions, engine.parameters.membership, facts])


def _listed(engine: Engine) -> list[Tensor]:
    """Return the parameters in the order of the groups, which is how a state dict numbers them."""
    engine.parameters.refresh()
    return [engine.parameters.params[index] for index in engine.parameters.members]
