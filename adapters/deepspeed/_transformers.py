"""What transformers must do differently when the adapter stands in for DeepSpeed.

Its branches for stage 3 work around weights that have no shape, and ranks that must run the same
layers. They give other results than its plain branches: other initial weights, no LayerDrop, a
`generate` that waits for every rank. Our sharded parameters need none of that. So transformers' own
modules are told that stage 3 is off, and its plain code builds and loads under `init_sharded`.

Scripts and other libraries still get the true answer from `is_deepspeed_zero3_enabled`.
"""

import inspect
import sys
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import nn

from shardwise import CheckpointError
from shardwise.integration import wait_for_passes

from . import _placement, _stage_3_names
from ._zero_init import PlainInit

_Function = Callable[..., Any]
_QUESTION = "is_deepspeed_zero3_enabled"
# Where a model's code lies: in transformers, or in its cache of code from the Hub.
_OWN_PACKAGES = ("transformers", "transformers_modules")

# Inside `from_pretrained`: what starts to shard, once the model is known not to be quantized.
_start_sharding: ContextVar[Callable[[], None] | None] = ContextVar("start_sharding", default=None)
_is_generating = ContextVar("is_generating", default=False)


def _stage_3_config() -> dict[str, Any] | None:
    integration = sys.modules["transformers.integrations.deepspeed"]
    return integration.deepspeed_config() if getattr(integration, _QUESTION)() else None


def _version() -> str:
    return str(sys.modules["transformers"].__version__)


def _never() -> bool:
    return False


def _take_plain_branches(module: ModuleType) -> None:
    if _QUESTION in vars(module):
        vars(module)[_QUESTION] = _never


def _wrap(kind: type, name: str, wrapper: _Function) -> None:
    """Replace a method by `wrapper`, which gets the original as its first argument."""
    found = inspect.getattr_static(kind, name)
    original = found.__func__ if isinstance(found, classmethod) else found

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(kind, name, classmethod(method) if isinstance(found, classmethod) else method)


# Building and loading.


def _adjust_models(module: ModuleType) -> None:
    kind = module.PreTrainedModel
    _wrap(kind, "__init__", _init)
    wrappers: dict[str, _Function] = {
        "_from_config": _from_config,
        "from_pretrained": _from_pretrained,
        "get_init_context": _get_init_context,
        "_move_missing_keys_from_meta_to_device": _move_missing_keys,
        "resize_token_embeddings": _resize_token_embeddings,
    }
    # All or none. transformers 4 gets none: its plain load makes each weight before it moves it to
    # the meta device, which a sharded one cannot follow.
    has_names = _QUESTION in vars(module) and all(hasattr(kind, name) for name in wrappers)
    if has_names and not _version().startswith("4."):
        _take_plain_branches(module)
        for name, wrapper in wrappers.items():
            _wrap(kind, name, wrapper)
    else:
        _wrap(kind, "__init__", _warn_of_own_branches)


def _init(original: _Function, model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Adjust the modules that define this model. There are hundreds, imported as they are used."""
    for kind in type(model).__mro__:
        module = sys.modules.get(kind.__module__)
        is_own = kind.__module__.partition(".")[0] in _OWN_PACKAGES
        if module and is_own and kind.__module__ != "transformers.modeling_utils":
            _take_plain_branches(module)
    original(model, *args, **kwargs)


def _warn_of_own_branches(original: _Function, /, *args: Any, **kwargs: Any) -> None:
    if _stage_3_config() is not None:
        warnings.warn(
            f"transformers {_version()} builds and loads models in its own way at stage 3, as on "
            "DeepSpeed. So new weights may get other values than without a DeepSpeed config, and "
            "the model another dtype. For a plain build, use transformers 5.0 to 5.27, or make the "
            "model before the TrainingArguments.",
            stacklevel=1,  # so that it shows once, whichever model is made
        )
    original(*args, **kwargs)


def _makes_meta_parameters() -> bool:
    """Tell whether `torch.device("meta")` or Accelerate's `init_empty_weights` is open."""
    # Unlike a matrix, an empty vector is not sharded if `init_sharded` is open too.
    return bool(nn.ParameterList([torch.empty(0)])[0].is_meta)


def _from_config(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    if (config := _stage_3_config()) is None or _makes_meta_parameters():
        return original(*args, **kwargs)
    with (init := PlainInit(config)):
        init.finish(model := original(*args, **kwargs))
    return model


def _from_pretrained(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    if (config := _stage_3_config()) is None:
        return original(*args, **kwargs)
    if torch.get_default_device().type == "meta":  # transformers checks this only below stage 3
        raise RuntimeError(
            "from_pretrained cannot load onto the meta device, on which transformers also runs the "
            "constructor of a model that it loads. Use from_config there."
        )
    if _asks_to_split(kwargs):
        raise NotImplementedError(
            "from_pretrained is asked to split the model between the ranks, which the DeepSpeed "
            f"adapter does not support. {_placement.FOR_SPLIT_MODELS}"
        )
    started: list[PlainInit] = []
    with ExitStack() as stack:

        def start() -> None:
            if not started:
                started.append(PlainInit(config))
                stack.enter_context(started[0])

        stack.callback(_start_sharding.reset, _start_sharding.set(start))
        result = original(*args, **kwargs)
        for init in started:
            init.finish(result[0] if isinstance(result, tuple) else result)
    return result


def _asks_to_split(keywords: dict[str, Any]) -> bool:
    config = keywords.get("distributed_config") or keywords
    given = config if isinstance(config, dict) else vars(config)
    sizes = [given.get(f"{kind}_size") or 1 for kind in ("tp", "fsdp", "dp_replicate", "pp")]
    return max(sizes) > 1 or bool(given.get("tp_plan") and not given.get("tp_size"))


def _get_init_context(original: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Start to shard. As on DeepSpeed, a quantized model is left to `initialize`."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    if (start := _start_sharding.get()) and not given.get("is_quantized"):
        start()
    return original(*args, **kwargs)


def _move_missing_keys(
    original: _Function, model: nn.Module, /, missing_keys: set[str], *args: Any, **kwargs: Any
) -> None:
    """Make the missing weights in one order, since each stays unsharded until all ranks have it.

    transformers follows the order of a set, which differs between processes.
    """
    is_split = missing_keys and _stage_3_config() is not None
    for keys in [{key} for key in sorted(missing_keys)] if is_split else [missing_keys]:
        original(model, keys, *args, **kwargs)


def _resize_token_embeddings(
    original: _Function, model: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Bring `ds_shape` up to date, since the table stays the same `Parameter`."""
    embeddings = original(model, *args, **kwargs)
    if described := [param for param in model.parameters() if hasattr(param, "ds_shape")]:
        _stage_3_names.describe(model, described)
    return embeddings


# Generating.


def _adjust_generation(module: ModuleType) -> None:
    _take_plain_branches(module)
    _wrap(module.GenerationMixin, "generate", _generate)


def _generate(original: _Function, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Stay for the ranks that still generate, which would otherwise need remote reads."""
    if _is_generating.get():  # for an assistant model, or a part of this one
        return original(model, *args, **kwargs)
    token = _is_generating.set(True)
    try:
        result = original(model, *args, **kwargs)
    finally:
        _is_generating.reset(token)
    wait_for_passes(model)
    return result


def _read_tokens_plainly(module: ModuleType) -> None:
    """peft's branch for stage 3 sends the trainable tokens from rank 0, and only through CUDA."""
    vars(module)["check_deepspeed_zero3_enabled"] = _never


# Training.


def _adjust_trainer(module: ModuleType) -> None:
    _keep_given_optimizers(module)
    _wrap(module.Trainer, "__init__", _refuse_split_models)


def _refuse_split_models(original: _Function, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """For a model that `from_pretrained` has split, `Trainer` would never call `initialize`."""
    try:
        original(trainer, *args, **kwargs)
    finally:  # also in place of Trainer's own complaints about such a model
        model = getattr(trainer, "model", None)
        if isinstance(model, nn.Module) and getattr(trainer, "is_deepspeed_enabled", False):
            _placement.require_whole(model)


def _keep_given_optimizers(trainer_module: ModuleType) -> None:
    """Have `Trainer` use the script's optimizer and scheduler, which under DeepSpeed it drops."""
    original, load = trainer_module.deepspeed_init, trainer_module.deepspeed_load_checkpoint
    with_own_optimizer: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    @wraps(original)
    def deepspeed_init(trainer: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        given, given_scheduler = trainer.optimizer, trainer.lr_scheduler
        optimizer, scheduler = original(trainer, *args, **kwargs)
        # One that Accelerate has wrapped is left from an earlier run.
        is_own = given is not None and not type(given).__module__.startswith("accelerate.")
        if not is_own or optimizer is None:
            return optimizer, scheduler
        is_configured = type(optimizer).__name__ == "DummyOptim"
        if is_configured or (given_scheduler and scheduler):
            block = "optimizer" if is_configured else "scheduler"
            warnings.warn(
                f'The DeepSpeed config has a "{block}" block, which takes the place of the {block} '
                "that Trainer was given. To use that, remove the block.",
                stacklevel=2,
            )
        if is_configured:
            return optimizer, scheduler
        with_own_optimizer.add(trainer.model)
        return given, scheduler or given_scheduler

    @wraps(load)
    def deepspeed_load_checkpoint(engine: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        try:
            load(engine, *args, **kwargs)
        except CheckpointError as error:
            is_misfit = "does not fit the optimizer" in str(error)
            if not (is_misfit and any(each in with_own_optimizer for each in engine.modules())):
                raise
            raise CheckpointError(
                "If DeepSpeed or an earlier shardwise saved this run, it was not trained with the "
                "optimizers that Trainer was given, but with those of the training arguments. To "
                f"go on with it, leave out Trainer's `optimizers`. {error}"
            ) from error

    vars(trainer_module)["deepspeed_init"] = deepspeed_init
    vars(trainer_module)["deepspeed_load_checkpoint"] = deepspeed_load_checkpoint


# By a module's name: what is called once, when both it and the adapter have been imported.
ADJUSTMENTS: dict[str, Callable[[ModuleType], None]] = {
    "transformers.modeling_utils": _adjust_models,
    "transformers.generation.utils": _adjust_generation,
    "transformers.trainer": _adjust_trainer,
    "transformers.trainer_seq2seq": _take_plain_branches,
    "peft.tuners.trainable_tokens.layer": _read_tokens_plainly,
}
