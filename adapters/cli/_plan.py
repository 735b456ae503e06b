"""`shardwise plan`."""

import argparse
from dataclasses import asdict
from typing import Any

import torch

from shardwise.integration import Options, all_to_all_bytes, staging_bytes

from ._division import Division
from ._shared import Report, byte_size, counted, dtype_name, in_bytes, positive_count, table

SUMMARY = "estimate a rank's memory for Adam in each setting, and choose one for a GPU"

_SHORT_NAMES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}
_DTYPES = {**_SHORT_NAMES, **{dtype_name(dtype): dtype for dtype in _SHORT_NAMES.values()}}
# Heading and options, the lightest first. Offload comes last: all state crosses the bus each step.
_SETTINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "unsharded": ("unsharded", {}),
    "stage_1": ("stage 1", {"stage": 1}),
    "stage_2": ("stage 2", {"stage": 2}),
    "stage_3": ("stage 3", {"stage": 3}),
    "stage_2_offload_optimizer": ("2 + state", {"stage": 2, "offload_optimizer": True}),
    "stage_3_offload_optimizer": ("3 + state", {"stage": 3, "offload_optimizer": True}),
    "stage_3_offload_both": (
        "3 + both",
        {"stage": 3, "offload_optimizer": True, "offload_parameters": True},
    ),
    "stage_3_offload_all": (
        "3 + all",
        {
            "stage": 3,
            "offload_optimizer": True,
            "offload_parameters": True,
            "offload_gradients": True,
        },
    ),
}
_ROWS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "state": "optimizer state",
    "master_weights": "master weights",
    "total": "total on the device",
}
_RESERVED_SHARE = 0.25
_GPUS_A_HOST = 8
# The shape that is assumed, unless one is given. Llama's sizes are all close to it.
_WIDTH_PER_LAYER, _VOCABULARY = 128, 128_000


def _dtype(text: str) -> torch.dtype:
    name = text.strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_SHORT_NAMES)}")
    return _DTYPES[name]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--params",
        type=positive_count,
        required=True,
        help="trainable parameters, such as 7.5e9, 125M or 7B",
    )
    parser.add_argument(
        "--ranks", type=positive_count, required=True, help="all the job's ranks, one a GPU"
    )
    parser.add_argument(
        "--dtype",
        type=_dtype,
        default=torch.float32,
        help=f"of the parameters: {', '.join(_SHORT_NAMES)} (default: fp32, also under autocast)",
    )
    parser.add_argument(
        "--shard-group-size",
        type=positive_count,
        metavar="K",
        help="hybrid sharding: shard within groups of K ranks (default: over all)",
    )
    for kind, meaning in (
        ("tensor", "cut each layer across N ranks, which share a batch"),
        ("expert", "spread the experts over N of the data-parallel ranks; needs --expert-params"),
        ("pipeline", "divide the layers into N equal stages"),
    ):
        parser.add_argument(
            f"--{kind}-parallel-size",
            type=positive_count,
            default=1,
            metavar="N",
            help=f"{meaning} (default: 1)",
        )
    parser.add_argument(
        "--expert-params",
        type=positive_count,
        metavar="COUNT",
        help="how many of --params are in experts",
    )
    parser.add_argument(
        "--no-reshard-after-forward",
        dest="reshard_after_forward",
        action="store_false",
        help="at stage 3, keep the gathered blocks for backward",
    )
    parser.add_argument(
        "--width",
        type=positive_count,
        help="the model's hidden size, for the peak (default: that of a typical language model)",
    )
    parser.add_argument(
        "--vocabulary",
        type=positive_count,
        default=_VOCABULARY,
        help=f"the rows of each embedding table, for the peak (default: {_VOCABULARY:,})",
    )
    parser.add_argument(
        "--gpu",
        type=byte_size,
        metavar="SIZE",
        help="one GPU's memory, such as 80GB: recommends the lightest setting that fits",
    )
    parser.add_argument(
        "--reserve",
        type=byte_size,
        metavar="SIZE",
        help="with --gpu, room for activations and buffers (default: a quarter of the GPU)",
    )
    parser.add_argument(
        "--gathered",
        type=positive_count,
        metavar="COUNT",
        help="with --gpu, parameters that are unsharded at once at stage 3: two blocks and all "
        "outside the blocks (default: from --width and --vocabulary)",
    )


def _zero_paper(parameters: int, ranks: int) -> dict[str, int]:
    """The ZeRO paper's bytes by stage. An element has 2 of weight, 2 of gradient, 12 of state."""
    shard = -(-parameters // ranks)
    return {
        "unsharded": 16 * parameters,
        "stage_1": 4 * parameters + 12 * shard,
        "stage_2": 2 * parameters + 14 * shard,
        "stage_3": 16 * shard,
    }


def _spread_experts(arguments: argparse.Namespace) -> int:
    return (arguments.expert_params or 0) if arguments.expert_parallel_size > 1 else 0


def _block_and_table(arguments: argparse.Namespace) -> tuple[int, int]:
    """Return the parameters in a language model's block, and in each of its two embedding tables.

    A block has 12 times its width squared, apart from any experts that are spread over the ranks.
    """
    parameters = arguments.params - _spread_experts(arguments)
    width = arguments.width or (parameters * _WIDTH_PER_LAYER / 12) ** (1 / 3)
    block, rows = round(12 * width**2), round(arguments.vocabulary * width)
    return min(block, parameters), min(rows, parameters // 2)


def _options(setting: str, arguments: argparse.Namespace) -> dict[str, Any]:
    options = dict(_SETTINGS[setting][1])
    if options.get("stage") == 3 and not arguments.reshard_after_forward:
        options["reshard_after_forward"] = False
    if options and arguments.shard_group_size:
        options["shard_group_size"] = arguments.shard_group_size
    return options


def _staging(arguments: argparse.Namespace, division: Division, options: dict[str, Any]) -> int:
    # At stage 3 only the dense weights are gathered.
    held = division.dense if options["stage"] == 3 else division.local
    block, table = (-(-count // division.tensor) for count in _block_and_table(arguments))
    shape = min(block, held), min(table, held // 2)
    return staging_bytes(held, division.data, arguments.dtype, Options(**options), *shape)


def _estimate(arguments: argparse.Namespace, division: Division) -> Report:
    parameters, ranks, dtype = arguments.params, arguments.ranks, arguments.dtype
    group_size = arguments.shard_group_size
    device, host, peaks = {}, {}, {}
    for name in _SETTINGS:
        if not division.allows(options := _options(name, arguments)):
            continue
        report = division.estimate(dtype, options)
        use = report.unsharded if name == "unsharded" else report.sharded
        device[name] = {**asdict(use), "total": use.total}
        host[name] = {**asdict(report.host), "total": report.host.total}
        peaks[name] = use.total + (_staging(arguments, division, options) if options else 0)
        peaks[name] += division.accumulated(dtype, options)
    rows = [["", *(_SETTINGS[name][0] for name in device)]]
    for row, label in _ROWS.items():
        rows.append([label, *(in_bytes(sizes[row]) for sizes in device.values())])
    rows.append(["peak, no activations", *map(in_bytes, peaks.values())])
    rows.append(["pinned on the host", *(in_bytes(sizes["total"]) for sizes in host.values())])
    notes = [
        '"+ state" is with offload_optimizer'
        + (
            ', "+ both" adds offload_parameters, and "+ all" offload_gradients.'
            if "stage_3" in device
            else "."
        ),
        "The peak adds buckets in flight and gathered blocks. Activations and the allocator's "
        "overhead come on top.",
        *division.notes(),
    ]
    has_masters = device["unsharded"]["master_weights"]
    is_papers = has_masters and division.is_whole
    paper = _zero_paper(parameters, group_size or ranks) if is_papers else None
    if paper:
        rows.append(["ZeRO paper", *(in_bytes(paper[n]) if n in paper else "" for n in _SETTINGS)])
        if more := device["stage_2"]["total"] - paper["stage_2"]:
            notes.append(
                f"Stage 2 is {in_bytes(more)} above the paper: a rank keeps its gradient shard in "
                "fp32, not in 16 bits."
            )
    data = {
        "parameters": parameters,
        "ranks": ranks,
        "dtype": dtype_name(dtype),
        "shard_group_size": group_size,
        "parallel_sizes": division.sizes,
        "expert_parameters": arguments.expert_params,
        "bytes": device,
        "peak_bytes": peaks,
        "host_bytes": host,
        "zero_paper": paper,
        "notes": notes,
    }
    title = (
        f"Memory a rank: Adam, {counted(parameters, 'parameter')} in {dtype_name(dtype)}, "
        f"{counted(ranks, 'rank')}{f' in groups of {group_size}' if group_size else ''}"
    )
    if not division.is_whole:
        sizes = (f"{kind} {n}" for kind, n in division.sizes.items() if n > 1 or kind == "data")
        title += f"\nParallel sizes: {', '.join(sizes)}"
    return Report(data, "\n".join([title, "", table(rows, range(1, len(rows[0]))), "", *notes]))


def _recommend(arguments: argparse.Namespace, division: Division, estimate: Report) -> Report:
    gpu, group_size = arguments.gpu, arguments.shard_group_size
    has_stage_3 = "stage_3" in estimate.data["bytes"]
    reserve = round(gpu * _RESERVED_SHARE) if arguments.reserve is None else arguments.reserve
    whole = min(division.dense, arguments.gathered or 2 * sum(_block_and_table(arguments)))
    # Blocks that are kept for backward count among the parameters.
    gathered = (
        whole * arguments.dtype.itemsize if arguments.reshard_after_forward and has_stage_3 else 0
    )
    on_a_host = min(group_size or division.ranks_of_stage, _GPUS_A_HOST)
    nccl = all_to_all_bytes(on_a_host) if arguments.dtype.itemsize == 2 else 0
    needs = {}
    for name, sizes in estimate.data["bytes"].items():
        stage = _SETTINGS[name][1].get("stage", 0)
        # Activations are at their most as backward begins, and buckets in flight as it ends.
        at_start = sizes["total"] + reserve + (gathered if stage == 3 else 0)
        at_start += division.accumulated(arguments.dtype, _options(name, arguments))
        needs[name] = max(at_start, estimate.data["peak_bytes"][name]) + (nccl if stage > 1 else 0)
    advised = {n: need for n, need in needs.items() if division.averages(_options(n, arguments))}
    chosen = next((name for name, need in advised.items() if need <= gpu), None)
    options = None if chosen is None else _options(chosen, arguments)
    fit = {
        "bytes": gpu,
        "reserve": reserve,
        "gathered": gathered,
        "nccl": nccl,
        "needs": needs,
        "recommended": chosen,
        "options": options,
    }
    lines = [
        estimate.text,
        "",
        f"Allowing {in_bytes(reserve)} for activations and buffers (--reserve)"
        + (
            f", and at stage 3 {in_bytes(gathered)} for gathered blocks (--gathered)."
            if has_stage_3
            else "."
        ),
    ]
    if nccl:
        stages = "stages 2 and 3" if has_stage_3 else "stage 2"
        lines.append(f"At {stages}, NCCL takes {in_bytes(nccl)} to send 16-bit gradients.")
    failure = None
    if chosen is None:
        is_hybrid = group_size not in (None, division.data)
        remedy = "a larger --shard-group-size" if is_hybrid else division.remedy
        failure = (
            f"no setting fits a GPU of {in_bytes(gpu)}: the least needs "
            f"{in_bytes(min(advised.values()))}. Try {remedy}, or a smaller batch and --reserve"
        )
    else:
        words = [f"{name}={value}" for name, value in (options or {}).items()]
        if chosen.startswith("stage_3"):
            words.insert(1, "module=model")
        if options and division.data < arguments.ranks:
            words.append('process_group=mesh["dp"]')
        on_host = estimate.data["host_bytes"][chosen]["total"]
        lines += [
            f"Recommended: {', '.join(words) or 'no sharding'}",
            f"It needs {in_bytes(needs[chosen])} of the GPU's {in_bytes(gpu)}"
            + (f", and {in_bytes(on_host)} of host memory for each rank." if on_host else "."),
        ]
    return Report({**estimate.data, "gpu": fit}, "\n".join(lines), failure)


def _check_against_model(arguments: argparse.Namespace) -> None:
    parameters, experts, width = arguments.params, arguments.expert_params, arguments.width
    tensor, stages = arguments.tensor_parallel_size, arguments.pipeline_parallel_size
    if arguments.expert_parallel_size > 1 and experts is None:
        raise ValueError(
            "--expert-parallel-size needs a model with experts. Say how many of its parameters are "
            "theirs, with --expert-params"
        )
    if experts is not None and experts >= parameters:
        raise ValueError("--expert-params must be less than --params, which includes them")
    if width and width % tensor:
        raise ValueError(
            f"--tensor-parallel-size {tensor} does not divide --width {width}, so the ranks could "
            "not have equally many attention heads. Choose a size that does"
        )
    layers = -(-(parameters - _spread_experts(arguments)) // _block_and_table(arguments)[0])
    if stages > layers:
        raise ValueError(
            f"--pipeline-parallel-size {stages} is more stages than the model has layers, which is "
            f"about {layers}. Choose a smaller size, or give the model's real --width"
        )


def run(arguments: argparse.Namespace) -> Report:
    _check_against_model(arguments)
    division = Division(
        arguments.params,
        _spread_experts(arguments),
        arguments.ranks,
        arguments.tensor_parallel_size,
        arguments.expert_parallel_size,
        arguments.pipeline_parallel_size,
    )
    division.check(arguments.shard_group_size)
    if division.tensor > 1 and (arguments.gathered or not arguments.reshard_after_forward):
        raise ValueError(
            "--gathered and --no-reshard-after-forward are for stage 3, which does not work with "
            "--tensor-parallel-size. Leave them out"
        )
    if arguments.gpu is not None:
        return _recommend(arguments, division, _estimate(arguments, division))
    if arguments.reserve is not None or arguments.gathered is not None:
        raise ValueError("--reserve and --gathered are for a recommendation, which needs --gpu")
    return _estimate(arguments, division)
