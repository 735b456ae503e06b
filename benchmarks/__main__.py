"""Measure shardwise beside its peers, and print the tables of docs/performance.md."""

import argparse
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks import measure, report, scale, two_hosts
from benchmarks.models import Workload, gpt2_shapes, gpt_1_4b_shapes, llama_7b_shapes
from benchmarks.systems import AT_STAGE_3, DDP, FSDP2_AT_3, OURS, OURS_AT_3, SYSTEMS


def _shown(timing: measure.Timing) -> str:
    low, high = timing.quartiles
    return f"{timing.ratio:.2f} ({low:.2f} to {high:.2f}), {1000 * timing.seconds:.0f} ms"


def _chosen(names: list[str], options: argparse.Namespace) -> list[str]:
    return [name for name in names if name == DDP or options.only.lower() in name.lower()]


def peers(options: argparse.Namespace) -> None:
    names = _chosen([name for name in SYSTEMS if name not in AT_STAGE_3], options)
    sync, train = (
        measure.times(options.device, Workload(trains), names, options.rounds)
        for trains in (False, True)
    )
    peak = {
        name: measure.peak_bytes_a_parameter(options.device, Workload(True), name) for name in names
    }
    report.table(
        "A GPT of 46.5M parameters on 2 ranks",
        ["system", "sync time", "train time", "peak bytes a parameter"],
        ([name, _shown(sync[name]), _shown(train[name]), f"{peak[name]:.2f}"] for name in names),
    )
    if options.chart:
        panels = {
            "Sync time (DDP = 1)": {name: sync[name].ratio for name in names},
            "Train time (DDP = 1)": {name: train[name].ratio for name in names},
            "Peak bytes a parameter": peak,
        }
        report.chart(panels, options.chart)


def stage_3(options: argparse.Namespace) -> None:
    """No sync time: that workload reads weights outside their modules, which DeepSpeed cannot."""
    names = _chosen([DDP, OURS, *AT_STAGE_3], options)
    train = measure.times(options.device, Workload(True), names, options.rounds)
    peak = partial(measure.peak_bytes_a_parameter, options.device, Workload(True))
    report.table(
        "The same GPT at stage 3",
        ["system", "train time on 2 ranks", "peak bytes a parameter on 4 ranks"],
        ([name, _shown(train[name]), f"{peak(name, 4):.2f}"] for name in names),
    )
    report.table(
        "A step of a GPT of 24 blocks in bf16 on 8 ranks, on the fake process group",
        ["system", "gathers and reductions", "bytes sent a parameter"],
        (
            [name, count, f"{sent:.2f}"]
            for name in (FSDP2_AT_3, OURS_AT_3)
            for count, sent in [scale.traffic(name)]
        ),
    )


def growth(options: argparse.Namespace) -> None:
    workloads = {"1,205, a GPT of width 16 and depth 100": Workload(blocks=100, width=16)}
    for count, size in ((500, 1_000), (5_000, 1_000), (50, 100_000), (50, 1_000_000)):
        workloads[f"{count:,} of {size:,}"] = Workload(tensors=(count, size))
    rows = []
    for name, workload in workloads.items():
        timings = measure.times(options.device, workload, [DDP, OURS], options.rounds)
        elements = sum(param.numel() for param in workload.model(torch.device("cpu")).parameters())
        peak = measure.peak_bytes_a_parameter(options.device, workload, OURS) * elements
        rows.append([name, _shown(timings[OURS]), f"{peak / 2**20:.0f} MiB"])
    report.table("Many tensors, and growth", ["tensors", "sync time", "peak memory"], rows)


def layout(options: argparse.Namespace) -> None:
    report.table(
        "GPT-2's shapes on 8 ranks",
        ["optimizer", "the largest rank's share"],
        (
            [kind.__name__, f"{scale.largest_share(gpt2_shapes(), 8, kind):.3%}"]
            for kind in (torch.optim.AdamW, torch.optim.Adafactor)
        ),
    )
    rows = []
    for name, shapes, dtype, ranks in (
        *(("GPT-2, fp32", gpt2_shapes(), torch.float32, ranks) for ranks in (8, 64, 1024)),
        *(("GPT-2 of 120 blocks", gpt2_shapes(120), torch.float32, ranks) for ranks in (8, 1024)),
        ("1.4B, bf16", gpt_1_4b_shapes(), torch.bfloat16, 8),
    ):
        host = scale.host_seconds(shapes, ranks, dtype, options.rounds)
        counts = scale.shrunk_step_counts(shapes, ranks, dtype)
        rows.append(
            {
                "model": name,
                "tensors": f"{len(shapes):,}",
                "ranks": f"{ranks:,}",
                "set-up": f"{1000 * host.set_up:.0f} ms",
                "host time": f"{1000 * host.step:.1f} ms",
                "host time unsharded": f"{1000 * host.plain_step:.1f} ms",
                "control messages": counts.control_messages,
                "control bytes": f"{counts.control_bytes:,}",
                "data collectives": counts.data_collectives,
                "bytes sent a parameter": f"{counts.bytes_a_parameter:.2f}",
                "host reads": counts.host_reads,
            }
        )
    report.table(
        "Set-up and a step, with shrunk tensors on the fake process group",
        list(rows[0]),
        (list(row.values()) for row in rows),
    )
    report.table(
        "Set-up of a 7B model at its full size, on the fake process group",
        ["ranks", "time"],
        ([f"{n:,}", f"{scale.set_up_seconds(llama_7b_shapes(), n):.1f} s"] for n in (64, 1024)),
    )


def hosts(options: argparse.Namespace) -> None:
    crossing = two_hosts.link_bytes_a_parameter()
    report.table(
        "Two hosts of two ranks",
        ["system", "bytes over the link, a parameter and step"],
        ([name, f"{count:.1f}"] for name, count in crossing.items()),
    )


SECTIONS: dict[str, Callable[[argparse.Namespace], None]] = {
    section.__name__: section for section in (peers, stage_3, growth, layout, hosts)
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20, help="timed steps of each system")
    parser.add_argument(
        "--only", default="", help="beside DDP, only systems with this in their name"
    )
    parser.add_argument("--chart", type=Path, help="draw the comparison with peers into this file")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of torch for it")
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {hardware}")
    for name in options.sections or SECTIONS:
        SECTIONS[name](options)


if __name__ == "__main__":
    main()
