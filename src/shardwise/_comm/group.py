"""A user's process group, and the channels that shardwise opens beside it.

Nothing of ours travels on the user's communicator. A model's own collectives (SyncBatchNorm, an
expert all-to-all) would interleave with our buckets in another order on each rank, and hang.

- The control channel is gloo between the hosts. It carries what the hosts know, so no device has to
  drain for it.
- The data channel has the user's backend, and carries tensors.
"""

import _thread
import os
import threading
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, as_real

ReduceOp = Literal["sum", "max"]
Launch = Callable[[], Any]
# Blocks for at most that many seconds, or with None until it is over, and says whether it is.
Wait = Callable[[float | None], bool]
GroupOrMesh = dist.ProcessGroup | DeviceMesh | None
# What a gather is for: one weight, or a block in its forward or its backward pass.
WEIGHT, FORWARD, BACKWARD = range(3)


class PeerError(RuntimeError):
    """An exchange with another rank failed."""


class OutOfStepError(RuntimeError):
    """The ranks differ. Raised on every rank at once, so the ranks can go on from it."""


@contextmanager
def peer_errors() -> Iterator[None]:
    """Turn the bare RuntimeError by which a backend reports a lost peer into a `PeerError`."""
    try:
        yield
    except (PeerError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, OSError) as error:
        # A fault in one of the script's own kernels surfaces in whichever call comes next.
        if "cuda error" in str(error).lower():
            raise
        raise PeerError(str(error)) from error


@contextmanager
def named(operation: str) -> Iterator[None]:
    """Turn a `PeerError` into an error for the user that names `operation` and the likely cause."""
    try:
        yield
    except PeerError as error:
        raise RuntimeError(
            f"{operation} failed: another rank died or fell out of step. Every rank must make "
            f"the same backward, step and other collective calls in the same order. ({error})"
        ) from error


class _Work:
    """Collectives in flight. On NCCL a wait only orders streams; on gloo it blocks the host."""

    def __init__(self, *launches: Launch) -> None:
        with peer_errors():
            self._handles = [launch() for launch in launches]
        self._error: Exception | None = None
        self._ended: threading.Event | None = None

    def watch(self) -> threading.Event:
        """Wait in a thread, since a wait that times out inside gloo closes the communicator."""
        if self._ended is None:
            self._ended = threading.Event()
            _thread.start_new_thread(self._block, ())  # `Thread.start` would wait for it to run
        return self._ended

    def __call__(self, timeout: float | None) -> bool:
        """Wait, and return False if `timeout` ran out first. Only CPU tensors take a timeout."""
        if timeout is None and self._ended is None:
            self._block()
        elif not self.watch().wait(timeout):
            return False
        if self._error is not None:
            with peer_errors():
                raise self._error
        return True

    def _block(self) -> None:
        try:
            while self._handles:
                self._handles.pop(0).wait()
        except Exception as error:
            self._error = error
        if self._ended is not None:
            self._ended.set()


class _Polled(_Work):
    """Work whose wait may be given up for good, so it polls and leaves no thread inside gloo."""

    def __call__(self, timeout: float | None) -> bool:
        start = time.monotonic()
        while timeout is not None and not all(w.get_future().done() for w in self._handles):
            if (waited := time.monotonic() - start) >= timeout:
                return False
            time.sleep(min(waited / 8, 0.005))
        return super().__call__(None)


class Channel:
    """One communicator. Each method launches a collective and returns its `Wait`."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend = backend
        # Where its tensors must be.
        self.device = device
        # Between ranks of one host, a faster all-reduce for small tensors.
        self.shortcut: Callable[[Tensor, ReduceOp], Wait | None] | None = None
        # Exchanges that this rank has begun. One that is interrupted stays in here.
        self.unfinished: set[object] = set()

    def _tracked(self, launch: Callable[..., Wait], *arguments: Any) -> Wait:
        """Launch a collective, and keep it in `unfinished` until its wait has succeeded."""
        self.unfinished.add(exchange := object())
        wait = launch(*arguments)

        def finish(timeout: float | None) -> bool:
            if is_over := wait(timeout):
                self.unfinished.discard(exchange)
            return is_over

        return finish

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Wait:
        return self._tracked(self._all_reduce, tensor, op)

    def _all_reduce(self, tensor: Tensor, op: ReduceOp) -> Wait:
        if self.shortcut and (wait := self.shortcut(tensor, op)):
            return wait
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
        return _Polled(partial(self._backend.allreduce, [as_real(tensor)], options))

    def all_gather(self, full: Tensor, own: Tensor) -> Wait:
        launch = torch_private.all_gather_flat(self._backend)
        return self._tracked(_Work, partial(launch, as_real(full), as_real(own)))

    def reduce_scatter(self, own: Tensor, full: Tensor) -> Wait:
        launch = torch_private.reduce_scatter_flat(self._backend)
        return _Work(partial(launch, as_real(own), as_real(full)))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Wait:
        options = dist.AllToAllOptions()
        return _Work(partial(self._backend.alltoall_base, received, sent, [], [], options))

    def broadcast(self, by_source: dict[int, Tensor]) -> Wait:
        launches = _rooted(self._backend.broadcast, dist.BroadcastOptions, by_source)
        return self._tracked(_Work, *launches)

    def reduce(self, by_target: dict[int, Tensor]) -> Wait:
        return _Work(*_rooted(self._backend.reduce, dist.ReduceOptions, by_target))

    def exchange(self, sends: dict[int, Tensor], receives: dict[int, Tensor]) -> _Work:
        """Send to and receive from peers. Only for gloo: NCCL would open a communicator a pair."""
        return _Work(
            *(partial(self._backend.recv, [data], peer, 0) for peer, data in _filled(receives)),
            *(partial(self._backend.send, [data], peer, 0) for peer, data in _filled(sends)),
        )


def _rooted(method: Any, new_options: Any, by_root: dict[int, Tensor]) -> Iterator[Launch]:
    for root, tensor in _filled(by_root):
        options = new_options()
        options.rootRank = root
        yield partial(method, [tensor], options)


def _filled(by_rank: dict[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
    return ((rank, as_real(tensor)) for rank, tensor in by_rank.items() if tensor.numel())


class GatherRequest(NamedTuple):
    """A rank's request that all ranks all-gather some stage-3 weights."""

    # The key of the `Gatherer` that holds the weights.
    gatherer: int
    # One of WEIGHT, FORWARD and BACKWARD.
    kind: int
    # The number of the weight, or of the block.
    number: int


class GatherPeer(Protocol):
    """A stage-3 `Gatherer`, as a sync point needs it when another rank requests a gather."""

    def has_weights(self) -> bool: ...
    def can_join(self, request: GatherRequest) -> bool: ...
    def join(self, request: GatherRequest) -> None: ...


@dataclass
class SyncState:
    """What a process group keeps from one sync point to the next."""

    # How many sync points this rank has entered. The ranks use it as a shared logical clock.
    count: int = 0
    # The all-reduces of a sync point that this rank gave up on, until the others have entered it.
    abandoned: deque[Wait] = field(default_factory=deque)
    gatherers: "weakref.WeakValueDictionary[int, GatherPeer]" = field(
        default_factory=weakref.WeakValueDictionary
    )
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


@dataclass
class _Channels:
    """The channels of one process group. They last as long as it does."""

    control: Channel | None = None
    by_backend: dict[str, Channel] = field(default_factory=dict)
    is_abandoned: bool = False
    is_joined_by_gloo: bool = False
    sync_state: SyncState = field(default_factory=SyncState)
    # Kept, since destroying a communicator waits for what is still under way on it.
    replaced: list[Channel] = field(default_factory=list)

    def close(self) -> None:
        """Drop the channels before the interpreter ends, as gloo's threads may hold tensors."""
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
    """A process group and its channels; or, with None, this process alone.

    Instances are cheap, and all those of one process group share its channels and its `SyncState`.
    A channel is opened at its first use, which is collective. That is safe because all ranks first
    use it in the same call.
    """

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
        """Return the given group, else the default one, else this process alone."""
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
        """Return the current device of the accelerator that the backend is for, else the CPU."""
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
        """The control channel. Collective the first time."""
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
        """Whether this is torch's fake process group, whose other ranks do not exist."""
        return "fake" in self._backends.values()

    @property
    def is_joined_by_gloo(self) -> bool:
        """Whether the hosts could connect through gloo. Known after the first sync point."""
        return self._channels.is_joined_by_gloo

    def new_gloo(self) -> Any:
        """Open another gloo communicator over these ranks. Collective."""
        with peer_errors():
            return self._new_communicator("gloo")

    def data(self, device: torch.device) -> Channel:
        """Return the data channel for tensors on `device`. Collective the first time."""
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
        """Return the channel for a collective that is waited for at once.

        CPU tensors take the control channel, so a GPU job opens no data channel for them.
        """
        return (
            self.control if device.type == "cpu" or not self.backend(device) else self.data(device)
        )

    def all_reduce_(self, tensor: Tensor, op: ReduceOp) -> Tensor:
        """All-reduce a small tensor. On a device only the stream waits, and the host goes on."""
        if self.size > 1:
            channel = self.blocking_channel(tensor.device)
            is_there = tensor.device.type == channel.device.type
            staged = tensor if is_there else tensor.to(channel.device)
            channel.all_reduce(staged, op)(None)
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
        """Return a prefix of the c10d store for a new communicator.

        Every rank adds one to the counter for each communicator, so all get the same unused prefix.
        """
        number = (self.c10d_store.add("shardwise/communicators", 1) - 1) // self.size
        return dist.PrefixStore(f"shardwise/{number}", self.c10d_store)  # type: ignore[attr-defined]
