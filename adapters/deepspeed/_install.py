"""`install`: makes `import deepspeed` give this adapter, for code that cannot be edited."""

import logging
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_log = logging.getLogger("shardwise")
_ADAPTER = __name__.rpartition(".")[0]
# This folder holds a module and a distribution's metadata, both named deepspeed.
_FOLDER = str(Path(__file__).with_name("_site"))
# Each of these looks for DeepSpeed once, as it is imported, so `install` must come first.
_LOOK_AT_IMPORT = ("transformers.integrations.deepspeed", "accelerate", "deepspeed")
_ACCELERATOR = "accelerate.accelerator"


def install() -> None:
    """Make `import deepspeed` give this adapter, in this process and in those that it starts.

    Call it before anything imports deepspeed, accelerate or transformers. It writes no file, and
    a second call does nothing.
    """
    if is_installed():
        return
    if _FOLDER not in sys.path:  # a parent's install() may have put it there
        _require_early()
        sys.path.insert(1, _FOLDER)  # scripts take the first entry for their own folder
        inherited = os.environ.get("PYTHONPATH")
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOLDER, inherited]))
    take_the_name()
    if os.environ.get("RANK", "0") == "0":
        _log.warning("In this job, `import deepspeed` gives shardwise's DeepSpeed adapter.")


def is_installed() -> bool:
    return _Finder in sys.meta_path


def _require_early() -> None:
    if imported := [name for name in _LOOK_AT_IMPORT if sys.modules.get(name)]:
        name = imported[0]
        raise RuntimeError(
            f"install() comes too late: {name.partition('.')[0]} has been imported already. Move "
            "the call above the imports of deepspeed, accelerate, transformers and what uses them "
            f"(peft, trl). Or leave it out, and launch with: torchrun -m {_ADAPTER} train.py"
        )


def take_the_name() -> None:
    """Register the adapter's modules as `deepspeed.*` too, as the very same objects."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_ADAPTER}."):
            sys.modules["deepspeed" + name.removeprefix(_ADAPTER)] = module
    sys.meta_path.insert(0, _Finder)
    if _ACCELERATOR in sys.modules:
        _keep_optimizers(sys.modules[_ACCELERATOR])


class _Finder:
    """An import hook that explains a missing `deepspeed` submodule, and patches Accelerate."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.startswith("deepspeed."):
            raise ModuleNotFoundError(
                f"No module named {name!r}: shardwise stands in for DeepSpeed here, and lacks it.",
                name=name,
            )
        if name != _ACCELERATOR or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_adjust(module: ModuleType) -> None:
            execute(module)
            _keep_optimizers(module)

        loader.exec_module = execute_and_adjust
        return spec


def _keep_optimizers(accelerator: ModuleType) -> None:
    """Stop Accelerate from turning SGD, Adafactor or 8-bit Adam into plain Adam under offload.

    DeepSpeed needs its own CPU classes for offload. Here any optimizer will do.
    """
    vars(accelerator)["map_pytorch_optim_to_deepspeed"] = lambda optimizer: optimizer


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
