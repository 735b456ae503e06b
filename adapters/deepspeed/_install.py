"""`install`: makes `import deepspeed` give this adapter, for code that cannot be edited."""

import logging
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from .. import _run
from . import _accelerate, _transformers
from ._left_out import why_missing

_log = logging.getLogger("shardwise")
_ADAPTER = __name__.rpartition(".")[0]
# Each of these looks for DeepSpeed once, as it is imported, so `install` must come first.
_LOOK_AT_IMPORT = ("transformers.integrations.deepspeed", "accelerate", "deepspeed")


def install() -> None:
    """Make `import deepspeed` give this adapter, in this process and in those that it starts.

    Call it before anything imports deepspeed, accelerate or transformers. It writes no file, and
    a second call does nothing.
    """
    if is_installed():
        return
    if not _run.is_hooked():
        _require_early()
    _run.extend_environment()
    take_the_name()
    if os.environ.get("RANK", "0") == "0":
        _log.warning("In this job, `import deepspeed` gives shardwise's DeepSpeed adapter.")


def is_installed() -> bool:
    return _Missing in sys.meta_path


def _require_early() -> None:
    if imported := [name for name in _LOOK_AT_IMPORT if sys.modules.get(name)]:
        name = imported[0]
        raise RuntimeError(
            f"install() comes too late: {name.partition('.')[0]} has been imported already. Move "
            "the call above the imports of deepspeed, accelerate, transformers and what uses them "
            "(peft, trl). Or leave it out, and put `shardwise run` before the launch line."
        )


def take_the_name() -> None:
    """Register the adapter's modules as `deepspeed.*` too, as the very same objects."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_ADAPTER}."):
            sys.modules["deepspeed" + name.removeprefix(_ADAPTER)] = module
    if not is_installed():
        sys.meta_path.insert(0, _Missing)
        for name, adjust in [*_accelerate.ADJUSTMENTS.items(), *_transformers.ADJUSTMENTS.items()]:
            _run.hook().after_import(name, adjust)


class _Missing:
    """An import hook that explains why a submodule of `deepspeed` is missing."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if name.startswith("deepspeed."):
            raise ModuleNotFoundError(why_missing(name), name=name)


def require_ranks_counted(size: int) -> None:
    """Raise if Accelerate takes each CPU rank for the only one, and so gives all the same data."""
    module = sys.modules.get("accelerate.state")
    if not (is_installed() and module and module.is_initialized()):
        return
    state = module.PartialState()
    if state.distributed_type == "DEEPSPEED" and state.num_processes == 1 < size:
        raise RuntimeError(
            f"There are {size} ranks, but Accelerate counts one, as it found no GPU. To train on "
            "CPUs, pass --use_cpu, or create accelerate.PartialState(cpu=True) first."
        )
