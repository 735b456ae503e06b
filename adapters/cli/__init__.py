"""The `shardwise` command: parsing its arguments, and turning a report or failure into output."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardwise import __version__

from . import _check, _doctor, _export, _inspect, _plan, _run
from ._shared import FAILED, INTERRUPTED, MISUSED, fail, show

__all__ = ["main"]
_COMMANDS = {
    "run": _run,
    "inspect": _inspect,
    "export": _export,
    "plan": _plan,
    "check": _check,
    "doctor": _doctor,
}


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, with no usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="shardwise",
        description="Run launch lines, read checkpoints, plan memory, check configs and clusters.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    # The deepspeed launcher puts this before the command. It also sets LOCAL_RANK, which is used.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        if module is not _run:
            command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    is_worded = isinstance(error, RuntimeError | ValueError | OSError | ImportError) and str(error)
    return str(error) if is_worded else f"{type(error).__name__}: {error}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        # A command gives a report to print, or its exit status if it has printed the report itself.
        result = _COMMANDS[arguments.command].run(arguments)
        return result if isinstance(result, int) else show(result, arguments.json)
    except BrokenPipeError:  # as under `| head`; Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
    except KeyboardInterrupt:
        return fail("interrupted", INTERRUPTED)
    except Exception as error:
        if os.environ.get("SHARDWISE_TRACEBACK"):
            raise
        return fail(_explain(error))
