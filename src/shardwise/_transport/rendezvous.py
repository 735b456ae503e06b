"""Making sure that all ranks have come, before a rare collective such as a save.

The ranks meet through the store, so a rank that comes alone never pairs with a training
collective. Rank 0 posts a fresh token, the others sign it, and rank 0 gives the verdict. No rank
keeps a count, so a failed meeting or a restarted job leaves nothing to fall out of step.
"""

import secrets
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from shardwise import _torch_private
from shardwise._transport.group import Group, named, peer_errors

# The rank that saves alone is nearly always rank 0, and so is the rank that comes late for a good
# reason. Hence rank 0 waits this long, and the others as long as the process group would.
FIRST_RANK_SECONDS = 60.0
_CALL = "shardwise/meeting"


def meet(group: dist.ProcessGroup | None, operation: str, timeout: float | None = None) -> None:
    """Return once every rank of `group` has called this with the same `operation`."""
    ranks = Group.resolve(group)
    if ranks.process_group is None or ranks.size == 1:
        return
    if timeout is None:
        timeout = min(FIRST_RANK_SECONDS, ranks.timeout) if ranks.rank == 0 else ranks.timeout
    store = _torch_private.group_store(ranks.process_group)
    with named(operation), peer_errors():
        if ranks.rank == 0:
            met = _call(store, ranks.size, operation, timeout)
        else:
            met = _answer(store, operation, timeout)
    if not met:
        raise RuntimeError(
            f"{operation} is collective: every rank must call it, but not all {ranks.size} did "
            f"while rank {ranks.rank} waited (at most {timeout:g} s). Do not put it under "
            "`if rank == 0`. If ranks may be further apart than that, call "
            "torch.distributed.barrier() first."
        )


def _polls(timeout: float) -> Iterator[None]:
    deadline, pause = time.monotonic() + timeout, 0.0005
    yield
    while time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
        yield


def _call(store: Any, size: int, operation: str, timeout: float) -> bool:
    key = f"{_CALL}/{secrets.token_hex(8)}/{operation}"
    store.set(_CALL, key)
    met = any(store.add(f"{key}/signed", 0) == size - 1 for _ in _polls(timeout))
    store.set(f"{key}/verdict", "met" if met else "failed")
    return met


def _answer(store: Any, operation: str, timeout: float) -> bool:
    signed = None
    for _ in _polls(timeout):
        # Read before the verdict: rank 0 posts a new token only after its verdict on the last.
        key = store.get(_CALL).decode() if store.check([_CALL]) else ""
        if signed is not None and store.check([f"{signed}/verdict"]):
            return bool(store.get(f"{signed}/verdict") == b"met")
        if key != signed and key.endswith(f"/{operation}") and not store.check([f"{key}/verdict"]):
            store.add(f"{key}/signed", 1)
            signed = key
    if signed is not None:
        store.add(f"{signed}/signed", -1)
    return False
