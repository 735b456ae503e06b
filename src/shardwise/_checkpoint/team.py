"""Keeping ranks in step during a save or load: a failure on one is an error on all."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from shardwise import _torch_private
from shardwise._transport.group import Group, named, peer_errors
from shardwise._transport.rendezvous import meet

from .api import Models
from .errors import CheckpointError
from .optimizers import common_group, parameters_of

T = TypeVar("T")

_PARTING_SECONDS = 10.0


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"


def placement(
    model: Models, optimizers: Mapping[str, Optimizer], process_group: dist.ProcessGroup | None
) -> tuple[dist.ProcessGroup | None, torch.device | None]:
    """The group to talk on, and this rank's device, for a backend that has no CPU side."""
    modules = model.values() if isinstance(model, Mapping) else [model]
    params = [param for each in optimizers.values() for param in parameters_of(each)]
    params += (p for each in modules if isinstance(each, nn.Module) for p in each.parameters())
    device = next((param.device for param in params if param.device.type != "cpu"), None)
    return common_group(optimizers.values()) if process_group is None else process_group, device


class Team:
    """The ranks of one call, all known to have come. Used on the calling thread only."""

    def __init__(
        self,
        operation: str,
        process_group: dist.ProcessGroup | None,
        device: torch.device | None,
        timeout: float | None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.operation = operation
        self.group = Group.resolve(process_group, device)
        self.rank, self.size = self.group.rank, self.group.size
        meet(self.group.process_group, operation, timeout)

    def gather(self, value: T) -> list[T]:
        with named(self.operation):
            return self.group.gather_objects(value)

    def from_first(self, value: T) -> T:
        with named(self.operation):
            first: T = self.group.broadcast_object(value, 0)
        return first

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No rank leaves the block until all can. The block itself must not communicate."""
        try:
            yield
        except Exception as error:
            self.gather(_describe(error))
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise CheckpointError(f"{self.operation} failed on rank {rank}: {failure}")


class BackgroundTeam:
    """The same ranks, for a thread that runs beside training.

    It talks through the store, since a collective could pair with one of training's. It polls,
    since a blocking wait would hold the store's connection against the training thread.
    """

    def __init__(self, team: Team, save_name: str) -> None:
        self._operation, self._rank, self._size = team.operation, team.rank, team.size
        self._prefix = f"shardwise/checkpoint/{save_name}"
        if team.size > 1:
            assert team.group.process_group is not None
            self._store = _torch_private.group_store(team.group.process_group)
            self._timeout = team.group.timeout

    def run(
        self, write: Callable[[], None], commit: Callable[[], None], discard: Callable[[], None]
    ) -> None:
        """All ranks `write`; then rank 0 does `commit`, or `discard` after any failure."""
        if self._rank == 0:
            self._lead(write, commit, discard)
        else:
            self._follow(write)

    def _lead(
        self, write: Callable[[], None], commit: Callable[[], None], discard: Callable[[], None]
    ) -> None:
        others = range(1, self._size)
        verdict = ""
        try:
            try:
                write()
            finally:
                reports = self._take([f"written/{rank}" for rank in others], "every rank's data")
            for rank, failure in zip(others, reports, strict=True):
                if failure:
                    raise CheckpointError(f"{self._operation} failed on rank {rank}: {failure}")
            commit()
        except Exception as error:
            verdict = _describe(error)
            discard()
            raise
        finally:
            self._announce([f"{self._prefix}/verdict/{rank}" for rank in others], verdict)

    def _follow(self, write: Callable[[], None]) -> None:
        report = ""
        try:
            write()
        except Exception as error:
            report = _describe(error)
            raise
        finally:
            with named(self._operation), peer_errors():
                self._store.set(f"{self._prefix}/written/{self._rank}", report)
            [verdict] = self._take([f"verdict/{self._rank}"], "rank 0's commit")
        if verdict:
            raise CheckpointError(f"Rank 0 did not commit the checkpoint: {verdict}")

    def _take(self, names: Sequence[str], what: str) -> list[str]:
        keys = [f"{self._prefix}/{name}" for name in names]
        if not keys:
            return []
        with named(self._operation), peer_errors():
            came = _wait(lambda: self._store.check(keys), self._timeout)
            values = [self._store.get(key).decode() for key in keys] if came else []
        if not came:
            raise CheckpointError(
                f"{self._operation} waited {self._timeout:g} s, the process group's timeout, for "
                f"{what}. A rank has died, or the disk is slower than that."
            )
        with contextlib.suppress(RuntimeError):  # the store's host may leave once this is seen
            for key in keys:
                self._store.delete_key(key)
        return values

    def _announce(self, keys: Sequence[str], verdict: str) -> None:
        # Rank 0 may host the store, so it stays until the others have taken the verdict. Their
        # absence cannot change an outcome that is already on disk.
        with contextlib.suppress(RuntimeError):
            for key in keys:
                self._store.set(key, verdict)
            _wait(lambda: not any(self._store.check([key]) for key in keys), _PARTING_SECONDS)


def _wait(condition: Callable[[], bool], timeout: float) -> bool:
    deadline, pause = time.monotonic() + timeout, 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return True
