"""Checks that the ranks agree on values which only their devices know.

Reading one at once would drain the device in every step. So in steady steps the verdict is copied
without blocking, and read in the next step, or before a save, a read or `close`.
"""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwise._comm.group import Group, OutOfStepError
from shardwise._utils.devices import Download

# Relative. Different models of GPU may round a sum differently.
_TOLERANCE = 1e-5
# Gives whether the ranks differ; and what to say if they do.
_Verdict = tuple[Callable[[], bool], str]
_TOO_LATE = " The last step was made that way: restart from a checkpoint."


class DeviceChecks:
    """One optimizer's unread verdicts. Every rank has the same, so all raise together."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._trainable: list[bool] | None = None
        self._of_this_step: list[_Verdict] = []
        self._of_last_step: list[_Verdict] = []
        self._suspicions: list[_Verdict] = []

    def require_same(self, values: Sequence[Tensor], message: str) -> None:
        """Collective."""
        own = torch.cat([value.detach().reshape(-1).float() for value in values])
        own = own.nan_to_num(nan=-1.0)
        highest, spread = self._group.highest_and_spread(own)
        differs = (spread > _TOLERANCE * highest.abs()).any()
        self._of_this_step.append((Download(differs), message))

    def warn_if(self, flag: Tensor, message: str) -> None:
        """For what is only likely to be a fault."""
        self._warn()  # of the last step
        self._suspicions.append((Download(flag), message))
        if flag.is_cpu or self._trainable is None:
            self._warn()

    def _warn(self) -> None:
        while self._suspicions:
            is_so, message = self._suspicions.pop()
            if is_so():
                warnings.warn(message, stacklevel=2)

    def before_update(self, trainable: list[bool]) -> None:
        """Read the last step's verdicts; and this one's, if it is the first to train these."""
        earlier, self._of_last_step, self._of_this_step = self._of_last_step, self._of_this_step, []
        self._read(earlier, _TOO_LATE)
        if trainable != self._trainable:
            current, self._of_last_step = self._of_last_step, []
            self._read(current, "")
            self._trainable = trainable

    def finish(self) -> None:
        self._warn()
        earlier, self._of_last_step = self._of_last_step, []
        self._read(earlier, _TOO_LATE)

    def _read(self, verdicts: list[_Verdict], consequence: str) -> None:
        for differs, message in verdicts:
            if differs():
                self._of_last_step = []
                raise OutOfStepError(message + consequence)
