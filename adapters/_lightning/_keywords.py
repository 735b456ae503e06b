"""The verdict on each keyword of Lightning's `DeepSpeedStrategy` and `FSDPStrategy`.

A keyword is a parameter of `Sharding` or of `DDPStrategy`, or it is listed here.
"""

from collections.abc import Mapping
from typing import Any

# No value of these changes a result.
TUNING = {
    # DeepSpeedStrategy's
    *("contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter"),
    *("allgather_bucket_size", "reduce_bucket_size", "sub_group_size", "pin_memory"),
    *("nvme_path", "params_buffer_count", "params_buffer_size", "max_in_cpu"),
    *("optimizer_buffer_count", "block_size", "queue_depth", "single_submit", "overlap_events"),
    *("thread_count", "zero_allow_untested_optimizer", "logging_batch_size_per_gpu"),
    *("logging_level", "partition_activations", "contiguous_memory_optimization"),
    "synchronize_checkpoint_boundary",
    # FSDPStrategy's, and those that it hands to FullyShardedDataParallel
    *("auto_wrap_policy", "backward_prefetch", "forward_prefetch", "limit_all_gathers"),
    *("use_orig_params", "sync_module_states"),
}

_HOST_ONLY = "Offload goes to the host's memory, and NVMe is not supported. Remove it."
_IGNORED = (
    "Remove it: frozen parameters need no mention. Name those that are each rank's own in the "
    "model's _ddp_params_and_buffers_to_ignore."
)


def _in_fp16_block(key: str) -> str:
    return (
        f"It belongs to DeepSpeed's fp16: pass config={{'fp16': {{'enabled': True, {key!r}: ...}}}}"
        ". Or give a MixedPrecision plugin your own GradScaler."
    )


LOSS_SCALE = {
    "loss_scale": 0,
    "initial_scale_power": 16,
    "loss_scale_window": 1000,
    "hysteresis": 2,
    "min_loss_scale": 1,
}
# The values that can be honoured, and what to do about any other.
LIMITED: dict[str, tuple[tuple[Any, ...], str]] = {
    "zero_optimization": ((True,), "To shard nothing, use strategy='ddp'."),
    "remote_device": ((None, "cpu", "none"), _HOST_ONLY),
    "offload_optimizer_device": (("cpu",), _HOST_ONLY),
    "offload_params_device": (("cpu",), _HOST_ONLY),
    "cpu_checkpointing": ((False,), "Remove it, and use torch.autograd.graph.save_on_cpu."),
    **{name: ((default,), _in_fp16_block(name)) for name, default in LOSS_SCALE.items()},
    "ignored_modules": ((None, [], (), set()), _IGNORED),
    "ignored_states": ((None, [], (), set()), _IGNORED),
    "device_id": ((None,), "Remove it, and choose the devices with devices=."),
}


def without_listed(keywords: Mapping[str, Any], strategy: str) -> dict[str, Any]:
    """The keywords that are not listed here. Raises on a value that cannot be honoured."""
    for name in sorted(keywords.keys() & LIMITED.keys()):
        accepted, way_out = LIMITED[name]
        if keywords[name] not in accepted:
            raise ValueError(f"{strategy} cannot honour {name}={keywords[name]!r:.60}. {way_out}")
    return {name: value for name, value in keywords.items() if name not in {*TUNING, *LIMITED}}
