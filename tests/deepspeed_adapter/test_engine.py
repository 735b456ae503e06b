"""What real DeepSpeed cannot show here, or does differently: checked against plain PyTorch."""

import argparse
import copy
import gc
import logging
import weakref
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise.adapters import deepspeed
from tests.deepspeed_adapter import script
from tests.deepspeed_adapter.script import OFFLOAD, OURS, SGD, config_of, own_batch
from tests.support.reference import (
    assert_close,
    assert_matches,
    assert_same_on_all_ranks,
    batch,
    make_model,
    reference_backward,
    square_loss,
)

STAGES = [0, 1, 2, 3]
PLAIN_SGD = {"type": "SGD", "params": {"lr": 0.1}}


def engine_of(model, config, **arguments):
    return script.load(OURS).initialize(model=model, config=config, **arguments)[0]


def logged(function, level=logging.WARNING):
    handler, logger = BufferingHandler(100), logging.getLogger("shardwise")
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        function()
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    return [record.getMessage() for record in handler.buffer]


def train_beside_the_reference(stage, optimizer, build, loss=square_loss, make=make_model):
    engine = engine_of(make(), config_of(stage, optimizer, steps=2, gradient_clipping=0.5))
    assert isinstance(engine.optimizer, torch.optim.Optimizer)
    reference = make()
    plain = build(reference.parameters())
    for step in range(8):
        engine.backward(loss(engine, step, dist.get_rank()))
        engine.step()
        reference_backward(reference, step, lambda *arguments: loss(*arguments) / 2)
        if step % 2:
            norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
            assert_close(engine.get_global_grad_norm(), norm)
            plain.step()
            plain.zero_grad()
    assert_matches(engine.module, reference)


def train_by_name(stage, name):
    build = {
        "Adam": lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0),
        "Lamb": lambda params: deepspeed.ops.lamb.FusedLamb(params, lr=0.01),
        "Lion": lambda params: deepspeed.ops.lion.FusedLion(params, lr=0.01),
    }[name]
    train_beside_the_reference(stage, {"type": name, "params": {"lr": 0.01}}, build)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ["Adam", "Lamb", "Lion"])
def test_optimizers_that_deepspeed_would_compile(pool3, stage, name):
    pool3.run(train_by_name, stage, name)


@pytest.mark.parametrize("stage", STAGES)
def test_one_rank(pool1, stage):
    pool1.run(train_by_name, stage, "Adam")


class Experts(nn.Module):
    """Rank r uses expert r, twice, under reentrant checkpointing. The last is never used."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))

    def forward(self, step, rank):
        hidden = batch(step, rank).requires_grad_()
        for _ in range(2):
            hidden = checkpoint(self.experts[rank], hidden, use_reentrant=True)
        return hidden.square().mean()


def train_experts(stage):
    train_beside_the_reference(
        stage,
        {"type": "AdamW", "params": {"weight_decay": 0.1}},
        lambda params: torch.optim.AdamW(params, weight_decay=0.1),
        lambda model, step, rank: model(step, rank),
        Experts,
    )


@pytest.mark.parametrize("stage", STAGES)
def test_unused_parameters_are_left_alone(pool3, stage):
    pool3.run(train_experts, stage)


def train_tiny_gradients_in_fp16(stage, bare_backward, zero=()):
    """Gradients of 1e-9 exist in fp16 only while they are scaled."""
    model = nn.Linear(7, 3, bias=False)
    nn.init.ones_(model.weight)
    fp16 = {"enabled": True, "loss_scale": 2**20, "auto_cast": True}
    engine = engine_of(
        model, config_of(stage, {"type": "SGD", "params": {"lr": 1e5}}, 2, zero, fp16=fp16)
    )
    for _ in range(4):
        loss = engine(torch.ones(1, 7)).float().sum() * 1e-9
        if bare_backward:
            engine.scale(loss).backward()
        else:
            engine.backward(loss)
        engine.step()
    moved = 1 - deepspeed.utils.safe_get_full_fp32_param(model.weight)
    torch.testing.assert_close(moved, torch.full((3, 7), 2e-4), rtol=2e-3, atol=0)
    assert float(engine.get_global_grad_norm()) == pytest.approx(21**0.5 * 1e-9, rel=2e-3)
    with pytest.raises(RuntimeError, match=r"engine\.scale\(loss\)"):
        engine(torch.ones(1, 7)).sum().backward()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("bare_backward", [False, True])
def test_fp16_keeps_tiny_gradients(pool1, pool2, stage, bare_backward):
    for pool in (pool1, pool2):
        pool.run(train_tiny_gradients_in_fp16, stage, bare_backward)


@pytest.mark.parametrize("stage", [2, 3])
def test_fp16_keeps_tiny_gradients_with_offload(pool1, pool2, stage):
    for pool in (pool1, pool2):
        pool.run(train_tiny_gradients_in_fp16, stage, False, OFFLOAD)


def test_fp16_keeps_tiny_gradients_in_groups_of_one_rank(pool2):
    pool2.run(train_tiny_gradients_in_fp16, 3, False, {"mics_shard_size": 1})


def overflow_in_fp16(stage):
    fp16 = {"enabled": True, "initial_scale_power": 3, "loss_scale_window": 2}
    warm_up = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.001}}
    engine, scales = script.start(OURS, config_of(stage, fp16=fp16, scheduler=warm_up)), []

    def train():
        for step in range(7):
            before = script.masters_of(OURS, engine), engine.get_lr()
            script.loop(engine, [step], poisoned=[1, 2])
            scales.append(engine.optimizer.loss_scale)
            assert engine.optimizer.overflow == (step in (1, 2)) != engine.was_step_applied()
            if engine.optimizer.overflow:
                script.assert_same((script.masters_of(OURS, engine), engine.get_lr()), before, 0)

    messages = logged(train)
    assert scales == [8, 8, 4, 4, 4, 8, 8]
    assert (engine.global_steps, engine.skipped_steps) == (7, 2)
    assert_same_on_all_ranks(engine.parameters())
    with pytest.raises(RuntimeError, match="at its minimum"):
        script.loop(engine, range(9), poisoned=range(9))
    return messages


@pytest.mark.parametrize("stage", STAGES)
def test_an_overflow_on_one_rank_is_skipped_counted_and_logged(pool2, stage):
    first, second = pool2.run(overflow_in_fp16, stage)
    assert second == []
    assert len(first) == 2
    assert "Step 3 was skipped" in first[1]
    assert "was 8, and is now 4" in first[1]


def train_a_gan(stage):
    def pair():
        return make_model(1), nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))

    def critic_loss(generator, critic, step, rank):
        return critic(generator(batch(step, rank)).detach()).square().mean()

    def generator_loss(generator, critic, step, rank):
        return (critic(generator(batch(step, rank))) - 1).square().mean()

    engines = [engine_of(model, config_of(stage, SGD, gradient_clipping=0.2)) for model in pair()]
    models = pair()
    optimizers = [torch.optim.SGD(model.parameters(), **SGD["params"]) for model in models]
    for step in range(4):
        for index, loss in ((1, critic_loss), (0, generator_loss)):
            engines[index].zero_grad()
            engines[index].backward(loss(*engines, step, dist.get_rank()))
            engines[index].step()
            models[index].zero_grad()
            reference_backward(models, step, lambda both, *place, f=loss: f(*both, *place))
            nn.utils.clip_grad_norm_(models[index].parameters(), 0.2)
            optimizers[index].step()
    for engine, model in zip(engines, models, strict=True):
        assert_matches(engine.module, model)


@pytest.mark.parametrize("stage", STAGES)
def test_two_engines(pool3, stage):
    pool3.run(train_a_gan, stage)


def split_one_model(stage):
    model, reference = make_model(), make_model()
    config = config_of(stage, PLAIN_SGD, steps=2, gradient_clipping=0)
    engines = [engine_of(model, config, model_parameters=model[i].parameters()) for i in (0, 2)]
    engines[1].optimizer.add_param_group({"params": model[4].parameters()})
    for step in range(2):
        square_loss(model, step, dist.get_rank()).backward()
        for engine in engines:
            engine.step()
        reference_backward(reference, step)
    torch.optim.SGD(reference.parameters(), lr=0.05).step()
    assert_matches(model, reference)


@pytest.mark.parametrize("stage", STAGES)
def test_two_engines_on_one_model(pool2, stage):
    pool2.run(split_one_model, stage)


def leave_a_layer_out():
    model = make_model()
    engine = engine_of(model, config_of(0), model_parameters=model[:3].parameters())
    engine.backward(square_loss(engine, 0, dist.get_rank()))
    with pytest.warns(UserWarning, match="4.* is trainable, but in no engine's optimizer"):
        engine.step()
    assert model[4].weight.grad is None


def test_a_trainable_parameter_outside_the_optimizer_at_stage_0(pool2):
    pool2.run(leave_a_layer_out)


def share_a_loss_between_two_scales():
    weights = []
    for scales in ((8, 8), (8, 64)):
        model = make_model()
        engines = [
            engine_of(part, config_of(2, PLAIN_SGD, fp16={"enabled": True, "loss_scale": scale}))
            for part, scale in zip((model[:2], model[2:]), scales, strict=True)
        ]
        engines[0].backward(square_loss(model, 0, dist.get_rank()))
        for engine in engines:
            engine.step()
        weights.append([param.clone() for param in model.parameters()])
    assert_close(*weights)


def test_each_engine_gets_its_own_loss_scale(pool2):
    pool2.run(share_a_loss_between_two_scales)


def clip_and_penalize_by_hand(stage):
    def loss(model, step, rank):
        plain = square_loss(model, step, rank)
        [grad] = torch.autograd.grad(plain, next(model.parameters()), create_graph=True)
        return plain + grad.square().sum()

    engine = engine_of(make_model(), config_of(stage, PLAIN_SGD, steps=2, gradient_clipping=0))
    reference = make_model()
    for step in range(2):
        engine.backward(loss(engine, step, dist.get_rank()))
        if engine.is_gradient_accumulation_boundary():
            norm = nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
        engine.step()
        reference_backward(reference, step, lambda *arguments: loss(*arguments) / 2)
    assert_close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    torch.optim.SGD(reference.parameters(), lr=0.1).step()
    assert_matches(engine.module, reference)


@pytest.mark.parametrize("stage", STAGES)
def test_the_scripts_own_clipping_and_gradient_penalty(pool2, stage):
    pool2.run(clip_and_penalize_by_hand, stage)


def train_batch_norm(stage):
    engine = engine_of(nn.Sequential(nn.BatchNorm1d(7), make_model()), config_of(stage))
    for step in range(2):
        engine.backward(square_loss(engine, step, dist.get_rank()))
        engine.step()
        if dist.get_rank() == 0:
            with torch.no_grad():
                engine.eval()(own_batch(9))
            engine.train()
    assert engine.module[0].running_mean.any()
    assert_same_on_all_ranks(engine.buffers())


@pytest.mark.parametrize("stage", [2, 3])
def test_statistics_stay_equal_and_one_rank_can_evaluate_alone(pool2, stage):
    pool2.run(train_batch_norm, stage)


def keep_an_empty_group():
    model = make_model()
    groups = [
        {"params": []},
        {"params": model[0].parameters(), "lr": 0.3},
        {"params": model[2].weight},
    ]
    warm_up = {"type": "WarmupLR", "params": {"warmup_num_steps": 2}}
    engine = engine_of(model, config_of(2, SGD, scheduler=warm_up), model_parameters=groups)
    for step in range(3):
        engine.backward(square_loss(engine, step, dist.get_rank()))
        engine.step()
    assert [len(group["params"]) for group in engine.optimizer.param_groups] == [0, 2, 1]
    assert engine.get_lr() == [0.3, 0.1]


def test_each_group_warms_up_to_its_own_rate(pool2):
    pool2.run(keep_an_empty_group)


def use_the_returned_optimizer():
    model = make_model()
    built = deepspeed.ops.adam.FusedAdam(model.parameters(), lr=0.01)
    engine = engine_of(model, config_of(2, None), optimizer=built, bucket_cap_mb=1e-4)
    optimizer = engine.optimizer
    engine.backward(square_loss(engine, 0, dist.get_rank()))
    optimizer.zero_grad(set_grads_to_None=False)
    assert not optimizer.full_grad(model[0].weight).any()
    engine.backward(square_loss(engine, 0, dist.get_rank()))
    optimizer.step()
    reference = make_model()
    reference_backward(reference, 0)
    nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
    torch.optim.Adam(reference.parameters(), lr=0.01).step()
    assert_matches(model, reference)
    assert optimizer.optimizer is built
    assert built.param_groups[0] is optimizer.param_groups[0]
    report = engine.memory_report()
    assert report.sharded.state < 0.6 * report.unsharded.state


def test_the_returned_optimizer(pool2):
    pool2.run(use_the_returned_optimizer)


def set_a_master(stage, zero):
    engine = script.start(
        OURS, config_of(stage, {"type": "Adam", "params": {"lr": 0}}, 1, zero, bf16={"enabled": 1})
    )
    utils, weight, value = deepspeed.utils, engine.first.weight, torch.full((13, 7), 1.001)
    assert utils.safe_get_full_optimizer_state(weight, "exp_avg") is None
    script.loop(engine, [0])
    utils.safe_set_full_fp32_param(weight, value)
    script.loop(engine, [1])
    assert torch.equal(utils.safe_get_full_fp32_param(weight), value)
    assert torch.equal(weight, value.bfloat16())
    with pytest.raises(ValueError, match="exp_avg_sq"):
        utils.safe_get_full_optimizer_state(weight, "variance")
    with pytest.raises(ValueError, match="No engine"):
        utils.safe_set_full_fp32_param(nn.Parameter(value), value)


@pytest.mark.parametrize(("stage", "zero"), [(2, {}), (3, {}), (3, OFFLOAD)], ids=str)
def test_setting_a_master(pool3, stage, zero):
    pool3.run(set_a_master, stage, zero)


def drop_engines():
    model, reference = make_model(), make_model()
    older = engine_of(model, config_of(steps=4))
    newer = engine_of(model, config_of(steps=2))
    square_loss(newer, 0, 0).backward()
    (square_loss(reference, 0, 0) / 2).backward()
    assert_close(deepspeed.utils.safe_get_full_grad(model[0].bias), reference[0].bias.grad)
    copy.deepcopy(model)
    newer.destroy()
    square_loss(model, 0, 0).backward()
    assert_close(model[0].bias.grad, 2 * reference[0].bias.grad)
    alive = weakref.ref(older.optimizer)
    del older
    gc.collect()
    assert alive() is None


def test_an_engine_that_is_replaced_or_destroyed_lets_go(pool2):
    pool2.run(drop_engines)


def start_from_arguments(path):
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    parser.add_argument("--local_rank", type=int, default=-1)
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
    engines = []
    messages = logged(lambda: engines.append(engine_of(script.Net(), None, args=args)))
    assert args.local_rank == engines[0].local_rank == deepspeed.comm.get_local_rank()
    assert engines[0].get_batch_info() == (16, 4, 2)
    assert engines[0].optimizer.memory_report().sharded.total < 10_000
    with pytest.raises(deepspeed.DeepSpeedConfigError, match="Keep one"):
        engine_of(script.Net(), config_of(), args=args)
    return messages, logged(lambda: script.loop(engines[0], range(4)), logging.INFO)


def test_a_config_file_and_its_log_lines(pool2, tmp_path):
    (tmp_path / "ds.json").write_text("""{
        "train_batch_size": 16, "gradient_accumulation_steps": 2, "steps_per_print": 2,
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}}, "wall_clock_breakdown": false,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8},  // DeepSpeed's default
    }""")
    ([hints], [progress]), silent = pool2.run(start_from_arguments, tmp_path / "ds.json")
    assert hints.endswith(": wall_clock_breakdown, zero_optimization.reduce_bucket_size")
    assert progress == "step=2, skipped=0, lr=[0.5], mom=[0]"
    assert silent == ([], [])


def start_wrongly():
    model, rank = make_model(), dist.get_rank()
    halves = [dist.new_group([each]) for each in range(2)]
    mpu = SimpleNamespace(get_data_parallel_group=lambda: halves[rank])
    bf16 = {"bf16": {"enabled": True}}
    for config, arguments, error, message in [
        (config_of(4, **bf16), {}, deepspeed.DeepSpeedConfigError, "zero_optimization.stage = 4"),
        (config_of(2, **bf16), {"offload_parameters": True}, ValueError, "stage"),
        (config_of(3), {"module": model}, TypeError, "no argument 'module'"),
        (config_of(gradient_clipping=1 + rank, **bf16), {}, ValueError, "gradient_clipping = 2"),
        (config_of(steps=rank, **bf16), {}, ValueError, "gradient_accumulation_steps = 0"),
        (None, {}, deepspeed.DeepSpeedConfigError, "no config"),
        (config_of(), {"mpu": mpu}, NotImplementedError, "splits the model"),
        (config_of(), {"stage": 1}, TypeError, "zero_optimization.stage"),
        (config_of(), {"bucket_mb": 1}, TypeError, "bucket_cap_mb"),
        (config_of(), {"optimizer": "Adam"}, TypeError, "not str"),
    ]:
        with pytest.raises(error, match=message):
            engine_of(model, config, **arguments)
        assert model[0].weight.dtype == torch.float32
    with pytest.raises(TypeError, match=r"model\.module"):
        engine_of(nn.parallel.DistributedDataParallel(model), config_of())


def test_what_cannot_start_says_why_on_every_rank(pool2):
    pool2.run(start_wrongly)


def misuse():
    frozen = engine_of(script.Net(), config_of(2, None))
    assert frozen.optimizer is None
    with pytest.raises(RuntimeError, match="needs an optimizer"):
        frozen.backward(frozen(own_batch(0)))
    engine = engine_of(script.Net(), config_of(scheduler={"type": "ReduceLROnPlateau"}))
    with pytest.raises(TypeError, match=r"shape \[4, 13\]"):
        engine.backward(engine.first(own_batch(0)))
    with engine.no_sync(), pytest.raises(RuntimeError, match="inside no_sync"):
        engine.step()
    with pytest.raises(AttributeError, match="missing"):
        _ = engine.missing
    engine.backward(engine(own_batch(0)))
    with pytest.raises(TypeError, match="lr_kwargs"):
        engine.step()
    engine.step(lr_kwargs={"metrics": 1.0})
    assert (engine.global_steps, engine.lr_scheduler.best) == (1, 1.0)


def test_misuse_of_an_engine(pool2):
    pool2.run(misuse)


def keep_buffers_in_fp32():
    model = nn.ModuleDict({"kept": script.Net(), "cast": script.Net()})
    model._keep_in_fp32_modules_strict = ["kept"]
    engine_of(model, config_of(bf16={"enabled": True}, data_types={"buffer_dtype": "bf16"}))
    return model.kept.target.dtype, model.cast.target.dtype


def test_buffer_types(pool1):
    assert pool1.run(keep_buffers_in_fp32) == [(torch.float32, torch.bfloat16)]


def test_what_is_left_out_names_the_way_out():
    with pytest.raises(AttributeError, match=r"torch\.utils\.checkpoint"):
        _ = deepspeed.checkpointing.configure
    with deepspeed.zero.Init(enabled=False), deepspeed.zero.GatheredParameters([]):
        assert deepspeed.get_accelerator().device_name(0) == "cpu"


@pytest.mark.parametrize(
    "names",
    [
        ("RANK", "WORLD_SIZE"),
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ],
)
def test_one_of_several_ranks_never_trains_alone(monkeypatch, names):
    monkeypatch.setattr("os.environ", dict(zip(names, "12", strict=True)))
    with pytest.raises(RuntimeError, match="one of 2 ranks, but MASTER_ADDR"):
        deepspeed.init_distributed()
