"""The checks that train nothing: versions, settings, the network, and the cost of a message."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from shardwise import __version__
from shardwise.integration import Ranks

from .._shared import counted
from .findings import Findings, Row, by_rank, in_ms, listed
from .launch import Launch

# The table goes into public bug reports, so it shows these variables and no others.
_VARIABLES = (
    "GLOO_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "NCCL_NET",
    "NCCL_IB_DISABLE",
    "NCCL_IB_HCA",
    "NCCL_P2P_DISABLE",
    "NCCL_SHM_DISABLE",
    "NCCL_ALGO",
    "NCCL_PROTO",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "OMP_NUM_THREADS",
)
_ALONE = (
    "none, so one rank. For a cluster: torchrun --nproc-per-node=8 --no-python shardwise doctor"
)
# Calls are timed in even batches: of two ranks that swap messages, each waits at every other call.
_BATCHES, _CALLS_A_BATCH = 7, 4


def describe_this_rank(findings: Findings, launch: Launch, device_type: str) -> None:
    """Add the rows that need no other rank, so that a job which cannot start still has them."""
    launcher = f"{launch.launcher}, {counted(launch.size, 'rank')}" if launch.launcher else _ALONE
    findings.add(Row("launcher", "", launcher))
    findings.add(Row("versions", "", _describe([_versions(device_type)], " ")))
    findings.add(Row("environment", "", _describe([_settings()], "=")))


def check_all_reduce(device: torch.device, launch: Launch, findings: Findings) -> None:
    """Check and time an all-reduce of one number on torch's own process group."""
    totals = set()

    def all_reduce() -> None:
        total = torch.full((1,), launch.rank + 1, device=device)
        dist.all_reduce(total)
        totals.add(int(total.item()))

    seconds, backend = _median_seconds(all_reduce), dist.get_backend()
    expected = launch.size * (launch.size + 1) // 2
    if wrong := totals - {expected}:
        detail = f"{backend} gave rank {launch.rank} the sum {min(wrong)}, not {expected}"
        findings.add(Row("all-reduce", "FAILED", detail))
    else:
        findings.add(Row("all-reduce", "ok", f"{in_ms(seconds)} for one number on {backend}"))


def check_network(ranks: Ranks, findings: Findings) -> None:
    """Open the control channel, and report the hosts and the interface that it uses."""
    networks = ranks.gather(ranks.network())
    hosts = list(dict.fromkeys(f"{each.host} ({each.address})" for each in networks))
    interfaces = [f"{each.interface} (chosen by: {each.chosen_by})" for each in networks]
    findings.add(Row("hosts", "", f"{counted(networks[0].hosts, 'host')}: {listed(hosts)}"))
    findings.add(Row("network", "ok", by_rank(interfaces)))


def check_versions(ranks: Ranks, device: torch.device, findings: Findings) -> None:
    """Fail if versions differ between ranks. Devices and settings may, and are only shown."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    own = _versions(device.type), _settings(), f"{name}, {platform.system()} {platform.machine()}"
    versions, settings, devices = zip(*ranks.gather(own), strict=True)
    if all(each == versions[0] for each in versions):
        findings.add(Row("versions", "ok", _describe(versions, " ")))
    else:
        findings.add(Row("versions", "FAILED", f"the ranks differ: {_describe(versions, ' ')}"))
    findings.add(Row("environment", "", _describe(settings, "=")))
    findings.add(Row("devices", "", by_rank(devices)))


def time_exchange(ranks: Ranks, findings: Findings) -> None:
    """Time one exchange on the control channel, as the slowest rank sees it."""
    seconds = max(ranks.gather(_median_seconds(ranks.barrier)))
    findings.add(Row("exchange", "ok", f"{in_ms(seconds)} on shardwise's control channel"))


def _median_seconds(call: Callable[[], None]) -> float:
    """Time one call. The median leaves out the first batch, which connects."""
    seconds = []
    for _ in range(_BATCHES):
        start = time.perf_counter()
        for _ in range(_CALLS_A_BATCH):
            call()
        seconds.append((time.perf_counter() - start) / _CALLS_A_BATCH)
    return statistics.median(seconds)


def _versions(device_type: str) -> dict[str, str]:
    versions = {
        "shardwise": __version__,
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
    }
    if device_type == "cuda" and dist.is_nccl_available():
        versions["CUDA"] = str(torch.version.cuda or torch.version.hip)
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return versions


def _settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _VARIABLES if name in os.environ}


def _describe(of_ranks: Sequence[dict[str, str]], separator: str) -> str:
    """List each name with its value, or with its values if the ranks differ."""
    names = dict.fromkeys(name for values in of_ranks for name in values)
    return ", ".join(
        f"{name}{separator}{by_rank([values.get(name, 'unset') for values in of_ranks])}"
        for name in names
    )
