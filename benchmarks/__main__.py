"""Measure shardwise beside its peers, and print the tables of docs/performance.md."""

import argparse
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from benchmarks import jobs, measure, null, phases, report, scale, two_hosts
from benchmarks import latency as delayed
from benchmarks import link as simulated
from benchmarks.jobs import COMPUTE, FSDP2_WITH_POLICY, LARGE, MEDIUM, SMALL
from benchmarks.models import Workload, gpt2_shapes, llama_7b_shapes
from benchmarks.report import Panel, Record, Table
from benchmarks.systems import (
    AT_STAGE_3,
    DDP,
    DEEPSPEED,
    DEEPSPEED_AT_3,
    FSDP2,
    FSDP2_AT_3,
    OURS,
    OURS_AT_3,
    OURS_UNDER_DDP,
    SYSTEMS,
    TORCH_ZERO,
)

Findings = Iterator[Table | Panel]
_T = TypeVar("_T")

_NO_CARD = "on the null GPU, with no card"
_COUNTED = ("peak GB", "collectives", "bytes sent a parameter", "host waits")
# The chart's rows.
_STAGE_2, _STAGES_1_AND_2, _STAGE_3 = "Stage 2", "Stages 1 and 2", "Stage 3"
_CHARTED = {_STAGE_2: (DDP, DEEPSPEED, FSDP2, OURS), _STAGE_3: AT_STAGE_3}
_ALL_ON_A_GPU = (
    *(COMPUTE, DDP, TORCH_ZERO, DEEPSPEED, FSDP2),
    *(OURS_UNDER_DDP, OURS, jobs.OURS_OVERLAPPED),
    *(*AT_STAGE_3, jobs.OURS_NOT_RESHARDING),
)
_SMALL_TENSORS = Workload(blocks=100, width=16)


def _ratio(timing: measure.Timing) -> str:
    low, high = timing.quartiles
    return f"{timing.ratio:.2f} ({low:.2f} to {high:.2f})"


def _shown(timing: measure.Timing) -> str:
    return f"{_ratio(timing)}, {1000 * timing.seconds:.0f} ms"


def _chosen(names: Sequence[str], options: argparse.Namespace, baseline: str = DDP) -> list[str]:
    return [name for name in names if name == baseline or options.only.lower() in name.lower()]


def _by_stage(found: Mapping[str, _T]) -> dict[str, _T]:
    """Beside stage 3, the defaults need their stage in their name."""
    return {f"{OURS}, stage 2" if name == OURS else name: each for name, each in found.items()}


def _null_panel(row: str, title: str, values: Mapping[str, float]) -> Panel:
    return Panel(row, title, {name: values[name] for name in _CHARTED[row] if name in values})


def host_time(options: argparse.Namespace) -> Findings:
    for row, job, names in (
        (_STAGE_2, MEDIUM, (DDP, COMPUTE, DEEPSPEED, FSDP2, OURS, jobs.OURS_OVERLAPPED)),
        (_STAGE_2, SMALL, (DDP, COMPUTE, DEEPSPEED, FSDP2, OURS, jobs.OURS_OVERLAPPED)),
        (_STAGE_3, MEDIUM, (FSDP2_AT_3, DEEPSPEED_AT_3, OURS_AT_3)),
        (_STAGE_3, SMALL, (FSDP2_WITH_POLICY, DEEPSPEED_AT_3, OURS_AT_3)),
    ):
        found = null.times(job, _chosen(names, options, names[0]), options.rounds)
        baseline = names[0].partition(",")[0]
        yield Table(
            f"{job}, {row.lower()}: {null.RANKS_TO_TIME} ranks {_NO_CARD}",
            ["system", f"host time a step, to {baseline}"],
            ([name, _shown(timing)] for name, timing in found.items()),
        )
        if (row, job) != (_STAGE_3, SMALL):
            ratios = {name: timing.ratio for name, timing in found.items()}
            yield _null_panel(row, f"Host time, {job.size} ({baseline} = 1)", ratios)


def gpu_memory(options: argparse.Namespace) -> Findings:
    with_autocast = (FSDP2_WITH_POLICY, OURS_AT_3)
    for job, names, rows in (
        (MEDIUM, _ALL_ON_A_GPU, (_STAGE_2, _STAGE_3)),
        (LARGE, AT_STAGE_3, (_STAGE_3,)),
        (jobs.MEDIUM_WITH_AUTOCAST, with_autocast, ()),
        # Pinned memory is real, so only the smallest model is offloaded.
        (SMALL, (*with_autocast, jobs.OURS_OFFLOADED, jobs.OURS_ALL_OFFLOADED), ()),
    ):
        found = {name: null.counts(job, name) for name in _chosen(names, options, baseline="")}
        peaks = {name: each.peak_bytes / 1e9 for name, each in found.items()}
        yield Table(
            f"{job}: a steady step of {null.RANKS_TO_COUNT} ranks {_NO_CARD}",
            ["system", *_COUNTED],
            ([name, *_counted(each)] for name, each in _by_stage(found).items()),
        )
        for row in rows:
            yield _null_panel(row, f"Peak GB, {job.size} on {null.RANKS_TO_COUNT} ranks", peaks)


def tensor_parallel(options: argparse.Namespace) -> Findings:
    at_any_precision = (jobs.TP_FSDP2, jobs.TP_COMPUTE, jobs.TP_OURS, jobs.TP_FSDP2_RESHARDING)
    with_policy = (jobs.TP_FSDP2_WITH_POLICY, jobs.TP_FSDP2_RESHARDING_WITH_POLICY)
    for job, systems in ((MEDIUM, at_any_precision), (SMALL, (*at_any_precision, *with_policy))):
        names = _chosen(systems, options, jobs.TP_FSDP2)
        elapsed, cpu = null.times_on_mesh(job, names, options.rounds)
        counts = {name: null.counts(job, name, null.RANKS_OF_MESH) for name in names}
        yield Table(
            f"{job}: 2 replicas of 2 tensor-parallel ranks {_NO_CARD}",
            ["system", "host time a step, to FSDP2", "its CPU time", *_COUNTED],
            ([n, _shown(elapsed[n]), _shown(cpu[n]), *_counted(counts[n])] for n in names),
        )


def _counted(step: null.Counts | simulated.Result) -> list[object]:
    peak, sent = f"{step.peak_bytes / 1e9:.2f}", f"{step.bytes_a_parameter:.2f}"
    return [peak, step.collectives, sent, step.host_waits]


def peers(options: argparse.Namespace) -> Findings:
    names = _chosen([name for name in SYSTEMS if name not in AT_STAGE_3], options)
    sync, train = (
        measure.times(options.device, Workload(trains), names, options.rounds)
        for trains in (False, True)
    )
    peak = {
        name: measure.peak_bytes_a_parameter(options.device, Workload(True), name) for name in names
    }
    yield Table(
        "A GPT of 46.5M parameters on 2 ranks",
        ["system", "sync time", "train time", "peak bytes a parameter"],
        ([name, _shown(sync[name]), _shown(train[name]), f"{peak[name]:.2f}"] for name in names),
    )
    for title, values in {
        "Train time, 2 ranks (DDP = 1)": {name: train[name].ratio for name in names},
        "Peak bytes a parameter, 2 ranks": peak,
        "Sync time, 2 ranks (DDP = 1)": {name: sync[name].ratio for name in names},
    }.items():
        yield Panel(_STAGES_1_AND_2, title, values)


def stage_3(options: argparse.Namespace) -> Findings:
    """No sync time: that workload reads weights outside their modules, which DeepSpeed cannot."""
    names = _chosen([DDP, OURS, *AT_STAGE_3], options)
    train = _by_stage(measure.times(options.device, Workload(True), names, options.rounds))
    peak = _by_stage(
        {
            name: measure.peak_bytes_a_parameter(options.device, Workload(True), name, 4)
            for name in _chosen([*names, measure.BUILT_SHARDED], options)
        }
    )
    yield Table(
        "The same GPT at stage 3",
        ["system", "train time on 2 ranks", "peak bytes a parameter on 4 ranks"],
        ([n, _shown(train[n]) if n in train else "", f"{peak[n]:.2f}"] for n in peak),
    )
    ratios = {name: timing.ratio for name, timing in train.items()}
    yield Panel(_STAGE_3, "Train time, 2 ranks (DDP = 1)", ratios)
    yield Panel(_STAGE_3, "Peak bytes a parameter, 4 ranks", peak)


def bounds(options: argparse.Namespace) -> Findings:
    workloads = {"sync": Workload(), "train": Workload(True), "1,205 tensors": _SMALL_TENSORS}
    rows = []
    for title, workload in workloads.items():
        found = phases.seconds(options.device, workload, options.rounds)
        for name, (*times, ratio) in found.items():
            cells = [f"{1000 * each:.0f}" for each in times]
            rows.append([title, name, *cells, f"{ratio:.2f}"])
    header = ["workload", "system", *phases.PHASES, "to DDP"]
    yield Table("The phases of a step, in ms", header, rows)


def growth(options: argparse.Namespace) -> Findings:
    workloads = {"1,205, a GPT of width 16 and depth 100": _SMALL_TENSORS}
    for count, size in ((500, 1_000), (5_000, 1_000), (50, 100_000), (50, 1_000_000)):
        workloads[f"{count:,} of {size:,}"] = Workload(tensors=(count, size))
    rows = []
    for name, workload in workloads.items():
        timings = measure.times(options.device, workload, [DDP, OURS], options.rounds)
        elements = sum(param.numel() for param in workload.model(torch.device("cpu")).parameters())
        peak = measure.peak_bytes_a_parameter(options.device, workload, OURS) * elements
        rows.append([name, _shown(timings[OURS]), f"{peak / 2**20:.0f} MiB"])
    yield Table("Many tensors, and growth", ["tensors", "sync time", "peak memory"], rows)


def layout(options: argparse.Namespace) -> Findings:
    yield Table(
        "GPT-2's shapes on 8 ranks",
        ["optimizer", "the largest rank's share"],
        (
            [kind.__name__, f"{scale.largest_share(gpt2_shapes(), 8, kind):.3%}"]
            for kind in (torch.optim.AdamW, torch.optim.Adafactor)
        ),
    )
    rows = []
    for name, shapes, ranks in (
        *(("GPT-2, fp32", gpt2_shapes(), ranks) for ranks in (8, 64, 1024)),
        *(("GPT-2 of 120 blocks", gpt2_shapes(120), ranks) for ranks in (8, 1024)),
    ):
        host = scale.host_seconds(shapes, ranks, torch.float32, options.rounds)
        counts = scale.shrunk_step_counts(shapes, ranks, torch.float32)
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
            }
        )
    yield Table(
        "Growth with the ranks, with shrunk tensors on the fake process group",
        list(rows[0]),
        (list(row.values()) for row in rows),
    )
    yield Table(
        "Set-up of a 7B model at its full size, on the fake process group",
        ["ranks", "time"],
        ([f"{n:,}", f"{scale.set_up_seconds(llama_7b_shapes(), n):.1f} s"] for n in (64, 1024)),
    )


def hosts(options: argparse.Namespace) -> Findings:
    crossing = two_hosts.link_bytes_a_parameter()
    yield Table(
        "Two hosts of two ranks",
        ["system", "bytes over the link, a parameter and step"],
        ([name, f"{count:.1f}"] for name, count in crossing.items()),
    )


def latency(options: argparse.Namespace) -> Findings:
    peer_of = {OURS: FSDP2, OURS_AT_3: FSDP2_AT_3}
    names = _chosen([DDP, FSDP2, OURS, FSDP2_AT_3, OURS_AT_3], options)
    costs, steps = delayed.run(options.hosts, names, options.rounds)
    to_ddp = measure.timings(steps, names)
    to_fsdp2 = {
        name: _ratio(measure.timings(steps, [peer, name])[name])
        for name, peer in peer_of.items()
        if {name, peer} <= set(names)
    }
    yield Table(
        f"{options.hosts} hosts of one CPU rank, {1000 * delayed.DELAY:g} ms apart each way",
        ["measured", "median (quartiles), ms"],
        (
            [name, "{1:.3f} ({0:.3f} to {2:.3f})".format(*(1000 * each for each in quartiles))]
            for name, quartiles in costs.items()
        ),
    )
    yield Table(
        f"A step of a GPT of {delayed.WORKLOAD.blocks} blocks of width {delayed.WORKLOAD.width}",
        ["system", "train time", "to FSDP2 at that stage"],
        (
            [f"{OURS}, stage 2" if n == OURS else n, _shown(to_ddp[n]), to_fsdp2.get(n, "")]
            for n in names
        ),
    )
    model = delayed.Model.fit(costs, options.hosts)
    yield Table(
        f"One control exchange on hosts of {delayed.RANKS_A_HOST} ranks, by a model",
        ["ranks", "links in turn", "time, ms", "hops of gloo's ring", "its time, ms"],
        (
            [f"{ranks:,}", links, f"{1000 * ours:,.1f}", f"{hops:,}", f"{1000 * ring:,.1f}"]
            for ranks in (64, 512, 4096)
            for (links, ours), (hops, ring) in [(model.doubling(ranks), model.ring(ranks))]
        ),
    )
    print(f"\n{model.describe()}")


def link(options: argparse.Namespace) -> Findings:
    failed = []
    for job, names, baseline in (
        (MEDIUM, _ALL_ON_A_GPU, DDP),
        (SMALL, _ALL_ON_A_GPU, DDP),
        (LARGE, (COMPUTE, *AT_STAGE_3), FSDP2_AT_3),
    ):
        results = {name: simulated.measure(job, name) for name in _chosen(names, options, baseline)}
        failed += [f"{name} ({job.size})" for name, result in results.items() if result is None]
        title = f"{job}: one rank of {simulated.RANKS} on a simulated link"
        header = ["system", *(f"simulated time at {speed} GB/s" for speed in simulated.LINKS)]
        header += _COUNTED
        rows = []
        for name, result in results.items():
            cells = _on_link(result, results[baseline]) if result else ["failed"]
            rows.append([name, *cells, *[""] * (len(header) - 1 - len(cells))])
        yield Table(f"{title}, with times as ratios to {baseline}", header, rows)
    if failed:
        raise SystemExit(f"These did not run on the simulated link: {'; '.join(failed)}")


def _on_link(result: simulated.Result, baseline: simulated.Result | None) -> list[object]:
    cells: list[object] = []
    for speed, seconds in result.seconds.items():
        ratio = f"{seconds / baseline.seconds[speed]:.2f}, " if baseline else ""
        cells.append(f"{ratio}{1000 * seconds:.0f} ms")
    return [*cells, *_counted(result)]


SECTIONS: dict[str, Callable[[argparse.Namespace], Findings]] = {
    section.__name__: section
    for section in (
        host_time,
        gpu_memory,
        tensor_parallel,
        peers,
        stage_3,
        bounds,
        growth,
        layout,
        hosts,
        latency,
        link,
    )
}
ON_NULL_GPU = ("host_time", "gpu_memory", "tensor_parallel")
# latency needs /dev/net/tun, and link a card.
BY_DEFAULT = [name for name in SECTIONS if name not in ("latency", "link")]
# Timed steps of each system. There are fewer where CPU ranks take seconds for a round.
_ROUNDS, _FEWER_ROUNDS = 20, dict.fromkeys(("peers", "stage_3", "bounds"), 12)
# The chart's headings, and the sections under each.
CHART = {
    "No card was used: torch's CUDA build, over a stub that computes nothing": (
        "host_time",
        "gpu_memory",
    ),
    "CPU ranks, with a GPT of 46.5M parameters": ("peers", "stage_3"),
}


def _run(section: str, options: argparse.Namespace) -> None:
    if section in ON_NULL_GPU and options.null_gpu_python:
        command = [options.null_gpu_python, "-m", "benchmarks", section]
        command += [f"--rounds={options.rounds}", f"--only={options.only}"]
        if status := subprocess.run(command).returncode:
            raise SystemExit(status)
        return
    is_on_card = options.device == "cuda" and section not in ON_NULL_GPU
    hardware = torch.cuda.get_device_name() if is_on_card else platform.machine()
    software = f"torch {torch.__version__}, Python {platform.python_version()}"
    record = Record(f"{software}, {hardware}, {options.rounds} rounds, {time.strftime('%F %R')}")
    print(f"\n# {section}: {record.setting}", flush=True)
    start = time.monotonic()
    for found in SECTIONS[section](options):
        if isinstance(found, Table):
            print(found, flush=True)
            record.tables.append(found)
        else:
            record.panels.append(found)
    record.seconds = time.monotonic() - start
    print(_took(record), flush=True)
    # The chart shows every system, and says that it shows no card.
    if not options.only and not is_on_card:
        record.save(section)


def _took(record: Record) -> str:
    return f"\nThis section took {record.seconds:.0f} s."


def _show_saved(section: str) -> None:
    if record := Record.load(section):
        print(f"\n# {section}: {record.setting}", *record.tables, _took(record), sep="\n")
    else:
        print(f"\n# {section}: no saved run")


def _draw(path: Path) -> None:
    records = {name: Record.load(name) for names in CHART.values() for name in names}
    panels = {name: record.panels for name, record in records.items() if record}
    if missing := [name for name in records if name not in panels]:
        # `make bench` always names the chart, and a part of one must not replace it.
        print(f"The chart is not drawn without a run of {', '.join(missing)}.", file=sys.stderr)
        return
    parts = {head: [p for name in names for p in panels[name]] for head, names in CHART.items()}
    report.chart(parts, path)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all but the last two"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, help="timed steps of each system")
    parser.add_argument(
        "--only", default="", help="beside the baseline, only systems with this in their name"
    )
    parser.add_argument("--hosts", type=int, default=2, help="for latency; each needs a core")
    parser.add_argument(
        "--null-gpu-python",
        help=f"runs {', '.join(ON_NULL_GPU)}, if this interpreter's torch is not built for CUDA",
    )
    parser.add_argument(
        "--saved", action="store_true", help="measure nothing, and print each section's last run"
    )
    parser.add_argument("--chart", type=Path, help="draw the sections' last runs into this file")
    options = parser.parse_args()
    sections = options.sections or BY_DEFAULT
    if unknown := set(sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2")
    if not 2 <= options.hosts <= delayed.MOST_HOSTS:
        parser.error(f"--hosts must be from 2 to {delayed.MOST_HOSTS}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and a build of torch for it")
    if "link" in sections and options.device != "cuda":
        parser.error("link needs --device cuda; gpu_memory has its counts with no card")
    has_cuda_build = options.null_gpu_python or torch.version.cuda
    if set(sections) & set(ON_NULL_GPU) and not has_cuda_build and not options.saved:
        parser.error("the null GPU needs torch's CUDA build: use `make bench` or --null-gpu-python")
    for section in sections:
        if options.saved:
            _show_saved(section)
        else:
            rounds = options.rounds or _FEWER_ROUNDS.get(section, _ROUNDS)
            _run(section, argparse.Namespace(**vars(options) | {"rounds": rounds}))
    if options.chart:
        _draw(options.chart)


if __name__ == "__main__":
    main()
