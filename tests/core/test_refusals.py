"""Bad input and ranks that differ get an error on every rank, with the model untouched."""

import copy
import os
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise import ShardedOptimizer
from tests.core.pair import Pair
from tests.core.test_optimizers import TRANSPORTS
from tests.support.pool import Pool
from tests.support.reference import make_model, square_loss, this_rank


@contextmanager
def refused(model, message, kind=(ValueError, TypeError, RuntimeError)):
    before = [(param.data_ptr(), param.detach().clone()) for param in model.parameters()]
    with pytest.raises(kind, match=message):
        yield
    for param, (address, value) in zip(model.parameters(), before, strict=True):
        assert param.data_ptr() == address and torch.equal(param, value)


class Prodigy(optim.SGD):
    pass


def run_bad_arguments():
    model = make_model(seed=this_rank())
    cases = [
        (optim.Adam, {"stgae": 2}, "Did you mean 'stage'"),
        (optim.Adam, {"weight_dekay": 0.1}, "Did you mean 'weight_decay'"),
        (optim.Adam, {"stage": 3}, "pass module=model"),
        (optim.Adam, {"stage": "2"}, "stage must be"),
        (optim.Adam, {"bucket_cap_mb": 0}, "bucket_cap_mb"),
        (optim.Adam, {"max_grad_norm": -1}, "max_grad_norm"),
        (optim.Adam, {"master_weights": "no"}, "master_weights"),
        (optim.Adam, {"transport": "sharedmemory"}, "Did you mean 'shared_memory'"),
        (optim.Adam, {"reduce_dtype": "fp16"}, "reduce_dtype"),
        (optim.Adam, {"stage": 1, "reduce_in_step": True}, "needs stage=2"),
        (optim.Adam, {"sharding_scheme": [{"scale_facter": 1}]}, "Did you mean 'scale_factor'"),
        (optim.Adam, {"lr": -1}, "learning rate"),
        (optim.Adam, {"differentiable": True}, "differentiable"),
        (optim.LBFGS, {}, "statistic across all parameters"),
        (Prodigy, {}, "statistic across all parameters"),
        (optim.SparseAdam, {}, "sparse"),
        ("adam", {}, "must be a torch.optim.Optimizer class"),
        (optim.Adam(model.parameters()), {}, "shard_optimizer"),
    ]
    for optimizer_class, options, message in cases:
        with refused(model, message):
            ShardedOptimizer(model.parameters(), optimizer_class, **options)
    with refused(model, "Did you mean 'max_grad_norm'"):
        shardwise.shard_optimizer(optim.Adam(model.parameters()), max_grad_nrom=1)
    with refused(model, "built torch optimizer"):
        shardwise.shard_optimizer(optim.Adam)


def test_bad_arguments(pool2):
    run_bad_arguments()
    pool2.run(run_bad_arguments)


def run_bad_parameters():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    model = make_model(seed=this_rank())
    shared = torch.zeros(6)
    cases = [
        ([torch.empty(3, device="meta")], "meta device"),
        ([torch.eye(3).to_sparse()], "sparse"),
        (
            [distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])],
            "FSDP.*stage=3",
        ),
        ([shared[:4], shared[2:]], "overlap"),
    ]
    for tensors, message in cases:
        with refused(model, message):
            ShardedOptimizer([*model.parameters(), *map(nn.Parameter, tensors)], optim.SGD)
    with refused(model, "not initialised"):
        ShardedOptimizer([*model.parameters(), *nn.LazyLinear(3).parameters()], optim.SGD)


def test_parameters_that_cannot_be_sharded(pool2):
    pool2.run(run_bad_parameters)


def run_sparse_gradient(stage):
    model = nn.Embedding(9, 3, sparse=True)
    optimizer = ShardedOptimizer(model.named_parameters(), optim.SGD, stage=stage)
    with refused(model, "gradient of parameter 'weight' of group 0 is sparse"):
        model(torch.tensor([this_rank()])).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("stage", [1, 2])
def test_sparse_gradients(pool2, stage):
    pool2.run(run_sparse_gradient, stage)


def run_different_models():
    is_odd = this_rank() == 1
    model = make_model(seed=this_rank())
    wider = nn.Sequential(model[0], nn.Linear(13, 6 if is_odd else 5))
    with refused(
        wider, r"rank 0 has \[parameter 2 of group 0: shape \(5, 13\).*rank 1 .*\(6, 13\)"
    ):
        ShardedOptimizer(wider.parameters(), optim.SGD)
    with refused(model, "no more parameters"):
        ShardedOptimizer(model[: 4 + is_odd].parameters(), optim.SGD)
    with refused(model, "stage=1.*stage=2"):
        ShardedOptimizer(model.parameters(), optim.SGD, stage=1 + is_odd)
    with refused(model, "learning rate"):
        ShardedOptimizer(model.parameters(), optim.SGD, lr=-1.0 if is_odd else 1.0)
    model.register_buffer("count", torch.zeros(1 + is_odd))
    with refused(model, "count: shape"):
        shardwise.sync_buffers(model)

    pair = Pair()
    with pytest.raises(ValueError, match="different parameter groups"):
        pair.optimizer.add_param_group({"params": nn.Parameter(torch.zeros(1 + is_odd))})
    with pytest.raises(ValueError, match="more than one parameter group"):
        pair.optimizer.add_param_group({"params": pair.model[0].weight})
    pair.train()


def test_ranks_that_build_different_things(pool):
    pool.run(run_different_models)


def test_a_launcher_without_a_process_group(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedOptimizer(make_model().parameters(), optim.SGD)


def run_wrong_stage():
    pair = Pair(options={"stage": 1})
    pair.backward()
    with refused(pair.model, "differs between ranks.*stage=2"):
        pair.optimizer.step()

    def same_norm(model, step, rank):
        return model[0].bias[rank]

    pair = Pair(options={"stage": 1}, loss=same_norm)
    pair.backward()
    with refused(pair.model, "differs between ranks.*stage=2"):
        pair.optimizer.step()

    pair = Pair(options={"stage": 1}, loss=lambda model, _, rank: model[rank * 2].bias.sum())
    pair.backward()
    with refused(pair.model, "different parameters.*stage=2"):
        pair.optimizer.step()

    pair = Pair(options={"stage": 2}, ddp={})
    with refused(pair.model, "use stage=1"):
        pair.backward()

    model = make_model()
    model[0].requires_grad_(False)
    pair = Pair(model=model, ddp={}).train()
    model[0].requires_grad_(True)
    pair.backward()
    with refused(model, "differs between ranks.*stage=2"):
        pair.optimizer.step()


def test_a_stage_that_does_not_fit_who_averages(pool2):
    pool2.run(run_wrong_stage)


def run_auto():
    class Subclass(DistributedDataParallel):
        pass

    stages = []
    for keep in (True, False):
        model = make_model()
        wrapped = Subclass(model)
        wrapped.cycle = wrapped
        if not keep:
            wrapped = model
        pair = Pair(model=model)
        pair.wrapped = wrapped
        stages.append((pair.optimizer.stage, pair.train().optimizer.stage))
    return stages


def test_auto_sees_an_earlier_wrapper_unless_it_was_dropped(pool2):
    assert pool2.run(run_auto)[0] == [("auto", 1), ("auto", 2)]


def run_out_of_step():
    is_odd = this_rank() == 1
    pair = Pair()
    pair.backward()
    with refused(pair.model, "rank 0 called step, but rank 1 called clip_grad_norm"):
        pair.optimizer.clip_grad_norm(1.0) if is_odd else pair.optimizer.step()
    pair.optimizer.param_groups[0]["lr"] = 0.2 if is_odd else 0.1
    with refused(pair.model, r"lr of group 0 is 0\.1 on rank 0 and 0\.2 on rank 1"):
        pair.optimizer.step()
    pair.optimizer.param_groups[0]["lr"] = 0.1
    pair.step()
    pair.check()
    if is_odd:
        pair.optimizer.zero_grad()
    with refused(pair.model, "not both cleared"):
        pair.backward()


def test_ranks_that_fall_out_of_step(pool):
    pool.run(run_out_of_step)


def run_unusable_states():
    pair = Pair(optim.Adam).train(1)
    for method in (copy.deepcopy, copy.copy):
        with pytest.raises(TypeError, match="state_dict"):
            method(pair.optimizer)
    saved = copy.deepcopy(pair.plain.state_dict())
    saved["state"][5]["exp_avg"] = torch.zeros(4)
    saved["param_groups"][0]["lr"] = 5.0
    cases = [
        (saved, r"'exp_avg' has shape \(4,\)"),
        ({"state": {}, "param_groups": []}, "groups of sizes"),
        (pair.model.state_dict(), "plain torch format"),
    ]
    for state_dict, message in cases:
        with pytest.raises(ValueError, match=message):
            pair.optimizer.load_state_dict(state_dict)
    with pytest.raises(ValueError, match="different recipients"):
        pair.optimizer.consolidate_state_dict(this_rank())
    with pytest.raises(ValueError, match="has 2 ranks"):
        pair.optimizer.consolidate_state_dict(recipient_rank=2)
    pair.train(2).check_state()


def test_a_refused_state_leaves_the_optimizer_as_it_was(pool2):
    pool2.run(run_unusable_states)


def run_lost_peer(transport, operation, fate):
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.barrier()
    model = make_model()
    optimizer = ShardedOptimizer(
        model.parameters(), optim.SGD, process_group=group, transport=transport
    )
    if operation == "step":
        square_loss(model, 0, this_rank()).backward()
    dist.barrier()
    if this_rank() == 1:
        if fate == "stalls":
            time.sleep(5)
        os._exit(1)
    cause = "has exited, or was killed" if fate == "dies" else "did not come in 3 s"
    with pytest.raises(RuntimeError, match=f"{operation} failed because of .* rank 1 {cause}"):
        optimizer.step() if operation == "step" else square_loss(model, 0, 0).backward()
    with pytest.raises(RuntimeError, match="an earlier exchange"):
        optimizer.step()
    return "reported"


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize(
    ("operation", "fate"), [("backward", "dies"), ("step", "dies"), ("step", "stalls")]
)
def test_a_lost_peer_is_reported(transport, operation, fate):
    with Pool(2) as pool:
        assert pool.run(run_lost_peer, transport, operation, fate, may_die=[1])[0] == "reported"
