"""Tensor, expert and pipeline parallelism on 2 by 2 ranks, with the model's own collectives.

No step has a deadlock or a race, and no steady step makes the host wait for the device.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import shardwise
from tests.null_gpu.models import BUCKET_MB, WIDTH, AllToAll
from tests.support import null_gpu

STEPS, STEADY = 4, (2, 3)


def check(train, *args, steady=STEADY, **job):
    __tracebackhide__ = True
    report = null_gpu.run(train, *args, ranks=4, races=True, timeout=120, **job)
    report.assert_no_deadlock()
    assert report.races == []
    assert report.host_waits_in(*steady) == []
    # The model's collectives and ours were both there to be confused.
    launched_by = {
        "reduce_scatter.py" in call.location for call in report.calls if call.step == "3"
    }
    assert launched_by == {False, True}
    return report


def grid(other, shape=(2, 2)):
    return init_device_mesh("cuda", shape, mesh_dim_names=("dp", other))


def sharded(model, optimizer_class=optim.AdamW, **options):
    return shardwise.ShardedOptimizer(
        model.parameters(), optimizer_class, bucket_cap_mb=BUCKET_MB, **options
    )


def clip_and_step(model, optimizer):
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


class Block(nn.Module):
    def __init__(self, has_vectors, checkpoints):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=has_vectors)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=has_vectors)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=has_vectors)
        self.checkpoints = checkpoints

    def branch(self, x):
        return self.down(self.up(self.norm(x)).relu())

    def forward(self, x):
        if self.checkpoints is None:
            return x + self.branch(x)
        return x + checkpoint(self.branch, x, use_reentrant=self.checkpoints == "reentrant")


def tensor_parallel(mesh, dtype=torch.float32, has_vectors=True, checkpoints=None):
    """Blocks of DTensors between plain layers, and an input."""
    with torch.device("cuda"):
        first, last = (nn.Linear(WIDTH, WIDTH, bias=has_vectors) for _ in range(2))
        blocks = [Block(has_vectors, checkpoints) for _ in range(2)]
        model = nn.Sequential(first, *blocks, last).to(dtype)
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    for block in blocks:
        parallelize_module(block, mesh["tp"], plan)
    return model, torch.ones(2, 8, WIDTH, dtype=dtype, device="cuda")


def train_tensor_parallel(options=None, shape=(2, 2), passes=1, **model_options):
    model, x = tensor_parallel(mesh := grid("tp", shape), **model_options)
    optimizer = sharded(model, process_group=mesh["dp"], **options or {})
    for step in range(STEPS):
        null_gpu.begin_step(step)
        for _ in range(passes):
            model(x).sum().backward()
        clip_and_step(model, optimizer)


TENSOR_PARALLEL = {
    "fp32": {},
    "bf16 with masters": {"dtype": torch.bfloat16},
    "accumulation": {"passes": 2},
    "offloaded": {"dtype": torch.bfloat16, "options": {"offload_optimizer": True}},
    "checkpointing": {"checkpoints": "plain"},
    "reentrant checkpointing": {"checkpoints": "reentrant"},
    "one replica": {"shape": (1, 4)},
    "two hosts": {"hosts": 2},
    "Muon": {"has_vectors": False, "options": {"optimizer_class": optim.Muon}},
}


@pytest.mark.parametrize("name", TENSOR_PARALLEL)
def test_tensor_and_sequence_parallelism(name):
    check(train_tensor_parallel, **TENSOR_PARALLEL[name])


def train_with_scaler():
    model, x = tensor_parallel(mesh := grid("tp"))
    optimizer = sharded(model, process_group=mesh["dp"], fused=True)
    scaler = torch.amp.GradScaler()
    for step in range(STEPS):
        null_gpu.begin_step(step)
        with torch.autocast("cuda", torch.float16):
            loss = model(x).float().sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def test_a_scaler_with_a_fused_optimizer():
    check(train_with_scaler)


class Mixture(nn.Module):
    """A dense layer, and a stack of experts of which each rank of `mesh` holds two."""

    def __init__(self, mesh):
        super().__init__()
        self.dense, self.group = nn.Linear(WIDTH, WIDTH), mesh.get_group()
        stack = torch.ones(2 * mesh.size(), WIDTH, WIDTH)
        self.experts = nn.Parameter(distribute_tensor(stack, mesh, [Shard(0)]))
        self.is_idle = False

    def forward(self, x):
        tokens = AllToAll.apply(self.dense(x), self.group)
        if not self.is_idle:
            tokens = tokens @ self.experts.to_local()
        return x + AllToAll.apply(tokens, self.group)


def train_experts(stage, idle_steps):
    """In `idle_steps`, rank 1's experts of the middle layer get no gradient."""
    mesh = grid("ep")
    with torch.device("cuda"):
        model = nn.Sequential(*(Mixture(mesh["ep"]) for _ in range(3)))
        x = torch.ones(2, 8, WIDTH)
    optimizer = sharded(model, stage=stage, module=model)
    for step in range(STEPS + 1):
        null_gpu.begin_step(step)
        model[1].is_idle = step in idle_steps and dist.get_rank() == 1
        model(x).sum().backward()
        clip_and_step(model, optimizer)


@pytest.mark.parametrize("idle_steps", [(), (0, 3)], ids=["all busy", "some idle"])
@pytest.mark.parametrize("stage", [2, 3], ids="stage{}".format)
def test_experts(stage, idle_steps):
    check(train_experts, stage, idle_steps, steady=(3, 4))


def train_pipeline(schedule_class, stages_a_rank):
    mesh, device = grid("pp"), torch.device("cuda", torch.cuda.current_device())
    place, count = mesh["pp"].get_local_rank(), 2 * stages_a_rank
    with device:
        model = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
            for _ in range(stages_a_rank)
        )
        x, part = torch.ones(8, WIDTH), torch.ones(2, WIDTH, requires_grad=True)
    # The stages vote, through the device, on whether all were given their shapes. They are.
    pipelining.PipelineStage._warmup_backward_result = lambda *_, **__: torch.ones(1)
    stages = [
        pipelining.PipelineStage(
            module, number, count, device, part, part, group=mesh["pp"].get_group()
        )
        for module, number in zip(model, range(place, count, 2), strict=True)
    ]
    schedule = schedule_class(stages if stages[1:] else stages[0], 4, nn.functional.mse_loss)
    optimizer = sharded(model, process_group=mesh["dp"], max_grad_norm=1.0)
    for step in range(STEPS):
        null_gpu.begin_step(step)
        schedule.step(target=x) if place else schedule.step(x)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("schedule_class", "stages_a_rank"),
    [(pipelining.Schedule1F1B, 1), (pipelining.ScheduleInterleavedZeroBubble, 2)],
)
def test_a_pipeline_with_max_grad_norm(schedule_class, stages_a_rank):
    report = check(train_pipeline, schedule_class, stages_a_rank)
    # The gradients are reduced once for all micro-batches, so they weigh what the weights do.
    calls = [call for call in report.calls if call.step == "3"]
    reduced, gathered = (
        sum(call.bytes for call in calls if call.kind == kind)
        for kind in ("reduce_scatter", "all_gather")
    )
    assert reduced == gathered > 0
