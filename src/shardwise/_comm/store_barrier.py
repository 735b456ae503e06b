"""A barrier through the c10d store, and `Ranks`, for rare collective calls such as a save.

Scripts tend to make these calls on rank 0 alone. A barrier through the store can never pair with a
training collective, so that mistake ends in an error which names the call.

Rank 0 posts a fresh token, the other ranks sign it, and rank 0 posts the verdict. No rank keeps a
count, so a failed call or a restarted job leaves nothing that could fall out of step. The
signatures also say whether an interrupt has left any rank inside an exchange on the control
channel. If so, the rest of the call communicates through the store too.
"""

import copy
import json
import pickle
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple, TypeVar, cast

import torch

from shardwise._comm.group import Group, GroupOrMesh, named, peer_errors
from shardwise._comm.sync import broadcast_object, comparing, gather_objects
from shardwise._utils import timeouts

T = TypeVar("T")
_CALL = "shardwise/barrier"


class _Call(NamedTuple):
    """What rank 0 posts. It is the one key that stays in the store."""

    token: str = ""
    # Empty once the verdict is in.
    operation: str = ""
    # The last call that all ranks signed. No later one can replace it before all have read it.
    completed: str = ""
    is_cut_short: bool = False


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
        self._store_prefixes: Iterator[str] | None = None

    def rendezvous(self, timeout: float | None = None) -> "Ranks":
        """Return once all ranks have come, or raise. For calls that scripts put under `if rank`."""
        self._store_prefixes = None
        if (call := store_barrier(self._group, self.operation, timeout)).is_cut_short:
            self._use_store(call.token)
        return self

    def _use_store(self, name: str) -> None:
        self._store_prefixes = (f"shardwise/gather/{name}/{number}" for number in count())
        self._store, self._timeout = self._group.c10d_store, self._group.timeout

    def gather(self, value: T) -> list[T]:
        with named(self.operation):
            if self._store_prefixes is not None:
                return self._gather_in_store(next(self._store_prefixes), value)
            return gather_objects(self._group, value)

    def broadcast(self, value: T, source: int = 0) -> T:
        sent: Any
        if self._store_prefixes is not None:
            sent = self.gather(value if self.rank == source else None)[source]
        else:
            with named(self.operation):
                sent = broadcast_object(self._group, value, source)
        return cast(T, sent)

    def _gather_in_store(self, prefix: str, value: T) -> list[T]:
        store, keys = self._store, [f"{prefix}/{rank}" for rank in range(self.size)]
        with peer_errors():
            store.set(keys[self.rank], pickle.dumps(value))
            have_come = any(store.check(keys) for _ in polls(self._timeout))
            values = list(map(pickle.loads, store.multi_get(keys))) if have_come else []
        if not have_come:
            raise self._error(
                f"{self.operation} waited {self._timeout:g} s, the process group's timeout, for "
                "the other ranks. A rank has died, or the disk is slower than that."
            )
        with suppress(RuntimeError):  # the store's host may leave once all have read
            if store.add(prefix, 1) == self.size:
                for key in [prefix, *keys]:
                    store.delete_key(key)
            if self.rank == 0:
                any(not store.check(keys[-1:]) for _ in polls(timeouts.STORE_HOST_LINGER))
        return values

    @contextmanager
    def comparing(self, what: str) -> Iterator[list[str]]:
        """The block lists facts. Its error on any rank, or a difference, is raised on all."""
        with named(self.operation), comparing(self._group, what) as facts:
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


def for_a_thread(ranks: Ranks, name: str) -> Ranks:
    """Return `Ranks` that use the c10d store. A thread's collective could pair with training's."""
    own = copy.copy(ranks)
    if ranks.size > 1:
        own._use_store(name)
    return own


def is_cut_short(ranks: Ranks) -> bool:
    """Tell, after a rendezvous, whether an interrupt has left the control channel unusable."""
    return ranks._store_prefixes is not None


def is_interrupted() -> bool:
    """Tell whether this thread is handling a KeyboardInterrupt or a SystemExit."""
    return isinstance(sys.exc_info()[1], KeyboardInterrupt | SystemExit)


def store_barrier(ranks: Group, operation: str, timeout: float | None = None) -> _Call:
    """Return once every rank has called this with the same `operation`, or raise on a timeout."""
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if ranks.size == 1:
        return _Call()
    if timeout is None:
        is_limited = ranks.rank == 0 or is_interrupted()
        timeout = min(timeouts.STORE_BARRIER, ranks.timeout) if is_limited else ranks.timeout
    with named(operation), peer_errors():
        call = (_lead if ranks.rank == 0 else _follow)(ranks, operation, timeout)
    if call is not None:
        return call
    advice = (
        "After an interrupt, a rank may be stuck in a collective that this one has left. Let the "
        "signal's handler set a flag, and stop on all ranks between two steps."
        if is_interrupted()
        else "Do not put it under `if rank == 0`. If ranks may be further apart than that, call "
        "torch.distributed.barrier() first."
    )
    raise RuntimeError(
        f"{operation} is collective: every rank must call it, but not all {ranks.size} did "
        f"while rank {ranks.rank} waited (at most {timeout:g} s). {advice}"
    )


def polls(timeout: float, pause: float = 0.0005) -> Iterator[None]:
    """Yield at growing intervals until `timeout` has passed.

    Callers poll, since a blocking wait would hold the c10d store's connection against other
    threads.
    """
    deadline = time.monotonic() + timeout
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        yield


def _posted(store: Any) -> _Call:
    return _Call(*json.loads(store.get(_CALL))) if store.check([_CALL]) else _Call()


def _lead(ranks: Group, operation: str, timeout: float) -> _Call | None:
    """Run rank 0's side of the barrier. Returns None on a timeout."""
    store, token, signatures = ranks.c10d_store, secrets.token_hex(8), 0
    call = _posted(store)._replace(token=token)
    try:
        store.set(_CALL, json.dumps(call._replace(operation=operation)))
        for _ in polls(timeout):
            signatures = store.add(f"{_CALL}/{token}", 0)
            if signatures % ranks.size == ranks.size - 1:
                call = _Call(token, "", token, signatures >= ranks.size or ranks.is_cut_short)
                return call
        return None
    finally:
        store.delete_key(f"{_CALL}/{token}")
        store.set(_CALL, json.dumps(call._replace(operation="")))


def _follow(ranks: Group, operation: str, timeout: float) -> _Call | None:
    """Run another rank's side of the barrier. Returns None on a timeout."""
    store, signed = ranks.c10d_store, None
    signature = 1 + ranks.size * ranks.is_cut_short  # so one counter holds both sums
    for _ in polls(timeout):
        call = _posted(store)
        if call.completed == signed:
            return call._replace(token=signed)
        if call.token == signed and not call.operation:
            store.delete_key(f"{_CALL}/{signed}")  # in case this rank signed too late
            return None
        if call.token != signed and call.operation == operation:
            store.add(f"{_CALL}/{call.token}", signature)
            signed = call.token
    if signed is not None:
        store.add(f"{_CALL}/{signed}", -signature)
    return None
