"""A user's process group, and the channels that shardwise opens beside it.

Nothing of ours travels on the user's communicator. A model's own collectives (SyncBatchNorm, an
expert all-to-all) would interleave with our buckets in another order on each rank, and hang.

- The control channel, in control.py, is sockets between the hosts, and carries what they know.
- A data channel, in channel.py, has the user's backend, and carries tensors.
"""

import copy
import os
import pickle
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from operator import add
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm import network, rendezvous
from shardwise._comm.channel import Channel, ControlOverData, StagedChannel, peer_errors
from shardwise._comm.control import (
    Control,
    FakeControl,
    PeerError,
    ReduceOp,
    SocketControl,
    Wait,
    rounds_of,
    unpickle_each,
)
from shardwise._comm.plan import Planner
from shardwise._utils import timeouts, torch_private
from shardwise._utils.devices import CPU, as_real
from shardwise._utils.messages import warn_of_wait

GroupOrMesh = dist.ProcessGroup | DeviceMesh | None
# On NCCL, each of these has a communicator of its own.
Purpose = Literal["any", "all-to-all", "a guessed device"]
# CPU tensors up to this size take the control channel, since latency counts more than bandwidth.
_SMALL_BYTES = 256 << 10
# For an all-to-all, NCCL allocates 14 MiB for each peer and each of its channels. It would take 32
# channels on H100s, which makes 3.3 GB on each of 8 cards (NVIDIA/nccl#1685).
ALL_TO_ALL_CHANNELS, _BYTES_A_CHANNEL_AND_PEER = 8, 14 << 20
# Backends whose communicators we make ourselves, from the c10d store and with only their own ranks.
_BUILT_FROM_A_STORE = {"gloo", "nccl"}


def all_to_all_bytes(ranks: int) -> int:
    """Estimate what NCCL allocates on each GPU to send 16-bit gradients among a host's `ranks`."""
    return ALL_TO_ALL_CHANNELS * _BYTES_A_CHANNEL_AND_PEER * (ranks - 1)


class OutOfStepError(RuntimeError):
    """The ranks differ. Raised on every rank at once, so the ranks can go on from it."""


@contextmanager
def named(operation: str) -> Iterator[None]:
    """Turn a `PeerError` into an error for the user that names `operation`."""
    try:
        yield
    except PeerError as error:
        raise RuntimeError(f"{operation} failed because of another rank: {error}") from error


@dataclass
class SyncState:
    """What a process group keeps from one sync point to the next."""

    # How many sync points this rank has entered. The ranks use it as a shared logical clock.
    count: int = 0
    # The all-reduces of a sync point that this rank gave up on, until the others have entered it.
    abandoned: deque[Wait] = field(default_factory=deque)
    planner: Planner = field(default_factory=Planner)
    # The longest timeout that has run out on a rank which has yet to enter those.
    expired: float = -1.0
    # Asks a rank's shard server for its `Status`, in late_ranks.py. It returns None if no answer
    # comes, and raises a ConnectionError if the rank has gone.
    ask: Callable[[int], Any] = lambda _: None
    can_ask: Callable[[], bool] = lambda: False
    # For this rank's own `Status`, which documents them.
    has_ended: bool = False
    waiting: tuple[str, str] = ("", "")
    awaited: int | None = None
    reads_alone_after: int | None = None
    _callbacks: dict[int, tuple[int, Callable[[], None]]] = field(default_factory=dict)

    def advance(self) -> None:
        """Count one more sync point."""
        self.count += 1
        if self._callbacks:
            self._run_callbacks()

    def call_after(self, key: int, count: int, callback: Callable[[], None]) -> None:
        """Run `callback` once the clock has passed `count`, unless one waits under `key` already.

        Any thread may call this.
        """
        self._callbacks.setdefault(key, (count, callback))
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        for key, (count, callback) in list(self._callbacks.items()):
            if self.count > count:
                self._callbacks.pop(key, None)
                callback()


class ScriptCollectives:
    """Counts the collectives that the script has made with other ranks of a group.

    Ranks whose counts are equal are at the same place among the model's own collectives.
    """

    def __init__(self, others: set[int]) -> None:
        self._others, self._since = others, 0
        # By id: each process group, its ranks if it has any of the others, and its count at
        # `restart`. One that the script has destroyed stays for as long as a peer could wait in it.
        self._known: dict[int, tuple[weakref.ref[Any], Collection[int], int]] = {}
        self.restart(0)

    def _counts(self) -> Iterator[tuple[Any, Collection[int], int]]:
        known = self._known
        for each, ranks in torch_private.process_groups():
            if id(each) not in known or known[id(each)][0]() is not each:
                shared = () if self._others.isdisjoint(ranks) else ranks
                known[id(each)] = weakref.ref(each), shared, 0
        for reference, members, start in list(known.values()):
            if members and (live := reference()) is not None and live not in _carrying_ours:
                yield live, members, torch_private.collective_count(live) - start

    def count(self) -> int:
        """Return how many there were since `restart`."""
        return sum(count for _, _, count in self._counts())

    def shared_with(self, global_rank: int) -> tuple[int, int, int]:
        """Return when counting began, the count with that rank, and the part of it on NCCL.

        gloo also counts sends and receives. Any thread may call this.
        """
        since, counts = self._since, [each for each in self._counts() if global_rank in each[1]]
        on_nccl = (count for each, _, count in counts if each.name() == "nccl")
        return since, sum(count for _, _, count in counts), sum(on_nccl)

    def restart(self, exchanges: int) -> None:
        """Count from zero, where all ranks are at the same place, after that many exchanges."""
        self._since = -1  # another thread must not take old counts for new ones
        for each, members, count in self._counts():
            reference, _, start = self._known[id(each)]
            self._known[id(each)] = reference, members, start + count
        self._since = exchanges


class OwnDevice(NamedTuple):
    """A rank's device. If the script has not shown which, a host's ranks take them in order."""

    device: torch.device
    is_known: bool


@dataclass(eq=False)
class _Channels:
    """The channels of one group. They last as long as its process group does."""

    collectives: ScriptCollectives
    pid: int = field(default_factory=os.getpid)
    control: Control | None = None
    data: dict[tuple[str, Purpose], Channel] = field(default_factory=dict)
    is_abandoned: bool = False
    # How this rank calls the others, or else why it cannot.
    endpoint: network.Endpoint | None = None
    unreachable: str | None = None
    # An unused part of the c10d store, and how many communicators have taken their keys from it.
    store: Any = None
    communicators: int = 0
    own_device: OwnDevice | None = None
    sync_state: SyncState = field(default_factory=SyncState)
    parts: dict[tuple[int, ...], "_Channels"] = field(default_factory=dict)
    # Kept, since destroying a communicator waits for what is still under way on it.
    replaced: list[Channel] = field(default_factory=list)

    @property
    def is_cut_short(self) -> bool:
        control = self.control
        return control is not None and len(control.unfinished) > len(self.sync_state.abandoned)

    @property
    def may_leave_others_stuck(self) -> bool:
        has_told_them = self.control is not None and self.control.failure is not None
        return self.is_abandoned or (self.is_cut_short and not has_told_them)

    def close(self) -> None:
        """Drop the channels before the interpreter ends, as gloo's threads may hold tensors."""
        if self.control is not None:
            self.is_abandoned = self.may_leave_others_stuck
            self.control.close()
        self.control, self.data = None, {}
        for part in self.parts.values():
            part.close()


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Channels]" = weakref.WeakKeyDictionary()
# Process groups of torch's that are data channels, for a backend that we cannot build ourselves.
_carrying_ours: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _group_of_mesh(mesh: DeviceMesh) -> dist.ProcessGroup | None:
    if mesh.ndim == 1:
        return mesh.get_group()
    if mesh.ndim > 2 or mesh.size() != dist.get_world_size():
        raise ValueError(
            "A DeviceMesh as process_group must have one dimension, or two (replicate, shard) that "
            f"hold all {dist.get_world_size()} ranks of the job. This one has shape {mesh.shape}."
        )
    return None


class Group:
    """A process group and its channels; or, with None, this process alone.

    Instances are cheap, and all those of one process group share its channels and its `SyncState`.
    A channel is opened at its first use, which is collective. That is safe because all ranks first
    use it in the same call.
    """

    def __init__(
        self, process_group: dist.ProcessGroup | None, device: torch.device | None = None
    ) -> None:
        # This rank's device, if known.
        self.process_group, self.device = process_group, device
        self.rank, self.size = 0, 1
        self._backends: dict[str, str] = {}
        # For a `part`: the group that it is part of, and its ranks there.
        self._within: tuple[Group, tuple[int, ...]] | None = None
        if process_group is None:
            return
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        for pair in dist.get_backend_config(process_group).split(","):
            device_type, _, backend = pair.partition(":")
            self._backends[device_type] = backend
        if process_group not in _channels:
            _channels[process_group] = self._new_channels()
            weakref.finalize(process_group, _channels[process_group].close)
        self._channels = _channels[process_group]

    def _new_channels(self) -> _Channels:
        others = set(self.global_ranks) - {self.global_ranks[self.rank]}
        return _Channels(ScriptCollectives(others))

    @classmethod
    def resolve(
        cls, process_group: "GroupOrMesh | Group", device: torch.device | None = None
    ) -> "Group":
        """Return the given group, else the default one, else this process alone."""
        if isinstance(process_group, Group):
            return process_group
        if isinstance(process_group, DeviceMesh):
            process_group = _group_of_mesh(process_group)
        if dist.is_available() and dist.is_initialized():
            if process_group is not None and dist.get_rank(process_group) < 0:
                raise ValueError("This rank is not a member of the given process_group.")
            return cls(dist.group.WORLD if process_group is None else process_group, device)
        ranks = os.environ.get("WORLD_SIZE", "")
        if "RANK" in os.environ and ranks.isdigit() and int(ranks) > 1:
            raise RuntimeError(
                f"This process is one of {ranks} ranks (WORLD_SIZE), but no process group is "
                "initialised, so the ranks would drift apart. Call "
                "torch.distributed.init_process_group() first."
            )
        return cls(None)

    @property
    def can_have_parts(self) -> bool:
        return _BUILT_FROM_A_STORE.issuperset(self._backends.values())

    def part(self, ranks: Sequence[int]) -> "Group":
        """Return a group of these ranks of this one, this rank among them. The others do nothing.

        A process group of torch's would cost every rank of the job a call for each part, and with
        `device_id` a communicator that carries nothing.
        """
        if len(ranks) == self.size:
            return self
        part, key = Group(self.process_group, self.device), tuple(ranks)
        part.rank, part.size, part._within = key.index(self.rank), len(key), (self, key)
        if key not in self._channels.parts:
            self._channels.parts[key] = part._new_channels()
        part._channels = self._channels.parts[key]
        return part

    def among(self, global_ranks: Sequence[int]) -> "Group":
        """Return a group of any ranks of the job, in rising order, this rank among them."""
        world = Group(dist.group.WORLD, self.device)
        if len(global_ranks) < world.size and not world.can_have_parts:
            raise ValueError(
                "With DTensors on only some ranks of a job, as in a pipeline, the backend must be "
                "nccl or gloo. Use the plain optimizer."
            )
        return world.part(global_ranks)

    def detached(self) -> "Group":
        """Return a copy that can report on the channels, and does not keep the process group."""
        copied = copy.copy(self)
        vars(copied).update(
            timeout=self.timeout, global_ranks=self.global_ranks, process_group=None, _within=None
        )
        return copied

    @property
    def identity(self) -> object:
        """An object that all instances for the same ranks and channels share."""
        return None if self.process_group is None else self._channels

    def backend(self, device: torch.device) -> str | None:
        return self._backends.get(device.type)

    def default_device(self) -> torch.device:
        """Return the current device of the accelerator that the backend is for, else the CPU."""
        kinds = (
            kind for kind, backend in self._backends.items() if backend not in ("gloo", "fake")
        )
        kind = next((kind for kind in kinds if kind != "cpu"), None)
        return torch.device(kind, torch.get_device_module(kind).current_device()) if kind else CPU

    def own_device(self) -> OwnDevice:
        """Return the device that this rank is to use. Collective the first time.

        A script need not have set one, and the default is every rank's device 0. So the current
        device counts only if it differs between the ranks of each host, and then LOCAL_RANK.
        """
        if self._channels.own_device is None:
            self._channels.own_device = self._find_own_device()
        return self._channels.own_device

    def _find_own_device(self) -> OwnDevice:
        current = getattr(self.process_group, "bound_device_id", None) or self.default_device()
        if current == CPU:
            return OwnDevice(CPU, is_known=True)
        count = torch.get_device_module(current).device_count()
        local_rank = os.environ.get("LOCAL_RANK", "")
        indices = current.index, int(local_rank) % count if local_rank.isdigit() else 0
        visible = sorted(pair for pair in os.environ.items() if "VISIBLE_DEVICES" in pair[0])
        host = f"{network.machine_identity()} {visible}"
        everyone = self.all_gather_objects((host, indices))
        for way, index in enumerate(indices):
            if len({(other, theirs[way]) for other, theirs in everyone}) == self.size:
                return OwnDevice(torch.device(current.type, index), is_known=True)
        before = sum(other == host for other, _ in everyone[: self.rank])
        return OwnDevice(torch.device(current.type, before % count), is_known=False)

    def is_gloo_on_cpu(self, device: torch.device) -> bool:
        return device.type == "cpu" and self.backend(device) == "gloo"

    @cached_property
    def timeout(self) -> float:
        assert self.process_group is not None
        device = torch.device(next(iter(self._backends)))
        return torch_private.group_timeout(self.process_group, device).total_seconds()

    @cached_property
    def global_ranks(self) -> list[int]:
        if self.process_group is None:
            return [0]
        if self._within is None:
            return list(dist.get_process_group_ranks(self.process_group))
        everyone = self._within[0].global_ranks
        return [everyone[rank] for rank in self._within[1]]

    @property
    def c10d_store(self) -> Any:
        assert self.process_group is not None
        if self._within is None:
            return torch_private.group_store(self.process_group)
        whole, ranks = self._within
        return _prefixed(f"part/{ranks[0]}/{hash(ranks)}", whole.c10d_store)

    @property
    def own_store(self) -> Any:
        """A part of the c10d store that no earlier run of the job has used. Collective at first."""
        if self._channels.store is None:
            self._channels.control = self._channels.control or self._open_control()
        return self._channels.store

    # The control channel.

    @property
    def control(self) -> Control:
        """The control channel. Collective the first time."""
        self.require_own_process()
        if self._channels.control is None:
            self._channels.control = self._open_control()
        return self._channels.control

    def require_own_process(self) -> None:
        """Raise in a process that was forked from a rank, since it has no connections."""
        if self.size > 1 and self._channels.pid != os.getpid():
            raise RuntimeError(
                f"This process was forked from rank {self.rank}, as a DataLoader's worker is, and "
                "cannot reach the other ranks' shards. Give it a copy that the rank has made "
                "before the fork, such as copy.deepcopy(model), or use num_workers=0."
            )

    def _open_control(self) -> Control:
        channels, rank, size = self._channels, self.rank, self.size
        if self.is_fake:
            return FakeControl(rank, size)
        start, has_warned = time.monotonic(), False

        def gives_up() -> bool:
            nonlocal has_warned
            if not has_warned and (has_warned := time.monotonic() - start > timeouts.WARNING):
                warn_of_wait(rank, "the other ranks", "its first call to shardwise", self.timeout)
            return time.monotonic() - start > self.timeout

        with peer_errors():
            call = rendezvous.barrier(self.c10d_store, rank, size, "connecting", gives_up)
            if call is None:
                raise PeerError(f"not all {size} ranks came to connect in {self.timeout:g} s")
            channels.store = _prefixed(f"shardwise/{call.token}", self.c10d_store)
            partners = {each.partner for each in rounds_of(rank, size)}
            try:
                channels.endpoint, links = network.open_links(
                    channels.store, rank, size, sorted(partners), call.token.encode()
                )
                return SocketControl(rank, size, links, self.timeout)
            except network.Unreachable as error:
                channels.unreachable = (
                    f"The ranks could not connect to one another ({error}). Name the interface "
                    "that joins the hosts in GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME."
                )
        warnings.warn(
            f"{channels.unreachable} Until then shardwise sends its control messages through the "
            "device, and each step waits for it.",
            stacklevel=2,
        )
        is_usable = self.device and self.backend(self.device)
        device = self.device if self.device and is_usable else self.default_device()
        return ControlOverData(rank, size, self.data(device))

    @property
    def endpoint(self) -> network.Endpoint | None:
        """How this rank calls the others, if it can. Known after the first sync point."""
        return self._channels.endpoint

    @property
    def unreachable(self) -> str | None:
        """Why the ranks could not connect, with the fix."""
        return self._channels.unreachable

    def all_gather_objects(self, value: Any) -> list[Any]:
        """All-gather a picklable value, where all ranks are known to call this."""
        return unpickle_each(self.control.combined(pickle.dumps(value), add), self.size)

    @property
    def sync_state(self) -> SyncState:
        return self._channels.sync_state

    @property
    def script_collectives(self) -> ScriptCollectives:
        return self._channels.collectives

    def restart_script_collectives(self) -> None:
        """Count the script's collectives from zero. All ranks call this after one sync point."""
        self._channels.collectives.restart(self.control.count)

    @property
    def may_leave_others_stuck(self) -> bool:
        """Whether this rank has left a collective of ours that other ranks may still be in."""
        return self._channels.may_leave_others_stuck

    @property
    def is_cut_short(self) -> bool:
        """Whether an exception has taken this rank out of an exchange on the control channel."""
        return self._channels.is_cut_short

    @property
    def exchanges(self) -> tuple[int, int | None]:
        """How many exchanges this rank has begun, and which rank the oldest open one waits for."""
        control = self._channels.control
        return (0, None) if control is None else (control.count, control.awaited_rank)

    @property
    def is_fake(self) -> bool:
        """Whether this is torch's fake process group, whose other ranks do not exist."""
        return "fake" in self._backends.values()

    # Data channels.

    def data(self, device: torch.device, purpose: Purpose = "any") -> Channel:
        """Return the data channel for tensors on `device`. Collective the first time."""
        if not self.backend(device):  # a model may be sharded on the CPU, and then move
            own, is_known = self.own_device()
            # On training's communicator, a wrong guess would have only some ranks connect anew.
            through = self.data(own, "any" if is_known else "a guessed device")
            return through if own == CPU else StagedChannel(through)
        backend, known = self._backends[device.type], self._channels.data
        if (key := (backend, purpose if backend == "nccl" else "any")) not in known:
            with peer_errors():
                known[key] = Channel(self._new_communicator(*key), device)
        return known[key]

    def _new_communicator(self, backend: str, purpose: Purpose) -> Any:
        channels, timeout = self._channels, timedelta(seconds=self.timeout)
        if backend not in _BUILT_FROM_A_STORE:
            # `new_group` wants every rank of the job, so a group of some ranks has to serve itself.
            is_whole_job = self.global_ranks == list(range(dist.get_world_size()))
            made = dist.new_group(backend=backend, timeout=timeout) if is_whole_job else None
            _carrying_ours.add(process_group := made or self.process_group)
            return process_group
        store = self.own_store
        channels.communicators += 1
        store = _prefixed(f"communicator/{channels.communicators}", store)
        if backend == "gloo":
            return dist.ProcessGroupGloo(store, self.rank, self.size, timeout)
        limit = ALL_TO_ALL_CHANNELS if purpose == "all-to-all" else None
        return torch_private.new_nccl_backend(store, self.rank, self.global_ranks, timeout, limit)

    def blocking_channel(self, device: torch.device, nbytes: int) -> Channel | Control:
        """Return the channel for a collective of that size which is waited for at once."""
        if device != CPU and self.backend(device):
            return self.data(device)
        return self.control if nbytes <= _SMALL_BYTES else self.data(CPU)

    def all_reduce_(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        """All-reduce a small tensor. On a device only the stream waits, and the host goes on."""
        if self.size > 1:
            channel = self.blocking_channel(tensor.device, tensor.nbytes)
            is_there = tensor.device.type == channel.device.type
            staged = tensor if is_there else tensor.to(channel.device)
            channel.all_reduce(as_real(staged), op)(None)
            if not is_there:
                tensor.copy_(staged)
        return tensor

    def highest_and_spread(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Return each element's maximum over the ranks, and its distance from the minimum."""
        highest, negated_lowest = self.all_reduce_(torch.stack([tensor, -tensor]), "max")
        return highest, highest + negated_lowest

    @property
    def is_abandoned(self) -> bool:
        return self._channels.is_abandoned

    def abandon(self) -> None:
        """Mark the data channels as unusable after a failure, since data may still be in flight."""
        self._channels.is_abandoned = True

    def renew_data(self) -> None:
        """Replace the data channels. Every rank must call this once any has abandoned them."""
        self._channels.replaced += self._channels.data.values()
        self._channels.data, self._channels.is_abandoned = {}, False


def _prefixed(prefix: str, store: Any) -> Any:
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
