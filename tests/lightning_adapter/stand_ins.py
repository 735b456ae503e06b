"""Ranks in which the stand-ins have taken over, and programs to run on them and the originals."""

import lightning
import lightning_fabric
import pytorch_lightning
import torch

from shardwise.adapters._lightning._stand_in import take_over
from tests.lightning_adapter.support import make_fabric
from tests.support.reference import batch, make_model, this_rank

BOTH = {"DeepSpeedStrategy", "FSDPStrategy"}


def standing_in(function, *args, **kwargs):
    """Call `function` as under `shardwise run`. That lasts, so the pool must be the file's own."""
    for package in (lightning, lightning_fabric, pytorch_lightning):
        take_over(package, BOTH)
    return function(*args, **kwargs)


def of_trainer(name):
    return getattr(lightning.pytorch.strategies, name)


def of_fabric(name):
    return getattr(lightning.fabric.strategies, name)


def crossed_groups(module):
    """An optimizer whose order is not the model's, with equal shapes that could be mixed up."""
    params = list(module.parameters())[::-1]
    groups = [{"params": params[::2], "weight_decay": 0.0}, {"params": params[1::2]}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.1)


def train(fabric, model, optimizer, steps, scheduler=None, clears=True, **clipping):
    for step in steps:
        fabric.backward((model(batch(step, this_rank())) - 1).square().mean())
        if clipping:
            fabric.clip_gradients(model, optimizer, **clipping)
        optimizer.step()
        if scheduler:
            scheduler.step()
        if clears:
            optimizer.zero_grad()


def set_up(strategy, configure=crossed_groups, **options):
    fabric, model = make_fabric(strategy, **options), make_model()
    return fabric, *fabric.setup(model, configure(model))
