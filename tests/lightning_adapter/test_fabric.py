"""Fabric gives what `strategy="ddp"` gives."""

import copy
from pickle import PicklingError
from unittest import mock

import pytest
import torch
from lightning.fabric.plugins import MixedPrecision
from torch import nn

from shardwise import CheckpointError
from shardwise._optim.state_dict import FullState
from shardwise.adapters.lightning.unified import FabricShardedStrategy
from shardwise.integration import Controls
from tests.lightning_adapter.support import (
    NAMES,
    adamw,
    all_stages,
    assert_holds_a_share,
    both_stages,
    collectives_so_far,
    make_fabric,
    normalised_model,
    sgd,
)
from tests.support.reference import assert_close, batch, make_model, this_rank


def loss_of(model, step):
    return (model(batch(step, this_rank())) - 1).square().mean()


def train(fabric, model, optimizer, steps, scheduler=None, **clipping):
    history = []
    for step in steps:
        optimizer.zero_grad()
        fabric.backward(loss_of(model, step))
        norm = fabric.clip_gradients(model, optimizer, **clipping) if clipping else None
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        history.append((norm, optimizer.param_groups[0]["lr"]))
    return history, copy.deepcopy(model.state_dict())


def assert_runs_as_ddp(strategy, script, make_options=dict):
    """`script(fabric)` returns what must be equal, and its optimizers."""
    expected, plain = script(make_fabric("ddp", **make_options()))
    actual, sharded = script(make_fabric(NAMES.get(strategy, strategy), **make_options()))
    assert_close(actual, expected)
    assert_holds_a_share(sharded, plain)
    return actual


def together(fabric, model, optimizer, scheduler):
    return fabric.setup(model, optimizer)


def with_scheduler(fabric, model, optimizer, scheduler):
    *pair, returned = fabric.setup(model, optimizer, scheduler=scheduler)
    assert returned is scheduler
    return pair


def module_first(fabric, model, optimizer, scheduler):
    return fabric.setup_module(model), fabric.setup_optimizers(optimizer)


def optimizer_first(fabric, model, optimizer, scheduler):
    optimizer = fabric.setup_optimizers(optimizer)
    return fabric.setup(model), optimizer


def _setup(stage, set_up, precision):
    def script(fabric):
        model = normalised_model(this_rank())
        # On a CPU, plain bf16 SGD rounds an element by its place in the tensor, and so in a piece.
        optimizer = adamw(model) if precision == "bf16-true" else sgd(model)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        model, optimizer = set_up(fabric, model, optimizer, scheduler)
        return train(fabric, model, optimizer, range(5), scheduler), [optimizer]

    assert_runs_as_ddp(stage, script, lambda: {"precision": precision})


@both_stages
@pytest.mark.parametrize("set_up", [together, with_scheduler, module_first, optimizer_first])
def test_every_order_of_setup_with_an_earlier_scheduler(pool2, stage, set_up):
    pool2.run(_setup, stage, set_up, "32-true")


@both_stages
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("set_up", [together, optimizer_first])
def test_precision(pool2, stage, set_up, precision):
    pool2.run(_setup, stage, set_up, precision)


def _late_optimizer(stage):
    def script(fabric):
        model = fabric.setup_module(make_model(this_rank()))
        fabric.backward(loss_of(model, 9))
        norms = [param.grad.norm() for param in model.parameters()]
        results = []
        for _ in range(2):
            optimizer = fabric.setup_optimizers(adamw(model))
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            results.append(train(fabric, model, optimizer, range(3), scheduler))
        return (norms, results), [optimizer]

    assert_runs_as_ddp(stage, script)


@all_stages
def test_optimizers_that_come_after_a_backward_pass(pool2, stage):
    pool2.run(_late_optimizer, stage)


def _clipping(stage, clipping):
    def script(fabric):
        model = make_model(this_rank())
        model, optimizer = fabric.setup(model, sgd(model))
        return train(fabric, model, optimizer, range(4), **clipping), [optimizer]

    assert_runs_as_ddp(stage, script)


@both_stages
@pytest.mark.parametrize(
    "clipping",
    [{"max_norm": 0.1}, {"max_norm": 0.1, "norm_type": "inf"}, {"clip_val": 0.02}],
    ids=str,
)
def test_clip_gradients(pool2, stage, clipping):
    pool2.run(_clipping, stage, clipping)


def _overflow(stage):
    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}

    def script(fabric):
        model = make_model(this_rank())
        model, optimizer = fabric.setup(model, sgd(model))
        for step in range(4):
            optimizer.zero_grad()
            fabric.backward(loss_of(model, step) * (1e30 if (step, this_rank()) == (1, 1) else 1))
            fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
            optimizer.step()
        assert fabric.strategy.precision.scaler.get_scale() == 128
        fabric.backward(loss_of(model, 0) * (1e30 if this_rank() else 1))
        with pytest.raises(RuntimeError, match="non-finite"):
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
        return model.state_dict(), [optimizer]

    assert_runs_as_ddp(stage, script, options)


@both_stages
def test_overflow_on_one_rank(pool2, stage):
    pool2.run(_overflow, stage)


def _no_backward_sync(stage):
    def script(fabric):
        model = make_model(this_rank())
        model, *optimizers = fabric.setup(model, sgd(model[0]), adamw(model[2]))
        communicated = []
        for step in range(6):
            before = collectives_so_far()
            with fabric.no_backward_sync(model, enabled=step % 3 < 2):
                fabric.backward(loss_of(model, step))
            communicated.append(collectives_so_far() > before)
            if step % 3 == 2:
                norm = nn.utils.clip_grad_norm_(model.parameters(), 0.3)
                for optimizer in optimizers:
                    optimizer.step()
                model.zero_grad()
        # The first pass may set things up, and DDP rebuilds its buckets in the first after a step.
        assert not communicated[1] and not communicated[4] and communicated[2] and communicated[5]
        return (norm, model.state_dict()), optimizers

    assert_runs_as_ddp(FabricShardedStrategy(stage=stage, transport="native"), script)


@both_stages
def test_no_backward_sync_over_two_optimizers_and_a_layer_in_neither(pool2, stage):
    pool2.run(_no_backward_sync, stage)


def _gan(stage):
    def script(fabric):
        generator = normalised_model(this_rank())
        critic = nn.Sequential(nn.Linear(3, 9, bias=False), nn.BatchNorm1d(9), nn.Linear(9, 1))
        generator, generator_optimizer = fabric.setup(generator, sgd(generator))
        critic, critic_optimizer = fabric.setup(critic, sgd(critic))
        norms = []
        for step in range(4):
            rows = batch(step, this_rank())
            fake = generator(rows)
            critic.zero_grad()
            fabric.backward((critic(rows[:, :3]) - critic(fake.detach()) - 1).square().mean())
            norms.append(fabric.clip_gradients(critic, critic_optimizer, max_norm=0.2))
            critic_optimizer.step()
            generator.zero_grad()
            fabric.backward((critic(fake) - 1).square().mean())
            norms.append(fabric.clip_gradients(generator, generator_optimizer, max_norm=0.2))
            generator_optimizer.step()
        states = generator.state_dict(), critic.state_dict()
        return (norms, states), [generator_optimizer, critic_optimizer]

    assert_runs_as_ddp(stage, script)


@all_stages
def test_two_models_with_batch_norm(pool2, stage):
    pool2.run(_gan, stage)


def _zero_grad(stage):
    fabric, model = make_fabric(NAMES[stage]), make_model()
    model, optimizer = fabric.setup(model, sgd(model))
    for spelling in ("set_to_none", "set_grads_to_None"):
        fabric.backward(loss_of(model, 0))
        optimizer.zero_grad(**{spelling: False})
        assert [param.grad.norm() for param in model.parameters()] == [0] * 6
        optimizer.zero_grad(**{spelling: True})
        assert [param.grad for param in model.parameters()] == [None] * 6
    with pytest.raises(ValueError, match="two spellings"):
        optimizer.zero_grad(set_to_none=True, set_grads_to_None=False)
    assert optimizer.memory_report().stage == stage


@both_stages
def test_zero_grad_in_both_spellings(pool2, stage):
    pool2.run(_zero_grad, stage)


def _copies_and_compilation(stage):
    def script(fabric):
        model = normalised_model(this_rank())
        model, optimizer = fabric.setup(torch.compile(model, backend="eager"), sgd(model))
        return train(fabric, model, optimizer, range(3)), [optimizer]

    assert_runs_as_ddp(stage, script)
    fabric, model = make_fabric(NAMES[stage]), make_model()
    model, optimizer = fabric.setup(model, sgd(model[2:]))
    loss_of(model, 0).backward()
    optimizer.step()
    with torch.no_grad():
        assert loss_of(copy.deepcopy(model), 1) == loss_of(model, 1)


@all_stages
def test_a_compiled_model_and_a_deep_copy(pool2, stage):
    pool2.run(_copies_and_compilation, stage)


def _forgotten_optimizer():
    def run(strategy):
        fabric = make_fabric(strategy)
        model = fabric.setup(make_model())
        train(fabric, model, sgd(model), range(3))
        return model

    assert_close(*(list(run(strategy).parameters()) for strategy in ("shardwise", "ddp")))


def test_an_optimizer_that_was_not_set_up_gets_the_averaged_gradients(pool2):
    pool2.run(_forgotten_optimizer)


def _state_dict_alone(stage):
    def run(strategy):
        fabric, model = make_fabric(strategy), make_model()
        model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
        train(fabric, model, optimizer, range(2))
        state = optimizer.state_dict()["state"] if this_rank() == 1 else None
        fabric.barrier()
        return state

    assert_close(run(NAMES[stage]), run("ddp"))


@both_stages
def test_any_rank_takes_the_optimizers_state_dict_alone(pool2, stage):
    pool2.run(_state_dict_alone, stage)


def _save_gathers_to_the_writer(path):
    fabric, model = make_fabric("shardwise"), make_model()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
    train(fabric, model, optimizer, range(1))
    with mock.patch.object(FullState, "read", side_effect=AssertionError("read by every rank")):
        fabric.save(path, {"optimizer": optimizer})
    return Controls(optimizer.optimizer).is_consolidated


def test_a_save_gathers_the_state_to_rank_0_alone(pool2, tmp_path):
    assert pool2.run(_save_gathers_to_the_writer, tmp_path / "saved.pt") == [True, False]


def _unfreezing():
    def run(strategy, frozen_from_the_start=True):
        fabric, model = make_fabric(strategy), make_model()
        model[0].requires_grad_(not frozen_from_the_start)
        wrapped, optimizer = fabric.setup(model, sgd(model))
        model[0].requires_grad_(False)
        train(fabric, wrapped, optimizer, range(2))
        model[0].requires_grad_(True)
        return train(fabric, wrapped, optimizer, range(2))

    assert_close(run("shardwise"), run("ddp_find_unused_parameters_true", False))
    with pytest.raises(RuntimeError, match="stage=2"):
        run(NAMES[1])


def test_unfreezing_works_at_stage_2_and_raises_at_stage_1(pool2):
    pool2.run(_unfreezing)


def start(kind, build=make_model):
    is_folder = kind == "folder"
    strategy = (
        FabricShardedStrategy(sharded_checkpoint=True) if is_folder else NAMES.get(kind, kind)
    )
    fabric, model = make_fabric(strategy), build(this_rank())
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
    model, optimizer = fabric.setup(model, optimizer)
    return fabric, {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def carry_on(fabric, state, until):
    steps, state["step"] = range(state["step"], until), until
    return train(fabric, state["model"], state["optimizer"], steps, state["scheduler"])


def _save_and_load(saver, loader, path):
    fabric, state = start(saver)
    carry_on(fabric, state, 3)
    teacher = fabric.setup(normalised_model(5))
    fabric.save(path, {**state, "teacher": teacher, "note": "spare"})
    expected = carry_on(fabric, state, 6)
    assert path.is_dir() == (saver == "folder")

    fabric, state = start(loader)
    left = fabric.load(path, state)
    assert left.keys() == {"teacher", "note"} and left["note"] == "spare"
    assert_close(left["teacher"], teacher.state_dict())
    assert_close(carry_on(fabric, state, 6), expected)


@pytest.mark.parametrize(
    ("saver", "loader"),
    [(1, "ddp"), (2, "ddp"), ("ddp", 1), ("ddp", 2), ("folder", 1), ("folder", 2)],
)
def test_save_and_load(pool2, tmp_path, saver, loader):
    pool2.run(_save_and_load, saver, loader, tmp_path / "run.ckpt")


def _parts(kind, path):
    fabric, state = start(kind)
    carry_on(fabric, state, 2)
    fabric.save(path, state, filter={"model": lambda key, _: "bias" in key})
    whole = fabric.load(path)
    fabric, state = start(kind)
    with pytest.raises(KeyError, match="missing"):
        fabric.load(path, {"missing": 1})
    with pytest.raises(RuntimeError, match="Missing key"):
        fabric.load(path, state)
    fabric.load(path, {**state, "missing": 1}, strict=False)
    return whole["model"], dict(whole["optimizer"]), carry_on(fabric, state, 2)


@pytest.mark.parametrize("kind", [2, "folder"])
def test_filters_and_partial_loads(pool2, tmp_path, kind):
    ours = pool2.run(_parts, kind, tmp_path / "ours")
    assert_close(ours, pool2.run(_parts, "ddp", tmp_path / "ddp"))
    assert list(ours[0][0]) == ["0.bias", "2.bias", "4.bias"]


def _folder_refusals(path):
    fabric, state = start("folder")
    with pytest.raises(ValueError, match="cannot be filtered"):
        fabric.save(path, state, filter={"optimizer": lambda *_: True})
    with pytest.raises((AttributeError, PicklingError, CheckpointError), match="local object"):
        fabric.save(path, {**state, "function": lambda: None})
    fabric.save(path, state)
    with pytest.raises(ValueError, match="is a folder"):
        fabric.load_raw(path, state["model"])


def test_what_a_folder_cannot_do_raises_on_every_rank(pool2, tmp_path):
    pool2.run(_folder_refusals, tmp_path / "run")
