"""A Trainer's checkpoints, as ordinary files and as sharded folders."""

import copy
from fractions import Fraction
from pathlib import Path
from pickle import UnpicklingError
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import (
    Callback,
    EMAWeightAveraging,
    ModelCheckpoint,
    OnExceptionCheckpoint,
)
from lightning.pytorch.plugins import AsyncCheckpointIO

import shardwise
from shardwise.adapters.lightning.unified import FabricShardedStrategy, ShardedStrategy
from shardwise.integration import open_checkpoint
from tests.checkpoint.runs import Run
from tests.lightning_adapter.support import (
    NAMES,
    Net,
    adamw,
    all_stages,
    loader,
    make_fabric,
    make_trainer,
    normalised_model,
    outcome,
)
from tests.lightning_adapter.test_manual import GAN
from tests.lightning_adapter.test_trainer import Unfreeze, head_only, warm_then_cosine
from tests.support.graces import graces
from tests.support.reference import assert_close, make_model, this_rank
from tests.support.s3 import connect


def scheduled(module):
    optimizer = adamw(module)
    return [optimizer], [{"scheduler": warm_then_cosine(optimizer), "interval": "step"}]


def strategy_for(kind, **options):
    if kind == "folder at 3":
        return strategy_for("folder", stage=3, **options)
    if kind == "folder":
        return ShardedStrategy(sharded_checkpoint=True, **options)
    return ShardedStrategy(stage=kind, **options) if kind in NAMES else kind


def saving_to(folder, **options):
    callback = ModelCheckpoint(folder, "{epoch}", **{"save_top_k": -1, **options})
    return {"enable_checkpointing": True, "callbacks": [callback]}


def end_of(trainer):
    return {key: value for key, value in outcome(trainer).items() if key != "logged"}


def _save(kind, folder):
    trainer = make_trainer(strategy_for(kind), **saving_to(folder))
    trainer.fit(Net(scheduled))
    return end_of(trainer)


def _resume(kind, path):
    trainer = make_trainer(strategy_for(kind))
    trainer.fit(Net(scheduled), ckpt_path=path)
    return end_of(trainer)


@pytest.mark.parametrize(
    ("saver", "resumer"),
    [
        *[(1, "ddp"), (2, "ddp"), ("ddp", 1), ("ddp", 2), ("ddp", "folder"), ("folder", 1), (2, 2)],
        *[("ddp", 3), (3, 1), ("folder", "shardwise_stage_3_offload"), ("folder at 3", 2)],
    ],
)
def test_a_run_resumes_under_another_strategy(pool2, tmp_path, saver, resumer):
    unbroken = pool2.run(_save, saver, tmp_path)
    assert_close(pool2.run(_resume, resumer, tmp_path / "epoch=0.ckpt"), unbroken)


@pytest.mark.parametrize("kind", [2, "folder", "folder at 3"])
def test_a_run_resumes_on_three_devices(pool2, pool3, tmp_path, kind):
    unbroken, _ = pool2.run(_save, kind, tmp_path)
    assert_close(pool3.run(_resume, kind, tmp_path / "epoch=0.ckpt"), [unbroken] * 3)


@all_stages
def test_the_file_is_the_one_that_ddp_writes(pool2, tmp_path, stage):
    def written_by(kind):
        pool2.run(_save, kind, tmp_path / str(kind))
        return torch.load(tmp_path / str(kind) / "epoch=1.ckpt", weights_only=True)

    ours, theirs = written_by(stage), written_by("ddp")
    assert ours.keys() == theirs.keys()
    for key in ("state_dict", "optimizer_states", "lr_schedulers", "global_step"):
        assert_close(ours[key], theirs[key])
    loaded = Net.load_from_checkpoint(tmp_path / str(stage) / "epoch=1.ckpt")
    assert_close(loaded.state_dict(), theirs["state_dict"])


def _broken_and_unbroken(strategy, folder, make_module, make_callbacks=list, **options):
    """A run that resumes after epoch 1 must end as the unbroken one."""
    first = saving_to(folder)
    first["callbacks"] += make_callbacks()
    unbroken = make_trainer(strategy(), max_epochs=3, **first, **options)
    unbroken.fit(make_module())
    resumed = make_trainer(strategy(), max_epochs=3, callbacks=make_callbacks(), **options)
    resumed.fit(make_module(), ckpt_path=folder / "epoch=1.ckpt")
    if this_rank() == 0:  # the other ranks' buffers are not saved
        with graces(0):  # no other rank will join these reads
            torch.testing.assert_close(end_of(resumed), end_of(unbroken), rtol=0, atol=0)


CASES = {
    "two optimizers": {"make_module": lambda: GAN(toggles=True)},
    "finetuning": {"make_module": lambda: Net(head_only), "make_callbacks": lambda: [Unfreeze()]},
    "bf16 with masters": {"make_module": lambda: Net(adamw), "precision": "bf16-true"},
    "averaged weights": {
        "make_module": lambda: Net(adamw),
        "make_callbacks": lambda: [EMAWeightAveraging(decay=0.5)],
    },
}


def _exact_resume(kind, case, folder):
    _broken_and_unbroken(lambda: strategy_for(kind, master_weights=True), folder, **CASES[case])


@pytest.mark.parametrize("kind", [1, 2, "folder", "folder at 3"])
@pytest.mark.parametrize("case", CASES)
def test_resuming_changes_no_bit(pool2, tmp_path, kind, case):
    pool2.run(_exact_resume, kind, case, tmp_path)


def _after_fit(kind, path):
    trainer = make_trainer(strategy_for(kind), max_epochs=1)
    trainer.fit(Net(scheduled))
    trainer.save_checkpoint(path)


@pytest.mark.parametrize("kind", [2, "folder"])
def test_save_checkpoint_after_fit(pool2, tmp_path, kind):
    pool2.run(_after_fit, kind, tmp_path / "after.ckpt")
    assert_close(pool2.run(_resume, 2, tmp_path / "after.ckpt"), pool2.run(_save, "ddp", tmp_path))


def _best_and_last(kind, folder):
    options = saving_to(folder, monitor="validation", save_top_k=1, save_last=True)
    trainer = make_trainer(strategy_for(kind), max_epochs=3, **options)
    with mock.patch.object(shardwise.ShardedOptimizer, "consolidate_state_dict") as gather:
        trainer.fit(Net(build=normalised_model), loader(), loader(2, seed=1))
    assert not gather.called
    results = [trainer.test(None, loader(), path, verbose=False) for path in ("best", "last")]
    return results, len(list(folder.iterdir()))


def test_model_checkpoint_keeps_folders_and_gathers_nothing(pool2, tmp_path):
    ours = pool2.run(_best_and_last, "folder", tmp_path / "ours")
    assert_close(ours, pool2.run(_best_and_last, "ddp", tmp_path / "ddp"))
    assert ours[0][1] == 2
    theirs = torch.load(tmp_path / "ddp/last.ckpt")
    assert_close(open_checkpoint(tmp_path / "ours/last.ckpt").weights(), dict(theirs["state_dict"]))


class Editing(Net):
    """Hooks that leave a layer out of the checkpoint, and change the rate on the way back."""

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.0.weight"]
        checkpoint["state_dict"]["net.0.bias"] = checkpoint["state_dict"]["net.0.bias"] / 2
        checkpoint["note"] = Fraction(1, 3)

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["note"] == Fraction(1, 3)
        assert "net.0.weight" not in checkpoint["state_dict"]
        checkpoint["state_dict"]["net.0.weight"] = torch.full((13, 7), 0.1)
        checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.03


def _hooks(kind, folder):
    make_trainer(strategy_for(kind), max_epochs=1, **saving_to(folder)).fit(Editing())
    with pytest.raises(UnpicklingError):
        make_trainer(strategy_for(kind)).fit(Editing(), ckpt_path=folder / "epoch=0.ckpt")
    trainer = make_trainer(strategy_for(kind))
    trainer.fit(Editing(), ckpt_path=folder / "epoch=0.ckpt", weights_only=False)
    return end_of(trainer)


def test_hooks_edit_a_folder_as_they_do_a_file(pool2, tmp_path):
    ours = pool2.run(_hooks, "folder", tmp_path / "ours")
    assert_close(ours, pool2.run(_hooks, "ddp", tmp_path / "ddp"))
    assert ours[0]["rates"] == [[0.03]]


def _weights_only(folder):
    trainer = make_trainer(strategy_for("folder"), **saving_to(folder, save_weights_only=True))
    trainer.fit(Net())
    expected, module = copy.deepcopy(trainer.lightning_module.state_dict()), Net()
    make_trainer("shardwise").validate(module, loader(), folder / "epoch=1.ckpt", verbose=False)
    assert_close(module.state_dict(), expected)
    with pytest.raises(KeyError, match="only the model"):
        _resume(2, folder / "epoch=0.ckpt")


def test_a_folder_of_weights_alone(pool2, tmp_path):
    pool2.run(_weights_only, tmp_path)


def _refuses(path, message):
    with pytest.raises(shardwise.CheckpointError, match=message):
        _resume(2, path)


def _foreign(path):
    shardwise.save_checkpoint(path, model=Net())
    _refuses(path, "not saved through Lightning")


def test_a_damaged_or_foreign_folder_is_refused_on_every_rank(pool2, tmp_path):
    pool2.run(_save, "folder", tmp_path)
    file = max((tmp_path / "epoch=0.ckpt").rglob("*.distcp"), key=lambda f: f.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    pool2.run(_refuses, tmp_path / "epoch=0.ckpt", "damaged")
    pool2.run(_foreign, tmp_path / "foreign")


def _custom_io(folder):
    options = {"plugins": [AsyncCheckpointIO()], **saving_to(folder)}
    with pytest.raises(ValueError, match="cannot use AsyncCheckpointIO"):
        make_trainer(strategy_for("folder"), **options).fit(Net())


def test_a_folder_cannot_go_through_a_checkpoint_plugin(pool2, tmp_path):
    pool2.run(_custom_io, tmp_path)


def _with_storage_options(path):
    trainer = make_trainer(strategy_for("folder"))
    trainer.fit(Net())
    with pytest.raises(ValueError, match="cannot use storage_options"):
        trainer.save_checkpoint(path, storage_options={"level": 1})


def test_a_folder_takes_no_storage_options(pool2, tmp_path):
    pool2.run(_with_storage_options, tmp_path / "last")
    assert not (tmp_path / "last").exists()


class Failing(Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            raise ZeroDivisionError


def _all_fail(folder):
    callbacks = [Failing(), OnExceptionCheckpoint(folder)]
    trainer = make_trainer(
        "shardwise", callbacks=callbacks, enable_checkpointing=True, default_root_dir=folder
    )
    with pytest.raises(ZeroDivisionError):
        trainer.fit(Net(scheduled))


def test_an_exception_on_every_rank_is_saved(pool2, tmp_path):
    pool2.run(_all_fail, tmp_path)
    (saved,) = torch.load(tmp_path / "on_exception.ckpt")["optimizer_states"]
    assert [entry["step"] for entry in saved["state"].values()] == [4] * 6


def _in_s3(options, kind, url):
    connect(options)
    saving = saving_to(url, monitor="validation", save_top_k=1, save_last=True)
    make_trainer(strategy_for(kind), **saving).fit(Net(scheduled), loader(), loader(2, seed=1))
    trainer = make_trainer(strategy_for(kind), max_epochs=3, **saving_to(url, save_top_k=0))
    trainer.fit(Net(scheduled), ckpt_path="last")
    return end_of(trainer)


@pytest.mark.parametrize("kind", [2, "folder at 3"])
def test_checkpoints_in_s3(pool2, s3, tmp_path, kind):
    ours = pool2.run(_in_s3, s3.options, kind, f"{s3.url}/run")
    assert_close(ours, pool2.run(_in_s3, {}, "ddp", tmp_path))
    assert {key.split("/")[1] for key in s3.objects()} == {file.name for file in tmp_path.iterdir()}
    assert len(s3.objects()) == (2 if kind == 2 else 6)


def _fabric_in_s3(options, url):
    connect(options)
    fabric, runs = make_fabric(FabricShardedStrategy(sharded_checkpoint=True)), []
    for seed in (0, 1):
        model = make_model(seed)
        runs.append(Run(*fabric.setup(model, torch.optim.AdamW(model.parameters()))))
    saved, fresh = ({"model": run.model, "optimizer": run.optimizer} for run in runs)
    fabric.backward(runs[0].model(torch.ones(7)).sum())
    runs[0].optimizer.step()
    with pytest.raises(ValueError, match="Pass a string"):
        fabric.save(Path(url), saved)
    fabric.save(url, {**saved, "step": 1})
    assert fabric.load(url, fresh) == {"step": 1}
    assert_close(runs[1].snapshot(), runs[0].snapshot())


def test_fabric_saves_to_s3(pool2, s3):
    pool2.run(_fabric_in_s3, s3.options, f"{s3.url}/last")
