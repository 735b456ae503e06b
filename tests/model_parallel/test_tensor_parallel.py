"""Tensor parallelism on a mesh of 2 by 2, or of 1 by 4, against one plain process."""

import copy
import random
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardwise
from shardwise.adapters import fairscale, xla
from tests.model_parallel.models import (
    ADAM,
    Pair,
    Transformer,
    assert_equal,
    assert_same_weights,
    loss_of,
    mesh_of,
    parallelize,
    whole,
)
from tests.support.graces import graces

SGD = {"kind": optim.SGD, "settings": {"lr": 0.1, "momentum": 0.9}}


def run_training(options, loop):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*drift")
        Pair.tensor_parallel(**options).train(**loop).assert_same_state()


@pytest.mark.parametrize(
    ("options", "loop"),
    [
        ({}, {}),
        ({"dp": 1}, {}),
        ({"sequence": True, **SGD}, {}),
        ({"sequence": True, "dp": 1, "bucket_cap_mb": 2e-4}, {"passes": 2}),
        ({"sequence": True}, {"passes": 3, "no_sync": True}),
        ({"sequence": True, **SGD}, {"set_to_none": False}),
        ({"offload_optimizer": True, "offload_gradients": True, "bucket_cap_mb": 2e-4}, {}),
        ({"transport": "native", "bucket_cap_mb": 2e-4}, {}),
        ({"transport": "point_to_point", "bucket_cap_mb": 2e-4}, {}),
    ],
    ids=str,
)
def test_training_with_the_stock_clip(pool4, options, loop):
    pool4.run(run_training, options, loop)


def run_checkpointing(use_reentrant):
    pair = Pair.tensor_parallel(sequence=True)
    pair.model.use_reentrant = use_reentrant
    pair.train()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(pool4, use_reentrant):
    pool4.run(run_checkpointing, use_reentrant)


def run_compiled():
    pair = Pair.tensor_parallel(sequence=True)
    pair.model.blocks[0].compile(backend="aot_eager")
    pair.train(passes=2)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_a_compiled_block(pool4):
    pool4.run(run_compiled)


def run_own_clip(order, **options):
    pair = Pair.tensor_parallel(sequence=True, **options)

    def clip():
        expected = nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.05, order)
        assert_equal(pair.optimizer.clip_grad_norm(0.05, order), expected)

    pair.train(before_step=clip, passes=2)
    if not options:
        pair.train(before_step=lambda: pair.clip(order=order))


@pytest.mark.parametrize(
    ("order", "options"),
    [(1.0, {}), (2.0, {}), (float("inf"), {}), (2.0, {"reduce_in_step": True})],
    ids=str,
)
def test_norms_span_the_mesh(pool4, order, options):
    pool4.run(run_own_clip, order, **options)


class LARS(optim.Optimizer):
    """It scales each tensor's update by norms, and counts its own steps."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.steps += 1
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                total = self.state[param].setdefault("total", torch.zeros_like(param))
                total += param.grad * (1 + param.norm()) / (1e-3 + param.grad.norm())
                param.sub_(total, alpha=group["lr"] / self.steps)


def run_global_tensors(kind, options):
    only = (lambda param: param.dim() == 2) if kind is optim.Muon else None
    pair = Pair.tensor_parallel(kind=kind, settings={"lr": 0.01}, only=only, **options)
    if kind is optim.Muon:  # which rounds to bfloat16, and so needs gradients that are equal
        for param in (param for both in pair.params() for param in both if not only(param)):
            param.requires_grad_(False)
    pair.train().assert_same_state()
    pair.optimizer.load_state_dict(copy.deepcopy(pair.plain.state_dict()))
    pair.train(range(3, 5))


@pytest.mark.parametrize("kind", [optim.Adafactor, optim.Muon, LARS])
@pytest.mark.parametrize(
    "options", [{"bucket_cap_mb": 4e-4}, {"dp": 1}, {"offload_optimizer": True}], ids=str
)
def test_other_classes_see_global_tensors(pool4, kind, options):
    pool4.run(run_global_tensors, kind, options)


def run_masters(kind):
    """The reference steps float32 copies, with the sharded optimizer's own bfloat16 gradients."""
    mesh = mesh_of(dp=2, tp=2)
    model = parallelize(Transformer(dtype=torch.bfloat16), mesh["tp"], sequence=True)
    params = list(model.parameters())
    copies = [whole(param).float().requires_grad_() for param in params]
    optimizer = shardwise.ShardedOptimizer(params, kind, process_group=mesh["dp"], lr=1e-3)
    plain, exact = kind(copies, lr=1e-3), Transformer(dtype=torch.bfloat16).double()
    loss_of(exact, 0, range(2)).backward()
    for step in range(3):
        loss_of(model, step, [mesh["dp"].get_local_rank()]).backward()
        for param, each, first in zip(params, copies, exact.parameters(), strict=True):
            each.grad = optimizer.full_grad(param)
            assert step or (each.grad - first.grad).norm() < 0.05 * first.grad.norm()
        for each in optimizer, plain:
            each.step()
            each.zero_grad()
    alone = optimizer.state_dict()["state"] if dist.get_rank() == 3 else None
    dist.barrier()
    for number, (param, each) in enumerate(zip(params, copies, strict=True)):
        torch.testing.assert_close(master := optimizer.full_weight(param), each.detach())
        assert torch.equal(whole(param), master.bfloat16()) and not master.equal(whole(param))
        assert alone is None or torch.equal(alone[number]["master_weight"], master)


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_bfloat16_has_masters(pool4, kind):
    pool4.run(run_masters, kind)


def average_by_hand(pair):
    for param in pair.model.parameters():
        local = param.grad.to_local() if isinstance(param.grad, DTensor) else param.grad
        dist.all_reduce(local.div_(pair.dp.size()), group=pair.dp.get_group())


def run_stage_1(kind):
    pair = Pair.tensor_parallel(sequence=True, stage=1, kind=kind)

    def clip():
        average_by_hand(pair)
        pair.clip(0.1)
        for model in pair.model, pair.reference:
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
        expected = nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.02)
        assert_equal(pair.optimizer.clip_grad_norm(0.02), expected)

    pair.train(before_step=clip, set_to_none=False).assert_same_state()
    assert isinstance(pair.model.head.weight.grad, DTensor)


def test_stage_1_takes_gradients_that_the_script_has_averaged(pool4):
    pool4.run(run_stage_1, optim.AdamW)


def run_scaler(stage, fused):
    mesh = mesh_of(dp=2, tp=2)
    model = parallelize(Transformer(dtype=torch.float32), mesh["tp"], sequence=True)
    settings = {**ADAM, "fused": fused}
    pair = Pair(model, Transformer(dtype=torch.float32), mesh["dp"], settings=settings, stage=stage)
    scalers = [torch.amp.GradScaler("cpu", init_scale=64.0) for _ in range(2)]
    sides = (model, pair.own, pair.optimizer), (pair.reference, pair.all, pair.plain)
    for step in range(4):
        for scaler, (each, replicas, optimizer) in zip(scalers, sides, strict=True):
            # Only the last rank's local tensor of one gradient overflows.
            weight = each.blocks[0].up.weight
            is_spoilt = step == 1 and (each is not model or dist.get_rank() == 3)
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            spoilt = local[-1].sum() * (torch.inf if is_spoilt else 0)
            scaler.scale(loss_of(each, step, replicas) + spoilt).backward()
            if stage == 1 and each is model:
                average_by_hand(pair)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [scaler.get_scale() for scaler in scalers] == [32, 32]
    for param, expected in pair.params():
        torch.testing.assert_close(whole(param), expected.detach())


@pytest.mark.parametrize(("stage", "fused"), [(1, None), (2, None), (2, True)])
def test_all_ranks_skip_a_step_that_overflows_on_one(pool4, stage, fused):
    pool4.run(run_scaler, stage, fused)


def run_seeds(is_given):
    mesh = mesh_of(dp=2, tp=2)
    model = parallelize(Transformer(seed=dist.get_rank()), mesh["tp"])
    reference = Transformer()
    for each in model, reference:
        each.blocks[1].up.requires_grad_(False)
    options = {"only": lambda param: param.requires_grad, "module": model if is_given else None}
    if is_given:
        Pair(model, reference, mesh["dp"], **options).train()
    else:
        with pytest.raises(
            ValueError, match=r"different values of model.blocks.1.up.*module=model"
        ):
            Pair(model, reference, mesh["dp"], **options)


@pytest.mark.parametrize("is_given", [True, False])
def test_ranks_with_seeds_of_their_own_start_from_rank_0s_model(pool4, is_given):
    pool4.run(run_seeds, is_given)


def run_two_optimizers():
    """The plain parameters' optimizer has no DTensor, and must span the mesh all the same."""
    mesh = mesh_of(dp=2, tp=2)
    model = parallelize(Transformer(seed=dist.get_rank()), mesh["tp"])
    reference = Transformer()
    optimizers = [optim.SGD(reference.parameters(), lr=0.1)]
    for is_plain in True, False:
        params = [p for p in model.parameters() if isinstance(p, DTensor) != is_plain]
        optimizers.append(
            shardwise.ShardedOptimizer(params, optim.SGD, process_group=mesh["dp"], lr=0.1)
        )
    for step in range(3):
        loss_of(model, step, [mesh["dp"].get_local_rank()]).backward()
        loss_of(reference, step, range(2)).backward()
        assert_equal(*(nn.utils.clip_grad_norm_(m.parameters(), 0.05) for m in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)


def test_two_optimizers_share_a_model(pool4):
    pool4.run(run_two_optimizers)


def run_later_hook(no_sync):
    """As Hugging Face's plans do for a norm of each head: its gradient is summed by a hook."""
    pair = Pair.tensor_parallel(**SGD)
    mesh, weight = mesh_of(dp=2, tp=2)["tp"], pair.model.plain.weight
    weight.register_hook(lambda grad: grad * (0.25 + 0.5 * mesh.get_local_rank()))
    weight.register_post_accumulate_grad_hook(
        lambda param: dist.all_reduce(param.grad, group=mesh.get_group())
    )
    seen = []
    pair.model.head.weight.register_post_accumulate_grad_hook(lambda p: seen.append(type(p.grad)))
    pair.train(passes=3, no_sync=no_sync)
    assert seen == [DTensor] * 9


@pytest.mark.parametrize("no_sync", [False, True])
def test_a_hook_that_the_model_adds_later_runs_first(pool4, no_sync):
    pool4.run(run_later_hook, no_sync)


def run_late_ranks(options):
    pair, delays = Pair.tensor_parallel(sequence=True, **options), random.Random(dist.get_rank())
    for param in pair.model.parameters():
        param.register_hook(lambda _: time.sleep(delays.choice([0, 0, 0, 0.01])))
    with graces(0.002):
        pair.train(passes=2).assert_same_state()


@pytest.mark.parametrize("transport", ["shared_memory", "point_to_point"])
def test_ranks_that_are_late_at_random(pool4, transport):
    pool4.run(run_late_ranks, {"transport": transport, "bucket_cap_mb": 2e-4})


def run_uses_of_a_gradient():
    pair = Pair.tensor_parallel(sequence=True, **SGD)

    def use():
        for param, plain in pair.params():
            grad, expected = param.grad, plain.grad
            assert grad.shape == expected.shape and type(grad.norm()) is torch.Tensor
            assert isinstance(grad.clone(), DTensor) == isinstance(param, DTensor)
            assert isinstance(torch.zeros_like(grad), DTensor) == isinstance(param, DTensor)
            assert hasattr(grad, "to_local") == isinstance(param, DTensor)
            assert_equal(grad.norm(), expected.norm())
            assert_equal(whole(grad.abs().sum()), expected.abs().sum())
            assert_equal(whole(param.detach() * grad), plain.detach() * expected)
            assert_equal(pair.optimizer.full_grad(param), expected)
            if isinstance(param, DTensor):
                assert grad.placements == param.placements
                assert_equal(grad.full_tensor(), expected)
        if dist.get_rank() == 1:  # alone
            for param, plain in pair.params():
                assert_equal(param.grad.norm(1), plain.grad.norm(1))
        dist.barrier()
        for model in pair.model, pair.reference:
            first, second = model.blocks
            first.up.weight.grad.add_(first.up.weight.detach(), alpha=0.1)
            first.norm.weight.grad = first.norm.weight.grad * 3
            second.up.weight.grad.data = second.up.weight.grad.sign()
            second.down.weight.grad.clamp_(-1e-3, 1e-3)
            second.down.bias.grad.div_(second.up.weight.grad.abs().sum() + 1)
            grad = second.up.bias.grad
            (grad.to_local() if model is pair.model else grad).mul_(2)
        assert_equal(*(m.blocks[0].up.weight.grad.norm() for m in (pair.model, pair.reference)))
        value = torch.arange(66.0).view(11, 6).double() / 66
        pair.optimizer.set_full_grad(pair.model.head.weight, value)
        pair.reference.head.weight.grad = value
        pair.clip()

    pair.train(range(2), before_step=use)


def test_a_gradient_reads_and_writes_as_a_dtensor(pool4):
    pool4.run(run_uses_of_a_gradient)


def run_state(dp):
    pair = Pair.tensor_parallel(dp=dp).train()
    optimizer = pair.optimizer
    if dist.get_rank() == 2:  # alone
        pair.assert_same_state()
        for param, plain in pair.params():
            assert_equal(
                optimizer.state[param]["exp_avg"].clone(), pair.plain.state[plain]["exp_avg"]
            )
    dist.barrier()
    optimizer.consolidate_state_dict(to=-1)
    pair.assert_same_state()
    for each, model in (optimizer, pair.model), (pair.plain, pair.reference):
        weight, bias = model.blocks[1].up.weight, model.blocks[1].up.bias
        each.state[weight]["exp_avg"].mul_(torch.arange(30.0).view(5, 6))
        each.state[bias]["exp_avg"] = torch.ones_like(bias)
    value = torch.arange(54.0).view(6, 9).double() / 54
    optimizer.set_full_weight(pair.model.blocks[0].down.weight, value)
    pair.reference.blocks[0].down.weight.data.copy_(value)
    assert_equal(optimizer.full_weight(pair.model.blocks[0].down.weight), value)
    pair.train(range(3, 5)).assert_same_state()
    report = optimizer.memory_report()
    everyone = [None] * 4
    dist.all_gather_object(everyone, report.sharded.state)
    elements = sum(param.numel() for param in pair.reference.parameters())
    assert 16 * elements <= sum(everyone) < 17 * elements


@pytest.mark.parametrize("dp", [1, 2])
def test_the_state_has_global_shapes(pool4, dp):
    pool4.run(run_state, dp)


def run_taking_over():
    mesh = mesh_of(dp=1, tp=4)
    model, reference = parallelize(Transformer(), mesh["tp"]), Transformer()
    optimizers = [optim.AdamW(m.parameters(), foreach=False, **ADAM) for m in (model, reference)]
    for step in range(4):
        if step == 2:
            optimizers[0] = shardwise.shard_optimizer(optimizers[0], process_group=mesh["dp"])
        for each, optimizer in zip((model, reference), optimizers, strict=True):
            loss_of(each, step, [0]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, reference)


def test_a_plain_optimizer_with_dtensor_state_is_taken_over(pool4):
    pool4.run(run_taking_over)


def run_new_group():
    pair = Pair.tensor_parallel(only=lambda param: param.dim() == 2, **SGD)
    for param in (param for both in pair.params() for param in both):
        param.requires_grad_(param.dim() == 2)
    pair.train(range(2))
    for optimizer, model in (pair.optimizer, pair.model), (pair.plain, pair.reference):
        vectors = [param.requires_grad_() for param in model.parameters() if param.dim() == 1]
        optimizer.add_param_group({"params": vectors, "lr": 0.05})
    pair.train(range(2, 4))


def test_a_group_of_dtensors_is_added(pool4):
    pool4.run(run_new_group)


def run_drop_in(name):
    pair = Pair.tensor_parallel(**SGD)
    params, settings = list(pair.model.parameters()), SGD["settings"]
    if name == "xla":
        groups = {"sharding_groups": [[0, 2], [1, 3]], "grad_norm_groups": [[0, 1], [2, 3]]}
        pair.optimizer = xla.ZeroRedundancyOptimizer(params, optim.SGD, **groups, **settings)
    else:
        pair.optimizer = fairscale.OSS(params, optim.SGD, group=pair.dp.get_group(), **settings)
        pair.wrapper = fairscale.ShardedDataParallel(
            pair.model, pair.optimizer, process_group=pair.dp.get_group()
        )

    def clip():
        expected = nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.05)
        assert_equal(pair.optimizer.clip_grad_norm(0.05), expected)

    pair.train(before_step=clip)


@pytest.mark.parametrize("name", ["xla", "fairscale"])
def test_a_drop_in_that_sums_norms_over_the_job_counts_the_mesh_once(pool4, name):
    pool4.run(run_drop_in, name)


class Packed(nn.Module):
    """Two matrices in one parameter, of each of which a rank has some rows."""

    def __init__(self, mesh=None):
        super().__init__()
        torch.manual_seed(0)
        weight = torch.randn(12, 5).double()
        if mesh is not None:
            weight = distribute_tensor(weight, mesh, [_StridedShard(0, split_factor=2)])
        self.weight = nn.Parameter(weight)

    def forward(self, ids):
        weight = self.weight.full_tensor() if isinstance(self.weight, DTensor) else self.weight
        return weight[ids + 1].sin()


def run_strided(kind, folder):
    mesh = mesh_of(dp=2, tp=2)
    options = {"kind": kind, "settings": {"lr": 0.01}}
    pair = Pair(Packed(mesh["tp"]), Packed(), mesh["dp"], **options).train()
    pair.assert_same_state()
    shardwise.save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    for placement in Shard(1), _StridedShard(0, split_factor=3):
        model = Packed()
        model.weight = nn.Parameter(
            distribute_tensor(model.weight.detach(), mesh["tp"], [placement])
        )
        other = Pair(model, pair.reference, mesh["dp"], **options)
        shardwise.load_checkpoint(folder, model=model, optimizer=other.optimizer)
        assert_same_weights(model, pair.reference)
        pair.assert_same_state(other.optimizer.state_dict())


@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adafactor])
def test_a_strided_shard(pool4, kind, tmp_path):
    pool4.run(run_strided, kind, tmp_path)
