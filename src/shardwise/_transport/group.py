"""A process group, and the exchanges on it that are not on the step's hot path."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor

from shardwise import _torch_private

Numbers = npt.NDArray[np.float64]
Reduction = Literal["sum", "max"]
CPU = torch.device("cpu")
_STREAM_BYTES = 4 << 20


class PeerError(RuntimeError):
    """An exchange with another rank failed."""


@contextmanager
def peer_errors() -> Iterator[None]:
    """Backends report a lost or silent peer as a bare RuntimeError."""
    try:
        yield
    except (PeerError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, OSError) as error:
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


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Group:
    """With no process group this is one rank alone, and every exchange is the identity."""

    def __init__(
        self, process_group: dist.ProcessGroup | None, device: torch.device | None = None
    ) -> None:
        self.process_group = process_group
        self.rank, self.size = 0, 1
        self._backends: dict[str, str] = {}
        self.control_device = CPU
        if process_group is None:
            return
        self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
        for pair in dist.get_backend_config(process_group).split(","):
            device_type, _, backend = pair.partition(":")
            self._backends[device_type] = backend
        if "cpu" not in self._backends:
            usable = device is not None and device.type in self._backends
            self.control_device = device if device and usable else self._current_device()

    @classmethod
    def resolve(
        cls, process_group: dist.ProcessGroup | None, device: torch.device | None = None
    ) -> "Group":
        """The given group, else the default one, else this process alone."""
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

    def _current_device(self) -> torch.device:
        device_type = next(iter(self._backends))
        return torch.device(device_type, torch.get_device_module(device_type).current_device())

    def backend(self, device: torch.device) -> str | None:
        return self._backends.get(device.type)

    @property
    def timeout(self) -> float:
        assert self.process_group is not None
        return _torch_private.group_timeout(self.process_group, self.control_device).total_seconds()

    @property
    def global_ranks(self) -> list[int]:
        if self.process_group is None:
            return [0]
        return list(dist.get_process_group_ranks(self.process_group))

    def all_reduce(self, values: Numbers | Sequence[float], reduction: Reduction) -> Numbers:
        numbers = np.array(values, dtype=np.float64)
        if self.size == 1:
            return numbers
        tensor = torch.from_numpy(numbers).to(self.control_device, non_blocking=True)
        operator = dist.ReduceOp.SUM if reduction == "sum" else dist.ReduceOp.MAX
        with peer_errors():
            dist.all_reduce(tensor, operator, group=self.process_group)
            return tensor.cpu().numpy()

    def all_agree(self, value: float) -> bool:
        highest, negated_lowest = self.all_reduce([value, -value], "max")
        return bool(highest == -negated_lowest)

    def gather_objects(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        everyone: list[Any] = [None] * self.size
        with self._on_control_device(), peer_errors():
            dist.all_gather_object(everyone, value, group=self.process_group)
        return everyone

    def broadcast_object(self, value: Any, source: int) -> Any:
        box = [value]
        if self.size > 1:
            with self._on_control_device(), peer_errors():
                dist.broadcast_object_list(box, group=self.process_group, group_src=source)
        return box[0]

    @contextmanager
    def _on_control_device(self) -> Iterator[None]:
        # Object collectives use the current device, which the user may never have set.
        if self.control_device.type == "cuda":
            with torch.cuda.device(self.control_device):
                yield
        else:
            yield

    @torch.no_grad()
    def copy_tensors(
        self,
        tensors: Sequence[Tensor],
        source: int,
        target: int | None = None,
        buffer_bytes: int = _STREAM_BYTES,
    ) -> None:
        """Copy `source`'s tensors into those of rank `target`, or of all, through one buffer.

        With a `target`, only those two ranks call. Writes leave autograd's version counters alone.
        """
        total = sum(tensor.nbytes for tensor in tensors)
        if self.size == 1 or total == 0:
            return
        # gloo sends only CPU tensors from point to point; NCCL has nothing but its device.
        buffer = torch.empty(
            min(total, max(buffer_bytes, 1024)), dtype=torch.uint8, device=self.control_device
        )
        parts: list[Tensor] = []
        filled = 0
        strided: list[tuple[Tensor, Tensor]] = []

        def flush() -> None:
            nonlocal filled
            sizes = [len(part) for part in parts]
            if len(parts) == 1 and parts[0].device == buffer.device:
                self._transfer(parts[0], source, target)
            elif parts:
                pairs = list(zip(parts, buffer[:filled].split(sizes), strict=True))
                for part, staged in pairs if self.rank == source else ():
                    staged.copy_(part)
                self._transfer(buffer[:filled], source, target)
                for part, staged in pairs if self.rank != source else ():
                    part.copy_(staged)
            parts.clear()
            filled = 0
            while strided:
                tensor, packed = strided.pop()
                tensor.copy_(packed)

        for tensor in tensors:
            packed = tensor.data.contiguous()
            remaining = _bytes_of(packed)
            while len(remaining):
                if filled == len(buffer):
                    flush()
                parts.append(remaining[: len(buffer) - filled])
                filled += len(parts[-1])
                remaining = remaining[len(parts[-1]) :]
            if self.rank != source and not tensor.is_contiguous():
                strided.append((tensor.data, packed))
        flush()

    def _transfer(self, data: Tensor, source: int, target: int | None) -> None:
        with peer_errors():
            if target is None:
                dist.broadcast(data, group=self.process_group, group_src=source)
            elif self.rank == source:
                dist.send(data, group=self.process_group, group_dst=target)
            else:
                dist.recv(data, group=self.process_group, group_src=source)


def _bytes_of(contiguous: Tensor) -> Tensor:
    # as_strided, because a contiguous tensor of one element may have any stride.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)
