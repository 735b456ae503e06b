"""Real Trainers and Fabrics on a pool's ranks, and their comparison with `strategy="ddp"`."""

import copy
import logging
import warnings

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import DataLoader

import shardwise.adapters.lightning  # noqa: F401
from shardwise._comm.group import Group
from tests.support.reference import assert_close, make_model, this_rank, world_size

NAMES = {1: "shardwise_stage_1", 2: "shardwise", 3: "shardwise_stage_3"}
both_stages = pytest.mark.parametrize("stage", [1, 2], ids=["stage1", "stage2"])
all_stages = pytest.mark.parametrize("stage", [1, 2, 3], ids=["stage1", "stage2", "stage3"])


class PoolEnvironment(LightningEnvironment):
    """The ranks exist, and so does their process group."""

    creates_processes_externally = True

    def local_rank(self):
        return this_rank()


class Record(Logger):
    name, version = "record", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({**metrics, "step": step})

    def log_hyperparams(self, params):
        pass


def quieten():
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", message=".*lr_scheduler.step.*")
    warnings.filterwarnings("error", message=".*learning rate scheduler initialization.*")


def make_trainer(strategy, trainer_class=lightning.Trainer, plugins=(), **options):
    quieten()
    defaults = {
        "max_epochs": 2,
        "logger": Record(),
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return trainer_class(
        accelerator="cpu",
        devices=world_size(),
        strategy=strategy,
        plugins=[PoolEnvironment(), *plugins],
        **{**defaults, **options},
    )


def make_fabric(strategy, plugins=(), **options):
    quieten()
    fabric = lightning.Fabric(
        accelerator="cpu",
        devices=world_size(),
        strategy=strategy,
        plugins=[PoolEnvironment(), *plugins],
        **options,
    )
    fabric.launch()
    return fabric


def loader(batches=4, seed=0):
    """Each step covers 12 rows, on 1, 2 or 3 ranks alike."""
    rows = torch.randn(12 * batches, 7, generator=torch.Generator().manual_seed(seed))
    return DataLoader(rows, batch_size=12 // world_size())


def normalised_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(7, 13, bias=False), nn.BatchNorm1d(13), nn.Tanh(), nn.Linear(13, 3)
    )


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9)


def adamw(module):
    return torch.optim.AdamW(module.parameters(), lr=0.01, weight_decay=0.1)


class Net(lightning.LightningModule):
    """Each rank starts from other weights, which the strategy must make equal."""

    def __init__(self, configure=sgd, build=make_model):
        super().__init__()
        self.net, self._configure = build(this_rank()), configure

    def forward(self, rows):
        return self.net(rows)

    def loss(self, rows):
        return (self(rows) - 1).float().square().mean()

    def training_step(self, rows, index):
        loss = self.loss(rows)
        self.log("loss", loss)
        return loss

    def validation_step(self, rows, index):
        self.log("validation", self.loss(rows), sync_dist=True)

    def test_step(self, rows, index):
        self.log("test", self.loss(rows), sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        if self.logger:  # directly, since `log_dict` would take most of the tests' time
            self.logger.log_metrics(grad_norm(self, 2), self.global_step)

    def configure_optimizers(self):
        return self._configure(self)

    def train_dataloader(self):
        return loader()


def outcome(trainer):
    return {
        "weights": copy.deepcopy(trainer.lightning_module.state_dict()),
        "logged": trainer.logger.rows,
        "rates": [[group["lr"] for group in each.param_groups] for each in trainer.optimizers],
        "steps": trainer.global_step,
    }


def state_elements(optimizers):
    inner = [getattr(optimizer, "local_optimizer", optimizer) for optimizer in optimizers]
    entries = [entry for optimizer in inner for entry in optimizer.state.values()]
    return sum(value.numel() for entry in entries for value in entry.values() if value.dim())


def assert_holds_a_share(sharded, plain):
    shares = [None] * world_size()
    dist.all_gather_object(shares, state_elements(sharded))
    assert sum(shares) == state_elements(plain) > 0
    assert max(shares) < 1.4 * sum(shares) / len(shares), shares


def fit(strategy, make_module, make_options=dict, **fit_options):
    trainer = make_trainer(strategy, **make_options())
    trainer.fit(make_module(), **fit_options)
    return trainer


def assert_fits_as_ddp(strategy, make_module, make_options=dict, ddp="ddp", **fit_options):
    """`strategy` may be a stage. Returns the sharded run's Trainer."""
    reference = fit(ddp, make_module, make_options, **fit_options)
    trainer = fit(NAMES.get(strategy, strategy), make_module, make_options, **fit_options)
    assert_close(outcome(trainer), outcome(reference))
    assert_holds_a_share(trainer.optimizers, reference.optimizers)
    return trainer


def collectives_so_far():
    """The channels' own counts, which miss only what goes through shared memory."""
    group = Group(dist.group.WORLD)
    backends = dist.group.WORLD, group.data(torch.device("cpu"))._backend
    return group.control.count + sum(each._get_sequence_number_for_group() for each in backends)
