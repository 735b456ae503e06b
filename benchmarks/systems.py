"""Each system's best training step: AdamW with the fused kernel, and clipping at 1.0."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import AdamW

import shardwise

Step = Callable[[Tensor | None], Tensor]
LR, CLIP = 1e-4, 1.0
DDP, OURS = "DDP, unsharded", "shardwise"
TORCH_ZERO, OURS_UNDER_DDP = "torch ZeroRedundancyOptimizer", "shardwise, stage 1 under DDP"
OURS_WITHOUT_SHM, FSDP2 = "shardwise, shared memory off", "FSDP2, not resharding after forward"
FSDP2_AT_3, DEEPSPEED_AT_3, OURS_AT_3 = "FSDP2, stage 3", "DeepSpeed stage 3", "shardwise, stage 3"
DEEPSPEED = "DeepSpeed stage 2"
AT_STAGE_3 = (DEEPSPEED_AT_3, FSDP2_AT_3, OURS_AT_3)


def loop(model: nn.Module, optimizer: Any, clip: Callable[[], Any] | None = None) -> Step:
    def step(batch: Tensor | None) -> Tensor:
        loss: Tensor = model(batch)
        loss.backward()
        if clip is None:
            nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        else:
            clip()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def forward_and_backward(model: nn.Module) -> Step:
    def step(batch: Tensor | None) -> Tensor:
        loss: Tensor = model(batch)
        loss.backward()
        model.zero_grad()
        return loss.detach()

    return step


def under_ddp(model: nn.Module) -> nn.Module:
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def _ddp(model: nn.Module) -> Step:
    return loop(under_ddp(model), AdamW(model.parameters(), LR, fused=True))


def _torch_zero(model: nn.Module) -> Step:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), AdamW, parameters_as_bucket_view=True, lr=LR, fused=True
    )
    return loop(under_ddp(model), optimizer)


def _fairscale(model: nn.Module) -> Step:
    from fairscale.nn.data_parallel import ShardedDataParallel
    from fairscale.optim import OSS

    optimizer = OSS(list(model.parameters()), AdamW, lr=LR, fused=True)
    # With its reduce buffer, gradients that are set to None give other weights than DDP's.
    wrapped = ShardedDataParallel(model, optimizer, reduce_buffer_size=0)
    # The stock clip would see only this rank's gradients.
    return loop(wrapped, optimizer, lambda: optimizer.clip_grad_norm(CLIP))


def _deepspeed(
    model: nn.Module, stage: int = 2, zero: Mapping[str, Any] | None = None, **sections: Any
) -> Step:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5_000_000, **(zero or {})},
        **sections,
    }
    optimizer = AdamW(model.parameters(), LR, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(batch: Tensor | None) -> Tensor:
        loss: Tensor = engine(batch)
        engine.backward(loss)
        engine.step()
        if engine.skipped_steps:
            raise RuntimeError("DeepSpeed skipped an update, which would flatter it.")
        return loss.detach()

    return step


def _fsdp2(model: nn.Module, reshards: bool = False, dtype: torch.dtype | None = None) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(dtype)
    for module in (*getattr(model, "blocks", ()), model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)
    return loop(model, AdamW(model.parameters(), LR, fused=True))


def _shardwise(model: nn.Module, has_ddp: bool = False, **options: Any) -> Step:
    optimizer = shardwise.ShardedOptimizer(model.parameters(), AdamW, lr=LR, **options)
    return loop(under_ddp(model) if has_ddp else model, optimizer)


def _shardwise_without_shm(model: nn.Module) -> Step:
    # A group of its own: the optimizers of one group share their sync points.
    transport = "point_to_point" if next(model.parameters()).is_cpu else "native"
    return _shardwise(model, transport=transport, process_group=dist.new_group())


def _shardwise_under_ddp(model: nn.Module) -> Step:
    return _shardwise(model, has_ddp=True, process_group=dist.new_group())


def _shardwise_at_3(model: nn.Module, **options: Any) -> Step:
    return _shardwise(model, stage=3, module=model, process_group=dist.new_group(), **options)


SYSTEMS: dict[str, Callable[..., Step]] = {
    DDP: _ddp,
    TORCH_ZERO: _torch_zero,
    "fairscale OSS + ShardedDDP": _fairscale,
    DEEPSPEED: _deepspeed,
    FSDP2: _fsdp2,
    OURS_UNDER_DDP: _shardwise_under_ddp,
    OURS_WITHOUT_SHM: _shardwise_without_shm,
    OURS: _shardwise,
    DEEPSPEED_AT_3: partial(_deepspeed, stage=3),
    FSDP2_AT_3: partial(_fsdp2, reshards=True),
    OURS_AT_3: _shardwise_at_3,
}
