"""Manual optimization gives what `strategy="ddp"` gives."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from lightning.pytorch.utilities import grad_norm
from torch import nn

from shardwise.adapters.lightning.unified import ShardedStrategy
from tests.lightning_adapter.support import (
    Net,
    adamw,
    all_stages,
    assert_fits_as_ddp,
    both_stages,
    collectives_so_far,
    fit,
    loader,
    normalised_model,
    outcome,
    sgd,
)
from tests.support.reference import assert_close, make_model, this_rank


class GAN(Net):
    def __init__(self, toggles):
        super().__init__(build=normalised_model)
        self.critic = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 1))
        self.automatic_optimization, self._toggles = False, toggles

    def training_step(self, rows, index):
        generator, critic = self.optimizers()
        self.update(generator, lambda: self.critic(self(rows)).square().mean())
        real = rows[:, :3]
        self.update(
            critic, lambda: (self.critic(real) - self.critic(self(rows)) - 1).square().mean()
        )
        for scheduler in self.lr_schedulers():
            scheduler.step()

    def update(self, optimizer, loss):
        if self._toggles:
            self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss())
        self.clip_gradients(optimizer, 0.1, "norm")
        optimizer.step()
        if self._toggles:
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [
            {"optimizer": each, "lr_scheduler": torch.optim.lr_scheduler.ExponentialLR(each, 0.9)}
            for each in (sgd(self.net), sgd(self.critic))
        ]


def _gan(stage, toggles):
    trainer = assert_fits_as_ddp(
        stage,
        lambda: GAN(toggles),
        ddp="ddp_find_unused_parameters_true",
        val_dataloaders=loader(2, seed=1),
    )
    assert trainer.global_step == 16


@all_stages
@pytest.mark.parametrize("toggles", [True, False])
def test_two_optimizers(pool2, stage, toggles):
    pool2.run(_gan, stage, toggles)


class Accumulating(Net):
    def __init__(self):
        super().__init__(adamw)
        self.automatic_optimization, self.communicated = False, []

    def training_step(self, rows, index):
        optimizer, is_last = self.optimizers(), index % 2 == 1
        before = collectives_so_far()
        with optimizer.toggle_model(sync_grad=is_last):
            self.manual_backward(self.loss(rows))
        self.communicated.append(collectives_so_far() > before)
        if is_last:
            self.log_dict(grad_norm(self, 2))
            optimizer.step()
            optimizer.zero_grad()


def _accumulating(stage):
    trainer = assert_fits_as_ddp(ShardedStrategy(stage=stage, transport="native"), Accumulating)
    assert trainer.lightning_module.communicated == [False, True] * 4


@both_stages
def test_toggle_model_can_hold_back_the_average(pool2, stage):
    pool2.run(_accumulating, stage)


class WithClosure(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, rows, index):
        optimizer = self.optimizers()

        def closure():
            optimizer.zero_grad()
            self.manual_backward(self.loss(rows))

        optimizer.step(closure=closure)


def _closure(stage):
    assert_fits_as_ddp(stage, WithClosure)


@both_stages
def test_a_closure(pool2, stage):
    pool2.run(_closure, stage)


def _pruning(stage):
    def options():
        return {"callbacks": [ModelPruning("l1_unstructured", amount=0.3)], "max_epochs": 3}

    # One seed, since the callback copies the weights before the ranks have made them equal.
    assert_fits_as_ddp(stage, lambda: Net(build=lambda rank: make_model()), options)


@both_stages
def test_pruning_which_rewinds_weights_through_data(pool2, stage):
    pool2.run(_pruning, stage)


class OwnOptimizer(WithClosure):
    def training_step(self, rows, index):
        self.manual_backward(self.loss(rows + this_rank()))
        torch.optim.SGD(self.net[0].parameters(), lr=0.1).step()

    def configure_optimizers(self):
        return sgd(self.net[2:])


def _own_optimizer():
    assert_close(*(outcome(fit(strategy, OwnOptimizer)) for strategy in ("shardwise", "ddp")))


def test_an_optimizer_unknown_to_the_trainer_gets_the_averaged_gradients(pool2):
    pool2.run(_own_optimizer)
