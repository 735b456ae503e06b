"""Lightning's checkpoint dictionaries, as folders of `shardwise.save_checkpoint`.

The folder's `extra` holds, under `_REST`, the bytes of what Lightning would have pickled beside the
weights and the optimizers. That part can so hold whatever a `.ckpt` can, and is loaded with the
caller's `weights_only`.
"""

import copy
import io
import os
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

import shardwise
from shardwise.integration import Ranks, is_sharded, locate

from ._dtensors import cut_like
from ._optimizers import Group
from ._weights import is_stock_io, live_entries

_REST = "lightning"
_UNREAD = Ellipsis  # stays itself in a deep copy
Path = str | os.PathLike[str]


class Weights(nn.Module):
    """A module's state dict as hooks and filters have left it, in the form of a module."""

    def __init__(self, module: nn.Module, entries: Mapping[str, Any]) -> None:
        super().__init__()
        live = live_entries(module)
        # The parameters themselves, by which ties are found and optimizer state is named.
        self.entries = {
            key: live[key] if _is_alias(value, live.get(key)) else value
            for key, value in entries.items()
        }
        self.versions = getattr(entries, "_metadata", None)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.entries

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Do nothing: `load_checkpoint` fills the entries, and the module's hooks run later."""


def _is_in_parts(value: Any) -> bool:
    return is_sharded(value) or isinstance(value, DTensor)


def _is_alias(value: Any, live: Any) -> bool:
    def place(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    are_dense = all(isinstance(x, Tensor) and x.layout == torch.strided for x in (value, live))
    if isinstance(value, DTensor) and isinstance(live, DTensor):
        return _is_alias(value.to_local(), live.to_local())
    # Asking a sharded parameter for its address would gather it.
    return are_dense and not any(map(_is_in_parts, (value, live))) and place(value) == place(live)


def save(
    path: Path,
    weights: Mapping[str, Weights],
    optimizers: Mapping[str, Optimizer],
    rest: Mapping[str, Any],
    process_group: Group,
) -> None:
    """Collective. Save a checkpoint as a folder. As in a `.ckpt`, `rest` is rank 0's."""
    ranks = Ranks("save_checkpoint", process_group, error=shardwise.CheckpointError).rendezvous()
    # Counters such as the epoch are also saved outside the pickle, for `shardwise inspect`.
    extra: dict[str, Any] = {
        key: value for key, value in rest.items() if type(value) is int and type(key) is str
    }
    with ranks.together():
        if ranks.rank == 0:
            stream = io.BytesIO()
            layout = {name: (list(each.entries), each.versions) for name, each in weights.items()}
            torch.save({"weights": layout, "rest": dict(rest)}, stream)
            extra[_REST] = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
    # A lone model is stored without a prefix, so that `shardwise export` gives its state dict.
    model = next(iter(weights.values())) if len(weights) == 1 else weights or None
    shardwise.save_checkpoint(
        path, model=model, optimizer=optimizers, extra=extra, process_group=process_group
    )


def is_folder(path: Any, checkpoint_io: object = None) -> bool:
    """Whether `path` is a folder. URLs of a plugin, or of the web, are left to Lightning."""
    if not isinstance(path, str | os.PathLike):
        return False
    text = os.fspath(path)
    has_plugin = checkpoint_io is not None and not is_stock_io(checkpoint_io)
    if has_plugin or not text or text.startswith(("http://", "https://")):
        return os.path.isdir(path)
    return locate(path).is_dir()


@dataclass
class Contents:
    """What a folder holds: Lightning's dictionary, and the optimizers by name.

    `model` and `optimizer` are those that DeepSpeed or FSDP saved under no name.
    """

    entries: dict[str, Any]
    optimizers: dict[str, Any]
    model: "SavedWeights | None" = None
    optimizer: Any = None


def is_ours(checkpoint: Any) -> bool:
    return ("extra", _REST) in checkpoint


def read(checkpoint: Any, weights_only: bool | None) -> Contents:
    """What `save` wrote. Weights and state are not read yet."""
    stream = io.BytesIO(checkpoint.read(("extra", _REST)).numpy())
    saved = torch.load(stream, map_location="cpu", weights_only=weights_only)
    for name, (keys, versions) in saved["weights"].items():
        prefix = f"{name}." if len(saved["weights"]) > 1 else ""
        saved["rest"][name] = _OwnWeights(checkpoint, prefix, keys, versions)
    names = checkpoint.optimizer_names
    return Contents(saved["rest"], {name: SavedOptimizer(checkpoint, name) for name in names})


class SavedWeights(UserDict[str, Any]):
    """A module's state dict, whose entries are read only if somebody looks at them."""

    def __init__(self, keys: list[str], read: Callable[[str], Any], versions: Any = None) -> None:
        super().__init__(dict.fromkeys(keys, _UNREAD))
        self.names, self.read, self._metadata = keys, read, versions

    def __getitem__(self, key: str) -> Any:
        if self.data[key] is _UNREAD:
            self.data[key] = self.read(key)
        return self.data[key]

    def __or__(self, other: Any) -> Any:
        return self.whole() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.whole()

    def whole(self) -> dict[str, Any]:
        entries = OrderedDict(self)
        vars(entries)["_metadata"] = self._metadata
        return entries

    def finest(self) -> dict[str, Any]:
        """As `whole`, with the master weights in place of their 16-bit roundings."""
        return self.whole()

    @torch.no_grad()
    def load_shards(self, module: nn.Module, params: dict[str, Any], process_group: Group) -> None:
        """Collective. Fill these sharded parameters of the module, never holding all in full."""
        for key, param in params.items():
            value = self.read(key)
            if value.shape != param.shape:
                raise shardwise.CheckpointError(
                    f"{key!r} has shape {list(value.shape)} in the checkpoint, and "
                    f"{list(param.shape)} in the model."
                )
            param.copy_(cut_like(param, value))


class _OwnWeights(SavedWeights):
    """The weights in a folder that `save` wrote, from which a rank can read just its shards."""

    def __init__(self, checkpoint: Any, prefix: str, keys: list[str], versions: Any) -> None:
        super().__init__(keys, lambda key: checkpoint.read(("model", self._name(key))), versions)
        self.checkpoint, self.prefix = checkpoint, prefix

    def _name(self, key: str) -> str:
        # The checkpoint's names leave out the prefix that torch.compile adds.
        return self.prefix + key.replace("_orig_mod.", "")

    def finest(self) -> dict[str, Any]:
        weights = self.checkpoint.weights()
        self.update({key: weights[self._name(key)] for key in self.names})
        return self.whole()

    def load_shards(self, module: nn.Module, params: dict[str, Any], process_group: Group) -> None:
        weights = Weights(module, {key: params.get(key) for key in self.names})
        model = {self.prefix[:-1]: weights} if self.prefix else weights
        shardwise.load_checkpoint(
            self.checkpoint.path, model=model, strict=False, process_group=process_group
        )


def read_weights(saved: dict[str, Any]) -> None:
    """Replace each `SavedWeights` in `saved` by an ordinary state dict, read in full."""
    saved.update({k: v.whole() for k, v in saved.items() if isinstance(v, SavedWeights)})


def fill(module: nn.Module, saved: Any, process_group: Group) -> Any:
    """Collective. Load each rank's shards, and return the state dict for `load_state_dict`.

    A sharded parameter or DTensor whose entry no hook has read is filled here, and is then its own
    entry.
    """
    if not isinstance(saved, SavedWeights):
        return saved
    if type(module).load_state_dict is not nn.Module.load_state_dict:  # it may leave entries out
        return saved.whole()
    live = live_entries(module)
    unread = {key for key, value in saved.data.items() if value is _UNREAD}
    unread.intersection_update(*Ranks("load_checkpoint", process_group).gather(unread))
    if direct := {key: each for key, each in live.items() if key in unread and _is_in_parts(each)}:
        saved.load_shards(module, direct, process_group)
    entries = copy.copy(saved)
    entries.update(direct)
    return entries.whole()


class SavedOptimizer(Mapping[str, Any]):
    """An optimizer's state dict, which is read in full only if somebody looks into it."""

    def __init__(self, checkpoint: Any, name: str) -> None:
        self.checkpoint, self.name = checkpoint, name

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return dict(self.checkpoint.optimizer_state(self.name))

    def __getitem__(self, key: str) -> Any:
        return self._whole[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)

    def __repr__(self) -> str:
        return f"SavedOptimizer({self.name!r} in {self.checkpoint.path})"


def load_optimizer(optimizer: Optimizer, state: Any, process_group: Group) -> None:
    """Collective. Load the optimizer's shards, or the full state if a hook may have edited it."""
    if not isinstance(state, SavedOptimizer) or "_whole" in vars(state):
        optimizer.load_state_dict(dict(state))
        return
    path, named = state.checkpoint.path, {state.name: optimizer}
    shardwise.load_checkpoint(
        path, optimizer=named, random_state=False, process_group=process_group
    )
