"""`shardwise doctor`: every rank runs the same checks, and rank 0 prints one table."""

import argparse
import math
import os
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from shardwise.integration import Ranks, local_path

from . import cluster, training
from .findings import Findings
from .launch import Launch, read_launch
from .watchdog import Watchdog

SUMMARY = "under a launcher: check this cluster, and compare with DDP and FSDP2 on it"
# Above the minute in which the core reports hosts that cannot connect, since it knows the cause.
_DEFAULT_TIMEOUT = 90.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder",
        type=_folder,
        help="a folder that all hosts share, for a temporary checkpoint "
        "(default: the current one, if they share it)",
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], help="where to train (default: cuda, if there is one)"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=_DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"after this long, a check counts as stalled (default: {_DEFAULT_TIMEOUT:g})",
    )


def _folder(text: str) -> Path:
    try:
        return local_path(text)
    except ValueError:
        raise argparse.ArgumentTypeError("give a folder on a file system, not a URL") from None


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, up to a day")
    return seconds


def run(arguments: argparse.Namespace) -> int:
    """Run the checks and print the table. A check that stalls or raises ends the process."""
    launch, findings = read_launch(os.environ), Findings()
    device_type = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    cluster.describe_this_rank(findings, launch, device_type)
    with Watchdog(launch, findings, arguments.timeout, arguments.json) as watchdog:
        with watchdog.check("start", advice=launch.advice()):
            device = _start(launch, device_type, watchdog, arguments.timeout)
        ranks = Ranks("shardwise doctor", device=device)
        # torch's own all-reduce comes first, so that a broken backend is not blamed on shardwise.
        for name, check in {
            "all-reduce": partial(cluster.check_all_reduce, device, launch),
            "network": partial(cluster.check_network, ranks),
            "versions": partial(cluster.check_versions, ranks, device),
            "exchange": partial(cluster.time_exchange, ranks),
        }.items():
            with watchdog.check(name):
                check(findings)
        with watchdog.check(training.DDP):
            comparison = training.Comparison(ranks, device, findings)
        for name in training.SETTINGS:
            with watchdog.check(name):
                comparison.check_setting(name)
        with watchdog.check("checkpoint"):
            comparison.check_checkpoint(arguments.folder, watchdog.scratch_folders)
        with watchdog.check("shutdown"):
            findings.merge(ranks)
            dist.destroy_process_group()
        return watchdog.finish()


def _start(launch: Launch, device_type: str, watchdog: Watchdog, timeout: float) -> torch.device:
    """Connect to the store, start the default process group, and return this rank's device."""
    # The watchdog must fire first: NCCL's own timeout aborts the process, with no table.
    limit = timedelta(seconds=2 * timeout + 60)
    store, second_connection = launch.open_store(limit)
    watchdog.connect(store, second_connection)
    device = torch.device("cpu")
    if device_type == "cuda":
        if not torch.cuda.is_available():
            raise RuntimeError("--device cuda needs a GPU, and a build of torch for it.")
        # Slurm may show each rank only its own GPU.
        device = torch.device("cuda", launch.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as under torchrun, or the ranks would fight for the cores
    # A host with a broken driver would choose gloo, and wait for ever for those that chose NCCL.
    first = store.compare_set(f"{launch.key_prefix}/device", "", device_type).decode()
    if first != device_type:
        raise RuntimeError(
            f"This rank would train on {device_type}, and another on {first}. "
            "Check that torch finds the GPUs on every host."
        )
    backend = "nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=launch.rank, world_size=launch.size, timeout=limit
    )
    return device
