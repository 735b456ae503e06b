"""Lightning's checkpoint dictionaries, as folders of `shardwise.save_checkpoint`.

The folder's `extra` holds, under `_REST`, the bytes of what Lightning would have pickled beside the
weights and the optimizers. So that part takes what a `.ckpt` takes, and `weights_only` rules it.
"""

import io
import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

import shardwise
from shardwise._transport.group import Group
from shardwise._transport.rendezvous import meet

if TYPE_CHECKING:
    from shardwise._checkpoint.reader import Checkpoint

_REST = "lightning"
Path = str | os.PathLike[str]


class Weights(nn.Module):
    """A module's state dict as hooks and filters have left it, in the form of a module."""

    def __init__(self, module: nn.Module, entries: Mapping[str, Any]) -> None:
        super().__init__()
        live = module.state_dict(keep_vars=True)
        # The parameters themselves, by which ties are found and optimizer state is named.
        self.entries = {
            key: live[key] if _is_alias(value, live.get(key)) else value
            for key, value in entries.items()
        }
        self.versions = getattr(entries, "_metadata", None)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.entries


def _is_alias(value: Any, live: Any) -> bool:
    def place(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    are_dense = all(isinstance(x, Tensor) and x.layout == torch.strided for x in (value, live))
    return are_dense and place(value) == place(live)


def save(
    path: Path,
    weights: Mapping[str, Weights],
    optimizers: Mapping[str, Optimizer],
    rest: Mapping[str, Any],
    process_group: ProcessGroup | None,
) -> None:
    """Collective. As in a `.ckpt`, `rest` is rank 0's."""
    meet(process_group, "save_checkpoint")
    # Counters such as the epoch are repeated in the open, for `shardwise inspect`.
    extra: dict[str, Any] = {
        key: value for key, value in rest.items() if type(value) is int and type(key) is str
    }
    group, problem = Group.resolve(process_group), None
    if group.rank == 0:
        stream = io.BytesIO()
        layout = {name: (list(each.entries), each.versions) for name, each in weights.items()}
        try:
            torch.save({"weights": layout, "rest": dict(rest)}, stream)
            extra[_REST] = torch.frombuffer(stream.getbuffer(), dtype=torch.uint8)
        except Exception as error:
            problem = error
    _raise_on_every_rank(group, problem)
    # A lone model is stored without a prefix, so that `shardwise export` gives its state dict.
    model = next(iter(weights.values())) if len(weights) == 1 else weights or None
    shardwise.save_checkpoint(
        path, model=model, optimizer=optimizers, extra=extra, process_group=process_group
    )


def _raise_on_every_rank(group: Group, problem: Exception | None) -> None:
    messages = group.gather_objects(None if problem is None else str(problem))
    if problem is not None:
        raise problem
    for rank, message in enumerate(messages):
        if message is not None:
            raise shardwise.CheckpointError(f"On rank {rank}: {message}")


def is_folder(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isdir(path)


def load(
    path: Path, weights_only: bool | None, process_group: ProcessGroup | None
) -> tuple[dict[str, Any], dict[str, "SavedOptimizer"]]:
    """Collective. The saved dictionary with its weights on the CPU, and the optimizers, unread."""
    from shardwise._checkpoint.reader import Checkpoint  # slow to import

    meet(process_group, "load_checkpoint")
    group, problem = Group.resolve(process_group), None
    try:
        checkpoint = Checkpoint(path)
        checkpoint.verify(group.rank, group.size)
    except (OSError, shardwise.CheckpointError) as error:
        problem = error
    _raise_on_every_rank(group, problem)
    if ("extra", _REST) not in checkpoint:
        raise shardwise.CheckpointError(
            f"{path} was not saved through Lightning. Load it with shardwise.load_checkpoint."
        )
    stream = io.BytesIO(checkpoint.read(("extra", _REST)).numpy())
    saved = torch.load(stream, map_location="cpu", weights_only=weights_only)
    for name, (keys, versions) in saved["weights"].items():
        prefix = f"{name}." if len(saved["weights"]) > 1 else ""
        entries = OrderedDict((key, checkpoint.read(("model", prefix + key))) for key in keys)
        vars(entries)["_metadata"] = versions
        saved["rest"][name] = entries
    names = checkpoint.optimizer_names
    return saved["rest"], {name: SavedOptimizer(checkpoint, name) for name in names}


class SavedOptimizer(Mapping[str, Any]):
    """An optimizer's state dict, which is read whole only if somebody looks into it."""

    def __init__(self, checkpoint: "Checkpoint", name: str) -> None:
        self._checkpoint, self._name = checkpoint, name

    @cached_property
    def _whole(self) -> dict[str, Any]:
        return self._checkpoint.optimizer_state(self._name)

    def __getitem__(self, key: str) -> Any:
        return self._whole[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)

    def __repr__(self) -> str:
        return f"SavedOptimizer({self._name!r} in {self._checkpoint.path})"

    def load_into(self, optimizer: Optimizer, process_group: ProcessGroup | None) -> None:
        """Collective. Each rank reads only its pieces, unless a hook may have edited the whole."""
        if "_whole" in vars(self):
            optimizer.load_state_dict(self._whole)
            return
        shardwise.load_checkpoint(
            self._checkpoint.path,
            optimizer={self._name: optimizer},
            random_state=False,
            process_group=process_group,
        )


def load_optimizer(optimizer: Optimizer, state: Any, process_group: ProcessGroup | None) -> None:
    if isinstance(state, SavedOptimizer):
        state.load_into(optimizer, process_group)
    else:
        optimizer.load_state_dict(state)
