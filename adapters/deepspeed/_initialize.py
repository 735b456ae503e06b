"""`initialize`: from a model, a config and the script's own objects to an engine."""

import warnings
from argparse import ArgumentParser
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise.integration import OPTION_NAMES, DataParallel, Options, Ranks, suggestion

from . import _placement, _precision, comm
from ._config import ConfigSource, DeepSpeedConfigError, Settings
from ._config.source import read_config
from ._engine import DeepSpeedEngine
from ._install import is_installed, require_ranks_counted
from ._muon import Muon, split_for_muon
from ._optimizer import EngineOptimizer
from ._zero_init import outside_init
from .runtime.dataloader import DeepSpeedDataLoader

_SET_BY_CONFIG = {"stage": "zero_optimization.stage", "max_grad_norm": "gradient_clipping"}


@outside_init()
def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
    **options: Any,
) -> tuple[DeepSpeedEngine, EngineOptimizer | None, DeepSpeedDataLoader | None, Any]:
    """Return `(engine, optimizer, training_dataloader, lr_scheduler)`, with None for absent ones.

    Every rank must call this. It starts the process group if there is none, casts the model, moves
    it to this rank's device and gives it rank 0's weights. At stage 3 it shards them, even with no
    optimizer.

    Args:
        args: Parsed arguments, whose `deepspeed_config` may name the config.
        model: A bare module, not wrapped in DDP.
        optimizer: A plain optimizer, or a function of the parameters. It replaces the config's.
        model_parameters: Parameters or groups to train; by default the model's.
        training_data: A map-style dataset, to be split between the ranks.
        lr_scheduler: A scheduler, or a function of the optimizer. It replaces the config's.
        mpu: Gives the data-parallel group. Model parallelism is refused.
        config: A dict, or the path of a JSON or Hjson file. `config_params` is its older name.
        options: Those of `shardwise.ShardedOptimizer`, such as `bucket_cap_mb`.

    Raises:
        DeepSpeedConfigError: With every key that cannot be honoured, before anything is changed.
    """
    _check_arguments(model, optimizer, mesh_param, options)
    assert model is not None
    source = _choose_config(args, config, config_params)
    comm.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    device = _choose_device(args)
    if options.get("process_group") is None:
        options["process_group"] = _placement.group_of(mpu)
    group = Ranks("initialize", options["process_group"], device)
    require_ranks_counted(group.size)
    given = {"optimizer": optimizer, "scheduler": lr_scheduler}
    settings = _agree_on(source, group, device, [name for name in given if given[name] is not None])
    # DeepSpeed leaves each rank its own buffers, and scripts rely on that.
    syncs_statistics = "broadcast_buffers" not in options
    options = {"broadcast_buffers": False} | settings.options(**options) | {"module": model}
    checked = Options(**options)

    _precision.cast_model(model, settings)
    (_placement.shard if settings.stage == 3 else _placement.replicate)(model, checked, device)
    built = _build_optimizer(optimizer, settings, model, model_parameters)
    if built is not None and is_installed():
        _drop_empty_groups(built.param_groups)
    sharded = None
    if built is not None:
        steps = settings["gradient_accumulation_steps"]
        sharded = EngineOptimizer.around(built, settings, device, group.size, steps, **options)
    if sharded is not None and syncs_statistics:
        layers = [each for each in model.modules() if getattr(each, "track_running_stats", False)]
        DataParallel(nn.ModuleList(layers), [sharded], group.process_group, sync_buffers="step")
    if settings.scheduler:
        lr_scheduler = settings.scheduler.build(sharded)
    elif callable(lr_scheduler) and (
        isinstance(lr_scheduler, type) or not hasattr(lr_scheduler, "step")
    ):
        lr_scheduler = lr_scheduler(sharded)
    engine = DeepSpeedEngine(model, sharded, lr_scheduler, settings, group, device, collate_fn)
    engine.mpu = mpu
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, sharded, engine.training_dataloader, lr_scheduler


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    """Add `--deepspeed`, `--deepspeed_config` and their older spellings."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="a flag for the script's own use")
    group.add_argument("--deepspeed_config", help="the path of a ds_config.json")
    group.add_argument("--deepscale", action="store_true", help="older name of --deepspeed")
    group.add_argument("--deepscale_config", help="older name of --deepspeed_config")
    return parser


def _check_arguments(model: Any, optimizer: Any, mesh_param: Any, options: dict[str, Any]) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"initialize() needs model=, a torch.nn.Module, not {type(model).__name__}."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | DeepSpeedEngine):
        raise TypeError(
            f"The model is wrapped in {type(model).__name__}, but the engine averages gradients "
            "itself. Pass model.module."
        )
    if hasattr(model, "mpu") and type(model).__name__.endswith(("PipelineModule", "PipeVModule")):
        raise NotImplementedError("Pipeline parallelism is not supported. Use DeepSpeed for it.")
    _placement.require_whole(model)
    for name, param in model.named_parameters():
        if hasattr(param, "ds_id") or getattr(param, "allreduce", True) is False:
            raise NotImplementedError(
                f"{name} is split between ranks by DeepSpeed's zero.Init or MoE layer, which is "
                "not supported. Build the model under this adapter's zero.Init, with no such layer."
            )
    if not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
        raise TypeError(
            "optimizer must be a torch.optim.Optimizer or a function that builds one, not "
            f"{type(optimizer).__name__}."
        )
    if mesh_param:
        raise NotImplementedError("mesh_param asks for sequence parallelism, which is unsupported.")
    for name in options:
        if name in _SET_BY_CONFIG:
            raise TypeError(f'{name} is set by "{_SET_BY_CONFIG[name]}" in the config.')
        if name not in OPTION_NAMES or name == "module":
            known = sorted({*OPTION_NAMES, *initialize.__annotations__} - {"module"})
            raise TypeError(f"initialize() has no argument {name!r}.{suggestion(name, known)}")


def _choose_config(args: Any, config: Any, config_params: Any) -> ConfigSource:
    sources = {
        "config": config,
        "config_params": config_params,
        "args.deepspeed_config": getattr(args, "deepspeed_config", None),
        "args.deepscale_config": getattr(args, "deepscale_config", None),
    }
    given = {name: source for name, source in sources.items() if source is not None}
    if not given:
        raise DeepSpeedConfigError("There is no config. Pass config=, or --deepspeed_config.")
    first: ConfigSource = next(iter(given.values()))
    if any(source != first for source in given.values()):
        raise DeepSpeedConfigError(f"The config is given by {' and by '.join(given)}. Keep one.")
    return first


def _choose_device(args: Any) -> torch.device:
    if hasattr(args, "local_rank"):
        # torchrun, unlike DeepSpeed's launcher, passes no such flag.
        args.local_rank = comm.get_local_rank()
    return _placement.local_device(getattr(args, "device_rank", None))


def _agree_on(
    source: ConfigSource, group: Ranks, device: torch.device, replaced: list[str]
) -> Settings:
    """Read the config on every rank. All raise if one cannot read it, or reads another."""
    with group.comparing("DeepSpeed configs") as facts:
        config = read_config(source)
        if "optimizer" not in replaced and not config.get("optimizer"):
            replaced = [*replaced, "scheduler"]  # Trainer leaves the block in when it evaluates
        settings = Settings(config, group.size, device.type != "cpu", replaced)
        facts += settings.facts()
    if group.rank == 0:
        settings.announce()
    return settings


def _build_optimizer(
    client: Any, settings: Settings, model: nn.Module, model_parameters: Iterable[Any] | None
) -> Optimizer | None:
    if isinstance(client, Optimizer):
        return client
    params = list(model.parameters() if model_parameters is None else model_parameters)
    # A group's parameters may come from a generator, which only one reader would see.
    params = [
        {**each, "params": _listed(each["params"])} if isinstance(each, dict) else each
        for each in params
    ]
    if client is None and settings.optimizer is None:
        return None
    if settings.optimizer is not None and settings.optimizer.factory is Muon:
        params = list(split_for_muon(params, model))
        if settings["gradient_clipping"] and settings.stage:
            warnings.warn(
                "Under ZeRO, DeepSpeed clips Muon's finished update, which shrinks its rate. Here "
                "the gradient is clipped, so a rate that was tuned there may be too high.",
                stacklevel=4,
            )
    built = client(params) if settings.optimizer is None else settings.optimizer.build(params)
    if not isinstance(built, Optimizer):
        raise TypeError(f"optimizer= returned {type(built).__name__}, not a torch.optim.Optimizer.")
    return built


def _drop_empty_groups(groups: list[dict[str, Any]]) -> None:
    """Drop empty parameter groups as DeepSpeed does, so that a scheduler saved under it fits.

    LoRA leaves such groups. They stay if a scheduler exists already, since it has counted them.
    """
    if not any("initial_lr" in group for group in groups):
        groups[:] = [group for group in groups if group["params"]] or groups


def _listed(params: Any) -> Any:
    if isinstance(params, set):
        return params  # for torch to refuse, as ranks would order it differently
    return [params] if isinstance(params, torch.Tensor) else list(params)
