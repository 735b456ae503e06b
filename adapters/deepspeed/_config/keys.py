"""The table of DeepSpeed's keys: which are honoured, which are hints, and which are refused."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from . import values
from .values import Reader

Kind = Literal["honoured", "hint", "unknown", "refused"]


def _never(value: Any) -> None:
    return None


@dataclass(frozen=True)
class Key:
    """How one key is read and judged.

    `refusal` gives the reason for which a value cannot be accepted, or None. `means` is the path
    of the key that this one is another spelling of. Below stage 3, DeepSpeed ignores a key that
    `needs_stage_3`, and so do we.
    """

    kind: Kind
    read: Reader = values.anything
    default: Any = None
    reason: str = ""
    refusal: Callable[[Any], str | None] = _never
    gpu_refusal: Callable[[Any], str | None] = _never
    means: str | None = None
    needs_stage_3: bool = False

    @property
    def only_tunes(self) -> bool:
        """Whether no value of it can change the result."""
        return self.kind == "hint" and self.refusal is _never and self.gpu_refusal is _never


Block = Mapping[str, "Key | Block"]

STAGE = "zero_optimization.stage"
OFFLOAD_OPTIMIZER = "zero_optimization.offload_optimizer.device"
OFFLOAD_PARAMETERS = "zero_optimization.offload_param.device"
OFFLOAD_GRADIENTS = "shardwise.offload_gradients"
GATHER_ON_SAVE = "zero_optimization.stage3_gather_16bit_weights_on_model_save"
MODULE_APPLY = "zero_optimization.override_module_apply"
GROUP_SIZE = "shardwise.shard_group_size"


def walk(block: Block, prefix: str = "") -> Iterator[tuple[str, Key | Block]]:
    """Every key and block, with its dotted path."""
    for name, key in block.items():
        yield prefix + name, key
        if not isinstance(key, Key):
            yield from walk(key, f"{prefix}{name}.")


def honoured(read: Reader, default: Any = None) -> Key:
    return Key("honoured", read, default)


def hint(reason: str, read: Reader = values.anything) -> Key:
    return Key("hint", read, reason=reason)


def feature(what: str, way_out: str, is_on: Callable[[Any], Any] = values.flag) -> Key:
    """A key for an unsupported feature: refused when it is on, and a hint when it is off."""
    refusal = f"{what} is not supported. {way_out}"
    return Key(
        "hint",
        reason="It is switched off.",
        refusal=lambda value: refusal if is_on(value) else None,
    )


def _switched_on(value: Any) -> bool:
    return value is not None and not values.is_auto(value) and values.flag(value)


def _enabled(block: Any, switch: str = "enabled") -> bool:
    if not isinstance(block, Mapping):
        return _switched_on(block)
    return _switched_on(block.get(switch))


def _enabled_anywhere(block: Any) -> bool:
    return isinstance(block, Mapping) and (
        _enabled(block) or any(_enabled_anywhere(inner) for inner in block.values())
    )


def _present(value: Any) -> bool:
    return value is not False


def _above_one(value: Any) -> bool:
    return values.whole(value) > 1


def _splits_tensors(block: Any) -> bool:
    if not isinstance(block, Mapping):
        return _switched_on(block)
    sizes = [block.get("autotp_size"), block.get("tp_size")]
    return any(_above_one(size) for size in sizes if size and not values.is_auto(size)) or any(
        _splits_tensors(inner) for inner in block.values() if isinstance(inner, Mapping)
    )


def _device_of_flag(value: Any) -> str:
    return "cpu" if values.flag(value) else "none"


def _group_size(value: Any) -> int | None:
    return values.count(value) if values.number(value) > 0 else None


_REMOVE = "Remove it, or run this config on DeepSpeed."
_NVME = 'Offload to NVMe is not supported. Use "cpu", or shard over more ranks.'
_ACTIVATION_OFFLOAD = (
    "Offload of activations is not supported. Remove it, and use torch.autograd.graph.save_on_cpu."
)
_16_BIT_MASTERS = 'For plain 16-bit updates, set "shardwise": {"master_weights": false}.'

_LOGGING = hint("It only steers DeepSpeed's logging.")
_TRAFFIC = hint("It only tunes DeepSpeed's communication.", values.flag)
_BUCKET = hint('Buckets are sized by "shardwise": {"bucket_cap_mb": ...}.', values.whole)
_STAGE_3 = hint("It only tunes the speed and memory of DeepSpeed's stage 3.")
_REUSE = hint(
    "Each block is freed after its forward pass. To keep the whole model until backward, set "
    '"shardwise": {"reshard_after_forward": false}.'
)
_OFFLOAD_TUNING = hint("It only tunes DeepSpeed's offload.")
_ANY_OPTIMIZER = hint("Optimizers need no permission here.", values.flag)
_ORDER = "It only reorders the arithmetic of the average."
_FILE_FORMAT = hint("It only tunes how DeepSpeed writes its files.")

_DEVICE = Key(
    "honoured",
    values.one_of("none", "cpu", "nvme"),
    "none",
    refusal=lambda device: _NVME if device == "nvme" else None,
)
_OFFLOAD_BLOCK: Block = {
    "device": _DEVICE,
    "pin_memory": hint("What is offloaded from a GPU is always pinned."),
    "ratio": hint("All of the state is offloaded."),
    **dict.fromkeys(["nvme_path", "buffer_count", "buffer_size", "max_in_cpu"], _OFFLOAD_TUNING),
    **dict.fromkeys(["pipeline_read", "pipeline_write", "fast_init"], _OFFLOAD_TUNING),
    **dict.fromkeys(["super_offload", "cpuadam_cores_perc"], _OFFLOAD_TUNING),
}
_QUANTIZED = replace(feature("Quantization", _REMOVE), needs_stage_3=True)
_GATHER = Key("honoured", values.flag, False, needs_stage_3=True)

_STAGE_3_NAMES = [
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "module_granularity_threshold",
    "use_all_reduce_for_fetch_params",
    "allgather_sequential",
]

_ZERO: Block = {
    "stage": Key(
        "honoured",
        values.whole,
        0,
        refusal=lambda stage: "It must be 0, 1, 2 or 3." if stage > 3 else None,
    ),
    "reduce_bucket_size": _BUCKET,
    "allgather_bucket_size": _BUCKET,
    **dict.fromkeys(["contiguous_gradients", "reduce_scatter", "allgather_partitions"], _TRAFFIC),
    **dict.fromkeys(["overlap_comm", "use_multi_rank_bucket_allreduce", "legacy_stage1"], _TRAFFIC),
    **dict.fromkeys(["round_robin_gradients", "parameter_alignment"], _TRAFFIC),
    "compute_grad_norm": hint("The norm is always computed.", values.flag),
    "ignore_unused_parameters": hint("Unused parameters are always allowed.", values.flag),
    "elastic_checkpoint": hint("Checkpoints always load on any number of ranks.", values.flag),
    "load_from_fp32_weights": Key(
        "honoured",
        values.flag,
        True,
        refusal=lambda is_on: None if is_on else "A load always restores the masters. Remove it.",
    ),
    "offload_optimizer": _OFFLOAD_BLOCK,
    "offload_param": {**_OFFLOAD_BLOCK, "device": replace(_DEVICE, needs_stage_3=True)},
    "cpu_offload": Key("honoured", _device_of_flag, means=OFFLOAD_OPTIMIZER),
    **dict.fromkeys(
        ["cpu_offload_param", "cpu_offload_params"],
        Key("honoured", _device_of_flag, means=OFFLOAD_PARAMETERS, needs_stage_3=True),
    ),
    "cpu_offload_use_pin_memory": _OFFLOAD_TUNING,
    "retain_gpu_grad_partition_until_step": _OFFLOAD_TUNING,
    "save_muon_momentum_buffer_in_memory": _OFFLOAD_TUNING,
    "zenflow": feature("ZenFlow", _REMOVE, _present),
    "reflow": feature("Reflow", _REMOVE, _present),
    # Not shard_group_size: that would also copy the optimizer's state to each group.
    "zero_hpz_partition_size": hint(
        "No second copy of the weights is kept. To gather within each node, at the cost of a copy "
        'of the state in each, set "shardwise": {"shard_group_size": ...}.',
        values.whole,
    ),
    "mics_shard_size": Key("honoured", _group_size, means=GROUP_SIZE, needs_stage_3=True),
    "mics_hierarchical_params_gather": _TRAFFIC,
    "zero_quantized_weights": _QUANTIZED,
    "zero_quantized_nontrainable_weights": _QUANTIZED,
    "zero_quantized_gradients": _QUANTIZED,
    "zeropp_loco_param": replace(feature("Quantization", _REMOVE, _present), needs_stage_3=True),
    "enable_sanity_checks": _LOGGING,
    "log_trace_cache_warnings": _LOGGING,
    **dict.fromkeys(_STAGE_3_NAMES, _STAGE_3),
    **dict.fromkeys([f"stage3_{name}" for name in _STAGE_3_NAMES], _STAGE_3),
    # Not reshard_after_forward: the usual 1e9 keeps a bounded part of the model, and that all.
    **dict.fromkeys(["max_reuse_distance", "stage3_max_reuse_distance"], _REUSE),
    **dict.fromkeys(["sub_group_size", "memory_efficient_linear"], _STAGE_3),
    "pipeline_loading_checkpoint": _STAGE_3,
    "leaf_module": hint("Ranks may always run different layers or experts."),
    "override_module_apply": Key("honoured", values.flag, True, needs_stage_3=True),
    "stage3_gather_16bit_weights_on_model_save": _GATHER,
    **dict.fromkeys(
        [
            "gather_16bit_weights_on_model_save",
            "gather_fp16_weights_on_model_save",
            "stage3_gather_fp16_weights_on_model_save",
        ],
        replace(_GATHER, means=GATHER_ON_SAVE),
    ),
}

_BF16: Block = {
    "enabled": honoured(values.flag, False),
    "check_grad_overflow": honoured(values.flag, True),
    "immediate_grad_update": _TRAFFIC,
    "bf16_master_weights_and_grads": feature("A bf16 master copy", _16_BIT_MASTERS),
    "bf16_optimizer_states": feature("bf16 optimizer state", _16_BIT_MASTERS),
}

_FP16: Block = {
    "enabled": honoured(values.flag, False),
    "auto_cast": honoured(values.flag, False),
    "loss_scale": honoured(values.non_negative, 0.0),
    "initial_scale_power": honoured(values.whole, 16),
    "loss_scale_window": honoured(values.count, 1000),
    "hysteresis": honoured(values.whole, 2),
    "consecutive_hysteresis": honoured(values.flag, False),
    "min_loss_scale": honoured(values.non_negative, 1.0),
    "fp16_master_weights_and_grads": feature("An fp16 master copy", _16_BIT_MASTERS),
}

_MODEL_PARALLEL = hint("It only tunes model parallelism.")
_ACTIVATIONS = hint("deepspeed.checkpointing runs torch.utils.checkpoint, which needs no tuning.")

# The "params" of the optimizer and the scheduler depend on their "type"; see components.py.
KEYS: Block = {
    "train_batch_size": honoured(values.count),
    "train_micro_batch_size_per_gpu": honoured(values.count),
    "gradient_accumulation_steps": honoured(values.count),
    "managed_gradient_accumulation": honoured(values.flag, True),
    "gradient_clipping": honoured(values.non_negative, 1.0),
    "gradient_allreduce_op": honoured(values.one_of("mean", "sum"), "mean"),
    "communication_data_type": honoured(values.dtype),
    "dataloader_drop_last": honoured(values.flag, False),
    "steps_per_print": honoured(values.interval, 0),
    "zero_optimization": _ZERO,
    "fp16": _FP16,
    "bf16": _BF16,
    "bfloat16": _BF16,
    "torch_autocast": {
        "enabled": honoured(values.flag, False),
        "dtype": honoured(values.dtype),
        "lower_precision_safe_modules": hint("Gradients travel at full precision."),
    },
    "data_types": {
        "grad_accum_dtype": honoured(values.dtype),
        "param_dtype": honoured(values.dtype),
        "buffer_dtype": honoured(values.dtype),
        "keep_in_fp32_modules": honoured(values.names),
    },
    "checkpoint": {
        "tag_validation": hint("Ranks must always agree on the tag."),
        "load_universal": feature(
            "The universal format", "Remove it: ordinary checkpoints load on any number of ranks."
        ),
        "use_node_local_storage": feature(
            "Saving to each node's own disk", "Remove it, and save to a shared folder."
        ),
        **dict.fromkeys(["parallel_write", "writer", "checkpoint_serialization"], _FILE_FORMAT),
    },
    "shardwise": {
        "bucket_cap_mb": honoured(values.positive),
        "transport": honoured(values.one_of("shared_memory", "point_to_point", "native")),
        "master_weights": honoured(values.flag),
        "gather_dtype": honoured(values.dtype),
        "shard_group_size": honoured(values.count),
        "overlap_gather": honoured(values.flag),
        "offload_gradients": honoured(values.flag),
        "reshard_after_forward": Key("honoured", values.flag, needs_stage_3=True),
    },
    "activation_checkpointing": {
        "cpu_checkpointing": Key(
            "hint",
            values.flag,
            reason="Nothing is moved: it is off, or the model is on the CPU already.",
            gpu_refusal=lambda is_on: _ACTIVATION_OFFLOAD if is_on else None,
        ),
        "partition_activations": _MODEL_PARALLEL,
        "contiguous_memory_optimization": _ACTIVATIONS,
        "number_checkpoints": _ACTIVATIONS,
        "synchronize_checkpoint_boundary": _ACTIVATIONS,
        "profile": _LOGGING,
    },
    "prescale_gradients": hint(_ORDER, values.flag),
    "gradient_predivide_factor": hint(_ORDER, values.positive),
    "disable_allgather": _TRAFFIC,
    "allgather_size": _BUCKET,
    "zero_allow_untested_optimizer": _ANY_OPTIMIZER,
    "zero_force_ds_cpu_optimizer": _ANY_OPTIMIZER,
    "disable_python_gc": hint("It only tunes DeepSpeed's speed."),
    "graph_harvesting": hint("It only tunes DeepSpeed's speed."),
    "aio": _OFFLOAD_TUNING,
    "data_parallel_size": _MODEL_PARALLEL,
    "seq_parallel_communication_data_type": _MODEL_PARALLEL,
    "use_data_before_expert_parallelism": _MODEL_PARALLEL,
    **dict.fromkeys(["wall_clock_breakdown", "memory_breakdown", "dump_state"], _LOGGING),
    **dict.fromkeys(["log_level", "timers", "comms_logger", "flops_profiler"], _LOGGING),
    **dict.fromkeys(["tensorboard", "wandb", "comet", "csv_monitor", "vocabulary_size"], _LOGGING),
    **dict.fromkeys(["comms_config", "monitor_config"], hint("DeepSpeed does not read it either.")),
    "pipeline": feature("Pipeline parallelism", _REMOVE, bool),
    "tensor_parallel": feature("Tensor parallelism", _REMOVE, _splits_tensors),
    "sequence_parallel_size": feature("Sequence parallelism", _REMOVE, _above_one),
    "expert_parallel": feature("Expert parallelism", _REMOVE, _enabled),
    "compression_training": feature("Compression", _REMOVE, _enabled_anywhere),
    "quantize_training": feature("Quantization", _REMOVE, _enabled),
    "weight_quantization": feature("Quantization", _REMOVE, bool),
    "quantization": feature("Quantization", _REMOVE, bool),
    "eigenvalue": feature("Quantization", _REMOVE, _enabled),
    "sparse_attention": feature("Sparse attention", _REMOVE, bool),
    "sparse_gradients": feature("A sparse gradient", "Remove it, and use dense embeddings."),
    "progressive_layer_drop": feature("Progressive layer drop", _REMOVE, _enabled),
    "curriculum_learning": feature("Curriculum learning", _REMOVE, _enabled),
    "data_efficiency": feature("The data efficiency library", _REMOVE, _enabled),
    "hybrid_engine": feature("The hybrid engine", _REMOVE, _enabled),
    "autotuning": feature("Autotuning", "Remove it, and give a batch size.", _enabled),
    "elasticity": feature("An elastic batch size", "Remove it, and give a batch size.", _enabled),
    "amp": feature("Apex AMP", 'Use "torch_autocast", "bf16" or "fp16".', _enabled),
    "nebula": feature("Nebula", _REMOVE, _enabled),
    "datastates": feature("DataStates", _REMOVE, _present),
    "deterministic_mode": feature(
        "DeepSpeed's deterministic mode", "Remove it, and call torch.use_deterministic_algorithms."
    ),
    "compile": feature(
        "DeepCompile",
        "Remove it; engine.compile() runs torch.compile.",
        lambda block: _enabled(block, "deepcompile") or _enabled(block, "autoep_non_moe"),
    ),
}
