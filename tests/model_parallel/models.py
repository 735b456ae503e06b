"""Small models with tensor and expert parallelism, each beside the same in one plain process."""

from contextlib import nullcontext
from functools import cache

import torch
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import shardwise

VOCABULARY, WIDTH = 11, 6
# Adam's first steps would turn rounding errors in tiny gradients into large ones.
ADAM = {"lr": 0.01, "eps": 1e-4}


@cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def assert_equal(actual, expected):
    """Models are in float64, and Adam counts its steps in float32."""
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-10)


def assert_same_weights(model, reference):
    expected = dict(reference.named_parameters())
    for name, param in model.named_parameters():
        assert_equal(whole(param), expected[name].detach())


def tokens(step, replica):
    seed = torch.Generator().manual_seed(100 * step + replica)
    return torch.randint(VOCABULARY, (2, 4), generator=seed)


def loss_of(model, step, replicas):
    losses = [(model(tokens(step, each)) - 0.5).square().mean() for each in replicas]
    return sum(losses) / len(losses)


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Transformer(nn.Module):
    """No size is a multiple of the ranks, and on four of them one rank has no row of a block."""

    def __init__(self, seed=0, dtype=torch.float64):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(9), Block(5)])
        self.plain = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.use_reentrant = None
        self.to(dtype)

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            is_plain = self.use_reentrant is None
            x = block(x) if is_plain else checkpoint(block, x, use_reentrant=self.use_reentrant)
        x = x.full_tensor() if isinstance(x, DTensor) else x
        return self.head(self.plain(x))


def parallelize(model, mesh, sequence=False):
    """With `sequence`, the norms' gradients are Partial. Without, the norms stay plain."""
    between = Shard(1) if sequence else Replicate()
    plan = {
        "embedding": RowwiseParallel(
            input_layouts=Replicate(), output_layouts=between, use_local_output=not sequence
        ),
        "blocks.*.up": ColwiseParallel(input_layouts=between, use_local_output=False),
        "blocks.*.down": RowwiseParallel(output_layouts=between, use_local_output=not sequence),
        "head": ColwiseParallel(output_layouts=Replicate(), use_local_output=False),
        **({"blocks.*.norm": SequenceParallel()} if sequence else {}),
    }
    parallelize_module(model, mesh, plan)
    model.head.weight = model.embedding.weight
    model.head.register_forward_hook(lambda module, args, output: output.to_local())
    return model


class Experts(nn.Module):
    """Each token goes to one of four experts. A rank runs only those that get a token."""

    def __init__(self, chosen):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, WIDTH, WIDTH) / 3)
        self.bias = nn.Parameter(torch.randn(4, WIDTH) / 3)
        self.chosen, self.mesh = torch.tensor(chosen), None

    def split_over(self, mesh, placements=None):
        self.mesh = mesh if mesh.ndim == 1 else mesh["ep"]
        for name, param in list(self.named_parameters()):
            split = distribute_tensor(param.detach(), mesh, placements or [Shard(0)])
            setattr(self, name, nn.Parameter(split))

    def forward(self, x, ids):
        choice = self.chosen[ids.flatten() % len(self.chosen)]
        flat, weight, bias, first = x.flatten(0, 1), self.weight, self.bias, 0
        if self.mesh is not None:
            group, weight, bias = self.mesh.get_group(), weight.to_local(), bias.to_local()
            first = self.mesh.get_local_rank() * len(weight)
            flat, choice = (
                self._exchange(t.repeat(group.size(), *[1] * (t.dim() - 1))) for t in (flat, choice)
            )
        result = flat * 0
        for number in range(len(weight)):
            if (is_own := choice == first + number).any():
                result = result + is_own[:, None] * (flat @ weight[number] + bias[number]).tanh()
        if self.mesh is not None:
            result = self._exchange(result).view(group.size(), -1, WIDTH).sum(0)
        return result.view(x.shape)

    def _exchange(self, sent):
        group = self.mesh.get_group()
        return differentiable.all_to_all_single(torch.empty_like(sent), sent, group=group)


class Mixture(nn.Module):
    def __init__(self, chosen=(0, 1, 2, 3)):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(8)])
        self.experts = Experts(chosen)
        self.head = nn.Linear(WIDTH, 3)
        self.double()

    def forward(self, ids):
        x = self.blocks[0](self.embedding(ids))
        return self.head(x + self.experts(x, ids))


class Pair:
    """A parallel model and its sharded optimizer, and the plain ones that they must equal."""

    def __init__(
        self, model, reference, dp, kind=torch.optim.AdamW, settings=ADAM, only=None, **options
    ):
        self.model, self.reference, self.dp = model, reference, dp
        self.own, self.all = [dp.get_local_rank()], range(dp.size())
        params, plain = (
            [p for p in m.parameters() if not only or only(p)] for m in (model, reference)
        )
        self.optimizer = shardwise.ShardedOptimizer(
            params, kind, process_group=dp, **options, **settings
        )
        self.plain = kind(plain, **settings)

    @classmethod
    def tensor_parallel(cls, dp=2, sequence=False, **options):
        mesh = mesh_of(dp=dp, tp=4 // dp)
        model = parallelize(Transformer(), mesh["tp"], sequence)
        return cls(model, Transformer(), mesh["dp"], **options)

    @classmethod
    def with_experts(cls, ep=2, chosen=(0, 1, 2, 3), **options):
        model = Mixture(chosen)
        model.experts.split_over(mesh_of(replica=4 // ep, ep=ep)["ep"])
        if options.get("stage") == 3:
            options["module"] = model
        return cls(model, Mixture(chosen), mesh_of(dp=4), **options)

    def params(self):
        return zip(self.model.parameters(), self.reference.parameters(), strict=True)

    def backward(self, step, passes=1, no_sync=False):
        for number in range(passes):
            is_held = no_sync and number < passes - 1
            with self.optimizer.no_sync() if is_held else nullcontext():
                loss_of(self.model, step + 10 * number, self.own).backward()
            loss_of(self.reference, step + 10 * number, self.all).backward()

    def clip(self, limit=0.05, order=2.0):
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), limit, order)
        expected = nn.utils.clip_grad_norm_(self.reference.parameters(), limit, order)
        assert type(norm) is torch.Tensor and expected > limit
        assert_equal(norm, expected)

    def step(self, set_to_none=True):
        for optimizer in self.optimizer, self.plain:
            optimizer.step()
            optimizer.zero_grad(set_to_none=set_to_none)

    def train(self, steps=range(3), before_step=None, set_to_none=True, **passes):
        for step in steps:
            self.backward(step, **passes)
            (before_step or self.clip)()
            self.step(set_to_none)
        assert_same_weights(self.model, self.reference)
        return self

    def assert_same_state(self, saved=None):
        saved = self.optimizer.state_dict() if saved is None else saved
        assert_equal(saved["state"], self.plain.state_dict()["state"])
