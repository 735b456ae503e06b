"""A torchrun job on two hosts of two ranks, which are network namespaces joined by one link.

It needs Linux with `unshare`, `nsenter` and `ip`, and no privileges.
"""

import copy
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import namespaces

_MODULE = "benchmarks.two_hosts"
_ADDRESSES, _LINK = ("10.0.0.1", "10.0.0.2"), "link0"
_STEPS, _SECONDS = 3, 240
# A transport that is named is used between all the ranks, wherever they are.
_TRANSPORTS = {"shardwise, in one level": "point_to_point", "shardwise": "auto"}


def link_bytes_a_parameter() -> dict[str, float]:
    """For each system, in one step and both directions. Raises unless all match the reference."""
    return dict(namespaces.run_isolated(_MODULE, "hosts", seconds=_SECONDS))


def _run_hosts() -> int:
    second = namespaces.new_host()
    link = f"ip link add {_LINK} type veth peer name {_LINK} netns {second}"
    subprocess.run(link.split(), check=True)
    entries = [], namespaces.enter(second)
    for enter, address in zip(entries, _ADDRESSES, strict=True):
        for command in (
            f"addr add {address}/24 dev {_LINK}",
            f"link set {_LINK} up",
            "link set lo up",
        ):
            subprocess.run([*enter, "ip", *command.split()], check=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += [f"--master-addr={_ADDRESSES[0]}", "--master-port=29500"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": _LINK, "OMP_NUM_THREADS": "1"}
    hosts = [
        subprocess.Popen(
            [*enter, *torchrun, f"--node-rank={host}", "-m", _MODULE, "rank"], env=environment
        )
        for host, enter in enumerate(entries)
    ]
    return max(abs(host.wait()) for host in hosts)


def _link_bytes() -> int:
    counters = Path("/proc/net/dev").read_text().partition(f"{_LINK}:")[2].split()
    return int(counters[0]) + int(counters[8])


def _run_rank() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    import shardwise

    def train(model: nn.Module, optimizer: torch.optim.Optimizer, ranks: Any) -> None:
        for step in range(_STEPS):
            for rank in ranks:
                inputs = torch.randn(
                    4, 1001, generator=torch.Generator().manual_seed(4 * step + rank)
                )
                (model(inputs).square().mean() / len(ranks)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(1001, 1003), nn.Tanh(), nn.Linear(1003, 999))
    reference, settings = copy.deepcopy(start), {"lr": 0.1, "momentum": 0.9}
    train(reference, torch.optim.SGD(reference.parameters(), **settings), range(4))
    count, results = sum(param.numel() for param in start.parameters()), {}
    for name in ("DDP, unsharded", *_TRANSPORTS):
        model: nn.Module = copy.deepcopy(start)
        optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), **settings)
        if name.startswith("DDP"):
            model = nn.parallel.DistributedDataParallel(model)
        else:
            optimizer = shardwise.shard_optimizer(optimizer, transport=_TRANSPORTS[name])
        dist.barrier()
        before = _link_bytes()
        dist.barrier()
        train(model, optimizer, [dist.get_rank()])
        dist.barrier()
        results[name] = (_link_bytes() - before) / _STEPS / count
        dist.barrier()
        torch.testing.assert_close(
            list(model.parameters()), list(reference.parameters()), rtol=1e-5, atol=1e-6
        )
    if dist.get_rank() == 0:
        namespaces.hand_back(results)
    dist.destroy_process_group()


if __name__ == "__main__":
    sys.exit(_run_hosts() if sys.argv[1] == "hosts" else _run_rank())
