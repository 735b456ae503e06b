"""Loading one optimizer's state, of which a rank reads only the pieces that it holds."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer, SparseAdam

from shardwise._optim.inner import start_missing_state
from shardwise._optim.pieces import MASTER_KEY, Region
from shardwise._optim.trial import is_stock
from shardwise._params.parameters import parameters_of
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU
from shardwise._utils.dtensors import local_of

from . import enums, matching
from .chunks import Box, KeyPath, boxes_of_full, boxes_of_piece
from .files import CheckpointError
from .models import ModelState
from .optimizers import sharded_state, unwrapped
from .reader import Checkpoint

# These options keep their live values: they belong to the job that loads, on whose device a saved
# choice may not even work.
_OWN_OPTIONS = ("fused", "foreach", "capturable", "param_names")


def _hyperparameters(saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved group's options merged with the live group's, without `params`.

    Saved values win, except for `_OWN_OPTIONS`. Enums and tensors are adapted to the class and the
    device of the live value.
    """
    group = {key: value for key, value in saved.items() if key not in _OWN_OPTIONS}
    for key, value in live.items():
        if key in _OWN_OPTIONS or (key not in group and key != "params"):
            group[key] = value
        elif isinstance(value, Enum):
            group[key] = enums.in_class_of(value, group[key])
        elif isinstance(value, Tensor) and isinstance(group.get(key), Tensor):
            group[key] = group[key].to(value.device)
    return group


def _buffer_for(
    stored: Tensor | None, param: Tensor, region: Region | None, device: torch.device | None
) -> Tensor | None:
    """Allocate an uninitialised buffer for this rank's piece of a state tensor.

    Returns None unless the stored state has the parameter's shape and is not a scalar. `region` is
    None for a plain optimizer, which holds the full tensor.
    """
    if stored is None or stored.shape != param.shape or not param.dim():
        return None
    if region is None or region.whole:
        # Fused kernels need the state to have the parameter's strides.
        like = param if region is None else local_of(param)
        if region is not None and like.shape != region.shape:  # an update gathers this DTensor
            return torch.empty(region.shape, dtype=stored.dtype, device=device)
        return torch.empty_like(like, dtype=stored.dtype, device=device)
    return torch.empty(region.stop - region.start, dtype=stored.dtype, device=device)


def _boxes(piece: Tensor, region: Region | None) -> list[Box]:
    return boxes_of_full(piece) if region is None else boxes_of_piece(piece, region)


class OptimizerLoad:
    """The load of one optimizer, split into a check and a change.

    The constructor matches parameters and groups and reads every pickled object, raising if
    anything does not fit. It changes nothing, so all ranks can check all optimizers before any
    calls `run`, the only method that changes the optimizer.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        name: str,
        optimizer: Optimizer,
        models: ModelState,
        strict: bool,
        elsewhere: Collection[str] = (),
    ) -> None:
        """`elsewhere` has the names that other stages of a pipeline hold."""
        self._checkpoint, self._name, self._optimizer = checkpoint, name, optimizer
        self._names = matching.match_parameters(
            checkpoint, name, optimizer, models, strict, elsewhere
        )
        self._models, self._keys = models, checkpoint.state_keys(name)
        saved, self._shared, self._other = checkpoint.optimizer_objects(name)
        if checkpoint.has_lost_shared_state(name):
            warnings.warn(
                f"Each of the {checkpoint.ranks} ranks that saved {checkpoint.path} had optimizer "
                "state of its own in its groups, or under keys that are no parameters, and only "
                "rank 0's is loaded. "
                f"Load it on {checkpoint.ranks} ranks, and move on from there by state_dict().",
                stacklevel=2,
            )
        self._groups = [
            _hyperparameters(*pair) for pair in zip(saved, optimizer.param_groups, strict=True)
        ]
        checkpoint.require_readable(p for each in self._names for p in self._paths(each).values())
        if not checkpoint.manifest["version"]:
            self._require_complete_state()

    def _require_complete_state(self) -> None:
        """Raise if a parameter's state in a stock DCP checkpoint lacks a key that `step` needs.

        Stock DCP does not record which keys there should be. So a copy of the optimizer is stepped
        on one-element tensors with the saved keys, and a `KeyError` shows a missing one. Only
        torch's own classes, other than LBFGS, are checked.
        """
        inner = unwrapped(self._optimizer)
        trial = torch_private.bare_copy(getattr(inner, "local_optimizer", inner))
        if not is_stock(type(trial)) or type(trial) is LBFGS:
            return
        trial.state = defaultdict(dict)
        for saved, live in zip(self._groups, self._optimizer.param_groups, strict=True):
            group = {**saved, "fused": None, "foreach": False, "capturable": False}
            group = torch_private.map_tensors(lambda each: each.to(CPU, copy=True), group)
            for param in (param for param in live["params"] if self._paths(param)):
                tiny = torch.ones((1,) * param.dim(), device=CPU)
                tiny.grad = tiny.to_sparse() if type(trial) is SparseAdam else tiny.clone()
                trial.param_groups = [{**group, "params": [tiny]}]
                for key, path in self._paths(param).items():
                    like = self._checkpoint.template(path)
                    trial.state[tiny][key] = (
                        self._checkpoint.read(path)
                        if like is None
                        else torch.ones((1,) * like.dim(), device=CPU)
                    )
                try:
                    trial.__setstate__({})  # migrates state that an older torch saved
                    torch_private.step_without_hooks(trial)
                except KeyError as error:
                    raise CheckpointError(
                        f"The checkpoint at {self._checkpoint.path} is damaged, or is another "
                        f"optimizer's: the state of {self._names[param]!r} has no {error}."
                    ) from error
                trial.state.clear()

    def _paths(self, param: Tensor) -> dict[str, KeyPath]:
        """Return the checkpoint path of each key of a parameter's state, except its master."""
        name = self._names[param]
        return {
            key: self._checkpoint.state_path(self._name, name, key)
            for key in self._keys.get(name, ())
        }

    def _master_source(self, param: Tensor, with_model: Collection[str]) -> KeyPath | None:
        """Return the path from which to read a parameter's master, or None if there is none.

        If the weight is being loaded too, and its most precise saved copy has another dtype than
        `param`, that copy is used, unless the parameter is frozen and has no saved state. Otherwise
        this optimizer's saved master is used.
        """
        name, weight = self._names[param], self._models.name_of(param)
        if weight and weight in with_model and (param.requires_grad or name in self._keys):
            path = self._checkpoint.finest_copy(weight)
            stored = self._checkpoint.template(path)
            if stored is not None and stored.dtype != param.dtype:
                return path
        return self._checkpoint.master_path(self._name, name)

    def run(self, with_model: Collection[str]) -> None:
        """Replace the optimizer's state and hyperparameters with the saved ones.

        `with_model` names the model entries that have just been loaded.
        """
        if (sharded := sharded_state(self._optimizer)) is None:
            self._run_plain()
            return
        sources = {param: self._master_source(param, with_model) for param in self._names}
        held = [param for param in sources if sources[param] or self._paths(param)]
        # Drop the old state before reading the new, so that the two are never held together.
        sharded.install({}, self._groups, self._shared, self._other)
        regions = sharded.regions(held)
        state = self._read_state(regions, sharded.offload.state_device)
        sharded.install(state, self._groups, self._shared, self._other)
        # The masters exist already, and are read into their own memory.
        for param, region in regions.items():
            if (source := sources[param]) and (master := sharded.master(param)) is not None:
                self._checkpoint.read_into(source, _boxes(master, region.of(MASTER_KEY)))

    def _run_plain(self) -> None:
        params = parameters_of(self._optimizer)
        for param in params:
            self._optimizer.state.pop(param, None)
        read = self._read_state(dict.fromkeys(params))
        state = {index: read[param] for index, param in enumerate(params) if read[param]}
        indices = iter(range(len(params)))
        for group, live in zip(self._groups, self._optimizer.param_groups, strict=True):
            group["params"] = [next(indices) for _ in live["params"]]
        self._optimizer.load_state_dict(
            {"state": {**state, **self._shared}, "param_groups": self._groups, **self._other}
        )
        start_missing_state(self._optimizer)

    def _read_state(
        self, regions: Mapping[Tensor, Region | None], device: torch.device | None = None
    ) -> dict[Tensor, dict[str, Any]]:
        """Read this rank's region of each parameter's state.

        All state buffers are allocated before any is filled. Otherwise they would alternate with
        the temporary buffers of the reads, and fragment the heap.
        """

        def at(param: Tensor, key: str) -> Region | None:
            return None if (region := regions[param]) is None else region.of(key)

        state: dict[Tensor, dict[str, Any]] = {
            param: {
                key: _buffer_for(self._checkpoint.template(path), param, at(param, key), device)
                for key, path in self._paths(param).items()
            }
            for param in regions
        }
        for param, entry in state.items():
            for key, path in self._paths(param).items():
                if entry[key] is None:
                    entry[key] = self._checkpoint.read(path)
                else:
                    self._checkpoint.read_into(path, _boxes(entry[key], at(param, key)))
        return state
