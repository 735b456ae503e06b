"""Training on a device gives the reference's numbers, or an error."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.algorithms import Join
from torch.multiprocessing.reductions import reduce_tensor

import shardwise
from shardwise._comm.network import Endpoint
from shardwise._grads import full_grad
from shardwise._utils.devices import widest_float
from tests.accelerator.support import device, is_simulated, loss_of, pair, steady_waits
from tests.core.test_channels import run_model_with_collectives
from tests.core.test_lone_reads import read_throughout
from tests.core.test_optimizers import Lamb
from tests.core.test_parameters import Branches
from tests.core.test_precision import run_fused_scaler, run_scaler
from tests.support import simulated_device
from tests.support.pool import Pool
from tests.support.reference import (
    assert_close,
    assert_same_on_all_ranks,
    batch,
    make_model,
    square_loss,
    this_rank,
)

STAGES = pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])


def races():
    return simulated_device.races() if is_simulated() else 0


def run_training(optimizer_class, ddp):
    ours, before = pair(optimizer_class, ddp=ddp), races()
    ours.train(between=lambda: (ours.check_gradients(), ours.clip(0.1), ours.clip(0.01, "inf")))
    ours.check_gradients()
    ours.optimizer.consolidate_state_dict(to=-1)
    saved = copy.deepcopy(ours.optimizer.state_dict())
    torch.testing.assert_close(saved["state"], ours.plain.state_dict()["state"], check_device=False)
    ours.optimizer.load_state_dict(saved)
    ours.train(between=lambda: (ours.clip(0.1), ours.backward(), ours.clip(0.1)))
    assert races() == before


@STAGES
@pytest.mark.parametrize("optimizer_class", [optim.SGD, optim.AdamW, Lamb])
def test_training(any_ranks, optimizer_class, ddp):
    any_ranks.run(run_training, optimizer_class, ddp)


def run_sixteen_bits():
    """The sum of 256 and 1 needs more than bfloat16's 8 bits."""
    weight = nn.Parameter(torch.zeros(9, dtype=torch.bfloat16, device=device()))
    optimizer = shardwise.ShardedOptimizer([weight], optim.SGD, lr=1.0)
    (weight * (256, 1)[this_rank()]).sum().backward()
    optimizer.step()
    return optimizer.full_weight(weight).tolist()


def test_sixteen_bit_gradients_are_summed_in_float32(any_ranks):
    assert any_ranks.run(run_sixteen_bits) == [[-128.5] * 9] * 2


def run_loss_scaling():
    run_scaler(None, True, float("inf"), device())
    for optimizer_class, hyperparameters in (optim.Adam, {}), (optim.SGD, {"momentum": 0.9}):
        run_fused_scaler(None, optimizer_class, hyperparameters, device())


def test_loss_scaling(any_ranks):
    any_ranks.run(run_loss_scaling)


def run_late_rank(clip):
    def loss(model, step, rank):
        path = [] if step in (3, 4, 6) and rank == 1 else [rank]
        return model(batch(step, rank).to(device()), path)

    ours = pair(model=Branches(2, trunk=False), loss=loss)
    for _ in range(4):
        ours.zero_grad()
        for _ in range(2):
            ours.backward()
        for model, _ in ours.sides:
            nn.utils.clip_grad_norm_(model.parameters(), 0.05, clip)
        ours.step()
    ours.check()


@pytest.mark.parametrize("clip", [2, "inf"])
def test_a_rank_whose_backward_reached_no_parameter_takes_the_others_clip(ranks, clip):
    ranks.run(run_late_rank, clip)


class Slow(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        return value.clone()

    @staticmethod
    def backward(context, grad):
        if grad.is_cuda:
            torch.cuda._sleep(4 * 10**8)
        return grad.clone()


def run_side_stream(on_the_side):
    module = torch.get_device_module(device())
    side, main = module.Stream(device()), module.current_stream(device())

    def loss(model, step, rank):
        inputs, outputs = batch(step, rank).to(device()), []
        side.wait_stream(main)
        for number, layer in enumerate(model):
            with module.stream(side if number == on_the_side else main):
                outputs.append(Slow.apply(layer(inputs)))
        main.wait_stream(side)
        return sum(output.square().mean() for output in outputs)

    torch.manual_seed(0)
    model, before = nn.ModuleList(nn.Linear(7, 7, bias=False) for _ in range(3)), races()
    ours = pair(model=model, loss=loss, options={"bucket_cap_mb": None})
    ours.train(between=lambda: ours.clip(0.1))
    assert races() == before


@pytest.mark.parametrize("on_the_side", range(3))
def test_a_layer_on_a_side_stream(ranks, on_the_side):
    ranks.run(run_side_stream, on_the_side)


def run_refilled_factor():
    ours, factor = pair(), torch.zeros((), device=device())

    def scale():
        for value in (2.0 + ours.steps, 0.5):
            factor.data.fill_(value)
            for model, _ in ours.sides:
                model[0].weight.grad.mul_(factor)
                model[2].weight.grad.div_(factor)
        factor.data.fill_(9)

    ours.train(between=scale)


def test_a_factor_counts_with_the_value_that_it_had(ranks):
    ranks.run(run_refilled_factor)


def run_lstm():
    def loss(model, step, rank):
        return model(batch(step, rank).to(device()).unsqueeze(1))[0].square().mean()

    torch.manual_seed(0)
    ours = pair(model=nn.LSTM(7, 8, 2), loss=loss)
    ours.reference.flatten_parameters()
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.filterwarnings("error", ".*contiguous chunk")
        ours.train()


def test_an_lstm_keeps_cudnns_flat_weights(cuda_ranks):
    cuda_ranks.run(run_lstm)


def run_ipc():
    return [
        reduce_tensor(param.detach())[0].__name__ for param in pair().train().model.parameters()
    ]


def test_weights_can_go_to_another_process(cuda_ranks):
    assert cuda_ranks.run(run_ipc) == [["rebuild_cuda_tensor"] * 6] * 2


def run_float64_rate():
    def groups(model):
        rate = torch.tensor(1e-3, dtype=torch.float64, device=device())
        return [{"params": model.parameters(), "lr": rate}]

    ours = pair(optim.Adam, groups=groups, capturable=True).train()
    return ours.optimizer.local_optimizer.param_groups[0]["fused"]


def test_a_float64_rate_on_the_device_keeps_the_kernel_that_takes_it(ranks):
    assert ranks.run(run_float64_rate) == [None] * 2


def with_rate_on_device():
    def groups(model):
        return [{"params": model.parameters(), "lr": torch.tensor(0.1, device=device())}]

    return pair(optim.Adam, groups=groups, capturable=True)


def run_joined_rate():
    ours = with_rate_on_device()
    for (model, optimizer), is_ours in zip(ours.sides, (True, False), strict=True):
        with Join([optimizer]) if is_ours else contextlib.nullcontext():
            for step in range(1 if is_ours and this_rank() == 0 else 4):
                share = 1.0 if is_ours or step == 0 else 0.5
                sum(share * param.sum() for param in model.parameters()).backward()
                optimizer.step()
                optimizer.zero_grad()
                optimizer.param_groups[0]["lr"].mul_(0.1)
    ours.check()
    assert_close(*(optimizer.param_groups[0]["lr"] for _, optimizer in ours.sides))


def test_a_joined_rank_follows_a_rate_on_the_device(ranks):
    ranks.run(run_joined_rate)


def run_different_rates():
    ours = with_rate_on_device()
    ours.optimizer.param_groups[0]["lr"].mul_(1 + this_rank())
    with pytest.raises(RuntimeError, match="a tensor in param_groups differs between ranks"):
        ours.train(1)


def test_rates_that_differ_on_the_device_are_refused(ranks):
    ranks.run(run_different_rates)


def run_different_clips(first_bad_step, finisher, folder):
    model = make_model().to(device())
    model[4].requires_grad_(False)
    optimizer = shardwise.ShardedOptimizer(
        model[:4].parameters(), optim.SGD, lr=0.1, module=model[:4]
    )

    def step(number):
        model[4].requires_grad_(number >= first_bad_step)  # outside the optimizer's module
        model.zero_grad()
        square_loss(model, number, this_rank()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()

    finishers = {
        "step": lambda: step(first_bad_step + bool(first_bad_step)),
        "save": lambda: shardwise.save_checkpoint(folder, optimizer=optimizer),
        "consolidate": optimizer.consolidate_state_dict,
        "read": lambda: optimizer.full_grad(model[0].weight),
        "close": optimizer.close,
    }
    for number in range(first_bad_step + bool(first_bad_step)):
        step(number)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="from outside the optimizer's model") as caught:
        finishers[finisher]()
    assert_close(model.state_dict(), before)
    assert ("restart from a checkpoint" in str(caught.value)) == bool(first_bad_step)


@pytest.mark.parametrize(
    ("first_bad_step", "finisher"),
    [(0, "step"), *((2, each) for each in ("step", "save", "consolidate", "read", "close"))],
)
def test_ranks_that_clip_differently_hear_at_once_or_a_step_later(
    ranks, first_bad_step, finisher, tmp_path
):
    ranks.run(run_different_clips, first_bad_step, finisher, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def run_consolidation():
    ours = pair(optim.AdamW).train(1)
    with warnings.catch_warnings(), mock.patch.object(dist.ProcessGroup, "send", None):
        warnings.simplefilter("error")
        ours.optimizer.consolidate_state_dict(to=1)
    if this_rank() == 1:
        states = (optimizer.state_dict()["state"] for _, optimizer in ours.sides)
        torch.testing.assert_close(*states, check_device=False)


def test_consolidating_opens_no_communicator_between_pairs_of_ranks(ranks):
    ranks.run(run_consolidation)


def run_failed_backward():
    def fail(_):
        raise torch.OutOfMemoryError("out of memory")

    ours = pair()
    for _ in range(60):  # on a GPU, autograd's thread outlives the error only now and then
        with ours.model[0].weight.register_hook(fail), pytest.raises(torch.OutOfMemoryError):
            square_loss(ours.model, 0, this_rank()).backward()
        ours.optimizer.zero_grad()
        ours.optimizer.clip_grad_norm(1.0)
    ours.train()


def test_training_goes_on_after_a_backward_pass_that_raised(ranks):
    ranks.run(run_failed_backward)


def run_own_cuda_error():
    ours = pair().train(1)
    ours.backward()
    with pytest.raises(RuntimeError, match="CUDA error") as caught:
        torch.zeros(2, device=device())[torch.tensor([9], device=device())]
        for _ in range(100):
            ours.optimizer.step()
    assert "another rank" not in str(caught.value)


@pytest.mark.gpu
def test_a_scripts_own_cuda_error_is_not_blamed_on_other_ranks():
    with Pool(2, "nccl") as pool:  # of its own, since the error is sticky
        pool.run(run_own_cuda_error)


def run_random_state(folder):
    ours, module = pair().train(1), torch.get_device_module(device())
    shardwise.save_checkpoint(folder, model=ours.model, optimizer=ours.optimizer)
    expected = torch.rand(3, device=device())
    shardwise.load_checkpoint(folder, model=ours.model, optimizer=ours.optimizer)
    assert torch.equal(torch.rand(3, device=device()), expected)
    assert module.current_device() == 0


def test_the_random_state_is_that_of_the_models_device(ranks, tmp_path):
    ranks.run(run_random_state, tmp_path / "saved")


def run_without_float64():
    widest_float.cache_clear()
    try:
        with simulated_device.without_float64():
            for ddp in (None, {}):
                ours = pair(optim.AdamW, ddp=ddp)
                ours.train(between=lambda ours=ours: ours.optimizer.clip_grad_norm(None, 3))
    finally:
        widest_float.cache_clear()


def test_a_device_without_float64():
    with Pool(2, "simccl") as pool:
        pool.run(run_without_float64)


def run_unconnected():
    group = dist.new_group()
    with (
        mock.patch.object(Endpoint, "connect", side_effect=OSError("no route")),
        pytest.warns(UserWarning, match="GLOO_SOCKET_IFNAME") as caught,
    ):
        ours = pair(optim.AdamW, options={"process_group": group})
        ours.train(between=lambda: ours.clip(0.1))
    ours.optimizer.consolidate_state_dict()
    return len(caught), min(steady_waits(ours.optimizer.step)) > 0


def test_hosts_that_cannot_connect_warn_once_and_train(ranks):
    assert ranks.run(run_unconnected) == [(1, True)] * 2


def run_some_ranks():
    group = dist.new_group([0, 1])
    if this_rank() < 2:
        weight = nn.Parameter(torch.zeros(9, device=device()))
        optimizer = shardwise.ShardedOptimizer([weight], optim.SGD, lr=1.0, process_group=group)
        (weight * this_rank()).sum().backward()
        optimizer.step()
        return weight.tolist()


@pytest.mark.parametrize("backend", ["simccl", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_group_of_some_ranks(backend):
    with Pool(3, backend) as pool:
        assert pool.run(run_some_ranks) == [[-0.5] * 9, [-0.5] * 9, None]


def run_collective_in_backward():
    run_model_with_collectives("native", "different heads", device())


def test_the_model_all_reduces_in_backward_and_ranks_use_different_heads(cuda_ranks):
    cuda_ranks.run(run_collective_in_backward)


def run_lone_reads():
    before = races()
    read_throughout(pair(optim.Adam), [1], dist.barrier)
    assert races() == before


def test_one_rank_reads_alone(any_ranks):
    any_ranks.run(run_lone_reads)


def run_model_moved_with_gradients():
    ours = pair()
    ours.train(1)
    for model, _ in ours.sides:
        model.cpu()
    assert_close(ours.model[0].weight.grad + 0, ours.reference[0].weight.grad)
    for model, _ in ours.sides:
        model.to(device())
    ours.step()
    ours.train(1)


def test_gradients_follow_the_model_to_the_host_and_back(any_ranks):
    any_ranks.run(run_model_moved_with_gradients)


def run_whole_gradients(votes):
    ours, before = pair(), races()

    def edit():
        for model, _ in ours.sides:
            model[0].weight.grad.view(-1)[::2].data.neg_()
            model[2].weight.grad.add_(model[2].weight.detach(), alpha=0.1)
        ours.clip(0.1)

    with mock.patch.object(full_grad, "NEGOTIATE_FROM_BYTES", 0 if votes else 1 << 30):
        ours.train(between=edit)
    assert races() == before


@pytest.mark.parametrize("votes", [False, True])
def test_gradients_that_are_made_whole(any_ranks, votes):
    any_ranks.run(run_whole_gradients, votes)


def batch_norms():
    model = nn.Sequential(*(nn.BatchNorm1d(7) for _ in range(5))).to(device())
    model(batch(0, this_rank()).to(device()))
    return model


def run_buffers():
    shardwise.sync_buffers(model := batch_norms())
    return [buffer.tolist() for buffer in model.buffers()]


def test_buffers_in_a_group_that_also_has_gloo(mixed_ranks):
    first, second = mixed_ranks.run(run_buffers)
    assert first == second


class Averages(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(7))
        self.register_buffer("mask", torch.ones(7, dtype=torch.bool))

    def forward(self, x):
        self.mean.data.add_(x.detach().mean(0))
        return x


def loop_with_the_rest_of_the_model():
    """A step, and the tensors that the sharded optimizer does not hold."""
    model = nn.Sequential(Averages(), make_model()).to(device())
    model._ddp_params_and_buffers_to_ignore = ["1.0.weight"]
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    optimizer, plain = shardwise.ShardedOptimizer(matrices, optim.AdamW), optim.SGD(vectors)
    loss = loss_of(model)

    def step():
        loss().backward()
        nn.utils.clip_grad_norm_(list(model.parameters())[1:], 0.1)
        optimizer.clip_grad_norm(0.1)
        plain.step(), optimizer.step(), model.zero_grad()

    return step, [*vectors, *model.buffers()]


def run_rest_of_the_model():
    step, rest = loop_with_the_rest_of_the_model()
    for _ in range(5):
        step()
    assert_same_on_all_ranks(rest)


def test_buffers_and_parameters_outside_the_optimizer_stay_equal(ranks):
    ranks.run(run_rest_of_the_model)
