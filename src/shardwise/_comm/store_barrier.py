"""A barrier through the c10d store, and `Ranks`, for rare collective calls such as a save.

Scripts tend to make these calls on rank 0 alone. A barrier through the store can never pair with a
training collective, so that mistake ends in an error which names the call.

The barrier, in rendezvous.py, also says whether an interrupt has left any rank inside an exchange
on the control channel. If so, the rest of the call communicates through the store too.
"""

import copy
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from operator import add
from typing import NamedTuple, TypeVar, cast

import torch

from shardwise._comm import network, rendezvous
from shardwise._comm.channel import peer_errors
from shardwise._comm.control import Combine, unpickle_each
from shardwise._comm.group import Group, GroupOrMesh, named
from shardwise._comm.late_ranks import BARRIER, Watch
from shardwise._comm.sync import comparing, sync_ranks

T = TypeVar("T")


class Network(NamedTuple):
    """How one rank reaches the others on the control channel."""

    host: str
    # How many hosts the group spans.
    hosts: int
    interface: str
    address: str
    chosen_by: str


class Ranks:
    """The ranks of a process group, inside one call that all of them make.

    Building this communicates nothing. Every method is collective, and none waits for a device.

    Args:
        operation: What to call it in errors.
        process_group: By default, all ranks; or this process alone, if there is no group.
        device: This rank's device, used only if the hosts cannot connect to one another.
        error: What `together` raises for another rank's failure.
    """

    def __init__(
        self,
        operation: str,
        process_group: GroupOrMesh | Group = None,
        device: torch.device | None = None,
        error: type[Exception] = RuntimeError,
    ) -> None:
        self._group, self._error = Group.resolve(process_group, device), error
        self.operation, self.process_group = operation, self._group.process_group
        self.rank, self.size = self._group.rank, self._group.size
        self.global_ranks = self._group.global_ranks
        self._store_prefixes: Iterator[str] | None = None

    def rendezvous(self, timeout: float | None = None) -> "Ranks":
        """Return once all ranks have come, or raise. For calls that scripts put under `if rank`."""
        self._store_prefixes = None
        if (call := store_barrier(self._group, self.operation, timeout)).is_flagged:
            self._group.sync_state.planner.abandon()  # which the ranks can no longer finish
            self._use_store(call.token)
        return self

    def _use_store(self, name: str) -> None:
        self._store_prefixes = (f"shardwise/gather/{name}/{number}" for number in count())
        self._store, self._timeout = self._group.c10d_store, self._group.timeout

    def barrier(self) -> None:
        """Make one exchange on the control channel."""
        if self.size > 1:
            with named(self.operation):
                sync_ranks(self._group, "a barrier")

    def network(self) -> Network:
        """Return how this rank reaches the others. Raises on all ranks if they cannot connect."""
        hosts = len(set(self.gather((network.machine_identity(), network.host_identity()))))
        if self.size > 1 and self._group.unreachable:
            raise self._error(self._group.unreachable)
        endpoint = self._group.endpoint if self.size > 1 else None
        interface = network.LOCAL if endpoint is None else endpoint.interface
        return Network(network.host_name(), hosts, *interface)

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        return unpickle_each(self._combined("a gather", pickle.dumps(value), add), self.size)

    def broadcast(self, value: T, source: int = 0) -> T:
        if self.size == 1:
            return value
        sent = self._combined(
            "a broadcast", pickle.dumps(value) if self.rank == source else b"", add
        )
        return value if self.rank == source else cast(T, pickle.loads(sent))

    def _combined(self, topic: str, value: bytes, combine: Combine) -> bytes:
        """Combine all ranks' values in the order of the ranks."""
        if self.size == 1:
            return value
        with named(self.operation):
            if self._store_prefixes is None:
                sync_ranks(self._group, topic)
                return self._group.control.combined(value, combine)
            place = self._store, self.rank, self.size, next(self._store_prefixes), self._timeout
            with peer_errors():
                result = rendezvous.exchange(*place, value, combine)
        if result is None:
            raise self._error(
                f"{self.operation} waited {self._timeout:g} s, the process group's timeout, for "
                "the other ranks. A rank has died, or the disk is slower than that."
            )
        return result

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
            text = str(error) if type(error) is self._error else f"{type(error).__name__}: {error}"
            self._first_failure(f"rank {self.rank}: {text}")
            raise
        if failure := self._first_failure(""):
            raise self._error(f"{self.operation} failed on {failure}")

    def _first_failure(self, own: str) -> str:
        first = self._combined("a gather", pickle.dumps(own) if own else b"", lambda a, b: a or b)
        return str(pickle.loads(first)) if first else ""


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


def store_barrier(ranks: Group, operation: str, timeout: float | None = None) -> rendezvous.Call:
    """Return once every rank has called this with the same `operation`.

    Raises as soon as a rank is known not to come, or after `timeout` or the process group's.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if ranks.size == 1:
        return rendezvous.Call()
    ranks.require_own_process()
    # Rank 0 gives the verdict, so it watches all the others, and they watch it.
    watched = None if ranks.rank == 0 else [0]
    has_raised = sys.exc_info()[1] is not None or ranks.may_leave_others_stuck
    watch = Watch(ranks, BARRIER, operation, timeout, watched, has_raised).pause_first()
    with named(operation), peer_errors(), watch.announced():
        place = ranks.c10d_store, ranks.rank, ranks.size
        call = rendezvous.barrier(*place, operation, watch.gives_up, flag=ranks.is_cut_short)
    if call is not None:
        return call
    if is_interrupted():
        advice = (
            " After an interrupt, a rank may be stuck in a collective that this one has left. Let "
            "the signal's handler set a flag, and stop on all ranks between two steps."
        )
    elif watch.is_by_script:
        advice = " Call it at the same place on every rank, and not under `if rank == 0`."
    else:
        advice = ""
    cause = watch.cause or "rank 0 has stopped waiting for another, and says why"
    raise RuntimeError(f"{operation} is collective: every rank must call it, but {cause}.{advice}")
