"""`shardwise plan`."""

import argparse
from dataclasses import asdict

import torch

from shardwise import estimate_memory

from ._shared import Report, counted, dtype_name, in_bytes, positive_count, table

SUMMARY = "estimate the memory that a rank needs for Adam, unsharded and at each stage"

_SHORT_NAMES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp64": torch.float64,
}
_DTYPES = {**_SHORT_NAMES, **{dtype_name(dtype): dtype for dtype in _SHORT_NAMES.values()}}
_COLUMNS = {"unsharded": "unsharded", "stage_1": "stage 1", "stage_2": "stage 2"}
_ROWS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "state": "optimizer state",
    "master_weights": "master weights",
    "total": "total",
}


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
    parser.add_argument("--ranks", type=positive_count, required=True, help="data-parallel ranks")
    parser.add_argument(
        "--dtype",
        type=_dtype,
        default=torch.float32,
        help=f"of the parameters: {', '.join(_SHORT_NAMES)} (default: fp32, also under autocast)",
    )


def _zero_paper(parameters: int, ranks: int) -> dict[str, int]:
    """Its mixed-precision Adam: 2 bytes of weight, 2 of gradient and 12 of state an element."""
    shard = -(-parameters // ranks)
    return {
        "unsharded": 16 * parameters,
        "stage_1": 4 * parameters + 12 * shard,
        "stage_2": 2 * parameters + 14 * shard,
    }


def run(arguments: argparse.Namespace) -> Report:
    parameters, ranks, dtype = arguments.params, arguments.ranks, arguments.dtype
    first, second = (estimate_memory(parameters, ranks, dtype, stage) for stage in (1, 2))
    uses = {"unsharded": first.unsharded, "stage_1": first.sharded, "stage_2": second.sharded}
    sizes = {name: {**asdict(use), "total": use.total} for name, use in uses.items()}
    rows = [["", *_COLUMNS.values()]]
    rows += (
        [label, *(in_bytes(sizes[column][row]) for column in _COLUMNS)]
        for row, label in _ROWS.items()
    )
    notes = ["Activations, communication buffers and the allocator's overhead come on top."]
    paper = _zero_paper(parameters, ranks) if first.unsharded.master_weights else None
    if paper:
        rows.append(["ZeRO paper", *(in_bytes(paper[column]) for column in _COLUMNS)])
        if more := second.sharded.total - paper["stage_2"]:
            notes.append(
                f"Stage 2 is {in_bytes(more)} above the paper: a rank keeps its gradient shard in "
                "fp32, not in 16 bits."
            )
    data = {
        "parameters": parameters,
        "ranks": ranks,
        "dtype": dtype_name(dtype),
        "bytes": sizes,
        "zero_paper": paper,
        "notes": notes,
    }
    title = (
        f"Memory a rank: Adam, {counted(parameters, 'parameter')} in {dtype_name(dtype)}, "
        f"{counted(ranks, 'rank')}"
    )
    return Report(data, "\n".join([title, "", table(rows, right=(1, 2, 3)), "", *notes]))
