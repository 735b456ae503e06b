"""The checkpoints that the real `DeepSpeedStrategy` and `FSDPStrategy` saved.

Their optimizer state goes by the parameters' names, since its order is not the optimizer's.
"""

import pickle
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwise import CheckpointError, ShardedOptimizer
from shardwise.integration import Controls, Ranks, is_checkpoint, open_checkpoint

from ..deepspeed._saved.checkpoint import DeepSpeedCheckpoint, read, read_state
from ..deepspeed._saved.folder import (
    LATEST,
    MODEL_FILES,
    as_given,
    files_by_rank,
    is_deepspeed_folder,
    tag_folder,
)
from ..deepspeed._saved.matching import in_shape_of, named_members, telling_option
from ..deepspeed._saved.unpickle import placeholders_in
from ._deepspeed import SCALER
from ._folder import Contents, SavedWeights
from ._optimizers import Group

_DEEPSPEED_TAG = "checkpoint"
_FSDP_REST = "meta.pt"
_FSDP_WRAPPER = "_fsdp_wrapped_module"
_WRAPPERS = re.compile(r"\b(_orig_mod|_forward_module|_(fsdp|checkpoint)_wrapped_module)\.")
# These describe the run that saved, or are DeepSpeed's own bookkeeping.
_NOT_RESTORED = {"params", "param_names", "fused", "foreach", "capturable", "step"}


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


@dataclass
class NamedGroup:
    """A saved parameter group: its hyperparameters, and how to read each parameter's state."""

    options: Mapping[str, Any]
    readers: dict[str, Callable[[], dict[str, Any]]]


@dataclass
class NamedState:
    """An optimizer's saved state, by the names of its parameters.

    `groups` is given the live groups, since DeepSpeed's files of stage 0 hold no names.
    """

    groups: Callable[[Sequence[Mapping[str, Tensor]]], list[NamedGroup]]

    def load_into(self, optimizer: Optimizer, process_group: Group) -> None:
        """Collective. Each rank reads one parameter's full state at a time, and keeps its shard."""
        is_sharded = isinstance(optimizer, ShardedOptimizer)
        model = Controls(optimizer).options.module if is_sharded else None  # type: ignore[arg-type]
        if not isinstance(optimizer, ShardedOptimizer) or model is None:
            raise CheckpointError(
                "DeepSpeed and FSDP save an optimizer's state by the names of its parameters. Set "
                "up the model and then the optimizer, and load afterwards."
            )
        with Ranks("load_checkpoint", process_group, error=CheckpointError).together():
            options, readers = self._match(optimizer.param_groups, model)
            Controls(optimizer).load_whole_state(
                list(readers), lambda param: in_shape_of(param, readers[param]()), options
            )

    def _match(
        self, live: list[dict[str, Any]], model: nn.Module
    ) -> tuple[list[dict[str, Any]], dict[Tensor, Callable[[], dict[str, Any]]]]:
        """The hyperparameters of each live group, and the reader of each live parameter."""
        names: dict[Tensor, str] = {p: _bare(name) for name, p in model.named_parameters()}
        params = {_bare(name): p for name, p in model.named_parameters(remove_duplicate=False)}
        options = [{k: v for k, v in group.items() if k != "params"} for group in live]
        filled = named_members(live, names)
        saved = self.groups(list(filled.values()))
        if len(saved) != len(filled):
            raise _misfit(f"it has {len(saved)} parameter groups, not {len(filled)}")
        readers: dict[Tensor, Callable[[], dict[str, Any]]] = {}
        for (index, members), group in zip(filled.items(), saved, strict=True):
            if odd := telling_option(group.options, options[index]):
                raise _misfit(f"only one of the two has {odd!r}, so their classes differ")
            for name, reader in group.readers.items():
                param = members.get(name, params.get(_bare(name)))
                if param is None or (name not in members and names[param] not in members):
                    raise _misfit(f"its group {index} has {name!r}, and the optimizer's does not")
                readers[param] = reader
            for name, param in members.items():
                if param.requires_grad and param.numel() and param not in readers:
                    raise _misfit(f"its group {index} lacks {name!r}")
            kept = group.options.keys() - _NOT_RESTORED
            options[index].update((key, read(group.options[key])) for key in sorted(kept))
        return options, readers


def _misfit(cause: str) -> CheckpointError:
    return CheckpointError(
        f"The saved optimizer does not fit this one: {cause}. Build the optimizer as the saved run "
        "did, or load only the weights."
    )


def by_name(state_dict: Any) -> NamedState | None:
    """The state in an optimizer's state dict, if that lists names where torch's lists numbers."""
    groups = state_dict.get("param_groups", ()) if isinstance(state_dict, dict) else ()
    if not any(isinstance(name, str) for group in groups for name in group["params"]):
        return None
    state = state_dict["state"]

    def reader(name: str) -> Callable[[], dict[str, Any]]:
        return lambda: {key: read(value) for key, value in state.get(name, {}).items()}

    named = [NamedGroup(each, {name: reader(name) for name in each["params"]}) for each in groups]
    return NamedState(lambda _: [group for group in named if group.readers])


def name_fsdp_states(checkpoint: dict[str, Any], model: nn.Module) -> None:
    """Put names into the optimizers' state dicts, if `FSDPStrategy` wrote this Trainer's file.

    The file looks like `ddp`'s, but its numbers count the model's parameters, not the optimizer's.
    Only the state dict's metadata tells.
    """
    if _FSDP_WRAPPER not in (getattr(checkpoint.get("state_dict"), "_metadata", None) or ()):
        return
    names = dict(enumerate(name for name, _ in model.named_parameters()))
    for saved in checkpoint.get("optimizer_states", ()):
        saved["state"] = {names.get(key, str(key)): value for key, value in saved["state"].items()}
        for group in saved["param_groups"]:
            group["params"] = [names.get(key, str(key)) for key in group["params"]]


def read_folder(path: Any, weights_only: bool | None) -> Contents | None:
    """What one of the two strategies saved there, if it did. Weights and state are not read yet."""
    if (as_given(path) / _FSDP_REST).is_file():
        return _read_fsdp(as_given(path), weights_only)
    folder = tag_folder(path)
    return _read_deepspeed(folder, weights_only) if is_deepspeed_folder(folder) else None


def _files_of_original(folder: Path) -> list[Path]:
    """What one of the two strategies wrote into that folder, and would overwrite."""
    if (folder / _FSDP_REST).is_file() and (data := list(folder.glob("*.distcp"))):
        found = [*data, folder / _FSDP_REST, folder / ".metadata"]
    elif is_deepspeed_folder(folder / _DEEPSPEED_TAG):
        found = [folder / name for name in (_DEEPSPEED_TAG, LATEST, "zero_to_fp32.py")]
    else:
        found = []
    return [each for each in found if each.exists()]


@contextmanager
def replacing(path: Any, is_writer: bool) -> Iterator[None]:
    """Around a save: a folder's checkpoint from one of the two strategies makes way for it.

    A run that resumes from `last.ckpt` saves there again. The old files are kept beside the folder
    until the save has succeeded.
    """
    folder = Path(path) if is_writer and "://" not in str(path) else None
    if folder is None or not folder.is_dir() or not (old := _files_of_original(folder)):
        yield
        return
    aside = Path(tempfile.mkdtemp(prefix=f"{folder.name}.replaced-", dir=folder.parent))
    for each in old:
        each.rename(aside / each.name)
    if not any(folder.iterdir()):
        folder.rmdir()  # the new checkpoint may be a file
    try:
        yield
    except BaseException:
        if not (folder.is_file() or is_checkpoint(folder)):
            folder.mkdir(exist_ok=True)
            for each in old:
                (aside / each.name).rename(each)
            aside.rmdir()
        raise
    shutil.rmtree(aside)


def _read_fsdp(folder: Path, weights_only: bool | None) -> Contents:
    saved = open_checkpoint(folder)
    saved.verify()
    rest = torch.load(folder / _FSDP_REST, map_location="cpu", weights_only=weights_only)

    def weights(module: str) -> SavedWeights:
        prefix = f"{module}." if module else ""
        keys = [k.removeprefix(prefix) for k in saved.manifest["model"] if k.startswith(prefix)]
        return SavedWeights(keys, lambda key: saved.read(("model", prefix + key)))

    def state(optimizer: str) -> NamedState:
        keys = saved.state_keys(optimizer)

        def reader(name: str) -> Callable[[], dict[str, Any]]:
            paths = {key: saved.state_path(optimizer, name, key) for key in keys.get(name, ())}
            return lambda: {key: saved.read(path) for key, path in paths.items()}

        members = saved.manifest["optimizers"][optimizer]["groups"]
        named = [
            NamedGroup(options, {each["name"]: reader(each["name"]) for each in group})
            for options, group in zip(saved.optimizer_objects(optimizer)[0], members, strict=True)
        ]
        return NamedState(lambda _: [group for group in named if group.readers])

    rest = {**saved.extra(), **rest, **{name: weights(name) for name in saved.manifest["modules"]}}
    # The Trainer's are optimizer_0, optimizer_1 and so on.
    names = sorted(saved.optimizer_names, key=lambda name: (len(name), name))
    model = None if saved.manifest["modules"] else weights("")
    return Contents(rest, {name: state(name) for name in names}, model)


def _read_deepspeed(folder: Path, weights_only: bool | None) -> Contents:
    saved = DeepSpeedCheckpoint(folder)
    rest = {**saved.counters, **saved.client_state}
    if saved.scheduler is not None:  # the engine's, unless the program's state had this key
        rest["lr_scheduler"] = saved.scheduler
    if lost := {key: kinds[0] for key, value in rest.items() if (kinds := placeholders_in(value))}:
        file = files_by_rank(folder, MODEL_FILES)[0]
        try:
            trusted = torch.load(file, map_location="cpu", weights_only=weights_only, mmap=True)
        except pickle.UnpicklingError:
            key, kind = next(iter(lost.items()))
            raise CheckpointError(
                f"{key!r} in {folder} holds a {kind}, and loading that would run code from the "
                "file. If you trust it, pass weights_only=False, or set "
                "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1."
            ) from None
        rest.update((key, read(trusted[key])) for key in lost)

    masters = {p.name: p.master for group in saved.named_groups for p in group.parameters}
    keys = {_bare(key): key for key in saved.module}

    def weight(name: str) -> Any:
        key = saved.aliases.get(keys[name], keys[name])
        return read(masters.get(key) or saved.module[keys[name]])

    def reader(group: Any, parameter: Any) -> Callable[[], dict[str, Any]]:
        return lambda: (
            read_state(group, parameter)
            | ({"master_weight": parameter.master.read()} if parameter.master else {})
        )

    def groups(live: Sequence[Mapping[str, Tensor]]) -> list[NamedGroup]:
        named = [
            NamedGroup(group.options, {str(p.name): reader(group, p) for p in group.parameters})
            for group in saved.saved_groups(live)
        ]
        scaler = saved.loss_scaler()
        if named and scaler.get("dynamic", True) and "cur_iter" in scaler:
            numbers = {k: v for k, v in scaler.items() if isinstance(v, int | float)}
            named[0].options = {**named[0].options, SCALER: numbers}
        return named

    state = NamedState(groups) if saved.has_optimizer else None
    return Contents(rest, {}, SavedWeights(list(keys), weight), state)
