"""Checks of a script's arguments, whose errors name the argument.

Scripts pass on what a config or a command line gave them, so None and "auto" are common mistakes.
"""

import math
import numbers
import os
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

T = TypeVar("T")


def check(is_valid: bool, name: str, value: object, expected: str) -> None:
    if is_valid:
        return
    is_auto = isinstance(value, str) and value.strip().lower() == "auto"
    advice = ' Nothing fills in "auto" here: pass the value.' if is_auto else ""
    raise ValueError(f"{name} must be {expected}, but is {value!r:.60}.{advice}")


def number(name: str, value: Any) -> float:
    """`value` as a Python number. An integer stays one."""
    if isinstance(value, Tensor | np.ndarray | np.generic) and math.prod(value.shape) == 1:
        value = value.item()
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    check(is_real and not math.isnan(value), name, value, "a number")
    return value if isinstance(value, int) else float(value)


def listed(name: str, values: Iterable[T], kind: type[T]) -> list[T]:
    expected = f"a list of {kind.__name__}"
    check(isinstance(values, Iterable) and not isinstance(values, kind), name, values, expected)
    items = list(values)
    check(all(isinstance(each, kind) for each in items), name, values, expected)
    return items


def check_flags(**flags: object) -> None:
    """As in DeepSpeed, None is false. A string is refused, since even "false" would be true."""
    for name, value in flags.items():
        is_flag = value is None or isinstance(value, int | np.bool_ | np.integer)
        check(is_flag, name, value, "True or False")


def check_paths(**paths: object) -> None:
    for name, value in paths.items():
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        check(isinstance(text, str), name, value, "a path")


def check_tag(tag: object) -> None:
    """A tag is any object's text. But a container or a flag is an argument in the wrong place."""
    is_misplaced = isinstance(tag, Collection | bool) and not isinstance(tag, str | Tensor)
    check(not is_misplaced, "tag", tag, "a name or a number")
