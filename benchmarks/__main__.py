"""Measure shardwise beside its peers, and print the tables of docs/performance.md."""

import argparse
import platform
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import latency as delayed
from benchmarks import link as simulated
from benchmarks import measure, phases, report, scale, two_hosts
from benchmarks.models import Workload, gpt2_shapes, gpt_1_4b_shapes, llama_7b_shapes
from benchmarks.systems import AT_STAGE_3, DDP, FSDP2, FSDP2_AT_3, OURS, OURS_AT_3, SYSTEMS

_SMALL_TENSORS = Workload(blocks=100, width=16)


def _ratio(timing: measure.Timing) -> str:
    low, high = timing.quartiles
    return f"{timing.ratio:.2f} ({low:.2f} to {high:.2f})"


def _shown(timing: measure.Timing) -> str:
    return f"{_ratio(timing)}, {1000 * timing.seconds:.0f} ms"


def _chosen(names: list[str], options: argparse.Namespace, baseline: str = DDP) -> list[str]:
    return [name for name in names if name == baseline or options.only.lower() in name.lower()]


def peers(options: argparse.Namespace) -> report.Panels:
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
    return {
        "Train time, 2 ranks (DDP = 1)": {name: train[name].ratio for name in names},
        "Peak bytes a parameter, 2 ranks": peak,
        "Sync time, 2 ranks (DDP = 1)": {name: sync[name].ratio for name in names},
    }


def stage_3(options: argparse.Namespace) -> report.Panels:
    """No sync time: that workload reads weights outside their modules, which DeepSpeed cannot."""
    names = _chosen([DDP, OURS, *AT_STAGE_3], options)
    train = measure.times(options.device, Workload(True), names, options.rounds)
    peak = {
        name: measure.peak_bytes_a_parameter(options.device, Workload(True), name, 4)
        for name in names
    }
    report.table(
        "The same GPT at stage 3",
        ["system", "train time on 2 ranks", "peak bytes a parameter on 4 ranks"],
        ([name, _shown(train[name]), f"{peak[name]:.2f}"] for name in names),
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
    labels = {name: f"{OURS}, stage 2" if name == OURS else name for name in names}
    return {
        "Train time, 2 ranks (DDP = 1)": {labels[name]: train[name].ratio for name in names},
        "Peak bytes a parameter, 4 ranks": {labels[name]: peak[name] for name in names},
    }


def bounds(options: argparse.Namespace) -> None:
    workloads = {"sync": Workload(), "train": Workload(True), "1,205 tensors": _SMALL_TENSORS}
    rows = []
    for title, workload in workloads.items():
        found = phases.seconds(options.device, workload, options.rounds)
        for name, (*times, ratio) in found.items():
            cells = [f"{1000 * each:.0f}" for each in times]
            rows.append([title, name, *cells, f"{ratio:.2f}"])
    header = ["workload", "system", *phases.PHASES, "to DDP"]
    report.table("The phases of a step, in ms", header, rows)


def growth(options: argparse.Namespace) -> None:
    workloads = {"1,205, a GPT of width 16 and depth 100": _SMALL_TENSORS}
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


def latency(options: argparse.Namespace) -> None:
    peer_of = {OURS: FSDP2, OURS_AT_3: FSDP2_AT_3}
    names = _chosen([DDP, FSDP2, OURS, FSDP2_AT_3, OURS_AT_3], options)
    costs, steps = delayed.run(options.hosts, names, options.rounds)
    to_ddp = measure.timings(steps, names)
    to_fsdp2 = {
        name: _ratio(measure.timings(steps, [peer, name])[name])
        for name, peer in peer_of.items()
        if {name, peer} <= set(names)
    }
    report.table(
        f"{options.hosts} hosts of one CPU rank, {1000 * delayed.DELAY:g} ms apart each way",
        ["measured", "median (quartiles), ms"],
        (
            [name, "{1:.3f} ({0:.3f} to {2:.3f})".format(*(1000 * each for each in quartiles))]
            for name, quartiles in costs.items()
        ),
    )
    report.table(
        f"A step of a GPT of {delayed.WORKLOAD.blocks} blocks of width {delayed.WORKLOAD.width}",
        ["system", "train time", "to FSDP2 at that stage"],
        (
            [f"{OURS}, stage 2" if n == OURS else n, _shown(to_ddp[n]), to_fsdp2.get(n, "")]
            for n in names
        ),
    )
    model = delayed.Model.fit(costs, options.hosts)
    report.table(
        f"One control exchange on hosts of {delayed.RANKS_A_HOST} ranks, by a model",
        ["ranks", "links in turn", "time, ms", "hops of gloo's ring", "its time, ms"],
        (
            [f"{ranks:,}", links, f"{1000 * ours:,.1f}", f"{hops:,}", f"{1000 * ring:,.1f}"]
            for ranks in (64, 512, 4096)
            for (links, ours), (hops, ring) in [(model.doubling(ranks), model.ring(ranks))]
        ),
    )
    print(f"\n{model.describe()}")


def link(options: argparse.Namespace) -> None:
    is_gpu, failed = options.device == "cuda", []
    for job in simulated.GPU_JOBS if is_gpu else [simulated.TINY]:
        results = {
            name: simulated.measure(options.device, job, name)
            for name in _chosen(job.systems, options, job.baseline)
        }
        failed += [f"{name} ({job.name})" for name, result in results.items() if result is None]
        title = f"{job.name}, {job.precision}: one rank of {simulated.RANKS} on a simulated link"
        header = ["system", "collectives", "bytes sent a parameter"]
        if is_gpu:
            title += f", with times as ratios to {job.baseline}"
            header += [f"simulated time at {speed} GB/s" for speed in simulated.LINKS]
            header += ["peak GB", "host waits"]
        rows = []
        for name, result in results.items():
            cells = _on_link(result, results[job.baseline]) if result else ["failed"]
            rows.append([name, *cells, *[""] * (len(header) - 1 - len(cells))])
        report.table(title, header, rows)
    if failed:
        raise SystemExit(f"These did not run on the simulated link: {'; '.join(failed)}")


def _on_link(result: simulated.Result, baseline: simulated.Result | None) -> list[object]:
    cells: list[object] = [result.collectives, f"{result.bytes_a_parameter:.2f}"]
    for speed, seconds in result.seconds.items():
        ratio = f"{seconds / baseline.seconds[speed]:.2f}, " if baseline else ""
        cells.append(f"{ratio}{1000 * seconds:.0f} ms")
    if result.seconds:
        cells += [f"{result.peak_bytes / 1e9:.1f}", result.host_waits]
    return cells


SECTIONS: dict[str, Callable[[argparse.Namespace], report.Panels | None]] = {
    section.__name__: section
    for section in (peers, stage_3, bounds, growth, layout, hosts, latency, link)
}
# Those two need a compiler, and latency also /dev/net/tun.
BY_DEFAULT = [name for name in SECTIONS if name not in ("latency", "link")]
# The chart's rows, and their headings.
CHARTED = {"peers": "Stages 1 and 2", "stage_3": "Stage 3"}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all but the last two"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=20, help="timed steps of each system")
    parser.add_argument(
        "--only", default="", help="beside the baseline, only systems with this in their name"
    )
    parser.add_argument("--hosts", type=int, default=2, help="for latency; each needs a core")
    parser.add_argument("--chart", type=Path, help="draw peers and stage_3 into this file")
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if not 2 <= options.hosts <= delayed.MOST_HOSTS:
        parser.error(f"--hosts must be from 2 to {delayed.MOST_HOSTS}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of torch for it")
    hardware = torch.cuda.get_device_name() if options.device == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {hardware}")
    sections = options.sections or BY_DEFAULT
    if options.chart and not CHARTED.keys() <= set(sections):
        # `make bench` always names the chart, and half of one must not replace it.
        print(f"The chart is drawn only with {' and '.join(CHARTED)}.", file=sys.stderr)
    rows = {}
    for name in sections:
        if panels := SECTIONS[name](options):
            rows[name] = panels
            if options.chart and rows.keys() == CHARTED.keys():
                report.chart({CHARTED[each]: rows[each] for each in CHARTED}, options.chart)


if __name__ == "__main__":
    main()
