"""Checks that a checkpoint fits a model and its optimizers. Nothing here changes them."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from shardwise._utils.messages import suggestion

from . import chunks
from .files import CheckpointError
from .models import ModelState
from .optimizers import UNNAMED, lineage
from .reader import Checkpoint

_log = logging.getLogger("shardwise")


def _misfit(checkpoint: Checkpoint, what: str, cause: str) -> CheckpointError:
    return CheckpointError(f"The checkpoint at {checkpoint.path} does not fit {what}: {cause}")


def _uneven(checkpoint: Checkpoint, what: str) -> CheckpointError:
    """Build the error for values that differed by rank and are loaded on another world size."""
    return _misfit(
        checkpoint,
        "this number of ranks",
        f"its {checkpoint.ranks} ranks held different {what}. Load it on {checkpoint.ranks} "
        "ranks, or pass strict=False to give every rank rank 0's.",
    )


def _stages_hint() -> str:
    if "torch.distributed.pipelining" not in sys.modules:
        return ""
    return " If another stage of a pipeline has it, build the PipelineStage before you load."


def match_model(
    checkpoint: Checkpoint, models: ModelState, strict: bool, elsewhere: Collection[str] = ()
) -> list[str]:
    """Return the names of the model entries to load, or raise if the checkpoint does not fit.

    `elsewhere` has the names that other stages of a pipeline hold.
    """
    saved, excluded = checkpoint.manifest["model"], set(checkpoint.manifest["excluded"])
    unexpected = [name for name in saved if models.covers(name) and name not in models.entries]
    unexpected = [name for name in unexpected if name not in elsewhere]
    missing, found = [], []
    for name, value in models.entries.items():
        if name in saved:
            found.append(name)
            stored = checkpoint.template(("model", name))
            if stored is not None and chunks.is_dense(value) and stored.shape != value.shape:
                shapes = f"{list(stored.shape)} there and {list(value.shape)} here"
                if not models.is_resizable(name):
                    raise _misfit(checkpoint, "the model", f"{name!r} has shape {shapes}.")
        elif name not in excluded:
            missing.append(name)
            if strict:
                hint = suggestion(name, saved.keys() - models.entries.keys())
                cause = f"it has no {name!r}.{hint}" if saved else "it was saved without one."
                raise _misfit(checkpoint, "the model", cause)
    if strict and unexpected:
        cause = f"the model has no {unexpected[0]!r}.{_stages_hint()}"
        raise _misfit(checkpoint, "the model", cause)
    if missing and not found:
        cause = f"it has neither {missing[0]!r} nor any other of the model's entries."
        raise _misfit(checkpoint, "the model", cause)
    if strict and (uneven := list(filter(models.covers, checkpoint.lost_variants()))):
        raise _uneven(checkpoint, f"values of {uneven[0]!r}")
    for names, lacking in ((missing, "checkpoint"), (unexpected, "model")):
        if names:
            message = "%s: %d entries are not in the %s, such as %r."
            _log.warning(message, checkpoint.path, len(names), lacking, names[0])
    return found


def match_names(
    checkpoint: Checkpoint, optimizers: Mapping[str, Optimizer], *, alone: bool
) -> dict[str, Optimizer]:
    """Return the optimizers keyed by their saved names, or raise if a name was not saved.

    `alone` means that the caller passed one optimizer, not a list or dict. It then matches the
    checkpoint's only optimizer, whatever that is named.
    """
    saved = checkpoint.optimizer_names
    if optimizers and not saved:
        raise _misfit(checkpoint, "the optimizer", checkpoint.why_no_optimizer())
    if alone and len(saved) == 1:
        return {saved[0]: optimizers["0"]}
    if alone or not optimizers.keys() <= set(saved):
        raise _misfit(
            checkpoint,
            "the optimizers",
            f"it holds {saved}. Pass a dict with some or all of these names, or a list in the "
            "saved order with None for each one to leave out.",
        )
    return dict(optimizers)


def match_parameters(
    checkpoint: Checkpoint,
    name: str,
    optimizer: Optimizer,
    models: ModelState,
    strict: bool,
    elsewhere: Collection[str] = (),
) -> dict[Tensor, str]:
    """Return the saved name of each of the optimizer's parameters, or raise if they do not fit."""
    what = "the optimizer" if len(checkpoint.optimizer_names) == 1 else f"optimizer {name!r}"
    described = checkpoint.manifest["optimizers"][name]
    theirs, ours = described["classes"], lineage(optimizer)
    if strict and theirs and ours and theirs[0] not in ours and ours[0] not in theirs:
        cause = (
            f"it has the state of {theirs[0]}, not of {ours[0]}. If the two keep the same state, "
            "pass strict=False."
        )
        raise _misfit(checkpoint, what, cause)
    if strict and not theirs and (other := _other_options(checkpoint, name, optimizer)):
        raise _misfit(checkpoint, what, other)
    if strict and (uneven := checkpoint.lost_state(name)):
        raise _uneven(checkpoint, f"optimizer state for {uneven[0]!r}")
    if len(described["groups"]) != len(optimizer.param_groups):
        counts = f"{len(described['groups'])} there and {len(optimizer.param_groups)} here"
        cause = f"the number of parameter groups is {counts}. Add every group before loading."
        raise _misfit(checkpoint, what, cause)
    # Stock DCP names a parameter within its own module.
    name_of = models.name_of if checkpoint.manifest["version"] else models.name_in_module
    names = {}
    for index, group in enumerate(optimizer.param_groups):
        try:
            own = set(map(name_of, group["params"]))
            members = described["groups"][index]
            members = [m for m in members if m["name"] in own or m["name"] not in elsewhere]
            names.update(_match_group(members, group["params"], name_of))
        except LookupError as error:
            way_out = "Freeze and group the parameters as the run that saved did."
            raise _misfit(checkpoint, what, f"in group {index}, {error}. {way_out}") from None
    return names


def _other_options(checkpoint: Checkpoint, name: str, optimizer: Optimizer) -> str | None:
    """Return why the saved groups seem to be another optimizer class's, or None if they fit.

    This stands in for comparing classes, which stock DCP does not record. It reports a mismatch
    only if each side has an option that the other lacks, because a newer torch or a scheduler adds
    options on one side only.
    """
    saved = {key for group in checkpoint.optimizer_objects(name)[0] for key in group}
    lacking = optimizer.defaults.keys() - saved
    unknown = saved - {key for group in optimizer.param_groups for key in group}
    if not (lacking and unknown):
        return None
    return (
        f"its groups have {min(unknown)!r} and no {min(lacking)!r}, so they seem to be another "
        "class's. If the two keep the same state, pass strict=False."
    )


def _match_group(
    members: Sequence[Mapping[str, Any]],
    params: Sequence[Tensor],
    name_of: Callable[[Tensor], str | None],
) -> dict[Tensor, str]:
    """Return the saved name of each parameter of one group, or raise `LookupError`.

    Parameters are matched by name, and by order where either side has no name.
    """
    shapes = {member["name"]: member["shape"] for member in members}
    names = {param: name for param in params if (name := name_of(param)) and name in shapes}
    taken = set(names.values())
    free = (name for name in shapes if name not in taken)
    for index, param in enumerate(params):
        own_name = name_of(param)
        label = repr(own_name) if own_name else f"parameter {index}"
        if param not in names:
            name = next(free, None)
            if name is None or (own_name and not name.startswith(UNNAMED)):
                raise LookupError(f"it has no {label}")
            names[param] = name
        if (shape := shapes[names[param]]) not in (None, list(param.shape)):
            raise LookupError(f"{label} has shape {shape} there and {list(param.shape)} here")
    if (left := next(free, None)) is not None:
        raise LookupError(f"the optimizer has no {left!r}")
    return names
