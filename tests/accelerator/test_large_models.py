"""Stage 3, offload and hybrid sharding on a device: their results, and races on the way."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import shardwise
from shardwise._comm.network import Endpoint
from tests.accelerator.support import device, is_simulated
from tests.core.pair import Pair
from tests.large_models.support import Net, loss_with, whole_weights
from tests.large_models.test_aliases import WritesLater
from tests.large_models.test_offload import ON_SEVERAL_RANKS as OFFLOADS
from tests.large_models.test_offload import same_as_resident
from tests.large_models.test_weights import reloaded
from tests.support import simulated_device
from tests.support.graces import graces
from tests.support.reference import assert_close, batch, this_rank

SETTINGS = {
    "stage 3": {"stage": 3},
    "stage 2, offloaded": {"stage": 2, "offload_optimizer": True},
    "stage 3, offloaded": {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
    "stage 2, gradients offloaded": {
        "stage": 2,
        "offload_optimizer": True,
        "offload_gradients": True,
    },
    "stage 3, not resharding": {"stage": 3, "reshard_after_forward": False},
    "replicas": {"stage": 3, "shard_group_size": 1},
}


def _races():
    return simulated_device.races() if is_simulated() else 0


def large_pair(setting, dtype=torch.float32, **kwargs):
    model = Net().to(device(), dtype)
    return Pair(
        torch.optim.AdamW, model=model, options={**SETTINGS[setting], "module": model}, **kwargs
    )


def _train_read_and_resume(setting, folder):
    before = _races()
    pair = large_pair(setting, loss=loss_with(layers=lambda step, rank: range(rank, 2 + step % 3)))
    pair.train(4)
    expected = pair.plain.state_dict()["state"]
    assert_close(
        pair.optimizer.state_dict()["state"],
        tree_map_only(torch.Tensor, torch.Tensor.cpu, expected),
    )
    with graces(0.05):
        if this_rank() == 1:
            saved = pair.model.state_dict()
            assert_close(saved["head.weight"].cpu(), pair.reference.head.weight.cpu())
            assert saved["head.weight"].is_cpu == (pair.optimizer.stage == 3)
            state = pair.optimizer.full_state(pair.model.head.weight)
            assert_close(
                state["exp_avg"], pair.plain.state[pair.reference.head.weight]["exp_avg"].cpu()
            )
        dist.barrier()
    shardwise.save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    shardwise.load_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    for model, _ in pair.sides:
        model.first.weight.data.mul_(0.5)
    pair.train(2)
    state = [
        value
        for entry in pair.optimizer.local_optimizer.state.values()
        for value in entry.values()
        if value.dim()
    ]
    assert {each.is_cpu for each in state} == {"offloaded" in setting}
    return _races() - before


@pytest.mark.parametrize("setting", SETTINGS)
def test_results_reads_and_checkpoints(ranks, tmp_path, setting):
    assert ranks.run(_train_read_and_resume, setting, tmp_path / "run") == [0, 0]


def _offloaded(name, setting):
    before = _races()
    same_as_resident(name, torch.bfloat16, *OFFLOADS[setting], device(), resumes=True)
    return _races() - before


@pytest.mark.parametrize("setting", OFFLOADS)
@pytest.mark.parametrize("name", ["AdamW", "Adagrad", "NAdam", "Muon"])
def test_offload_is_the_resident_update(ranks, name, setting):
    assert ranks.run(_offloaded, name, setting) == [0, 0]


def _on_a_side_stream():
    module = torch.get_device_module(device())
    side = module.Stream(device())

    def call(block, x):
        side.wait_stream(main := module.current_stream(device()))
        with module.stream(side):
            output = block(x)
        main.wait_stream(side)
        return output

    before = _races()
    large_pair("stage 3", loss=loss_with(call=lambda *_: call)).train()
    return _races() - before


def test_blocks_on_a_stream_of_the_models_own(ranks):
    assert ranks.run(_on_a_side_stream) == [0, 0]


def _from_the_cpu(how):
    torch.manual_seed(0)
    if how == "device":
        model = shardwise.shard_parameters(Net(), device=device())
    else:
        with shardwise.init_sharded():
            model = Net()
        model.to(device())
    assert len(whole_weights(model)) <= 1
    assert_close(model.head.weight + 0, Net().head.weight.to(device()))
    Pair(model=model, options={"stage": 3, "module": model}).train()


def _onto_its_own_device(options):
    group, plain = dist.new_group(), Net()
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(this_rank())),
        shardwise.init_sharded(process_group=group, **options),
    ):
        model = Net()
        model.register_buffer("mask", torch.ones(2))
        view = model.first.weight.detach().t()
    (own,) = {each.device for each in (*model.parameters(), model.mask)}
    assert own.type == device().type and whole_weights(model) == []
    del view
    assert_close([(param + 0).cpu() for param in model.parameters()], list(plain.parameters()))
    Pair(model=model, options={"stage": 3, "module": model, "process_group": group}).train()
    return own.index


@pytest.mark.parametrize("options", [{}, {"offload_parameters": True}], ids=str)
def test_init_sharded_ends_on_the_ranks_device_with_a_plain_builds_values(ranks, options):
    assert ranks.run(_onto_its_own_device, options) in ([0, 1], [0, 0])  # the latter on one card


@pytest.mark.parametrize("how", ["device", "to"])
def test_a_model_that_is_sharded_on_the_cpu_moves_to_its_device(ranks, how):
    ranks.run(_from_the_cpu, how)


def _unconnected():
    model, group = Net().to(device()), dist.new_group()
    loss = loss_with(layers=lambda step, rank: range(rank, 3))
    with (
        mock.patch.object(Endpoint, "connect", side_effect=OSError("no route")),
        pytest.warns(UserWarning, match="GLOO_SOCKET_IFNAME"),
    ):
        options = {"stage": 3, "module": model, "process_group": group}
        Pair(model=model, loss=loss, options=options).train()


def test_ranks_vote_on_the_device_if_the_hosts_cannot_connect(ranks):
    ranks.run(_unconnected)


def _state_dict_kept_and_copied():
    pair = large_pair("stage 3")
    kept = [model.state_dict() for model, _ in pair.sides]
    copies = [
        [[v.cpu(), v.detach().to("cpu"), v.data.cpu().numpy()] for v in state.values()]
        for state in kept
    ]
    pair.train(2)
    assert_close(*copies)
    assert_close(*([value.cpu() for value in state.values()] for state in kept))
    for state in kept:
        state["head.weight"].mul_(0.5)
    pair.train(1)
    scale = torch.full((7,), 2.0)
    ours, theirs = kept[0]["head.weight"], kept[1]["head.weight"].cpu()
    assert_close(torch.einsum("ij,j", ours, scale), theirs @ scale)
    assert type(reloaded(kept[0])["head.weight"]) is torch.Tensor


def test_a_state_dict_follows_the_weights_and_its_cpu_copies_do_not(ranks):
    ranks.run(_state_dict_kept_and_copied)


def _lost_write(folder):
    model = Net(block=WritesLater).to(device())
    optimizer = shardwise.ShardedOptimizer(
        model.parameters(), torch.optim.SGD, stage=3, module=model
    )
    with pytest.raises(RuntimeError, match="that write is lost"):
        for how in (None, "data"):
            model.blocks[1].how = how
            model(batch(0, this_rank()).to(device())).sum().backward()
            optimizer.step()
        shardwise.save_checkpoint(folder, model=model)
    assert how == "data"


def test_a_lost_write_is_found_before_a_save_at_the_latest(ranks, tmp_path):
    ranks.run(_lost_write, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def _state_moves_and_edits(setting):
    before, pair = _races(), large_pair(setting).train(2)
    for turn in range(2):
        if turn == this_rank():
            with graces(0.01):
                _move_and_edit(pair)
        dist.barrier()
    pair.train(1)
    _move_and_edit(pair)
    pair.train(1)
    return _races() - before


def _move_and_edit(pair):
    seen = []
    for model, optimizer in pair.sides:
        for place in "cpu", device():
            for state in optimizer.state.values():
                state.update((k, v.to(place)) for k, v in list(state.items()) if k != "step")
            assert {s["exp_avg"].is_cpu for s in optimizer.state.values()} == {place == "cpu"}
            if optimizer is pair.optimizer:
                is_offloaded = optimizer.memory_report().host.state > 0
                pieces = optimizer.local_optimizer.state.values()
                assert {s["exp_avg"].is_cpu for s in pieces} == {place == "cpu" or is_offloaded}
        state = optimizer.state[weight := model.head.weight]
        state["exp_avg"].mul_(0.5).add_(torch.ones_like(weight), alpha=0.01)[0].zero_()
        state["exp_avg_sq"] = state["exp_avg_sq"] * 2
        state["step"] = torch.tensor(5.0)
        seen.append([state[key].clone() for key in sorted(state)])
    assert_close(*seen)


@pytest.mark.parametrize("setting", SETTINGS)
def test_the_state_moves_between_devices_and_takes_edits(ranks, setting):
    assert ranks.run(_state_moves_and_edits, setting) == [0, 0]
