"""`shardwise check`."""

import argparse
from collections import Counter
from pathlib import Path

from ..deepspeed._config import check_config
from ._shared import Report, as_json, counted, positive_count, table

SUMMARY = "say of each key in a DeepSpeed config whether it is honoured, a hint, unknown or refused"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", type=Path, help="a ds_config.json")
    parser.add_argument(
        "--ranks", type=positive_count, help="check the batch sizes against this many ranks"
    )
    parser.add_argument(
        "--device",
        choices=["gpu", "cpu"],
        default="gpu",
        help="where the model will train, which decides on cpu_checkpointing (default: gpu)",
    )


def run(arguments: argparse.Namespace) -> Report:
    verdicts = check_config(
        arguments.file, arguments.ranks, arguments.device == "gpu", trainer=True
    )
    counts = Counter(verdict.kind for verdict in verdicts)
    refused = [verdict.path for verdict in verdicts if verdict.kind == "refused"]
    keys = [
        {"key": v.path, "value": as_json(v.value), "verdict": v.kind, "reason": v.reason}
        for v in verdicts
    ]
    rows = [(each.kind, str(each).removesuffix(f": {each.kind}")) for each in verdicts]
    unknown = f"{counts['unknown']} unknown, " if counts["unknown"] else ""
    hints = counted(counts["hint"], "hint")
    totals = f"{counts['honoured']} honoured, {hints}, {unknown}{len(refused)} refused"
    return Report(
        {"file": str(arguments.file), "accepted": not refused, "keys": keys},
        f"{table(rows)}\n\n{totals}",
        f"{arguments.file} cannot be honoured; refused: {', '.join(refused)}" if refused else None,
    )
