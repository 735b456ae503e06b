"""The `shardwise` command: parsing its arguments, and turning a report or failure into output."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from shardwise import __version__

from . import _check, _export, _inspect, _plan

__all__ = ["main"]
_COMMANDS = {"inspect": _inspect, "export": _export, "plan": _plan, "check": _check}
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


class _Parser(argparse.ArgumentParser):
    """A parser whose errors are one line, with no usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="shardwise",
        description="Inspect and export checkpoints, plan memory, and check DeepSpeed configs.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.SUMMARY, description=module.SUMMARY, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def _fail(message: str, status: int = _FAILED) -> int:
    print(f"shardwise: error: {' '.join(message.split())}", file=sys.stderr)
    return status


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{error.filename}: {error.strerror}"
    is_worded = isinstance(error, RuntimeError | ValueError | OSError | ImportError) and str(error)
    return str(error) if is_worded else f"{type(error).__name__}: {error}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        report = _COMMANDS[arguments.command].run(arguments)
        print(json.dumps(report.data, indent=2) if arguments.json else report.text, flush=True)
    except BrokenPipeError:  # as under `| head`; Python flushes once more at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    except Exception as error:
        if os.environ.get("SHARDWISE_TRACEBACK"):
            raise
        return _fail(_explain(error))
    return _fail(report.failure) if report.failure else 0
