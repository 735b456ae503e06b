"""What a script does between backward and the step, under Accelerate with a DeepSpeed config."""

import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

from tests.deepspeed_jobs import jobs
from tests.support.reference import assert_close


def prepare(stage, accumulation=1, **config):
    """With no stage, plain DDP."""
    jobs.start_anew()
    PartialState(cpu=True)
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": accumulation,
        "zero_optimization": {"stage": stage},
        "gradient_clipping": 0,
        **config,
    }
    plugin = None if stage is None else DeepSpeedPlugin(hf_ds_config=config)
    accelerator = Accelerator(
        cpu=stage is None, deepspeed_plugin=plugin, gradient_accumulation_steps=accumulation
    )
    net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    return accelerator, net, *accelerator.prepare(net, optimizer)


def losses(model, count=4):
    dtype = next(model.parameters()).dtype
    for step in range(count):
        seed = torch.Generator().manual_seed(2 * step + dist.get_rank())
        yield (model(torch.randn(4, 6, generator=seed).to(dtype)).float() - 1).square().mean()


def weights(net):
    return [param.detach().float().clone() for param in net.parameters()]


def clip_and_then_enlarge(accelerator, net):
    norm = accelerator.clip_grad_norm_(net.parameters(), 0.05)
    net[2].weight.grad.mul_(20)
    return norm


def unscale_and_add(accelerator, net):
    accelerator.unscale_gradients()
    net[0].bias.grad.add_(0.5)
    return net[2].weight.grad.abs().max()


EDITS = {
    "clip": lambda accelerator, net: accelerator.clip_grad_norm_(net.parameters(), 0.05),
    "clip a part": lambda accelerator, net: accelerator.clip_grad_norm_(net[2].parameters(), 0.05),
    "clip by maximum": lambda a, net: a.clip_grad_norm_(net.parameters(), 0.01, float("inf")),
    "clip values": lambda accelerator, net: accelerator.clip_grad_value_(net.parameters(), 0.02),
    "clip and edit": clip_and_then_enlarge,
    "add": unscale_and_add,
}


def edited(stage, edit, **config):
    accelerator, net, model, optimizer = prepare(stage, accumulation=2, **config)
    seen = []
    passes = losses(model, 6)
    for _ in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(next(passes))
            if accelerator.sync_gradients:
                seen.append(float(EDITS[edit](accelerator, net) or 0))
            optimizer.step(), optimizer.zero_grad()
    return torch.tensor(seen), weights(net)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_has_ddps_effect(ours, stage, edit):
    assert_close(ours.run(edited, stage, edit), ours.run(edited, None, edit))


@pytest.mark.parametrize(
    ("stage", "edit"),
    [(2, edit) for edit in EDITS] + [(0, edit) for edit in EDITS if edit != "add"],
)
def test_in_fp16_an_edit_is_free_of_the_loss_scale(ours, stage, edit):
    found = ours.run(edited, stage, edit, fp16={"enabled": True, "initial_scale_power": 10})
    torch.testing.assert_close(found, ours.run(edited, None, edit), atol=2**-9, rtol=2**-9)


def overflowing(stage, edit):
    fp16 = {"enabled": True, "initial_scale_power": 10, "hysteresis": 1}
    accelerator, net, model, optimizer = prepare(stage, fp16=fp16)
    before = weights(net)
    net[0].weight.register_hook(lambda gradient: gradient + float("inf"))
    accelerator.backward(next(losses(model)))
    EDITS[edit](accelerator, net)
    optimizer.step()
    assert_close(weights(net), before)
    return accelerator.optimizer_step_was_skipped, model.optimizer.loss_scale


@pytest.mark.parametrize("stage", [0, 2])
@pytest.mark.parametrize("edit", ["clip", "clip a part", "clip values"])
def test_no_clip_hides_an_overflow(ours, stage, edit):
    assert ours.run(overflowing, stage, edit) == [(True, 2**9)] * 2


def clipped_after_every_pass(stage):
    accelerator, net, model, optimizer = prepare(stage, accumulation=2)
    passes = losses(model, 6)
    for _ in range(6):
        with accelerator.accumulate(model):
            accelerator.backward(next(passes))
            accelerator.clip_grad_norm_(net.parameters(), 0.05)
            optimizer.step(), optimizer.zero_grad()
    return weights(net)


def clipped_averages():
    """One process's result: every clip sees the average so far. DDP's would be a rank's own."""
    _, net, model, optimizer = prepare(None)
    for number, loss in enumerate(losses(model, 6)):
        (loss / 2).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)
        if number % 2:
            optimizer.step(), optimizer.zero_grad()
    return weights(net)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_clip_during_accumulation_takes_the_average_so_far(ours, stage):
    assert_close(ours.run(clipped_after_every_pass, stage), ours.run(clipped_averages))


def clipped_twice(stage):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = edited(stage, "clip", gradient_clipping=0.001)
    return found, any("takes the place of the config's" in str(each.message) for each in caught)


def test_the_scripts_clip_replaces_the_configs_and_says_so(ours):
    expected = [(found, True) for found in ours.run(edited, None, "clip")]
    assert_close(ours.run(clipped_twice, 2), expected)


def by_hand(stage, begins_with_a_step, accumulation=1):
    """Accumulates with no help from Accelerate, and skips one update."""
    accelerator, net, model, optimizer = prepare(stage, accumulation)
    if begins_with_a_step:
        optimizer.step()
    for number, loss in enumerate(losses(model, 6)):
        accelerator.backward(loss)
        if number in (1, 5):
            optimizer.step()
        if number % 2:
            optimizer.zero_grad()
    return weights(net)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("how", [(True, 1), (False, 2)], ids=["early step", "configured"])
def test_only_the_scripts_steps_update(ours, stage, how):
    assert_close(ours.run(by_hand, stage, *how), ours.run(by_hand, None, *how))


def by_hand_from_the_start():
    with pytest.raises(RuntimeError, match=r"made 2 updates.* once before the loop"):
        by_hand(2, False)


def test_a_first_step_after_several_updates_names_the_fix(ours):
    ours.run(by_hand_from_the_start)


def stepped_by(stage, stepper):
    accelerator, net, model, optimizer = prepare(stage)
    norms = []
    for loss in losses(model):
        accelerator.backward(loss)
        if stage is None:
            norms.append(nn.utils.get_total_norm([param.grad for param in net.parameters()]))
        else:
            norms.append(model.get_global_grad_norm())
        if stepper == "optimizer":
            optimizer.step(), optimizer.zero_grad()
        elif stepper == "engine":
            model.step()
    assert stage is None or model.global_steps == 4
    return norms, weights(net)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("stepper", ["optimizer", "engine", "nobody"])
def test_a_script_written_for_deepspeed_need_not_step_the_optimizer(ours, stage, stepper):
    assert_close(ours.run(stepped_by, stage, stepper), ours.run(stepped_by, None, "optimizer"))


class Mask(TrainerCallback):
    def on_pre_optimizer_step(self, *_, model, **__):
        model.get_input_embeddings().weight.grad[:30] = 0
        model.model.norm.weight.grad.mul_(50)


def with_own_optimizers(folder, pretrained, config):
    arguments = jobs.arguments_for(folder, config)
    model = AutoModelForCausalLM.from_pretrained(pretrained)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
    own = optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    data = {"train_dataset": jobs.sequences(40, 0), "eval_dataset": jobs.sequences(6, 1)}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = jobs.finish(Trainer(model, arguments, optimizers=own, **data))
    return found, any("To use that, remove the block" in str(each.message) for each in caught)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_trainer_keeps_the_scripts_optimizers(ours, pretrained, tmp_path, stage):
    expected = ours.run(with_own_optimizers, tmp_path / "plain", pretrained[False], None)
    found = ours.run(with_own_optimizers, tmp_path, pretrained[False], jobs.config_of(stage))
    assert_close(found, expected)


@pytest.mark.parametrize("block", [{"optimizer": jobs.OPTIMIZER}, {"scheduler": jobs.SCHEDULER}])
def test_a_block_that_replaces_them_says_so(ours, pretrained, tmp_path, block):
    found = ours.run(with_own_optimizers, tmp_path, pretrained[False], jobs.config_of(2, **block))
    assert [has_warned for _, has_warned in found] == [True, True]


def masked(folder, pretrained, config):
    trainer = jobs.trainer_for(folder, pretrained, config, optim="sgd", learning_rate=0.3)
    trainer.add_callback(Mask)
    return jobs.finish(trainer)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_callback_of_the_trainer_edits_gradients(ours, pretrained, tmp_path, stage):
    config = jobs.config_of(stage)
    if stage == 1:
        del config["gradient_clipping"]  # the Trainer's own max_grad_norm still clips
    expected = ours.run(masked, tmp_path / "plain", pretrained[False], None)
    assert_close(ours.run(masked, tmp_path / "ours", pretrained[False], config), expected)
