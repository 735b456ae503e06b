"""Data channels: communicators of the user's backend, which carry tensors."""

import _thread
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._comm.control import Control, Exchange, PeerError, ReduceOp, Wait
from shardwise._utils import torch_private
from shardwise._utils.devices import CPU, as_real, on_device

Launch = Callable[[], Any]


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


class _Work:
    """Collectives in flight. On NCCL a wait only orders streams; on gloo it blocks the host."""

    def __init__(self, *launches: Launch) -> None:
        try:
            self._handles = [launch() for launch in launches]
        except Exception:
            with peer_errors():
                raise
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


class Channel:
    """One communicator. Each method launches a collective and returns its `Wait`."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend = backend
        # Where its tensors must be.
        self.device = device

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Wait:
        options: Any = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if op == "sum" else dist.ReduceOp.MAX
        return _Work(partial(self._backend.allreduce, [as_real(tensor)], options))

    def all_gather(self, full: Tensor, own: Tensor) -> Wait:
        launch = torch_private.all_gather_flat(self._backend)
        return _Work(partial(launch, as_real(full), as_real(own)))

    def reduce_scatter(self, own: Tensor, full: Tensor) -> Wait:
        launch = torch_private.reduce_scatter_flat(self._backend)
        return _Work(partial(launch, as_real(own), as_real(full)))

    def all_to_all(self, received: Tensor, sent: Tensor) -> Wait:
        options = dist.AllToAllOptions()
        return _Work(partial(self._backend.alltoall_base, received, sent, [], [], options))

    def broadcast(self, by_source: dict[int, Tensor]) -> Wait:
        return _Work(*_rooted(self._backend.broadcast, dist.BroadcastOptions, by_source))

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


class StagedChannel(Channel):
    """Carries CPU tensors through a device's channel, in a job that has no backend for the CPU.

    It serves models that are sharded before they move to their device. Each call blocks.
    """

    def __init__(self, through: Channel) -> None:
        super().__init__(None, CPU)
        self._through = through

    def all_reduce(self, tensor: Tensor, op: ReduceOp) -> Wait:
        return self._staged([tensor], lambda there: self._through.all_reduce(there, op))

    def all_gather(self, full: Tensor, own: Tensor) -> Wait:
        sent = own.to(self._through.device)
        return self._staged([full], lambda there: self._through.all_gather(there, sent))

    def broadcast(self, by_source: dict[int, Tensor]) -> Wait:
        def launch(*there: Tensor) -> Wait:
            return self._through.broadcast(dict(zip(by_source, there, strict=True)))

        return self._staged(list(by_source.values()), launch)

    @torch.no_grad()
    def _staged(self, tensors: list[Tensor], launch: Callable[..., Wait]) -> Wait:
        copies = [tensor.to(self._through.device) for tensor in tensors]
        with on_device(self._through.device):
            launch(*copies)(None)
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data.copy_(copy)
        return _Work()


class ControlOverData(Control):
    """The control channel of hosts that cannot connect. Each exchange waits for the device."""

    def __init__(self, rank: int, size: int, channel: Channel) -> None:
        super().__init__(rank, size)
        self._channel = channel

    @torch.inference_mode(False)  # gloo's own threads write the result
    def wait_for(self, exchange: Exchange, timeout: float | None) -> bool:
        own = exchange.value
        lengths = [int(row[0]) for row in self._all_gather(np.array([len(own)]))]
        rows = self._all_gather(np.frombuffer(own.ljust(max(1, *lengths)), np.uint8).copy())
        values = (row[:length].tobytes() for row, length in zip(rows, lengths, strict=True))
        exchange.value, exchange.is_over = reduce(exchange.combine, values), True
        return True

    def _all_gather(self, values: np.ndarray) -> np.ndarray:
        own = torch.from_numpy(values).to(self._channel.device)
        everyone = own.new_empty(self.size * len(own))
        with on_device(own.device):
            self._channel.all_gather(everyone, own)(None)
        return everyone.cpu().view(self.size, -1).numpy()
