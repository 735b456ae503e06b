"""Sharded data that a rank can read in full: with a collective if all ranks read, else remotely."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shardwise._comm.group import Group, named
from shardwise._comm.late_ranks import LOAD, READ, Watch
from shardwise._comm.rendezvous import polls
from shardwise._comm.store_barrier import store_barrier
from shardwise._comm.sync import fingerprint, sync_ranks
from shardwise._unshard.server import Outcome, Request, Served, ShardServer, Version
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU, on_device

_TOGETHER, _ALONE = b"together", b"alone"


class ReadError(RuntimeError):
    """Another rank could not give its piece. Nothing has changed, so the script can go on."""


@dataclass
class _Reads:
    """What the sources of one process group share."""

    # None if the hosts cannot connect to one another.
    server: ShardServer | None
    store: Any
    # The store key of a negotiation that this rank opened. It can go after the next sync point.
    opened: str | None = None


# By process group, and by the identity of the group or of its part.
_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, dict[object, _Reads]]" = (
    weakref.WeakKeyDictionary()
)


class ShardSource:
    """Data of which each rank holds a piece: the gradients, the optimizer state, or weights.

    Invariant: a remote read never mixes two versions of the data. All ranks change it together,
    after a sync point, so none is ahead of a reader. Each counts those changes, before and after
    each, and a rank that is behind the reader's count is asked again. A rank that changes its
    pieces alone must go on serving what they were, as _optim/changes.py does.
    """

    def __init__(
        self,
        group: Group,
        name: str,
        answer: Callable[[Request], Any],
        is_for_training: bool = False,
    ) -> None:
        """Register the data with this rank's shard server. Collective.

        `answer` returns this rank's piece, and runs in the server's thread. `name` is for messages.
        """
        self._group, self._name, self._is_for_training = group, name, is_for_training
        self._version, self._depth = Version(), 0
        self._server: ShardServer | None = None
        # The same on every rank, and no other source of the group has it.
        self.key = 0
        if group.process_group is None or group.size == 1:
            return
        known = _by_group.setdefault(group.process_group, {})
        if group.identity not in known:
            own = ShardServer(group, group.endpoint) if group.endpoint else None
            known[group.identity] = _Reads(own, group.own_store)
        self._reads = known[group.identity]
        self._server, self.key = self._reads.server, group.sync_state.count
        if self._server:
            self._server.register(self.key, Served(answer, self._version), group.device or CPU)
        sync_ranks(group, "a new source")  # so no rank reads before all have registered

    def expect(self, device: torch.device) -> None:
        """Prepare to serve pieces that lie on `device`."""
        if self._server:
            self._server.expect(device)

    def release(self) -> None:
        """Tell the other ranks that this one will read no more. Its pieces stay until all have."""
        if self._server:
            self._server.release(self.key)

    # Changes.

    def begin_change(self) -> None:
        """Begin a change that all ranks make, after a sync point."""
        self._depth += 1
        if self._depth == 1:
            self._version.count += 1

    def end_change(self, device: torch.device | None) -> None:
        self._depth -= 1
        if not self._depth:
            self.mark_written(device)
            self._version.count += 1

    def mark_written(self, device: torch.device | None) -> None:
        """Have answers wait for the work that is queued on `device` now."""
        if self._server and device not in (None, CPU):
            with on_device(device):
                written = torch.get_device_module(device).Event()
                written.record()
            self._version.written = written

    def repeat_answers(self) -> None:
        """Have the answers that are under way start again, before this rank alone edits a piece."""
        self._version.edits += 1

    @property
    def is_changing(self) -> bool:
        return self._depth > 0

    @property
    def version(self) -> int:
        return self._version.count

    @property
    def last_change(self) -> Any:
        """On a device, the event that follows the last change, if there has been one."""
        return self._version.written

    @contextmanager
    def changing(self, device: torch.device | None) -> Iterator[None]:
        self.begin_change()
        try:
            yield
        finally:
            self.end_change(device)

    # Reading.

    @property
    def allows_remote_reads(self) -> bool:
        return self._server is not None

    @property
    def needs_all_ranks(self) -> bool:
        """Whether there are other ranks, and only collectives reach them."""
        return self._group.size > 1 and self._server is None

    def all_ranks_read(self, read: object, nbytes: int) -> bool:
        """Tell whether all ranks make this `read` now. It is true on all of them or on none."""
        group = self._group
        self._require_steady()
        with named(f"Reading {self._name}"):
            if not self._server and not group.is_fake:
                store_barrier(group, f"With no connection between the hosts, reading {self._name}")
            elif self._server and not self._negotiate(read, nbytes):
                group.sync_state.reads_alone_after = group.sync_state.count
                return False
            sync_ranks(group, f"a read of {self._name}")
        return True

    def _require_steady(self) -> None:
        self._group.require_own_process()
        if self._depth:
            raise ReadError(f"Cannot read {self._name} inside the step or load that changes it.")

    def _negotiate(self, read: object, nbytes: int) -> bool:
        """Decide through the c10d store whether all ranks make this read together.

        Readers count themselves under a key that names the read. The last to arrive proposes
        "together", and one that gives up proposes "alone". One `compare_set` keeps the first
        proposal, so all ranks get the same verdict, and there is no collective to cancel.
        """
        group, reads, store = self._group, self._reads, self._reads.store
        state = group.sync_state
        if state.reads_alone_after == state.count or not dist.is_initialized():
            return False
        # A collective in the middle of backward could fall between other buckets on each rank.
        if torch_private.is_in_backward() and not self._is_for_training:
            return False
        facts = fingerprint([self.key, self._version.count, read])
        key, verdict = f"read/{state.count}/{facts}", _ALONE
        timeout = timeouts.LATE_RANK_IN_TRAINING if self._is_for_training else timeouts.LATE_RANK
        timeout += nbytes / timeouts.REMOTE_READ_BYTES_A_SECOND
        watch = Watch(group, READ, f"read {facts:x} of {self._name}", timeout).pause_first()
        with suppress(RuntimeError):  # the store's host may have ended
            if reads.opened:
                store.delete_key(reads.opened)
                store.delete_key(f"{reads.opened}/verdict")
            readers = store.add(key, 1)
            reads.opened = key if readers == 1 else None
            with watch.announced():
                for _ in polls(math.inf, 5e-5, group.size):
                    if readers == group.size or store.check([f"{key}/verdict"]) or watch.gives_up():
                        break
            proposal = _TOGETHER if readers == group.size else _ALONE
            verdict = store.compare_set(f"{key}/verdict", "", proposal)
        if verdict != _TOGETHER and watch.cause:
            watch.log_route(f"reads {self._name} remotely")
        return bool(verdict == _TOGETHER)

    def read_from(self, rank: int, request: Request) -> Any:
        """Return that rank's piece by a remote read, with its tensors on the CPU."""
        assert self._server is not None
        self._require_steady()
        group, failure = self._group, f"Rank {self._group.rank} cannot read {self._name}"
        if not self._server.holds(self.key):
            raise ReadError(f"{failure}: the optimizer or model was dropped, here or on a peer.")
        read = partial(
            self._server.read_from, rank, self.key, self._version.count, request, self._name
        )
        # A rank that is behind is about to finish a step. One that lacks a load may never make it.
        outcome, answer = _once_caught_up(read, group.timeout)
        watch = Watch(group, LOAD, f"a read of {self._name}", ranks=[rank]).pause_first()
        with watch.announced():
            for _ in polls(math.inf):
                if outcome is not Outcome.NOT_LOADED or watch.gives_up():
                    break
                outcome, answer = _once_caught_up(read, group.timeout)
        if outcome is Outcome.ANSWERED:
            return answer
        limit = f"{group.timeout:g} s, the process group's timeout"
        cause = {
            Outcome.NOT_LOADED: "has not loaded the state that this rank has, and "
            f"{watch.cause}. Read only after every rank can have loaded it",
            Outcome.BEHIND: f"has not finished its step in {limit}",
            Outcome.PAST: "has gone on to another step",
            Outcome.FAILED: f"could not send its piece ({answer})",
            Outcome.SILENT: f"has not answered for {limit}",
            Outcome.GONE: "has exited, or was killed. Ranks that have ended leave once any fails",
        }[outcome]
        raise ReadError(f"{failure}: rank {rank} {cause}.")


def _once_caught_up(read: Callable[[], tuple[Outcome, Any]], timeout: float) -> tuple[Outcome, Any]:
    for _ in polls(timeout):
        if (result := read())[0] is not Outcome.BEHIND:
            break
    return result
