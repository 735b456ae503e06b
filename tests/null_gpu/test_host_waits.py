"""A steady step never makes the host wait for the device, beyond what plain PyTorch would."""

from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel

import shardwise
from shardwise._optim import offload
from shardwise.adapters import deepspeed, fairscale, mmf, torch_zero, xla
from tests.accelerator.support import device, host_waits, loss_of, pair, steady_waits
from tests.accelerator.test_large_models import SETTINGS, large_pair
from tests.accelerator.test_results import batch_norms, loop_with_the_rest_of_the_model
from tests.large_models.support import no_lone_reads
from tests.support.reference import make_model, this_rank

CLIPS = {
    "stock": lambda params, _: nn.utils.clip_grad_norm_(params, 0.1),
    "one by one": lambda params, _: nn.utils.clip_grad_norm_(params, 0.1, foreach=False),
    "largest element": lambda params, _: nn.utils.clip_grad_norm_(params, 0.1, "inf"),
    "by value, then by norm": lambda params, _: (
        nn.utils.clip_grad_value_(params, 0.1),
        nn.utils.clip_grad_norm_(params, 0.1),
    ),
    "built in": lambda _, optimizer: optimizer.clip_grad_norm(0.1),
}
STAGES = pytest.mark.parametrize("ddp", [None, {}], ids=["2", "ddp"])


def run_loop(ddp, clip, dtype, optimizer_class, hyperparameters):
    ours = pair(optimizer_class, dtype=dtype, ddp=ddp, **hyperparameters)
    loss, params = loss_of(ours.wrapped, dtype), list(ours.model.parameters())

    def step():
        for _ in range(2):
            loss().backward()
        CLIPS[clip](params, ours.optimizer)
        ours.optimizer.step()
        ours.optimizer.zero_grad()

    if ddp is not None:
        # DDP times its first ten passes, and in each waits for the events of the one before.
        for _ in range(5):
            loss().backward()
    return steady_waits(step)


def run_loops(ddp, dtype):
    classes = (optim.AdamW, {}), (optim.SGD, {"momentum": 0.9})
    return {clip: [run_loop(ddp, clip, dtype, *each) for each in classes] for clip in CLIPS}


@STAGES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_step_never_waits(ranks, ddp, dtype):
    assert ranks.run(run_loops, ddp, dtype) == [{clip: [[0, 0]] * 2 for clip in CLIPS}] * 2


def run_first_clip():
    ours = pair(optim.AdamW)
    loss, params = loss_of(ours.model), list(ours.model.parameters())
    for _ in range(3):
        ours.zero_grad(), loss().backward(), ours.optimizer.step()

    def step():
        loss().backward()
        CLIPS["stock"](params, None)
        ours.optimizer.step()

    return [host_waits(step) for _ in range(2)]


def test_a_clip_that_begins_late_never_waits(ranks):
    assert ranks.run(run_first_clip) == [[0, 0]] * 2


def run_scaler(ddp, fused, unscale):
    ours, waits = pair(optim.AdamW, ddp=ddp, fused=fused), []
    for model, optimizer in (ours.wrapped, ours.optimizer), (ours.reference, ours.plain):
        scaler, loss = torch.amp.GradScaler(device().type), loss_of(model)

        def step(model=model, optimizer=optimizer, scaler=scaler, loss=loss):
            scaler.scale(loss()).backward()
            if unscale:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        waits.append(steady_waits(step))
    return waits


@STAGES
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_a_loss_scaler_waits_as_it_would_without_sharding(ranks, ddp, fused, unscale):
    for ours, plain in ranks.run(run_scaler, ddp, fused, unscale):
        assert ours == plain == [0 if fused else 1] * 2


def with_statistics():
    return nn.Sequential(make_model(), nn.BatchNorm1d(3)).to(device())


def fairscale_loop():
    model = with_statistics()
    optimizer = fairscale.OSS(model.parameters(), optim.AdamW)
    wrapped = fairscale.ShardedDataParallel(model, optimizer)
    return wrapped, optimizer, lambda: optimizer.clip_grad_norm(0.1, 2, lambda params: params[1:])


def torch_zero_loop():
    model = DistributedDataParallel(with_statistics())
    return model, torch_zero.ZeroRedundancyOptimizer(model.parameters(), optim.AdamW), None


def xla_loop():
    model = with_statistics()
    options = {"sharding_groups": [[0], [1]], "grad_norm_groups": [[0, 1]]}
    return model, xla.ZeroRedundancyOptimizer(model.parameters(), optim.AdamW, **options), None


def xla_subclass_loop():
    model, subclass = with_statistics(), type("Own", (xla.ZeroRedundancyOptimizer,), {})
    return model, subclass(model.parameters(), optim.AdamW), None


def mmf_loop():
    model, section = with_statistics(), {"type": "AdamW", "params": {"lr": 0.01}}
    config = {
        "optimizer": {**section, "enable_state_sharding": True},
        "training": {"max_grad_l2_norm": 0.1},
    }
    optimizer = mmf.build_optimizer(model, config)
    return model, optimizer, lambda: mmf.clip_gradients(model, optimizer, 0, None, config)


def run_adapter(build):
    model, optimizer, clip = build()
    loss = loss_of(model)

    def step():
        loss().backward()
        if clip:
            clip()
        optimizer.step()
        optimizer.zero_grad()

    return steady_waits(step)


@pytest.mark.parametrize(
    "build", [fairscale_loop, torch_zero_loop, xla_loop, xla_subclass_loop, mmf_loop]
)
def test_an_adapter_adds_no_wait(ranks, build):
    assert ranks.run(run_adapter, build) == [[0, 0]] * 2


def run_deepspeed(checks_overflow):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 2},
        "bf16": {"enabled": True, "check_grad_overflow": checks_overflow},
    }
    with mock.patch.object(deepspeed._initialize, "_choose_device", lambda args: device()):
        engine, *_ = deepspeed.initialize(model=make_model(), config=config)
    loss = loss_of(engine, torch.bfloat16)
    return steady_waits(lambda: (engine.backward(loss()), engine.step()))


@pytest.mark.parametrize("checks_overflow", [False, True])
def test_the_deepspeed_engine_waits_only_to_learn_of_an_overflow(ranks, checks_overflow):
    assert ranks.run(run_deepspeed, checks_overflow) == [[int(checks_overflow)] * 2] * 2


def run_plain_after_one_rank():
    alone = [torch.distributed.new_group([rank]) for rank in range(2)][this_rank()]
    ours = pair(optim.AdamW, options={"process_group": alone})
    loss_of(ours.model)().backward()
    ours.optimizer.step()
    ours.plain.load_state_dict(ours.optimizer.state_dict())
    loss_of(ours.reference)().backward()
    return steady_waits(ours.plain.step)


def test_one_ranks_state_does_not_make_a_plain_optimizer_wait(ranks):
    assert ranks.run(run_plain_after_one_rank) == [[0, 0]] * 2


def run_buffers():
    group = torch.distributed.new_group(backend="cpu:gloo,cuda:nccl")
    model = batch_norms()
    return steady_waits(lambda: shardwise.sync_buffers(model, group))


def test_buffers_stay_on_the_device_in_a_group_that_also_has_gloo(ranks):
    assert ranks.run(run_buffers) == [[0, 0]] * 2


def run_rest_of_the_model():
    step, _ = loop_with_the_rest_of_the_model()
    return steady_waits(step)


def test_buffers_and_parameters_outside_the_optimizer_never_wait(ranks):
    assert ranks.run(run_rest_of_the_model) == [[0, 0]] * 2


def run_large_model(setting, dtype):
    ours = large_pair(setting, dtype)
    loss = loss_of(ours.model, dtype)

    def step():
        loss().backward()
        nn.utils.clip_grad_norm_(ours.model.parameters(), 0.1)
        ours.optimizer.step(), ours.optimizer.zero_grad()

    with no_lone_reads(), mock.patch.object(offload, "ACCELERATOR_CHUNK", 30):
        return steady_waits(step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("setting", SETTINGS)
def test_stage_3_offload_and_replicas_never_wait(ranks, setting, dtype):
    assert ranks.run(run_large_model, setting, dtype) == [[0, 0]] * 2
