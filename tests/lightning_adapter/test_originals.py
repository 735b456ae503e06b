"""Runs of the real `DeepSpeedStrategy` and `FSDPStrategy`: their numbers, and their checkpoints."""

import copy
import fractions
import os
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import lightning
import pytest
import torch
from lightning.fabric.strategies import fsdp as fabric_fsdp
from lightning.pytorch.strategies import fsdp as trainer_fsdp
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import _optim_utils

from shardwise import CheckpointError
from shardwise.adapters.lightning.unified import ShardedStrategy
from tests.lightning_adapter.stand_ins import (
    crossed_groups,
    of_fabric,
    of_trainer,
    set_up,
    standing_in,
    train,
)
from tests.lightning_adapter.support import Net, make_trainer, sgd
from tests.support import forks
from tests.support.pool import Pool
from tests.support.reference import assert_close, this_rank, world_size

WITH_DEEPSPEED = forks.Server(forks.LIGHTNING, "deepspeed", env={"DS_ACCELERATOR": "cpu"})


@pytest.fixture(scope="module")
def real():
    with Pool(2, server=WITH_DEEPSPEED) as pool:
        yield partial(pool.run, on_the_cpu)


@pytest.fixture(scope="module")
def ours():
    with Pool(2, server=forks.LIGHTNING) as pool:
        yield partial(pool.run, standing_in)


def on_the_cpu(function, *args):
    """Call `function` with the originals coaxed into running on CPU ranks."""
    import deepspeed.ops

    rank, size = str(this_rank()), str(world_size())
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=rank, RANK=rank, WORLD_SIZE=size)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    for package in (lightning.pytorch, lightning.fabric):
        module = package.strategies.deepspeed
        module.CUDAAccelerator = package.accelerators.CPUAccelerator
        module._validate_device_index_selection = lambda _: None
        module.argparse = SimpleNamespace(Namespace=lambda device_rank: None)
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True

    def full(module, world_size, rank0_only=True):  # with offload, FSDP reads memory that it freed
        kind = fsdp.StateDictType.FULL_STATE_DICT
        return fsdp.FullyShardedDataParallel.state_dict_type(module, kind)

    def unflatten_and_copy(
        info, states, key, *args, unflatten=_optim_utils._unflatten_orig_param_states
    ):
        """FSDP gathers each key into one buffer, and relies on `.cpu()` to copy it."""
        unflatten(info, states, key, *args)
        for state in states.values():
            if type(state.get(key)) is torch.Tensor:
                state[key] = state[key].clone()

    start = fsdp.FullyShardedDataParallel.__init__
    with (
        mock.patch.object(_optim_utils, "_unflatten_orig_param_states", unflatten_and_copy),
        mock.patch.object(trainer_fsdp, "_get_full_state_dict_context", full),
        mock.patch.object(fabric_fsdp, "_get_full_state_dict_context", full),
        mock.patch.object(
            fsdp.FullyShardedDataParallel,
            "__init__",
            lambda *args, **kwargs: start(*args, **kwargs | {"device_id": torch.device("cpu")}),
        ),
    ):
        return function(*args)


def strategy_of(package, name, keywords):
    # Lightning refuses FSDP on a CPU, but not a subclass.
    kind = type(name, (package(name),), {})
    return kind(**copy.deepcopy(keywords))


def even_model(_):
    """With layers of one shape, whose state no check of shapes could tell apart."""
    torch.manual_seed(0)
    layers = [nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.LayerNorm(7), nn.Linear(7, 7)]
    layers.append(nn.Linear(7, 7))
    layers[-1].weight = layers[0].weight
    return nn.Sequential(*layers)


def scheduled(module):
    optimizer = crossed_groups(module)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Quiet(Net):
    def __init__(self, configure=scheduled):
        super().__init__(configure, even_model)

    def on_before_optimizer_step(self, optimizer):
        pass


def losses(trainer):
    return [row["loss"] for row in trainer.logger.rows]


def _unbroken(name, keywords, precision, path):
    """The losses of two epochs. The first ends with a checkpoint."""
    saving = lightning.pytorch.callbacks.ModelCheckpoint(path, "{epoch}", save_top_k=-1)
    trainer = make_trainer(
        strategy_of(of_trainer, name, keywords),
        precision=precision,
        callbacks=[saving],
        enable_checkpointing=True,
        gradient_clip_val=0.3 if name == "DeepSpeedStrategy" else None,
    )
    warnings.simplefilter("ignore")  # torch's, when the original skips its first step
    trainer.fit(Quiet())
    return losses(trainer), getattr(trainer.optimizers[0], "loss_scale", None)


def _resumed(name, keywords, precision, path):
    trainer = make_trainer(
        strategy_of(of_trainer, name, keywords),
        precision=precision,
        gradient_clip_val=0.3 if name == "DeepSpeedStrategy" else None,
    )
    module = Quiet()
    trainer.fit(module, ckpt_path=path)
    assert trainer.global_step == 8
    trainer.save_checkpoint(path)  # as a run does with last.ckpt
    assert sorted(each.name for each in path.parent.iterdir()) == ["epoch=0.ckpt", "epoch=1.ckpt"]
    assert_close(
        Quiet.load_from_checkpoint(path).to(module.net[0].weight.dtype).state_dict(),
        module.state_dict(),
    )
    return losses(trainer), getattr(trainer.optimizers[0], "loss_scale", None)


SMALL = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
WRAPPED = {"auto_wrap_policy": {nn.LayerNorm}, "activation_checkpointing_policy": {nn.LayerNorm}}


def assert_same_run(result, expected, precision):
    # In 16 bits, DeepSpeed rounds each rank's gradient as it divides and as it sums.
    tolerance = 1e-5 if precision == "32-true" else 2e-2 if "bf16" in precision else 2e-3
    assert result[0] == pytest.approx(expected[0], rel=tolerance)
    assert result[1] == expected[1]


@pytest.mark.parametrize(
    ("name", "keywords", "precision"),
    [
        ("DeepSpeedStrategy", {"stage": 2, **SMALL}, "32-true"),
        ("DeepSpeedStrategy", {"stage": 3, **SMALL}, "32-true"),
        ("DeepSpeedStrategy", {"stage": 1, **SMALL}, "bf16-mixed"),
        ("DeepSpeedStrategy", {"stage": 2, "initial_scale_power": 18, **SMALL}, "16-mixed"),
        ("FSDPStrategy", {"state_dict_type": "full", **WRAPPED}, "32-true"),
        ("FSDPStrategy", {"state_dict_type": "sharded", **WRAPPED}, "32-true"),
    ],
    ids=["stage2", "stage3", "stage1-bf16", "stage2-fp16", "fsdp-full", "fsdp-sharded"],
)
def test_a_trainer_trains_as_the_original_and_resumes_its_run(
    real, ours, tmp_path, name, keywords, precision
):
    expected, scale = real(_unbroken, name, keywords, precision, tmp_path / "real")[0]
    result = ours(_unbroken, name, keywords, precision, tmp_path / "ours")[0]
    assert_same_run(result, (expected, scale), precision)
    result = ours(_resumed, name, keywords, precision, tmp_path / "real/epoch=0.ckpt")[0]
    assert_same_run(result, (expected[4:], scale), precision)


class WithFraction(Quiet):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["share"] = fractions.Fraction(1, 3)

    def on_load_checkpoint(self, checkpoint):
        self.share = checkpoint["share"]


def _save_with_fraction(path):
    trainer = make_trainer(of_trainer("DeepSpeedStrategy")(**SMALL), max_epochs=1)
    trainer.fit(module := WithFraction())
    trainer.save_checkpoint(path)
    return module.state_dict()


def _load_with_fraction(path, expected):
    for strategy in (ShardedStrategy(), "deepspeed"):
        with pytest.raises(CheckpointError, match=r"fractions.Fraction.*weights_only=False"):
            make_trainer(strategy).fit(WithFraction(), ckpt_path=path)
    make_trainer(ShardedStrategy(stage=1)).fit(
        module := WithFraction(), None, ckpt_path=path, weights_only=False
    )
    assert module.share == fractions.Fraction(1, 3)
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        _load_trusted(path, expected)


def _load_trusted(path, expected):
    from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict

    converted = convert_zero_checkpoint_to_fp32_state_dict(path, f"{path}.{this_rank()}")
    assert_close(converted["state_dict"], expected)
    assert converted["global_step"] == 4
    for configure, message in (
        (sgd, "2 parameter groups, not 1"),
        (lambda module: crossed_groups(module.net[2:]), "has 'net.*optimizer's does not"),
    ):
        with pytest.raises(CheckpointError, match=message):
            make_trainer("deepspeed").fit(WithFraction(configure), ckpt_path=path)

    trainer = make_trainer("deepspeed")
    trainer.fit(WithFraction(), ckpt_path=path)
    with pytest.raises(ValueError, match="storage_options"):
        trainer.save_checkpoint(path, storage_options={})
    trainer.strategy.barrier()
    assert_close(WithFraction.load_from_checkpoint(path, weights_only=False).state_dict(), expected)


def test_nothing_in_deepspeeds_folder_is_lost_in_silence(real, ours, tmp_path):
    weights = real(_save_with_fraction, tmp_path / "run.ckpt")[0]
    ours(_load_with_fraction, tmp_path / "run.ckpt", weights)


def _fabric(name, keywords, path, resumes):
    fabric, model, optimizer, *scheduler = set_up(strategy_of(of_fabric, name, keywords))
    scheduler = next(iter(scheduler), None)
    state = {"net": model, "adam": optimizer, "step": 4, "rates": scheduler}
    if resumes:
        state["step"] = 0
        assert fabric.load(path, state)["note"] == "left over"
    else:
        train(fabric, model, optimizer, range(4), scheduler)
        fabric.save(path, {**state, "note": "left over"})
    train(fabric, model, optimizer, range(state["step"], 8), scheduler)
    return model(torch.ones(1, 7)).detach(), optimizer.param_groups[0]["lr"]


SCHEDULED = {
    "zero_optimization": {"stage": 2, **SMALL},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 9}},
}


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("DeepSpeedStrategy", {"config": SCHEDULED}),
        ("FSDPStrategy", {"state_dict_type": "full"}),
        ("FSDPStrategy", {"state_dict_type": "sharded"}),
    ],
    ids=["deepspeed", "fsdp-full", "fsdp-sharded"],
)
def test_fabric_trains_as_the_original_and_resumes_its_run(real, ours, tmp_path, name, keywords):
    expected = real(_fabric, name, keywords, tmp_path / "real", False)
    assert_close(ours(_fabric, name, keywords, tmp_path / "ours", False), expected)
    for folder in ("real", "ours"):
        assert_close(ours(_fabric, name, keywords, tmp_path / folder, True), expected)


def _one_epoch(name, keywords, path):
    trainer = make_trainer(strategy_of(of_trainer, name, keywords), max_epochs=1)
    trainer.fit(Quiet())
    trainer.save_checkpoint(path)


def _ends_as_ddp(stage, path):
    make_trainer("ddp").fit(expected := Quiet())
    make_trainer(ShardedStrategy(stage=stage)).fit(module := Quiet(), ckpt_path=path)
    assert_close(module.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("name", "keywords", "stage"),
    [
        ("DeepSpeedStrategy", {"stage": 2, **SMALL}, 3),
        ("FSDPStrategy", {"state_dict_type": "sharded"}, 1),
    ],
)
def test_our_strategy_resumes_at_another_stage_on_more_ranks(
    real, pool3, tmp_path, name, keywords, stage
):
    real(_one_epoch, name, keywords, tmp_path / "run.ckpt")
    pool3.run(_ends_as_ddp, stage, tmp_path / "run.ckpt")
