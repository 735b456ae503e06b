"""Which of a model's weights are gathered together: its blocks, as FSDP's wrapping policy gives."""

from collections.abc import Collection
from typing import Any

from torch import nn

from shardwise._stage3.parameter import is_sharded
from shardwise._utils.modules import is_callable

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# A block that holds more than this share of the model, and this many bytes, is split if it can be.
LARGEST_SHARE, _SMALLEST_SPLIT_BYTES = 1 / 4, 16 << 20


def find_blocks(model: nn.Module) -> list[tuple[list[nn.Module], list[nn.Parameter]]]:
    """Return each block's modules and sharded parameters. A call of any module gathers the block.

    A block is a child of a list of modules. What lies outside all of those is one more.
    """
    limit = max(LARGEST_SHARE * _bytes(model.parameters()), _SMALLEST_SPLIT_BYTES)
    homes: dict[nn.Parameter, dict[nn.Module, None]] = {}
    callers: dict[nn.Module, list[nn.Module]] = {}

    def divide(home: nn.Module, may_split: bool) -> None:
        inside = [home]
        blocks: list[nn.Module] = []
        for module in inside:
            for child in module.children():
                is_listed = isinstance(module, _CONTAINERS) and is_callable(child)
                (blocks if is_listed and may_split else inside).append(child)
        own = {m: [p for p in m.parameters(recurse=False) if is_sharded(p)] for m in inside}
        is_split = _bytes({p for params in own.values() for p in params}) > limit
        for module, params in own.items():
            is_own = is_split and is_callable(module) and not any(module.children())
            for param in params:
                homes.setdefault(param, {})[module if is_own else home] = None
        if home is model and not is_split:  # scripts call its parts directly, as `generate` does
            rest = {p for params in own.values() for p in params}
            callers[home] = [m for m in own if not rest.isdisjoint(m.parameters())]
        for block in blocks:
            divide(block, may_split=_bytes(block.parameters()) > limit)

    divide(model, may_split=True)
    found: dict[tuple[nn.Module, ...], list[nn.Parameter]] = {}
    for param, modules in homes.items():
        found.setdefault((model,) if model in modules else tuple(modules), []).append(param)
    return [
        (list(dict.fromkeys(m for home in modules for m in callers.get(home, [home]))), params)
        for modules, params in found.items()
    ]


def find_callers(model: nn.Module, blocks: Collection[nn.Module]) -> list[nn.Module]:
    """Return the modules that can be called and hold any of these blocks."""
    return [
        module
        for module in model.modules()
        if is_callable(module) and any(m in blocks for m in module.modules() if m is not module)
    ]


def _bytes(params: Any) -> int:
    return sum(param.nbytes for param in params if is_sharded(param))
