"""The same script on real DeepSpeed and on the adapter."""

import math
import multiprocessing
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from shardwise.adapters.deepspeed._loss_scale import LossScaler
from tests.deepspeed_adapter import script
from tests.deepspeed_adapter.script import ADAM, OURS, REAL, SGD, assert_same, config_of

STAGES = [0, 1, 2, 3]
BF16_STEP = 2**-7
# DeepSpeed adds gradients up in bf16. With a tiny eps, Adam turns that rounding into a whole step
# wherever a gradient nearly cancels.
DAMPED_ADAM = {"type": "Adam", "params": {**ADAM["params"], "eps": 1e-3}}
SCHEDULERS = {
    "WarmupLR": {"warmup_min_lr": 0.001, "warmup_num_steps": 3},
    "WarmupDecayLR": {"total_num_steps": 7, "warmup_max_lr": 0.02, "warmup_num_steps": 2},
    "WarmupCosineLR": {"total_num_steps": 7, "warmup_num_steps": 3, "warmup_type": "linear"},
    "OneCycle": {"cycle_min_lr": 0.001, "cycle_max_lr": 0.02, "cycle_first_step_size": 3},
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", [ADAM, SGD], ids=["adam", "sgd"])
@pytest.mark.parametrize(("steps", "limit"), [(1, 0), (3, 0.3)])
def test_accumulation_and_clipping(compare, stage, optimizer, steps, limit):
    result = compare(script.train, config_of(stage, optimizer, steps, gradient_clipping=limit), 10)
    assert result["history"][-1]["counters"] == [10 // steps, 10, 0]
    assert result["history"][-1]["norm"] > limit


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(compare, stage, name):
    config = config_of(stage, steps=2, scheduler={"type": name, "params": SCHEDULERS[name]})
    result = compare(script.train, config, 18)
    assert len({entry["rates"][0] for entry in result["history"]}) >= 3


def test_a_torch_scheduler_by_name(real, pool2):
    """DeepSpeed can build one only at stage 0."""
    scheduler = {"type": "StepLR", "params": {"step_size": 2, "gamma": 0.5}}
    theirs = real.run(script.train, REAL, config_of(0, scheduler=scheduler))
    assert_same(pool2.run(script.train, OURS, config_of(2, scheduler=scheduler)), theirs)


@pytest.mark.parametrize(
    "optimizer",
    [
        {"type": "adam", "params": {"torch_adam": True}},
        {"type": "Adam", "params": {"torch_adam": True, "adam_w_mode": False, "weight_decay": 0.1}},
        {"type": "AdamW", "params": {"torch_adam": True, "betas": [0.8, 0.9], "eps": 1e-3}},
        {"type": "Adagrad", "params": {"lr": 0.05}},
        {"type": "RMSprop", "params": {"lr": 0.003, "momentum": 0.5}},
    ],
    ids=lambda optimizer: optimizer["type"],
)
def test_optimizers_by_name(compare, optimizer):
    compare(script.train, config_of(2, optimizer))


def all_parameters(model):
    return model.parameters()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("ns_method", ["gram", "standard"])
def test_muon(real, pool2, stage, ns_method):
    """Only the weights: under ZeRO, DeepSpeed reports the norm of Muon's update."""
    options = {"lr": 0.02, "weight_decay": 0.1, "ns_method": ns_method, "torch_adam": True}
    muon = {"type": "Muon", "params": options}
    config = config_of(stage, muon, zero={"reduce_scatter": stage < 3}, gradient_clipping=0)
    theirs = real.run(script.train, REAL, config, groups=all_parameters)
    ours = pool2.run(script.train, OURS, config, groups=all_parameters)
    assert_same(ours[1]["weights"], theirs[1]["weights"])


def train_in_bf16(package, config):
    engine = script.start(package, config)
    history = script.loop(engine, range(12))
    assert {param.dtype for param in engine.parameters()} == {torch.bfloat16}
    assert engine.target.dtype == torch.float32
    return {"history": history, "weights": script.weights_of(engine)}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("optimizer", [DAMPED_ADAM, SGD], ids=["adam", "sgd"])
def test_bf16(real, pool2, stage, optimizer):
    """At stage 0 DeepSpeed first makes an update from zero gradients, so stage 1 stands for it."""
    bf16 = {"optimizer": optimizer, "steps": 2, "bf16": {"enabled": True}}
    theirs = real.run(train_in_bf16, REAL, config_of(max(stage, 1), **bf16))
    ours = pool2.run(train_in_bf16, OURS, config_of(stage, **bf16))
    assert_same(ours, theirs, BF16_STEP)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_bare_backward_is_divided_too(compare, stage):
    compare(script.train, config_of(stage, SGD, steps=2, gradient_clipping=0), bare_backward=True)


@pytest.mark.parametrize("stage", STAGES)
def test_summed_gradients(real, pool2, stage):
    """DeepSpeed refuses them at stage 3."""
    slow = {"type": "SGD", "params": {"lr": 0.01}}
    summed = {"optimizer": slow, "gradient_allreduce_op": "sum", "gradient_clipping": 0}
    theirs = real.run(script.train, REAL, config_of(min(stage, 2), **summed))
    assert_same(pool2.run(script.train, OURS, config_of(stage, **summed)), theirs)


@pytest.mark.parametrize("stage", [1, 2])
def test_a_step_that_overflows_is_skipped(compare, stage):
    warm_up = {"type": "WarmupLR", "params": {"warmup_num_steps": 6}}
    result = compare(script.train, config_of(stage, steps=2, scheduler=warm_up), poisoned=[2])
    assert result["history"][3]["norm"] == math.inf
    assert result["history"][-1]["counters"] == [4, 8, 1]


def set_boundaries(package, config):
    engine, history = script.start(package, config), []
    for step, is_boundary in enumerate([False, False, True, True, False, True]):
        engine.set_gradient_accumulation_boundary(is_boundary)
        history += script.loop(engine, [step])
    return history, script.weights_of(engine)


def step_when_it_likes(package, config):
    engine, history = script.start(package, {**config, "managed_gradient_accumulation": False}), []
    for count in (3, 1, 2):
        for step in range(count):
            engine.backward(engine(script.own_batch(step + 10 * count)), scale_wrt_gas=count != 1)
        engine.step()
        history.append(script.observe(engine))
    return history, script.weights_of(engine)


def grow_the_batch(package, config):
    engine = script.start(package, config)
    history = script.loop(engine, range(6))
    engine.set_train_batch_size(24)
    history += script.loop(engine, range(6, 12))
    return history, engine.gradient_accumulation_steps(), script.weights_of(engine)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("function", [set_boundaries, step_when_it_likes, grow_the_batch])
def test_other_ways_to_accumulate(compare, stage, function):
    compare(function, config_of(stage, SGD, steps=2))


def accumulate_without_sync(package, config):
    engine = script.start(package, config)
    for step in range(0, 6, 2):
        with engine.no_sync():
            engine.backward(engine(script.own_batch(step)))
        script.loop(engine, [step + 1])
    return script.observe(engine), script.weights_of(engine)


@pytest.mark.parametrize("stage", [0, 1])
def test_no_sync(compare, stage):
    compare(accumulate_without_sync, config_of(stage, SGD))


def edit_plain_gradients(package):
    engine, seen = script.start(package, config_of(0, SGD, steps=2)), []
    for step in range(6):
        engine.backward(engine(script.own_batch(step)))
        seen.append(engine.first.weight.grad.numpy().tolist())
        if engine.is_gradient_accumulation_boundary():
            engine.first.weight.grad[2:5] = 0
            engine.lm_head.bias.grad = engine.lm_head.bias.grad.sign()
        engine.step()
    return seen, script.weights_of(engine)


def test_stage_0_has_ordinary_gradients(compare):
    compare(edit_plain_gradients)


def bring_own_objects(package, stage, as_functions):
    model = script.Net()
    optimizer = partial(torch.optim.AdamW, lr=0.02)
    scheduler = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.8**step)
    if not as_functions:
        optimizer = optimizer(script.two_groups(model))
        scheduler = scheduler(optimizer)
    ignored = {"type": "WarmupLR", "params": {}}
    engine, returned, loader, returned_scheduler = script.load(package).initialize(
        model=model,
        optimizer=optimizer,
        lr_scheduler=scheduler,
        config=config_of(stage, SGD, scheduler=ignored),
    )
    assert (returned, loader, returned_scheduler) == (engine.optimizer, None, engine.lr_scheduler)
    return (
        script.loop(engine, range(5)),
        returned_scheduler.get_last_lr(),
        script.weights_of(engine),
    )


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("as_functions", [False, True])
def test_the_scripts_optimizer_and_scheduler_win(compare, stage, as_functions):
    compare(bring_own_objects, stage, as_functions)


def read_batches(package, drop_last):
    multiprocessing.set_start_method("fork", force=True)  # a fork server would outlive the rank
    engine, _, loader, _ = script.load(package).initialize(
        model=script.Net(),
        training_data=TensorDataset(torch.arange(21)),
        config=config_of(dataloader_drop_last=drop_last),
    )
    assert loader is engine.training_dataloader
    repeated = script.load(package, "utils").RepeatingLoader(loader)
    return len(loader), [next(repeated)[0].tolist() for _ in range(4)], [b[0] for b in loader]


@pytest.mark.parametrize(("drop_last", "length"), [(False, 3), (True, 2)])
def test_training_data(compare, drop_last, length):
    assert compare(read_batches, drop_last)[0] == length


def use_full_tensors(package, stage):
    utils, engine = script.load(package, "utils"), script.start(package, config_of(stage))
    weight, bias, seen = engine.first.weight, engine.lm_head.bias, []
    assert utils.safe_get_full_fp32_param(nn.Parameter(torch.ones(2))) is None
    for step in range(3):
        engine.backward(engine(script.own_batch(step)))
        seen.append(utils.safe_get_full_grad(weight).clone())
        utils.safe_set_full_grad(bias, torch.tensor([0.1, -0.2, 0.3]))
        engine.step()
        seen.append(utils.safe_get_full_optimizer_state(weight, "exp_avg"))
        utils.safe_set_full_optimizer_state(weight, seen[-1] * 2, "exp_avg")
        seen.append(utils.safe_get_full_fp32_param(weight))
    return seen, script.weights_of(engine)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_full_tensors(real, pool2, stage):
    """At stage 3, DeepSpeed's setters fail on a size that the ranks do not divide."""
    theirs = real.run(use_full_tensors, REAL, min(stage, 2))
    assert_same(pool2.run(use_full_tensors, OURS, stage), theirs)


def ask_getters(package, config):
    engine = script.start(package, config)
    names = """
        train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps
        gradient_clipping zero_optimization zero_optimization_stage fp16_enabled bfloat16_enabled
        zero_optimization_partition_gradients zero_optimization_partition_weights optimizer_name
        scheduler_name get_data_types steps_per_print dynamic_loss_scale get_lr get_mom
        zero_cpu_offload zero_gather_16bit_weights_on_model_save
    """.split()  # noqa: SIM905
    attributes = ["global_rank", "world_size", "dp_world_size", "device", "training"]
    return (
        {name: getattr(engine, name)() for name in names},
        {name: getattr(engine, name) for name in attributes},
        list(engine.state_dict()),
    )


@pytest.mark.parametrize(
    "config",
    [
        config_of(1, SGD, steps=3),
        config_of(2, bf16={"enabled": True}, steps_per_print=5),
        config_of(3, zero={"stage3_gather_fp16_weights_on_model_save": True}),
    ],
    ids=["sgd", "bf16", "stage 3"],
)
def test_getters(compare, config):
    compare(ask_getters, config)


def test_torch_autocast(compare):
    config = config_of(1, SGD, torch_autocast={"enabled": True, "dtype": "bfloat16"})
    result = compare(script.train, config, tolerance=BF16_STEP)
    assert result["weights"]["first.weight"].dtype == torch.float32


def run_schedule(package, name, options):
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (0.1, 0.02)]
    optimizer = torch.optim.Adam(groups)
    scheduler = getattr(script.load(package, "runtime.lr_schedules"), name)(optimizer, **options)
    getters = [each for each in dir(scheduler) if each.startswith("get_") or each == "state_dict"]
    seen = []
    for iteration in [*[None] * 30, 3, -1, None, None]:
        # DeepSpeed's get_last_lr may refuse to answer before the first step.
        asked = [each for each in getters if seen or each != "get_last_lr"]
        seen.append({each: getattr(scheduler, each)() for each in asked})
        seen.append([(each["lr"], each["betas"]) for each in optimizer.param_groups])
        scheduler.step(iteration)
    return seen


CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": 0.5, "cycle_first_step_size": 7}
DECAY = {"decay_step_size": 3, "decay_lr_rate": 0.5, "decay_mom_rate": 0.001}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_num_steps": 1, "warmup_max_lr": 0.3}),
        ("WarmupLR", {"warmup_min_lr": [0.01, 0.001], "warmup_num_steps": 9}),
        ("WarmupDecayLR", {"total_num_steps": 20, "warmup_num_steps": 6, "warmup_type": "linear"}),
        ("WarmupDecayLR", {"total_num_steps": 6, "warmup_num_steps": 6, "warmup_min_lr": 1e-4}),
        ("WarmupCosineLR", {"total_num_steps": 20, "warmup_num_steps": 6}),
        ("WarmupCosineLR", {"total_num_steps": 20, "warmup_num_steps": 6, "warmup_min_ratio": 0.2}),
        ("OneCycle", CYCLE),
        ("OneCycle", {**CYCLE, **DECAY, "cycle_second_step_size": 4}),
        ("OneCycle", {**CYCLE, "cycle_first_stair_count": 3, "cycle_second_stair_count": 2}),
        ("OneCycle", {**CYCLE, **DECAY, "cycle_momentum": False}),
        ("OneCycle", {**CYCLE, "cycle_momentum": False, "cycle_min_mom": None}),
        ("OneCycle", {**CYCLE, "cycle_second_step_size": 0, "cycle_max_mom": [0.95, 0.85]}),
        ("OneCycle", {**CYCLE, **DECAY, "last_batch_iteration": 5}),
        ("WarmupLR", {"warmup_num_steps": 9, "last_batch_iteration": 5}),
        ("WarmupCosineLR", {"total_num_steps": 1020, "last_batch_iteration": 995}),
        ("LRRangeTest", {"lr_range_test_min_lr": [0.1, 0.2], "last_batch_iteration": 5}),
        ("LRRangeTest", {"lr_range_test_step_size": 4}),
        ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
    ],
)
def test_schedules_rate_for_rate(compare, name, options):
    compare(run_schedule, name, options, tolerance=1e-12)


def scales_of_deepspeed(options, overflows):
    scaler = script.load(REAL, "runtime.fp16.loss_scaler").DynamicLossScaler(
        init_scale=2.0**30, raise_error_at_min_scale=True, **options
    )
    return [scaler.update_scale(overflow) or scaler.cur_scale for overflow in overflows]


@pytest.mark.parametrize(("hysteresis", "consecutive"), [(1, False), (3, False), (2, True)])
def test_the_dynamic_loss_scale(real, hysteresis, consecutive):
    overflows = (torch.rand(200, generator=torch.Generator().manual_seed(0)) < 0.15).tolist()
    options = {
        "scale_window": 4,
        "min_scale": 1.0,
        "delayed_shift": hysteresis,
        "consecutive_hysteresis": consecutive,
    }
    scaler = LossScaler(2.0**30, dynamic=True, cur_hysteresis=hysteresis, **options)
    ours = [scaler.update_scale(overflow) or scaler.cur_scale for overflow in overflows]
    assert ours == real.run(scales_of_deepspeed, options, overflows)[0]
    assert len(set(ours)) > 3
