"""Running a function on fresh ranks of one thread each, on loopback."""

import json
import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

# Rounds that are run before any is timed.
WARM_UP_ROUNDS = 3


def run(function: Callable[..., Any], device_type: str, *args: Any, ranks: int = 2) -> list[Any]:
    """Each rank's `function(device, *args)`, which must fit in JSON."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_main, (ranks, folder, function, device_type, args), ranks)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def _main(
    rank: int, ranks: int, folder: str, function: Callable[..., Any], device_type: str, args: Any
) -> None:
    device, backend, local_rank = torch.device("cpu"), "gloo", rank
    if device_type == "cuda":
        # NCCL needs a card for each rank; with fewer, the ranks share one through gloo.
        backend = "nccl" if torch.cuda.device_count() >= ranks else "gloo"
        local_rank = rank % torch.cuda.device_count()
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo",
        NCCL_SOCKET_IFNAME="lo",
        DS_ACCELERATOR=device_type,
        RANK=str(rank),
        LOCAL_RANK=str(local_rank),
        WORLD_SIZE=str(ranks),
    )
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", ranks)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=ranks, timeout=timedelta(minutes=10)
    )
    os.dup2(2, 1)  # peers log to standard output, which is for the tables
    Path(folder, str(rank)).write_text(json.dumps(function(device, *args)))
    dist.barrier()
    os._exit(0)  # some peers' threads do not shut down cleanly
