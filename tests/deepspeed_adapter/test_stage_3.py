"""What only stage 3 has: `zero`, the local functions, gathered saves, and no optimizer."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from shardwise.adapters import deepspeed
from shardwise.integration import Controls, is_sharded
from tests.accelerator.support import device
from tests.deepspeed_adapter import script
from tests.deepspeed_adapter.script import OFFLOAD, OURS, SGD, assert_same, config_of, own_batch
from tests.deepspeed_adapter.test_engine import engine_of, logged
from tests.support.pool import Pool
from tests.support.reference import (
    assert_close,
    assert_matches,
    make_model,
    reference_backward,
    square_loss,
)

BF16 = {"bf16": {"enabled": True}}
GATHER = {"stage3_gather_16bit_weights_on_model_save": True}


def train_beside_adamw(engine, steps=3):
    reference = make_model().to(engine.device)
    plain = torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0.1)
    for step in range(steps):
        engine.backward(square_loss(engine, step, dist.get_rank()))
        engine.step()
        reference_backward(reference, step)
        nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        plain.step()
        plain.zero_grad()
    assert_matches(engine.module, reference)


def train_with(stage, zero, **more):
    engine = engine_of(make_model(dist.get_rank()), config_of(stage, zero=zero, **more))
    train_beside_adamw(engine)
    return engine.memory_report(), Controls(engine.optimizer).options.shard_group_size


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_offload(pool1, pool3, stage):
    for pool in (pool1, pool3):
        report, _ = pool.run(train_with, stage, OFFLOAD)[0]
        assert report.host.state > 10 * report.sharded.state
        assert (report.host.parameters > 0) == (stage == 3)
        assert (report.host.gradients > 0) == (stage > 0 and pool is pool3)


def accumulate_and_overflow(stage):
    def run(**ours):
        fp16 = {"enabled": True, "initial_scale_power": 8}
        config = config_of(stage, steps=2, zero=OFFLOAD, fp16=fp16, shardwise=ours)
        return script.train(OURS, config, steps=6, poisoned=[2])

    assert_same(offloaded := run(), run(offload_gradients=False))
    assert offloaded["history"][-1]["counters"] == [3, 6, 1]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_offloaded_gradients_accumulate_and_overflow_as_others_do(pool2, stage):
    pool2.run(accumulate_and_overflow, stage)


def keep_blocks():
    config = config_of(3, shardwise={"reshard_after_forward": False, "offload_gradients": True})
    # Only `initialize` sees the config, or only `Init` does, or both.
    for of_init, of_engine in ((config_of(3), config), (config, config_of(3)), (config, config)):
        with deepspeed.zero.Init(config_dict_or_path=of_init):
            model = make_model(dist.get_rank())
        engine = engine_of(model, of_engine)
        train_beside_adamw(engine)
        report = engine.memory_report()
        assert not Controls(engine.optimizer).options.reshard_after_forward
        assert report.sharded.parameters > report.unsharded.parameters
        assert (report.host.gradients > 0) == (of_engine is config)


def test_the_shardwise_block_keeps_blocks_and_offloads_gradients(pool2):
    pool2.run(keep_blocks)


def train_on_a_mesh():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    engine = engine_of(make_model(dist.get_rank()), config_of(3), process_group=mesh)
    train_beside_adamw(engine)
    return engine.memory_report(), None


def test_hybrid_sharding(pool4):
    everywhere, _ = pool4.run(train_with, 3, {"zero_hpz_partition_size": 2})[0]
    for report, _ in (
        pool4.run(train_with, 3, {"mics_shard_size": 2})[0],
        pool4.run(train_with, 2, {}, shardwise={"shard_group_size": 2})[0],
        pool4.run(train_on_a_mesh)[0],
    ):
        assert 0.4 < report.sharded.state / report.unsharded.state < 0.7
        assert everywhere.sharded.state < 0.7 * report.sharded.state


class Odd(script.Net):
    """Made in each of the ways that `Init` treats differently."""

    def __init__(self, seed):
        super().__init__(seed)
        self.stated = nn.Linear(3, 4, dtype=torch.float32)
        self.drawn = nn.Parameter(torch.rand(4, 3))
        self.normal = nn.Parameter(torch.randn(40, 3))
        self.register_buffer("rates", 100 ** (torch.arange(8) / 8))
        self.register_buffer("wide", torch.ones(2, dtype=torch.float32))
        self.apply(self.widen)

    def widen(self, module):
        if module is self.first:
            nn.init.uniform_(module.weight, -2, 2)


def build_under_init(package, overrides=("dtype", "device"), **arguments):
    zero = script.load(package).zero
    overrides = [zero.DeepSpeedTensorOverride[name] for name in overrides]
    with zero.Init(tensor_overrides=overrides, **arguments), zero.Init(dtype=torch.float32):
        model = Odd(dist.get_rank())
    assert torch.zeros(1).dtype == nn.Linear(2, 2).weight.dtype == torch.float32
    assert package != OURS or all(is_sharded(p) for p in model.parameters() if p.dim() > 1)
    with zero.GatheredParameters(model.parameters()):
        return {name: value.clone() for name, value in model.state_dict().items()}


@pytest.mark.parametrize(
    ("arguments", "dtype"),
    [
        ({"dtype": torch.half}, torch.half),
        ({"config_dict_or_path": config_of(3)}, torch.float32),
        ({"config": config_of(3, **BF16)}, torch.bfloat16),
        ({"dtype": torch.bfloat16, "overrides": ["device"]}, torch.float32),
    ],
    ids=["dtype", "config", "bf16", "no override"],
)
def test_init_builds_deepspeeds_model_to_the_bit(compare, arguments, dtype):
    state = compare(build_under_init, tolerance=0, **arguments)
    assert {state[name].dtype for name in ("first.weight", "drawn", "target")} == {dtype}
    assert state["rates"].dtype == torch.float32


def train_from_init(package, config):
    with script.load(package).zero.Init(config_dict_or_path=config):
        model = script.Net(dist.get_rank())
    engine = script.load(package).initialize(model=model, config=config)[0]
    return script.loop(engine, range(4)), script.weights_of(engine)


def test_training_a_model_from_init(compare):
    compare(train_from_init, config_of(3, steps=2))


def start_in_other_ways():
    Init, rank = deepspeed.zero.Init, dist.get_rank()
    model = make_model(rank)
    assert Init(module=model, remote_device="cpu").module is model
    assert is_sharded(model[0].weight)
    assert_matches(model, make_model())
    train_beside_adamw(engine_of(model, config_of(3)))

    # Hugging Face passes a config before it has filled it in.
    unfilled = {"train_batch_size": "auto", "zero_optimization": {"stage": 3, **OFFLOAD}}
    with Init(config_dict_or_path=unfilled):
        engine = engine_of(make_model(rank), config_of(3, zero=OFFLOAD))
    train_beside_adamw(engine)

    with Init(dtype=torch.float32):
        model = make_model(rank)
    train_beside_adamw(engine_of(model, config_of(2)))
    assert not is_sharded(model[0].weight)

    with Init():
        model = make_model()
        assert model[0].weight.dtype == torch.half
        engine = engine_of(model, config_of(3, **BF16))
    engine.backward(square_loss(engine, 0, rank))
    engine.step()
    assert model[0].weight.dtype == torch.bfloat16 and is_sharded(model[0].weight)

    older = make_model()
    with Init():
        both = nn.Sequential(older, nn.Linear(3, 3))
    assert (both[0][0].weight.dtype, both[1].weight.dtype) == (torch.float32, torch.half)

    with pytest.raises(KeyError), Init():
        raise KeyError
    assert not is_sharded(nn.Linear(2, 2).weight)
    assert torch.zeros(1).dtype == torch.float32


def test_other_ways_to_use_init(pool3):
    pool3.run(start_in_other_ways)


def train_on_a_device():
    """Its group, like NCCL's, takes no tensor on the CPU."""
    for under_init, zero in ((True, {}), (True, OFFLOAD), (False, {}), (False, OFFLOAD)):
        config = config_of(3, zero=zero)
        with mock.patch.object(deepspeed._placement, "local_device", lambda index=None: device()):
            with deepspeed.zero.Init(config_dict_or_path=config, enabled=under_init):
                model = make_model()
                model.register_parameter("drawn", nn.Parameter(torch.rand(3, 3).cpu(), False))
                model.register_buffer("counts", torch.arange(3))
            places = {tensor.device for tensor in model.state_dict(keep_vars=True).values()}
            assert places == {device() if under_init else torch.device("cpu")}
            engine = engine_of(model, config)
        assert {tensor.device for tensor in (*model.parameters(), model.counts)} == {device()}
        del model.drawn, model.counts
        with deepspeed.zero.GatheredParameters(model.parameters(), modifier_rank=1):
            if dist.get_rank() == 1:
                model.load_state_dict(make_model().state_dict())
        train_beside_adamw(engine)
        state = engine._zero3_consolidated_16bit_state_dict() or {}
        assert [tensor.is_cpu for tensor in state.values()] == [True] * 6 * (dist.get_rank() == 0)


@pytest.mark.parametrize("backend", ["simccl", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_a_model_reaches_the_device_as_shards(backend):
    with Pool(2, backend) as pool:
        pool.run(train_on_a_device)


def refuse_init():
    nvme = config_of(3, zero={"offload_param": {"device": "nvme"}})
    for arguments, error, message in [
        ({"remote_device": "nvme"}, NotImplementedError, "NVMe"),
        ({"config_dict_or_path": nvme}, deepspeed.DeepSpeedConfigError, "NVMe"),
        ({"remote_device": "disk"}, ValueError, "remote_device"),
        ({"zero_quantized_weights": True}, NotImplementedError, "Quantized"),
        ({"dtype": torch.int8}, ValueError, "dtype"),
        ({"dtyp": torch.half}, TypeError, "dtyp"),
    ]:
        with pytest.raises(error, match=message):
            deepspeed.zero.Init(**arguments)


def test_what_init_refuses(pool1):
    pool1.run(refuse_init)


class KeepsItsHead(script.Net):
    _keep_in_fp32_modules_strict = ("lm_head",)


def types_of_parameters(package, stage, under_init):
    config = config_of(stage, **BF16)
    with script.load(package).zero.Init(config_dict_or_path=config, enabled=under_init):
        model = KeepsItsHead()
    before = model.lm_head.weight.dtype
    script.load(package).initialize(model=model, config=config)
    return before, model.lm_head.weight.dtype, model.first.weight.dtype


@pytest.mark.parametrize(("stage", "under_init"), [(2, False), (3, False), (3, True)])
def test_only_stage_3_keeps_parameters_in_fp32(compare, stage, under_init):
    _, kept, other = compare(types_of_parameters, stage, under_init)
    assert (kept, other) == (torch.float32 if stage == 3 else torch.bfloat16, torch.bfloat16)


def edit_on_one_rank(package, stage):
    zero, engine = script.load(package).zero, script.start(package, config_of(stage))
    plain = torch.zeros(2)
    for given in ([engine.first.weight, plain, engine.first.weight], engine.lm_head.bias):
        with zero.GatheredParameters(given, modifier_rank=1, fwd_module=engine.middle):
            if dist.get_rank() == 1:
                for tensor in given if isinstance(given, list) else [given]:
                    tensor.data.add_(1)
    with zero.GatheredParameters(None, modifier_rank=0, enabled=False):
        pass
    return script.weights_of(engine), plain


@pytest.mark.parametrize("stage", [2, 3])
def test_a_modifier_ranks_writes_reach_all_ranks_only_at_stage_3(compare, stage):
    assert not compare(edit_on_one_rank, stage)[1].any()


def edit_in_bf16():
    engine = script.start(OURS, config_of(3, {"type": "SGD", "params": {"lr": 0.01}}, **BF16))
    script.loop(engine, range(2))
    before = script.masters_of(OURS, engine)
    with deepspeed.zero.GatheredParameters(engine.parameters(), modifier_rank=0):
        if dist.get_rank() == 0:
            engine.middle.weight.data.fill_(0.25)
    engine.optimizer.param_groups[0]["lr"] = engine.optimizer.param_groups[1]["lr"] = 0
    script.loop(engine, [2])
    expected = before | {"middle.weight": torch.full((5, 5), 0.25)}
    assert_same(script.masters_of(OURS, engine), expected, 0)


def test_an_edit_reaches_the_master_and_leaves_the_other_masters_alone(pool3):
    pool3.run(edit_in_bf16)


def use_local_parts(package):
    utils, engine = script.load(package, "utils"), script.start(package, config_of(3))
    weight, bias, seen = engine.first.weight, engine.lm_head.bias, []
    for step in range(2):
        engine.backward(engine(own_batch(step)))
        seen += [utils.safe_get_local_grad(each).clone() for each in (weight, bias)]
        utils.safe_set_local_grad(bias, seen[-1] * (2 + dist.get_rank()))
        engine.step()
        seen.append(utils.safe_get_local_optimizer_state(weight, "exp_avg").clone())
        utils.safe_set_local_optimizer_state(weight, seen[-1] * 2, "exp_avg")
    seen.append(utils.safe_get_local_fp32_param(weight).clone())
    utils.safe_set_local_fp32_param(weight, seen[-1] * (2 + dist.get_rank()))
    return seen, script.masters_of(package, engine)


def test_local_parts(compare):
    assert compare(use_local_parts)[0][0].shape == (46,)


def add_decay_to_the_gradients():
    """DeepSpeed's own function fails on a size that the ranks do not divide."""
    plain_sgd, reference = {"type": "SGD", "params": {"lr": 0.1}}, make_model()
    engine = engine_of(make_model(), config_of(3, plain_sgd, gradient_clipping=0))
    engine.backward(square_loss(engine, 0, dist.get_rank()))
    deepspeed.utils.safe_update_full_grad_vectorized(engine.parameters(), lambda g, p: g + p / 2)
    engine.step()
    reference_backward(reference, 0)
    torch.optim.SGD(reference.parameters(), lr=0.1, weight_decay=0.5).step()
    assert_matches(engine.module, reference)


def test_a_vectorized_update_of_the_gradients(pool2):
    pool2.run(add_decay_to_the_gradients)


def misuse_local_parts():
    utils = deepspeed.utils
    engine = script.start(OURS, config_of(3))
    with pytest.raises(ValueError, match=r"46 elements, but the ranks passed \[46, 45\]"):
        utils.safe_set_local_fp32_param(engine.first.weight, torch.ones(46 - dist.get_rank()))
    engine = script.start(OURS, config_of(2))
    with pytest.raises(ValueError, match="need stage 3"):
        utils.safe_get_local_fp32_param(engine.first.weight)
    with pytest.raises(ValueError, match="Only stage 3"):
        engine._zero3_consolidated_16bit_state_dict()


def test_misuse_of_stage_3s_functions(pool2):
    pool2.run(misuse_local_parts)


def save_gathered(package, folder):
    folder /= package
    engine = script.start(package, config_of(3))
    assert engine.save_16bit_model(folder) is False and not folder.exists()
    dist.barrier()
    engine = script.start(package, config_of(3, zero=GATHER))
    script.loop(engine, range(2))
    assert engine.save_16bit_model(folder) is True
    lean = engine._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters=True)
    assert lean is None or lean["again.weight"].data_ptr() == lean["middle.weight"].data_ptr()
    dist.barrier()
    return lean, torch.load(folder / "pytorch_model.bin", weights_only=True)


def test_save_16bit_model(compare, tmp_path):
    lean, saved = compare(save_gathered, tmp_path)
    assert saved.keys() - lean.keys() == {"frozen.weight", "frozen.bias"}
    script.Net().load_state_dict(saved)


def save_from_one_rank(folder):
    engine = script.start(OURS, config_of(3))
    messages = logged(lambda: engine.save_16bit_model(folder))
    engine = script.start(OURS, config_of(3, zero=GATHER))
    if dist.get_rank() == 0:
        assert "stage3_gather_16bit_weights_on_model_save" in messages[0]
        engine.save_16bit_model(folder)
        lean = engine.module_state_dict(exclude_frozen_parameters=True)
        assert_same(lean, {k: v for k, v in script.Net().state_dict().items() if k in lean}, 0)
        assert "first.weight" in lean and "frozen.weight" not in lean
    dist.barrier()


def test_rank_0_can_save_alone(pool2, tmp_path):
    pool2.run(save_from_one_rank, tmp_path)
    assert_same(torch.load(tmp_path / "pytorch_model.bin"), script.Net().state_dict(), 0)


def evaluate(package, zero=()):
    model = script.Net(dist.get_rank())
    engine = script.load(package).initialize(model=model, config=config_of(3, None, zero=zero))[0]
    assert package != OURS or is_sharded(model.first.weight)
    engine.eval()
    with torch.no_grad():
        return engine(own_batch(0))


def test_stage_3_with_no_optimizer(compare, pool1, pool2):
    loss = compare(evaluate)
    for pool in (pool1, pool2):
        assert_close(pool.run(evaluate, OURS, OFFLOAD)[0], loss)


def evaluate_train_and_destroy():
    model = make_model(dist.get_rank())
    engine_of(model, config_of(3, None))
    engine = engine_of(model, config_of(3))
    train_beside_adamw(engine)
    before = script.weights_of(engine)
    with pytest.raises(RuntimeError, match=r"destroy\(\) first"):
        engine_of(model, config_of(2))
    engine.destroy()
    assert is_sharded(model[0].weight)
    assert_same(script.weights_of(engine_of(model, config_of(3, SGD))), before, 0)


def test_a_model_stays_sharded_from_one_engine_to_the_next(pool3):
    pool3.run(evaluate_train_and_destroy)


def mark_leaves(package):
    module, model = script.load(package), nn.Sequential(script.Net(), nn.Tanh())
    utils, names = module.utils, {each: name for name, each in model.named_modules()}
    results = [
        utils.set_z3_leaf_modules(model, [nn.Linear, "Net"]),
        utils.unset_z3_leaf_modules(model, ["torch.nn.modules.linear.Linear"]),
        utils.set_z3_leaf_modules(model, ["Experts"], raise_if_not_found=False),
    ]
    by_name, unnamed = utils.set_z3_leaf_modules_by_name(model, ["1", "first"], True, False)
    by_suffix, unmatched = utils.set_z3_leaf_modules_by_suffix(model, ["head", "d", "x"], 1, False)
    results += [by_name, by_suffix, utils.get_z3_leaf_modules(model)]
    for mark in ("", "_by_name", "_by_suffix"):
        with pytest.raises(ValueError, match="No modules"):
            getattr(utils, f"set_z3_leaf_modules{mark}")(model, ["Experts"])
    module.zero.register_external_parameter(model, model[0].first.weight)
    with pytest.raises(RuntimeError, match=r"torch\.nn\.Parameter"):
        module.zero.register_external_parameter(model, torch.ones(1))
    return [[names[each] for each in found] for found in results], unnamed, unmatched


def test_leaves_and_external_parameters_are_checked_as_deepspeed_does(compare):
    assert compare(mark_leaves)[0][-1] == ["0", "0.lm_head", "1"]
