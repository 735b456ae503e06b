"""The public functions. They import the rest on first use, as DCP is slow to import."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

Models = nn.Module | Mapping[str, nn.Module] | None
Optimizers = Optimizer | Sequence[Optimizer | None] | Mapping[str, Optimizer] | None


def save_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: Models = None,
    optimizer: Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    async_save: bool = False,
    exclude_frozen: bool = False,
    process_group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> Future[None] | None:
    """Save a run to the folder `path`. Every rank must call this.

    Each rank writes its own pieces and nothing is gathered. A checkpoint already at `path` stays
    whole until the new one is, whatever happens to the ranks or the disk.

    Args:
        path: A folder on a file system that all ranks share.
        model: A module (bare, under DDP or compiled), or a dict of named modules.
        optimizer: One optimizer, sharded or plain, or a list or dict of them.
        extra: Plain data, tensors, and objects that have `state_dict()`, such as schedulers and
            scalers. Each rank's random state is saved without being asked for.
        async_save: Return once the state is copied to the CPU, and write it in a thread.
        exclude_frozen: Leave out parameters that do not require gradients.
        process_group: By default the sharded optimizer's, or else the default group.
        timeout: Seconds to wait for the other ranks to call this too. By default rank 0 waits 60.

    Returns:
        With `async_save`, a future whose `result()` waits for the commit or raises its failure.

    Raises:
        CheckpointError: On every rank, if any rank could not do its part.
    """
    from .save import save

    return save(path, model, optimizer, extra, async_save, exclude_frozen, process_group, timeout)


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    model: Models = None,
    optimizer: Optimizers = None,
    extra: Mapping[str, Any] | None = None,
    strict: bool = True,
    random_state: bool | None = None,
    process_group: ProcessGroup | None = None,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Load what `save_checkpoint` wrote, on any number of ranks. Every rank must call this.

    Only what is passed is loaded. The files, names and shapes are checked before anything is
    changed, and no code from the files is run.

    Args:
        path: The checkpoint's folder.
        model: A module, or a dict of some or all of the saved modules.
        optimizer: As it was saved. A dict may leave names out and a list may hold None.
        extra: Objects that have `load_state_dict()`, under the keys they were saved under. They
            are restored in place. Any other value is a default for a key that was not saved.
        strict: Whether the model must have exactly the saved entries, each optimizer the saved
            class, and each object in `extra` a saved state. Shapes must always agree.
        random_state: Whether to restore the random generators; by default, if an optimizer is
            loaded. They are left alone on another number of ranks than saved them.
        process_group: By default the sharded optimizer's, or else the default group.
        timeout: Seconds to wait for the other ranks to call this too. By default rank 0 waits 60.

    Returns:
        The saved `extra`, with each object in it as its state dict.

    Raises:
        FileNotFoundError: If there is no checkpoint at `path`.
        CheckpointError: On every rank, if the checkpoint is damaged or does not fit.
    """
    from .load import load

    return load(path, model, optimizer, extra, strict, random_state, process_group, timeout)
