"""Stands in for `deepspeed.utils.logging`. Its logger is shardwise's."""

import functools
import json
import logging
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._arguments import check, check_paths

__all__ = [
    "LoggerFactory",
    "get_current_level",
    "get_dist_msg",
    "get_log_level_from_string",
    "log_dist",
    "log_dist_once",
    "log_levels",
    "logger",
    "print_configuration",
    "print_dist",
    "print_json_dist",
    "set_log_level_from_string",
    "should_log_le",
    "warning_once",
]

logger = logging.getLogger("shardwise")
log_levels: dict[str, int] = {
    name: getattr(logging, name.upper())
    for name in ("debug", "info", "warning", "error", "critical")
}


class LoggerFactory:
    """The maker of loggers that print to standard output."""

    @staticmethod
    def create_logger(name: str | None = None, level: int = logging.WARNING) -> logging.Logger:
        check(isinstance(name, str), "name", name, "a string")
        created = logging.getLogger(name)
        created.setLevel(level)
        created.propagate = False
        _add_handler(created, level)
        return created


def _add_handler(target: logging.Logger, level: int) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setLevel(level)
    place = "%(filename)s:%(lineno)d:%(funcName)s"
    handler.setFormatter(logging.Formatter(f"[%(asctime)s] [%(levelname)s] [{place}] %(message)s"))
    target.addHandler(handler)


def _rank_if_listed(ranks: Collection[int] | None) -> int | None:
    """A process with no group is rank -1, and always listed."""
    if not dist.is_initialized():
        return -1
    return dist.get_rank() if {-1, dist.get_rank()} & set(ranks or ()) else None


def get_dist_msg(message: object, ranks: Collection[int] | None = None) -> str | None:
    """The message after this rank's number, or None if it is not listed. `[-1]` lists all."""
    rank = _rank_if_listed(ranks)
    return None if rank is None else f"[Rank {rank}] {message}"


def log_dist(
    message: object, ranks: Collection[int] | None = None, level: int = logging.INFO
) -> None:
    """Log on the listed ranks; `[-1]` is all of them."""
    if (text := get_dist_msg(message, ranks)) is not None:
        logger.log(level, "%s", text)


_log_once = functools.cache(log_dist)


def log_dist_once(
    message: object, ranks: Collection[int] | None = None, level: int = logging.INFO
) -> None:
    _log_once(str(message), tuple(ranks or ()), level)


@functools.cache
def warning_once(*args: Any, **kwargs: Any) -> None:
    logger.warning(*args, **kwargs)


# Scripts call these two as methods of DeepSpeed's logger.
vars(logger).update(warning_once=warning_once, log_dist_once=log_dist_once)


def print_dist(message: object, ranks: Collection[int] | None = None) -> None:
    if (text := get_dist_msg(message, ranks)) is not None:
        print(text)


def print_json_dist(
    message: dict[str, Any],
    ranks: Collection[int] | None = None,
    path: str | os.PathLike[str] | None = None,
) -> None:
    """On the listed ranks, add "rank" to the message and write it to `path`."""
    if (rank := _rank_if_listed(ranks)) is not None:
        check_paths(path=path)
        message["rank"] = rank
        Path(path or "").write_text(json.dumps(message), "utf-8")


def print_configuration(args: object, name: str) -> None:
    logger.info("%s:", name)
    for key, value in sorted(vars(args).items()):
        logger.info("  %s %s %s", key, "." * (29 - len(key)), value)


def get_log_level_from_string(log_level_str: str) -> int:
    name = str(log_level_str).lower()
    check(name in log_levels, "The log level", log_level_str, f"one of {', '.join(log_levels)}")
    return log_levels[name]


def set_log_level_from_string(
    log_level_str: str, custom_logger: logging.Logger | None = None
) -> None:
    """Set the level of a logger, by default shardwise's, and of its handlers."""
    level, target = get_log_level_from_string(log_level_str), custom_logger or logger
    target.setLevel(level)
    for handler in target.handlers:
        handler.setLevel(level)
    # DeepSpeed's logger comes with a handler. With none, Python prints nothing below a warning.
    if target is logger and level < logging.WARNING and not logger.hasHandlers():
        _add_handler(logger, level)


def get_current_level() -> int:
    return logger.getEffectiveLevel()


def should_log_le(max_log_level_str: str) -> bool:
    """Whether the logger's level is at most the named one."""
    return get_current_level() <= get_log_level_from_string(max_log_level_str)
