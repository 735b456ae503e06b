"""A user's process group, and the two channels that we keep beside it.

Nothing of ours travels on the user's communicator. A model's own collectives (SyncBatchNorm, an
expert all-to-all) would interleave with our buckets in another order on each rank, and hang.

- *Control* is gloo between the hosts. It carries facts of the host, so no device drains for it.
- *Data* has the user's backend, and carries tensors.
"""

import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._comm.channel import Channel, PeerError, ReduceOp, Wait, peer_errors
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU

GroupOrMesh = dist.ProcessGroup | DeviceMesh | None


class Server(Protocol):
    """What grants a wish that some rank has brought to a meeting."""

    def can_serve(self, item: int) -> bool: ...
    def serve(self, item: int) -> None: ...


@dataclass
class SyncState:
    """What lasts from one meeting of a group to the next."""

    # How many this rank has come to: a clock that the ranks share.
    count: int = 0
    # The exchanges of one that this rank has left, until the others have come to it.
    abandoned: deque[Wait] = field(default_factory=deque)
    servers: "weakref.WeakValueDictionary[int, Server]" = field(
        default_factory=weakref.WeakValueDictionary
    )
    # A weak reference to what must hear of each.
    on_begin: Callable[[], Callable[[], None] | None] = field(default_factory=lambda: lambda: None)

    def begin(self) -> None:
        self.count += 1
        if listener := self.on_begin():
            listener()


@dataclass
class _Channels:
    """What has been opened for one process group. It lasts as long as that does."""

    control: Channel | None = None
    by_backend: dict[str, Channel] = field(default_factory=dict)
    is_abandoned: bool = False
    is_joined_by_gloo: bool = False
    sync_state: SyncState = field(default_factory=SyncState)
    # Kept, since destroying a communicator waits for what is still under way on it.
    replaced: list[Channel] = field(default_factory=list)

    def close(self) -> None:
        """Before the interpreter ends, as gloo's threads may yet have tensors to let go of."""
        self.control, self.by_backend = None, {}


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Channels]" = weakref.WeakKeyDictionary()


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
    """The ranks of a process group; with None, this process alone."""

    def __init__(
        self, process_group: dist.ProcessGroup | None, device: torch.device | None = None
    ) -> None:
        # This rank's device, if known. Control messages use it only when gloo cannot connect.
        self.process_group, self.device = process_group, device
        self.rank, self.size = 0, 1
        self._backends: dict[str, str] = {}
        if process_group is None:
            return
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        for pair in dist.get_backend_config(process_group).split(","):
            device_type, _, backend = pair.partition(":")
            self._backends[device_type] = backend
        if process_group not in _channels:
            _channels[process_group] = _Channels()
            weakref.finalize(process_group, _channels[process_group].close)
        self._channels = _channels[process_group]

    @classmethod
    def resolve(cls, process_group: GroupOrMesh, device: torch.device | None = None) -> "Group":
        """The given group, else the default one, else this process alone."""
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

    def backend(self, device: torch.device) -> str | None:
        return self._backends.get(device.type)

    def default_device(self) -> torch.device:
        """The current one of the accelerator that its backend is for; else the CPU."""
        kinds = (
            kind for kind, backend in self._backends.items() if backend not in ("gloo", "fake")
        )
        kind = next((kind for kind in kinds if kind != "cpu"), None)
        return torch.device(kind, torch.get_device_module(kind).current_device()) if kind else CPU

    def is_gloo_on_cpu(self, device: torch.device) -> bool:
        return device.type == "cpu" and self.backend(device) == "gloo"

    @property
    def timeout(self) -> float:
        assert self.process_group is not None
        device = torch.device(next(iter(self._backends)))
        return torch_private.group_timeout(self.process_group, device).total_seconds()

    @property
    def global_ranks(self) -> list[int]:
        if self.process_group is None:
            return [0]
        return list(dist.get_process_group_ranks(self.process_group))

    @property
    def c10d_store(self) -> Any:
        assert self.process_group is not None
        return torch_private.group_store(self.process_group)

    @property
    def control(self) -> Channel:
        """Collective the first time."""
        if self._channels.control is None:
            self._channels.control = self._open_control()
        return self._channels.control

    @property
    def sync_state(self) -> SyncState:
        return self._channels.sync_state

    @property
    def is_cut_short(self) -> bool:
        """Whether an exception has taken this rank out of an exchange on the control channel."""
        control = self._channels.control
        return control is not None and len(control.unfinished) > len(self.sync_state.abandoned)

    @property
    def is_fake(self) -> bool:
        """Its other ranks do not exist."""
        return "fake" in self._backends.values()

    @property
    def is_joined_by_gloo(self) -> bool:
        """Known once the ranks have met."""
        return self._channels.is_joined_by_gloo

    def new_gloo(self) -> Any:
        """Collective."""
        with peer_errors():
            return self._new_communicator("gloo")

    def data(self, device: torch.device) -> Channel:
        """Collective the first time."""
        # A model may be sharded on the CPU before it moves to its device.
        backend = (
            self._backends.get("cpu", "gloo") if device == CPU else self._backends[device.type]
        )
        known = self._channels.by_backend
        if backend not in known:
            with peer_errors():
                known[backend] = Channel(self._new_communicator(backend), device)
        return known[backend]

    def blocking_channel(self, device: torch.device) -> Channel:
        """For an exchange that is waited for at once. CPU tensors then need no data channel."""
        return (
            self.control if device.type == "cpu" or not self.backend(device) else self.data(device)
        )

    def all_reduce_(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        """For a few numbers. The result is ready in stream order, so the host goes on."""
        if self.size > 1:
            channel = self.blocking_channel(tensor.device)
            is_there = tensor.device.type == channel.device.type
            staged = tensor if is_there else tensor.to(channel.device)
            channel.all_reduce(staged, op)(None)
            if not is_there:
                tensor.copy_(staged)
        return tensor

    def highest_and_spread(self, tensor: Tensor) -> tuple[Tensor, Tensor]:
        """Each element's maximum over the ranks, and how far below that its minimum lies."""
        highest, negated_lowest = self.all_reduce_(torch.stack([tensor, -tensor]), "max")
        return highest, highest + negated_lowest

    @property
    def is_abandoned(self) -> bool:
        return self._channels.is_abandoned

    def abandon(self) -> None:
        """After a failure, nobody knows which data is still under way."""
        self._channels.is_abandoned = True

    def renew_data(self) -> None:
        """Every rank must call this, once any has abandoned its data channels."""
        self._channels.replaced += self._channels.by_backend.values()
        self._channels.by_backend, self._channels.is_abandoned = {}, False

    def _open_control(self) -> Channel:
        if self.is_fake:
            return Channel(self.process_group, CPU)
        try:
            channel = Channel(self.new_gloo(), CPU)
            # It ends only if every rank has connected, so all ranks choose alike.
            channel.all_reduce(torch.zeros(1, device=CPU), "max")(None)
        except (PeerError, AttributeError) as error:  # the latter in a build without gloo
            if "gloo" in self._backends.values():
                raise
            warnings.warn(
                f"The ranks could not connect through gloo ({error}), so shardwise sends its "
                "control messages through the device, and each step waits for it. Set "
                "GLOO_SOCKET_IFNAME to the network interface that joins the hosts.",
                stacklevel=2,
            )
            is_usable = self.device and self.backend(self.device)
            return self.data(self.device if self.device and is_usable else self.default_device())
        self._channels.is_joined_by_gloo = True
        return channel

    def _new_communicator(self, backend: str) -> Any:
        timeout = timedelta(seconds=self.timeout)
        if backend == "gloo":
            return dist.ProcessGroupGloo(self._fresh_store(), self.rank, self.size, timeout)
        if self.global_ranks == list(range(dist.get_world_size())):
            return dist.new_group(backend=backend, timeout=timeout)
        # `new_group` wants every rank of the job, so a group of some ranks builds its own.
        if backend == "nccl":
            store = self._fresh_store()
            return torch_private.new_nccl_backend(store, self.rank, self.global_ranks, timeout)
        return self.process_group

    def _fresh_store(self) -> Any:
        """Every rank counts once for each communicator, so all get the same unused prefix."""
        number = (self.c10d_store.add("shardwise/communicators", 1) - 1) // self.size
        return dist.PrefixStore(f"shardwise/{number}", self.c10d_store)  # type: ignore[attr-defined]
