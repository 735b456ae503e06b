"""`DeepSpeedStrategy` and `FSDPStrategy` as a program finds them under `shardwise run`."""

import copy
import importlib
import inspect
import pickle
import sys
import types
from functools import partial
from pathlib import Path

import jsonargparse
import lightning
import pytest
import torch
from torch import nn
from torch.distributed import fsdp

from shardwise import ShardedOptimizer
from shardwise.adapters._lightning._stand_in import take_over
from shardwise.adapters.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from shardwise.adapters.deepspeed.utils import safe_get_full_grad
from shardwise.adapters.lightning.unified import ShardedStrategy
from shardwise.integration import is_sharded
from tests.lightning_adapter.stand_ins import (
    BOTH,
    crossed_groups,
    of_fabric,
    of_trainer,
    set_up,
    standing_in,
    train,
)
from tests.lightning_adapter.support import (
    Net,
    adamw,
    assert_holds_a_share,
    fit,
    loader,
    make_fabric,
    make_trainer,
    outcome,
    sgd,
)
from tests.support import forks, launch
from tests.support.pool import Pool
from tests.support.reference import assert_close, batch, make_model, this_rank

PACKAGES = ["lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"]
STAGES = {
    "deepspeed": 2,
    "deepspeed_stage_1": 2,
    "deepspeed_stage_2": 2,
    "deepspeed_stage_2_offload": 2,
    "deepspeed_stage_3": 3,
    "deepspeed_stage_3_offload": 3,
    "fsdp": 3,
    "fsdp_cpu_offload": 3,
}


@pytest.fixture(scope="module")
def run():
    with Pool(2, server=forks.LIGHTNING) as pool:
        yield partial(pool.run, standing_in)


def _classes(package):
    strategies = importlib.import_module(f"{package}.strategies")
    registry = vars(strategies).get("StrategyRegistry") or strategies.STRATEGY_REGISTRY
    for name, module in (("DeepSpeedStrategy", "deepspeed"), ("FSDPStrategy", "fsdp")):
        kind = getattr(strategies, name)
        assert kind is getattr(getattr(strategies, module), name)
        assert not hasattr(kind.original, "original")  # though each call here takes over again
        assert inspect.signature(kind) == inspect.signature(kind.original)
        assert type(pickle.loads(pickle.dumps(kind()))) is kind
    assert strategies.DeepSpeedStrategy(None, True, 3).stage == 3
    for name, stage in STAGES.items():
        strategy = registry.get(name)
        assert (strategy.stage, strategy._options.offload_optimizer) == (stage, "offload" in name)
    with pytest.raises(ValueError, match=r"stage_3_offload_nvme.*'deepspeed_stage_3_offload'"):
        registry.get("deepspeed_stage_3_offload_nvme")
    with pytest.raises(ValueError, match="NVMe"):
        strategies.DeepSpeedStrategy(offload_optimizer=True, offload_optimizer_device="nvme")
    assert strategies.FSDPStrategy().sharded_checkpoint == ("fabric" in package)

    class Own(strategies.DeepSpeedStrategy):
        def __init__(self, size):
            super().__init__(stage=3, reduce_bucket_size=size)

    class Deep(strategies.FSDPStrategy):
        def _get_process_group_backend(self):
            return "gloo"

    assert Own(5).config["zero_optimization"]["reduce_bucket_size"] == 5 and Own(5).zero_stage_3
    assert Deep().sharding_strategy is fsdp.ShardingStrategy.FULL_SHARD
    Own._load_config = print
    with pytest.raises(TypeError, match="Own overrides _load_config"):
        Own(5)


@pytest.mark.parametrize("package", PACKAGES)
def test_the_classes_and_names(run, package):
    run(_classes, package)


def _from_yaml():
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_argument("--strategy", type=lightning.pytorch.strategies.Strategy)
    for name, arguments in {
        "DeepSpeedStrategy": {"stage": 3, "allgather_bucket_size": 5},
        "FSDPStrategy": {"activation_checkpointing_policy": ["torch.nn.Linear"]},
    }.items():
        path = f"lightning.pytorch.strategies.{name}"
        parsed = parser.parse_object({"strategy": {"class_path": path, "init_args": arguments}})
        strategy = parser.instantiate(parser.parse_string(parser.dump(parsed))).strategy
        assert (type(strategy), strategy.stage) == (of_trainer(name), 3)


def test_a_parser_builds_them_by_the_originals_paths(run):
    run(_from_yaml)


def _fits_as_ddp(name):
    options = {"gradient_clip_val": 0.3, "accumulate_grad_batches": 3, "enable_model_summary": True}
    expected, trainer = (fit(each, lambda: Net(adamw), options.copy) for each in ("ddp", name))
    assert_close(outcome(trainer), outcome(expected))
    assert_holds_a_share(trainer.optimizers, expected.optimizers)
    assert trainer.optimizers[0].stage == STAGES[name]
    tested = (
        each.test(each.lightning_module, loader(1), verbose=False) for each in (trainer, expected)
    )
    assert_close(*tested)


@pytest.mark.parametrize("name", [name for name in STAGES if name != "deepspeed"])
def test_each_name_fits_as_ddp(run, name):
    run(_fits_as_ddp, name)


class LikeRWKV(Net):
    """Picks DeepSpeed's optimizer by the config, and builds its layers late."""

    def __init__(self):
        lightning.LightningModule.__init__(self)

    def configure_model(self):
        self.net = make_model()
        getattr(self.trainer.strategy, "config", {})["gradient_clipping"] = 0.2

    def configure_optimizers(self):
        params = dict(self.trainer.model.named_parameters())
        if not isinstance(self.trainer.strategy, of_trainer("DeepSpeedStrategy")):
            return torch.optim.AdamW(params.values(), lr=0.01, weight_decay=0.0)
        assert "net.0.weight" in params
        zero = self.trainer.strategy.config["zero_optimization"]
        return (DeepSpeedCPUAdam if zero.get("offload_optimizer") else FusedAdam)(
            params.values(), 0.01
        )

    def on_after_backward(self):
        is_plain = type(self.trainer.strategy).__name__ == "DDPStrategy"
        weight = self.net[0].weight
        self.seen = (weight.grad if is_plain else safe_get_full_grad(weight)).clone()


def _like_rwkv(name):
    trainer = make_trainer(name)
    trainer.strategy.config["zero_optimization"]["allgather_bucket_size"] = 2e6
    trainer.fit(LikeRWKV())
    expected = fit("ddp", LikeRWKV, lambda: {"gradient_clip_val": 0.2})
    assert_close(outcome(trainer), outcome(expected))
    assert_close(trainer.lightning_module.seen, expected.lightning_module.seen)
    config = trainer.strategy.config
    assert (config["train_micro_batch_size_per_gpu"], config["gradient_accumulation_steps"]) == (
        6,
        1,
    )


@pytest.mark.parametrize("name", ["deepspeed_stage_1", "deepspeed_stage_3_offload"])
def test_a_program_that_reads_and_edits_the_config(run, name):
    run(_like_rwkv, name)


class Manual(Net):
    def __init__(self):
        super().__init__(adamw)
        self.automatic_optimization = False

    def training_step(self, rows, index):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(rows))
        self.clip_gradients(optimizer, *((0.3, "norm") if index % 2 else (0.01, "value")))
        optimizer.step()


def _manual(name):
    assert_close(outcome(fit(name, Manual)), outcome(fit("ddp", Manual)))


@pytest.mark.parametrize("name", ["deepspeed", "fsdp"])
def test_manual_optimization_clips_as_under_ddp(run, name):
    run(_manual, name)


class Watched(Net):
    def forward(self, rows):
        output = super().forward(rows)
        self.dtypes = rows.dtype, self.net[0].weight.dtype, output.dtype
        return output


def _deepspeeds_bf16():
    options = {"precision": "bf16-true"}.copy
    expected = fit(ShardedStrategy(master_weights=True), lambda: Watched(adamw), options)
    trainer = fit("deepspeed_stage_3", lambda: Watched(adamw), {"precision": "bf16-mixed"}.copy)
    assert trainer.lightning_module.dtypes == (torch.bfloat16,) * 3
    assert_close(outcome(trainer), outcome(expected))


def test_deepspeeds_mixed_precision_casts_the_model_and_keeps_masters(run):
    run(_deepspeeds_bf16)


def _deepspeeds_fp16():
    strategy = of_trainer("DeepSpeedStrategy")(loss_scale=128)
    options = {"precision": "16-mixed", "max_steps": 1}
    trainer = fit(strategy, Watched, options.copy)
    assert trainer.lightning_module.dtypes == (torch.float16,) * 3
    expected = fit("ddp", Net, {"max_steps": 1}.copy)
    # The hooks see gradients without the scale. They come from an fp16 model, so are that coarse.
    norms = (each.logger.rows[0]["grad_2.0_norm_total"].item() for each in (trainer, expected))
    assert next(norms) == pytest.approx(next(norms), rel=4 * torch.finfo(torch.float16).eps)


def test_hooks_see_unscaled_gradients_under_deepspeeds_fp16(run):
    run(_deepspeeds_fp16)


def _fsdps_precision():
    exact = fsdp.MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    expected = fit("ddp", Watched, {"precision": "bf16-mixed"}.copy)
    for precision in ("bf16-mixed", "32-true"):
        strategy = of_trainer("FSDPStrategy")(mixed_precision=exact)
        trainer = fit(strategy, Watched, {"precision": precision}.copy)
        assert trainer.lightning_module.dtypes == (torch.float32, torch.float32, torch.bfloat16)
        assert_close(outcome(trainer), outcome(expected))

    plugin = lightning.pytorch.plugins.FSDPPrecision("bf16-mixed")
    trainer = fit("fsdp", Watched, {"plugins": [plugin]}.copy)
    in_16_bits = ShardedStrategy(stage=3, reduce_dtype=torch.bfloat16)
    assert_close(outcome(trainer), outcome(fit(in_16_bits, Net, {"precision": "bf16-mixed"}.copy)))

    true = {"precision": "bf16-true"}.copy
    expected, trainer = (fit(each, lambda: Net(adamw), true) for each in ("shardwise", "fsdp"))
    assert_close(outcome(trainer), outcome(expected))

    with pytest.raises(ValueError, match="same dtype"):
        fit(of_trainer("FSDPStrategy")(mixed_precision=exact), Net, {"precision": "16-true"}.copy)


def test_fsdps_precision(run):
    run(_fsdps_precision)


def _fsdps_fp16():
    plugins = lightning.pytorch.plugins
    exact = fsdp.MixedPrecision(param_dtype=torch.float16, reduce_dtype=torch.float32)
    expected = make_trainer("ddp", plugins=[plugins.MixedPrecision("16-mixed", "cpu")])
    strategy = of_trainer("FSDPStrategy")(mixed_precision=exact)
    trainer = make_trainer(strategy, plugins=[plugins.FSDPPrecision("16-mixed")])
    for each in (expected, trainer):
        each.fit(Net())
    assert_close(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict())
    assert trainer.precision_plugin.state_dict() == expected.precision_plugin.state_dict() != {}


def test_fsdps_fp16_scales_the_loss(run):
    run(_fsdps_fp16)


class ClipsAsFSDP(Net):
    def configure_optimizers(self):
        return sgd(self.trainer.model)

    def configure_gradient_clipping(self, *_, **__):
        self.trainer.model.clip_grad_norm_(0.3)
        assert self.trainer.model.state_dict().keys() == self.state_dict().keys()
        assert self.trainer.model.net is self.net


def _clips_as_fsdp():
    expected = fit("ddp", Net, {"gradient_clip_val": 0.3}.copy)
    assert_close(outcome(fit("fsdp", ClipsAsFSDP)), outcome(expected))


def test_the_trainers_model_has_fsdps_methods(run):
    run(_clips_as_fsdp)


class Tied(nn.Module):
    """As litgpt's model, it remakes its buffer in `reset_parameters`."""

    def __init__(self):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.register_buffer("shift", torch.arange(7.0), persistent=False)

    def reset_parameters(self):
        self.shift = torch.arange(7.0, device=self.shift.device)

    def forward(self, rows):
        return self.last(self.inner(self.first(rows + self.shift).tanh()))


def _like_litgpt(sharding_strategy, has_init_fn, path):
    def init_fn(module):
        module.to_empty(device="cpu", recurse=False).reset_parameters()

    def start(is_plain):
        strategy = of_fabric("FSDPStrategy")(
            auto_wrap_policy={nn.Linear},
            activation_checkpointing_policy={nn.Linear},
            sharding_strategy=sharding_strategy,
            limit_all_gathers=True,
            param_init_fn=init_fn if has_init_fn else None,
        )
        fabric = make_fabric("ddp" if is_plain else strategy)
        with fabric.init_module(empty_init=True):
            model = Tied()
        model.last.weight = model.first.weight
        model.inner.reset_parameters = partial(nn.init.eye_, model.inner.weight)
        model.inner.bias = None
        torch.manual_seed(this_rank())
        assert model.first.weight.is_meta != is_plain
        if is_plain:
            for module in model.modules():
                module.reset_parameters()
        model = fabric.setup(model)
        return fabric, model, fabric.setup_optimizers(adamw(model))

    expected, (fabric, model, optimizer) = start(True), start(False)
    train(*expected, range(4), max_norm=0.3)
    train(fabric, model, optimizer, range(2), max_norm=0.3)
    assert is_sharded(model.first.weight) == (sharding_strategy == "FULL_SHARD")
    fabric.save(path, {"model": model, "optimizer": optimizer, "step": 2})
    fabric, model, optimizer = start(False)
    fabric.load(path, state := {"model": model, "optimizer": optimizer, "step": 0})
    train(fabric, model, optimizer, range(state["step"], 4), max_norm=0.3)
    assert_close(model.state_dict(), expected[1].state_dict())

    with fabric.init_module(empty_init=True):
        model = nn.ParameterList([torch.ones(2, 2)])
    if not has_init_fn:
        with pytest.raises(TypeError, match=r"ParameterList.*reset_parameters"):
            fabric.setup(model)


@pytest.mark.parametrize("has_init_fn", [False, True])
@pytest.mark.parametrize("sharding_strategy", ["FULL_SHARD", "SHARD_GRAD_OP"])
def test_fabric_initialises_a_model_from_the_meta_device(
    run, tmp_path, sharding_strategy, has_init_fn
):
    run(_like_litgpt, sharding_strategy, has_init_fn, tmp_path / "run")


def _resumes_from_the_meta_device(path):
    first = make_trainer("fsdp", max_epochs=1)
    first.fit(Net(adamw))
    first.save_checkpoint(path)
    trainer = make_trainer("fsdp")
    with trainer.init_module(empty_init=True):
        module = Net(adamw)
    assert module.net[0].weight.is_meta
    trainer.fit(module, ckpt_path=path)
    assert_close(module.state_dict(), fit("ddp", lambda: Net(adamw)).lightning_module.state_dict())


def test_the_trainer_resumes_a_model_from_the_meta_device(run, tmp_path):
    run(_resumes_from_the_meta_device, tmp_path / "run.ckpt")


def _fabric_under_deepspeed():
    expected = set_up("ddp")
    train(*expected, range(3))
    fabric = make_fabric("deepspeed_stage_3")
    with fabric.init_module(empty_init=True):
        model = make_model()
    model = fabric.setup_module(model)
    optimizer = fabric.setup_optimizers(crossed_groups(model))
    train(fabric, model, optimizer, range(3), clears=False)
    assert_close(model.state_dict(), expected[1].state_dict())

    # One rank may run a model with buffers alone.
    fabric = make_fabric("deepspeed")
    model = fabric.setup(nn.BatchNorm1d(7))
    if this_rank() == 0:
        with torch.no_grad():
            model(batch(0, 0))
    assert model.num_batches_tracked == 1 - this_rank()

    plain = make_model()
    with pytest.raises(TypeError, match="sharded already"):
        fabric.setup(plain, ShardedOptimizer(plain.parameters(), torch.optim.SGD, lr=0.1))


def test_fabric_clears_as_deepspeed_and_does_not_clip_unasked(run):
    run(_fabric_under_deepspeed)


def _what_fabric_cannot_follow():
    with pytest.raises(ValueError, match="divide the loss by 2"):
        make_fabric(of_fabric("DeepSpeedStrategy")(config={"gradient_accumulation_steps": 2}))
    fabric = make_fabric(of_fabric("DeepSpeedStrategy")(config={"scheduler": {"type": "WarmupLR"}}))
    with pytest.raises(ValueError, match="setup_optimizers cannot return"):
        fabric.setup_optimizers(sgd(fabric.setup_module(make_model())))


def test_fabric_refuses_what_it_cannot_follow_in_a_config(run):
    run(_what_fabric_cannot_follow)


def _clips_under_a_loss_scale():
    def trained(config, **clipping):
        strategy = of_fabric("DeepSpeedStrategy")(config=config, loss_scale=64)
        fabric, model, optimizer = set_up(strategy, sgd, precision="16-true")
        train(fabric, model, optimizer, range(2), **clipping)
        return model.state_dict()

    assert_close(trained({}, max_norm=0.3), trained({"gradient_clipping": 0.3}))
    with pytest.raises(ValueError, match="clipped by value"):
        trained({}, clip_val=0.1)


def test_fabric_clips_under_a_loss_scale(run):
    run(_clips_under_a_loss_scale)


def _folders(folder):
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    def make(**options):
        strategy = of_trainer("DeepSpeedStrategy")(stage=3, initial_scale_power=18, hysteresis=1)
        return make_trainer(strategy, precision="16-mixed", **options)

    unbroken, first, resumed = make(), make(max_epochs=1), make()
    unbroken.fit(Net(adamw))
    first.fit(Net(adamw))
    first.save_checkpoint(folder / f"{this_rank()}.ckpt")  # rank 0's path counts
    resumed.fit(Net(adamw), ckpt_path=folder / "0.ckpt")
    assert resumed.optimizers[0].loss_scale == unbroken.optimizers[0].loss_scale < 2**18
    assert_close(resumed.lightning_module.state_dict(), unbroken.lightning_module.state_dict())

    if this_rank() == 0:
        convert_zero_checkpoint_to_fp32_state_dict(folder / "0.ckpt", folder / "one.pt")
    first.strategy.barrier()
    masters = Net.load_from_checkpoint(folder / "0.ckpt").state_dict()
    assert_close(Net.load_from_checkpoint(folder / "one.pt").state_dict(), masters)
    rounded = copy.deepcopy(first.lightning_module.state_dict())
    assert_close({key: value.half() for key, value in masters.items()}, dict(rounded))
    assert not torch.equal(masters["net.0.weight"], rounded["net.0.weight"].float())

    strategy = of_trainer("DeepSpeedStrategy")(stage=3, load_full_weights=True)
    trainer = make_trainer(strategy)
    with pytest.warns(UserWarning, match="optimizer starts anew"):
        trainer.fit(Net(adamw), ckpt_path=folder / "one.pt")
    assert trainer.global_step == 8


def test_a_folder_resumes_converts_and_loads_into_a_module(run, tmp_path):
    run(_folders, tmp_path)


def test_under_an_old_lightning_only_the_two_strategies_raise(monkeypatch):
    package, module = types.ModuleType("pytorch_lightning"), types.ModuleType("deepspeed")
    package.__version__ = "1.9.5"
    module.DeepSpeedStrategy = type("DeepSpeedStrategy", (), {})
    monkeypatch.setitem(sys.modules, "pytorch_lightning.strategies.deepspeed", module)
    monkeypatch.delitem(sys.modules, "pytorch_lightning.strategies.fsdp", raising=False)
    take_over(package, BOTH)
    with pytest.raises(RuntimeError, match=r"2\.6 or later, but this is pytorch_lightning 1\.9\.5"):
        module.DeepSpeedStrategy()


def test_the_hook_imports_one_distribution_and_the_adapter_both():
    command = Path(sys.executable).with_name("shardwise")
    script = Path(__file__).with_name("scripts") / "imports.py"
    assert "all taken over" in launch.run([command, "run", sys.executable, script]).stdout
