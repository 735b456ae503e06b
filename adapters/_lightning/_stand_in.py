"""Putting our strategies in the place of Lightning's `DeepSpeedStrategy` and `FSDPStrategy`.

The stand-ins do not inherit from the originals. So those parts of Lightning that have imported an
original already, to treat its engine specially, treat a stand-in as the `DDPStrategy` that it is.
"""

import functools
import importlib
import re
import sys
from collections.abc import Collection
from types import ModuleType
from typing import Any, NoReturn

from . import _loading, _originals

_LOWEST = (2, 6)
# By top-level package: the packages in it that have strategies, and whether each is the Trainer's.
_PACKAGES = {
    "lightning": {"lightning.fabric": False, "lightning.pytorch": True},
    "lightning_fabric": {"lightning_fabric": False},
    "pytorch_lightning": {"pytorch_lightning": True},
}
_MODULES = {"DeepSpeedStrategy": "deepspeed", "FSDPStrategy": "fsdp"}
_MIXINS = {
    ("DeepSpeedStrategy", True): _originals.TrainerDeepSpeed,
    ("DeepSpeedStrategy", False): _originals.FabricDeepSpeed,
    ("FSDPStrategy", True): _originals.TrainerFSDP,
    ("FSDPStrategy", False): _originals.FabricFSDP,
}


def take_over(package: ModuleType, classes: Collection[str]) -> None:
    """Stand in for those classes in a top-level package that has just been imported.

    It imports no other distribution, and a second call changes nothing.
    """
    version = str(getattr(package, "__version__", ""))
    is_supported = tuple(map(int, re.findall(r"\d+", version)[:2])) >= _LOWEST
    for name, is_trainer in _PACKAGES[package.__name__].items():
        for class_name in classes:
            module = sys.modules.get(f"{name}.strategies.{_MODULES[class_name]}")
            original = getattr(module, class_name, None)
            if original is None or issubclass(original, _originals.StandIn):
                continue
            if is_supported:
                _replace(name, original, is_trainer)
            else:
                _disable(original, f"{package.__name__} {version}")


def _disable(original: Any, installed: str) -> None:
    @functools.wraps(original.__init__)
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            f"shardwise stands in for {original.__name__} in this job, which needs Lightning "
            f"{'.'.join(map(str, _LOWEST))} or later, but this is {installed}. Upgrade it, or run "
            "the job without shardwise."
        )

    original.__init__ = refuse


def _names_of(package: str, module: str) -> dict[str, Any]:
    return vars(importlib.import_module(f"{package}.{module}"))


def _replace(package: str, original: Any, is_trainer: bool) -> None:
    strategies = _names_of(package, "strategies")
    stand_in = _stand_in_for(package, original, is_trainer)
    strategies[original.__name__] = stand_in
    vars(sys.modules[original.__module__])[original.__name__] = stand_in
    _reregister(strategies["StrategyRegistry" if is_trainer else "STRATEGY_REGISTRY"], stand_in)
    where = "trainer.connectors.accelerator_connector" if is_trainer else "connector"
    connector = _names_of(package, where)
    if original.__name__ == "DeepSpeedStrategy":
        # Then it hands over the precision as it was asked for, also fp16 on a CPU.
        connector[original.__name__] = stand_in
        if is_trainer:
            # DeepSpeed's summary is for weights that have lost their shape.
            summary = _names_of(package, "callbacks.model_summary")
            summary["DeepSpeedSummary"] = summary["Summary"]
            convert = _loading.convert_zero_checkpoint_to_fp32_state_dict
            _names_of(package, "utilities.deepspeed")[convert.__name__] = convert
    elif is_trainer:
        original._registered_strategies = []  # the names that the connector refuses on a CPU
        # Programs written for FSDP evaluate under `no_grad`, and not in inference mode.
        _names_of(package, "loops.utilities")[original.__name__] = stand_in
    else:
        connector["_FSDP_ALIASES"] = ()  # the same names
    if is_trainer:
        _loading.let_modules_load_folders(package)


def _stand_in_for(package: str, original: Any, is_trainer: bool) -> Any:
    mixin = _MIXINS[original.__name__, is_trainer]
    bases = [mixin, _names_of(package, "strategies")["DDPStrategy"]]
    if not is_trainer:
        bases.append(_names_of(package, "strategies.strategy")["_Sharded"])

    # LightningCLI reads the signature and the types from what this wraps.
    @functools.wraps(original.__init__)
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        mixin.__init__(self, *args, **kwargs)

    # It has the original's path, under which pickle and LightningCLI then find it.
    members = {"__init__": initialise, "__module__": original.__module__, "original": original}
    return type(original)(original.__name__, tuple(bases), {**members, "__doc__": mixin.__doc__})


def _reregister(registry: Any, stand_in: Any) -> None:
    for name, entry in registry.items():
        if entry["strategy"] is stand_in.original:
            is_nvme = "nvme" in entry["init_params"].values()
            entry["strategy"] = functools.partial(_refuse_nvme, name) if is_nvme else stand_in


def _refuse_nvme(name: str, **_: Any) -> NoReturn:
    raise ValueError(
        f"strategy={name!r} offloads to NVMe, which shardwise does not support. Use "
        f"{name.removesuffix('_nvme')!r}, which offloads to the host's memory."
    )
