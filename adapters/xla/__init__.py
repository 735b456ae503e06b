"""The interface of torch_xla's `ZeroRedundancyOptimizer`, on torch.distributed.

XLA devices are not supported: this is for moving a torch_xla script to GPUs or CPUs.
"""

from ._optimizer import ZeroRedundancyOptimizer

__all__ = ["ZeroRedundancyOptimizer"]
