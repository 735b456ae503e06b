"""A LightningCLI program. Afterwards it fits again, and rank 0 raises. Usage: script.py OPTIONS"""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.cli import LightningCLI

from tests.lightning_adapter.support import Net, state_elements


class Model(Net):
    def __init__(self):
        super().__init__()


class Failing(Net):
    def on_before_backward(self, loss):
        if self.global_step == 2 and self.global_rank == 0:
            raise ZeroDivisionError("rank 0 gives up")


if __name__ == "__main__":
    trainer = LightningCLI(Model).trainer
    if trainer.is_global_zero:
        result = trainer.lightning_module.state_dict(), state_elements(trainer.optimizers)
        torch.save(result, Path(trainer.default_root_dir) / "results.pt")
    trainer = lightning.Trainer(
        strategy="shardwise", accelerator="cpu", devices=2, max_epochs=1, barebones=True
    )
    trainer.fit(Failing())
