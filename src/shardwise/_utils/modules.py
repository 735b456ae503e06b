"""Facts about modules."""

from torch import nn


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)
