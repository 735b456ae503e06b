"""Automatic optimization gives what `strategy="ddp"` gives."""

import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    Callback,
    LearningRateMonitor,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import shardwise
from shardwise.adapters.lightning.unified import ShardedStrategy
from tests.lightning_adapter.support import (
    NAMES,
    Net,
    adamw,
    all_stages,
    assert_fits_as_ddp,
    assert_holds_a_share,
    both_stages,
    collectives_so_far,
    fit,
    loader,
    make_trainer,
    normalised_model,
    outcome,
    sgd,
)
from tests.support.reference import assert_close, assert_same_on_all_ranks, make_model, this_rank


def halving(optimizer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def plateau(optimizer):
    return lr_scheduler.ReduceLROnPlateau(optimizer, mode="max", patience=0, threshold=0)


def warm_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


def each_step(scheduler):
    return {"scheduler": scheduler, "interval": "step"}


FORMS = {
    "alone": lambda o: o,
    "list": lambda o: [o],
    "tuple": lambda o: (o,),
    "two lists": lambda o: ([o], [halving(o)]),
    "two lists, chained": lambda o: ([o], [each_step(warm_then_cosine(o))]),
    "dict": lambda o: {"optimizer": o},
    "dict, one cycle": lambda o: {
        "optimizer": o,
        "lr_scheduler": each_step(lr_scheduler.OneCycleLR(o, 0.02, total_steps=12)),
    },
    "dict, plateau": lambda o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "loss_all"},
    "list of dicts": lambda o: [{"optimizer": o, "lr_scheduler": halving(o)}],
}


class Monitored(Net):
    def on_train_epoch_end(self):
        self.log("loss_all", self.loss(loader().dataset), sync_dist=True)


def _return_form(stage, form):
    assert_fits_as_ddp(
        stage,
        lambda: Monitored(lambda module: FORMS[form](adamw(module))),
        lambda: {"max_epochs": 3, "callbacks": [LearningRateMonitor("step", log_momentum=True)]},
    )


@both_stages
@pytest.mark.parametrize("form", FORMS)
def test_every_return_form_and_scheduler(pool2, stage, form):
    pool2.run(_return_form, stage, form)


def _no_optimizer(stage):
    ours, theirs = (fit(name, lambda: Net(lambda _: None)) for name in (NAMES[stage], "ddp"))
    assert_close(ours.logger.rows, theirs.logger.rows)


@both_stages
def test_configure_optimizers_may_return_none(pool2, stage):
    pool2.run(_no_optimizer, stage)


def _already_sharded(stage):
    def configure(module):
        return shardwise.shard_optimizer(sgd(module))

    assert_close(outcome(fit(NAMES[stage], lambda: Net(configure))), outcome(fit("ddp", Net)))


@both_stages
def test_an_optimizer_that_is_sharded_already_is_kept(pool2, stage):
    pool2.run(_already_sharded, stage)


def _clipping(stage, algorithm):
    options = {
        "accumulate_grad_batches": 3,
        "gradient_clip_val": 0.05,
        "gradient_clip_algorithm": algorithm,
    }
    trainer = assert_fits_as_ddp(stage, Net, lambda: options, train_dataloaders=loader(7))
    assert trainer.global_step == 6
    unclipped = fit("ddp", Net, lambda: {"accumulate_grad_batches": 3}, train_dataloaders=loader(7))
    with pytest.raises(AssertionError):
        assert_close(outcome(trainer)["weights"], outcome(unclipped)["weights"])


@all_stages
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_accumulation_with_a_short_last_window_and_clipping(pool2, stage, algorithm):
    pool2.run(_clipping, stage, algorithm)


class Traffic(Callback):
    def __init__(self):
        self.communicated = []

    def on_train_batch_start(self, *_):
        self._before = collectives_so_far()

    def on_train_batch_end(self, *_):
        self.communicated.append(collectives_so_far() > self._before)


def _silent_window(stage):
    traffic = Traffic()
    strategy = ShardedStrategy(stage=stage, transport="native")
    options = {"accumulate_grad_batches": 3, "max_epochs": 1, "callbacks": [traffic]}
    make_trainer(strategy, **options).fit(Net(), loader(7))
    assert traffic.communicated == [False, False, True, False, False, True, True]


@both_stages
def test_no_communication_inside_a_window(pool2, stage):
    pool2.run(_silent_window, stage)


class OtherNorms(Net):
    def on_before_optimizer_step(self, optimizer):
        self.log_dict({**grad_norm(self, 1), **grad_norm(self, 2), **grad_norm(self, "inf")})


def _other_norms():
    assert_fits_as_ddp(2, OtherNorms)


def test_grad_norm_of_three_orders_through_log_dict(pool2):
    pool2.run(_other_norms)


class LogsOnRank0(Net):
    def on_after_backward(self):
        if self.global_rank == 0:
            self.seen = [*vars(self).get("seen", ()), next(self.parameters()).grad.cpu().clone()]


def _logs_while_accumulating():
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05}
    ours = assert_fits_as_ddp(2, LogsOnRank0, options.copy)
    runs = ours, fit("ddp", LogsOnRank0, options.copy)
    assert_close(*(vars(each.lightning_module).get("seen", []) for each in runs))


def test_rank_0_logs_gradients_while_accumulating(pool2):
    pool2.run(_logs_while_accumulating)


def _core_options(stage):
    reference = fit("ddp", Net, lambda: {"gradient_clip_val": 0.05})
    strategy = ShardedStrategy(stage=stage, max_grad_norm=0.05, bucket_cap_mb=0.0002)
    trainer = fit(strategy, Net)
    assert_close(outcome(trainer), outcome(reference))
    report = trainer.optimizers[0].memory_report()
    assert report.stage == stage and report.sharded.state < report.unsharded.state


@both_stages
def test_the_options_reach_the_core(pool2, stage):
    pool2.run(_core_options, stage)


class Heads(Net):
    """Each rank picks its own head, and the last is never used."""

    def __init__(self):
        super().__init__(adamw)
        self.heads = nn.ModuleList(nn.Linear(3, 2) for _ in range(4))

    def forward(self, rows):
        return self.heads[(self.global_step + this_rank()) % 3](self.net(rows))


def _unused(stage):
    assert_fits_as_ddp(stage, Heads, ddp="ddp_find_unused_parameters_true")


@all_stages
def test_unused_parameters_need_no_flag(pool2, stage):
    pool2.run(_unused, stage)


def _left_out(stage):
    def configure(module):
        return sgd(module.net[2:])

    assert_fits_as_ddp(stage, lambda: Net(configure), lambda: {"accumulate_grad_batches": 2})


@all_stages
def test_gradients_outside_the_optimizer_are_averaged_too(pool2, stage):
    pool2.run(_left_out, stage)


class Unfreeze(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[:4])

    def finetune_function(self, module, epoch, optimizer):
        if epoch in (1, 2):
            self.unfreeze_and_add_param_group(module.net[4 - 2 * epoch], optimizer)
        # On resuming, Lightning restores the groups but freezes their layers again.
        self.make_trainable(module.net[max(0, 4 - 2 * epoch) :])


class FreezeUnderDDP(Unfreeze):
    """DDP never averages what was frozen when it was built, so the reference freezes later."""

    def setup(self, *_, **__):
        pass

    def on_fit_start(self, trainer, module):
        self.freeze_before_training(module)


def head_only(module):
    return adamw(module.net[4])


def _finetuning(stage):
    def run(strategy, callback):
        options = {"max_epochs": 4, "callbacks": [callback]}
        return fit(strategy, lambda: Net(head_only), lambda: options)

    reference = run("ddp_find_unused_parameters_true", FreezeUnderDDP())
    trainer = run(NAMES[stage], Unfreeze())
    assert_close(outcome(trainer), outcome(reference))
    assert len(trainer.optimizers[0].param_groups) == 3
    assert_holds_a_share(trainer.optimizers, reference.optimizers)


@all_stages
def test_finetuning_unfreezes(pool2, stage):
    pool2.run(_finetuning, stage)


def _precision(stage, precision):
    assert_fits_as_ddp(stage, Net, lambda: {"precision": precision, "gradient_clip_val": 0.5})


@all_stages
@pytest.mark.parametrize("precision", ["32-true", "64-true", "bf16-mixed"])
def test_precision(pool2, stage, precision):
    pool2.run(_precision, stage, precision)


def _bf16_true(stage):
    reference, trainer = (
        fit(name, lambda: Net(adamw), lambda: {"precision": "bf16-true"})
        for name in ("ddp", NAMES[stage])
    )
    ours, theirs = outcome(trainer), outcome(reference)
    assert_close(ours["weights"], theirs["weights"])
    assert_close(ours["logged"], theirs["logged"])
    assert_holds_a_share(trainer.optimizers, reference.optimizers)


@both_stages
def test_bf16_true(pool2, stage):
    pool2.run(_bf16_true, stage)


def _masters(stage):
    def ones(seed):
        model = make_model(seed)
        nn.init.ones_(model[4].bias)
        return model

    def bias_after(**options):
        module = Net(lambda module: torch.optim.Adam(module.parameters(), lr=1e-3), ones)
        make_trainer(ShardedStrategy(stage=stage, **options), precision="bf16-true").fit(module)
        return module.net[4].bias

    assert (bias_after() == 1).all()
    assert (bias_after(master_weights=True) != 1).any()


@both_stages
def test_master_weights_let_small_updates_add_up(pool2, stage):
    pool2.run(_masters, stage)


class Overflowing(Net):
    def training_step(self, rows, index):
        self.log("scale", self.trainer.precision_plugin.scaler.get_scale())
        return self.loss(rows) * (1e30 if (index, this_rank()) == (2, 1) else 1)

    def on_before_optimizer_step(self, optimizer):
        self.log("finite", float(grad_norm(self, 2)["grad_2.0_norm_total"].isfinite()))


def _overflow(stage):
    def options():
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "gradient_clip_val": 0.5}

    trainer = assert_fits_as_ddp(stage, Overflowing, options)
    assert trainer.precision_plugin.scaler.get_scale() == 64


@all_stages
def test_overflow_on_one_rank_skips_the_step_on_all(pool2, stage):
    pool2.run(_overflow, stage)


class Buffers(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, module, *_):
        self.seen.append([buffer.clone() for buffer in module.buffers()])

    on_validation_batch_end = on_train_batch_end


def _buffers(stage, ignored, options):
    def run(strategy):
        module, buffers = Net(build=normalised_model), Buffers()
        module._ddp_params_and_buffers_to_ignore = [f"net.1.{name}" for name in ignored]
        trainer = make_trainer(
            strategy, accumulate_grad_batches=2, num_sanity_val_steps=1, callbacks=[buffers]
        )
        trainer.fit(module, loader(5), loader(2, seed=1))
        return outcome(trainer), buffers.seen

    assert_close(run(ShardedStrategy(stage=stage, **options)), run(DDPStrategy(**options)))


@both_stages
@pytest.mark.parametrize(
    ("ignored", "options"), [((), {}), (["running_var"], {}), ((), {"broadcast_buffers": False})]
)
def test_batch_norm_buffers_are_ddps_after_every_batch(pool2, stage, ignored, options):
    pool2.run(_buffers, stage, ignored, options)


def _evaluate(stage):
    def run(strategy):
        trainer, module = make_trainer(strategy), Net(build=normalised_model)
        results = [trainer.validate(module, loader(), verbose=False)]
        trainer.fit(module)
        results.append(trainer.test(module, loader(), verbose=False))
        return results, trainer.predict(module, loader()), outcome(trainer)

    assert_close(run(NAMES[stage]), run("ddp"))


@both_stages
def test_validate_test_and_predict(pool2, stage):
    pool2.run(_evaluate, stage)


def _fit_twice(stage, keeps_optimizer):
    def configure(module):
        if not (keeps_optimizer and hasattr(module, "kept")):
            optimizer = adamw(module)
            module.kept = [optimizer], [halving(optimizer)]
        return list(module.kept[0]), module.kept[1]

    def run(strategy):
        first, second, module = make_trainer(strategy), make_trainer(strategy), Net(configure)
        first.fit(module)
        first.fit_loop.max_epochs = 3
        first.fit(module)
        second.fit(module)
        return outcome(first)["logged"], outcome(second)

    assert_close(run(NAMES[stage]), run("ddp"))


@all_stages
@pytest.mark.parametrize("keeps_optimizer", [False, True])
def test_fit_again_with_the_same_trainer_and_with_another(pool2, stage, keeps_optimizer):
    pool2.run(_fit_twice, stage, keeps_optimizer)


def _other_layers_next():
    def run(strategy):
        trainer, module = make_trainer(strategy, max_epochs=1), Net(head_only)
        trainer.fit(module)
        _first = trainer.optimizers
        module.zero_grad()
        module._configure, trainer.fit_loop.max_epochs = lambda module: sgd(module.net[0]), 2
        trainer.fit(module)
        return outcome(trainer)

    assert_close(run("shardwise"), run("ddp"))


def test_a_second_fit_averages_the_layers_that_only_the_first_trained(pool2):
    pool2.run(_other_layers_next)


def _tuned(stage, folder):
    def run(strategy):
        module = Net(lambda module: torch.optim.SGD(module.parameters(), module.lr, 0.9))
        module.lr = 0.1
        trainer = make_trainer(strategy, default_root_dir=folder)
        finder = Tuner(trainer).lr_find(module, max_lr=0.1, num_training=14)
        trainer.fit(module)
        return finder.results, outcome(trainer)

    assert_close(run(NAMES[stage]), run("ddp"))


@both_stages
def test_the_learning_rate_finder(pool2, tmp_path, stage):
    pool2.run(_tuned, stage, tmp_path)


def _plain_after_fit():
    module = fit("shardwise", lambda: Net(lambda module: sgd(module.net[2:]))).lightning_module
    if this_rank() == 0:
        module.loss(loader().dataset).backward()
        assert {type(param.grad) for param in module.parameters()} == {torch.Tensor}


def test_after_fit_one_rank_can_run_backward_alone(pool2):
    pool2.run(_plain_after_fit, timeout=60)


def _weight_averaging(stage):
    assert_fits_as_ddp(
        stage,
        lambda: Net(build=normalised_model),
        lambda: {"max_epochs": 4, "callbacks": [StochasticWeightAveraging(0.01, 2)]},
    )


@both_stages
def test_stochastic_weight_averaging(pool2, stage):
    pool2.run(_weight_averaging, stage)


def _compiled():
    graphs = []

    def build(seed):
        return torch.compile(make_model(seed), backend=lambda graph, _: graphs.append(1) or graph)

    trainer = fit("shardwise", lambda: Net(build=build))
    assert graphs  # although the forward pass runs inside `step`, which is never compiled
    assert_close(outcome(trainer), outcome(fit("ddp", lambda: Net(build=build))))


def test_a_compiled_model_is_still_compiled(pool2):
    pool2.run(_compiled)


class Recomputed(Net):
    def forward(self, rows):
        return checkpoint(self.net[2:], self.net[:2](rows), use_reentrant=True)


def _reentrant():
    trainer = assert_fits_as_ddp(2, Recomputed)
    assert_same_on_all_ranks(trainer.lightning_module.parameters())
    assert_fits_as_ddp(ShardedStrategy(stage=1, find_unused_parameters=False), Recomputed)
    with pytest.raises(RuntimeError, match="find_unused_parameters=False"):
        fit(NAMES[1], Recomputed)


def test_reentrant_activation_checkpointing(pool2):
    pool2.run(_reentrant)
