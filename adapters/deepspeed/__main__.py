"""`python -m shardwise.adapters.deepspeed train.py ...`: `install`, and then the script."""

import argparse
import os
import runpy
import sys
from typing import Any

from ._install import install


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"torchrun -m {__package__}",
        description="Run a script in which `import deepspeed` gives shardwise's adapter.",
        allow_abbrev=False,
    )
    parser.add_argument("-m", action="store_true", help="SCRIPT is a module's name")
    # Older launchers put it first, and mean it for the script.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    parser.add_argument(
        "command", metavar="SCRIPT ...", nargs=argparse.REMAINDER, help="and its arguments"
    )
    return parser


def _run() -> dict[str, Any]:
    parser = _parser()
    given = parser.parse_args()
    if not given.command:
        parser.error("name the script to run")
    script, *arguments = given.command
    if not given.m and not os.path.exists(script):
        parser.error(f"there is no file {script!r}; for a module, put -m before its name")
    if given.local_rank is not None:
        arguments.insert(0, f"--local_rank={given.local_rank}")
    sys.argv[:] = [script, *arguments]
    install()
    if given.m:
        return runpy.run_module(script, run_name="__main__", alter_sys=True)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python script` has it
    return runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    # Kept, so that the script's objects live until the process ends, as they would alone.
    _script_globals = _run()
