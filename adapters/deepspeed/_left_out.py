"""Errors for the names of DeepSpeed that the adapter lacks, each with a way out."""

import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

_FOLDER = os.path.dirname(__file__)
_SCOPE = "It covers data-parallel training at ZeRO stages 0 to 3; use DeepSpeed for the rest."
# Keyed by the last part of a name, since DeepSpeed exports many from several modules.
_WAYS_OUT = {
    name: way_out
    for way_out, names in {
        "Leave it out: checkpoint() runs torch.utils.checkpoint, which needs no set-up.": [
            *("configure", "is_configured", "reset", "get_cuda_rng_tracker"),
        ],
        'Tensor parallelism is not supported: remove "tensor_parallel", or use DeepSpeed.': [
            *("tp_model_init", "module_inject", "tensor_parallel"),
        ],
        "Use torch.utils.flop_counter.FlopCounterMode, or torch.profiler.": ["profiling"],
        "Build the model under torch.device(...), or under zero.Init.": ["OnDevice"],
        "Leave the conversion out: load_checkpoint resumes on any number of ranks.": [
            "ds_to_universal",
        ],
        "Use TorchCheckpointEngine, or shardwise.save_checkpoint to save in the background.": [
            *("FastCheckpointEngine", "fast_checkpoint_engine", "create_checkpoint_engine"),
            *("DecoupledCheckpointEngine", "decoupled_checkpoint_engine"),
        ],
    }.items()
    for name in names
}


def _as_deepspeeds(name: str) -> str:
    return "deepspeed" + name.partition("deepspeed")[2]


def why_missing(name: str) -> str:
    """The message for a dotted name under `deepspeed`, or under the adapter's own name."""
    name = _as_deepspeeds(name)
    way_out = _WAYS_OUT.get(name.rpartition(".")[2], _SCOPE)
    return f"shardwise's DeepSpeed adapter has no {name!r}. {way_out}"


def explain_missing(module_name: str) -> None:
    """Give one of the adapter's modules a `__getattr__`, out of a type checker's sight."""

    def missing(name: str) -> NoReturn:
        raise AttributeError(why_missing(f"{module_name}.{name}"))

    vars(sys.modules[module_name])["__getattr__"] = missing


class MissingModules:
    """The last import hook, which explains what no other has found in the adapter's packages.

    `from package import name` ends here too, after Python has dropped the AttributeError's text.
    """

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if any(f"{folder}{os.sep}".startswith(_FOLDER + os.sep) for folder in path or ()):
            # A `from` import would drop an error that bears the adapter's own name for the module.
            raise ModuleNotFoundError(why_missing(name), name=_as_deepspeeds(name))
