"""After `no_sync`, `p.grad` is this rank's own sum, as under DDP."""

import copy
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import shardwise
from tests.core.pair import Pair
from tests.support.reference import assert_close, make_model, square_loss, this_rank

# Each runs for every parameter `p` after a pass under `no_sync`, and may set `seen`.
READS = [
    "seen = p.grad.cpu().numpy().copy()",
    "seen = [p.grad.norm(), p.grad.detach().abs().max(), *torch._foreach_norm([p.grad], 1)]",
    "kept.setdefault(p, p.grad.view(-1))",
]
WRITES = [
    "p.grad.clamp_(-0.01, 0.01)",
    "p.grad[p.grad.abs() > 0.02] = 0",
    "p.grad.view(-1)[0] = 1",
    "p.grad.numpy()[0] = 1",
    "kept.setdefault(p, p.grad.view(-1)).mul_(0.5)",
    "p.grad.data = p.grad.sign()",
]
# A part that has been averaged already must get the same factor on every rank.
SCALINGS = [
    "p.grad.mul_(1 / (1 + p.grad.norm()))",
    "kept.setdefault(p, p.grad.view(-1)); p.grad.div_(2)",
]


def accumulate(wrapped, no_sync, optimizer, line, ranks, syncs_first):
    params, seen = list(wrapped.parameters()), []
    for step in range(2):
        optimizer.zero_grad()
        kept = {}
        if syncs_first:
            square_loss(wrapped, 7, this_rank()).backward()
        for batch in range(2):
            with no_sync():
                square_loss(wrapped, 10 * step + batch, this_rank()).backward()
            for p in params if this_rank() in ranks else ():
                exec(line, names := {"p": p, "torch": torch, "kept": kept})
                seen.append(names.get("seen"))
            dist.all_reduce(torch.zeros(1))  # as Lightning does after every batch
        square_loss(wrapped, 5, this_rank()).backward()
        seen += [view.clone() for view in kept.values()]
        seen.append(torch.nn.utils.clip_grad_norm_(params, 0.5))
        optimizer.step()
    return seen, copy.deepcopy(wrapped.state_dict()).values()


def run_lines(stage, syncs_first):
    lines = READS + WRITES + ([] if syncs_first else SCALINGS)
    for line, ranks in [*product(lines, ([0], [0, 1])), (SCALINGS[1], [0, 1])]:
        ddp, model = DistributedDataParallel(make_model()), make_model()
        plain = torch.optim.SGD(ddp.parameters(), lr=0.1)
        ours = shardwise.ShardedOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, stage=stage, module=model
        )
        results = (
            accumulate(wrapped, holder.no_sync, optimizer, line, ranks, syncs_first)
            for wrapped, holder, optimizer in ((model, ours, ours), (ddp, ddp, plain))
        )
        try:
            assert_close(*([seen, list(weights)] for seen, weights in results))
        except AssertionError as error:
            raise AssertionError(f"{line} on {ranks}") from error


@pytest.mark.parametrize("syncs_first", [False, True])
@pytest.mark.parametrize("stage", [2, 3])
def test_reads_and_writes_give_what_they_give_under_ddp(pool2, stage, syncs_first):
    pool2.run(run_lines, stage, syncs_first)


def run_own_clip(averages_first):
    pair = Pair()
    with pair.optimizer.no_sync():
        pair.backward()
    if averages_first:
        pair.optimizer.clip_grad_norm(None)
    for model, _ in pair.sides:
        for param in model.parameters():
            param.grad.div_(param.grad.norm())
    if averages_first:
        pair.step(), pair.check()
    else:
        with pytest.raises(RuntimeError, match=r"only its own sum.*clip_grad_norm\(None\)"):
            pair.step()


@pytest.mark.parametrize("averages_first", [False, True])
def test_a_clip_by_each_ranks_own_norm_is_refused_where_no_pass_follows(pool, averages_first):
    pool.run(run_own_clip, averages_first)


def run_lone_full_grad():
    pair = Pair(options={"process_group": dist.new_group()})
    with pair.optimizer.no_sync():
        pair.backward()
    with pytest.raises(RuntimeError, match=r"called full_grad.*Call it on every rank"):
        pair.check_gradients() if this_rank() == 0 else pair.backward()


def test_a_lone_full_grad_does_not_pair_with_the_others_backward_pass(pool):
    pool.run(run_lone_full_grad)
