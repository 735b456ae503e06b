"""Our strategies, given the keywords of `DeepSpeedStrategy` and `FSDPStrategy`."""

import copy
import inspect
import json
import pickle

import lightning
import pytest
import torch
from lightning.fabric import strategies as of_fabric
from lightning.pytorch import strategies as of_trainer
from lightning.pytorch.plugins import DoublePrecision
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

from shardwise.adapters._lightning import _keywords
from shardwise.adapters._lightning._strategy import Sharding
from shardwise.adapters.deepspeed import DeepSpeedConfigError
from shardwise.adapters.deepspeed.runtime.lr_schedules import WarmupLR
from shardwise.adapters.lightning.unified import FabricShardedStrategy, ShardedStrategy
from tests.lightning_adapter.support import (
    Net,
    adamw,
    assert_fits_as_ddp,
    fit,
    loader,
    make_trainer,
    outcome,
)
from tests.support.reference import assert_close, make_model

both_classes = pytest.mark.parametrize("ours", [ShardedStrategy, FabricShardedStrategy])
originals = pytest.mark.parametrize(
    ("ours", "original"),
    [
        (ours, getattr(package, name))
        for ours, package in ((ShardedStrategy, of_trainer), (FabricShardedStrategy, of_fabric))
        for name in ("DeepSpeedStrategy", "FSDPStrategy")
    ],
)


def keywords_of(kind):
    parameters = inspect.signature(kind).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


@originals
def test_every_keyword_of_the_installed_lightning_has_a_verdict(ours, original):
    theirs = keywords_of(original)
    if original.__name__ == "FSDPStrategy":
        theirs = keywords_of(fsdp.FullyShardedDataParallel) | theirs
    ddp = next(kind for kind in ours.__mro__ if kind.__name__ == "DDPStrategy")
    judged = {*keywords_of(Sharding), *keywords_of(ddp), *_keywords.TUNING, *_keywords.LIMITED}
    assert theirs.keys() - judged == set()
    assert ours(**theirs).stage == (3 if original.__name__ == "FSDPStrategy" else 2)


OFFLOADED = {"offload_optimizer": True, "offload_gradients": True}
BF16 = fsdp.MixedPrecision(param_dtype=torch.bfloat16)


@both_classes
@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({"sharding_strategy": "full_shard"}, {"stage": 3}),
        ({"sharding_strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP}, {"stage": 2}),
        ({"sharding_strategy": "NO_SHARD"}, {"shard_group_size": 1}),
        (
            {"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 4)},
            {"stage": 3, "shard_group_size": 4},
        ),
        ({"cpu_offload": True}, OFFLOADED),
        ({"cpu_offload": fsdp.CPUOffload(False)}, {}),
        ({"stage": 1, "cpu_offload": True}, {"stage": 1, "offload_optimizer": True}),
        (
            {"stage": 3, "cpu_offload": fsdp.CPUOffload(True)},
            {"stage": 3, **OFFLOADED, "offload_parameters": True},
        ),
        ({"mixed_precision": BF16}, {"reduce_dtype": torch.bfloat16}),
        ({"auto_wrap_policy": {nn.Linear}, "reduce_bucket_size": 5e8, "pin_memory": True}, {}),
        (
            {"config": {"zero_optimization": {"stage": 3, "cpu_offload": True}}},
            {"stage": 3, **OFFLOADED, "master_weights": True},
        ),
        (
            {"config": {"communication_data_type": "bf16"}, "bucket_cap_mb": 8},
            {"reduce_dtype": torch.bfloat16, "bucket_cap_mb": 8, "master_weights": True},
        ),
    ],
)
def test_translations(ours, keywords, options):
    assert ours(**keywords)._options == ours(**options)._options


@both_classes
def test_state_dict_type_chooses_between_a_file_and_a_folder(ours):
    assert ours(state_dict_type="sharded").sharded_checkpoint
    assert not ours(state_dict_type="full").sharded_checkpoint


@both_classes
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"remote_device": "nvme"}, "remote_device='nvme'.*NVMe"),
        ({"offload_optimizer_device": "nvme"}, "offload_optimizer_device='nvme'.*NVMe"),
        ({"zero_optimization": False}, "zero_optimization=False.*'ddp'"),
        ({"cpu_checkpointing": True}, "cpu_checkpointing=True.*save_on_cpu"),
        ({"initial_scale_power": 8}, "initial_scale_power=8.*config="),
        ({"ignored_modules": [nn.Identity()]}, "ignored_modules.*_ddp_params"),
        ({"state_dict_type": "local"}, "'full' or 'sharded'"),
        ({"state_dict_type": "full", "sharded_checkpoint": True}, "contradicts"),
        ({"sharding_strategy": "FULL_SHARDS"}, "Did you mean 'FULL_SHARD'"),
        ({"sharding_strategy": "FULL_SHARD", "stage": 1}, "means stage=3"),
        ({"device_mesh": (1, 2, 3)}, "replicas, shards"),
        ({"cpu_offload": "nvme"}, "cpu_offload must be"),
        ({"mixed_precision": "bf16"}, "precision="),
        ({"config": {"pipeline": {"stages": 2}}}, "Pipeline parallelism"),
        ({"config": {}, "offload_optimizer": True}, "config means offload_optimizer=False"),
        ({"config": {}, "max_grad_norm": 1.0}, "Say it in the config"),
        ({"state_dict_typ": "full"}, "Did you mean 'state_dict_type'"),
    ],
)
def test_refusals_name_the_keyword_and_the_fix(ours, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ours(**keywords)


@pytest.mark.parametrize("keywords", [{"config": {}}, {"mixed_precision": BF16}])
def test_a_strategy_reaches_a_spawned_rank_with_its_precision(keywords):
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=ShardedStrategy(**keywords),
        precision="bf16-mixed",
        logger=False,
    )
    copied = pickle.loads(pickle.dumps(trainer.strategy))
    assert type(copied.precision_plugin) is type(trainer.precision_plugin)
    assert copied.precision_plugin.precision == "bf16-mixed"
    assert getattr(copied.precision_plugin, "config", None) is copied._deepspeed


class Stepping(Net):
    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step()


def _config(file):
    def as_configured(module):
        optimizer = torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1)
        scheduler = WarmupLR(optimizer, warmup_max_lr=0.02, warmup_num_steps=3)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    # Five batches, so that each epoch ends with a short accumulation.
    options = {"accumulate_grad_batches": 2, "limit_train_batches": 5}
    expected = make_trainer("ddp", gradient_clip_val=0.3, **options)
    expected.fit(Stepping(as_configured), loader(5))
    trainer = make_trainer(ShardedStrategy(config=file), gradient_clip_val=9.0, **options)
    trainer.fit(Net(pytest.fail), loader(5))
    assert_close(outcome(trainer), outcome(expected))
    assert trainer.optimizers[0].stage == 3

    with pytest.raises(DeepSpeedConfigError, match=r"accumulate_grad_batches=4\)"):
        fit(ShardedStrategy(config={"gradient_accumulation_steps": 4}), Net)
    with pytest.raises(TypeError, match="DoublePrecision"):
        make_trainer(ShardedStrategy(config={}), plugins=[DoublePrecision()])


def test_a_configs_optimizer_scheduler_and_clipping(pool2, tmp_path):
    config = {
        "zero_optimization": {"stage": 3},
        "train_batch_size": 24,
        "gradient_clipping": 0.3,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 3}},
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    pool2.run(_config, tmp_path / "ds.json")


class Block(nn.Sequential):
    calls = 0

    def forward(self, rows):
        self.calls += 1
        return super().forward(rows)


def blocks(seed):
    torch.manual_seed(seed)
    first = Block(nn.Linear(7, 13), nn.Dropout(0.2), nn.Tanh())
    return nn.Sequential(first, Block(nn.Linear(13, 5), nn.Tanh()), nn.Linear(5, 3))


def _recomputes(stage):
    strategy = ShardedStrategy(stage=stage, activation_checkpointing_policy={Block})
    trainer = assert_fits_as_ddp(strategy, lambda: Net(build=blocks))
    net = trainer.lightning_module.net
    assert net[0].calls == net[1].calls == 2 * trainer.global_step
    trainer.validate(trainer.lightning_module, loader(1), verbose=False)
    copied = copy.deepcopy(net)
    copied(torch.ones(1, 7)).sum().backward()
    assert (net[0].calls, copied[0].calls) == (17, 19)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_activation_checkpointing_policy(pool2, stage):
    pool2.run(_recomputes, stage)


def _groups():
    for keywords, size in (
        ({"sharding_strategy": "NO_SHARD"}, 1),
        ({"sharding_strategy": "HYBRID_SHARD"}, 2),
        ({"sharding_strategy": "HYBRID_SHARD", "device_mesh": (2, 1)}, 1),
        ({"sharding_strategy": "FULL_SHARD", "device_mesh": init_device_mesh("cpu", (2,))}, None),
    ):
        trainer = fit(ShardedStrategy(**keywords), Net)
        assert trainer.strategy._options.shard_group_size == size
        assert_close(outcome(trainer), outcome(fit("ddp", Net)))
    with pytest.raises(ValueError, match="number of ranks"):
        fit(ShardedStrategy(device_mesh=(2, 2)), Net)


def test_shard_groups(pool2):
    pool2.run(_groups)


def partly_frozen(seed):
    model = make_model(0)
    model[0].requires_grad_(False)
    return model


def _without_frozen(stage, kind, path):
    def make(**options):
        strategy = ShardedStrategy(
            stage=stage, state_dict_type=kind, exclude_frozen_parameters=True
        )
        module = Net(adamw, partly_frozen)
        module.strict_loading = False
        return make_trainer(strategy, **options), module

    trainer, module = make(max_epochs=1)
    trainer.fit(module)
    trainer.save_checkpoint(path)
    with pytest.raises(RuntimeError, match=r'Missing key.*"net.0.weight", "net.0.bias"\. '):
        Net.load_from_checkpoint(path)
    trainer, module = make()
    trainer.fit(module, ckpt_path=path)
    expected = fit("ddp", lambda: Net(adamw, partly_frozen))
    assert_close(module.state_dict(), expected.lightning_module.state_dict())


@pytest.mark.parametrize(("stage", "kind"), [(2, "full"), (3, "sharded")])
def test_exclude_frozen_parameters(pool2, tmp_path, stage, kind):
    pool2.run(_without_frozen, stage, kind, tmp_path / "run.ckpt")


def _offloaded_stage_1():
    assert_fits_as_ddp("shardwise_stage_1_offload", lambda: Net(adamw))


def test_stage_1_with_offload(pool2):
    pool2.run(_offloaded_stage_1)
