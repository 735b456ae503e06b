"""A model whose ranks can differ and which can make collectives, and a loop that trains it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwise
from tests.support import null_gpu

WIDTH = 64
# One fp32 matrix, so that a small model has many more buckets than can be in flight.
BUCKET_MB = WIDTH * WIDTH * 4 / 2**20


class _AllReduce(torch.autograd.Function):
    """A collective in each direction, as SyncBatchNorm has, but with no host wait."""

    @staticmethod
    def forward(context, x):
        dist.all_reduce(x.sum(0))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        dist.all_reduce(total := gradient.sum(0))
        return gradient - total


class AllToAll(torch.autograd.Function):
    """Sends tokens to the ranks of their experts, and their gradients back."""

    @staticmethod
    def forward(context, x, group=None):
        context.group, x = group, x.contiguous()
        dist.all_to_all_single(received := torch.empty_like(x), x, group=group)
        return received

    @staticmethod
    def backward(context, gradient):
        return AllToAll.forward(context, gradient, context.group), None


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.main, self.expert = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x, skips_expert):
        return self.main(x) if skips_expert else self.main(x) + self.expert(x)


class Net(nn.Module):
    """After each layer comes `collective`, on every rank, even on one that leaves the layer out."""

    def __init__(self, depth=8, collective=None, reentrant=False):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.reentrant = reentrant
        if collective == "SyncBatchNorm":
            self.between = nn.ModuleList(nn.SyncBatchNorm(WIDTH) for _ in range(depth))
        else:
            plain = {
                None: torch.relu,
                "all_reduce": _AllReduce.apply,
                "all_to_all": AllToAll.apply,
            }
            self.between = [plain[collective]] * depth

    def forward(self, x, left_out="nothing"):
        depth = len(self.layers)
        for number, layer in enumerate(self.layers):
            if not (left_out == "layers" and depth // 3 <= number < depth - 2):
                inputs = x, left_out == "an expert" and number == depth - 2
                x = (
                    checkpoint(layer, *inputs, use_reentrant=True)
                    if self.reentrant
                    else layer(*inputs)
                )
            x = self.between[number](x)
        return x.sum() if left_out == "the head" else x.sum() + self.head(x).sum()


def train(
    options,
    *,
    steps=6,
    left_out="nothing",
    odd_steps=(),
    passes=1,
    dtype=torch.float32,
    autocasts=False,
    **model_options,
):
    """In `odd_steps`, rank 1 leaves something out.

    `options` are the sharded optimizer's, if any, and DDP's under the key "ddp".
    """
    with torch.device("cuda"):
        model = Net(**model_options).to(dtype)
        x = torch.ones(16, WIDTH, dtype=dtype, requires_grad=True)
    options, forward = dict(options), model
    if "ddp" in options:
        forward = nn.parallel.DistributedDataParallel(model, **options.pop("ddp"))
    optimizer = torch.optim.AdamW(model.parameters())
    if options:
        options.setdefault("bucket_cap_mb", BUCKET_MB)
        optimizer = shardwise.shard_optimizer(optimizer, module=model, **options)
    for step in range(steps):
        null_gpu.begin_step(step)
        is_odd = step in odd_steps and dist.get_rank() == 1
        for _ in range(passes):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocasts):
                loss = forward(x, left_out if is_odd else "nothing")
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
