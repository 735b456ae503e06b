"""Running a load: check everything on every rank, and only then change anything.

The invariant is that a damaged or mismatched checkpoint is refused while the live state is still
untouched. The ranks first match names, shapes and groups, and share the work of verifying the
checksums. Each phase runs under `Ranks.together`, so a failure on one rank stops all of them before
the next phase.

The changes themselves cannot be rolled back, since tensors are read into the live memory. They can
still fail, on an I/O error or in a `load_state_dict`. So sharded optimizers are marked as partly
updated while the model and optimizers are loaded, and a failure leaves the mark in place, which
makes a later save refuse that state.
"""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from shardwise._comm.group import GroupOrMesh
from shardwise._stage3.store import changing_shards

from . import background, chunks, matching, objects
from .chunks import boxes_of_full
from .files import CheckpointError
from .models import Models, ModelState
from .optimizer_load import OptimizerLoad
from .optimizers import Optimizers, begin, named_optimizers, sharded_state, stages_among
from .reader import Checkpoint
from .stock_dcp import open_checkpoint


def _require_quantised_alike(
    checkpoint: Checkpoint, models: ModelState, names: Sequence[str]
) -> None:
    for name in sorted(models.unloadable().intersection(names)):
        saved = checkpoint.read(("model", checkpoint.manifest["aliases"].get(name, name)))
        if not torch.equal(saved, models.entries[name].cpu()):
            raise CheckpointError(
                f"The checkpoint's {name!r} differs from the model's, and bitsandbytes cannot load "
                "it. Build the model from the same weights, quantized in the same way."
            )


def _load_model(checkpoint: Checkpoint, models: ModelState, names: Sequence[str]) -> None:
    """Load the named model entries.

    Dense tensors of the saved shape are read into the model's own memory, a box at a time. Other
    entries are read in full and passed to the modules' `load_state_dict`.
    """
    handed, filled = {}, set()
    entries = (models.entries[name] for name in names)
    with changing_shards(dict.fromkeys(filter(chunks.in_shards, entries)), on_host=True):
        for name in names:
            live = models.entries[name]
            path: chunks.KeyPath = ("model", checkpoint.manifest["aliases"].get(name, name))
            stored = checkpoint.template(path)
            if stored is None or not chunks.is_dense(live) or stored.shape != live.shape:
                handed[name] = checkpoint.read(path)
            elif (id(live), path) not in filled:
                filled.add((id(live), path))
                source = path if stored.dtype == live.dtype else checkpoint.finest_copy(name)
                weight = chunks.in_shards(live)
                boxes = chunks.boxes_of_weight(weight) if weight else boxes_of_full(live)
                checkpoint.read_into(source, boxes)
    models.install(handed)


@torch.inference_mode(False)  # or the loaded state could never be updated
def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: Models = None,
    optimizer: Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    strict: bool = True,
    random_state: bool | None = None,
    process_group: GroupOrMesh = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Load what `save_checkpoint` wrote, on any number of ranks. Every rank must call this.

    Only what is passed is loaded. The files, names and shapes are checked before anything is
    changed, and no code from the files is run.

    Args:
        path: The checkpoint's folder, or its fsspec URL as a string. It may also be a folder that
            `torch.distributed.checkpoint.save` wrote.
        model: A module, or a dict of some or all of the saved modules.
        optimizer: As it was saved. A dict may leave names out and a list may hold None.
        extra: Objects that have `load_state_dict()`, under the keys they were saved under. They
            are restored in place. Any other value is a default for a key that was not saved.
        strict: Whether the model must have exactly the saved entries, each optimizer the saved
            class, and each object in `extra` a saved state. Shapes must always agree.
        random_state: Whether to restore the random generators; by default, if an optimizer is
            loaded. They are left alone on another number of ranks than saved them.
        process_group: By default the sharded optimizer's with its meshes and its pipeline, or
            else the default group.
        timeout: Seconds to wait for the other ranks to call this too. By default, the process
            group's timeout.

    Returns:
        The saved `extra`, with each object in it as its state dict.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        CheckpointError: On every rank, if the checkpoint is damaged or does not fit.
    """
    optimizers = named_optimizers(optimizer)
    ranks, device = begin("load_checkpoint", path, model, optimizers, process_group, timeout)
    with ranks.together():
        background.finish()
    with ranks.together():
        modules = list(model) if isinstance(model, Mapping) else []
        checkpoint = open_checkpoint(path, ranks.rank, ranks.size, modules)
    if len(set(ranks.gather(checkpoint.manifest["folder"]))) > 1:
        raise CheckpointError(
            f"The ranks found different checkpoints (rank {ranks.rank} at {checkpoint.path}). All "
            "must load one path on a file system that they share."
        )

    with ranks.together():
        models, extra = ModelState(model), objects.checked_extra(extra)
    stages = stages_among(ranks, model, optimizers, models.parameter_names())
    elsewhere = stages.names_elsewhere(models.entries)
    with ranks.together():
        names = [] if model is None else matching.match_model(checkpoint, models, strict, elsewhere)
        checkpoint.require_readable(("model", name) for name in names)
        alone = isinstance(optimizer, Optimizer)
        loads = [
            OptimizerLoad(checkpoint, name, each, models, strict, elsewhere)
            for name, each in matching.match_names(checkpoint, optimizers, alone=alone).items()
        ]
        saved_extra = checkpoint.extra()
        stateful = objects.pair_objects(extra, saved_extra, strict)
        generators = None
        if (loads if random_state is None else random_state) and checkpoint.ranks == ranks.size:
            generators = {path[1]: checkpoint.read(path) for path in checkpoint.under("random")}
    # Each rank verifies one share of the files, so all must take part if any loads tensors.
    if any(ranks.gather(bool(names or loads))):
        with ranks.together():
            checkpoint.verify(ranks.rank, ranks.size)
        with ranks.together():
            _require_quantised_alike(checkpoint, models, names)

    with ranks.together(), torch.no_grad():
        # Objects in `extra` cannot be checked in advance. They are loaded first, so that one which
        # refuses its state does so before the model and the optimizers have changed.
        for live, state in stateful:
            live.load_state_dict(checkpoint.state_for(live, state))
    with ranks.together(), torch.no_grad(), contextlib.ExitStack() as marks:
        for sharded in filter(None, map(sharded_state, optimizers.values())):
            sharded.prepare_load()
            marks.enter_context(sharded.changing())
            marks.enter_context(sharded.partly_updated_until_done("load"))
        _load_model(checkpoint, models, names)
        for each in loads:
            each.run(with_model=set(names))
        if generators:
            objects.set_random_state(generators, device)
    return {**objects.defaults(extra), **saved_extra}
