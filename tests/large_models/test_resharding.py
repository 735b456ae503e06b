"""What stage 3 holds: few gathered blocks unless told otherwise, and no shard beside a master."""

import copy
from dataclasses import asdict

import pytest
import torch
import torch.distributed as dist

import shardwise
from tests.large_models.support import Net, loss_with, no_lone_reads, stage_3
from tests.large_models.test_autocast import CALLS, gathers
from tests.support.graces import graces
from tests.support.reference import square_loss, this_rank


def gathered_blocks(model):
    return len(model.head.weight.sharded_weight.store.blocks._gathered)


def _count(call, transport, reshards, through):
    model, options = Net(depth=6), {"transport": transport, "reshard_after_forward": reshards}
    loss = loss_with(call=lambda *_: CALLS[call])
    if through == "shard_parameters":
        shardwise.shard_parameters(model, **options)
        options = {}
    pair = stage_3(model=model, options={**options, "bucket_cap_mb": None}, loss=loss)
    with no_lone_reads():
        pair.train(4)
        with gathers() as in_forward:
            value = loss(model, 0, this_rank())
        held = gathered_blocks(model)
        with gathers() as in_backward:
            value.backward()
        held_after = gathered_blocks(model)
        pair.optimizer.step()
        with torch.no_grad():
            loss(model, 0, this_rank())
    return len(in_forward), held, len(in_backward), held_after, gathered_blocks(model)


@pytest.mark.parametrize("transport", ["shared_memory", "point_to_point"])
@pytest.mark.parametrize("call", ["plain", "checkpointed", "reentrant"])
def test_without_resharding_each_block_is_gathered_once_and_freed_in_backward(
    pool2, call, transport
):
    for counts in pool2.run(_count, call, transport, False, "the optimizer"):
        assert counts == (7, 7, 0, 2, 2)


def test_an_optimizer_takes_the_setting_from_sharded_weights(pool2):
    assert pool2.run(_count, "plain", "auto", False, "shard_parameters")[0] == (7, 7, 0, 2, 2)


@pytest.mark.parametrize("transport", ["shared_memory", "point_to_point"])
def test_by_default_forward_leaves_one_block_and_the_rest_of_the_model(pool2, transport):
    for counts in pool2.run(_count, "plain", transport, True, "the optimizer"):
        assert counts[:3] == (7, 2, 5)


def _uneven_without_resharding():
    loss = loss_with(layers=lambda step, rank: [*range(rank, 2 + step % 3), 0])
    pair = stage_3(torch.optim.AdamW, options={"reshard_after_forward": False}, loss=loss)
    pair.train(8, between=pair.backward).check_state()


def test_without_resharding_ranks_may_differ_repeat_blocks_and_accumulate(pool2):
    pool2.run(_uneven_without_resharding)


def _report_and_estimate(options):
    model = torch.nn.Linear(64, 64, bias=False).bfloat16()
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.Adam, stage=3, module=model, **options
    )
    model(torch.ones(64).bfloat16()).sum().backward()
    optimizer.step()
    reports = (
        optimizer.memory_report(),
        shardwise.estimate_memory(4096, 2, torch.bfloat16, 3, **options),
    )
    return [[asdict(each.sharded), asdict(each.host)] for each in reports]


@pytest.mark.parametrize(
    ("options", "parameters", "gradients"),
    [
        ({}, (0, 0), (8192, 0)),
        ({"reshard_after_forward": False}, (8192, 0), (8192, 0)),
        ({"offload_gradients": True}, (0, 0), (0, 8192)),
        ({"offload_optimizer": True}, (4096, 0), (8192, 0)),
        ({"offload_parameters": True, "reshard_after_forward": False}, (8192, 4096), (8192, 0)),
    ],
    ids=str,
)
def test_the_report_and_the_estimate(pool2, options, parameters, gradients):
    report, estimate = pool2.run(_report_and_estimate, options)[0]
    assert tuple(use["parameters"] for use in report) == parameters
    assert tuple(use["gradients"] for use in report) == gradients
    for real, expected in zip(report, estimate, strict=True):
        assert real == pytest.approx(expected, abs=4)  # the step count


# Each of these runs between two steps, at stage 3 and at stage 2, which has weights and masters.


def _try_other_weights(model, optimizer, folder):
    kept = copy.deepcopy(model.state_dict())
    model.load_state_dict({name: value + 1 for name, value in kept.items()})
    seen = square_loss(model, 0, 0).detach()
    model.load_state_dict(kept)
    return seen


def _write_some_elements(model, optimizer, folder):
    model.head.weight.data[0].mul_(0.5)


def _load_other_masters(model, optimizer, folder):
    saved = copy.deepcopy(optimizer.state_dict())
    for entry in saved["state"].values():
        entry["master_weight"][::2] += 1
    optimizer.load_state_dict(saved)


def _load_on_one_rank_while_the_other_reads(model, optimizer, folder):
    saved = copy.deepcopy(optimizer.state_dict())
    for entry in saved["state"].values():
        entry["master_weight"] += 1
    with graces(0.05):
        if this_rank() == 1:
            optimizer.load_state_dict(saved)
        dist.barrier()
        seen = copy.deepcopy(model.state_dict()) if this_rank() == 0 else None
        dist.barrier()
        if this_rank() == 0:
            optimizer.load_state_dict(saved)
    return seen


def _set_a_weight(model, optimizer, folder):
    optimizer.set_full_weight(model.head.weight, torch.full((3, 7), 0.123456))


def _resume(model, optimizer, folder):
    shardwise.save_checkpoint(folder, model=model, optimizer=optimizer)
    _write_some_elements(model, optimizer, folder)
    shardwise.load_checkpoint(folder, model=model, optimizer=optimizer)


def _load_only_the_model(model, optimizer, folder):
    shardwise.save_checkpoint(folder, model=model)
    shardwise.load_checkpoint(folder, model=model)


def _bytes_beside_masters(model, optimizer):
    replicated = sum(param.nbytes for param in model.parameters() if param.dim() == 1)
    return optimizer.memory_report().sharded.parameters - replicated


def _interrupted(between, folder):
    results, beside = [], []
    for stage in (2, 3):
        model, seen = Net().bfloat16(), None
        optimizer = shardwise.ShardedOptimizer(
            model.parameters(), torch.optim.AdamW, stage=stage, module=model
        )
        for step in range(4):
            seen = between(model, optimizer, folder / str(stage)) if step == 2 else seen
            square_loss(model, step, this_rank()).backward()
            beside.append(_bytes_beside_masters(model, optimizer) > 0)
            optimizer.step(), optimizer.zero_grad()
        results.append([seen, model.state_dict(), optimizer.state_dict()["state"]])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return beside[4:]


@pytest.mark.parametrize(
    ("between", "differs"),
    [
        (_try_other_weights, False),
        (_write_some_elements, True),
        (_load_other_masters, True),
        (_load_on_one_rank_while_the_other_reads, True),
        (_set_a_weight, False),
        (_resume, False),
        (_load_only_the_model, False),
    ],
)
def test_weights_have_memory_of_their_own_only_while_they_differ_from_the_masters(
    pool2, tmp_path, between, differs
):
    on_each_rank = pool2.run(_interrupted, between, tmp_path)
    assert list(map(any, zip(*on_each_rank, strict=True))) == [False, False, differs, False]
