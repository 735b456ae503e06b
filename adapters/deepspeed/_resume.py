"""Resuming from a checkpoint that real DeepSpeed wrote."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwise import CheckpointError, ShardedOptimizer
from shardwise.integration import Controls, Ranks

from ._saved.checkpoint import DeepSpeedCheckpoint, read, read_state
from ._saved.groups import SavedGroup, SavedParameter, Spread
from ._saved.matching import in_shape_of, named_members, telling_option
from ._saved.unpickle import placeholders_in

# These describe the run that saved, or are DeepSpeed's own bookkeeping.
_NOT_RESTORED = ("fused", "foreach", "capturable", "step", "name")


@dataclass(frozen=True)
class Wanted:
    """Which parts of a checkpoint to load besides the model, and how."""

    strict: bool
    optimizer: bool
    scheduler: bool
    counters: bool
    custom_load_fn: Callable[..., Any] | None


class Resumption:
    """One load of a DeepSpeed checkpoint. Construction checks the fit; only `run` changes state."""

    def __init__(
        self, module: nn.Module, optimizer: ShardedOptimizer | None, folder: Path, wanted: Wanted
    ) -> None:
        self._module, self._wanted = module, wanted
        self._saved = DeepSpeedCheckpoint(folder)
        self._optimizer = optimizer if wanted.optimizer else None
        self._groups: list[dict[str, Any]] = []
        self._sources: dict[Tensor, tuple[SavedGroup, SavedParameter]] = {}
        self.extra = self._saved.extra()
        if wanted.custom_load_fn is None:
            self._check_model()
        if self._optimizer is not None:
            self._match_groups(self._optimizer.param_groups)
        if self._saved.has_optimizer and wanted.counters:
            self.extra["loss_scaler"] = self._saved.loss_scaler()
        if wanted.scheduler and (lost := placeholders_in(self._saved.scheduler)):
            raise CheckpointError(
                f"The scheduler's state in {folder} holds a {lost[0]}, and loading that would run "
                "code from the file. Pass load_lr_scheduler_states=False."
            )
        if lost := placeholders_in(self._saved.client_state):
            warnings.warn(
                f"client_state in {folder} holds a {lost[0]}, which is left as a placeholder, "
                "since loading it would run code from the file.",
                stacklevel=4,
            )

    @property
    def lacks_rates(self) -> bool:
        """Whether the checkpoint has no learning rates, as with "elastic_checkpoint"."""
        return any("lr" not in group.options for group, _ in self._sources.values())

    def _misfit(self, what: str, cause: str) -> CheckpointError:
        return CheckpointError(f"The checkpoint at {self._saved.path} does not fit {what}: {cause}")

    def _check_model(self) -> None:
        live, saved = self._module.state_dict(keep_vars=True), self._saved
        for name, shape in saved.shapes.items():
            if isinstance(live.get(name), Tensor) and live[name].shape != shape:
                shapes = f"{list(shape)} there and {list(live[name].shape)} here"
                raise self._misfit("the model", f"{name!r} has shape {shapes}.")
        faults = [f"it has no {name!r}" for name in live if name not in saved.module]
        faults += [f"the model has no {name!r}" for name in saved.module if name not in live]
        if not live.keys() & saved.module.keys():
            raise self._misfit("the model", f"no name matches; {faults[0]}.")
        if faults and self._wanted.strict:
            way_out = "To load the rest, pass load_module_strict=False."
            raise self._misfit("the model", f"{faults[0]}. {way_out}")

    def _match_groups(self, live_groups: list[dict[str, Any]]) -> None:
        way_out = "To start the optimizer anew, pass load_optimizer_states=False."
        if not self._saved.has_optimizer:
            raise self._misfit("the optimizer", f"it has no optimizer state. {way_out}")
        names: dict[Tensor, str] = {p: name for name, p in self._module.named_parameters()}
        self._groups = [{k: v for k, v in each.items() if k != "params"} for each in live_groups]
        filled = named_members(live_groups, names)
        saved_groups = self._saved.saved_groups(list(filled.values()))
        if len(saved_groups) != len(filled):
            counts = f"{len(saved_groups)} parameter groups, not {len(filled)}"
            raise self._misfit("the optimizer", f"it has {counts}. {way_out}")
        for (index, params), saved in zip(filled.items(), saved_groups, strict=True):
            if fault := _group_fault(saved, self._groups[index], params):
                raise self._misfit("the optimizer", f"in group {index}, {fault}. {way_out}")
            self._sources.update((params[str(p.name)], (saved, p)) for p in saved.parameters)
            self._groups[index].update(
                (key, read(value))
                for key, value in saved.options.items()
                if key not in _NOT_RESTORED
            )

    @torch.no_grad()
    def run(self, ranks: Ranks) -> None:
        with ranks.together():
            self._load_model()
            self._refine_weights()
            if self._optimizer is not None:
                controls = Controls(self._optimizer)
                controls.load_whole_state(list(self._sources), self._whole_state, self._groups)

    def _load_model(self) -> None:
        saved, custom = self._saved.module, self._wanted.custom_load_fn
        live = {} if custom else dict(self._module.named_parameters(remove_duplicate=False))
        # What stage 3 spread over the files is joined a tensor at a time: all of it may not fit.
        spread = {name: v for name, v in saved.items() if isinstance(v, Spread) and name in live}
        # Plain tensors stay mapped from the file, since the model copies them.
        state = {
            name: v if isinstance(v, Tensor) else read(v)
            for name, v in saved.items()
            if name not in spread
        }
        if custom is not None:
            custom(src=state, dst=self._module)
        else:
            self._module.load_state_dict(state, strict=self._wanted.strict and not spread)
        for name, value in spread.items():
            live[name].copy_(value.read())

    def _refine_weights(self) -> None:
        """Give an fp32 model the masters of a 16-bit run, in place of their rounded copies."""
        for param, (_, saved) in self._sources.items():
            stored = self._saved.module.get(str(saved.name))
            is_rounded = isinstance(stored, Tensor) and stored.itemsize < param.itemsize
            if is_rounded and saved.master and self._wanted.custom_load_fn is None:
                param.copy_(saved.master.read())

    def _whole_state(self, param: Tensor) -> dict[str, Any]:
        """Read a parameter's full state to the CPU, and reshape it from DeepSpeed's flat form."""
        group, saved = self._sources[param]
        state = read_state(group, saved)
        if saved.master is not None:
            state["master_weight"] = saved.master.read()
        return in_shape_of(param, state)


def _group_fault(
    saved: SavedGroup, options: dict[str, Any], params: dict[str, Tensor]
) -> str | None:
    if odd := telling_option(saved.options, options):
        return f"only one of the two has {odd!r}, so they are different optimizers"
    way_out = "Freeze and group the parameters as the run that saved did"
    for each in saved.parameters:
        if each.name not in params:
            return f"the optimizer has no {each.name!r}. {way_out}"
        if each.master is not None and each.master.shape != params[each.name].shape:
            return f"{each.name!r} has another shape"
    listed = {each.name for each in saved.parameters}
    for name, param in params.items():
        if param.requires_grad and param.numel() and name not in listed:
            return f"it has no {name!r}. {way_out}"
    return None
