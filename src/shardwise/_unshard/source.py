"""Sharded data that a rank can read in full: with a collective if all ranks read, else remotely."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwise._comm.group import Group, named
from shardwise._comm.rendezvous import polls
from shardwise._comm.store_barrier import store_barrier
from shardwise._comm.sync import fingerprint, sync_ranks
from shardwise._unshard.server import Outcome, Served, ShardServer, Version
from shardwise._utils import timeouts
from shardwise._utils.devices import CPU, on_device

# A change that all ranks make together rounds the version up to a multiple of this. So ranks whose
# counts have drifted apart agree again.
_EPOCH = 1 << 24
_TOGETHER, _ALONE = b"together", b"alone"


class ReadError(RuntimeError):
    """Another rank could not give its piece. Nothing has changed, so the script can go on."""


@dataclass
class _Reads:
    """What the sources of one process group share."""

    # None if the hosts cannot connect to one another.
    server: ShardServer | None
    store: Any
    # The count of sync points at this rank's last remote read.
    remote_after: int | None = None
    # The store key of a negotiation that this rank opened. It can go after the next sync point.
    opened: str | None = None


_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Reads]" = weakref.WeakKeyDictionary()


class ShardSource:
    """Data of which each rank holds a piece: the gradients, the optimizer state, or weights.

    Invariant: a remote read never mixes two versions of the data. Each rank counts its changes,
    once before and once after each, and a request carries the reader's count. A rank that is behind
    is asked again, and one that is ahead, even by the end of its answer, refuses. In training the
    pieces change only after a sync point, which the reader has yet to enter, so no rank is ahead.
    """

    def __init__(self, group: Group, name: str, fix: str, answer: Callable[[int], Any]) -> None:
        """Register the data with this rank's shard server. Collective.

        `answer(item)` returns this rank's piece, and runs in the server's thread. `name`, and
        `fix`, the collective way to read the data, are for errors.
        """
        self._group, self._name, self._fix = group, name, fix
        self._version, self._depth = Version(), 0
        self._server: ShardServer | None = None
        # The same on every rank, and no other source of the group has it.
        self.key = 0
        if group.process_group is None or group.size == 1:
            return
        if group.process_group not in _by_group:
            own = ShardServer(group, group.endpoint) if group.endpoint else None
            _by_group[group.process_group] = _Reads(own, group.own_store)
        self._reads = _by_group[group.process_group]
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

    # Changes. Every rank makes the same.

    def begin_change(self, is_collective: bool) -> None:
        self._depth += 1
        if self._depth == 1:
            count = self._version.count
            self._version.count = (
                count - count % _EPOCH + _EPOCH - 1 if is_collective else count + 1
            )

    def end_change(self, device: torch.device | None) -> None:
        self._depth -= 1
        if self._depth:
            return
        if self._server and device not in (None, CPU):
            with on_device(device):
                written = torch.get_device_module(device).Event()
                written.record()
            self._version.written = written
        self._version.count += 1

    @property
    def last_change(self) -> Any:
        """On a device, the event that follows the last change, if there has been one."""
        return self._version.written

    @contextmanager
    def changing(self, device: torch.device | None, is_collective: bool = False) -> Iterator[None]:
        self.begin_change(is_collective)
        try:
            yield
        finally:
            self.end_change(device)

    # Reading.

    @property
    def allows_remote_reads(self) -> bool:
        return self._server is not None

    def all_ranks_read(self, read: object, nbytes: int) -> bool:
        """Tell whether all ranks make this `read` now. It is true on all of them or on none."""
        group, reads = self._group, self._reads
        self._require_steady()
        with named(f"Reading {self._name}"):
            if not self._server and not group.is_fake:
                store_barrier(group, f"With no connection between the hosts, reading {self._name}")
            elif self._server and not self._negotiate(read, nbytes):
                reads.remote_after = group.sync_state.count
                return False
            sync_ranks(group, f"a read of {self._name}")
        return True

    def _require_steady(self) -> None:
        if self._depth:
            raise ReadError(f"Cannot read {self._name} inside the step or load that changes it.")

    def _negotiate(self, read: object, nbytes: int) -> bool:
        """Decide through the c10d store whether all ranks make this read together.

        Readers count themselves under a key that names the read. The last to arrive proposes
        "together", and one that times out proposes "alone". One `compare_set` keeps the first
        proposal, so all ranks get the same verdict, and there is no collective to cancel.
        """
        group, reads, store = self._group, self._reads, self._reads.store
        if reads.remote_after == group.sync_state.count or not dist.is_initialized():
            return False
        facts = fingerprint([self.key, self._version.count, read])
        key, verdict = f"read/{group.sync_state.count}/{facts}", _ALONE
        is_first = reads.remote_after is None
        timeout = timeouts.FIRST_COLLECTIVE_READ if is_first else timeouts.COLLECTIVE_READ
        timeout += nbytes / timeouts.REMOTE_READ_BYTES_A_SECOND
        with suppress(RuntimeError):  # the store's host may have ended
            if reads.opened:
                store.delete_key(reads.opened)
                store.delete_key(f"{reads.opened}/verdict")
            readers = store.add(key, 1)
            reads.opened = key if readers == 1 else None
            if readers < group.size:
                any(store.check([f"{key}/verdict"]) for _ in polls(timeout, 5e-5, group.size))
            proposal = _TOGETHER if readers == group.size else _ALONE
            verdict = store.compare_set(f"{key}/verdict", "", proposal)
        return bool(verdict == _TOGETHER)

    def read_from(self, rank: int, item: int) -> Any:
        """Return that rank's piece of `item` by a remote read, with its tensors on the CPU."""
        assert self._server is not None
        self._require_steady()
        outcome, answer = Outcome.GONE, None
        if self._server.holds(self.key):
            for _ in polls(timeouts.REMOTE_SILENCE):
                outcome, answer = self._server.read_from(rank, self.key, item, self._version.count)
                if outcome is not Outcome.BEHIND:
                    break
        if outcome is Outcome.ANSWERED:
            return answer
        limit, barrier = f"{timeouts.REMOTE_SILENCE:g} s", "torch.distributed.barrier()"
        cause = {
            Outcome.BEHIND: f"has not made this rank's last load or set_full_* call in {limit}. "
            "Make those calls on every rank",
            Outcome.PAST: "has changed it since, by a load or a set_full_* call. Put "
            f"{barrier} between the read and that call",
            Outcome.FAILED: f"could not send its piece ({answer})",
            Outcome.SILENT: f"has not answered for {limit}",
            Outcome.GONE: "has ended, died or dropped its optimizer, or another rank has. If the "
            f"others finish first, end the script with {barrier}",
        }[outcome]
        raise ReadError(
            f"Rank {self._group.rank} cannot read {self._name} alone: rank {rank} {cause}. The "
            f"collective way is {self._fix}, on every rank."
        )
