"""Which hosts and devices a `deepspeed` line asks for: its hostfile, filters and counts."""

import argparse
import os
import re
from pathlib import Path

import torch

# By host, in the order of the ranks: the indices of its devices.
Slots = dict[str, list[int]]

_HOST = re.compile(r"(\S+)\s+slots=(\d+)")
_FILTER = re.compile(r"([^:@\s]+)(?::(\d+(?:,\d+)*))?")
# A hostfile or a flag that asks for more is a slip.
_MOST_SLOTS = 1024


def read_hostfile(path: str) -> Slots:
    hosts: Slots = {}
    for number, line in enumerate(Path(path).read_text("utf-8-sig", "replace").splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (match := _HOST.match(line)):
            raise ValueError(f"{path}, line {number}: {line[:60]!r} is not like 'host slots=8'")
        if match[1] in hosts:
            raise ValueError(f"{path}, line {number}: {match[1]} is listed twice")
        hosts[match[1]] = _first(int(match[2]))
    if not hosts:
        raise ValueError(f"{path} lists no host")
    return hosts


def choose(given: argparse.Namespace, listed: Slots | None) -> Slots:
    """Apply the line's filters and counts to the hostfile's hosts, or else to this host."""
    if given.include and given.exclude:
        raise ValueError("pass --include or --exclude, not both")
    if (given.include or given.exclude) and max(given.num_nodes, given.num_gpus) >= 0:
        raise ValueError("--num_nodes and --num_gpus cannot go with --include or --exclude")
    named = _read_filter(given.include or given.exclude)
    hosts = listed or {"localhost": _local_slots(given, named)}
    if given.num_nodes > len(hosts):
        source = f"the hostfile lists {len(hosts)}" if listed else "there is no hostfile"
        raise ValueError(f"--num_nodes is {given.num_nodes}, but {source}")
    for host, slots in named.items():
        if host not in hosts:
            raise ValueError(f"there is no host {host!r}, only {', '.join(hosts)}")
        if unknown := set(slots) - set(hosts[host]):
            raise ValueError(f"{host} has {len(hosts[host])} slots, and no slot {min(unknown)}")
    chosen: Slots = {}
    for host, slots in list(hosts.items())[: given.num_nodes if given.num_nodes > 0 else None]:
        picked = (named[host] or slots) if host in named else []
        kept = [slot for slot in slots if (slot in picked) == bool(given.include)]
        if kept := _first(given.num_gpus) or kept:
            chosen[host] = kept
    if not chosen:
        raise ValueError("no slot is left to run on")
    return chosen


def _local_slots(given: argparse.Namespace, named: Slots) -> list[int]:
    if named:  # a filter names the host's devices, whichever of them were visible
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if gpus := torch.cuda.device_count():
        if given.num_gpus > gpus:
            raise ValueError(f"--num_gpus is {given.num_gpus}, but only {gpus} are visible")
        return _first(gpus)
    # On CPUs a slot is a process, so there are as many as the line names.
    return _first(max(named.get("localhost") or [0]) + 1)


def _read_filter(text: str) -> Slots:
    named: Slots = {}
    for part in text.replace(" ", "").split("@") if text else ():
        if not (match := _FILTER.fullmatch(part)):
            raise ValueError(f"{text!r} is not a filter like 'localhost:0,1' or 'host1@host2:3'")
        named.setdefault(match[1], []).extend(map(int, re.findall(r"\d+", match[2] or "")))
    return named


def _first(count: int) -> list[int]:
    if count > _MOST_SLOTS:
        raise ValueError(f"{count} ranks on one host is more than the limit of {_MOST_SLOTS}")
    return list(range(count))
