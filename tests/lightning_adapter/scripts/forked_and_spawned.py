"""Trains through the launchers that start ranks from a function. Usage: script.py FOLDER"""

import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader

from tests.lightning_adapter.support import Net, loader, sgd, state_elements


class Reporting(Net):
    def on_train_end(self):
        self.trainer.callback_metrics["held"] = torch.tensor(
            state_elements(self.trainer.optimizers)
        )


def with_trainer(strategy):
    module = Reporting()
    trainer = lightning.Trainer(
        strategy=strategy, accelerator="cpu", devices=2, max_epochs=2, barebones=True
    )
    trainer.fit(module)
    return module.state_dict(), int(trainer.callback_metrics["held"])


def with_fabric(fabric):
    module = Net()
    model, optimizer = fabric.setup(module, sgd(module))
    batches = fabric.setup_dataloaders(DataLoader(loader().dataset, 6, shuffle=True))
    for rows in [*batches, *batches]:
        optimizer.zero_grad()
        fabric.backward((model(rows) - 1).square().mean())
        optimizer.step()
    # As plain data: a tensor's shared memory would go with this process.
    weights = {key: value.tolist() for key, value in model.state_dict().items()}
    return weights, state_elements([optimizer])


if __name__ == "__main__":
    fabric = lightning.Fabric(strategy="shardwise_notebook", accelerator="cpu", devices=2)
    weights, held = fabric.launch(with_fabric)
    results = {
        "fabric fork": ({key: torch.tensor(value) for key, value in weights.items()}, held),
        "fork": with_trainer("shardwise_notebook"),
        "spawn": with_trainer("shardwise_spawn"),
    }
    torch.save(results, Path(sys.argv[1]) / "results.pt")
