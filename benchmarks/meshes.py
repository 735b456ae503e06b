"""The GPT with tensor parallelism, as torchtitan would cut it, and the systems that train it."""

from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.optim import AdamW

from benchmarks import systems
from benchmarks.models import GPT
from benchmarks.systems import CLIP, LR, Step

TENSOR_PARALLEL_SIZE = 2


@cache
def _mesh(device_type: str) -> DeviceMesh:
    shape = dist.get_world_size() // TENSOR_PARALLEL_SIZE, TENSOR_PARALLEL_SIZE
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=("dp", "tp"))
    mesh._flatten()  # so that FSDP2's norm takes one all-reduce, and not one for each dimension
    return mesh


def parallelize(model: GPT) -> DeviceMesh:
    """Cut the matrices, the sequence and the vocabulary, and return the mesh of all ranks.

    Every parameter becomes a DTensor, without which FSDP2 could use neither torch's clip nor its
    fused AdamW. A rank takes its rows of `qkv` as the queries, keys and values of its own heads.
    """
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        SequenceParallel,
        parallelize_module,
    )

    mesh, sequence = _mesh(model.head.weight.device.type), Shard(1)
    is_tied = model.head.weight is model.tokens.weight
    plan = {
        "tokens": RowwiseParallel(input_layouts=Replicate(), output_layouts=sequence),
        "positions": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(0)),
        "blocks.*.*_norm": SequenceParallel(),
        "blocks.*.qkv": ColwiseParallel(input_layouts=sequence),
        "blocks.*.projection": RowwiseParallel(output_layouts=sequence),
        "blocks.*.up": ColwiseParallel(input_layouts=sequence),
        "blocks.*.down": RowwiseParallel(output_layouts=sequence),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=sequence, use_local_output=False),
    }
    parallelize_module(model, mesh["tp"], plan)
    if is_tied:
        model.head.weight = model.tokens.weight
    return mesh


def _with_parallel_loss(step: Step) -> Step:
    from torch.distributed.tensor.parallel import loss_parallel

    def parallel_step(batch: Tensor | None) -> Tensor:
        with loss_parallel():
            return step(batch)

    return parallel_step


def alone(model: GPT) -> Step:
    parallelize(model)
    return _with_parallel_loss(systems.forward_and_backward(model))


def fsdp2(model: GPT, dtype: torch.dtype | None, reshards: bool | None) -> Step:
    """With FSDP2's default `reshards`, which is None, only the blocks reshard after forward."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, policy = parallelize(model)["dp"], MixedPrecisionPolicy(dtype)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=reshards, mp_policy=policy)
    params = list(model.parameters())

    def clip() -> None:
        norm = nn.utils.get_total_norm([p.grad for p in params], foreach=True)
        nn.utils.clip_grads_with_norm_(params, CLIP, norm.full_tensor(), foreach=True)

    return _with_parallel_loss(systems.loop(model, AdamW(params, LR, fused=True), clip))


def shardwise(model: GPT) -> Step:
    mesh = parallelize(model)["dp"]
    return _with_parallel_loss(systems.SYSTEMS[systems.OURS](model, process_group=mesh))
