"""What does not work beside model parallelism raises on every rank, and names the fix."""

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed import pipelining
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard

from shardwise import ShardedOptimizer
from shardwise.integration import Controls
from tests.model_parallel.models import (
    Mixture,
    Pair,
    Transformer,
    assert_same_weights,
    loss_of,
    mesh_of,
    parallelize,
)
from tests.model_parallel.pipelines import all_layers


def run_construction():
    mesh = mesh_of(dp=2, tp=2)
    model, experts = parallelize(Transformer(), mesh["tp"]), Mixture()
    experts.experts.split_over(mesh["tp"])
    cases = [
        (model, {}, r'cut across the ranks of process_group.*mesh\["dp"\]'),
        (model, {"process_group": mesh}, "Hybrid sharding.*one dimension"),
        (model, {"process_group": mesh["dp"], "stage": 3, "module": model}, "Stage 3.*stage=2"),
        (model, {"process_group": mesh["dp"], "overlap_gather": True, "module": model}, "Leave it"),
        (experts, {}, 'on a mesh that is not named "tp"'),
        (experts, {"shard_group_size": 2}, "Hybrid sharding"),
        (fully_shard(Mixture(), mesh=mesh_of(dp=4)), {}, "Remove FSDP.*stage=3"),
    ]
    for each, options, message in cases:
        with pytest.raises(ValueError, match=message):
            ShardedOptimizer(each.parameters(), optim.SGD, **options)
    rows = torch.ones(1 + mesh["tp"].get_local_rank(), 2)
    for tensor, message in (
        (DTensor.from_local(torch.ones(2), mesh["tp"], [Partial()]), "Partial.*Redistribute"),
        (
            DTensor.from_local(rows, mesh["tp"], [Shard(0)], shape=(3, 2), stride=(2, 1)),
            "local shape.*torch.chunk",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            ShardedOptimizer([nn.Parameter(tensor)], optim.SGD, process_group=mesh["dp"])
    with pytest.raises(ValueError, match="different models or optimizers"):
        kind = optim.Adam if mesh["tp"].get_local_rank() else optim.SGD
        ShardedOptimizer(model.parameters(), kind, process_group=mesh["dp"])
    assert_same_weights(model, Transformer())
    Pair(model, Transformer(), mesh["dp"]).train([0])


def test_at_construction(pool4):
    pool4.run(run_construction)


def run_later_calls():
    pair = Pair.tensor_parallel().train([0])
    with pytest.raises(ValueError, match=r"Join does not work.*same number of batches"):
        Join([pair.optimizer])
    with pytest.raises(ValueError, match=r"one rank's pieces.*save_checkpoint"):
        Controls(pair.optimizer).local_state_dict()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="full_weight of a DTensor is collective"):
            pair.optimizer.full_weight(pair.model.head.weight)
    dist.barrier()
    optimizer = ShardedOptimizer(nn.Linear(2, 2).parameters(), optim.SGD, process_group=pair.dp)
    with pytest.raises(ValueError, match="DTensor that the optimizer was built without"):
        optimizer.add_param_group({"params": [pair.model.head.weight]})
    assert len(optimizer.param_groups) == 1
    pair.train([1])


def test_later_calls(pool4):
    pool4.run(run_later_calls)


def run_not_averaged(options, message):
    pair = Pair.tensor_parallel(**options)
    loss_of(pair.model, 0, pair.own).backward()
    with pytest.raises((ValueError, RuntimeError), match=message):
        pair.optimizer.step()


def is_plain(param):
    return not isinstance(param, DTensor)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 1}, "parameter 0 of group 0 differs between ranks.*stage=2"),
        ({"only": is_plain}, "embedding.weight is a DTensor that no sharded optimizer holds"),
    ],
    ids=["stage 1", "left out"],
)
def test_a_gradient_that_nothing_averages(pool4, options, message):
    pool4.run(run_not_averaged, options, message)


def run_stages_as_replicas():
    mesh = mesh_of(pp=2, dp=2)
    place = mesh["pp"].get_local_rank()
    layer = all_layers()[str(place)]
    before = layer.up.weight.detach().clone()
    stage = pipelining.PipelineStage(
        layer, place, 2, torch.device("cpu"), group=mesh["pp"].get_group()
    )
    with pytest.raises(ValueError, match=r'several stages of a pipeline.*mesh\["dp"\]'):
        ShardedOptimizer(stage.submod.parameters(), optim.SGD)
    assert torch.equal(layer.up.weight, before)


def test_stages_that_would_be_taken_for_replicas(pool4):
    pool4.run(run_stages_as_replicas)
