"""The import hook, which puts shardwise's classes into other packages as those are imported.

Every Python under `shardwise run` loads this module, also an old one that runs a system tool. So it
imports little, and nothing of shardwise until a program asks for one of those classes.
"""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

# By adapter: each class, and every module that it can be imported from.
CLASSES: dict[str, dict[str, tuple[str, ...]]] = {
    "fairscale": {
        "OSS": ("fairscale.optim", "fairscale.optim.oss"),
        "ShardedGradScaler": ("fairscale.optim.grad_scaler",),
        "ShardedDataParallel": (
            "fairscale.nn",
            "fairscale.nn.data_parallel",
            "fairscale.nn.data_parallel.sharded_ddp",
        ),
    },
    "torch_zero": {
        "ZeroRedundancyOptimizer": (
            "torch.distributed.optim",
            "torch.distributed.optim.zero_redundancy_optimizer",
        ),
    },
}
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")

# By a module's name: what to call once it has been imported.
_waiting: dict[str, list[Callable[[ModuleType], None]]] = {}


def start() -> None:
    """Stand in for DeepSpeed, and under `shardwise run` for the other libraries too."""
    if _Finder in sys.meta_path:
        return
    sys.meta_path.insert(0, _Finder)
    strategies = {"DeepSpeedStrategy"}
    if "SHARDWISE_RUN" in os.environ:
        strategies.add("FSDPStrategy")
        # Last, so that a fairscale which is installed comes first.
        sys.path.append(os.path.join(os.path.dirname(os.path.dirname(__file__)), "fallback"))
        after_import("fairscale", lambda _: _replace_classes("fairscale"))
        after_import("torch.distributed.optim", lambda _: _replace_classes("torch_zero"))
        after_import("shardwise", lambda _: adapter("_run.report").start())
        watcher = importlib.import_module("_shardwise_watcher")
        after_import("torch", lambda _: watcher.tell("torch"))
        atexit.register(watcher.tell_of_exit)

    def replace_strategies(package: ModuleType) -> None:
        adapter("_lightning._stand_in").take_over(package, strategies)

    for name in _LIGHTNING:
        after_import(name, replace_strategies)
    after_import("transformers.integrations.deepspeed", _import_deepspeed_with_a_config)


def _import_deepspeed_with_a_config(integration: ModuleType) -> None:
    """Have the adapter adjust transformers before a model is built, and not halfway through."""
    keep = integration.set_hf_deepspeed_config

    def import_and_keep(config: object) -> None:
        importlib.import_module("deepspeed")
        keep(config)

    vars(integration)["set_hf_deepspeed_config"] = import_and_keep


def after_import(name: str, function: Callable[[ModuleType], None]) -> None:
    """Call `function` with that module: now if it has been imported, or else once it is."""
    module = sys.modules.get(name)
    if module is None:
        _waiting.setdefault(name, []).append(function)
    else:
        function(module)


def adapter(name: str) -> Any:
    """Import a module of `shardwise.adapters`."""
    if find_spec("shardwise") is None:
        raise ImportError(
            f"shardwise stands in for the sharding libraries in this job, but {sys.executable} "
            "does not have it. Install shardwise for that Python too."
        )
    return importlib.import_module(f"shardwise.adapters.{name}")


def _replace_classes(adapter_name: str) -> None:
    for name, modules in CLASSES[adapter_name].items():
        for module in filter(None, map(sys.modules.get, modules)):
            _replace_on_first_use(module, name, adapter_name)


def _replace_on_first_use(module: ModuleType, name: str, adapter_name: str) -> None:
    """Make `module.name` import the adapter. Doing that now could be a cycle within torch."""
    contents = vars(module)
    earlier = contents.get("__getattr__")

    def look_up(asked: str) -> Any:
        if asked == name:
            return contents.setdefault(name, getattr(adapter(adapter_name), name))
        if earlier is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {asked!r}")
        return earlier(asked)

    contents.pop(name, None)
    contents["__getattr__"] = look_up


class _Finder:
    """The entry of `sys.meta_path`. It finds nothing itself, and wraps what the others find."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(_Finder) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                # With no loader it is a mere folder of that name, such as `lightning/`.
                if spec.loader is not None:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """A module's own loader, followed by the functions that wait for that module."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        functions = _waiting.get(self._spec.name, [])
        # Each stays until it succeeds, so that a second import cannot give the original.
        while functions:
            functions[0](sys.modules[self._spec.name])
            del functions[0]
