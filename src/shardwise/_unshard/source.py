"""Reading what lies in pieces on several ranks: together if all ranks read, and else alone."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardwise._comm.channel import named
from shardwise._comm.group import Group
from shardwise._comm.store_barrier import polls, rendezvous
from shardwise._comm.sync import fingerprint, sync_ranks
from shardwise._unshard import server
from shardwise._unshard.server import Outcome, Served, ShardServer, Version
from shardwise._utils.devices import CPU, on_device

# How long a reader waits for company: long in a script that has never read alone; after that,
# about what reading alone would take.
FIRST_GRACE_SECONDS, _GRACE_SECONDS, _LONE_BYTES_A_SECOND = 1.0, 0.02, 1e9
# A change that all ranks make together rounds the version up to a multiple of this. So ranks whose
# counts have drifted apart agree again.
_EPOCH = 1 << 24
_TOGETHER, _ALONE = b"together", b"alone"


class ReadError(RuntimeError):
    """Another rank could not give its piece. Nothing has changed, so the script can go on."""


@dataclass
class _Reads:
    """What the sources of one process group share."""

    # None if the hosts cannot reach one another through gloo.
    answers: ShardServer | None
    store: Any
    # The meeting after which this rank last read alone.
    remote_after: int | None = None
    # A vote that this rank opened. All ranks are past it once they have met again.
    opened: str | None = None


_by_group: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Reads]" = weakref.WeakKeyDictionary()


class ShardSource:
    """Data of which each rank holds a piece. `answer(item)` gives this rank's, to any that asks.

    A reader gets pieces only from ranks that have made the same changes as itself.
    """

    def __init__(self, group: Group, name: str, fix: str, answer: Callable[[int], Any]) -> None:
        """Collective. `name` and `fix`, the collective way to read it, are for errors."""
        self._group, self._name, self._fix = group, name, fix
        self._version, self._depth = Version(), 0
        self._server: ShardServer | None = None
        # The same on every rank, and no other source of the group has it.
        self.key = 0
        if group.process_group is None or group.size == 1:
            return
        if group.process_group not in _by_group:
            own = ShardServer(group) if group.is_joined_by_gloo else None
            _by_group[group.process_group] = _Reads(own, group.c10d_store)
        self._reads = _by_group[group.process_group]
        self._server, self.key = self._reads.answers, group.sync_state.count
        if self._server:
            self._server.register(self.key, Served(answer, self._version), group.device or CPU)
        sync_ranks(group, "a new source")  # so no rank asks before all have offered

    def expect(self, device: torch.device) -> None:
        """Some pieces will lie there."""
        if self._server:
            self._server.expect(device)

    def release(self) -> None:
        """This rank will read no more. Its pieces are kept until every other has said so."""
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
        """Whether all ranks make this `read` now. It is true on all of them or on none."""
        group, reads = self._group, self._reads
        self._require_steady()
        with named(f"Reading {self._name}"):
            if not self._server and not group.is_fake:
                rendezvous(group, f"Without gloo, reading {self._name}")
            elif self._server and not self._negotiate(read, nbytes):
                reads.remote_after = group.sync_state.count
                return False
            sync_ranks(group, f"a read of {self._name}")
        return True

    def _require_steady(self) -> None:
        if self._depth:
            raise ReadError(f"Cannot read {self._name} inside the step or load that changes it.")

    def _negotiate(self, read: object, nbytes: int) -> bool:
        """The last rank to come says "together", unless one that tired of waiting was first."""
        group, reads, store = self._group, self._reads, self._reads.store
        if reads.remote_after == group.sync_state.count or not dist.is_initialized():
            return False
        facts = fingerprint([self.key, self._version.count, read])
        key, verdict = f"shardwise/read/{group.sync_state.count}/{facts}", _ALONE
        grace = FIRST_GRACE_SECONDS if reads.remote_after is None else _GRACE_SECONDS
        with suppress(RuntimeError):  # the store's host may have ended
            for old in (reads.opened, f"{reads.opened}/verdict") if reads.opened else ():
                store.delete_key(old)
            readers = store.add(key, 1)
            reads.opened = key if readers == 1 else None
            if readers < group.size:
                timeout = polls(grace + nbytes / _LONE_BYTES_A_SECOND, pause=5e-5)
                any(store.check([f"{key}/verdict"]) for _ in timeout)
            wish = _TOGETHER if readers == group.size else _ALONE
            verdict = store.compare_set(f"{key}/verdict", "", wish)
        return bool(verdict == _TOGETHER)

    def read_from(self, rank: int, item: int) -> Any:
        """That rank's answer, with its tensors on the CPU."""
        assert self._server is not None
        self._require_steady()
        outcome, answer = Outcome.GONE, None
        for _ in polls(server.SILENCE_SECONDS) if self._server.holds(self.key) else ():
            outcome, answer = self._server.read_from(rank, self.key, item, self._version.count)
            if outcome is not Outcome.BEHIND:
                break
        if outcome is Outcome.ANSWERED:
            return answer
        limit, barrier = f"{server.SILENCE_SECONDS:g} s", "torch.distributed.barrier()"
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
