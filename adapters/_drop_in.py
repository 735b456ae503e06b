"""What the stand-ins for torch's and fairscale's sharded optimizers have in common."""

import torch.distributed as dist
from torch.optim import Optimizer

from shardwise.integration import DropIn


class WithRanks(DropIn):
    """The attributes that torch's class and fairscale's share."""

    @property
    def optim(self) -> Optimizer:
        """The optimizer that steps this rank's pieces."""
        return self.local_optimizer

    @property
    def rank(self) -> int:
        return 0 if self.process_group is None else self.process_group.rank()

    @property
    def global_rank(self) -> int:
        return 0 if self.process_group is None else dist.get_rank()

    @property
    def world_size(self) -> int:
        return 1 if self.process_group is None else self.process_group.size()
