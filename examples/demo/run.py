"""Train a small GPT with and without sharding, and compare memory, speed and loss."""

import json
import os
import socket
import sys
import tempfile
from pathlib import Path

from safetensors.numpy import load_file
from settings import argument_parser, read_config
from text import Text
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import parse_args as torchrun_arguments
from torch.distributed.run import run as torchrun

TRAIN = Path(__file__).resolve().with_name("train.py")
FLAG = "optimizer.enable_state_sharding"

ROWS = [
    ("Peak memory a rank", "peak_bytes", lambda size: f"{size / 2**20:,.1f} MiB"),
    ("  of it optimizer state", "state_bytes", lambda size: f"{size / 2**20:,.1f} MiB"),
    ("Step time (median)", "step_seconds", lambda seconds: f"{seconds * 1000:,.0f} ms"),
    ("Final loss (held out)", "final_loss", lambda loss: f"{loss:.4f}"),
]


def parse_arguments():
    parser = argument_parser(__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="default: 2")
    arguments = parser.parse_intermixed_args()
    if arguments.ranks < 1:
        parser.error("--ranks must be 1 or more")
    if "RANK" in os.environ:
        parser.error(f"this script starts torchrun by itself; under torchrun, launch {TRAIN}")
    return arguments


def launch(ranks, *command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    try:
        torchrun(torchrun_arguments([f"--nproc-per-node={ranks}", *address, *command]))
    except ChildFailedError:
        sys.exit("The training run failed; its error is above.")


def measure(arguments, name, folder, *overrides):
    """Each run has processes of its own, so that one's peak of memory cannot hide the other's."""
    options = {
        "config": arguments.config,
        "text": arguments.text,
        "checkpoint": arguments.checkpoint and arguments.checkpoint / name,
        "report": folder / f"{name}.json",
        "weights": folder / f"{name}.safetensors",
    }
    flags = [f"--{option}={value}" for option, value in options.items() if value]
    launch(arguments.ranks, str(TRAIN), *flags, *arguments.overrides, *overrides)
    return json.loads(options["report"].read_text()), load_file(options["weights"])


def print_table(reports, ranks):
    first = next(iter(reports.values()))
    print(
        f"\n{first['parameters'] / 1e6:.1f}M parameters, {first['steps']} steps, "
        f"{ranks} ranks on {first['device']}\n"
    )
    print(" " * 24 + "".join(f"{name:>14}" for name in reports))
    for label, key, show in ROWS:
        cells = ["-" if run[key] is None else show(run[key]) for run in reports.values()]
        print(f"{label:24}" + "".join(f"{cell:>14}" for cell in cells))
    print()
    if first["device"].startswith("cpu"):
        print("Peak memory is the whole process's, Python and torch included.")


def main():
    arguments = parse_arguments()
    try:
        # A mistake is reported once and at once, not by every rank after the launch.
        config = read_config(arguments, arguments.ranks)
        Text(arguments.text, config.model_config.gpt.context)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    reports, sharded = {}, None
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        if config.optimizer.enable_state_sharding:
            reports["sharded"], sharded = measure(arguments, "sharded", folder)
        reports["unsharded"], plain = measure(arguments, "unsharded", folder, f"{FLAG}=false")
    print_table(reports, arguments.ranks)
    if sharded:
        difference = max(abs(sharded[name] - plain[name]).max() for name in plain)
        print(f"Largest difference between the two runs' weights: {difference:.1e}")
    else:
        print(f"Set {FLAG} to true to see a sharded run beside this one.")


if __name__ == "__main__":
    try:
        main()
    except (KeyboardInterrupt, SignalException):
        sys.exit(130)
