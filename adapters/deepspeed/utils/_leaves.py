"""DeepSpeed's marks for modules whose children run differently on different ranks.

Stage 3 allows that for any module here, so the marks are only checked, and kept for the getters.
"""

from collections.abc import Callable, Sequence

from torch import nn

_MARK = "_z3_leaf"


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(getattr(model, _MARK, False))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    setattr(model, _MARK, flag)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Mark and return the modules of these classes, which may be given by name."""
    return _mark_classes(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Sequence[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _mark_classes(model, leaf_module_classes, False, raise_if_not_found)


def set_z3_leaf_modules_by_name(
    model: nn.Module,
    module_names: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    """Mark modules by name. Returns those that were found, and the names that were not."""
    return _mark_names(model, module_names, str.__eq__, flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module,
    module_name_suffixes: Sequence[str],
    flag: bool = True,
    raise_if_not_found: bool = True,
) -> tuple[list[nn.Module], list[str]]:
    return _mark_names(model, module_name_suffixes, str.endswith, flag, raise_if_not_found)


def _mark_classes(
    model: nn.Module, classes: Sequence[type | str], flag: bool, must_exist: bool
) -> list[nn.Module]:
    if not all(isinstance(each, type | str) for each in classes):
        raise TypeError(f"leaf_module_classes must list classes or their names, not {classes}.")
    types = tuple(each for each in classes if isinstance(each, type))
    found = []

    def visit(module: nn.Module) -> None:
        kind = type(module)
        names = (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")
        if isinstance(module, types) or any(name in classes for name in names):
            set_z3_leaf_module(module, flag)
            found.append(module)

    model.apply(visit)
    if must_exist and not found:
        raise ValueError(f"No modules of type {classes} are in this {type(model).__name__}.")
    return found


def _mark_names(
    model: nn.Module,
    wanted: Sequence[str],
    fits: Callable[[str, str], bool],
    flag: bool,
    must_exist: bool,
) -> tuple[list[nn.Module], list[str]]:
    matches = {each: [m for n, m in model.named_modules() if fits(n, each)] for each in wanted}
    missing = [each for each in wanted if not matches[each]]
    if must_exist and missing:
        raise ValueError(f"No modules of this {type(model).__name__} match {missing}.")
    found = list(dict.fromkeys(module for modules in matches.values() for module in modules))
    for module in found:
        set_z3_leaf_module(module, flag)
    return found, missing
