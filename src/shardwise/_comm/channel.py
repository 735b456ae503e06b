"""One communicator of our own, and the errors of exchanges between ranks."""

import _thread
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from shardwise._utils import torch_private
from shardwise._utils.devices import as_real

ReduceOp = Literal["sum", "max"]
Launch = Callable[[], Any]
# Blocks for at most that many seconds, or with None until it is over, and says whether it is.
Wait = Callable[[float | None], bool]


class PeerError(RuntimeError):
    """An exchange with another rank failed."""


class OutOfStepError(RuntimeError):
    """The ranks differ. Raised on every rank at once, so the ranks can go on from it."""


@contextmanager
def peer_errors() -> Iterator[None]:
    """Backends report a lost or silent peer as a bare RuntimeError."""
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
    try:
        yield
    except PeerError as error:
        raise RuntimeError(
            f"{operation} failed: another rank died or fell out of step. Every rank must make "
            f"the same backward, step and other collective calls in the same order. ({error})"
        ) from error


class _Work:
    """Exchanges under way. On NCCL a wait only orders streams; on gloo it blocks the host."""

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
        """False if `timeout` seconds ran out first, which is for CPU tensors only."""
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
    """A wait that may be given up for good, and so must leave no thread inside gloo."""

    def __call__(self, timeout: float | None) -> bool:
        start = time.monotonic()
        while timeout is not None and not all(w.get_future().done() for w in self._handles):
            if (waited := time.monotonic() - start) >= timeout:
                return False
            time.sleep(min(waited / 8, 0.005))
        return super().__call__(None)


class Channel:
    """A c10d backend or process group, whose methods launch an exchange and give its `Wait`."""

    def __init__(self, backend: Any, device: torch.device) -> None:
        self._backend = backend
        # Where its tensors must be.
        self.device = device
        # Between ranks of one host, a faster all-reduce for small tensors.
        self.shortcut: Callable[[Tensor, ReduceOp], Wait | None] | None = None
        # Exchanges that this rank has begun. One that is interrupted stays in here.
        self.unfinished: set[object] = set()

    def _tracked(self, launch: Callable[..., Wait], *arguments: Any) -> Wait:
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
        """For gloo only: on NCCL each pair of ranks would get a communicator of its own."""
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
