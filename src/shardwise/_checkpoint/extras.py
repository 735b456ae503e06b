"""The user's `extra`, and the random generators."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .errors import CheckpointError
from .objects import is_stateful


def checked(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    if extra is None:
        return {}
    if not isinstance(extra, Mapping) or not all(isinstance(key, str) for key in extra):
        raise TypeError("extra must be a dict whose keys are strings")
    return dict(extra)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value)


def _holds_stateful(value: Any) -> bool:
    return is_stateful(value) or any(_holds_stateful(child) for _, child in _children(value))


def defaults(extra: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in extra.items() if not _holds_stateful(value)}


def pair_objects(
    live: Any, saved: Any, strict: bool, where: str = "extra"
) -> list[tuple[Any, Any]]:
    """Each object in `live` that has a state dict, with the state that was saved in its place."""
    if is_stateful(live):
        if not callable(getattr(live, "load_state_dict", None)):
            raise TypeError(f"{where} has state_dict() but no load_state_dict() to restore it.")
        return [(live, saved)]
    pairs = []
    saved_children = dict(_children(saved))
    for key, child in _children(live):
        if not _holds_stateful(child):
            continue
        if key in saved_children:
            pairs += pair_objects(child, saved_children[key], strict, f"{where}[{key!r}]")
        elif strict:
            raise CheckpointError(
                f"The checkpoint has no {where}[{key!r}]; {where} has {list(saved_children)}."
            )
    return pairs


def random_state() -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
