"""One tag's folder, as real DeepSpeed wrote it at any stage."""

import contextlib
import copy
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwise import CheckpointError

from . import groups
from .folder import (
    MODEL_FILES,
    OPTIMIZER_FILES,
    as_given,
    files_by_rank,
    is_deepspeed_folder,
    no_checkpoint,
)
from .groups import Mismatch, SavedGroup, SavedParameter, Spread
from .unpickle import Placeholder, load_file

COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# The script's client_state is whatever else the model file holds.
_OWN_KEYS = {
    *COUNTERS,
    *("module", "buffer_names", "param_shapes", "shared_params", "optimizer", "lr_scheduler"),
    *("frozen_param_shapes", "frozen_param_fragments", "data_sampler", "random_ltd"),
    *("dp_world_size", "mp_world_size", "ds_config", "ds_version"),
    *("sparse_tensor_module_names", "csr_tensor_module_names"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}


class DeepSpeedCheckpoint:
    """A checkpoint of real DeepSpeed, opened for reading.

    The files are mapped, and a tensor is read only when it is asked for. The optimizer's files
    are opened on first use, so the weights of a stage-1 or stage-2 run can be read without them.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not is_deepspeed_folder(folder):
            raise no_checkpoint(as_given(folder))
        if "://" in os.fspath(folder):
            raise CheckpointError(
                f"{folder} was saved by DeepSpeed, whose files are mapped into memory. Download "
                "that folder first."
            )
        self.path = Path(folder)
        self._model_files = files_by_rank(self.path, MODEL_FILES)
        self._optimizer_files = files_by_rank(self.path, OPTIMIZER_FILES)
        self.files = sorted([*self._model_files.values(), *self._optimizer_files.values()])
        [self._model] = self._load(self._model_files, 1, "model")
        with self._reading():
            self.ranks = int(self._model["dp_world_size"])
            self.version = str(self._model.get("ds_version", "unknown"))
            self.stage = self._find_stage()
            self.counters = {key: int(self._model[key]) for key in COUNTERS if key in self._model}
            self.scheduler = copy.deepcopy(self._model.get("lr_scheduler"))
            own = {key: value for key, value in self._model.items() if key not in _OWN_KEYS}
            self.client_state: dict[str, Any] = copy.deepcopy(own)
            self.aliases = self._find_aliases()
            self.module = self._find_entries()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Mismatch as error:
            raise CheckpointError(f"The optimizer in {self.path} does not fit: {error}.") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(
                f"{self.path} is damaged, or not laid out as DeepSpeed 0.20 and earlier lay out a "
                f"checkpoint ({type(error).__name__}: {error})."
            ) from error

    def _load(self, files: Mapping[int, Path], count: int, what: str) -> list[dict[str, Any]]:
        if missing := [str(rank) for rank in range(count) if rank not in files]:
            raise CheckpointError(
                f"{self.path} lacks the {what} file of rank {', '.join(missing)}. If each node "
                "saved to its own disk, copy all their files into one folder."
            )
        return [load_file(files[rank]) for rank in range(count)]

    def _find_stage(self) -> int:
        if self._model_files[0].name.startswith("zero_pp_rank"):
            return 3
        if not self._model.get("param_shapes"):
            return 0
        config = self._model.get("ds_config")
        zero = config.get("zero_optimization") if isinstance(config, dict) else None
        return 2 if isinstance(zero, dict) and str(zero.get("stage")) == "2" else 1

    def _find_aliases(self) -> dict[str, str]:
        if self.stage == 3:
            return dict(self._model.get("shared_params") or {})
        # DeepSpeed's own list goes by address alone, which also ties empty tensors.
        first_names: dict[Any, str] = {}
        sources = {
            name: first_names.setdefault((value.data_ptr(), value.shape, value.stride()), name)
            for name, value in self._model["module"].items()
            if isinstance(value, Tensor) and value.numel()
        }
        return {name: source for name, source in sources.items() if name != source}

    def _find_entries(self) -> dict[str, Any]:
        """The model's state dict. At stage 3, a parameter is a `Spread` over the ranks' files."""
        module = dict(self._model["module"] or {})
        if self.stage < 3:
            return module
        sharded = {p.name: p.master for group in self.saved_groups() for p in group.parameters}
        if frozen := self._model.get("frozen_param_shapes"):
            files = self._load(self._model_files, self.ranks, "model")
            for name, shape in frozen.items():
                parts = [file["frozen_param_fragments"][name] for file in files]
                sharded[name] = Spread(parts, torch.Size(shape))
        entries = {}
        for name, value in module.items():
            if self.aliases.get(name, name) in sharded:
                entries[name] = sharded[self.aliases.get(name, name)]
            elif not isinstance(value, Tensor) or name in self._model["buffer_names"]:
                entries[name] = value
        return entries

    @cached_property
    def _shards(self) -> list[dict[str, Any]]:
        if (self.path / "offloaded_tensors").exists():
            raise CheckpointError(
                f"{self.path} keeps its state in NVMe swap files, which cannot be read. Load it "
                "in DeepSpeed, and save it again without offload."
            )
        files = self._load(self._optimizer_files, self.ranks, "optimizer")
        with self._reading():
            shards = [file["optimizer_state_dict"] for file in files]
            for rank, shard in enumerate(shards):
                counts = shard["partition_count"]
                if set(counts if isinstance(counts, list) else [counts]) != {self.ranks}:
                    raise ValueError(f"{self._optimizer_files[rank].name} is from another run")
        return shards

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizer_files or self._model.get("optimizer"))

    def saved_groups(self, live: Sequence[Mapping[str, Tensor]] | None = None) -> list[SavedGroup]:
        """The saved parameter groups.

        `live` has the non-empty groups of the optimizer to fill; only stage 0 needs them.
        """
        with self._reading():
            if self.stage == 0:
                saved, module = self._model.get("optimizer"), self._model["module"]
                sources = {name: module[name] for name in module if name not in self.aliases}
                return groups.of_stage_0(saved, sources, live) if saved else []
            listed = self._model["param_shapes"]
            shapes = [{name: torch.Size(each[name]) for name in each} for each in listed]
            read = groups.of_stage_3 if self.stage == 3 else groups.of_stage_1_or_2
            return read(self._shards, shapes)

    def loss_scaler(self) -> dict[str, Any]:
        """The loss scaler's fields by name."""
        saved = self._shards[0].get("loss_scaler") if self.stage else self._model.get("optimizer")
        fields = saved.state if isinstance(saved, Placeholder) else saved
        return dict(fields) if isinstance(fields, dict) else {}

    @cached_property
    def named_groups(self) -> list[SavedGroup]:
        return self.saved_groups() if self.has_optimizer else []

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        entries = self.module.items()
        return {name: value.shape for name, value in entries if isinstance(value, Tensor | Spread)}

    def weights(self, exclude_frozen: bool = False) -> dict[str, Any]:
        """The model's state dict with nothing below fp32. Tied names share one tensor."""
        if self.stage and not self.has_optimizer:
            warnings.warn(
                f"{self.path} has no optimizer files, so these are the model's own weights, not "
                "the fp32 masters.",
                stacklevel=2,
            )
        masters = {p.name: p.master for g in self.named_groups for p in g.parameters if p.master}
        buffers = self._model.get("buffer_names") or ()
        if exclude_frozen and not masters:
            raise CheckpointError(f"{self.path} does not record which parameters were frozen.")
        values = {}
        for name, value in self.module.items():
            is_frozen = name in self.shapes and name not in masters and name not in buffers
            if name not in self.aliases and not (exclude_frozen and is_frozen):
                values[name] = _widened(read(masters.get(name, value)))
        sources = {name: self.aliases.get(name, name) for name in self.module}
        return {name: values[source] for name, source in sources.items() if source in values}

    def optimizer_state(self) -> dict[str, Any] | None:
        """A plain torch state dict for an optimizer over `weights()`, or None if none was saved."""
        if not self.has_optimizer:
            return None
        state, described, index = {}, [], 0
        for group in self.named_groups:
            options = {key: value for key, value in group.options.items() if key != "step"}
            options["params"] = list(range(index, index + len(group.parameters)))
            if all(parameter.name for parameter in group.parameters):
                options["param_names"] = [parameter.name for parameter in group.parameters]
            described.append(options)
            for parameter in group.parameters:
                if parameter.state:
                    state[index] = read_state(group, parameter)
                index += 1
        return {"state": state, "param_groups": described}

    def extra(self) -> dict[str, Any]:
        """The counters, scheduler and client state, as the engine's own checkpoints hold them."""
        return {**self.counters, "lr_scheduler": self.scheduler, "client_state": self.client_state}


def read(value: Any) -> Any:
    """A copy that no longer depends on the files."""
    if isinstance(value, Spread):
        return value.read()
    return value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def read_state(group: SavedGroup, parameter: SavedParameter) -> dict[str, Any]:
    """Read a parameter's state in torch's form, with `step` as a tensor.

    DeepSpeed's kernels count steps in an int, and its older versions did so for each group.
    """
    state = {key: _widened(read(value)) for key, value in parameter.state.items()}
    step = state.get("step", group.options.get("step"))
    if step is not None:
        state["step"] = torch.tensor(float(step))
    return state


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.is_floating_point() and value.itemsize < 4
    return value.float() if is_narrow else value
