"""The exchanges of a rare collective call, such as a save, with errors that name the call.

It begins with a rendezvous through the store, so a rank that comes alone never pairs with a
training collective. Rank 0 posts a fresh token, the others sign it, and rank 0 gives the verdict.
No rank keeps a count, so a failure or a restarted job leaves nothing to fall out of step.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from shardwise._comm import control
from shardwise._comm.channel import named, peer_errors
from shardwise._comm.group import Group, GroupOrMesh

T = TypeVar("T")
# The rank that saves alone is nearly always rank 0, and so is the rank that comes late for a good
# reason. Hence rank 0 waits this long, and the others as long as the process group would.
FIRST_RANK_SECONDS = 60.0
_CALL = "shardwise/meeting"


class Ranks:
    """The ranks of a process group, inside one call that all of them make.

    Building this communicates nothing. Every method is collective, and none waits for a device.

    Args:
        operation: What to call it in errors.
        process_group: By default, all ranks; or this process alone, if there is no group.
        device: This rank's device, used only if the hosts cannot reach one another through gloo.
        error: What `together` raises for another rank's failure.
    """

    def __init__(
        self,
        operation: str,
        process_group: GroupOrMesh = None,
        device: torch.device | None = None,
        error: type[Exception] = RuntimeError,
    ) -> None:
        self._group, self._error = Group.resolve(process_group, device), error
        self.operation, self.process_group = operation, self._group.process_group
        self.rank, self.size = self._group.rank, self._group.size

    def rendezvous(self, timeout: float | None = None) -> "Ranks":
        """Return once all ranks have come, or raise. For calls that scripts put under `if rank`."""
        rendezvous(self._group, self.operation, timeout)
        return self

    def gather(self, value: T) -> list[T]:
        with named(self.operation):
            return control.gather_objects(self._group, value)

    def broadcast(self, value: T, source: int = 0) -> T:
        with named(self.operation):
            sent: T = control.broadcast_object(self._group, value, source)
        return sent

    @contextmanager
    def comparing(self, what: str) -> Iterator[list[str]]:
        """The block lists facts. Its error on any rank, or a difference, is raised on all."""
        with named(self.operation), control.comparing(self._group, what) as facts:
            yield facts

    @contextmanager
    def together(self) -> Iterator[None]:
        """No rank leaves the block until all can. The block itself must not communicate."""
        try:
            yield
        except Exception as error:
            self.gather(
                str(error) if type(error) is self._error else f"{type(error).__name__}: {error}"
            )
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure is not None:
                raise self._error(f"{self.operation} failed on rank {rank}: {failure}")


def rendezvous(ranks: Group, operation: str, timeout: float | None = None) -> None:
    """Return once every rank has called this with the same `operation`."""
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if ranks.size == 1:
        return
    if timeout is None:
        timeout = min(FIRST_RANK_SECONDS, ranks.timeout) if ranks.rank == 0 else ranks.timeout
    with named(operation), peer_errors():
        if ranks.rank == 0:
            met = _call(ranks.store, ranks.size, operation, timeout)
        else:
            met = _answer(ranks.store, operation, timeout)
    if not met:
        raise RuntimeError(
            f"{operation} is collective: every rank must call it, but not all {ranks.size} did "
            f"while rank {ranks.rank} waited (at most {timeout:g} s). Do not put it under "
            "`if rank == 0`. If ranks may be further apart than that, call "
            "torch.distributed.barrier() first."
        )


def polls(timeout: float, pause: float = 0.0005) -> Iterator[None]:
    """A blocking wait would hold the store's connection against other threads."""
    deadline = time.monotonic() + timeout
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        yield


def _call(store: Any, size: int, operation: str, timeout: float) -> bool:
    key = f"{_CALL}/{secrets.token_hex(8)}/{operation}"
    store.set(_CALL, key)
    met = any(store.add(f"{key}/signed", 0) == size - 1 for _ in polls(timeout))
    store.set(f"{key}/verdict", "met" if met else "failed")
    return met


def _answer(store: Any, operation: str, timeout: float) -> bool:
    signed = None
    for _ in polls(timeout):
        # Read before the verdict: rank 0 posts a new token only after its verdict on the last.
        key = store.get(_CALL).decode() if store.check([_CALL]) else ""
        if signed is not None and store.check([f"{signed}/verdict"]):
            return bool(store.get(f"{signed}/verdict") == b"met")
        if key != signed and key.endswith(f"/{operation}") and not store.check([f"{key}/verdict"]):
            store.add(f"{key}/signed", 1)
            signed = key
    if signed is not None:
        store.add(f"{signed}/signed", -1)
    return False
