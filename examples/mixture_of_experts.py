"""A small mixture of experts, with tensor and expert parallelism. It resumes on any other mesh.

torchrun --nproc-per-node 4 examples/mixture_of_experts.py --tensor-parallel-size 2 --steps 20
torchrun --nproc-per-node 2 examples/mixture_of_experts.py --steps 40

The dense MLP is cut over the "tp" ranks, which share a batch. The experts are cut over the "dp"
ranks, which each have a part of the batch and send its tokens to them.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardwise

VOCABULARY, WIDTH, EXPERTS, BATCH = 64, 32, 4, 256


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and takes `received[r]` from it. Gradients go back."""

    @staticmethod
    def forward(context, rows, sent, received, group):
        context.route = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(context, grad):
        return AllToAll.apply(grad, *context.route), None, None, None


class Experts(nn.Module):
    """Each token goes to its best expert. Their matrices are stacked, and cut with Shard(0)."""

    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.router, self.group = nn.Linear(WIDTH, EXPERTS), mesh.get_group()
        stack = torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5
        self.weight = nn.Parameter(distribute_tensor(stack, mesh, [Shard(0)]))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, choice = self.router(x).softmax(-1).max(-1)
        order, weight, ranks = choice.argsort(), self.weight.to_local(), self.group.size()
        sent = choice.bincount(minlength=EXPERTS).view(ranks, -1)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=self.group)
        sizes = sent.sum(1).tolist(), received.sum(1).tolist()
        tokens = AllToAll.apply(x[order], *sizes, self.group)
        parts = tokens.split(received.flatten().tolist())
        results = torch.cat(
            [(part @ weight[n % len(weight)]).relu() for n, part in enumerate(parts)]
        )
        return gate[:, None] * AllToAll.apply(results, *sizes[::-1], self.group)[order.argsort()]


class Model(nn.Module):
    def __init__(self, mesh: DeviceMesh) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 128), nn.GELU(), nn.Linear(128, WIDTH))
        self.experts = Experts(mesh["dp"])
        parallelize_module(self.mlp, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        x = x + self.mlp(x)
        return self.head(x + self.experts(x))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tensor-parallel-size", type=int, default=1)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, default=Path("runs/mixture_of_experts"))
arguments = parser.parse_args()

device = torch.device("cpu")
if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
shape = dist.get_world_size() // arguments.tensor_parallel_size, arguments.tensor_parallel_size
if EXPERTS % shape[0]:
    parser.error(f"{EXPERTS} experts cannot be cut over {shape[0]} data-parallel ranks")
mesh = init_device_mesh(device.type, shape, mesh_dim_names=("dp", "tp"))

torch.manual_seed(0)
model = Model(mesh).to(device)
optimizer = shardwise.ShardedOptimizer(
    model.parameters(), torch.optim.AdamW, lr=3e-3, process_group=mesh["dp"], module=model
)
done = 0
if arguments.checkpoint.exists():
    done = shardwise.load_checkpoint(arguments.checkpoint, model=model, optimizer=optimizer)["done"]

for step in range(done, arguments.steps):
    batch = torch.randint(VOCABULARY, (BATCH,), generator=torch.Generator().manual_seed(step))
    tokens = batch.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()].to(device)
    loss = nn.functional.cross_entropy(model(tokens), (7 * tokens + 3) % VOCABULARY)
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if (done := step + 1) % 5 == 0:
        dist.all_reduce(mean := loss.detach() / dist.get_world_size())
        if dist.get_rank() == 0:
            print(f"step {done:3}  loss {mean:.5f}  gradient norm {norm:.5f}")

shardwise.save_checkpoint(
    arguments.checkpoint, model=model, optimizer=optimizer, extra={"done": done}
)
dist.destroy_process_group()
