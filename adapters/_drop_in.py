"""The base class of the stand-ins for torch's and fairscale's sharded optimizers."""

import torch.distributed as dist
from torch.optim import Optimizer

from shardwise.integration import DropIn


class WithRanks(DropIn):
    """A drop-in with the attributes that torch's ZeRO and fairscale's `OSS` share."""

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
