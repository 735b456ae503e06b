"""The engine's checkpoints: DeepSpeed's tags and `latest` file, around shardwise's format."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

import shardwise
from shardwise import CheckpointError
from shardwise.integration import (
    Ranks,
    is_checkpoint,
    locate,
    open_checkpoint,
    write_atomically,
)

from . import _module_state
from ._arguments import check, check_flags, check_paths, check_tag, listed
from ._config.keys import GATHER_ON_SAVE
from ._getters import ConfigGetters
from ._optimizer import EngineOptimizer
from ._resume import Resumption, Wanted
from ._saved.checkpoint import COUNTERS
from ._saved.folder import LATEST, as_given, is_deepspeed_folder, no_checkpoint, tag_folder
from .runtime.checkpoint_engine import TorchCheckpointEngine

_log = logging.getLogger("shardwise")


class Checkpoints(ConfigGetters):
    """The engine's methods that save and load."""

    module: torch.nn.Module
    _optimizer: EngineOptimizer | None
    lr_scheduler: Any
    device: torch.device
    global_steps: int
    _group: Ranks

    def _ranks(self, operation: str) -> Ranks:
        return Ranks(
            operation, self._group.process_group, self.device, CheckpointError
        ).rendezvous()

    @property
    def checkpoint_engine(self) -> TorchCheckpointEngine:
        """For the script's own files. The engine's checkpoints do not pass through it."""
        return TorchCheckpointEngine()

    @checkpoint_engine.setter
    def checkpoint_engine(self, _: object) -> None:
        raise NotImplementedError(
            "The checkpoint engine cannot be replaced, since shardwise writes its own format. To "
            "save to remote storage, pass a URL to save_checkpoint."
        )

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Save to `save_dir/tag`, by default `global_step{N}`. Every rank must call this."""
        ranks = self._ranks("save_checkpoint")
        with ranks.together():
            check_paths(save_dir=save_dir)
            is_state = isinstance(client_state, Mapping | None)
            check(is_state, "client_state", client_state, "a dict or None")
            check_flags(
                save_latest=save_latest, exclude_frozen_parameters=exclude_frozen_parameters
            )
            tag = _new_tag(f"global_step{self.global_steps}" if tag is None else tag)
            root = locate(save_dir)
        extra = {
            **{name: getattr(self, name) for name in COUNTERS},
            "lr_scheduler": None if self.lr_scheduler is None else self.lr_scheduler.state_dict(),
            "loss_scaler": self._optimizer.loss_scaler.state_dict() if self._optimizer else {},
            "client_state": dict(client_state or {}),
        }
        shardwise.save_checkpoint(
            root / tag,
            model=self.module,
            optimizer=self._optimizer,
            extra=extra,
            exclude_frozen=exclude_frozen_parameters,
            process_group=self._group.process_group,
        )
        ranks = self._ranks("save_checkpoint")
        with ranks.together():
            if save_latest and ranks.rank == 0:
                with write_atomically(root / LATEST) as file:
                    file.write_text(tag, "utf-8")
        return True

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Callable[..., Any] | None = None,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Load what this class or DeepSpeed saved, on any number of ranks. All must call this.

        Returns the tag's folder and the saved `client_state`, or `(None, None)` if there is
        neither a tag nor a `latest` file.
        """
        wanted = Wanted(
            strict=load_module_strict,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
            counters=not load_module_only,
            custom_load_fn=custom_load_fn,
        )
        ranks = self._ranks("load_checkpoint")
        with ranks.together():
            check_paths(load_dir=load_dir)
            check_tag(tag)
            check_flags(
                load_module_strict=load_module_strict,
                load_optimizer_states=load_optimizer_states,
                load_lr_scheduler_states=load_lr_scheduler_states,
                load_module_only=load_module_only,
            )
            _module_state.check_load_fn(custom_load_fn)
            folder = _find(as_given(load_dir), tag)
        if len(set(found := ranks.gather(folder and folder.name))) > 1:
            raise CheckpointError(
                f"The ranks found different tags in {load_dir}: {found}. All must load one tag "
                "from a file system that they share."
            )
        if folder is None:
            if ranks.rank == 0:
                _log.warning(
                    "Nothing was loaded: %s has no %r file, and no tag was given.", load_dir, LATEST
                )
            return None, None
        lacks_rates = False
        if is_checkpoint(folder):
            extra = self._load_own(ranks, folder, wanted)
        else:
            with ranks.together():
                resumption = Resumption(self.module, self._optimizer, folder, wanted)
                extra = resumption.extra
                self._check_scheduler(folder, extra, wanted)
            resumption.run(ranks)
            lacks_rates = resumption.lacks_rates
        self._restore_progress(extra, wanted)
        iteration = getattr(self.lr_scheduler, "last_batch_iteration", -1)
        if lacks_rates and wanted.scheduler and iteration >= 0:
            self.lr_scheduler.step(iteration)
        return str(folder), extra.get("client_state", {})

    def _load_own(self, ranks: Ranks, folder: Path, wanted: Wanted) -> dict[str, Any]:
        with ranks.together():
            checkpoint = open_checkpoint(folder, ranks.rank, ranks.size)
            self._check_scheduler(folder, checkpoint.extra(), wanted)
            if wanted.custom_load_fn is not None:
                checkpoint.verify()
                state = {
                    name: checkpoint.read(("model", name)) for name in checkpoint.manifest["model"]
                }
                wanted.custom_load_fn(src=state, dst=self.module)
        return shardwise.load_checkpoint(
            folder,
            model=self.module if wanted.custom_load_fn is None else None,
            optimizer=self._optimizer if wanted.optimizer else None,
            strict=wanted.strict,
            random_state=False,  # DeepSpeed's scripts seed, or restore the generators, themselves
            process_group=self._group.process_group,
        )

    def _check_scheduler(self, folder: Path, extra: Mapping[str, Any], wanted: Wanted) -> None:
        """Refuse the saved state of another kind of scheduler, which torch would accept."""
        if not wanted.scheduler or self.lr_scheduler is None:
            return
        saved, live = extra.get("lr_scheduler"), self.lr_scheduler.state_dict()
        both_dicts = isinstance(saved, Mapping) and isinstance(live, Mapping)
        if saved is None or (both_dicts and live and not live.keys() & saved.keys()):
            raise CheckpointError(
                f"{folder} has no state of a {type(self.lr_scheduler).__name__}. To start the "
                "schedule anew, pass load_lr_scheduler_states=False."
            )

    def _restore_progress(self, extra: Mapping[str, Any], wanted: Wanted) -> None:
        if wanted.scheduler and self.lr_scheduler is not None:
            self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        if not wanted.counters:
            return
        if self._optimizer is not None:
            self._optimizer.loss_scaler.load_state_dict(extra.get("loss_scaler", {}))
        self.global_steps = extra.get("global_steps", 0)
        self.skipped_steps = extra.get("skipped_steps", 0)
        samples = self.global_steps * self.train_batch_size()
        self.global_samples = extra.get("global_samples", samples)

    def module_state_dict(
        self,
        destination: Any = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        check(isinstance(destination, Mapping | None), "destination", destination, "a dict or None")
        check(isinstance(prefix, str), "prefix", prefix, "a string")
        check_flags(keep_vars=keep_vars, exclude_frozen_parameters=exclude_frozen_parameters)
        if self.zero_optimization_partition_weights() and exclude_frozen_parameters:
            # The frozen weights, which may be nearly all, are never gathered.
            state = self._entries(destination, prefix, True, True)
            return state if keep_vars else _on_the_cpu(state, is_wanted=True)
        return self._entries(destination, prefix, keep_vars, exclude_frozen_parameters)

    def load_module_state_dict(
        self,
        checkpoint: Mapping[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., Any] | None = None,
        fetch_z3_params: bool = False,
        z3_params_to_fetch: Iterable[torch.nn.Parameter] | None = None,
        allowed_missing_keys: Iterable[str] | None = None,
    ) -> None:
        """Load `checkpoint["module"]`, a full state dict, into the model.

        At stage 3, either `fetch` argument makes the call collective, and gives every rank the
        values that rank 0 loaded into those parameters.
        """
        arguments = (self.module, checkpoint, strict, custom_load_fn, allowed_missing_keys)
        is_fetching = fetch_z3_params or z3_params_to_fetch is not None
        if not (is_fetching and self.zero_optimization_partition_weights()):
            check_flags(fetch_z3_params=fetch_z3_params)
            _module_state.load(*arguments)
            return
        ranks = self._ranks("load_module_state_dict")
        with ranks.together():
            check_flags(fetch_z3_params=fetch_z3_params)
            given = self.module.parameters() if z3_params_to_fetch is None else z3_params_to_fetch
            params = listed("z3_params_to_fetch", given, torch.Tensor)
        with shardwise.full_parameters(params, source=0), ranks.together():
            _module_state.load(*arguments)

    def _entries(
        self, destination: Any, prefix: str, keep_vars: bool, exclude_frozen: bool
    ) -> dict[str, Any]:
        state: dict[str, Any] = self.module.state_dict(
            destination=destination, prefix=prefix, keep_vars=keep_vars
        )
        for name, param in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen and not param.requires_grad:
                state.pop(prefix + name, None)
        return state

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """The state dict on rank 0's CPU, and None elsewhere. Fastest if every rank calls it."""
        check_flags(exclude_frozen_parameters=exclude_frozen_parameters)
        if not self.zero_optimization_partition_weights():
            raise ValueError("Only stage 3 has weights to consolidate. Use module_state_dict().")
        is_first = self._group.rank == 0
        state = _on_the_cpu(self._entries(None, "", True, exclude_frozen_parameters), is_first)
        return state if is_first else None

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def save_16bit_model(
        self,
        save_dir: str | os.PathLike[str],
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Rank 0 writes the model's state dict, in the types that it has. No rank waits for it.

        As in DeepSpeed, stage 3 writes nothing and returns False unless the config allows it.
        """
        check_paths(save_dir=save_dir, save_filename=save_filename)
        check(bool(save_filename), "save_filename", save_filename, "a file's name")
        if not self.zero_optimization_partition_weights():
            state: Any = self.module_state_dict(exclude_frozen_parameters=exclude_frozen_parameters)
        elif self.zero_gather_16bit_weights_on_model_save():
            state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        else:
            if self._group.rank == 0:
                _log.warning("save_16bit_model wrote nothing. Set %s to true.", GATHER_ON_SAVE)
            return False
        if self._group.rank == 0:
            write_weights(state, os.path.join(save_dir, save_filename))
        return True

    save_fp16_model = save_16bit_model


def _on_the_cpu(state: dict[str, Any], is_wanted: bool) -> dict[str, Any]:
    """Replace the tensors of `state` by CPU copies, one at a time. Tied names share a copy.

    Without `is_wanted`, this rank only takes part in the all-gathers, and keeps None.
    """
    copies = {}
    for value in state.values():
        if isinstance(value, torch.Tensor) and value not in copies:
            whole = value.detach()
            copies[value] = whole.to("cpu", copy=True) if is_wanted else None
    state.update({name: copies[v] for name, v in state.items() if isinstance(v, torch.Tensor)})
    return state


def _new_tag(tag: object) -> str:
    check_tag(tag)
    name = str(tag)
    if not name or name != name.strip() or name == LATEST:
        raise ValueError(
            f"{name!r} cannot be a tag: it names a folder, and the file {LATEST!r} holds that "
            "name. Choose another, such as 'last'."
        )
    return name


def _find(root: os.PathLike[str], tag: object) -> Any:
    folder = tag_folder(root, tag)
    if is_checkpoint(folder) or is_deepspeed_folder(folder):
        return folder
    if tag is None and folder == root:
        return None
    raise no_checkpoint(folder)


def write_weights(state: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    file = locate(path)
    file.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(file) as partial, partial.open("wb") as stream:
        torch.save(state, stream)
