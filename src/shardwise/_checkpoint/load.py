"""Running a load: check everything on every rank, and only then change anything."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from . import background, extras, items, matching
from .api import Models, Optimizers
from .boxes import boxes_of_whole
from .errors import CheckpointError
from .folder import local_path
from .models import ModelState
from .optimizer_load import OptimizerLoad
from .optimizers import named_optimizers
from .reader import Checkpoint
from .team import Team, placement


def _load_model(checkpoint: Checkpoint, models: ModelState, names: Sequence[str]) -> None:
    """Tensors are read into the model's own memory, a box at a time."""
    handed = {}
    filled = set()
    for name in names:
        live = models.entries[name]
        path: items.KeyPath = ("model", checkpoint.manifest["aliases"].get(name, name))
        stored = checkpoint.template(path)
        if stored is None or not items.is_dense(live) or stored.shape != live.shape:
            handed[name] = checkpoint.read(path)
        elif (id(live), path) not in filled:
            filled.add((id(live), path))
            source = path if stored.dtype == live.dtype else checkpoint.finest_copy(name)
            checkpoint.read_into(source, boxes_of_whole(live))
    models.install(handed)


@torch.inference_mode(False)  # or the loaded state could never be updated
def load(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers,
    extra: Mapping[str, Any] | None,
    strict: bool,
    random_state: bool | None,
    process_group: ProcessGroup | None,
    timeout: float | None,
) -> dict[str, Any]:
    optimizers = named_optimizers(optimizer)
    team = Team("load_checkpoint", *placement(model, optimizers, process_group), timeout)
    with team.together():
        background.finish()
    with team.together():
        checkpoint = Checkpoint(local_path(path), team.rank, team.size)
    if len(set(team.gather(checkpoint.manifest["folder"]))) > 1:
        raise CheckpointError(
            f"The ranks found different checkpoints (rank {team.rank} at {checkpoint.path}). All "
            "must load one path on a file system that they share."
        )

    with team.together():
        models, extra = ModelState(model), extras.checked(extra)
        names = [] if model is None else matching.match_model(checkpoint, models, strict)
        alone = isinstance(optimizer, Optimizer)
        loads = [
            OptimizerLoad(checkpoint, name, each, models, strict)
            for name, each in matching.match_names(checkpoint, optimizers, alone=alone).items()
        ]
        saved_extra = checkpoint.extra()
        objects = extras.pair_objects(extra, saved_extra, strict)
        generators = None
        if checkpoint.ranks == team.size and (
            bool(loads) if random_state is None else random_state
        ):
            generators = {path[1]: checkpoint.read(path) for path in checkpoint.under("random")}
    # Ranks share the reading, so all of them verify if any of them loads tensors.
    if any(team.gather(bool(names or loads))):
        with team.together():
            checkpoint.verify(team.rank, team.size)

    with team.together(), torch.no_grad():
        # The user's objects come first: only they can still refuse what they are given.
        for live, state in objects:
            live.load_state_dict(state)
        _load_model(checkpoint, models, names)
        for each in loads:
            each.run(with_model=set(names))
        if generators is not None:
            extras.set_random_state(generators)
    return {**extras.defaults(extra), **saved_extra}
