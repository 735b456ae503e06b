"""What an adapter needs from the core, beside `shardwise` itself. See docs/integration.md."""

import os
from typing import TYPE_CHECKING

from shardwise._checkpoint.files import is_checkpoint, local_path, locate, write_atomically
from shardwise._comm.group import all_to_all_bytes
from shardwise._comm.store_barrier import Ranks
from shardwise._comm.topology import subgroup
from shardwise._fusion.step import Fusion
from shardwise._grads.norms import combine_norms
from shardwise._model import DataParallel, sync_module
from shardwise._optim.controls import Controls
from shardwise._optim.drop_in import DropIn, split_options
from shardwise._optim.staging import staging_bytes
from shardwise._optim.supported import build_optimizer
from shardwise._optim.zero_grad import resolve_set_to_none
from shardwise._params.options import OPTION_NAMES, Options
from shardwise._params.parameters import parameters_of
from shardwise._stage3.api import unshard_parameters, wait_for_passes
from shardwise._stage3.parameter import is_sharded
from shardwise._utils.listeners import on_sharding
from shardwise._utils.messages import format_bytes, nearest, require, suggestion
from shardwise._utils.overrides import add_tensor_attribute
from shardwise._utils.torch_private import after_backward

if TYPE_CHECKING:
    from shardwise._checkpoint.reader import Checkpoint

__all__ = [
    "OPTION_NAMES",
    "Controls",
    "DataParallel",
    "DropIn",
    "Fusion",
    "Options",
    "Ranks",
    "add_tensor_attribute",
    "after_backward",
    "all_to_all_bytes",
    "build_optimizer",
    "combine_norms",
    "format_bytes",
    "is_checkpoint",
    "is_sharded",
    "local_path",
    "locate",
    "nearest",
    "on_sharding",
    "open_checkpoint",
    "parameters_of",
    "require",
    "resolve_set_to_none",
    "split_options",
    "staging_bytes",
    "subgroup",
    "suggestion",
    "sync_module",
    "unshard_parameters",
    "wait_for_passes",
    "write_atomically",
]


def open_checkpoint(path: str | os.PathLike[str], rank: int = 0, ranks: int = 1) -> "Checkpoint":
    """A reader of the checkpoint at `path`, as that rank should see it. Nothing is collective."""
    from shardwise._checkpoint import stock_dcp

    return stock_dcp.open_checkpoint(path, rank, ranks)
