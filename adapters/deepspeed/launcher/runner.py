"""Stands in for `deepspeed.launcher.runner`: the `deepspeed` command, over torchrun."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

from . import _hosts

__all__ = ["DEEPSPEED_ENVIRONMENT_NAME", "main"]

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"
_DEFAULT_HOSTFILE = "/job/hostfile"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="deepspeed", description="shardwise's stand-in for DeepSpeed's launcher."
    )
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="ranks on each host")
    add("-i", "--include", default="", help="the devices to use, such as localhost:0,1")
    add("-e", "--exclude", default="", help="the devices to leave out")
    add("-H", "--hostfile", default=_DEFAULT_HOSTFILE, help="lines like 'host slots=8'")
    add("--num_nodes", type=int, default=-1, help="use this many of the hostfile's hosts")
    add("--no_ssh", action="store_true", help="this line is run on each host")
    add("--node_rank", type=int, default=-1, help="with --no_ssh: this host's place among them")
    add("--master_addr", default="", help="by default, the first host")
    add("--master_port", type=int, default=29500)
    add("--module", action="store_true", help="SCRIPT is a module's name")
    add("--no_python", action="store_true", help="SCRIPT is an executable")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank to the script")
    add("--enable_each_rank_log", default="None", metavar="FOLDER", help="for the ranks' output")
    add("command", metavar="SCRIPT ...", nargs=argparse.REMAINDER, help="and its arguments")
    # These are refused, or concern only ssh, the launcher's own log or speed.
    for flag in ("--force_multi", "--save_pid", "--no_ssh_check", "--bind_cores_to_rank"):
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in ("--autotuning", "--launcher", "--launcher_args", "--ssh_port", "--venv_script"):
        add(flag, help=argparse.SUPPRESS)
    add("--bind_core_list", help=argparse.SUPPRESS)
    add("--log_level", help=argparse.SUPPRESS)
    add("-q", "--quiet", action="store_true", help=argparse.SUPPRESS)
    return parser


def main(args: Sequence[str] | None = None) -> None:
    """Start this host's ranks, and exit with the status of the first that fails."""
    words = list(sys.argv[1:] if args is None else args)
    parser = _parser()
    given = _parse(parser, words)
    flags = words[: len(words) - len(given.command)]
    try:
        _check(given)
        hosts = _hosts.choose(given, _read_hostfile(given.hostfile))
        node = _this_node(given, hosts, flags)
    except (ValueError, OSError) as error:
        parser.exit(2, f"deepspeed (shardwise): error: {error}\n")
    if given.bind_cores_to_rank:
        _note("--bind_cores_to_rank binds nothing here. It could change speed, and no result.")
    slots = list(hosts.values())[node]
    if given.include or given.exclude:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, slots))
    os.environ.update(LOCAL_SIZE=str(len(slots)), CROSS_RANK=str(node), CROSS_SIZE=str(len(hosts)))
    address = "127.0.0.1" if len(hosts) == 1 else given.master_addr or next(iter(hosts))
    options = [
        *(f"--nnodes={len(hosts)}", f"--node-rank={node}", f"--nproc-per-node={len(slots)}"),
        *(f"--master-addr={address}", f"--master-port={given.master_port}"),
    ]
    if given.enable_each_rank_log != "None":
        options += [f"--log-dir={given.enable_each_rank_log}", "--redirects=3"]
    _torchrun(options, _line_of_a_rank(given))


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Parse as far as the script, whose own flags argparse could take for short forms of these."""
    for end, word in enumerate(words, 1):
        if not word.startswith("-") and (given := parser.parse_args(words[:end])).command:
            given.command += words[end:]
            return given
    return parser.parse_args(words)


def _note(message: str) -> None:
    print(f"deepspeed (shardwise): {message}", file=sys.stderr)


def _check(given: argparse.Namespace) -> None:
    if given.command[:1] == ["--"]:
        del given.command[0]
    if not given.command:
        raise ValueError("name the script to run")
    if given.module and given.no_python:
        raise ValueError("pass --module or --no_python, not both")
    if given.autotuning:
        raise ValueError("--autotuning is not supported. `shardwise plan` says which settings fit")
    if given.save_pid:
        raise ValueError("--save_pid is not supported. The launcher's process id is this command's")


def _read_hostfile(path: str) -> _hosts.Slots | None:
    if os.path.isfile(path):
        return _hosts.read_hostfile(path)
    if path not in (_DEFAULT_HOSTFILE, ""):  # lines such as --hostfile=none rely on going on
        _note(f"there is no hostfile {path!r}, so only this host is used.")
    return None


def _this_node(given: argparse.Namespace, hosts: _hosts.Slots, flags: list[str]) -> int:
    """This host's place among `hosts`. Raises if the line expects the others to be reached."""
    if given.no_ssh:
        if not 0 <= given.node_rank < len(hosts):
            raise ValueError(f"--no_ssh needs a --node_rank from 0 to {len(hosts) - 1}")
        return int(given.node_rank)
    if len(hosts) == 1 and not given.force_multi:
        return 0
    start = ["shardwise", "run", "deepspeed", *(flag for flag in flags if flag != "--"), "--no_ssh"]
    lines = [
        f"  on {host}: {shlex.join([*start, f'--node_rank={node}', *given.command])}"
        for node, host in enumerate(hosts)
    ]
    raise ValueError(
        "shardwise does not start other hosts, by ssh or otherwise. Run these lines, in the same "
        f"folder and with the same variables (also any in {DEEPSPEED_ENVIRONMENT_NAME}):\n"
        + "\n".join(lines)
    )


def _line_of_a_rank(given: argparse.Namespace) -> list[str]:
    python = [] if given.no_python else [sys.executable, "-u", *["-m"] * given.module]
    program, *before = [*python, given.command[0]]
    # torchrun reads each argument as a `string.Template`.
    before, after = ([w.replace("$", "$$") for w in part] for part in (before, given.command[1:]))
    local_rank = [] if given.no_local_rank else ["--local_rank=${local_rank}"]
    return [program, *before, *local_rank, *after]


def _torchrun(options: list[str], line: list[str]) -> None:
    # Here, as `import deepspeed` imports this module in every rank.
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    arguments = run.parse_args([*options, "--no-python", "program"])
    # Past the parser, which would take some of the script's flags for short forms of its own.
    arguments.training_script, *arguments.training_script_args = line
    try:
        run.run(arguments)
    except SignalException as error:
        sys.exit(128 + error.sigval)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        _note(f"rank {rank} ended with status {failure.exitcode}.")
        sys.exit(failure.exitcode if failure.exitcode > 0 else 128 - failure.exitcode)
