"""Readers of single values. Each returns the value in its type or raises a ValueError.

They take what DeepSpeed takes: `2e8` for an integer, and numbers and booleans in quotes.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch

from shardwise.integration import suggestion

Reader = Callable[[Any], Any]

_DTYPES = {
    **dict.fromkeys(["fp32", "float32", "float"], torch.float32),
    **dict.fromkeys(["fp16", "float16", "half"], torch.float16),
    **dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16),
}


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def anything(value: Any) -> Any:
    return value


def flag(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ValueError("It must be true or false.")
    return word in ("true", "1")


def number(value: Any) -> float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        try:
            if math.isfinite(float(value)):
                return float(value)
        except (ValueError, OverflowError):
            pass
    raise ValueError("It must be a finite number.")


def non_negative(value: Any) -> float:
    if number(value) < 0:
        raise ValueError("It must not be negative.")
    return number(value)


def positive(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError("It must be above 0.")
    return number(value)


def whole(value: Any) -> int:
    if not non_negative(value).is_integer():
        raise ValueError("It must be a whole number.")
    return int(number(value))


def count(value: Any) -> int:
    return whole(positive(value))


def interval(value: Any) -> float:
    """Read a number of steps, where 0 is never. accelerate writes never as infinity."""
    return 0 if str(value).strip().lower() in ("inf", "infinity") else non_negative(value)


def dtype(value: Any) -> torch.dtype:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError('It must be "fp32", "fp16" or "bf16".')
    return _DTYPES[name]


def names(value: Any) -> list[str]:
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise ValueError("It must be a list of names.")
    return list(value)


def one_of(*choices: str) -> Reader:
    def read(value: Any) -> str:
        word = str(value).strip().lower()
        if word not in choices:
            listed = ", ".join(f'"{choice}"' for choice in choices)
            raise ValueError(f"It must be one of {listed}.{suggestion(word, choices)}")
        return word

    return read


def like(default: Any) -> Reader:
    """The reader for a constructor's argument, judged by its default."""
    if isinstance(default, bool):
        return flag
    if isinstance(default, tuple):
        return lambda value: _tuple_of(len(default), value)
    if isinstance(default, str):
        return anything
    if isinstance(default, float):
        return lambda value: _each(number, value)
    if isinstance(default, int):
        return lambda value: _each(_whole_if_possible, value)
    return lambda value: _each(_unquoted, value)


def _tuple_of(length: int, value: Any) -> tuple[float | None, ...]:
    if not isinstance(value, list | tuple) or len(value) != length:
        raise ValueError(f"It must be a list of {length} numbers.")
    return tuple(None if item is None else number(item) for item in value)


def _each(read: Reader, value: Any) -> Any:
    """Read one value, or a list of them: schedulers take one for each parameter group."""
    return [read(item) for item in value] if isinstance(value, list | tuple) else read(value)


def _whole_if_possible(value: Any) -> float:
    return int(number(value)) if number(value).is_integer() else number(value)


def _unquoted(value: Any) -> Any:
    if str(value).lower() in ("true", "false"):
        return flag(value)
    return _whole_if_possible(value) if isinstance(value, str | float) else value
