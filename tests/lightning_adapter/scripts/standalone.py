"""Runs under torchrun with `pytorch_lightning` alone, and ends with an exception on rank 1."""

# ruff: noqa: E402
import sys

sys.modules["lightning"] = None

import lightning_fabric
import pytorch_lightning
import torch
from pytorch_lightning.callbacks import OnExceptionCheckpoint

from shardwise import ShardedOptimizer
from shardwise.adapters._lightning import _trainer
from shardwise.adapters.lightning import ShardedStrategy
from tests.support.reference import assert_close, batch, make_model, this_rank


class Net(pytorch_lightning.LightningModule):
    def __init__(self, fails=False):
        super().__init__()
        self.net, self._fails = make_model(), fails

    def training_step(self, rows):
        if self._fails and self.global_step == 2 and this_rank() == 1:
            raise ZeroDivisionError("rank 1 gives up")
        return (self.net(rows) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self):
        return (batch(step, this_rank()) for step in range(4))


def with_trainer(strategy, fails=False, **options):
    trainer = pytorch_lightning.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=2,
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        default_root_dir=sys.argv[1],
        **options,
    )
    trainer.fit(Net(fails))
    return trainer.lightning_module.state_dict(), trainer.optimizers[0]


def with_fabric(strategy):
    fabric = lightning_fabric.Fabric(strategy=strategy, accelerator="cpu", devices=2)
    fabric.launch()
    with fabric.init_module():
        module = Net()
    model, optimizer = fabric.setup(module, module.configure_optimizers())
    for rows in module.train_dataloader():
        optimizer.zero_grad()
        fabric.backward(model.training_step(rows))
        optimizer.step()
    return model.state_dict(), optimizer


expected, _ = with_trainer("ddp")
for weights, optimizer in (
    with_trainer("shardwise"),
    with_trainer(ShardedStrategy(stage=1)),
    with_trainer("shardwise_stage_3"),
    with_fabric("shardwise_stage_3_offload"),
    with_fabric("shardwise"),
    with_fabric("shardwise_stage_1"),
):
    assert_close(weights, expected)
    assert isinstance(optimizer, ShardedOptimizer)
print(f"rank {this_rank()} matched ddp", flush=True)

_trainer.SECONDS_AFTER_EXCEPTION = 1
with_trainer("shardwise", fails=True, callbacks=[OnExceptionCheckpoint(sys.argv[1])])
