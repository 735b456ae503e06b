"""Our traffic stays off the user's communicator, and a model's own collectives cannot hang it."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shardwise
from shardwise._comm.channel import Channel
from shardwise._comm.network import Endpoint
from shardwise._utils import torch_private
from tests.core.pair import Pair
from tests.core.test_optimizers import TRANSPORTS, Lamb
from tests.support.graces import graces
from tests.support.reference import batch, square_loss, this_rank


class Synced(torch.autograd.Function):
    """As SyncBatchNorm does, its backward all-reduces on the user's group."""

    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, grad):
        dist.all_reduce(grad.new_zeros(1000))
        return grad


def run_model_with_collectives(transport, case, device="cpu", **options):
    torch.manual_seed(0)
    heads = [nn.Sequential(*(nn.Linear(7, 7, bias=False) for _ in range(12))) for _ in range(2)]
    model = nn.ModuleList([nn.Linear(7, 7), *heads]).to(device)

    def loss(net, step, rank):
        hidden = net[0](batch(step, rank).to(device))
        hidden = Synced.apply(hidden) if net is model else hidden
        if case == "different heads" or rank:  # else rank 0's first hook is past the collective
            hidden = net[1 + rank % 2](hidden)
        return (hidden - 1).square().mean()

    with graces(0.05):
        options.update(transport=transport, bucket_cap_mb=1e-5)
        pair = Pair(model=model, loss=loss, options=options)
        pair.train(between=lambda: pair.clip(0.1))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("case", ["different heads", "one rank has no head"])
def test_the_model_all_reduces_in_backward(pool, transport, case):
    pool.run(run_model_with_collectives, transport, case)


def run_users_group_is_left_alone(transport, folder):
    group = dist.new_group()
    before = group._get_sequence_number_for_group()
    pair = Pair(optim.Adam, options={"transport": transport, "process_group": group})
    pair.train(between=lambda: pair.clip(0.1, 1)).check_state()
    shardwise.sync_buffers(nn.BatchNorm1d(2), group)
    shardwise.save_checkpoint(folder, model=pair.model, optimizer=pair.optimizer)
    return group._get_sequence_number_for_group() - before


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_nothing_travels_on_the_users_group(pool2, transport, tmp_path):
    assert pool2.run(run_users_group_is_left_alone, transport, tmp_path / "saved") == [0, 0]


def run_rebuilt():
    group = dist.new_group()
    with (
        mock.patch.object(dist, "ProcessGroupGloo", wraps=dist.ProcessGroupGloo) as opened,
        mock.patch.object(
            Endpoint, "listen", autospec=True, side_effect=Endpoint.listen
        ) as listens,
    ):
        for _ in range(3):
            Pair(options={"transport": "native", "process_group": group}).train(1)
            gc.collect()
    return opened.call_count, listens.call_count


def test_a_group_gets_its_channels_once(pool2):
    # One communicator for data; and a listener for the control channel, and one for remote reads.
    assert pool2.run(run_rebuilt) == [(1, 2)] * 2


def run_after_a_failure(transport):
    options = {"transport": transport, "process_group": dist.new_group()}
    broken = Pair(Lamb, options=options)
    broken.backward()
    with pytest.raises(TypeError):
        broken.optimizer.step(no_such_keyword=1)
    with pytest.raises(RuntimeError, match="an earlier exchange"):
        broken.optimizer.step()
    Pair(options=options).train()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_new_optimizer_works_after_one_has_failed(pool2, transport):
    pool2.run(run_after_a_failure, transport)


def run_different_conversations():
    pair = Pair()
    pair.backward()
    with pytest.raises(RuntimeError, match="rank 0 called step, but rank 1 called a comparison"):
        shardwise.sync_buffers(nn.BatchNorm1d(2)) if this_rank() else pair.optimizer.step()
    pair.step()
    pair.check()


def test_ranks_in_different_calls_get_an_error_and_can_go_on(pool2):
    pool2.run(run_different_conversations)


def test_a_cuda_error_is_not_blamed_on_other_ranks():
    for message, kind in ("CUDA error: device-side assert", "RuntimeError"), ("reset", "PeerError"):
        backend = mock.Mock(**{"allreduce.side_effect": RuntimeError(message)})
        with pytest.raises(RuntimeError, match=message) as caught:
            Channel(backend, torch.device("cpu")).all_reduce(torch.zeros(1), "sum")
        assert type(caught.value).__name__ == kind


def run_late_callback(is_run):
    """As on a GPU, autograd still holds the callback of a pass that raised, and may yet run it."""

    def fail(_):
        raise torch.OutOfMemoryError("out of memory")

    pair, held = Pair(), []
    with (
        mock.patch.object(torch_private, "after_outermost_backward", held.append),
        pair.model[0].weight.register_hook(fail),
        pytest.raises(torch.OutOfMemoryError),
    ):
        square_loss(pair.model, 0, this_rank()).backward()
    pair.optimizer.zero_grad()
    assert pair.optimizer.clip_grad_norm(1.0) == 0
    pair.train(between=held[0] if is_run else lambda: None)


@pytest.mark.parametrize("is_run", [False, True])
def test_the_callback_of_a_failed_backward_pass_does_no_harm(pool2, is_run):
    pool2.run(run_late_callback, is_run)
