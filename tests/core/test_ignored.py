"""Parameters in `_ddp_params_and_buffers_to_ignore`, such as an expert on each rank."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shardwise
from shardwise.integration import Controls, is_sharded
from tests.core.test_without_ddp import FORMS, Side, compare, every_form
from tests.support.reference import assert_close, batch, this_rank, world_size


class Mixture(nn.Module):
    """Each rank's expert has a name and a size of its own. Rank 1 does not use its gate."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.last = nn.Linear(7, 7), nn.Linear(7, 3)
        torch.manual_seed(seed + 1 + this_rank())
        width = 4 + this_rank()
        expert = nn.Sequential(nn.Linear(7, width), nn.BatchNorm1d(width), nn.Linear(width, 7))
        self.experts = nn.ModuleDict({f"rank{this_rank()}": expert})
        self.gate = nn.Parameter(torch.randn(7))
        names = [name for name in self.state_dict() if name.startswith(("experts", "gate"))]
        self._ddp_params_and_buffers_to_ignore = [*names, ".gate"]  # as DDP's reducer spells it

    def forward(self, x):
        x = self.first(x).tanh()
        x = x + self.experts[f"rank{this_rank()}"](x)
        return self.last(x if this_rank() == 1 else x * self.gate)


class Whole(optim.AdamW):
    """Not known to be element-wise."""

    def __init__(self, params, lr, **options):
        super().__init__(params, lr, **{"eps": 1e-2, **options})


def sliced(params, lr):
    return optim.AdamW(params, lr, eps=1e-2)


def state_of(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


def trained(form, kind, options):
    side = Side(form, Mixture(), kind=kind, **options)
    first_half, state = side.train(), copy.deepcopy(side.optimizer.state_dict())
    assert not any(map(is_sharded, side.model.experts.parameters()))
    side.optimizer.load_state_dict(copy.deepcopy(state))
    return first_half, state["state"], side.train()


@every_form
@pytest.mark.parametrize("kind", [sliced, Whole])
def test_they_are_stepped_where_they_lie(pool3, form, kind):
    pool3.run(compare, trained, form, kind, {"bucket_cap_mb": 1e-4})


@pytest.mark.parametrize(
    "options", [{"offload_optimizer": True}, {"overlap_gather": True}, {"shard_group_size": 2}]
)
def test_with_other_options(pool4, options):
    pool4.run(compare, trained, "given", sliced, options)


def under_ddp(form):
    side = Side(None, Mixture(), kind=sliced)
    if form:
        side.optimizer = shardwise.shard_optimizer(side.optimizer)
    result = side.train()
    if form:
        side.optimizer.consolidate_state_dict(to=-1)
        Controls(side.optimizer).load_local_state_dict(
            copy.deepcopy(Controls(side.optimizer).local_state_dict(with_weights=True))
        )
    return result, state_of(side.optimizer), side.train()


def test_at_stage_1(pool2):
    pool2.run(compare, under_ddp, "found")


def clipped(form, order):
    side = Side(form, model := Mixture())

    def by_hand():
        own = [*model.experts.parameters(), model.gate]
        shared = [*model.first.parameters(), *model.last.parameters()]
        everyone = [None] * world_size()
        dist.all_gather_object(everyone, [p.grad for p in own if p.grad is not None])
        grads = [p.grad for p in shared] + [grad for each in everyone for grad in each]
        norm = nn.utils.get_total_norm(grads, order)
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.05, norm)
        return norm

    return side.train(
        between=(lambda: side.optimizer.clip_grad_norm(0.05, order)) if form else by_hand
    )


@pytest.mark.parametrize("order", [2.0, float("inf")])
def test_the_optimizers_clip_counts_every_ranks(pool3, order):
    pool3.run(compare, clipped, "found", order)


def run_stock_clip():
    side = Side("found", Mixture())
    with pytest.raises(RuntimeError, match=r"_to_ignore.*optimizer\.clip_grad_norm"):
        side.train(between=lambda: nn.utils.clip_grad_norm_(side.model.parameters(), 0.05))


def test_a_stock_clip_that_would_differ_between_ranks_is_refused(pool2):
    pool2.run(run_stock_clip)


def run_too_late(how):
    if how == "init_sharded":
        with shardwise.init_sharded():
            model = nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 3))
        model._ddp_params_and_buffers_to_ignore = ["1.weight"]
        with pytest.raises(ValueError, match="outside init_sharded"):
            Side("stage 3", model)
        return
    side = Side("found", nn.Sequential(nn.Linear(7, 7), nn.Linear(7, 3)))
    side.model._ddp_params_and_buffers_to_ignore = ["1.weight"]
    with pytest.raises(RuntimeError, match="Set that list first"):
        side.train()


@pytest.mark.parametrize("how", ["init_sharded", "after the optimizer"])
def test_a_list_that_comes_after_rank_0s_values_is_refused(pool2, how):
    pool2.run(run_too_late, how)


def run_resumed(form, folder, dtype):
    def build(seed):
        model = Mixture(seed).to(dtype)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        return Side(form, model, kind=sliced)

    first, second = build(0), build(5)
    first.train()
    shardwise.save_checkpoint(folder, model=first.model, optimizer=first.optimizer)
    shardwise.load_checkpoint(folder, model=second.model, optimizer=second.optimizer)
    torch.testing.assert_close(
        *((side.train(), state_of(side.optimizer)) for side in (second, first)), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("form", "dtype"),
    [*((form, torch.float32) for form in (None, *FORMS)), ("found", torch.bfloat16)],
)
def test_a_checkpoint_has_each_ranks(pool3, tmp_path, form, dtype):
    pool3.run(run_resumed, form, tmp_path, dtype)
    model = Mixture()
    with pytest.raises(shardwise.CheckpointError, match="3 ranks held different values"):
        shardwise.load_checkpoint(tmp_path, model=model)
    with pytest.raises(shardwise.CheckpointError, match="3 ranks held different optimizer state"):
        shardwise.load_checkpoint(tmp_path, optimizer=sliced(model.parameters(), 0.1))


def run_one_element(folder):
    """A sample of a large table would miss it."""
    model = nn.Sequential(nn.Linear(7, 7))
    model.table = nn.Parameter(torch.zeros(300, 300))
    model._ddp_params_and_buffers_to_ignore = ["table"]
    model.table.data[1, 1] = this_rank()
    shardwise.save_checkpoint(folder, model=model)
    model.table.data.fill_(9)
    shardwise.load_checkpoint(folder, model=model)
    assert model.table.sum() == this_rank()


def test_a_checkpoint_compares_them_in_full(pool2, tmp_path):
    pool2.run(run_one_element, tmp_path)


def run_sparse():
    model = nn.Sequential(nn.Linear(7, 3))
    model.add_module("table", nn.Embedding(5, 7, sparse=True))
    model._ddp_params_and_buffers_to_ignore = ["table.weight"]
    optimizer = shardwise.ShardedOptimizer(model.parameters(), optim.SGD, lr=0.1)
    model[0](model.table(torch.tensor([this_rank()])) + batch(0, 0)).sum().backward()
    expected = model.table.weight.detach() - 0.1 * optimizer.full_grad(model.table.weight)
    optimizer.step()
    assert_close(model.table.weight.detach(), expected)


def test_their_gradients_may_be_sparse(pool2):
    pool2.run(run_sparse)
