"""An adapter for a small trainer: torchrun --nproc-per-node 2 examples/own_adapter.py"""

import contextlib

import torch
import torch.distributed as dist
from torch import nn

import shardwise
from shardwise.integration import DataParallel, Ranks, sync_module


class Trainer:
    """Stands for somebody's framework. It knows nothing of sharding."""

    def __init__(self, model, optimizer, accumulate=2):
        self.model, self.optimizer, self.accumulate = model, optimizer, accumulate

    def fit(self, batches):
        for number, (inputs, targets) in enumerate(batches, 1):
            is_last = number % self.accumulate == 0
            with contextlib.nullcontext() if is_last else self.accumulating():
                nn.functional.mse_loss(self.model(inputs), targets).backward()
            if is_last:
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
                self.optimizer.step()
                self.optimizer.zero_grad()

    def accumulating(self):
        return contextlib.nullcontext()

    def save(self, path):
        torch.save({"model": self.model.state_dict(), "state": self.optimizer.state_dict()}, path)


class ShardedTrainer(Trainer):
    """The adapter: the same arguments, and `ShardedOptimizer`'s options."""

    def __init__(self, model, optimizer, accumulate=2, **options):
        ranks = Ranks("ShardedTrainer", options.get("process_group"))
        # A mistake on one rank then raises on all, where the others would have waited for it.
        with ranks.comparing("trainers") as facts:
            if accumulate < 1:
                raise ValueError(f"accumulate must be 1 or more, not {accumulate}.")
            facts.append(f"accumulate={accumulate}")
        sync_module(model, ranks.process_group)
        optimizer = shardwise.shard_optimizer(optimizer, stage=2, **options)
        wrapped = DataParallel(model, [optimizer], ranks.process_group)
        super().__init__(wrapped, optimizer, accumulate)

    def accumulating(self):
        return self.model.no_sync()

    def save(self, path):
        """Every rank calls this, and the first writes the trainer's usual file."""
        ranks = Ranks("ShardedTrainer.save", self.optimizer.process_group).rendezvous()
        self.optimizer.consolidate_state_dict(to=0)
        with ranks.together():  # no rank goes on before the file is there
            if ranks.rank == 0:
                Trainer(self.model.module, self.optimizer).save(path)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    batches = [(inputs, inputs.sum(1, keepdim=True)) for inputs in torch.randn(200, 16, 8)]
    ShardedTrainer(model, torch.optim.AdamW(model.parameters(), lr=0.01)).fit(batches)
    if dist.get_rank() == 0:
        inputs = torch.randn(1000, 8)
        loss = nn.functional.mse_loss(model.eval()(inputs), inputs.sum(1, keepdim=True))
        print(f"loss {loss:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
