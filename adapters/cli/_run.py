"""`shardwise run`, for `main`. The installed command goes to `become` without importing this."""

import argparse

from .._run.command import become

SUMMARY = "run any launch line, with shardwise standing in for its sharding libraries"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", metavar="COMMAND ...", nargs=argparse.REMAINDER, help="and its arguments"
    )


def run(arguments: argparse.Namespace) -> int:
    return become(arguments.words)
