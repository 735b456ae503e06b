"""Unused, shared, frozen and oddly shaped parameters."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise._comm.rendezvous import polls
from shardwise._comm.sync import SyncPoint
from shardwise._grads.shards import GradientShards
from tests.core.pair import Pair, clip_by_value
from tests.core.test_optimizers import Lamb
from tests.support.reference import (
    assert_close,
    assert_same_on_all_ranks,
    batch,
    make_model,
    square_loss,
    this_rank,
    world_size,
)

STAGES = pytest.mark.parametrize("ddp", [None, {"find_unused_parameters": True}], ids=["2", "ddp"])


class Branches(nn.Module):
    def __init__(self, count, trunk=True):
        super().__init__()
        torch.manual_seed(0)
        self.trunk = nn.Linear(7, 7) if trunk else nn.Identity()
        self.branches = nn.ModuleList(nn.Linear(7, 7) for _ in range(count))

    def forward(self, inputs, path):
        hidden = self.trunk(inputs)
        for number in path:
            hidden = self.branches[number](hidden).tanh()
        return hidden.square().mean()


def routed(path):
    return lambda model, step, rank: model(batch(step, rank), path(step, rank))


def run_unused(ddp):
    pair = Pair(optim.AdamW, model=Branches(2), loss=routed(lambda *_: [0]), ddp=ddp)
    before = pair.model.branches[1].weight.clone()
    pair.train().check_state()
    assert pair.model.branches[1].weight.grad is None
    assert torch.equal(pair.model.branches[1].weight, before)


@STAGES
def test_an_unused_layer_is_not_decayed(pool, ddp):
    pool.run(run_unused, ddp)


def run_rotation(ddp, set_to_none):
    pair = Pair(optim.AdamW, model=Branches(3), loss=routed(lambda step, _: [step % 3]), ddp=ddp)
    for _ in range(7):
        pair.zero_grad(set_to_none=set_to_none)
        pair.backward()
        pair.step()
    pair.check()
    pair.check_state()


@STAGES
@pytest.mark.parametrize("set_to_none", [True, False])
def test_heads_in_rotation(pool, ddp, set_to_none):
    pool.run(run_rotation, ddp, set_to_none)


def run_experts(late_rank, clip):
    def path(step, rank):
        return [] if step in (1, 3) and rank == late_rank else [rank]

    options = {"max_grad_norm": 0.05} if clip == "built in" else {}
    pair = Pair(model=Branches(4, trunk=False), loss=routed(path), momentum=0.5, options=options)
    for _ in range(4):
        pair.zero_grad()
        pair.backward()
        for model, _ in pair.sides:
            if clip == "value":
                clip_by_value(model, 0.01)
            elif clip != "built in":
                nn.utils.clip_grad_norm_(model.parameters(), 0.05, clip)
        if clip == "built in":
            expected = nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.05)
        pair.step()
        if clip == "built in":
            assert_close(pair.optimizer.grad_norm, expected)
    pair.check()
    pair.check_state()


@pytest.mark.parametrize("late_rank", [0, 1])
@pytest.mark.parametrize("clip", [2, "inf", "value", "built in"])
def test_each_rank_uses_another_expert_or_none(pool, late_rank, clip):
    pool.run(run_experts, late_rank, clip)


def run_late_while_accumulating():
    def path(step, rank):
        return [] if step in (2, 4, 5) and rank == 1 else [rank]

    pair = Pair(model=Branches(3, trunk=False), loss=routed(path))
    for _ in range(3):
        pair.zero_grad()
        for _ in range(3):
            pair.backward()
        for model, _ in pair.sides:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        pair.step()
    pair.check()


def test_a_rank_uses_no_parameter_in_some_of_the_accumulated_passes(pool):
    pool.run(run_late_while_accumulating)


def run_orders():
    Pair(model=Branches(2), loss=routed(lambda _, rank: [rank % 2, 1 - rank % 2])).train()


def test_ranks_run_layers_in_different_orders(pool):
    pool.run(run_orders)


class Reused(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.block, self.last = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.last.weight = self.first.weight
        self.reentrant = reentrant

    def forward(self, inputs):
        def twice(hidden):
            return self.block(checkpoint(self.block, hidden, use_reentrant=self.reentrant).tanh())

        hidden = checkpoint(self.block, self.first(inputs), use_reentrant=self.reentrant)
        hidden = checkpoint(twice, hidden.tanh(), use_reentrant=self.reentrant)
        # Last, so that the first hook fires inside a nested backward pass.
        return checkpoint(self.last, hidden, use_reentrant=self.reentrant)


def run_reused(reentrant):
    pair = Pair(model=Reused(reentrant))
    pair.train(4, between=lambda: pair.clip(0.5))


@pytest.mark.parametrize("reentrant", [True, False])
def test_tied_weights_and_a_block_reused_under_checkpointing(pool, reentrant):
    pool.run(run_reused, reentrant)


def run_frozen_majority():
    model = make_model()
    model.register_parameter("table", nn.Parameter(torch.randn(4000), requires_grad=False))
    pair = Pair(optim.Adam, model=model, options={"bucket_cap_mb": None}).train()
    assert model.table not in pair.optimizer.state
    return sum(entry["exp_avg"].numel() for entry in pair.optimizer.local_optimizer.state.values())


def test_a_frozen_majority_gets_no_state_and_the_rest_is_balanced(pool):
    held = pool.run(run_frozen_majority)
    assert sum(held) == sum(param.numel() for param in make_model().parameters())
    # Tensors and shards start at multiples of four elements.
    assert max(held) <= sum(held) / len(held) + 8


def run_changing_set(optimizer_class):
    def build():
        model = make_model()
        model[0].requires_grad_(False)
        model[4].requires_grad_(False)
        return Pair(optimizer_class, model=model, groups=lambda model: model[:4].parameters())

    def extend(model, optimizer):
        model[4].requires_grad_(True)
        optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.003})

    pair = build()
    for step in range(9):
        for model, optimizer in pair.sides:
            if step == 3:
                model[0].requires_grad_(True)
            elif step == 5:
                extend(model, optimizer)
            elif step == 7:
                model[2].requires_grad_(False)
        pair.train(1, between=lambda: pair.clip(0.5))
    pair.check_state()

    resumed = build()
    for (model, optimizer), (old_model, old_optimizer) in zip(
        resumed.sides, pair.sides, strict=True
    ):
        extend(model, optimizer)
        model.load_state_dict(old_model.state_dict())
        optimizer.load_state_dict(old_optimizer.state_dict())
        model.requires_grad_(True)
    resumed.train(2).check_state()


@pytest.mark.parametrize("optimizer_class", [optim.AdamW, optim.Adagrad, Lamb])
def test_unfreeze_add_a_group_freeze_and_resume(pool, optimizer_class):
    pool.run(run_changing_set, optimizer_class)


def run_lists_edited_by_hand():
    pair = Pair(groups=lambda model: model[:4].parameters(), momentum=0.5)
    for model, optimizer in pair.sides:
        optimizer.param_groups[0]["params"].extend(model[4].parameters())
    pair.train(2)
    for model, optimizer in pair.sides:
        optimizer.param_groups = [{**optimizer.param_groups[0], "params": [model[2].weight]}]
    pair.train(2)


def test_group_lists_edited_by_hand(pool2):
    pool2.run(run_lists_edited_by_hand)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.scalar = nn.Parameter(torch.tensor(0.5))
        self.one = nn.Parameter(torch.ones(1))
        self.transposed = nn.Parameter(torch.randn(5, 7).t())
        self.gapped = nn.Parameter(torch.randn(10)[::2])
        self.complex = nn.Parameter(torch.randn(5, dtype=torch.complex64))
        self.conv = nn.Conv2d(5, 3, 2).to(memory_format=torch.channels_last)

    def forward(self, inputs):
        hidden = (inputs @ self.transposed * self.gapped * self.complex).abs() * self.scalar
        image = hidden.t().reshape(1, 5, 2, 2)
        return self.conv(image).flatten() * self.one + self.empty.sum()


def run_odd(optimizer_class, ddp):
    model = Odd()
    strides = [model.transposed.stride(), model.conv.weight.stride()]
    pair = Pair(optimizer_class, model=model, ddp=ddp, lr=0.01)
    pair.train(between=lambda: (pair.check_gradients(), pair.clip(0.5))).check_state()
    pair.optimizer.load_state_dict(copy.deepcopy(pair.plain.state_dict()))
    pair.train(1)
    assert [model.transposed.stride(), model.conv.weight.stride()] == strides


@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.AdamW])
@pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])
def test_odd_shapes_and_memory_formats(pool, optimizer_class, ddp):
    pool.run(run_odd, optimizer_class, ddp)


def run_fused_on_strided():
    """Fused kernels walk memory, so state and gradients must have the weights' layout."""
    model = Odd()
    model.complex = nn.Parameter(torch.randn(5))
    pair = Pair(optim.AdamW, model=model).train(2)
    saved = copy.deepcopy(pair.plain.state_dict())
    for entry in saved["state"].values():
        entry.update({key: value.contiguous() for key, value in entry.items()})
    pair.optimizer.load_state_dict(saved)

    def repack():
        grad = pair.optimizer.full_grad(model.transposed)
        model.transposed.grad = grad.contiguous()

    pair.train(2, between=repack)


def test_strided_tensors_under_the_fused_kernel(pool2):
    run_fused_on_strided()
    pool2.run(run_fused_on_strided)


class Many(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weights = nn.ParameterList(torch.randn(7 if n % 50 == 0 else 8) for n in range(1100))

    def forward(self, step, rank):
        used = [weight for n, weight in enumerate(self.weights) if n % 97 != step]
        return (torch.cat(used) - rank - step).square().mean()


def run_many(optimizer_class, ddp, folder):
    hyperparameters = {"momentum": 0.5} if optimizer_class is optim.SGD else {}
    pair = Pair(
        optimizer_class,
        model=Many(),
        loss=lambda model, step, rank: model(step, rank),
        ddp=ddp,
        options={"bucket_cap_mb": 0.01},
        **hyperparameters,
    )
    pair.train(between=lambda: pair.clip(0.01))
    assert_close(pair.optimizer.full_grad(pair.model.weights[9]), pair.reference.weights[9].grad)
    if optimizer_class is optim.AdamW:
        shardwise.save_checkpoint(folder, optimizer=pair.optimizer)
        shardwise.load_checkpoint(folder, optimizer=pair.optimizer)
    pair.train(2).check_state()


@pytest.mark.parametrize(
    ("optimizer_class", "ddp"),
    [(optim.AdamW, None), (optim.SGD, None), (optim.Adagrad, {"find_unused_parameters": True})],
)
def test_many_small_tensors(pool2, optimizer_class, ddp, tmp_path):
    pool2.run(run_many, optimizer_class, ddp, tmp_path / "saved")


def run_tiny(optimizer_class):
    torch.manual_seed(0)
    model = nn.Linear(1, 1, bias=False)

    def loss(model, step, rank):
        return (model(batch(step, rank, width=1)) - 1).square().mean()

    Pair(optimizer_class, model=model, loss=loss).train().check_state()


@pytest.mark.parametrize("optimizer_class", [optim.Adam, Lamb])
def test_more_ranks_than_elements(pool3, optimizer_class):
    pool3.run(run_tiny, optimizer_class)


def run_first_rank_wins():
    model = make_model(seed=this_rank())
    model[0].requires_grad_(False)
    model.register_buffer("count", torch.tensor(this_rank()))
    shardwise.ShardedOptimizer(model.parameters(), optim.SGD)
    assert_close(list(model.parameters()), list(make_model(seed=0).parameters()))
    assert model.count == this_rank()
    shardwise.sync_buffers(model)
    assert model.count == 0


def test_ranks_start_from_rank_0(pool):
    pool.run(run_first_rank_wins)


def run_rebuilt():
    model = make_model()
    gc.disable()
    try:
        for step in range(5):
            optimizer = shardwise.ShardedOptimizer(model.parameters(), optim.Adam)
            square_loss(model, step, this_rank()).backward()
            optimizer.step()
            moment = weakref.ref(next(iter(optimizer.state.values()))["exp_avg"])
            engine = weakref.ref(optimizer._engine)
            del optimizer
            assert engine() is None
            assert any(moment() is None for _ in polls(30))  # once the other rank has dropped its
            for param in model.parameters():
                assert not param._post_accumulate_grad_hooks and param.grad is None
    finally:
        gc.enable()
    assert_same_on_all_ranks(model.parameters())
    square_loss(model, 0, this_rank()).backward()
    assert type(model[0].weight.grad) is torch.Tensor


def run_dropped_in_a_meeting(owner, method):
    old, pair = [Pair().train(1)], Pair()
    engine, original = weakref.ref(old[0].optimizer._engine), getattr(owner, method)

    def dropping(*args, **kwargs):
        if this_rank() == 0:
            old.clear()  # as the collector may, at any time
        return original(*args, **kwargs)

    with mock.patch.object(owner, method, dropping):
        pair.backward()
    pair.step()
    pair.train(1)
    assert engine() is None or engine().reducer.closed_because


@pytest.mark.parametrize("moment", [(GradientShards, "fingerprint"), (SyncPoint, "wait")])
def test_an_optimizer_dropped_on_one_rank_during_a_meeting(pool2, moment):
    pool2.run(run_dropped_in_a_meeting, *moment)


def test_a_dropped_optimizer_is_freed_with_its_hooks(pool2):
    pool2.run(run_rebuilt)


def run_taken_over():
    pair = Pair().train(1)
    older = pair.optimizer
    pair.optimizer = shardwise.ShardedOptimizer(pair.model.parameters(), optim.SGD, lr=0.1)
    pair.train(2)
    with pytest.raises(RuntimeError, match="replaced by a newer optimizer"):
        older.step()
    pair.optimizer.close()
    with pytest.raises(RuntimeError, match="was closed"):
        pair.optimizer.step()


def test_a_newer_optimizer_takes_over(pool2):
    run_taken_over()
    pool2.run(run_taken_over)


def run_kept_on_one_rank():
    other = Pair().train(1)
    pair = Pair().train(1)
    if this_rank() != 0:
        del other
    pair.train(2)


def test_an_optimizer_that_only_one_rank_has_dropped_does_no_harm(pool2):
    pool2.run(run_kept_on_one_rank)


def run_reassigned(ddp):
    pair = Pair(optim.Adam, ddp=ddp).train(1)
    kept = pair.model[0].weight.data
    before = kept.clone()
    for model, _ in pair.sides:
        model[0].weight.data = model[0].weight.data * 0.5
    pair.train(2)
    assert torch.equal(kept, before)


@pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])
def test_assigning_to_data(pool2, ddp):
    pool2.run(run_reassigned, ddp)


def run_converted():
    pair = Pair(optim.Adam)
    for model, _ in pair.sides:
        model.double()
    pair.train(2).check_state()
    pair.model[0].float()
    with pytest.raises(RuntimeError, match="only some changed their dtype"):
        Pair(options={"bucket_cap_mb": None}, model=pair.model.float()).optimizer.step(
            lambda: pair.model[0].double()
        )


def test_converting_the_model_after_the_optimizer_is_built(pool2):
    pool2.run(run_converted)


def run_stale_graph():
    pair = Pair()
    loss = square_loss(pair.model, 0, this_rank())
    loss.backward(retain_graph=True)
    pair.optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    pair.model.zero_grad()
    pair.reference.load_state_dict(pair.model.state_dict())
    pair.train(2)
    return world_size()


def test_training_goes_on_after_a_backward_pass_that_raised(pool):
    pool.run(run_stale_graph)


def run_early_release():
    """By the time the first layer's gradient is computed, the later ones are gone."""
    torch.manual_seed(0)
    layers = [nn.Linear(64, 64, bias=False) for _ in range(12)]
    model = nn.ModuleList([nn.Linear(64, 64), *layers[::-1]])  # not the order of use
    optimizer = shardwise.ShardedOptimizer(model.parameters(), optim.SGD, bucket_cap_mb=1e-9)
    storages, alive = [], []

    def watch(grad):
        alive.append(sum(storage() is not None for storage in storages))
        storages.append(weakref.ref(grad.untyped_storage()))

    for layer in layers:
        layer.weight.register_hook(watch)
    for _ in range(3):
        optimizer.zero_grad()
        alive.clear()
        nn.Sequential(*layers)(torch.ones(1, 64)).sum().backward()
    return max(alive), sum(storage() is not None for storage in storages)


def test_full_gradients_are_freed_during_backward(pool2):
    for most, left in pool2.run(run_early_release):
        assert most <= 3 and left == 0
