"""The transports that the optimizers of one process group share."""

import logging

import torch
import torch.distributed as dist

from shardwise._transport.base import Transport
from shardwise._transport.group import Group
from shardwise._transport.host_links import Unavailable
from shardwise._transport.native import NativeTransport
from shardwise._transport.point_to_point import PointToPointTransport
from shardwise._transport.shared_memory import SharedMemoryTransport

TRANSPORTS = ("auto", "shared_memory", "point_to_point", "native")
_log = logging.getLogger("shardwise")


class Network:
    def __init__(self) -> None:
        self._open: dict[tuple[dist.ProcessGroup | None, str], Transport] = {}

    def transport(self, group: Group, choice: str, device: torch.device) -> Transport:
        """Collective over `group` the first time."""
        if not is_gloo_on_cpu(group, device):
            choice = "native"
        key = (group.process_group, choice)
        if key not in self._open:
            self._open[key] = _connect(group, choice)
        return self._open[key]

    def abandon(self) -> None:
        for transport in self._open.values():
            transport.abandon()


def is_gloo_on_cpu(group: Group, device: torch.device) -> bool:
    return device.type == "cpu" and group.backend(device) == "gloo"


def _connect(group: Group, choice: str) -> Transport:
    if choice == "native":
        return NativeTransport(group)
    if choice != "point_to_point":
        try:
            return SharedMemoryTransport(group)
        except Unavailable as reason:
            if choice == "shared_memory":
                raise RuntimeError(
                    f"transport='shared_memory' cannot be used: {reason}. Use transport='auto'."
                ) from None
            _log.info("Sending from point to point, not through shared memory: %s.", reason)
    return PointToPointTransport(group)
