"""Stands in for `deepspeed.runtime.dataloader`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

__all__ = ["DeepSpeedDataLoader", "RepeatingLoader"]


class DeepSpeedDataLoader(DataLoader[Any]):
    """The loader that `initialize` builds from `training_data`.

    As in DeepSpeed, every epoch has one order unless you call `data_sampler.set_epoch`.
    """

    @property
    def data_sampler(self) -> Any:
        return self.sampler


class RepeatingLoader:
    """An endless iterator, which starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)
